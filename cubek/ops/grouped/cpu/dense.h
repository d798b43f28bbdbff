// A group's product from the blocks of block.h, with B read where it lies.
#define OWN_FIELDS const int32_t *chosen;
#define PACKS_SLIVERS 0
#define THIN_EDGES 0
#include "block.h"
#include "ragged.h"
#include "strided.h"

#define MOST_KEPT (1 << 21)  // floats of A. A chunk with more is packed again for each span

INLINE int is_swapped(const struct plan *plan) { return 0; }

INLINE void pack_a_lines(float *to, const struct plan *plan, const struct block *block, i64 row,
                         i64 rows) {
    if (!plan->chosen) return pack_lines(to, block->a, plan->a_row, plan->a_depth, rows, block->depth);
    for (i64 i = 0; i < rows; i++, to += packed_row(block->depth))
        decode_run(to, block->a + plan->chosen[i] * plan->a_row, block->depth);
}

INLINE const element *matrix_of(const struct shape *shape, const element *stack, i64 group) {
    return stack + group * shape->n * shape->k;
}

INLINE struct plan plan_of(const struct shape *shape, const struct chunk *chunk) {
    return (struct plan){
        .m = chunk->rows, .n = shape->width, .k = chunk->depth, .chosen = chunk->chosen,
        .a_row = chunk->a_row, .a_depth = chunk->a_depth,
        .b_col = shape->b_col, .b_depth = shape->b_depth, .pack_a = 1, .pack_b = shape->pack_b,
        .kc = even_block(chunk->depth, shape->kc, ELEMENT ? LINE_ELEMENTS : LANES),
    };
}

// The floats between one block of K and the next in a packed chunk; 0 if they share their room.
INLINE i64 kept_floats(const struct plan *plan) {
    i64 each = plan->m * packed_row(plan->kc);
    return each * ceil_div(plan->k, plan->kc) <= MOST_KEPT ? each : 0;
}

INLINE i64 a_floats(const struct plan *plan) {
    return max(kept_floats(plan) * ceil_div(plan->k, plan->kc), plan->m * packed_row(plan->kc));
}

static i64 scratch_floats(const struct shape *shape, const struct chunk *chunk) {
    const struct plan plan = plan_of(shape, chunk);
    return a_floats(&plan) + b_scratch_floats(&plan, chunk->nc, plan.kc);
}

INLINE void pack_block(const struct plan *plan, const struct chunk *chunk, i64 front, float *to) {
    const i64 depth = min(plan->kc, plan->k - front);
    const struct block block = {.a = chunk->a + front * chunk->a_depth, .depth = depth};
    prepare_a(to, plan, &block, 0, chunk->rows);
}

static void pack_chunk(const struct shape *shape, const struct chunk *chunk, float *scratch) {
    const struct plan plan = plan_of(shape, chunk);
    for (i64 front = 0, step = kept_floats(&plan); step && front < plan.k; front += plan.kc)
        pack_block(&plan, chunk, front, scratch + front / plan.kc * step);
}

static void sum_span(const struct shape *shape, struct span span, struct span next, float *scratch,
                     float *sums, i64 sums_row) {
    const struct chunk *chunk = span.chunk;
    const struct plan plan = plan_of(shape, chunk);
    const i64 slivers = ceil_div(chunk->rows, MR), asking = min(slivers, ASKING_SLIVERS);
    const i64 each = plan.b_depth == 1 ? ceil_div(NR, asking) : 0;  // only lines along K
    const i64 step = kept_floats(&plan);
    float *lines = scratch, *b_scratch = scratch + a_floats(&plan);
    for (i64 front = 0; front < plan.k; front += plan.kc, lines += step) {
        if (!step) pack_block(&plan, chunk, front, lines);
        const element *b = chunk->b + span.left * plan.b_col + front * plan.b_depth;
        struct ahead ahead = {b + plan.kc, plan.b_col, span.cols, each};
        if (front + plan.kc >= plan.k) {
            ahead.count = next.chunk ? next.cols : 0;
            if (next.chunk) ahead.lines = next.chunk->b + next.left * plan.b_col;
        }
        struct block block = {
            .b = b, .sums = sums, .sums_row = sums_row, .sums_step = sums_row,
            .rows = chunk->rows, .cols = span.cols, .depth = min(plan.kc, plan.k - front),
            .first = !front, .next = ahead, .asking_row = (slivers - asking) * MR,
        };
        multiply_block(&plan, block, lines, b_scratch);
    }
}
