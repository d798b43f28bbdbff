// The elements of a call's tensors, and the one place where they become floats and are rounded back.
// The build defines ELEMENT: 0 for fp32, 1 for bf16 and 2 for fp16.
#pragma once
#include "widths.h"

#if ELEMENT == 0
typedef float element;

#define DECODE_ONE(from) (*(from))
#define DECODE(from) load(from)
#define DECODE_LANES(rest, from, which) load_lanes(rest, from, which)

INLINE void store_elements(element *to, vec value, lanes which) {
    if (__builtin_constant_p(which) && which == ALL_LANES) store(to, value);
    else store_lanes(to, value, which);
}

#else
// A struct, so that no arithmetic can take its bits for a number.
typedef struct {
    uint16_t bits;
} element;

#if ELEMENT == 1
#define WIDEN widen_bf16
#define ROUND round_to_bf16
#define DECODE_ONE(from) one_bf16((from)->bits)
#else
#define WIDEN widen_fp16
#define ROUND round_to_fp16
#define DECODE_ONE(from) one_fp16((from)->bits)
#endif
#define DECODE(from) WIDEN(*(const halves *)(from))
#define DECODE_LANES(rest, from, which) ((vec)((ivec)(rest) | (ivec)WIDEN(load_halves(from, which))))

INLINE void store_elements(element *to, vec value, lanes which) {
    store_halves(to, ROUND(value), which);
}
#endif

#define LINE_ELEMENTS ((i64)(LINE * sizeof(float) / sizeof(element)))  // in a cache line

// Only this much of a depth is ever taken as pairs of bf16. What is left is taken as floats.
INLINE i64 whole_lines(i64 depth) { return depth & -LINE_ELEMENTS; }
