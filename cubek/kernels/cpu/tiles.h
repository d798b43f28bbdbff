// The microkernels. Each updates one register tile of sums from a sliver of A, whose rows lie along
// K. A is floats. B is floats too, unless it is `narrow`: 16-bit elements that are read in place.
#pragma once
#include "element.h"

// Lines of the next block of B. A tile asks for them as it walks K, so that memory is read while it
// multiplies: `each` of them, from the one in its own first column.
struct ahead {
    const element *lines;
    i64 stride, count, each;
};

// Up to MR rows of one cache block.
struct sliver {
    const float *a;
    float *c;
    i64 a_row, c_row;
    i64 rows, depth;
    int first;  // the first block along K overwrites C, and the rest add to it
    int cold;   // B is read in place, and is narrow or is read for the first time
    struct ahead ahead;
};

INLINE struct ahead ahead_of(const struct sliver *sliver, i64 col) {
    struct ahead all = sliver->ahead;
    return (struct ahead){all.lines + col * all.stride, all.stride, min(all.each, all.count - col)};
}

// Into L2, since L1 would lose them before their turn.
INLINE void ask_for(struct ahead ahead, i64 k) {
    const element *line = ahead.lines + k;
    for (i64 left = ahead.count; left > 0; left--, line += ahead.stride)
        __builtin_prefetch(line, 0, 2);
}

INLINE const void *b_at(const void *b, i64 offset, const int narrow) {
    return (const char *)b + offset * (narrow ? sizeof(element) : sizeof(float));
}

INLINE vec load_b(const void *b, i64 offset, const int narrow) {
    return narrow ? DECODE((const element *)b + offset) : load((const float *)b + offset);
}

// The lines of a tile. Past the edge they repeat the last one, whose results are dropped.
INLINE void point_at_lines(const float **lines, int wanted, const float *first, i64 stride,
                           i64 count) {
    UNROLL for (int i = 0; i < wanted; i++) lines[i] = first + min(i, count - 1) * stride;
}

// ------------------------------------------------------------------ vectors along K

#define DOT_COLS (DOT ? NR : 1)  // the other form takes the odd columns of a thin edge one by one
#define DOTS (MR * DOT_COLS)

#define IN_QUAD(i) i, i + 2, i + LANES, i + LANES + 2
#define QUAD(i) i, i + 1, i + 2, i + 3
#if LANES == 4
#define IN_QUADS IN_QUAD
#define OF_QUADS QUAD  // never reached
#elif LANES == 8
#define IN_QUADS(i) IN_QUAD(i), IN_QUAD(i + 4)
#define OF_QUADS(i) QUAD(i), QUAD(i + 8)
#else
#define IN_QUADS(i) IN_QUAD(i), IN_QUAD(i + 4), IN_QUAD(i + 8), IN_QUAD(i + 12)
#define OF_QUADS(i) QUAD(i), QUAD(i + 8), QUAD(i + 16), QUAD(i + 24)
#endif

// Leaves the total of vector i in float i. Each pass folds two vectors into one, by adding
// neighbouring lanes and then neighbouring fours of them, which are the cheap shuffles.
INLINE void sum_lanes(vec sums[DOTS]) {
    UNROLL for (int pass = 0; pass < __builtin_ctz(LANES); pass++) {
        const int last = (DOTS - 1) >> pass;
        UNROLL for (int i = 0; i < DOTS; i += 2) {
            if (i > last) continue;
            vec x = sums[i], y = sums[min(i + 1, last)];
            sums[i / 2] = pass < 2 ? SHUFFLE(x, y, IN_QUADS(0)) + SHUFFLE(x, y, IN_QUADS(1))
                                   : SHUFFLE(x, y, OF_QUADS(0)) + SHUFFLE(x, y, OF_QUADS(4));
        }
    }
}

// What one step multiplies: a vector, its lanes `which`, or some of a vector of pairs.
enum step { VECTOR, LAST_LANES, FIRSTS, SECONDS, BOTH };

INLINE vec left_of(const float *a, i64 k, const enum step step, lanes which) {
    if (step == LAST_LANES) return load_lanes((vec){0}, a + k, which);
    if (step == BOTH) return load_pairs((const element *)a + k);
    return load(a + k + (step == SECONDS) * LANES);
}

INLINE vec right_of(const void *b, i64 k, const enum step step, lanes which, const int narrow) {
    const element *elements = (const element *)b + k;
    switch (step) {
        case VECTOR: return load_b(b, k, narrow);
        case FIRSTS: return first_of_pairs(load_pairs(elements));
        case SECONDS: return second_of_pairs(load_pairs(elements));
        case BOTH: return load_pairs(elements);
        default:
            if (narrow) return DECODE_LANES((vec){0}, elements, which);
            return load_lanes((vec){0}, (const float *)b + k, which);
    }
}

// The shorter side of the tile is held in registers while the longer one passes.
INLINE void add_dots(vec sums[DOTS], const float *a[MR], const void *b[DOT_COLS], i64 k,
                     const enum step step, lanes which, const int narrow) {
    vec left[MR], right[DOT_COLS];
    UNROLL for (int n = 0; n < DOTS; n++) {
        const int i = MR > DOT_COLS ? n / DOT_COLS : n % MR;
        const int j = MR > DOT_COLS ? n % DOT_COLS : n / MR;
        if (!j) left[i] = left_of(a[i], k, step, which);
        if (!i) right[j] = right_of(b[j], k, step, which, narrow);
        vec *sum = sums + i * DOT_COLS + j;
        if (step == BOTH) *sum = add_pair_products(*sum, left[i], right[j]);
        else if (MR == 1 || DOT_COLS == 1) *sum += left[i] * right[j];  // the load joins it
        else *sum = add_in_order(*sum, left[i], right[j]);
    }
}

// Into L1. Asking L2 for a line that it already has would take as long as loading it. A Zen 3,
// which has AVX2, is up to 15% slower 12 lines ahead than 4.
#define STREAM_AHEAD ((LANES == 8 ? 4 : 12) * LINE_ELEMENTS)

// Where B is taken in pairs, A has been through `pair_lines`. Columns that are `streams` lie
// `apart` in C, span all of K, and ask for their own lines and not for those `ahead`.
INLINE void dot_tile(const struct sliver *sliver, const void *lines, i64 b_stride, i64 col,
                     i64 cols, i64 apart, struct ahead ahead, const int narrow, const int streams) {
    const int in_pairs = BF16_DOT || (ELEMENT == 1 && narrow), unit = (1 + in_pairs) * LANES;
    i64 rows = sliver->rows, depth = sliver->depth, k = 0;
    const float *a[MR];
    const void *b[DOT_COLS];
    point_at_lines(a, MR, sliver->a, sliver->a_row, rows);
    UNROLL for (int j = 0; j < DOT_COLS; j++)
        b[j] = b_at(lines, min(j, cols - 1) * b_stride, narrow);
    vec sums[DOTS];
    UNROLL for (int i = 0; i < DOTS; i++) sums[i] = (vec){0};
    for (; k < whole_lines(depth); k += LINE_ELEMENTS) {
        if (!streams) ask_for(ahead, k);
        UNROLL for (int j = 0; j < streams * DOT_COLS; j++)
            __builtin_prefetch(b_at(b[j], k + STREAM_AHEAD, narrow));
        UNROLL for (int at = 0; at < LINE_ELEMENTS; at += unit) {
            add_dots(sums, a, b, k + at, BF16_DOT ? BOTH : in_pairs ? FIRSTS : VECTOR, 0, narrow);
            if (BF16_DOT || !in_pairs) continue;
            __asm__("" ::: "memory");  // so that B is loaded again: no register is free to keep it
            add_dots(sums, a, b, k + at, SECONDS, 0, narrow);
        }
    }
    for (; k < depth; k += LANES) add_dots(sums, a, b, k, LAST_LANES, lanes_below(depth - k), narrow);
    sum_lanes(sums);
    float totals[DOTS + LANES], *c = sliver->c + col;
    UNROLL for (int i = 0; i < DOTS; i += LANES) store(totals + i, sums[i / LANES]);
    for (i64 i = 0; i < rows; i++, c += sliver->c_row) {
        const float *row = totals + i * DOT_COLS;
        if (streams) UNROLL for (int j = 0; j < DOT_COLS; j++) c[j * apart] = row[j];
        else if (sliver->first && cols >= DOT_COLS) memcpy(c, row, DOT_COLS * sizeof(float));
        else for (i64 j = 0; j < min(DOT_COLS, cols); j++) c[j] = sliver->first ? row[j] : c[j] + row[j];
    }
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
#define COLS_AHEAD (4 * LINE_ELEMENTS)

// How a loop reads B: as floats, as floats that it asks for ahead, as elements that it asks for
// ahead, or as pairs.
enum reading { WARM, COLD, NARROW, IN_PAIRS };

// The last vector is read `back` columns early, so that it can end where B does.
INLINE void add_products(vec sums[MR][NV], const float *a[MR], const void *b, i64 b_stride, i64 k,
                         i64 end, i64 back, const int vectors, const enum reading reading) {
    const int narrow = reading == NARROW, asks = narrow || reading == COLD;
    b = b_at(b, k * b_stride, narrow);
    _Pragma("GCC unroll 2") for (; k < end; k++, b = b_at(b, b_stride, narrow)) {
        UNROLL for (int j = 0; j < asks * NR; j += LINE_ELEMENTS)
            __builtin_prefetch(b_at(b, COLS_AHEAD + j, narrow));
        vec right[NV];
        UNROLL for (int v = 0; v < vectors; v++)
            right[v] = load_b(b, v * LANES - (v == vectors - 1) * back, narrow);
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int v = 0; v < vectors; v++)
            if (reading != IN_PAIRS) sums[i][v] += a[i][k] * right[v];
            else sums[i][v] = add_pair_products(sums[i][v], splat(a[i][k]), right[v]);
    }
}

// Floats or pairs. To ask for the next block, it stops at each cache line's worth of K.
INLINE void add_warm_products(vec sums[MR][NV], const float *a[MR], const float *b, i64 b_stride,
                              i64 depth, i64 back, const int vectors, struct ahead ahead) {
    const i64 per_step = 1 + BF16_DOT, steps = BF16_DOT ? whole_lines(depth) / 2 : depth;
    const i64 run = ahead.count > 0 ? LINE_ELEMENTS / per_step : steps;
    for (i64 k = 0; k < steps; k += run) {
        ask_for(ahead, k * per_step);
        add_products(sums, a, b, b_stride, k, min(k + run, steps), back, vectors,
                     BF16_DOT ? IN_PAIRS : WARM);
    }
    if (BF16_DOT) add_products(sums, a, b, b_stride, 2 * steps, depth, back, vectors, WARM);
}

INLINE void panel_tile(const struct sliver *sliver, const void *b, i64 b_stride, i64 col, i64 cols,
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
    if (!BF16_DOT && (ELEMENT || vectors == NV) && sliver->cold)
        add_products(sums, a, b, b_stride, 0, depth, back, vectors, ELEMENT ? NARROW : COLD);
    else
        add_warm_products(sums, a, b, b_stride, depth, back, vectors,
                          vectors == NV ? ahead_of(sliver, col) : (struct ahead){0});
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

// Not inlined, which leaves the general registers to its rows. Panels lie `per_col` bytes a column.
OUTLINE void full_tiles(const struct sliver *restrict sliver, const char *b, i64 b_stride,
                        i64 per_col, i64 end, i64 cols) {
    for (i64 col = 0; col < end; col += NR)
        panel_tile(sliver, b + col * per_col, b_stride, col, min(NR, cols - col), 0, NV);
}

// A last panel with fewer vectors runs a copy of the microkernel with only as many as it needs.
static void edge_tile(const struct sliver *sliver, const void *b, i64 b_stride, i64 col,
                      i64 cols, i64 back) {
    UNROLL for (int vectors = 1; vectors <= (NV > 1 ? NV - 1 : 1); vectors++)
        if (ceil_div(cols, LANES) == vectors)
            panel_tile(sliver, b, b_stride, col, cols, back, vectors);
}
#endif
