// A piece of C = A * B, for a weight in panels. Besides what block.h and panels.h list, a build has:
//   STAGED   1: a block of B is decoded once, into the cache. 0: every tile decodes it in registers
//   FETCHES  the cache lines of each strip of the next block that one sliver of A asks for
//
// A thread packs some rows of A for all of K, and takes the blocks of its columns in turn. While it
// multiplies one it fetches the next, since a weight comes from memory.
#include "epilogue.h"
#include "panels.h"
#include "team.h"

#define NV (NR / LANES)
#define A_CHUNK (CHUNK >> BF16_DOT)  // floats of one row: pairs of bf16 stay as they are
#define STRIP_LINES (STRIP_BYTES / 64)

// Or GCC works out every address before the loop, and keeps them on the stack.
#define IN_REGISTER(value) __asm__ volatile("" : "+r"(value))

// Where a block of B starts: each vector of its columns, and how far down them.
struct corner {
    const struct columns *columns;
    i64 bytes, group;
};

// Up to MR rows of A, by one block of B.
struct step {
    const struct weight *weight;
    struct corner at, next;
    i64 front, depth;  // in whole chunks
    i64 group_size, chunk_bytes;
    const float *a;
    float *sums;  // for each vector of columns, MR rows
    float *stage;
    i64 line;  // the first of each strip of the next block that it asks for, if there are as many
};

// ------------------------------------------------------------------ one tile
//
// `at` counts vectors across the block, and `later` the groups down it.

INLINE const char *strip_at(const struct corner *corner, i64 at) {
    return corner->columns[at].values + corner->bytes;
}

INLINE i64 scales_at(const struct corner *corner, i64 at, i64 later) {
    return corner->columns[at].scales + (corner->group + later) * STRIP;
}

INLINE struct corner corner_at(const struct step *step, const struct columns *columns, i64 k) {
    return (struct corner){columns, k / CHUNK * step->chunk_bytes, FORMAT ? k / step->group_size : 0};
}

// How far into the block a group reaches.
INLINE i64 group_end(const struct step *step, i64 later) {
    return min(step->depth, (step->at.group + later + 1) * step->group_size - step->front);
}

INLINE void fetch(const void *line) { __builtin_prefetch(line, 0, 2); }

INLINE void fetch_scales(const struct step *step, i64 at, i64 later) {
    if (!FORMAT || step->line) return;
    const struct weight *weight = step->weight;
    fetch(scale_at(weight, weight->scales, scales_at(&step->next, at, later)));
    if (ZEROS) fetch(scale_at(weight, weight->zero_points, scales_at(&step->next, at, later)));
}

// One vector of columns, dequantized into its place in a tile that is `width` floats wide.
OUTLINE void stage_vector(const struct step *step, i64 at, float *to, i64 width) {
    const char *strip = strip_at(&step->at, at);
    const i64 stride = step->chunk_bytes;
    for (i64 k = 0, later = 0; k < step->depth; later++) {
        i64 scales = scales_at(&step->at, at, later), end = group_end(step, later);
        vec scale = load_scales(step->weight, scales), zero = load_zero_points(step->weight, scales);
        fetch_scales(step, at, later);
        for (; k < end; k += CHUNK, strip += stride, to += CHUNK * width) {
            vec rows[CHUNK];
            UNROLL for (int i = 0; i < CHUNK; i++) rows[i] = decode_weight(strip, i);
            UNROLL for (int i = 0; i < CHUNK; i++) store(to + i * width, (rows[i] - zero) * scale);
        }
    }
}

// A group's sums are scaled once it ends, unless the stage has been.
INLINE void multiply_tile(const struct step *step, i64 at, const int vectors) {
    const char *b[NV];
    UNROLL for (int v = 0; v < vectors; v++) b[v] = strip_at(&step->at, at + v);
    // With nothing to fetch it asks for what it reads: a branch would cost more.
    i64 ahead[NV];
    UNROLL for (int v = 0; v < vectors; v++)
        ahead[v] = step->line < STRIP_LINES ? strip_at(&step->next, at + v) + step->line * 64 - b[v] : 0;
    const float *a = step->a, *staged = step->stage + at * LANES * step->depth;
    const i64 stride = step->chunk_bytes;
    const int scales_sums = FORMAT && !STAGED;
    i64 depth = 0, later = 0, end;
    do {
        vec sums[MR][NV], zero[NV];
        UNROLL for (int v = 0; v < vectors; v++) {
            UNROLL for (int i = 0; i < MR; i++) sums[i][v] = (vec){0};
            if (!scales_sums) continue;
            zero[v] = load_zero_points(step->weight, scales_at(&step->at, at + v, later));
            fetch_scales(step, at + v, later);
        }
        end = scales_sums ? group_end(step, later) : step->depth;
        do {
            UNROLL for (int k = 0; k < A_CHUNK; k++) {
                if (k * FETCHES % A_CHUNK == 0)
                    UNROLL for (int v = 0; v < vectors; v += STRIP / LANES)
                        fetch(b[v] + ahead[v] + k * FETCHES / A_CHUNK * 64);
                vec right[NV];
                UNROLL for (int v = 0; v < vectors; v++) {
                    right[v] = STAGED     ? load(staged + (k * vectors + v) * LANES)
                               : BF16_DOT ? load_units(b[v], 2 * k)
                                          : decode_weight(b[v], k);
                    if (ZEROS && !STAGED) right[v] -= zero[v];
                }
                UNROLL for (int i = 0; i < MR; i++) {
                    vec left = splat(a[i * A_CHUNK + k]);
                    UNROLL for (int v = 0; v < vectors; v++)
                        sums[i][v] = BF16_DOT ? add_pair_products(sums[i][v], left, right[v])
                                              : add_in_order(sums[i][v], left, right[v]);
                }
            }
            a += MR * A_CHUNK, staged += CHUNK * vectors * LANES;
            UNROLL for (int v = 0; v < vectors; v++) {
                b[v] += stride;
                IN_REGISTER(b[v]);
            }
        } while ((depth += CHUNK) < end);
        const int first = !step->front && !later;
        float *to = step->sums + at * MR * LANES;
        UNROLL for (int v = 0; v < vectors; v++) {
            vec scale = splat(1);
            if (scales_sums) scale = load_scales(step->weight, scales_at(&step->at, at + v, later));
            UNROLL for (int i = 0; i < MR; i++, to += LANES)
                store(to, first ? sums[i][v] * scale : sums[i][v] * scale + load(to));
        }
        later++;
    } while (scales_sums && end < step->depth);
}

OUTLINE void whole_tile(const struct step *step, i64 at) { multiply_tile(step, at, NV); }
OUTLINE void edge_tile(const struct step *step, i64 at) { multiply_tile(step, at, 1); }

// ------------------------------------------------------------------ one block

// One sliver reads no block twice. So it walks all but the last as one, still a block behind what it
// fetches.
INLINE int is_stream(i64 rows) { return !STAGED && rows <= MR; }

// Two chunks of one row.
INLINE void pack_chunks(float *to, const element *from) {
    enum { PIECE = LANES < CHUNK ? LANES : CHUNK };
    UNROLL for (int at = 0; at < 2 * CHUNK; at += BF16_DOT ? CHUNK : PIECE) {
        float *into = to + at / CHUNK * MR * A_CHUNK + at % CHUNK;
        vec value = DECODE(from + at / LANES * LANES);
        if (BF16_DOT) memcpy(into, from + at, CHUNK * sizeof(element));
        else memcpy(into, (float *)&value + at % LANES, PIECE * sizeof(float));
    }
}

OUTLINE void pack_last(float *to, const element *from, i64 count) {
    memset(to, 0, A_CHUNK * sizeof(float));
    for (i64 i = 0; i < count; i++)
        if (BF16_DOT) memcpy((element *)to + i, from + i, sizeof(element));
        else to[i] = DECODE_ONE(from + i);
}

// For each block of K, slivers of MR rows; in a sliver, each row has a chunk in turn. Past the edge
// the last row repeats, and its results are dropped. `chosen` lists the rows, or is NULL.
OUTLINE void pack_rows(float *packed, const element *a, const int32_t *chosen, i64 rows, i64 k, i64 kc) {
    if (is_stream(rows)) kc = round_up(k, CHUNK);
    for (i64 top = 0; top < rows; top += MR) {  // so that each row is one long read
        const element *from[MR];
        UNROLL for (int i = 0; i < MR; i++) {
            i64 row = min(top + i, rows - 1);
            from[i] = a + (chosen ? chosen[row] : row) * k;
        }
        for (i64 front = 0; front < k; front += kc) {
            i64 at = front, back = min(front + kc, k);
            i64 chunks = round_up(rows, MR) * front / CHUNK + top * ceil_div(back - front, CHUNK);
            float *to = packed + chunks * A_CHUNK;
            for (; at + 2 * CHUNK <= back; at += 2 * CHUNK, to += 2 * MR * A_CHUNK)
                UNROLL for (int i = 0; i < MR; i++) pack_chunks(to + i * A_CHUNK, from[i] + at);
            for (; at < back; at += CHUNK, to += MR * A_CHUNK)
                for (int i = 0; i < MR; i++)
                    pack_last(to + i * A_CHUNK, from[i] + at, min(CHUNK, back - at));
        }
    }
}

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
            width = at + NV <= vectors ? NV : 1;
            for (i64 v = 0; STAGED && !sliver && v < width; v++)
                stage_vector(&step, at + v, step.stage + (at * step.depth + v) * LANES, width * LANES);
            if (width < NV) edge_tile(&step, at);
            else whole_tile(&step, at);
        }
        if (is_last) write_rows(target, step.sums, part);
        step.a += MR * step.depth / CHUNK * A_CHUNK;
        step.sums += MR * vectors * LANES;
    }
}

INLINE i64 packed_floats(i64 rows, i64 k) {
    return round_up(round_up(rows, MR) * ceil_div(k, CHUNK) * A_CHUNK, LINE);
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
        i64 back = is_stream(piece.rows) ? max(step.front + kc, depth - kc) : step.front + kc;
        step.at = corner_at(&step, columns, step.front);
        step.next = back < depth ? corner_at(&step, columns, step.front + kc)
                                 : (struct corner){following};
        step.depth = min(back, depth) - step.front;
        step.a = a + round_up(piece.rows, MR) * step.front / CHUNK * A_CHUNK;
        multiply_block(target, step, piece, back >= depth, back < depth || has_next);
    }
}
