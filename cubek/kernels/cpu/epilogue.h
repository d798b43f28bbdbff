// The bias and the activation, on finished sums, which are then rounded.
//
// GELU and SiLU are x times a factor from 0 to 1, so NaN and infinities come out as torch's do.
#pragma once
#include "element.h"

enum activation { IDENTITY, RELU, GELU, SILU };  // as routine.py numbers them

INLINE vec magnitude(vec x) { return (vec)((ivec)x & INT32_MAX); }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// The highest power comes first.
INLINE vec polynomial(vec x, const float *terms, int count) {
    vec sum = splat(terms[0]);
    UNROLL for (int i = 1; i < count; i++) sum = sum * x + terms[i];
    return sum;
}

// e^x for x <= 0. It is 0 for NaN, and from -80 down: products would soon be subnormal, and slow.
INLINE vec exp_of_negative(vec x) {
    static const float taylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1, 1};
    const float rounder = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    ivec in_range = x > -80.f;
    x = choose(in_range, x, splat(0));
    vec shifted = x * 0x1.715476p0f + rounder, doublings = shifted - rounder;
    vec rest = x - doublings * ln2_high - doublings * ln2_low;
    vec power = (vec)(((ivec)shifted & 255) << 23);
    return choose(in_range, polynomial(rest, taylor, 8) * power, splat(0));
}

// The normal distribution's tail past |x| is e^(-x^2 / 2) t p(t), with t = 1 / (1 + 0.35 |x|).
// p is a minimax fit for |x| <= 14, with a relative error of 3.2e-8.
INLINE vec gelu(vec x) {
    static const float fit[] = {-0.0291444194f, 0.143964812f,   -0.255700946f,
                                0.159159914f,   -0.0231006183f, 0.105504327f,
                                0.119833753f,   0.139861748f,   0.139621407f};
    vec t = 1.f / (1.f + 0.35f * magnitude(x));
    vec tail = exp_of_negative(-0.5f * x * x) * (t * polynomial(t, fit, 9));
    return x * choose(x < 0.f, tail, 1.f - tail);
}

INLINE vec silu(vec x) {
    vec small = exp_of_negative(-magnitude(x));
    return x * choose(x < 0.f, small, splat(1)) / (1.f + small);
}

INLINE vec activate(vec x, i64 activation) {
    switch (activation) {
#if FUSED  // so that editing one leaves plain products' results fresh
        case RELU: return choose(x < 0.f, splat(0), x);
        case GELU: return gelu(x);
        case SILU: return silu(x);
#endif
        default: return x;
    }
}

// `bias` is NULL, or starts at the same column as `c`; if it runs `down`, at the same row. In fp32,
// the sums may be `c` itself. Not inlined: its constants would compete with the microkernel for
// registers.
OUTLINE void finish_rows(element *c, i64 c_row, const float *sums, i64 sums_row, i64 rows, i64 cols,
                         const element *bias, int down, i64 activation) {
    i64 whole = cols / LANES * LANES;
    lanes rest = lanes_below(cols - whole);
    const element *across = FUSED && !down ? bias : NULL;
    for (i64 i = 0; i < rows; i++, c += c_row, sums += sums_row) {
        // Adding -0 changes no float.
        vec of_row = splat(FUSED && bias && down ? DECODE_ONE(bias + i) : -0.f);
        for (i64 j = 0; j < whole; j += LANES) {
            vec value = load(sums + j) + (across ? DECODE(across + j) : of_row);
            store_elements(c + j, activate(value, activation), ALL_LANES);
        }
        if (!rest) continue;
        vec last = load_lanes((vec){0}, sums + whole, rest);
        last += across ? DECODE_LANES((vec){0}, across + whole, rest) : of_row;
        store_elements(c + whole, activate(last, activation), rest);
    }
}
