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
INLINE void transpose_square(float *to, i64 to_row, const element *from, i64 from_row) {
    vec rows[LANES], zipped[LANES];
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = DECODE(from + i * from_row);
    UNROLL for (int pass = 0; pass < __builtin_ctz(LANES); pass++) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIP(rows[i], rows[i + LANES / 2], 0);
            zipped[2 * i + 1] = ZIP(rows[i], rows[i + LANES / 2], LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) store(to + i * to_row, rows[i]);
}

// to[j][i] = from[i][j], for a source of `rows` by `cols`.
static void copy_transposed(float *to, i64 to_row, const element *from, i64 from_row, i64 rows,
                            i64 cols) {
    if (rows < LANES || cols < LANES) {
        for (i64 i = 0; i < rows; i++)
            for (i64 j = 0; j < cols; j++)
                to[j * to_row + i] = DECODE_ONE(from + i * from_row + j);
        return;
    }
    for (i64 top = 0; top < rows; top += LANES)
        for (i64 left = 0; left < cols; left += LANES) {
            i64 i = min(top, rows - LANES), j = min(left, cols - LANES);  // the last ones overlap
            transpose_square(to + j * to_row + i, to_row, from + i * from_row + j, from_row);
        }
}

// One cache line more than a whole number of them, so that rows fall in different cache sets.
INLINE i64 packed_row(i64 depth) { return round_up(depth, LINE) | LINE; }

INLINE void decode_run(float *to, const element *from, i64 count) {
    if (sizeof(element) == sizeof(float)) memcpy(to, from, count * sizeof(float));
    else for (i64 i = 0; i < count; i++) to[i] = DECODE_ONE(from + i);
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
        for (i64 j = 0; j < cols; j += LINE) __builtin_prefetch(from + 4 * depth_stride + j);
        for (i64 j = 0; j < whole; j += NR)
            UNROLL for (int v = 0; v < NR; v += LANES)
                store(to + j * depth + v, DECODE(from + j + v));
        for (i64 v = 0; v < rest; v += LANES)
            store(to + whole * depth + v,
                  DECODE_LANES((vec){0}, from + whole + v, lanes_below(rest - v)));
    }
}
