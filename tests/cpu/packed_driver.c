// Runs cpu_packed.c once, with each tensor against an unmapped page. Tensors come on stdin, each
// after its size, and the result leaves on stdout.
#include <stdio.h>
#include <unistd.h>

#include TEMPLATE

static i64 number(void) {
    i64 value;
    if (!fread(&value, sizeof value, 1, stdin)) abort();
    return value;
}

static void *fenced(void) {
    i64 bytes = number(), page = sysconf(_SC_PAGESIZE), inner = round_up(bytes, page);
    if (!bytes) return NULL;
    char *start = mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page, inner, PROT_READ | PROT_WRITE)) abort();
    if (!fread(start + page + inner - bytes, bytes, 1, stdin)) abort();
    return start + page + inner - bytes;
}

int main(void) {
    const struct plan *plan = fenced();
    struct call call = {.threads = 2};
    call.a = fenced();
    call.b = fenced();
    call.bias = fenced();
    call.c = fenced();
    if (launch(plan, &call)) abort();
    fwrite(call.c, sizeof(element), plan->m * plan->n, stdout);
}
