// Runs a template once, with each tensor against an unmapped page. Tensors come on stdin, each
// after its size, and the result leaves on stdout.
#include <stdio.h>
#include <unistd.h>

#include TEMPLATE

static i64 number(void) {
    i64 value;
    if (!fread(&value, sizeof value, 1, stdin)) abort();
    return value;
}

static i64 size;  // of the last one read, in bytes

static void *fenced(void) {
    size = number();
    i64 page = sysconf(_SC_PAGESIZE), inner = round_up(size, page);
    if (!size) return NULL;
    char *start = mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page, inner, PROT_READ | PROT_WRITE)) abort();
    if (!fread(start + page + inner - size, size, 1, stdin)) abort();
    return start + page + inner - size;
}

int main(void) {
    const struct plan *plan = fenced();
    void *a = fenced(), *b = fenced(), *bias = fenced(), *residual = fenced(), *c = fenced();
#ifdef SIDE
    if (launch(plan, &(struct operands){2, c, a, b, bias, residual})) abort();
#else
    if (launch(plan, &(struct call){2, c, a, b, bias})) abort();
#endif
    fwrite(c, size, 1, stdout);
}
