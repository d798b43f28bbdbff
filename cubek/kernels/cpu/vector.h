// Vectors of LANES floats: 16 (AVX-512), 8 (AVX2) or 4 (NEON). No access needs alignment.
#pragma once
#include <stdint.h>
#include <string.h>

typedef int64_t i64;
typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef vec loose_vec __attribute__((aligned(2), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#define UNROLL _Pragma("GCC unroll 32")
#define LINE 16  // floats in a cache line

INLINE i64 min(i64 x, i64 y) { return x < y ? x : y; }
INLINE i64 max(i64 x, i64 y) { return x > y ? x : y; }
INLINE i64 ceil_div(i64 x, i64 y) { return (x + y - 1) / y; }
INLINE i64 round_up(i64 x, i64 y) { return ceil_div(x, y) * y; }
INLINE vec load(const float *from) { return *(const loose_vec *)from; }
INLINE void store(float *to, vec value) { *(loose_vec *)to = value; }
INLINE vec splat(float value) { return value - (vec){0}; }

// A multiply-add that stays in its place, and leaves the sum in its register. Left to itself, the
// compiler mixes a tile's steps and spills, or loads an operand anew for each product.
INLINE vec add_in_order(vec sum, vec a, vec b) {
#ifdef __aarch64__
    __asm__ volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
#else
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
}

// Lanes of x and then y, picked by constants.
#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (ivec){__VA_ARGS__})
#endif

#if LANES == 4
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6
#elif LANES == 8
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#else
#define EVERY_OTHER(i)                                                                           \
    i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, i + 16, i + 18, i + 20, i + 22, i + 24, \
        i + 26, i + 28, i + 30
#endif
INLINE vec even_lanes(vec x, vec y) { return SHUFFLE(x, y, EVERY_OTHER(0)); }
INLINE vec odd_lanes(vec x, vec y) { return SHUFFLE(x, y, EVERY_OTHER(1)); }

// ---------------------------------------------------------------------------------- some lanes
//
// Memory under the other lanes is not touched, and need not exist. `load_lanes` fills lanes that
// are zero in `rest`. The builtins spare each build the parsing of immintrin.h.

typedef uint32_t lanes;  // a bit for each
#define ALL_LANES ((1u << LANES) - 1)

INLINE lanes lanes_below(i64 end) { return (1u << max(0, min(end, LANES))) - 1; }
INLINE lanes lanes_between(i64 start, i64 end) { return lanes_below(end) & ~lanes_below(start); }

#if LANES == 16 && defined(__AVX512F__)
INLINE vec load_lanes(vec rest, const float *from, lanes which) {
    return __builtin_ia32_loadups512_mask(from, rest, which);
}
INLINE void store_lanes(float *to, vec value, lanes which) {
    __builtin_ia32_storeups512_mask(to, value, which);
}
#elif LANES == 8 && defined(__AVX2__)
INLINE ivec sign_bits(lanes which) {
    return (ivec)(which << (uvec){31, 30, 29, 28, 27, 26, 25, 24});
}
INLINE vec load_lanes(vec rest, const float *from, lanes which) {
    return (vec)((ivec)rest | (ivec)__builtin_ia32_maskloadps256((vec *)from, sign_bits(which)));
}
INLINE void store_lanes(float *to, vec value, lanes which) {
    if (which == ALL_LANES) store(to, value);  // AMD's masked store is microcode
    else __builtin_ia32_maskstoreps256((vec *)to, sign_bits(which), value);
}
#else
INLINE vec load_lanes(vec rest, const float *from, lanes which) {
    if (which == ALL_LANES) return load(from);
    UNROLL for (int i = 0; i < LANES; i++) if (which >> i & 1) rest[i] = from[i];
    return rest;
}
INLINE void store_lanes(float *to, vec value, lanes which) {
    if (which == ALL_LANES) store(to, value);
    else UNROLL for (int i = 0; i < LANES; i++) if (which >> i & 1) to[i] = value[i];
}
#endif
