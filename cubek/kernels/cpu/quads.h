// The chunks of floats.h for an int8, int4 or MXFP4 weight that is multiplied as integers, by a bf16 input.
//
// Four values of a chunk share a power of two, under which each is 16 bits. For int8, AVX2 then
// needs 7 instructions where floats need 12. Nothing is rounded: a value that is too small beside
// the other three is left over, and multiplied as a float.
_Static_assert(LANES == CHUNK && !STAGED, "no such kernel");

struct quad {
    int32_t even, odd;     // two values each
    element leftovers[4];  // or 0
} __attribute__((may_alias));

struct cut_chunk {
    struct quad quads[2];
    float units[2];
    float totals[2 * ZEROS];  // of each quad's digits
} __attribute__((may_alias));

#define A_CHUNK ((i64)(sizeof(struct cut_chunk) / sizeof(float)))

// Exponents, as a float stores them. Between these, no unit or sum leaves a float's range.
#define LEAST_EXPONENT 20
#define MOST_EXPONENT 200
#define DIGIT_BITS 15  // without the sign

typedef int16_t words __attribute__((vector_size(4 * LANES)));

#define OF_TWO(instruction, x, y)                                            \
    ({                                                                       \
        ivec result;                                                         \
        __asm__(instruction " %2, %1, %0" : "=x"(result) : "x"(x), "x"(y)); \
        result;                                                              \
    })

// ------------------------------------------------------------------ the formats
//
// An instruction adds the products of a lane's two words. So a quad is two pairs that lie a word apart.

INLINE void widen_bytes(words *even, words *odd, words bytes) {
    __asm__ volatile("vpmaddubsw %1, %2, %0"  // by 1 and 0, to extend the low byte's sign
                     : "=&x"(*even), "+x"(bytes) : "x"((words){0} + 1));
    *odd = bytes >> 8;
}

INLINE words load_nibbles(const char *strip) {
    words nibbles = (words)load_units(strip, 0);
    __asm__ volatile("" : "+x"(nibbles));  // or GCC keeps each load for the other quad, and spills
    return nibbles;
}

#if FORMAT == 1
#define K_OF(quad, at) (4 * (quad) + (at))

INLINE void widen_quad(words *even, words *odd, const char *strip, int quad) {
    widen_bytes(even, odd, (words)load_units(strip, 4 * quad));
}
#elif FORMAT == 2
#define K_OF(quad, at) (2 * (quad) + (at) % 2 + (at) / 2 * 4)

INLINE void widen_quad(words *even, words *odd, const char *strip, int quad) {
    const words nibbles = load_nibbles(strip);
    *even = nibbles << (12 - 8 * quad) >> 12;
    *odd = nibbles << (8 - 8 * quad) >> 12;
}
#else
#define K_OF(quad, at) ((quad) + 2 * (at))

INLINE void widen_quad(words *even, words *odd, const char *strip, int quad) {
    widen_bytes(even, odd, (words)e2m1_bytes((ivec)(load_nibbles(strip) >> 4 * quad & 0x0f0f)));
}
#endif
#define QUAD_AT(quad) K_OF(quad, 0), K_OF(quad, 1), K_OF(quad, 2), K_OF(quad, 3)

// ------------------------------------------------------------------ packing

// Each lane gets that of its four, in its place in a float.
INLINE ivec largest_exponents(vec values) {
    ivec most = (ivec)values & 255 << 23;
    most = OF_TWO("vpmaxsd", most, SHUFFLE(most, most, 1, 0, 3, 2, 5, 4, 7, 6));
    most = OF_TWO("vpmaxsd", most, SHUFFLE(most, most, 2, 3, 0, 1, 6, 7, 4, 5));
    most = OF_TWO("vpmaxsd", most, (ivec){0} + (LEAST_EXPONENT << 23));
    return OF_TWO("vpminsd", most, (ivec){0} + (MOST_EXPONENT << 23));
}

INLINE void cut(float *to, vec chunk) {
    const vec values = SHUFFLE(chunk, chunk, QUAD_AT(0), QUAD_AT(1));
    const ivec units = largest_exponents(values) - ((DIGIT_BITS - 1) << 23);
    const vec scaled = values * (vec)((254 << 23) - units);
    const ivec digits = (ivec)((uvec)CONVERTED(ivec, "vcvttps2dq", "x", scaled) << 16) >> 16;
    const ivec is_held = __builtin_convertvector(digits, vec) * (vec)units == values;
    // A digit is the low half of its lane, and a bf16 value the high one.
    const ivec halves_of = (digits & 0xffff & is_held) | ((ivec)values & ~is_held);
    const ivec as_a_quad = {0x09080100, 0x0d0c0504, 0x07060302, 0x0f0e0b0a,
                            0x09080100, 0x0d0c0504, 0x07060302, 0x0f0e0b0a};
    store(to, (vec)OF_TWO("vpshufb", halves_of, as_a_quad));
    ivec totals = digits & is_held;
    totals += SHUFFLE(totals, totals, 1, 0, 3, 2, 5, 4, 7, 6);
    totals += SHUFFLE(totals, totals, 2, 3, 0, 1, 6, 7, 4, 5);
    const vec worth = (vec)units * (FORMAT == 4 ? .5f : 1.f);  // MXFP4's words are doubled
    UNROLL for (int i = 0; i < 2; i++) {
        ((struct cut_chunk *)to)->units[i] = worth[4 * i];
        if (ZEROS) ((struct cut_chunk *)to)->totals[i] = __builtin_convertvector(totals, vec)[4 * i];
    }
}

INLINE void pack_chunks(float *to, const element *from) {
    UNROLL for (int i = 0; i < 2; i++) cut(to + i * MR * A_CHUNK, DECODE(from + i * CHUNK));
}

OUTLINE void pack_last(float *to, const element *from, i64 count) {
    cut(to, DECODE_LANES((vec){0}, from, lanes_below(count)));
}

// ------------------------------------------------------------------ one chunk

INLINE void add_quad(vec sums[MR][NV], const struct cut_chunk *rows, int quad, const char *b[NV],
                     const i64 ahead[NV], const vec zero[NV], const int vectors) {
    words even[NV], odd[NV];
    UNROLL for (int i = 0; i < MR; i++) {
        const struct quad *left = rows[i].quads + quad;
        const ivec of_even = broadcast(&left->even), of_odd = broadcast(&left->odd);
        const vec unit = (vec)broadcast(rows[i].units + quad);
        const vec total = ZEROS ? (vec)broadcast(rows[i].totals + quad) : unit;
        UNROLL for (int v = 0; v < vectors; v++) {
            if (!i) {
                if (quad < FETCHES && v % (STRIP / LANES) == 0) fetch(b[v] + ahead[v] + quad * 64);
                widen_quad(even + v, odd + v, b[v], quad);
            }
            ivec exact = OF_TWO("vpmaddwd", even[v], of_even) + OF_TWO("vpmaddwd", odd[v], of_odd);
            vec sum = __builtin_convertvector(exact, vec);
            // In one rounding, so that nothing is lost where the weights are near their zero point.
            if (ZEROS) __asm__("vfnmadd231ps %2, %1, %0" : "+x"(sum) : "x"(total), "xm"(zero[v]));
            sums[i][v] = add_in_order(sums[i][v], unit, sum);
        }
    }
}

INLINE void add_quads_leftovers(vec sums[NV], const struct cut_chunk *row, int quad, const char *b[NV],
                                const vec zero[NV], const int vectors) {
    const element *leftovers = row->quads[quad].leftovers;
    uint64_t bits;
    memcpy(&bits, leftovers, sizeof bits);
    while (__builtin_expect(bits != 0, 0)) {
        const unsigned at = __builtin_ctzll(bits) / 16;
        const vec value = splat(DECODE_ONE(leftovers + at));
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] = add_in_order(sums[v], value, decode_weight(b[v], K_OF(quad, at)) - zero[v]);
        bits &= ~(0xffffull << 16 * at);
    }
}

INLINE void add_chunk(vec sums[MR][NV], const float *a, const char *b[NV], const i64 ahead[NV],
                      const float *staged, const vec zero[NV], const int vectors) {
    const struct cut_chunk *rows = (const struct cut_chunk *)a;
    UNROLL for (int quad = 0; quad < 2; quad++) {
        add_quad(sums, rows, quad, b, ahead, zero, vectors);
        UNROLL for (int i = 0; i < MR; i++) add_quads_leftovers(sums[i], rows + i, quad, b, zero, vectors);
    }
}
