// Vectors of floats, from and to narrower types in memory.
//
// GCC splits a generic conversion into many instructions, so on x86 each is spelt out.
#pragma once
#include "vector.h"

typedef uint16_t halves __attribute__((vector_size(LANES * 2), aligned(1), may_alias));
typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__AVX2__))
#define WIDENED(instruction, type, from)                                   \
    ({                                                                     \
        vec wide;                                                          \
        __asm__(instruction " %1, %0" : "=v"(wide) : "m"(*(type *)(from))); \
        wide;                                                              \
    })
INLINE uvec load_uint16(const void *from) { return (uvec)WIDENED("vpmovzxwd", halves, from); }
INLINE ivec load_int8(const void *from) { return (ivec)WIDENED("vpmovsxbd", bytes, from); }
INLINE vec widen_fp16(halves narrow) {
    vec wide;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "xm"(narrow));
    return wide;
}
INLINE halves round_to_fp16(vec wide) {
    halves narrow;
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "v"(wide));
    return narrow;
}
#else
typedef _Float16 fp16s __attribute__((vector_size(LANES * 2)));
INLINE uvec load_uint16(const void *from) { return __builtin_convertvector(*(halves *)from, uvec); }
INLINE ivec load_int8(const void *from) { return __builtin_convertvector(*(bytes *)from, ivec); }
INLINE vec widen_fp16(halves narrow) { return __builtin_convertvector((fp16s)narrow, vec); }
INLINE halves round_to_fp16(vec wide) { return (halves)__builtin_convertvector(wide, fp16s); }
#endif

INLINE vec load_bf16(const void *from) { return (vec)(load_uint16(from) << 16); }
INLINE vec load_fp16(const void *from) { return widen_fp16(*(const halves *)from); }

// To nearest, ties to even. A NaN is kept out of the addition, which could carry it to zero.
INLINE halves round_to_bf16(vec wide) {
    uvec bits = (uvec)wide, is_nan = (uvec)(wide != wide);
    uvec rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector((rounded & ~is_nan) | (0x7fc0 & is_nan), halves);
}
