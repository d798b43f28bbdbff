// Packing a block of a convolution's input as if it were a matrix of positions by K.
//
// K runs over a filter's weights in the order that they are stored, so the weight is a plain
// matrix. Padding becomes zeros.
#pragma once
#include "pack.h"
#include "window.h"

// routine.py packs this.
struct gather {
    struct window window;
    i64 channels;     // of one group
    i64 taps_inside;  // the taps, where they vary faster along K than the channel does; else 1
    // Where the taps along x and their channels lie in one stretch of the input, they count as
    // the channels of one tap, and this is how many of those a pixel holds. Else 0.
    i64 merged_pixel;
};

// The channels of one tap that fall in a block of K. They lie `taps_inside` apart, from `at`.
struct run {
    i64 at, channel, count;
    i64 z, y, x;
};

INLINE struct run first_run(const struct gather *gather, i64 front, i64 depth) {
    const struct window *window = &gather->window;
    i64 taps = gather->taps_inside, channels = gather->channels;
    if (!front && taps == 1) return (struct run){.count = min(channels, depth)};  // no divisions
    i64 tap = taps > 1 ? front % taps : front / channels;
    i64 channel = taps > 1 ? front / taps : front % channels;
    i64 count = taps > 1 ? ceil_div(depth, taps) : min(channels - channel, depth);
    i64 line = tap / window->x.taps;
    return (struct run){0, channel, count, line / window->y.taps, line % window->y.taps,
                        tap % window->x.taps};
}

// After the last run, the count is 0.
INLINE void next_run(const struct gather *gather, struct run *run, i64 depth) {
    const struct window *window = &gather->window;
    if (++run->x == window->x.taps) run->x = 0, run->y++;
    if (run->y == window->y.taps) run->y = 0, run->z++;
    if (run->z == window->z.taps) run->z = 0, run->channel++;
    if (gather->taps_inside == 1) {
        run->at += run->count;
        run->channel = 0;
        run->count = min(gather->channels, depth - run->at);
    } else if (++run->at == gather->taps_inside) {
        run->count = 0;
    } else if (run->at + (run->count - 1) * gather->taps_inside >= depth) {
        run->count--;
    }
}

// ------------------------------------------------------------------ a line for each position

// `count` floats, of which those from `start` to `end` are copied and the rest are zero.
INLINE void copy_run(float *to, const element *from, i64 count, i64 start, i64 end) {
    i64 i = 0;
    if (start <= 0)
        for (i64 whole = min(count, end); i + LANES <= whole; i += LANES)
            store(to + i, DECODE(from + i));
    for (; i < count; i += LANES) {
        lanes wanted = lanes_below(count - i);
        vec value = DECODE_LANES((vec){0}, from + i, wanted & lanes_between(start - i, end - i));
        store_lanes(to + i, value, wanted);
    }
}

// A run that holds no padding, for `width` positions. Its last vector spills over floats that the
// next run fills, so long as that is in the same line.
INLINE void copy_runs(float *to, i64 line, const element *from, i64 apart, i64 width, struct run run) {
    i64 whole = run.count / LANES * LANES;
    for (i64 i = 0; whole && i < width; i++)
        for (i64 k = 0; k < whole; k += LANES)
            store(to + i * line + k, DECODE(from + i * apart + k));
    lanes rest = lanes_below(run.count - whole);
    int spills = run.at + whole + LANES <= line;
    for (i64 i = 0; rest && i < width; i++) {
        vec value = DECODE_LANES((vec){0}, from + i * apart + whole, rest);
        if (spills) store(to + i * line + whole, value);
        else store_lanes(to + i * line + whole, value, rest);
    }
}

// As `pack_lines`, for `count` positions from `position` and `depth` of K from `front`.
OUTLINE void gather_lines(float *to, const element *input, const struct gather *gather, i64 position,
                          i64 count, i64 front, i64 depth) {
    const struct window *window = &gather->window;
    const struct axis across = window->x;
    const i64 line = packed_row(depth), pixel = gather->merged_pixel;
    const i64 from_step = window->channel_step, to_step = gather->taps_inside;
    const struct run first = first_run(gather, front, depth);
    struct row row = row_at(window, position / across.outputs);
    for (i64 left = position % across.outputs; count; left = 0, next_row(window, &row)) {
        i64 width = min(count, across.outputs - left);
        for (struct run run = first; run.count; next_run(gather, &run, depth)) {
            i64 start = source_row(window, row, run.z, run.y), x = source(&across, left, run.x);
            i64 last = x + (width - 1) * across.stride;
            int fits = pixel ? (across.size - last) * pixel >= run.channel + run.count
                             : last < across.size;
            if (from_step == 1 && to_step == 1 && start >= 0 && x >= 0 && fits) {
                copy_runs(to + run.at, line, input + start + x * across.step + run.channel,
                          across.stride * across.step, width, run);
                continue;
            }
            for (i64 i = 0; i < width; i++, x += across.stride) {
                const element *from = input + start + x * across.step + run.channel * from_step;
                float *into = to + i * line + run.at;
                int real = start >= 0 && inside(&across, x);
                if (pixel && start >= 0)
                    copy_run(into, from, run.count, -x * pixel - run.channel,
                             (across.size - x) * pixel - run.channel);
                else if (from_step == 1 && to_step == 1)
                    copy_run(into, from, run.count, 0, real ? run.count : 0);
                else if (real)
                    _Pragma("GCC unroll 4") for (i64 c = 0; c < run.count; c++)
                        into[c * to_step] = DECODE_ONE(from + c * from_step);
                else
                    for (i64 c = 0; c < run.count; c++) into[c * to_step] = 0;
            }
        }
        to += width * line;
        count -= width;
    }
}

// ------------------------------------------------------------------ a lane for each position

// The lanes of a vector that lie in one output row. `x` is where lane 0 would be in that row.
struct segment {
    struct row row;
    i64 x, start, end;
};

// The masked loads that make up one vector, as offsets from a channel's first float.
struct loads {
    int count;
    i64 offset[LANES];
    lanes which[LANES];
};

// With a stride of 1 and as many outputs in a row as inputs, all of a vector's rows are one load.
INLINE void add_load(struct loads *loads, i64 offset, lanes which) {
    if (!which) return;
    if (loads->count && loads->offset[loads->count - 1] == offset) {
        loads->which[loads->count - 1] |= which;
        return;
    }
    loads->offset[loads->count] = offset;
    loads->which[loads->count++] = which;
}

INLINE vec load_all(const struct loads *loads, const element *from) {
    vec value = {0};
    for (int i = 0; i < loads->count; i++)
        value = DECODE_LANES(value, from + loads->offset[i], loads->which[i]);
    return value;
}

// One vector of one run. With a `spacing` of 1 or 2, it is cut from that many vectors of adjacent
// floats; with 0, each lane is a load of its own.
INLINE void gather_vector(float *to, const element *input, const struct gather *gather,
                          const struct segment *segments, int count, struct run run,
                          const int spacing) {
    const struct window *window = &gather->window;
    const struct axis *across = &window->x;
    struct loads low, high;
    low.count = high.count = 0;
    for (const struct segment *each = segments; each < segments + count; each++) {
        i64 row = source_row(window, each->row, run.z, run.y), x = source(across, each->x, run.x);
        if (row < 0) continue;
        i64 start = max(each->start * spacing, -x), end = min(each->end * spacing, across->size - x);
        if (spacing) add_load(&low, row + x, lanes_between(start, end));
        if (spacing == 2) add_load(&high, row + x + LANES, lanes_between(start - LANES, end - LANES));
        for (i64 lane = each->start; !spacing && lane < each->end; lane++) {
            i64 at = x + lane * across->stride;
            if (inside(across, at)) add_load(&low, row + at * across->step - lane, 1u << lane);
        }
    }
    const i64 from_step = window->channel_step, to_step = gather->taps_inside * NR;
    const element *from = input + run.channel * from_step;
    to += run.at * NR;
    if (low.count == 1 && high.count == (spacing == 2)) {  // the usual case, with no inner loops
        i64 offset = low.offset[0], high_offset = spacing == 2 ? high.offset[0] : 0;
        lanes which = low.which[0], high_which = spacing == 2 ? high.which[0] : 0;
        for (i64 c = 0; c < run.count; c++, from += from_step, to += to_step) {
            vec value = DECODE_LANES((vec){0}, from + offset, which);
            if (spacing == 2)
                value = even_lanes(value, DECODE_LANES((vec){0}, from + high_offset, high_which));
            store(to, value);
        }
        return;
    }
    for (i64 c = 0; c < run.count; c++, from += from_step, to += to_step) {
        vec value = load_all(&low, from);
        store(to, spacing == 2 ? even_lanes(value, load_all(&high, from)) : value);
    }
}

#define MAX_ROW_TAPS 32
#define MAX_SPACING 4

// Every run of a vector that lies in one or two rows, cut from `spacing` vectors of adjacent
// floats. Each mask and row is worked out once: with few channels, that is most of the work.
INLINE void gather_in_rows(float *to, const element *input, const struct gather *gather,
                           const struct segment *segments, struct run run, i64 depth,
                           const int count, const int spacing) {
    const struct window *window = &gather->window;
    const struct axis across = window->x;
    lanes real[MAX_ROW_TAPS][2][MAX_SPACING];
    for (i64 tap = 0; tap < across.taps; tap++)
        UNROLL for (int s = 0; s < count; s++) {
            i64 x = source(&across, segments[s].x, tap);
            i64 start = max(segments[s].start * spacing, -x);
            i64 end = min(segments[s].end * spacing, across.size - x);
            UNROLL for (int v = 0; v < spacing; v++)
                real[tap][s][v] = lanes_between(start - v * LANES, end - v * LANES);
        }
    const i64 from_step = window->channel_step, to_step = gather->taps_inside * NR;
    i64 corner[2] = {0};
    lanes in_row[2] = {0};
    for (; run.count; next_run(gather, &run, depth)) {
        if (!run.at || !run.x)
            UNROLL for (int s = 0; s < count; s++) {
                i64 row = source_row(window, segments[s].row, run.z, run.y);
                corner[s] = row + source(&across, segments[s].x, 0);
                in_row[s] = row < 0 ? 0 : ALL_LANES;
            }
        lanes which[2][MAX_SPACING];
        UNROLL for (int s = 0; s < count; s++) UNROLL for (int v = 0; v < spacing; v++)
            which[s][v] = real[run.x][s][v] & in_row[s];
        const element *from = input + run.channel * from_step + run.x * across.dilation;
        float *into = to + run.at * NR;
        for (i64 c = run.count; c; c--, from += from_step, into += to_step) {
            vec parts[MAX_SPACING] = {0};
            UNROLL for (int s = 0; s < count; s++) UNROLL for (int v = 0; v < spacing; v++)
                parts[v] = DECODE_LANES(parts[v], from + corner[s] + v * LANES, which[s][v]);
            vec value = spacing == 1 ? parts[0] : even_lanes(parts[0], parts[1]);
            store(into, spacing == 4 ? even_lanes(value, even_lanes(parts[2], parts[3])) : value);
        }
    }
}

// Over many channels, two rows with a spacing of 1 do better as one load.
INLINE int suits_rows(const struct gather *gather, int count, struct run first, i64 spacing) {
    if (gather->window.x.taps > MAX_ROW_TAPS || count > 2) return 0;
    return spacing == 1 ? count == 1 || first.count <= LINE : spacing == 2 || spacing == 4;
}

OUTLINE void gather_rows(float *to, const element *input, const struct gather *gather,
                         const struct segment *segments, const struct run *first, i64 depth,
                         int count, i64 spacing) {
#define WITH(spacing) \
    (count == 1 ? gather_in_rows(to, input, gather, segments, *first, depth, 1, spacing) \
                : gather_in_rows(to, input, gather, segments, *first, depth, 2, spacing))
    if (spacing == 1) WITH(1);
    else if (spacing == 2) WITH(2);
    else WITH(4);
#undef WITH
}

// As `pack_panels`, for `count` positions from `position` and `depth` of K from `front`.
OUTLINE void gather_panels(float *to, const element *input, const struct gather *gather,
                           i64 position, i64 count, i64 front, i64 depth) {
    const struct window *window = &gather->window;
    const i64 width = window->x.outputs, spacing = window->x.step == 1 ? window->x.stride : 0;
    const struct run first = first_run(gather, front, depth);
    struct row row = row_at(window, position / width);
    i64 x = position % width;
    for (i64 col = 0; col < count; col += LANES) {
        struct segment segments[LANES];
        int used = 0;
        for (i64 lane = 0, wanted = min(LANES, count - col); lane < wanted;) {
            i64 length = min(wanted - lane, width - x);
            segments[used++] = (struct segment){row, x - lane, lane, lane + length};
            lane += length;
            if ((x += length) == width) x = 0, next_row(window, &row);
        }
        float *into = to + col / NR * NR * depth + col % NR;
        if (suits_rows(gather, used, first, spacing)) {
            gather_rows(into, input, gather, segments, &first, depth, used, spacing);
            continue;
        }
        for (struct run run = first; run.count; next_run(gather, &run, depth)) {
            if (spacing == 1) gather_vector(into, input, gather, segments, used, run, 1);
            else if (spacing == 2) gather_vector(into, input, gather, segments, used, run, 2);
            else gather_vector(into, input, gather, segments, used, run, 0);
        }
    }
}
