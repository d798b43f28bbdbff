// Runs a template with every buffer against an unmapped page, so that any overrun is a crash.
// For each request on stdin, it answers with the launch's status, the peak scratch bytes, and C.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct request {
    int64_t a_elements, b_elements, bias_elements, threads;
    int64_t fence_in_front;
    int64_t allocations_allowed;  // later ones fail
};

struct mapping {
    char *start;
    size_t length, bytes;
    void *data;
};

#define MAPPINGS 64
static struct mapping mappings[MAPPINGS];
static struct request request;
static int64_t held_bytes, peak_bytes;

static void *fenced(size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE), inner = (bytes + page - 1) / page * page;
    char *start = mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + page, inner, PROT_READ | PROT_WRITE)) abort();
    memset(start + page, 0xff, inner);  // NaN, in every type
    void *data = start + page + (request.fence_in_front ? 0 : inner - bytes);
    struct mapping *slot = mappings;
    while (slot->data)
        if (++slot == mappings + MAPPINGS) abort();
    *slot = (struct mapping){start, inner + 2 * page, bytes, data};
    return data;
}

static size_t unfence(void *data) {
    struct mapping *slot = mappings;
    while (slot->data != data)
        if (++slot == mappings + MAPPINGS) abort();
    munmap(slot->start, slot->length);
    slot->data = NULL;
    return slot->bytes;
}

static void *counted_alloc(size_t alignment, size_t bytes) {
    void *data = NULL;
    if (bytes % alignment) abort();
#pragma omp critical
    if (request.allocations_allowed-- > 0) {
        data = fenced(bytes);
        held_bytes += bytes;
        if (held_bytes > peak_bytes) peak_bytes = held_bytes;
    }
    return data;
}

static void counted_free(void *data) {
#pragma omp critical
    if (data) held_bytes -= unfence(data);
}

#define aligned_alloc counted_alloc
#define free counted_free
#pragma GCC poison malloc calloc realloc posix_memalign
#include TEMPLATE

static element *read_operand(int64_t count) {
    element *data = fenced(count * sizeof(element));
    if (fread(data, sizeof(element), count, stdin) != (size_t)count) abort();
    return data;
}

int main(void) {
    struct plan plan;
    while (fread(&request, sizeof request, 1, stdin) && fread(&plan, sizeof plan, 1, stdin)) {
        element *a = read_operand(request.a_elements), *b = read_operand(request.b_elements);
        element *bias = request.bias_elements ? read_operand(request.bias_elements) : NULL;
        element *c = fenced(outputs(&plan) * sizeof(element));
        peak_bytes = 0;
        alarm(120);  // a hang is then a crash
        int64_t status = launch(&plan, &(struct call){request.threads, c, a, b, bias});
        alarm(0);
        if (held_bytes) abort();  // a leak
        fwrite((int64_t[]){status, peak_bytes}, sizeof(int64_t), 2, stdout);
        fwrite(c, sizeof(element), outputs(&plan), stdout);
        unfence(a), unfence(b), unfence(c);
        if (bias) unfence(bias);
        fflush(stdout);
    }
    return 0;
}
