// A piece of C = A * B, for a weight in panels. Besides what block.h and panels.h list, a build has:
//   STAGED   1: a block of B is decoded once, into the cache. 0: every tile decodes it in registers
//   DIGITS   1: B stays integers, and A is cut into digits
//   QUADS    1: the same, but with one digit for each value
//   FETCHES  the cache lines of each strip of the next block that one sliver of A asks for
//
// A thread packs some rows of A for all of K, and takes the blocks of its columns in turn. While it
// multiplies one it fetches the next, since a weight comes from memory.
#include "epilogue.h"
#include "team.h"

// Each has pack_rows, stage_vector, multiply_tile and add_leftovers. It packs RUN values of a row
// into RUN_FLOATS, and a block starts where such a run does.
#if DIGITS
#include "digits.h"
#else
#include "floats.h"
#endif

// With one row, a tile of one vector would wait for each sum in turn.
#define HALF_NV (MR == 1 && NV >= 4 ? NV / 4 * 2 : 1)

OUTLINE void whole_tile(const struct step *step, i64 at) { multiply_tile(step, at, NV); }
OUTLINE void half_tile(const struct step *step, i64 at) { multiply_tile(step, at, HALF_NV); }
OUTLINE void edge_tile(const struct step *step, i64 at) { multiply_tile(step, at, 1); }

// Some rows by some columns of C, for all of K. One thread sums it, so any thread may.
struct piece {
    i64 top, left, rows, cols;
};

// The template defines these. A sliver's sums lie by vectors of columns, each with its MR rows.
struct target;
static void fetch_rows(const struct target *target, struct piece part);
static void write_rows(const struct target *target, const float *sums, struct piece part);

INLINE void multiply_block(const struct target *target, struct step step, struct piece piece,
                           int is_last, int has_next) {
    const i64 slivers = ceil_div(piece.rows, MR), vectors = ceil_div(piece.cols, LANES);
    for (i64 sliver = 0; sliver < slivers; sliver++) {
        struct piece part = {piece.top + sliver * MR, piece.left, min(MR, piece.rows - sliver * MR),
                             piece.cols};
        if (is_last) fetch_rows(target, part);
        step.line = has_next ? sliver * FETCHES : STRIP_LINES;
        for (i64 at = 0, width; at < vectors; at += width) {
            width = at + NV <= vectors ? NV : at + HALF_NV <= vectors ? HALF_NV : 1;
            for (i64 v = 0; STAGED && !sliver && v < width; v++)
                stage_vector(&step, at + v, step.stage + (at * step.depth + v) * LANES, width * LANES);
            if (width == NV) whole_tile(&step, at);
            else if (HALF_NV > 1 && width == HALF_NV) half_tile(&step, at);
            else edge_tile(&step, at);
        }
        add_leftovers(&step, vectors);
        if (is_last) write_rows(target, step.sums, part);
        step.a += MR * ceil_div(step.depth, RUN) * RUN_FLOATS;
        step.sums += MR * vectors * LANES;
    }
}

INLINE i64 packed_floats(i64 rows, i64 k) {
    return round_up(round_up(rows, MR) * ceil_div(k, RUN) * RUN_FLOATS, LINE);
}

#define LINES_AT_START 16  // of each strip

// No block comes before a share's first to ask for it. So its first lines come while A is packed.
INLINE void fetch_start(const struct weight *weight, i64 left, i64 cols, i64 k, i64 groups) {
    const i64 depth = round_up(k, CHUNK), stride = weight->panel / STRIP * STRIP_BYTES;
    for (int line = 0; line < LINES_AT_START; line += 2)
        for (i64 col = 0; col < min(cols, NR); col += STRIP) {
            const struct columns start = columns_at(weight, depth, groups, left + col);
            if (FORMAT && !line) fetch(start.scales);
            UNROLL for (int at = line; at < line + 2; at++)
                fetch(start.values + at / STRIP_LINES * stride + at % STRIP_LINES * 64);
        }
}

// `a` is the piece's rows, packed. `next` is the first column of the piece that may follow.
INLINE void multiply_piece(const struct target *target, struct step step, const float *a,
                           struct piece piece, i64 k, i64 kc, i64 groups, i64 next, int has_next) {
    const i64 depth = round_up(k, CHUNK), vectors = ceil_div(piece.cols, LANES);
    struct columns columns[vectors], following[vectors];
    for (i64 at = 0; at < vectors; at++) {
        columns[at] = columns_at(step.weight, depth, groups, piece.left + at * LANES);
        following[at] = columns_at(step.weight, depth, groups, next + at * LANES);
    }
    step.chunk_bytes = step.weight->panel / STRIP * STRIP_BYTES;
    for (step.front = 0; step.front < depth; step.front += step.depth) {
        i64 back = max(step.front + kc, is_stream(piece.rows) ? round_up(k, RUN) - kc : 0);
        step.at = corner_at(&step, columns, step.front);
        step.next = back < depth ? corner_at(&step, columns, step.front + kc)
                                 : (struct corner){following};
        step.depth = min(back, depth) - step.front;
        step.a = a + round_up(piece.rows, MR) * step.front / RUN * RUN_FLOATS;
        multiply_block(target, step, piece, back >= depth, back < depth || has_next);
    }
}
