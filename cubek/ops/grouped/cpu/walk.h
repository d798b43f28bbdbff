// Sharing out a grouped product by its work. The build has FORMAT only for a quantized B.
//
// A unit is some columns of one chunk. Each thread starts on a run of units of equal cost, so that
// it packs few chunks and knows what to fetch next, and then takes units from the others' runs. One
// thread makes all of a unit's sums, so the result does not depend on which.
#pragma once
#ifdef FORMAT
#include "quantized.h"
#define STREAM_TILES 1
#else
#include "dense.h"
#define STREAM_TILES 16  // in a unit of a chunk that is one sliver, whose columns are streams
#endif

#define ROWS_OF_A_READ 12  // reading B from memory takes as long as multiplying so many rows by it
#define UNITS_EACH 4       // that a thread should have at least

struct run {
    i64 next, end;
} __attribute__((aligned(LINE * sizeof(float))));

struct walk;
// Given a unit's sums. A gated walk has as many again after each row's.
typedef void finisher(const struct walk *, struct span span, const float *sums, i64 sums_row);

enum halves { WHOLE, APART, INTERLEAVED };  // how a gate's columns lie among the others

struct walk {
    const struct shape *shape;
    enum halves halves;
    finisher *finish;
    element *c;           // a row for each of the chunks'
    const element *bias;  // a row for each group, or NULL
    i64 activation;
    struct chunk *chunks;  // and one more, for its `first_unit`
    i64 count;
    struct run *runs;
};

INLINE i64 most_chunks(const struct shape *shape, i64 rows, i64 groups) {
    return min(groups, rows) + rows / shape->mc + 1;
}

// `whole` is all the rows of one group.
static void add_chunks(struct walk *walk, struct chunk whole) {
    if (!whole.rows) return;
    const i64 mc = even_block(whole.rows, walk->shape->mc, MR);
    for (i64 at = 0; at < whole.rows; at += mc) {
        struct chunk *chunk = walk->chunks + walk->count++;
        *chunk = whole, chunk->top += at, chunk->rows = min(mc, whole.rows - at);
        if (whole.chosen) chunk->chosen += at;
        else chunk->a += at * whole.a_row;
    }
}

INLINE double cost_of(const struct chunk *chunk) {
    return (double)(round_up(chunk->rows, MR) + ROWS_OF_A_READ) * chunk->depth;
}

// Cuts the chunks into units, and those into a run for each thread.
static void share_out(struct walk *walk, i64 threads) {
    const i64 width = walk->shape->width;
    const i64 widest = round_up(ceil_div(width * max(walk->count, 1), UNITS_EACH * threads), NR);
    i64 units = 0, thread = 0;
    double total = 0, spent = 0;
    for (i64 at = 0; at < walk->count; at++) total += cost_of(walk->chunks + at);
    walk->runs[0].next = 0;
    for (struct chunk *chunk = walk->chunks; chunk < walk->chunks + walk->count; chunk++) {
        i64 nc = max(walk->shape->nc, chunk->rows <= MR ? STREAM_TILES * NR : 0);
        chunk->nc = even_block(width, min(nc, widest), NR), chunk->first_unit = units;
        const i64 own = ceil_div(width, chunk->nc);
        const double cost = cost_of(chunk);
        while (thread + 1 < threads) {
            const double end = total * (thread + 1) / threads;
            if (end >= spent + cost) break;
            walk->runs[thread].end = units + (i64)((end - spent) / cost * own + 0.5);
            walk->runs[thread + 1].next = walk->runs[thread].end, thread++;
        }
        units += own, spent += cost;
    }
    walk->chunks[walk->count].first_unit = units;
    for (walk->runs[thread].end = units; ++thread < threads;) walk->runs[thread] = (struct run){0};
}

// `from` is a chunk that does not lie after the unit's. Past the last unit there is no chunk.
INLINE struct span unit_at(const struct walk *walk, const struct chunk *from, i64 unit) {
    if (unit >= walk->chunks[walk->count].first_unit) return (struct span){0};
    while (from[1].first_unit <= unit) from++;
    i64 left = (unit - from->first_unit) * from->nc;
    return (struct span){from, left, min(from->nc, walk->shape->width - left)};
}

// The columns of B that a unit reads first, or second.
INLINE struct span half_of(const struct walk *walk, struct span unit, int second) {
    if (walk->halves == INTERLEAVED) unit.left = 2 * unit.left + second * unit.cols;
    else unit.left += second * walk->shape->width;
    return unit;
}

// Returns 0, or 1 if scratch memory could not be had.
static int take_units(const struct walk *walk, i64 thread, i64 threads, struct scratch *own) {
    const struct chunk *packed = NULL;
    const int is_gated = walk->halves != WHOLE;
    for (i64 turn = 0; turn < threads; turn++) {
        struct run *run = walk->runs + (thread + turn) % threads;
        const struct chunk *chunk = walk->chunks;
        for (i64 at; (at = __atomic_fetch_add(&run->next, 1, __ATOMIC_RELAXED)) < run->end;) {
            const struct span unit = unit_at(walk, chunk, at);
            const struct span next = half_of(walk, unit_at(walk, chunk = unit.chunk, at + 1), 0);
            // With room to read whole vectors, and rows in different cache sets.
            const i64 sums_row = round_up((chunk->nc << is_gated) + 2 * LANES, LINE) | LINE;
            const i64 sums_floats = chunk->rows * sums_row;
            if (packed != chunk) {
                if (!reserve(own, sums_floats + scratch_floats(walk->shape, chunk))) return 1;
                pack_chunk(walk->shape, packed = chunk, own->data + sums_floats);
            }
            float *sums = own->data, *scratch = sums + sums_floats;
            const struct span first = half_of(walk, unit, 0), second = half_of(walk, unit, 1);
            sum_span(walk->shape, first, is_gated ? second : next, scratch, sums, sums_row);
            if (is_gated) sum_span(walk->shape, second, next, scratch, sums + unit.cols, sums_row);
            walk->finish(walk, unit, sums, sums_row);
        }
    }
    return 0;
}

static void write_sums(const struct walk *walk, struct span span, const float *sums, i64 sums_row) {
    const i64 n = walk->shape->n;
    const element *bias = walk->bias ? walk->bias + span.chunk->group * n + span.left : NULL;
    finish_rows(walk->c + span.chunk->top * n + span.left, n, sums, sums_row, span.chunk->rows,
                span.cols, bias, 0, IDENTITY);
}

INLINE i64 busy_threads(i64 team, i64 most) { return forked ? 1 : min(team, most); }

// Room for a walk's runs, then its chunks. `runs` frees it.
INLINE int make_room(struct walk *walk, i64 chunks, i64 threads) {
    const i64 bytes = threads * sizeof(struct run) + (chunks + 1) * sizeof(struct chunk);
    walk->runs = (struct run *)allocate(bytes / sizeof(float));
    walk->chunks = (struct chunk *)(walk->runs + threads);
    return !!walk->runs;
}
