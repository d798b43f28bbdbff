// The tiles of packed.h that multiply an int4 or int8 weight as integers, by a bf16 input.
//
// One instruction takes four products of bytes where a multiply-add has one. A run of a row shares
// a power of two, under which each value is three signed bytes, so 3 instructions do the work of 4.
// Nothing is rounded: a value that those bytes cannot hold is left over, and multiplied as a float.
#include "step.h"

#define RUN 128  // the sums of so many products of bytes are exact as floats
#define RUN_FLOATS ((i64)(sizeof(struct cut_run) / sizeof(float)))
#define PLACES 3
#define BIAS (1 << (BITS - 1))  // the instruction takes a weight with no sign

// Exponents, as bf16 stores them. Its 8 bits and a sign fit in 24 for this many below the largest.
#define EXPONENTS_HELD 15
// Between these, no scale or sum leaves a float's range.
#define LEAST_EXPONENT 40
#define MOST_EXPONENT 200

#define WORDS (2 * LANES)  // values in a vector
#define RUN_VECTORS (RUN / WORDS)
#define MARK_WORDS (WORDS / 8)

typedef uint16_t words __attribute__((vector_size(2 * WORDS), aligned(2), may_alias));
typedef int8_t octets __attribute__((vector_size(2 * WORDS)));
typedef int8_t marks __attribute__((vector_size(WORDS), may_alias));

struct cut_run {
    int32_t digits[RUN / 4][4];  // of four values: a byte of each for every place, then a gap
    int32_t starts[4];           // of each place's sum, which take the weight's bias off again
    float unit;
    const element *values;
    uint64_t leftovers[MARK_WORDS];  // value WORDS * i + j has bit i of byte j
} __attribute__((aligned(64), may_alias));

// A tile adds products into running sums for a lap of so many chunks, and then into its totals.
#if LANES == 8
// AVX2's are 16 bits wide. They hold 16 products of a nibble and a byte, but not even 2 of bytes.
#define LAP 4
_Static_assert(BITS == 4, "the sums would overflow");

INLINE ivec add_byte_products(ivec sums, ivec without_sign, ivec with_sign) {
    ivec pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                     : "+x"(sums), "=&x"(pairs) : "x"(without_sign), "x"(with_sign));
    return sums;
}

INLINE ivec lap_start(ivec totals) { return (ivec){0}; }
INLINE ivec after_lap(ivec totals, ivec sums) {
    static const uint16_t ones[WORDS] = {[0 ... WORDS - 1] = 1};
    __asm__ volatile("vpmaddwd %1, %0, %0" : "+x"(sums) : "m"(ones));
    return totals + sums;
}
#else
#define LAP (RUN / CHUNK)

INLINE ivec add_byte_products(ivec sums, ivec without_sign, ivec with_sign) {
#ifdef __AVX512VNNI__
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(without_sign), "v"(with_sign));
#else
    UNROLL for (int i = 0; i < 32; i += 8)
        sums += (without_sign >> i & 255) * ((ivec)((uvec)with_sign << (24 - i)) >> 24);
#endif
    return sums;
}

INLINE ivec lap_start(ivec totals) { return totals; }
INLINE ivec after_lap(ivec totals, ivec sums) { return sums; }
#endif

// In place, or GCC keeps a second copy of each sum all through its loop.
INLINE vec as_floats(ivec sums) {
    __asm__ volatile("vcvtdq2ps %0, %0" : "+v"(sums));
    return (vec)sums;
}

#ifdef __clang__
#define SHUFFLE_BYTES(x, ...) __builtin_shufflevector((octets)(x), (octets)(x), __VA_ARGS__)
#else
#define SHUFFLE_BYTES(x, ...) __builtin_shuffle((octets)(x), (octets){__VA_ARGS__})
#endif
#define FOURS(i) i, i + 4, i + 8, i + 12
#define TRANSPOSED(i) FOURS(i), FOURS(i + 1), FOURS(i + 2), FOURS(i + 3)
#define SWAPPED(i, by) (i) ^ by, (i + 1) ^ by, (i + 2) ^ by, (i + 3) ^ by
#if LANES == 8
#define SWAP_LANES(x, by) SHUFFLE(x, x, SWAPPED(0, by), SWAPPED(4, by))
#define EACH_TRANSPOSED TRANSPOSED(0), TRANSPOSED(16)
#else
#define SWAP_LANES(x, by) \
    SHUFFLE(x, x, SWAPPED(0, by), SWAPPED(4, by), SWAPPED(8, by), SWAPPED(12, by))
#define EACH_TRANSPOSED TRANSPOSED(0), TRANSPOSED(16), TRANSPOSED(32), TRANSPOSED(48)
#endif

// In each four lanes, the first gets their first bytes, and so on.
INLINE ivec transpose_bytes(ivec x) { return (ivec)SHUFFLE_BYTES(x, EACH_TRANSPOSED); }

// ------------------------------------------------------------------ the two formats
//
// A chunk is multiplied in two halves: an int4 weight's are its even and its odd rows.

#if BITS == 4
INLINE ivec weight_bytes(const char *strip, int half) {
    ivec codes = (ivec)load_units(strip, 0);
    __asm__("" : "+v"(codes));  // or GCC loads it again for the shift, and loads bind this tile
    if (LANES == 8) return (codes ^ (int32_t)0x88888888) >> 4 * half & 0x0f0f0f0f;
    return (codes >> 4 * half & 0x0f0f0f0f) ^ 0x08080808;  // AVX-512 has the last two in one
}
INLINE vec floats_of(words values, int half) {
    return half ? second_of_pairs((vec)values) : first_of_pairs((vec)values);
}
INLINE i64 digits_at(i64 chunk, int half) { return half * (RUN / CHUNK) + chunk; }
INLINE i64 packed_at(int vector, int half) { return digits_at(WORDS / CHUNK * vector, half); }
#else
INLINE ivec weight_bytes(const char *strip, int half) {
    return (ivec)load_units(strip, 4 * half) ^ (int32_t)0x80808080;
}
INLINE vec floats_of(words values, int half) { return load_bf16((const halves *)&values + half); }
INLINE i64 digits_at(i64 chunk, int half) { return 2 * chunk + half; }
INLINE i64 packed_at(int vector, int half) { return 8 * vector + 4 * half; }
#endif

// ------------------------------------------------------------------ packing

INLINE ivec larger(ivec x, ivec y) {
    __asm__("vpmaxuw %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
    return x;
}

// A value of all ones counts as the next power of two, which its digits would carry into.
INLINE int largest_exponent(const words *values) {
    ivec most = {0};
    UNROLL for (int i = 0; i < RUN_VECTORS; i++) most = larger(most, (ivec)(values[i] & 0x7fff));
    if (LANES > 8) most = larger(most, SWAP_LANES(most, LANES / 2));
    most = larger(most, SWAP_LANES(most, 4));
    most = larger(most, SWAP_LANES(most, 2));
    most = larger(most, SWAP_LANES(most, 1));
    return min(max((max(most[0] & 0xffff, most[0] >> 16) + 1) >> 7, LEAST_EXPONENT), MOST_EXPONENT);
}

INLINE float power_of_two(int exponent) { return one_bf16((127 + exponent) << 7); }

INLINE void pack_run(struct cut_run *run, const words *values) {
    const int exponent = largest_exponent(values), unit = exponent - 127 - 7 - EXPONENTS_HELD;
    const uint16_t least = (exponent - EXPONENTS_HELD) << 7, range = ((EXPONENTS_HELD + 1) << 7) - 1;
    words leftovers = {0};
    const ivec biases = (ivec){0} + (int32_t)(BIAS * 0x01010101u);
    ivec sums[2] = {{0}};
    UNROLL for (int i = 0; i < RUN_VECTORS; i++) {
        const words size = values[i] & 0x7fff, fits = (words)(size - least < range);
        leftovers |= ~fits & (words)(size != 0) & (uint16_t)(1 << i);
        UNROLL for (int half = 0; half < 2; half++) {
            vec scaled = floats_of(values[i] & fits, half) * power_of_two(-unit);
            // The addition carries from each place that is about to be read as negative.
            ivec digits = transpose_bytes((__builtin_convertvector(scaled, ivec) + 0x8080) ^ 0x8080);
            store((float *)run->digits[packed_at(i, half)], (vec)digits);
            sums[half] = add_byte_products(sums[half], biases, digits);
        }
    }
    ivec starts = -after_lap((ivec){0}, sums[0]) - after_lap((ivec){0}, sums[1]);
    if (LANES > 8) starts += SWAP_LANES(starts, LANES / 2);
    starts += SWAP_LANES(starts, 4);
    memcpy(run->starts, &starts, sizeof run->starts);
    run->unit = power_of_two(unit);
    *(marks *)run->leftovers = __builtin_convertvector(leftovers, marks);
}

// As in floats.h, but that in a sliver each row has a run in turn.
OUTLINE void pack_rows(float *packed, const element *a, const int32_t *chosen, i64 rows, i64 k, i64 kc) {
    if (is_stream(rows)) kc = round_up(k, RUN);
    for (i64 row = 0; row < round_up(rows, MR); row++) {
        const i64 real = min(row, rows - 1);
        const element *from = a + (chosen ? chosen[real] : real) * k;
        for (i64 front = 0; front < k; front += kc) {
            const i64 back = min(front + kc, k), runs = ceil_div(back - front, RUN);
            struct cut_run *run = (struct cut_run *)packed + round_up(rows, MR) * front / RUN;
            run += row / MR * MR * runs + row % MR;
            for (i64 at = front; at < back; at += RUN, run += MR) {
                halves padded[RUN / LANES];
                const int is_short = at + RUN > back;
                for (int i = 0; is_short && i < RUN; i += LANES)
                    padded[i / LANES] = load_halves(from + at + i, lanes_below(back - at - i));
                run->values = from + at;
                pack_run(run, is_short ? (const words *)padded : (const words *)run->values);
            }
        }
    }
}

// ------------------------------------------------------------------ one tile

// One vector of columns, as bytes in its place in a tile that is `width` floats wide.
OUTLINE void stage_vector(const struct step *step, i64 at, float *to, i64 width) {
    const char *strip = strip_at(&step->at, at);
    const i64 stride = step->chunk_bytes;
    for (i64 k = step->depth; k > 0; k -= CHUNK, strip += stride, to += 2 * width)
        UNROLL for (int half = 0; half < 2; half++)
            store(to + half * width, (vec)weight_bytes(strip, half));
}

// A zero point is taken off each place while that is still exact.
INLINE vec whole_sum(const struct cut_run *run, const ivec places[PLACES], vec zero) {
    vec sum;
    UNROLL for (int p = PLACES - 1; p >= 0; p--) {
        vec place = as_floats(places[p]);
        if (ZEROS) place += zero * (1.f / BIAS) * as_floats(broadcast(run->starts + p));
        sum = p == PLACES - 1 ? place : sum * 256.f + place;
    }
    return sum * run->unit;
}

INLINE void add_chunk(ivec sums[MR][NV][PLACES], const int32_t (*digits)[4], const char *b[NV],
                      const i64 ahead[NV], const float *staged, const int vectors) {
    UNROLL for (int half = 0; half < 2; half++) {
        ivec right[NV];
        UNROLL for (int v = 0; v < vectors; v++) {
            if (half < FETCHES && v % (STRIP / LANES) == 0) fetch(b[v] + ahead[v] + half * 64);
            right[v] = STAGED ? (ivec)load(staged + (half * vectors + v) * LANES)
                              : weight_bytes(b[v], half);
        }
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int p = 0; p < PLACES; p++) {
            ivec left = broadcast(digits[i * RUN_FLOATS / 4 + digits_at(0, half)] + p);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[i][v][p] = add_byte_products(sums[i][v][p], right[v], left);
        }
    }
}

#define EACH_SUM                            \
    UNROLL for (int v = 0; v < vectors; v++) \
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int p = 0; p < PLACES; p++)

INLINE void multiply_tile(const struct step *step, i64 at, const int vectors) {
    const char *b[NV];
    i64 ahead[NV];
    struct factors factors[NV];
    UNROLL for (int v = 0; v < vectors; v++) {
        b[v] = strip_at(&step->at, at + v), ahead[v] = fetch_distance(step, at + v);
        factors[v] = factors_at(step, at + v);
    }
    const i64 stride = step->chunk_bytes, to_zeros = zeros_offset(step->weight);
    const struct cut_run *runs = (const struct cut_run *)step->a;
    const float *staged = step->stage + at * LANES * step->depth;
    float *const sums_at = step->sums + at * MR * LANES;
    if (!step->front) UNROLL for (int i = 0; i < MR * vectors; i++) store(sums_at + i * LANES, (vec){0});
    for (i64 depth = 0, later = 0; depth < step->depth; depth += RUN, runs += MR) {
        later += depth == group_end(step, later);
        ivec totals[MR][NV][PLACES], sums[MR][NV][PLACES];
        UNROLL for (int v = 0; v < vectors; v += STRIP / LANES) fetch_factors(factors[v], later, to_zeros);
        EACH_SUM totals[i][v][p] = broadcast(runs[i].starts + p);
        const int32_t(*digits)[4] = runs->digits;
        i64 remaining = min(RUN, step->depth - depth) / CHUNK;
        do {
            i64 chunks = min(remaining, LAP);
            EACH_SUM sums[i][v][p] = lap_start(totals[i][v][p]);
            do {
                add_chunk(sums, digits, b, ahead, staged, vectors);
                digits += digits_at(1, 0), staged += 2 * vectors * LANES;
                UNROLL for (int v = 0; v < vectors; v++) {
                    b[v] += stride;
                    IN_REGISTER(b[v]);
                }
            } while (--chunks);
            EACH_SUM totals[i][v][p] = after_lap(totals[i][v][p], sums[i][v][p]);
        } while (LAP < RUN / CHUNK && (remaining -= LAP) > 0);
        float *to = sums_at;
        UNROLL for (int v = 0; v < vectors; v++) {
            const float *scales = in_group(factors[v].scales, later);
            const vec scale = load_scales(scales), zero = load_zero_points(scales + to_zeros);
            UNROLL for (int i = 0; i < MR; i++, to += LANES)
                store(to, whole_sum(runs + i, totals[i][v], zero) * scale + load(to));
        }
    }
}

// One value of a row, `k` into the block, by all its columns.
OUTLINE void add_leftover(const struct step *step, i64 vectors, i64 row, i64 k, float value) {
    const i64 later = (step->front + k) / step->group_size - step->at.group;
    for (i64 at = 0; at < vectors; at++) {
        const float *scales = in_group(scales_at(&step->at, at), later);
        vec weight = decode_weight(strip_at(&step->at, at) + k / CHUNK * step->chunk_bytes, k % CHUNK);
        weight = (weight - load_zero_points(scales + zeros_offset(step->weight))) * load_scales(scales);
        float *to = step->sums + (at * MR + row) * LANES;
        store(to, load(to) + value * weight);
    }
}

INLINE void add_leftovers(const struct step *step, i64 vectors) {
    const struct cut_run *run = (const struct cut_run *)step->a;
    for (i64 index = 0; index < MR * ceil_div(step->depth, RUN); index++, run++) {
        const uint64_t *left = run->leftovers;
        uint64_t any = 0;
        UNROLL for (int word = 0; word < MARK_WORDS; word++) any |= left[word];
        if (__builtin_expect(!any, 1)) continue;
        for (int word = 0; word < MARK_WORDS; word++)
            for (uint64_t bits = left[word]; bits; bits &= bits - 1) {
                const int bit = __builtin_ctzll(bits), k = bit % 8 * WORDS + word * 8 + bit / 8;
                add_leftover(step, vectors, index % MR, index / MR * RUN + k, DECODE_ONE(run->values + k));
            }
    }
}
