// The microkernels. Each updates one register tile of C from a sliver of A, whose rows lie along K.
#pragma once
#include "vector.h"

// Up to MR rows of one cache block.
struct sliver {
    const float *a;
    float *c;
    i64 a_row, c_row;
    i64 rows, depth;
    int first;  // the first block along K overwrites C, and the rest add to it
    int cold;   // B is read in place, and for the first time
};

// The lines of a tile. Past the edge they repeat the last one, whose results are dropped.
INLINE void point_at_lines(const float **lines, int wanted, const float *first, i64 stride,
                           i64 count) {
    UNROLL for (int i = 0; i < wanted; i++) lines[i] = first + min(i, count - 1) * stride;
}

// ------------------------------------------------------------------ vectors along K

INLINE float sum_lanes(vec value) {
    typedef float quad __attribute__((vector_size(16)));
    union { vec whole; quad parts[LANES / 4]; } split = {value};
    quad sum = split.parts[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

#define DOT_COLS (DOT ? NR : 1)  // the other form takes the odd columns of a thin edge one by one

INLINE void dot_tile(const struct sliver *sliver, const float *lines, i64 b_stride, i64 col,
                     i64 cols) {
    i64 rows = sliver->rows, depth = sliver->depth, k = 0;
    const float *a[MR], *b[DOT_COLS];
    point_at_lines(a, MR, sliver->a, sliver->a_row, rows);
    point_at_lines(b, DOT_COLS, lines, b_stride, cols);
    vec sums[MR][DOT_COLS];
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < DOT_COLS; j++)
        sums[i][j] = (vec){0};
    for (; k + LANES <= depth; k += LANES) {
        vec left[MR];
        UNROLL for (int i = 0; i < MR; i++) left[i] = load(a[i] + k);
        UNROLL for (int j = 0; j < DOT_COLS; j++) {
            vec right = load(b[j] + k);
            UNROLL for (int i = 0; i < MR; i++) sums[i][j] += left[i] * right;
        }
    }
    float totals[MR][DOT_COLS];
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < DOT_COLS; j++)
        totals[i][j] = sum_lanes(sums[i][j]);
    for (; k < depth; k++)
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < DOT_COLS; j++)
            totals[i][j] += a[i][k] * b[j][k];
    float *c = sliver->c + col;
    for (i64 i = 0; i < rows; i++, c += sliver->c_row)
        for (i64 j = 0; j < min(DOT_COLS, cols); j++)
            c[j] = sliver->first ? totals[i][j] : c[j] + totals[i][j];
}

#if !DOT
// ------------------------------------------------------------------ vectors along N

#define NV (NR / LANES)
#define EDGE_ROW (LANES + NR)  // with room on the left for a vector that was moved back

// The part of a tile that lies inside C. A copy in every microkernel would slow each build.
OUTLINE void write_edge(float *c, i64 c_row, const float *sums, i64 rows, i64 cols, int first) {
    i64 whole = cols / LANES * LANES;
    lanes rest = lanes_below(cols - whole);
    for (i64 i = 0; i < rows; i++, c += c_row, sums += EDGE_ROW) {
        for (i64 j = 0; j < whole; j += LANES)
            store(c + j, first ? load(sums + j) : load(c + j) + load(sums + j));
        if (!rest) continue;
        vec last = load(sums + whole);
        store_lanes(c + whole, first ? last : load_lanes((vec){0}, c + whole, rest) + last, rest);
    }
}

// Hardware prefetchers lose track of B's rows at some strides, and a product can take ten times as
// long. So a tile that reads a cold B asks for a later tile's columns. A warm one would lose 4%.
#define COLS_AHEAD (4 * LINE)

// The last vector is read `back` columns early, so that it can end where B does.
INLINE void add_products(vec sums[MR][NV], const float *a[MR], const float *b, i64 b_stride,
                         i64 depth, i64 back, const int vectors, const int cold) {
    _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; k++, b += b_stride) {
        UNROLL for (int j = 0; j < cold * NR; j += LINE) __builtin_prefetch(b + COLS_AHEAD + j);
        vec right[NV];
        UNROLL for (int v = 0; v < vectors; v++)
            right[v] = load(b + v * LANES - (v == vectors - 1) * back);
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int v = 0; v < vectors; v++)
            sums[i][v] += a[i][k] * right[v];
    }
}

INLINE void panel_tile(const struct sliver *sliver, const float *b, i64 b_stride, i64 col, i64 cols,
                       i64 back, const int vectors) {
    i64 rows = sliver->rows, depth = sliver->depth, c_row = sliver->c_row;
    int first = sliver->first;
    float *c = sliver->c + col;
    const float *a[MR];
    point_at_lines(a, MR, sliver->a, sliver->a_row, rows);
    vec sums[MR][NV];
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int v = 0; v < vectors; v++) {
        sums[i][v] = (vec){0};
        if (MR > 1) __builtin_prefetch(c + i * c_row + v * LANES, 1);
    }
    // Two loops, because a branch inside one costs up to a third of its speed.
    if (vectors == NV && sliver->cold) add_products(sums, a, b, b_stride, depth, back, vectors, 1);
    else add_products(sums, a, b, b_stride, depth, back, vectors, 0);
    if (rows == MR && cols == vectors * LANES) {
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int v = 0; v < vectors; v++) {
            float *to = c + i * c_row + v * LANES;
            store(to, first ? sums[i][v] : load(to) + sums[i][v]);
        }
        return;
    }
    float edge[MR * EDGE_ROW], *corner = edge + LANES;
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int v = 0; v < vectors; v++)
        store(corner + i * EDGE_ROW + v * LANES - (v == vectors - 1) * back, sums[i][v]);
    write_edge(c, c_row, corner, rows, cols, first);
}

// A last panel with fewer vectors runs a copy of the microkernel with only as many as it needs.
static void narrow_tile(const struct sliver *sliver, const float *b, i64 b_stride, i64 col,
                        i64 cols, i64 back) {
    UNROLL for (int vectors = 1; vectors <= (NV > 1 ? NV - 1 : 1); vectors++)
        if (ceil_div(cols, LANES) == vectors)
            panel_tile(sliver, b, b_stride, col, cols, back, vectors);
}
#endif
