// A convolution with one input channel in each group, computed directly. The build defines:
//   LANES            floats in a vector
//   ELEMENT          the type of the tensors, as element.h numbers them
//   ACROSS_CHANNELS  1: a vector holds neighbouring channels, which must lie side by side, and a
//                       register tile is MR positions of a row by NR channels
//                    0: a vector holds neighbouring positions of a row, and a tile is MR such
//                       vectors of one channel
//   FUSED            1: the plan's activation is applied
//   LAID_OUT         if defined: the weight comes as `arrange_weight` would leave it
//
// Each thread owns some output rows of some channels. The call's `a` is the input and `b` the
// weight, which has one layout: a filter's taps lie together.
#include "epilogue.h"
#include "team.h"
#include "window.h"

// depthwise.py packs this.
struct plan {
    struct window window;
    i64 images, channels, multiplier;  // filter f reads channel f / multiplier
    i64 out_image, out_filter, out_pixel;  // strides, in elements
    i64 shares_rows, shares_channels;
    i64 activation;
};

INLINE i64 filter_taps(const struct window *window) {
    return window->z.taps * window->y.taps * window->x.taps;
}

INLINE i64 output_rows(const struct plan *plan) {
    return plan->images * plan->window.z.outputs * plan->window.y.outputs;
}

INLINE i64 outputs(const struct plan *plan) { return plan->images * plan->out_image; }

INLINE i64 output_row(const struct plan *plan, struct row row) {
    i64 pixel = (row.z * plan->window.y.outputs + row.y) * plan->window.x.outputs;
    return row.image * plan->out_image + pixel * plan->out_pixel;
}

// Stops the compiler from keeping a pointer of its own, on the stack, for each vector of a tile.
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))

// The slow ways in and out of a vector, which would swell every unrolled tile if inlined.
OUTLINE vec load_spaced(const element *from, i64 step, lanes which) {
    vec value = {0};
    for (int i = 0; i < LANES; i++) if (which >> i & 1) value[i] = DECODE_ONE(from + i * step);
    return value;
}

OUTLINE void finish_slowly(element *to, i64 step, const vec *sums, i64 count, i64 activation) {
    vec value = FUSED ? activate(*sums, activation) : *sums;
    if (step == 1) return store_elements(to, value, lanes_below(count));
    element rounded[LANES];
    store_elements(rounded, value, ALL_LANES);
    for (i64 i = 0; i < min(count, LANES); i++) to[i * step] = rounded[i];
}

INLINE int finishes_quickly(const struct plan *plan, i64 step) {
    return step == 1 && (!FUSED || plan->activation <= RELU);
}

INLINE vec rectified(const struct plan *plan, vec sums) {
    return FUSED && plan->activation == RELU ? activate(sums, RELU) : sums;
}

#if ACROSS_CHANNELS
// ------------------------------------------------------------------ vectors across channels

#define NV (NR / LANES)
#define UNIT LANES  // threads share channels out in these

INLINE i64 shared_channels(const struct plan *plan) { return plan->channels; }

// The weight as [multiplier][taps][channels], for all threads.
static element *arrange_weight(const struct plan *plan, const element *weight) {
    i64 taps = filter_taps(&plan->window), each = taps * plan->multiplier, count = plan->channels;
    element *arranged = (element *)allocate(ceil_div(each * count * sizeof(element), sizeof(float)));
    for (i64 i = 0; arranged && i < each; i++)
        _Pragma("GCC unroll 4") for (i64 channel = 0; channel < count; channel++)
            arranged[i * count + channel] = weight[channel * each + i];
    return arranged;
}

// Some taps along one axis, and how far apart they lie in the input and in the arranged weight.
struct walk {
    i64 count, input, weight;
};

// The tiles at one place in a row, of the nth filter of every channel. Pointers are to channel 0,
// and to the first tap that reads no padding.
struct strip {
    const element *input, *weight, *bias;
    element *out;
    struct walk z, y, x;
};

// Keep to the taps along `axis` that are real for `output`. Weights lie `apart` along it.
INLINE struct walk walk_along(struct strip *strip, const struct axis *axis, i64 output, i64 apart) {
    struct taps taps = real_taps(axis, output);
    strip->input += source(axis, output, taps.first) * axis->step;
    strip->weight += taps.first * apart;
    return (struct walk){taps.end - taps.first, axis->dilation * axis->step, apart};
}

// A tile of several positions reads no padding along x. One that is `ragged` is one vector wide,
// and may have fewer than LANES channels left.
INLINE void filter_tile(const struct plan *plan, const struct strip *strip, i64 channel,
                        const int positions, const int ragged) {
    const int vectors = ragged ? 1 : NV;
    const i64 left = plan->channels - channel, multiplier = plan->multiplier;
    const i64 apart = plan->window.x.stride * plan->window.x.step;
    const lanes which = ragged ? lanes_below(left) : ALL_LANES;
#define LOAD(from) (ragged ? DECODE_LANES((vec){0}, from, which) : DECODE(from))
    vec sums[MR][NV];
    UNROLL for (int v = 0; v < vectors; v++) sums[0][v] = (vec){0};
    if (FUSED && strip->bias)
        UNROLL for (int v = 0; v < vectors; v++) {
            const element *bias = strip->bias + (channel + v * LANES) * multiplier;
            sums[0][v] = multiplier == 1 ? LOAD(bias) : load_spaced(bias, multiplier, which);
        }
    UNROLL for (int i = 1; i < positions; i++) UNROLL for (int v = 0; v < vectors; v++)
        sums[i][v] = sums[0][v];
    for (i64 z = 0; z < strip->z.count; z++)
        for (i64 y = 0; y < strip->y.count; y++) {
            const element *from = strip->input + channel + z * strip->z.input + y * strip->y.input;
            const element *weight =
                strip->weight + channel + z * strip->z.weight + y * strip->y.weight;
            for (i64 x = strip->x.count; x > 0; x--) {
                OPAQUE(from);
                UNROLL for (int v = 0; v < vectors; v++) {
                    vec factor = LOAD(weight + v * LANES);
                    UNROLL for (int i = 0; i < positions; i++)
                        sums[i][v] += factor * LOAD(from + i * apart + v * LANES);
                }
                from += strip->x.input, weight += strip->x.weight;
            }
        }
#undef LOAD
    const i64 step = multiplier * plan->out_filter, pixel = plan->out_pixel;
    element *to = strip->out + channel * step;
    if (finishes_quickly(plan, step)) {
        UNROLL for (int i = 0; i < positions; i++) UNROLL for (int v = 0; v < vectors; v++)
            store_elements(to + i * pixel + v * LANES, rectified(plan, sums[i][v]), which);
        return;
    }
    vec kept[MR][NV];
    UNROLL for (int i = 0; i < positions; i++) UNROLL for (int v = 0; v < vectors; v++)
        kept[i][v] = sums[i][v];
    for (int i = 0; i < positions; i++)
        for (int v = 0; v < vectors; v++)
            finish_slowly(to + i * pixel + v * LANES * step, step, &kept[i][v], left,
                          plan->activation);
}

// `strip` is that of the whole row.
INLINE void filter_channels(const struct plan *plan, struct strip strip, i64 x, i64 channel,
                            i64 end, const int positions) {
    strip.x = walk_along(&strip, &plan->window.x, x, plan->channels);
    strip.out += x * plan->out_pixel;
    for (; channel + NR <= end; channel += NR) filter_tile(plan, &strip, channel, positions, 0);
    for (; channel < end; channel += LANES) filter_tile(plan, &strip, channel, positions, 1);
}

static void filter_rows(const struct plan *plan, const struct call *call, const element *arranged,
                        i64 top, i64 bottom, i64 first, i64 end) {
    const struct window *window = &plan->window;
    const struct axis *across = &window->x;
    const i64 line = across->taps * plan->channels;
    // The positions from `inner` to `outer` read no padding.
    i64 inner = ceil_div(across->padding, across->stride);
    i64 room = across->size - source(across, 0, across->taps - 1);
    i64 outer = min(across->outputs, ceil_div(max(room, 0), across->stride));
    struct row row = row_at(window, top);
    for (i64 index = top; index < bottom; index++, next_row(window, &row))
        for (i64 nth = 0; nth < plan->multiplier; nth++) {
            struct strip strip = {
                .input = call->a + row.image * window->image_step,
                .weight = arranged + nth * filter_taps(window) * plan->channels,
                .bias = call->bias ? call->bias + nth : NULL,
                .out = call->c + output_row(plan, row) + nth * plan->out_filter,
            };
            strip.z = walk_along(&strip, &window->z, row.z, window->y.taps * line);
            strip.y = walk_along(&strip, &window->y, row.y, line);
            for (i64 x = 0; x < across->outputs;) {
                // The last tile steps back over finished positions, unless singles are cheaper.
                if (x >= inner && outer - inner >= MR && (outer - x) * 3 > MR) {
                    x = min(x, outer - MR);
                    filter_channels(plan, strip, x, first, end, MR);
                    x += MR;
                } else {
                    filter_channels(plan, strip, x++, first, end, 1);
                }
            }
        }
}

#else
// ------------------------------------------------------------------ vectors across positions

#define UNIT 1

INLINE i64 shared_channels(const struct plan *plan) { return plan->channels * plan->multiplier; }

// Which elements from input coordinate `at` are real. With a `spacing` of 1 or 2, a vector is cut
// from that many vectors of adjacent ones; with 0, it is loaded lane by lane.
struct reach {
    lanes low, high;
};

INLINE struct reach reach_from(const struct axis *across, i64 at, const int spacing) {
    if (spacing)
        return (struct reach){lanes_between(-at, across->size - at),
                              lanes_between(-at - LANES, across->size - at - LANES)};
    lanes real = 0;
    for (int lane = 0; lane < LANES; lane++)
        real |= inside(across, at + lane * across->stride) << lane;
    return (struct reach){real, 0};
}

INLINE vec load_input(const struct axis *across, const element *from, struct reach reach,
                      const int spacing) {
    if (!spacing) return load_spaced(from, across->stride * across->step, reach.low);
    vec low = DECODE_LANES((vec){0}, from, reach.low);
    return spacing == 1 ? low : even_lanes(low, DECODE_LANES((vec){0}, from + LANES, reach.high));
}

// One tap along z of a tile whose vectors lie in neighbouring rows.
INLINE void add_down(vec *sums, const struct window *window, const element *plane,
                     const element *weight, i64 top, i64 x, const int spacing) {
    const struct axis *across = &window->x, *down = &window->y;
    const i64 height = down->size, step = down->step, stride = down->stride, taps = down->taps;
    // A tap reads what the one `period` before it read for the next row, so it takes one new load.
    const i64 period = stride == down->dilation ? 1 : down->dilation == 1 ? stride : taps;
    for (i64 tap_x = 0; tap_x < across->taps; tap_x++, weight++) {
        i64 at = source(across, x, tap_x);
        struct reach reach = reach_from(across, at, spacing);
        const element *column = plane + at * across->step;
#define INPUT(y) \
    (__builtin_expect((uint64_t)(y) < (uint64_t)height, 1) \
         ? load_input(across, column + (y) * step, reach, spacing) : (vec){0})
        for (i64 phase = 0; phase < min(period, taps); phase++) {
            i64 y = source(down, top, phase);
            vec rows[MR];
            UNROLL for (int i = 1; i < MR; i++, y += stride) {
                OPAQUE(y);
                rows[i] = INPUT(y);
            }
            for (i64 tap = phase; tap < taps; tap += period, y += stride) {
                UNROLL for (int i = 1; i < MR; i++) rows[i - 1] = rows[i];
                rows[MR - 1] = INPUT(y);
                UNROLL for (int i = 0; i < MR; i++)
                    sums[i] += DECODE_ONE(weight + tap * across->taps) * rows[i];
            }
        }
#undef INPUT
    }
}

// One tap along z of a tile whose vectors follow each other in one row.
INLINE void add_along(vec *sums, const struct window *window, const element *plane,
                      const element *weight, i64 y, i64 x, const int spacing) {
    const struct axis *across = &window->x, *down = &window->y;
    const i64 apart = LANES * across->stride;
    struct taps taps = real_taps(down, y);
    for (i64 tap_y = taps.first; tap_y < taps.end; tap_y++)
        for (i64 tap_x = 0; tap_x < across->taps; tap_x++) {
            i64 at = source(across, x, tap_x);
            const element *from = plane + source(down, y, tap_y) * down->step + at * across->step;
            float factor = DECODE_ONE(weight + tap_y * across->taps + tap_x);
            if (spacing == 1 && at >= 0 && at + MR * LANES <= across->size)
                UNROLL for (int i = 0; i < MR; i++) sums[i] += factor * DECODE(from + i * LANES);
            else
                UNROLL for (int i = 0; i < MR; i++, at += apart, from += apart * across->step)
                    sums[i] += factor * load_input(across, from, reach_from(across, at, spacing),
                                                   spacing);
        }
}

// `rows` output rows of one filter, from `row`. With just one, a tile's vectors lie along it.
INLINE void filter_band(const struct plan *plan, const struct call *call, i64 filter,
                        const element *input, struct row row, i64 rows, const int spacing) {
    const struct window *window = &plan->window;
    const i64 width = window->x.outputs, pixel = plan->out_pixel;
    const i64 plane_taps = window->y.taps * window->x.taps;
    const element *weight = call->b + filter * window->z.taps * plane_taps;
    const struct taps taps = real_taps(&window->z, row.z);
    const i64 x_apart = rows == 1 ? LANES : 0, apart = (rows == 1 ? LANES : width) * pixel;
    element *out = call->c + output_row(plan, row) + filter * plan->out_filter;
    for (i64 x = 0; x < width; x += rows == 1 ? MR * LANES : LANES) {
        vec sums[MR], bias = splat(FUSED && call->bias ? DECODE_ONE(call->bias + filter) : 0);
        UNROLL for (int i = 0; i < MR; i++) sums[i] = bias;
        for (i64 tap = taps.first; tap < taps.end; tap++) {
            const element *plane = input + source(&window->z, row.z, tap) * window->z.step;
            if (rows == 1) add_along(sums, window, plane, weight + tap * plane_taps, row.y, x, spacing);
            else add_down(sums, window, plane, weight + tap * plane_taps, row.y, x, spacing);
        }
        element *to = out + x * pixel;
        i64 left = width - x, count = rows == 1 ? min(MR, ceil_div(left, LANES)) : rows;
        if (finishes_quickly(plan, pixel) && (rows > 1 || left >= count * LANES)) {
            UNROLL for (int i = 0; i < MR; i++, to += apart)
                if (i < count) store_elements(to, rectified(plan, sums[i]), lanes_below(left));
            continue;
        }
        vec kept[MR];
        UNROLL for (int i = 0; i < MR; i++) kept[i] = sums[i];
        for (i64 i = 0; i < count; i++)
            finish_slowly(to + i * apart, pixel, &kept[i], left - i * x_apart, plan->activation);
    }
}

static void filter_rows(const struct plan *plan, const struct call *call, const element *arranged,
                        i64 top, i64 bottom, i64 first, i64 end) {
    const struct window *window = &plan->window;
    const i64 spacing = window->x.step == 1 ? window->x.stride : 0;
    const struct row first_row = row_at(window, top);
    for (i64 filter = first; filter < end; filter++) {
        const element *channel = call->a + filter / plan->multiplier * window->channel_step;
        struct row row = first_row;
        for (i64 index = top; index < bottom; next_row(window, &row)) {
            i64 rows = min(MR, min(bottom - index, window->y.outputs - row.y));
            const element *input = channel + row.image * window->image_step;
            if (spacing == 1) filter_band(plan, call, filter, input, row, rows, 1);
            else if (spacing == 2) filter_band(plan, call, filter, input, row, rows, 2);
            else filter_band(plan, call, filter, input, row, rows, 0);
            index += rows;
            row.y += rows - 1;
        }
    }
}
#endif

// ------------------------------------------------------------------ threads

static int filter_share(const struct plan *plan, const struct call *call, float *arranged,
                        struct scratch *own, i64 share, struct progress *unshared) {
    (void)own;
    i64 down = share / plan->shares_channels, across = share % plan->shares_channels;
    filter_rows(plan, call, (const element *)arranged,
                share_start(output_rows(plan), 1, plan->shares_rows, down),
                share_start(output_rows(plan), 1, plan->shares_rows, down + 1),
                share_start(shared_channels(plan), UNIT, plan->shares_channels, across),
                share_start(shared_channels(plan), UNIT, plan->shares_channels, across + 1));
    return 0;
}

// Returns 0, or 1 if scratch memory could not be had.
int launch(const struct plan *plan, const struct call *call) {
    element *arranged = NULL;
#ifdef LAID_OUT
    arranged = (element *)call->b;
#elif ACROSS_CHANNELS
    if (!(arranged = arrange_weight(plan, call->b))) return 1;
#endif
    i64 shares = plan->shares_rows * plan->shares_channels;
    run_shares(filter_share, plan, call, (float *)arranged, shares, shares, 0);
#ifndef LAID_OUT
    free(arranged);
#endif
    return 0;
}
