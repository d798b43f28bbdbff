// A weight that is laid out ahead, as panels.py does it, and the one place where it becomes floats.
// The build defines FORMAT (0 for the input's own type; then int8, int4, fp8, MXFP4) and ZEROS.
//
// A strip is 16 columns by a chunk of 8 along K. A panel is some strips side by side, for all of K.
// Within a strip, each column has a unit in turn: one value, or those of K that fill 32 bits.
#pragma once
#include "element.h"

#define STRIP 16
#define CHUNK 8

#if FORMAT == 2 || FORMAT == 4
#define BITS 4
#define PER_UNIT 8
#elif FORMAT
#define BITS 8
#define PER_UNIT (FORMAT == 1 ? 4 : 1)
#elif ELEMENT == 0
#define BITS 32
#define PER_UNIT 1
#elif ELEMENT == 1
#define BITS 16
#define PER_UNIT 2
#else
#define BITS 16
#define PER_UNIT 1
#endif
#define UNIT_BYTES (BITS * PER_UNIT / 8)
#define STRIP_BYTES (STRIP * CHUNK * BITS / 8)

// The panels follow it. Scales and zero points lie by 16 columns, each group in turn.
struct weight {
    i64 panel;                // columns: a power of two
    i64 scales, zero_points;  // bytes from its own start
    i64 for_unpacking[5];
};

// Where a vector of columns starts.
struct columns {
    const char *values;
    const float *scales;
};

INLINE struct columns columns_at(const struct weight *weight, i64 depth, i64 groups, uint64_t col) {
    uint64_t within = col & (weight->panel - 1);
    i64 bytes = (col - within) * depth * BITS / 8 + within / STRIP * STRIP_BYTES;
    const float *scales = (const float *)((const char *)weight + weight->scales);
    return (struct columns){(const char *)(weight + 1) + bytes + col % STRIP * UNIT_BYTES,
                            scales + col / STRIP * groups * STRIP + col % STRIP};
}

INLINE vec load_units(const char *strip, unsigned k) {
    return load((const float *)(strip + k / PER_UNIT * STRIP * UNIT_BYTES));
}

#if LANES == 16 && defined(__AVX512F__)
// It reads only the low four bits of each code.
INLINE vec look_up(vec table, uvec codes) {
    vec found;
    __asm__("vpermps %2, %1, %0" : "=v"(found) : "v"(codes), "v"(table));
    return found;
}
// A load from a later byte shifts for free, and leaves the vector units half of the shifts. The last
// strip's loads run into the scales.
INLINE uvec codes_at(const char *strip, int k) {
    uvec units = (uvec)load_units(strip + k / 2, 0);
    __asm__("" : "+v"(units));  // or GCC loads it again for the shift, across two cache lines
    return units >> k % 2 * 4;
}
INLINE vec int4_at(const char *strip, int k) {
    const vec table = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return look_up(table, codes_at(strip, k));
}
INLINE vec e2m1_at(const char *strip, int k) {
    const vec table = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    return look_up(table, codes_at(strip, k));
}
#else
INLINE vec int4_at(const char *strip, int k) {
    return __builtin_convertvector((ivec)((uvec)load_units(strip, k) << (28 - 4 * k)) >> 28, vec);
}
#if LANES == 8 && defined(__AVX2__)
#define E2M1_DOUBLED 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

// Each byte's code becomes twice its value, which is whole.
INLINE ivec e2m1_bytes(ivec codes) {
    typedef int8_t table __attribute__((vector_size(32)));
    __asm__("vpshufb %0, %1, %0" : "+x"(codes) : "x"((table){E2M1_DOUBLED, E2M1_DOUBLED}));
    return codes;
}
INLINE vec e2m1_at(const char *strip, int k) {
    const uvec units = (uvec)load_units(strip, k), top = k < 7 ? units << (24 - 4 * k) : units >> 4;
    return __builtin_convertvector(e2m1_bytes((ivec)top & 0x0f000000), vec) * 0x1p-25f;
}
#else
// Read as a normal number, a subnormal code gives half of 1 more than itself.
INLINE vec e2m1_at(const char *strip, int k) {
    uvec top = (uvec)load_units(strip, k) << (28 - 4 * k);
    vec normal = (vec)((top >> 6 & 7 << 22) + (126 << 23));
    vec size = normal + (vec)((normal < 1.f) & (ivec)(normal - 1.f));
    return (vec)((uvec)size | (top & 1u << 31));
}
#endif
#endif

// Loaded so early that its byte is a lane's highest. The first strip's loads start in the header.
INLINE vec int8_at(const char *strip, unsigned k) {
    return __builtin_convertvector((ivec)load_units(strip + k % 4 - 3, k) >> 24, vec);
}

// Moved into an fp16, whose conversion is as quick for subnormal numbers, it is 256 times too small.
INLINE vec e4m3_at(const char *from) {
#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__AVX2__))
    halves wide = CONVERTED(halves, "vpmovsxbw", "m", *(const bytes *)from);
#else
    halves wide = __builtin_convertvector(*(const bytes *)from, halves);
#endif
    return widen_fp16(wide << 7 & 0xbf80);
}

// Row `k` of a chunk, before its zero point and scale. An int4 code is stored less 8.
INLINE vec decode_weight(const char *strip, int k) {
#if FORMAT == 1
    return int8_at(strip, k);
#elif FORMAT == 2
    return int4_at(strip, k);
#elif FORMAT == 3
    return e4m3_at(strip + k * STRIP);
#elif FORMAT == 4
    return e2m1_at(strip, k);
#elif ELEMENT == 1
    return k % 2 ? second_of_pairs(load_units(strip, k)) : first_of_pairs(load_units(strip, k));
#else
    return DECODE((const element *)strip + k * STRIP);
#endif
}

INLINE vec load_scales(const float *scales) {
    return FORMAT ? load(scales) * (FORMAT == 3 ? 256.f : 1.f) : splat(1);
}

// In floats, from any scale to its zero point.
INLINE i64 zeros_offset(const struct weight *weight) {
    return (weight->zero_points - weight->scales) >> 2;
}

INLINE vec load_zero_points(const float *zero_points) {
    return ZEROS ? load(zero_points) - (FORMAT == 2 ? 8.f : 0.f) : splat(0);
}
