// What the grouped kernels' two ways to multiply have in common.
#pragma once
#include "team.h"

// A routine's `plan` packs one for each product. B's strides are in elements, and unused in panels.
struct shape {
    i64 n, k, b_col, b_depth;
    i64 width;                     // of the result: half of `n` where it is gated
    i64 group_size, scale_groups;  // of a quantized B
    i64 mc, nc, kc;
    i64 pack_b;
};

// Some rows of one group. They are packed once, and multiplied by all of its columns.
struct chunk {
    const element *a;
    const int32_t *chosen;  // its rows of A, or NULL for those from `a` on
    i64 a_row, a_depth;
    const element *b;  // the group's matrix, or the whole of a weight in panels
    i64 group, top, rows, depth;
    i64 nc, first_unit;  // see walk.h
};

// Some columns of a chunk.
struct span {
    const struct chunk *chunk;
    i64 left, cols;
};

// dense.h and quantized.h each define these.
static i64 scratch_floats(const struct shape *shape, const struct chunk *chunk);
static void pack_chunk(const struct shape *shape, const struct chunk *chunk, float *scratch);
// It fetches the start of `next` meanwhile, unless that has no chunk.
static void sum_span(const struct shape *shape, struct span span, struct span next, float *scratch,
                     float *sums, i64 sums_row);
INLINE const element *matrix_of(const struct shape *shape, const element *stack, i64 group);
