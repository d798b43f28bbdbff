// Copying strided matrices into the forms that the microkernels read.
#pragma once
#include "element.h"

#define PAIRS2(i) i, i + LANES, i + 1, i + 1 + LANES
#define PAIRS4(i) PAIRS2(i), PAIRS2(i + 2)
#if LANES == 4
#define PAIRS PAIRS2
#elif LANES == 8
#define PAIRS PAIRS4
#else
#define PAIRS(i) PAIRS4(i), PAIRS4(i + 4)
#endif
#define ZIP(x, y, from) SHUFFLE(x, y, PAIRS(from))

// Zipping row i with row i + LANES / 2, log2(LANES) times over, transposes a square.
INLINE void transpose(vec rows[LANES]) {
    vec zipped[LANES];
    UNROLL for (int pass = 0; pass < __builtin_ctz(LANES); pass++) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIP(rows[i], rows[i + LANES / 2], 0);
            zipped[2 * i + 1] = ZIP(rows[i], rows[i + LANES / 2], LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

// bf16 moves in pairs, which halves the shuffles, and may stay so.
#define SQUARE_COLS (ELEMENT == 1 ? 2 * LANES : LANES)

INLINE void transpose_square(float *to, i64 to_row, const element *from, i64 from_row,
                             const int keeps_pairs) {
    vec rows[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
        rows[i] = ELEMENT == 1 ? load_pairs(from + i * from_row) : DECODE(from + i * from_row);
    transpose(rows);
    UNROLL for (int i = 0; i < LANES; i++)
        if (ELEMENT == 1 && !keeps_pairs) {
            store(to + 2 * i * to_row, first_of_pairs(rows[i]));
            store(to + (2 * i + 1) * to_row, second_of_pairs(rows[i]));
        } else {
            store(to + i * to_row, rows[i]);
        }
}

// to[j][i] = from[i][j], for a source of `rows` by `cols`.
static void copy_transposed(float *to, i64 to_row, const element *from, i64 from_row, i64 rows,
                            i64 cols) {
    if (rows < LANES || cols < SQUARE_COLS) {
        for (i64 i = 0; i < rows; i++)
            for (i64 j = 0; j < cols; j++)
                to[j * to_row + i] = DECODE_ONE(from + i * from_row + j);
        return;
    }
    for (i64 top = 0; top < rows; top += LANES)
        for (i64 left = 0; left < cols; left += SQUARE_COLS) {
            // The last ones overlap.
            i64 i = min(top, rows - LANES), j = min(left, cols - SQUARE_COLS);
            transpose_square(to + j * to_row + i, to_row, from + i * from_row + j, from_row, 0);
        }
}

// One cache line more than a whole number of them, so that rows fall in different cache sets.
INLINE i64 packed_row(i64 depth) { return round_up(depth, LINE) | LINE; }

// It may fill the rest of its last vector.
INLINE void decode_run(float *to, const element *from, i64 count) {
    if (!ELEMENT) return (void)memcpy(to, from, count * sizeof(float));
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, DECODE(from + i));
    if (i < count) store(to + i, DECODE_LANES((vec){0}, from + i, lanes_below(count - i)));
}

// Lay `count` lines of A, or of B for DOT, out along K.
static void pack_lines(float *to, const element *from, i64 line_stride, i64 depth_stride, i64 count,
                       i64 depth) {
    if (depth_stride != 1) {
        copy_transposed(to, packed_row(depth), from, depth_stride, depth, count);
        return;
    }
    for (i64 i = 0; i < count; i++)
        decode_run(to + i * packed_row(depth), from + i * line_stride, depth);
}

// Lay B out in panels NR wide, padding the last to whole vectors with zeros.
OUTLINE void pack_panels(float *to, const element *from, i64 col_stride, i64 depth_stride, i64 cols,
                         i64 depth) {
    i64 whole = cols / NR * NR, rest = cols - whole;
    if (col_stride != 1) {
        for (i64 k = 0; rest % LANES && k < depth; k++)
            store(to + whole * depth + k * NR + rest / LANES * LANES, (vec){0});
        for (i64 j = 0; j < cols; j += NR)
            copy_transposed(to + j * depth, NR, from + j * col_stride, col_stride,
                            min(NR, cols - j), depth);
        return;
    }
    for (i64 k = 0; k < depth; k++, from += depth_stride, to += NR) {
        // Rows lie too far apart for the hardware to prefetch across them.
        for (i64 j = 0; j < cols; j += LINE_ELEMENTS)
            __builtin_prefetch(from + 4 * depth_stride + j);
        for (i64 j = 0; j < whole; j += NR)
            UNROLL for (int v = 0; v < NR; v += LANES)
                store(to + j * depth + v, DECODE(from + j + v));
        for (i64 v = 0; v < rest; v += LANES)
            store(to + whole * depth + v,
                  DECODE_LANES((vec){0}, from + whole + v, lanes_below(rest - v)));
    }
}

// ---------------------------------------------------------------------------------- pairs of bf16
//
// These reorder the whole lines of what is packed already, so that they serve any way of packing.

// To match a B that is read in pairs: a vector of firsts and one of seconds, or one of pairs.
OUTLINE void pair_lines(float *lines, i64 count, i64 depth) {
    for (i64 i = 0; i < count; i++, lines += packed_row(depth))
        for (i64 k = 0; k < whole_lines(depth); k += 2 * LANES) {
            vec low = load(lines + k), high = load(lines + k + LANES);
            vec firsts = even_lanes(low, high), seconds = odd_lanes(low, high);
            if (BF16_DOT) store(lines + k / 2, as_pairs(firsts, seconds));
            else store(lines + k, firsts), store(lines + k + LANES, seconds);
        }
}

#if BF16_DOT
OUTLINE void pair_panels(float *panels, i64 cols, i64 depth) {
    for (i64 j = 0; j < cols; j += NR, panels += NR * depth)
        for (i64 k = 0; k < whole_lines(depth); k += 2)
            for (i64 v = 0; v < min(NR, cols - j); v += LANES)
                store(panels + k / 2 * NR + v,
                      as_pairs(load(panels + k * NR + v), load(panels + (k + 1) * NR + v)));
}

// A B that lies along K holds its pairs already. `cols` is whole panels.
OUTLINE void pack_paired_panels(float *to, const element *from, i64 col_stride, i64 cols,
                                i64 depth) {
    i64 paired = whole_lines(depth);
    for (i64 j = 0; j < cols; j += NR, to += NR * depth, from += NR * col_stride) {
        for (i64 v = 0; v < NR; v += LANES)
            for (i64 k = 0; k < paired; k += 2 * LANES)
                transpose_square(to + k / 2 * NR + v, NR, from + v * col_stride + k, col_stride, 1);
        copy_transposed(to + paired * NR, NR, from + paired, col_stride, NR, depth - paired);
    }
}
#endif
