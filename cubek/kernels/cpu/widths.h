// Vectors of floats, from and to narrower types in memory.
//
// GCC splits a generic conversion into many instructions, so on x86 each is spelt out.
#pragma once
#include "vector.h"

typedef uint16_t halves __attribute__((vector_size(LANES * 2), aligned(1), may_alias));
typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__AVX2__))
#ifdef __clang__
#define ANYWHERE "v"  // given the choice, Clang always goes through memory
#else
#define ANYWHERE "vm"
#endif
#define CONVERTED(type, instruction, where, from)              \
    ({                                                         \
        type result;                                           \
        __asm__(instruction " %1, %0" : "=v"(result) : where(from)); \
        result;                                                \
    })
INLINE uvec widen_uint16(halves narrow) { return CONVERTED(uvec, "vpmovzxwd", ANYWHERE, narrow); }
INLINE vec widen_fp16(halves narrow) { return CONVERTED(vec, "vcvtph2ps", ANYWHERE, narrow); }
INLINE halves round_to_fp16(vec wide) { return CONVERTED(halves, "vcvtps2ph $0,", "v", wide); }
INLINE float one_fp16(uint16_t bits) {
    typedef float quad __attribute__((vector_size(16)));
    typedef uint32_t words __attribute__((vector_size(16)));
    return CONVERTED(quad, "vcvtph2ps", "v", (words){bits})[0];
}
#else
typedef _Float16 fp16s __attribute__((vector_size(LANES * 2)));
INLINE float one_fp16(uint16_t bits) {
    return (union { uint16_t bits; _Float16 value; }){bits}.value;
}
#ifdef __aarch64__
#define CONVERTED(type, instruction, from)                   \
    ({                                                       \
        type result;                                         \
        __asm__(instruction : "=w"(result) : "w"(from));     \
        result;                                              \
    })
INLINE uvec widen_uint16(halves narrow) { return CONVERTED(uvec, "uxtl %0.4s, %1.4h", narrow); }
INLINE vec widen_fp16(halves narrow) { return CONVERTED(vec, "fcvtl %0.4s, %1.4h", narrow); }
INLINE halves round_to_fp16(vec wide) { return CONVERTED(halves, "fcvtn %0.4h, %1.4s", wide); }
#else
INLINE uvec widen_uint16(halves narrow) { return __builtin_convertvector(narrow, uvec); }
INLINE vec widen_fp16(halves narrow) { return __builtin_convertvector((fp16s)narrow, vec); }
INLINE halves round_to_fp16(vec wide) { return (halves)__builtin_convertvector(wide, fp16s); }
#endif
#endif

INLINE vec widen_bf16(halves narrow) { return (vec)(widen_uint16(narrow) << 16); }
INLINE float one_bf16(uint16_t bits) {
    return (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value;
}
INLINE uvec load_uint16(const void *from) { return widen_uint16(*(const halves *)from); }
INLINE vec load_bf16(const void *from) { return widen_bf16(*(const halves *)from); }
INLINE vec load_fp16(const void *from) { return widen_fp16(*(const halves *)from); }

// To nearest, ties to even. A NaN is kept out of the addition, which could carry it to zero.
INLINE halves round_to_bf16(vec wide) {
    uvec bits = (uvec)wide, is_nan = (uvec)(wide != wide);
    uvec rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    rounded = (rounded & ~is_nan) | (0x7fc0 & is_nan);
#if LANES == 16 && defined(__AVX512F__)
    return CONVERTED(halves, "vpmovdw", "v", rounded);
#else
    return __builtin_convertvector(rounded, halves);
#endif
}

// ---------------------------------------------------------------------------------- some lanes
//
// The other lanes are loaded as zeros, and memory under them need not exist.

#if LANES == 16 && defined(__AVX512BW__)
typedef short shorts __attribute__((vector_size(32)));
INLINE halves load_halves(const void *from, lanes which) {
    return (halves)__builtin_ia32_loaddquhi256_mask(from, (shorts){0}, which);
}
INLINE void store_halves(void *to, halves value, lanes which) {
    if (__builtin_constant_p(which) && which == ALL_LANES) *(halves *)to = value;
    else __builtin_ia32_storedquhi256_mask(to, (shorts)value, which);
}
#else
OUTLINE halves load_each_half(const void *from, lanes which) {
    halves value = {0};
    UNROLL for (int i = 0; i < LANES; i++) if (which >> i & 1) value[i] = ((uint16_t *)from)[i];
    return value;
}
INLINE halves load_halves(const void *from, lanes which) {
#if LANES == 8 && defined(__AVX2__)
    // AVX2 masks nothing this narrow. But a page that holds one of the lanes can be read whole.
    if (__builtin_expect(which && (uintptr_t)from % 4096 <= 4096 - sizeof(halves), 1)) {
        const halves bits = {1, 2, 4, 8, 16, 32, 64, 128};
        return *(const halves *)from & (halves)(((uint16_t)which & bits) == bits);
    }
    if (!which) return (halves){0};
#endif
    return which == ALL_LANES ? *(const halves *)from : load_each_half(from, which);
}
INLINE void store_halves(void *to, halves value, lanes which) {
    if (which == ALL_LANES) *(halves *)to = value;
    else for (; which; which &= which - 1)
        memcpy((uint16_t *)to + __builtin_ctz(which), (uint16_t *)&value + __builtin_ctz(which), 2);
}
#endif

// ---------------------------------------------------------------------------------- pairs of bf16
//
// A lane holds two neighbours in memory. `as_pairs` takes floats that were widened from bf16.

INLINE vec load_pairs(const void *from) { return *(const loose_vec *)from; }
INLINE vec as_pairs(vec first, vec second) { return (vec)((uvec)first >> 16 | (uvec)second); }
INLINE vec first_of_pairs(vec pairs) { return (vec)((uvec)pairs << 16); }
INLINE vec second_of_pairs(vec pairs) {
#if LANES == 8 && defined(__AVX2__)
    // The mask stays in memory, since a tile may take all 16 registers.
    static const ivec high = {-65536, -65536, -65536, -65536, -65536, -65536, -65536, -65536};
    __asm__("vandps %1, %0, %0" : "+x"(pairs) : "m"(high));
    return pairs;
#else
    return (vec)((uvec)pairs & 0xffff0000);
#endif
}

// The instruction takes subnormal numbers as zeros, as it does in torch's own kernels.
INLINE vec add_pair_products(vec sums, vec a, vec b) {
#if LANES == 16 && defined(__AVX512BF16__)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    sums += second_of_pairs(a) * second_of_pairs(b);
    return sums + first_of_pairs(a) * first_of_pairs(b);
#endif
}
