// The tiles of packed.h whose sums are floats. They decode the weight, or multiply it as it lies.
#include "step.h"

#define RUN CHUNK
#define RUN_FLOATS A_CHUNK

// Each has A_CHUNK, the floats that a chunk of a row is packed into, and these three functions.
#if QUADS
#include "quads.h"
#else
#define A_CHUNK (CHUNK >> BF16_DOT)  // pairs of bf16 stay as they are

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

INLINE void add_chunk(vec sums[MR][NV], const float *a, const char *b[NV], const i64 ahead[NV],
                      const float *staged, const vec zero[NV], const int vectors) {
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
}
#endif

// One vector of columns, dequantized into its place in a tile that is `width` floats wide.
OUTLINE void stage_vector(const struct step *step, i64 at, float *to, i64 width) {
    const char *strip = strip_at(&step->at, at);
    const i64 stride = step->chunk_bytes, to_zeros = zeros_offset(step->weight);
    const struct factors factors = factors_at(step, at);
    for (i64 k = 0, later = 0; k < step->depth; later++) {
        const float *scales = in_group(factors.scales, later);
        const vec scale = load_scales(scales), zero = load_zero_points(scales + to_zeros);
        const i64 end = group_end(step, later);
        fetch_factors(factors, later, to_zeros);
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
    i64 ahead[NV];
    struct factors factors[NV];
    UNROLL for (int v = 0; v < vectors; v++) {
        b[v] = strip_at(&step->at, at + v), ahead[v] = fetch_distance(step, at + v);
        factors[v] = factors_at(step, at + v);
    }
    const float *a = step->a, *staged = step->stage + at * LANES * step->depth;
    const i64 stride = step->chunk_bytes, to_zeros = zeros_offset(step->weight);
    const int scales_sums = FORMAT && !STAGED;
    i64 depth = 0, later = 0, end;
    do {
        vec sums[MR][NV], zero[NV];
        UNROLL for (int v = 0; v < vectors; v++) {
            UNROLL for (int i = 0; i < MR; i++) sums[i][v] = (vec){0};
            if (!scales_sums) continue;
            zero[v] = load_zero_points(in_group(factors[v].scales, later) + to_zeros);
            if (v % (STRIP / LANES) == 0) fetch_factors(factors[v], later, to_zeros);
        }
        end = scales_sums ? group_end(step, later) : step->depth;
        do {
            add_chunk(sums, a, b, ahead, staged, zero, vectors);
            a += MR * A_CHUNK, staged += CHUNK * vectors * LANES;
            UNROLL for (int v = 0; v < vectors; v++) {
                b[v] += stride;
                IN_REGISTER(b[v]);
            }
        } while ((depth += CHUNK) < end);
        const int first = !step->front && !later;
        float *to = step->sums + at * MR * LANES;
        UNROLL for (int v = 0; v < vectors; v++) {
            const vec scale = scales_sums ? load_scales(in_group(factors[v].scales, later)) : splat(1);
            UNROLL for (int i = 0; i < MR; i++, to += LANES)
                store(to, first ? sums[i][v] * scale : sums[i][v] * scale + load(to));
        }
        later++;
    } while (scales_sums && end < step->depth);
}

INLINE void add_leftovers(const struct step *step, i64 vectors) {}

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
