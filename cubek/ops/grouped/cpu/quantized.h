// A group's product from the pieces of packed.h. The stack is one weight, whose groups of columns
// each start on a strip.
#include "packed.h"
#include "ragged.h"

struct target {
    float *sums;
    i64 sums_row;
};

static void fetch_rows(const struct target *target, struct piece part) {}  // they are in the cache

static void write_rows(const struct target *target, const float *sums, struct piece part) {
    float *to = target->sums + part.top * target->sums_row;
    for (i64 i = 0; i < part.rows; i++, to += target->sums_row, sums += LANES)
        for (i64 j = 0; j < part.cols; j += LANES) store(to + j, load(sums + j * MR));
}

INLINE const element *matrix_of(const struct shape *shape, const element *stack, i64 group) {
    return stack;
}

INLINE i64 own_sums(const struct chunk *chunk) {
    return round_up(round_up(chunk->rows, MR) * chunk->nc, LINE);
}

static i64 scratch_floats(const struct shape *shape, const struct chunk *chunk) {
    return packed_floats(chunk->rows, shape->k) + own_sums(chunk) + STAGED * shape->kc * chunk->nc;
}

static void pack_chunk(const struct shape *shape, const struct chunk *chunk, float *scratch) {
    pack_rows(scratch, chunk->a, chunk->chosen, chunk->rows, shape->k, shape->kc);
}

INLINE i64 column_of(const struct shape *shape, struct span span) {
    return span.chunk->group * shape->n + span.left;
}

static void sum_span(const struct shape *shape, struct span span, struct span next, float *scratch,
                     float *sums, i64 sums_row) {
    const struct chunk *chunk = span.chunk;
    float *own = scratch + packed_floats(chunk->rows, shape->k);
    const struct step step = {
        .weight = (const struct weight *)chunk->b, .group_size = shape->group_size,
        .sums = own, .stage = own + own_sums(chunk),
    };
    const struct piece piece = {0, column_of(shape, span), chunk->rows, span.cols};
    multiply_piece(&(struct target){sums, sums_row}, step, scratch, piece, shape->k, shape->kc,
                   shape->scale_groups, column_of(shape, next.chunk ? next : span), !!next.chunk);
}
