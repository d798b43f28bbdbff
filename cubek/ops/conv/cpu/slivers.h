// What the convolutions with a packed weight share. Besides what element.h lists, a build has:
//   MR, NR  the register tile: pixels by filters. The weight's panels are NR wide
//   SIDE    that of a Winograd tile, whose weights are floats; or 0
//
// The input is not packed. A row of the product is some runs of floats, read where they lie.
#pragma once
#include "epilogue.h"
#include "panels.h"
#include "team.h"

#define NV (NR / LANES)
#define CHUNK_BYTES (NR * CHUNK * (SIDE ? 4 : BITS / 8))  // of a panel
#define LINE_BYTES 64

// As `struct call`, with one more operand.
struct operands {
    i64 threads;
    element *out;
    const element *x;
    const struct weight *weight;
    const element *bias, *residual;  // or NULL. The residual may be `out` itself
};

// The start of every plan, which packed.py packs.
struct blocks {
    i64 rows, channels, filters, groups;  // the channels and the filters are each group's
    i64 mc, panels_together, shares_m, shares_n;
    i64 refetches;  // whether a thread's weights leave its cache between two blocks of rows
    i64 activation;
};

// Some rows by one panel, for a part of K.
struct block {
    const float *const *starts;  // for each run, of `pitch` rows
    i64 pitch, runs;
    i64 offset, depth;  // the part of each run
    i64 lead;           // floats from a row to the next sliver's, if that is yet to be fetched
    const char *b;
    const char *ahead;  // what to ask memory for meanwhile, `fetches` lines for each chunk
    i64 fetches;
    const float *from;  // what the sums start as, in rows that are `from_row` apart
    i64 from_row;
    float *sums;   // where they are left, in rows of NR, unless
    element *out;  // they are finished here
    const element *residual;
    i64 out_row, cols, activation;
};

INLINE vec weights_at(const char *chunk, int v, int k) {
    const int strip = v * LANES / STRIP, within = v * LANES % STRIP;
    if (SIDE) return load((const float *)chunk + (strip * CHUNK + k) * STRIP + within);
    return decode_weight(chunk + strip * STRIP_BYTES + within * UNIT_BYTES, k);
}

// It keeps a NaN.
INLINE vec at_least(vec floor, vec value) {
#ifdef __x86_64__
    __asm__("vmaxps %0, %1, %0" : "+v"(value) : "v"(floor));
    return value;
#else
    return choose(value < floor, floor, value);
#endif
}

INLINE vec floor_of(i64 activation) { return splat(activation == RELU ? 0 : -__builtin_inff()); }

// Not inlined: an activation's constants would compete with a tile for registers.
OUTLINE void finish_vector(element *to, const element *residual, vec value, lanes which,
                           i64 activation) {
    if (residual) value += DECODE_LANES((vec){0}, residual, which);
    store_elements(to, activate(value, activation), which);
}

OUTLINE void finish_slowly(const struct block *block, i64 rows) {
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0, at = i * block->out_row; j < block->cols; j += LANES, at += LANES)
            finish_vector(block->out + at, block->residual ? block->residual + at : NULL,
                          load(block->sums + i * NR + j), lanes_below(block->cols - j),
                          block->activation);
}

INLINE void add_step(vec sums[MR][NV], const float *const *a, i64 at, const char *chunk, int k,
                     const int rows) {
    vec right[NV];
    UNROLL for (int v = 0; v < NV; v++) right[v] = weights_at(chunk, v, k);
    UNROLL for (int i = 0; i < rows; i++) {
        vec left = splat(a[i][at + k]);
        UNROLL for (int v = 0; v < NV; v++) sums[i][v] = add_in_order(sums[i][v], left, right[v]);
    }
}

INLINE void fetch_row(const element *row) {
    UNROLL for (int j = 0; j < NR; j += LINE_ELEMENTS) __builtin_prefetch(row + j, 0, 2);
}

// Only the first `real` rows exist. The others repeat one of them.
INLINE void multiply_tile(const struct block *block, i64 real, const int rows) {
    vec sums[MR][NV];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < NV; v++)
            sums[i][v] = load(block->from + i * block->from_row + v * LANES);
    const char *b = block->b, *ahead = block->ahead;
    // The rows of the next tile's output and residual are asked for in turn.
    i64 soon = rows * block->out_row;
    for (i64 run = 0; run < block->runs; run++) {
        const float *a[MR];
        UNROLL for (int i = 0; i < rows; i++) a[i] = block->starts[run * block->pitch + i];
        i64 at = block->offset;
        const i64 end = at + block->depth;
        for (; at + CHUNK <= end; at += CHUNK, b += CHUNK_BYTES) {
            __asm__("" : "+r"(at));  // or GCC gives each row a pointer and an increment
            for (i64 line = block->fetches; line; line--, ahead += LINE_BYTES)
                __builtin_prefetch(ahead, 0, 2);
            if (!SIDE && block->out && soon < (rows + MR) * block->out_row) {
                fetch_row(block->out + soon);
                if (block->residual) fetch_row(block->residual + soon);
                soon += block->out_row;
            }
            if (!SIDE && block->lead)
                UNROLL for (int i = 0; i < rows; i++) __builtin_prefetch(a[i] + at + block->lead);
            UNROLL for (int k = 0; k < CHUNK; k++) add_step(sums, a, at, b, k, rows);
        }
        if (at == end) continue;
        for (int k = 0; k < end - at; k++) add_step(sums, a, at, b, k, rows);
        b += CHUNK_BYTES;
    }
    if (SIDE || !block->out || real < rows || block->cols < NR || block->activation > RELU) {
        UNROLL for (int i = 0; i < rows; i++)
            UNROLL for (int v = 0; v < NV; v++) store(block->sums + i * NR + v * LANES, sums[i][v]);
        if (!SIDE && block->out) finish_slowly(block, real);
        return;
    }
    const vec floor = floor_of(block->activation);
    const element *residual = block->residual;
    element *out = block->out;
    const i64 out_row = block->out_row;
    if (residual)
        UNROLL for (int i = 0; i < rows; i++, residual += out_row)
            UNROLL for (int v = 0; v < NV; v++) sums[i][v] += DECODE(residual + v * LANES);
    UNROLL for (int i = 0; i < rows; i++, out += out_row)
        UNROLL for (int v = 0; v < NV; v++)
            store_elements(out + v * LANES, at_least(floor, sums[i][v]), ALL_LANES);
}

#define FEWEST_ROWS (MR - 2)
OUTLINE void whole_tile(const struct block *block, i64 real) { multiply_tile(block, real, MR); }
OUTLINE void short_tile(const struct block *block, i64 real) { multiply_tile(block, real, MR - 1); }
OUTLINE void least_tile(const struct block *block, i64 real) { multiply_tile(block, real, MR - 2); }

// The slivers are of near-equal height, and share out the fetching of `next_bytes` from `ahead`.
// `starts` and `sums` must have room for FEWEST_ROWS more rows.
INLINE void multiply_block(struct block block, i64 rows, i64 next_bytes) {
    const i64 slivers = ceil_div(rows, MR), chunks = block.runs * (block.depth / CHUNK);
    const i64 taller = rows % slivers, height = rows / slivers;
    const char *fetched = block.ahead + next_bytes;
    block.fetches = chunks ? ceil_div(next_bytes / LINE_BYTES, slivers * chunks) : 0;
    for (i64 sliver = 0; sliver < slivers; sliver++) {
        // Only the last may be shorter than a tile, whose spare rows would spoil the next one's sums.
        const i64 real = min(rows, max(height + (sliver < taller), FEWEST_ROWS));
        if (block.ahead >= fetched) block.fetches = 0;
        (real == MR ? whole_tile : real == MR - 1 ? short_tile : least_tile)(&block, real);
        block.ahead += block.fetches * chunks * LINE_BYTES;
        rows -= real, block.starts += real, block.sums += real * NR, block.from += real * block.from_row;
        if (block.out) block.out += real * block.out_row;
        if (block.residual) block.residual += real * block.out_row;
    }
}

// ------------------------------------------------------------------ threads

// Some rows by some panels, for all of K. One thread sums it, so any thread may.
struct piece {
    i64 top, rows, first, end;
    i64 next;     // the panel that this thread is likely to go on to, or -1
    int is_new;   // its rows are not those of the thread's last piece in this share
    int fetches;  // its weights are not in the thread's cache
};

// The template defines these. `room` has `room_floats`, and lasts while a thread is in one share.
INLINE i64 room_floats(const struct plan *plan, i64 mc);
static void multiply_piece(const struct plan *plan, const struct operands *call, float *room, i64 mc,
                           struct piece piece);

static int multiply_share(const struct plan *plan, const struct call *team, float *call,
                          struct scratch *own, i64 share, struct progress *progress) {
    const struct blocks *cut = (const struct blocks *)plan;
    const i64 down = share / cut->shares_n, across = share % cut->shares_n;
    const i64 panels = cut->groups * ceil_div(cut->filters, NR);
    const i64 top = share_start(cut->rows, 1, cut->shares_m, down);
    const i64 bottom = share_start(cut->rows, 1, cut->shares_m, down + 1);
    const i64 left = share_start(panels, 1, cut->shares_n, across);
    const i64 right = share_start(panels, 1, cut->shares_n, across + 1);
    if (top == bottom || left == right) return 0;
    const i64 mc = even_block(bottom - top, cut->mc, MR), together = cut->panels_together;
    const i64 wide = ceil_div(right - left, together), pieces = ceil_div(bottom - top, mc) * wide;
    if (!enter(progress, pieces, 2)) return 0;
    float *room = reserve(own, room_floats(plan, mc));
    if (!room) return 1;
    for (i64 index = claim_after(progress, -1), last = -1; index < pieces;
         index = claim_after(progress, index)) {
        const i64 row = top + index / wide * mc, first = left + index % wide * together;
        const i64 end = min(first + together, right);
        const i64 again = cut->refetches && index + 1 < pieces ? left : -1;
        multiply_piece(plan, (const struct operands *)call, room, mc,
                       (struct piece){row, min(mc, bottom - row), first, end,
                                      end < right ? end : again, row != last,
                                      cut->refetches || row == top});
        last = row;
    }
    return 0;
}

// The bias of a panel's `cols` filters, as floats.
INLINE void read_bias(float *to, const element *bias, i64 first, i64 cols) {
    for (int j = 0; j < NR; j += LANES)
        store(to + j, bias && j < cols ? DECODE_LANES((vec){0}, bias + first + j, lanes_below(cols - j))
                                       : (vec){0});
}

// Returns 0, or 1 if scratch memory could not be had. Each output sums `depth` products.
INLINE int run_blocks(const struct plan *plan, const struct operands *call, i64 pixels, i64 depth) {
    const struct blocks *cut = (const struct blocks *)plan;
    const struct call team = {.threads = call->threads};
    const i64 filters = cut->groups * cut->filters;
    ask_for_huge_pages(call->out, pixels * filters);
    return run_shares(multiply_share, plan, &team, (float *)call, cut->shares_m * cut->shares_n,
                      INT64_MAX, visits_for(pixels, (double)filters * depth, &team));
}
