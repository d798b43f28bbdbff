// Where the tiles of packed.h are in their product, and what they ask memory for.
#pragma once
#include "panels.h"

#define NV (NR / LANES)
#define STRIP_LINES (STRIP_BYTES / 64)

// Or GCC works out every address before the loop, and keeps them on the stack.
#define IN_REGISTER(value) __asm__ volatile("" : "+r"(value))

#if DIGITS || QUADS
// A load of its own each time. GCC would load them early, or share one, and then spill sums.
INLINE ivec broadcast(const void *from) {
    ivec all;
    __asm__ volatile("vpbroadcastd %1, %0" : "=v"(all) : "m"(*(const char(*)[4])from));
    return all;
}
#endif

// Where a block of B starts: each vector of its columns, and how far down them.
struct corner {
    const struct columns *columns;
    i64 bytes, group;
};

// Up to MR rows of A, by one block of B.
struct step {
    const struct weight *weight;
    struct corner at, next;
    i64 front, depth;  // in whole chunks
    i64 group_size, chunk_bytes;
    const float *a;
    float *sums;  // for each vector of columns, MR rows
    float *stage;
    i64 line;  // the first of each strip of the next block that it asks for, if there are as many
};

// One sliver reads no block twice. So it walks all but the last as one, still a block behind what it
// fetches.
INLINE int is_stream(i64 rows) { return !STAGED && rows <= MR; }

// Here and in the tiles, `at` counts vectors across the block, and `later` the groups down it.
INLINE const char *strip_at(const struct corner *corner, i64 at) {
    return corner->columns[at].values + corner->bytes;
}

INLINE const float *scales_at(const struct corner *corner, i64 at) {
    return corner->columns[at].scales + corner->group * STRIP;
}

INLINE const float *in_group(const float *scales, i64 later) { return scales + later * STRIP; }

INLINE struct corner corner_at(const struct step *step, const struct columns *columns, i64 k) {
    return (struct corner){columns, k / CHUNK * step->chunk_bytes, FORMAT ? k / step->group_size : 0};
}

// How far into the block a group reaches.
INLINE i64 group_end(const struct step *step, i64 later) {
    return min(step->depth, (step->at.group + later + 1) * step->group_size - step->front);
}

// A sliver that asks for a whole block is about to read it, so that goes into L1.
INLINE void fetch(const void *line) { __builtin_prefetch(line, 0, FETCHES == STRIP_LINES ? 3 : 2); }

// A vector of columns' scales in the block's first group, and those that are fetched meanwhile. A
// tile works them out once: in groups of 32, that saves an eighth of its time.
struct factors {
    const float *scales, *next;
};

INLINE struct factors factors_at(const struct step *step, i64 at) {
    return (struct factors){scales_at(&step->at, at),
                            scales_at(step->line ? &step->at : &step->next, at)};
}

INLINE void fetch_factors(struct factors factors, i64 later, i64 to_zeros) {
    if (FORMAT) fetch(in_group(factors.next, later));
    if (ZEROS) fetch(in_group(factors.next, later) + to_zeros);
}

// From where a tile reads to what it fetches. With nothing to fetch it asks for what it reads: a
// branch would cost more.
INLINE i64 fetch_distance(const struct step *step, i64 at) {
    if (step->line >= STRIP_LINES) return 0;
    return strip_at(&step->next, at) + step->line * 64 - strip_at(&step->at, at);
}
