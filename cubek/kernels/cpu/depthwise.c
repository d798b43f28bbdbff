// A convolution with one input channel in each group, computed directly. The build defines:
//   LANES            floats in a vector
//   MR, NR           positions along x, and channels, in the register tile
//   ACROSS_CHANNELS  1: a vector holds neighbouring channels, which must lie side by side
//                    0: a vector holds neighbouring positions, and MR is LANES
//   FUSED            1: the plan's activation is applied
//
// Each thread owns some output rows of some channels. The call's `a` is the input and `b` the
// weight, which has one layout: a filter's taps lie together.
#include "epilogue.h"
#include "team.h"
#include "window.h"

// plans.py packs this.
struct plan {
    struct window window;
    i64 images, channels, multiplier;  // filter f reads channel f / multiplier
    i64 out_image, out_filter, out_pixel;  // strides, in floats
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

// The slow ways in and out of a vector, which would swell every unrolled tile if inlined.
OUTLINE vec load_spaced(const float *from, i64 step, lanes which) {
    vec value = {0};
    for (int i = 0; i < LANES; i++) if (which >> i & 1) value[i] = from[i * step];
    return value;
}

OUTLINE void finish_slowly(float *to, i64 step, const vec *sums, i64 count, i64 activation) {
    vec value = FUSED ? activate(*sums, activation) : *sums;
    if (step == 1) return store_lanes(to, value, lanes_below(count));
    for (i64 i = 0; i < min(count, LANES); i++) to[i * step] = value[i];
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
static float *arrange_weight(const struct plan *plan, const float *weight) {
    i64 taps = filter_taps(&plan->window), each = taps * plan->multiplier, count = plan->channels;
    float *arranged = allocate(each * count);
    for (i64 i = 0; arranged && i < each; i++)
        _Pragma("GCC unroll 4") for (i64 channel = 0; channel < count; channel++)
            arranged[i * count + channel] = weight[channel * each + i];
    return arranged;
}

// One output row of the nth filter of every channel. Pointers are to channel 0.
struct strip {
    const float *input, *weight, *bias;
    float *out;
    struct row row;
};

// A tile of several positions reads no padding along x. One that is `ragged` is one vector wide,
// and may have fewer than LANES channels left.
INLINE void filter_tile(const struct plan *plan, const struct strip *strip, i64 x, i64 channel,
                        const int positions, const int ragged) {
    const struct window *window = &plan->window;
    const int vectors = ragged ? 1 : NV;
    const i64 left = plan->channels - channel, multiplier = plan->multiplier;
    const i64 apart = window->x.stride * window->x.step;
    const lanes which = ragged ? lanes_below(left) : ALL_LANES;
#define LOAD(from) (ragged ? load_lanes((vec){0}, from, which) : load(from))
    vec sums[MR][NV];
    UNROLL for (int v = 0; v < vectors; v++) sums[0][v] = (vec){0};
    if (FUSED && strip->bias)
        UNROLL for (int v = 0; v < vectors; v++) {
            const float *bias = strip->bias + (channel + v * LANES) * multiplier;
            sums[0][v] = multiplier == 1 ? LOAD(bias) : load_spaced(bias, multiplier, which);
        }
    UNROLL for (int i = 1; i < positions; i++) UNROLL for (int v = 0; v < vectors; v++)
        sums[i][v] = sums[0][v];
    const float *weight = strip->weight + channel;
    for (i64 tap_z = 0; tap_z < window->z.taps; tap_z++)
        for (i64 tap_y = 0; tap_y < window->y.taps; tap_y++) {
            i64 start = source_row(window, strip->row, tap_z, tap_y);
            for (i64 tap = 0; tap < window->x.taps; tap++, weight += plan->channels) {
                i64 at = source(&window->x, x, tap);
                if (start < 0 || (positions == 1 && !inside(&window->x, at))) continue;
                const float *from = strip->input + start + at * window->x.step + channel;
                UNROLL for (int v = 0; v < vectors; v++) {
                    vec factor = LOAD(weight + v * LANES);
                    UNROLL for (int i = 0; i < positions; i++)
                        sums[i][v] += factor * LOAD(from + i * apart + v * LANES);
                }
            }
        }
#undef LOAD
    const i64 step = multiplier * plan->out_filter, pixel = plan->out_pixel;
    float *to = strip->out + x * pixel + channel * step;
    if (finishes_quickly(plan, step)) {
        UNROLL for (int i = 0; i < positions; i++) UNROLL for (int v = 0; v < vectors; v++)
            if (ragged) store_lanes(to + i * pixel, rectified(plan, sums[i][v]), which);
            else store(to + i * pixel + v * LANES, rectified(plan, sums[i][v]));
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

INLINE void filter_channels(const struct plan *plan, const struct strip *strip, i64 x, i64 channel,
                            i64 end, const int positions) {
    for (; channel + NR <= end; channel += NR) filter_tile(plan, strip, x, channel, positions, 0);
    for (; channel < end; channel += LANES) filter_tile(plan, strip, x, channel, positions, 1);
}

static void filter_rows(const struct plan *plan, const struct call *call, const float *arranged,
                        i64 top, i64 bottom, i64 first, i64 end) {
    const struct axis *across = &plan->window.x;
    // The positions from `inner` to `outer` read no padding.
    i64 inner = ceil_div(across->padding, across->stride);
    i64 room = across->size - source(across, 0, across->taps - 1);
    i64 outer = min(across->outputs, ceil_div(max(room, 0), across->stride));
    struct row row = row_at(&plan->window, top);
    for (i64 index = top; index < bottom; index++, next_row(&plan->window, &row))
        for (i64 nth = 0; nth < plan->multiplier; nth++) {
            struct strip strip = {
                call->a, arranged + nth * filter_taps(&plan->window) * plan->channels,
                call->bias ? call->bias + nth : NULL,
                call->c + output_row(plan, row) + nth * plan->out_filter, row,
            };
            for (i64 x = 0; x < across->outputs;) {
                // The last tile steps back over finished positions, unless singles are cheaper.
                if (x >= inner && outer - inner >= MR && (outer - x) * 3 > MR) {
                    x = min(x, outer - MR);
                    filter_channels(plan, &strip, x, first, end, MR);
                    x += MR;
                } else {
                    filter_channels(plan, &strip, x++, first, end, 1);
                }
            }
        }
}

#else
// ------------------------------------------------------------------ vectors across positions

#define UNIT NR

INLINE i64 shared_channels(const struct plan *plan) { return plan->channels * plan->multiplier; }

// The filters of a tile. Past the last they repeat it, and those results are dropped.
struct filters {
    const float *input[NR], *weight[NR];
    float bias[NR];
    i64 count;
};

// With a `spacing` of 1 or 2, a vector is cut from that many vectors of adjacent floats; with 0,
// it is loaded lane by lane.
INLINE void filter_tile(const struct plan *plan, const struct filters *filters, struct row row,
                        i64 x, float *to, const int spacing) {
    const struct window *window = &plan->window;
    const struct axis *across = &window->x;
    vec sums[NR];
    UNROLL for (int j = 0; j < NR; j++) sums[j] = splat(filters->bias[j]);
    for (i64 tap_x = 0; tap_x < across->taps; tap_x++) {
        i64 at = source(across, x, tap_x), tap = tap_x;
        lanes low = spacing ? lanes_between(-at, across->size - at) : 0;
        lanes high = lanes_between(-at - LANES, across->size - at - LANES);
        for (int lane = 0; !spacing && lane < LANES; lane++)
            low |= inside(across, at + lane * across->stride) << lane;
        for (i64 tap_z = 0; tap_z < window->z.taps; tap_z++)
            for (i64 tap_y = 0; tap_y < window->y.taps; tap_y++, tap += across->taps) {
                i64 start = source_row(window, row, tap_z, tap_y);
                if (start < 0) continue;
                UNROLL for (int j = 0; j < NR; j++) {
                    const float *from = filters->input[j] + start + at * across->step;
                    vec value = spacing ? load_lanes((vec){0}, from, low)
                                        : load_spaced(from, across->stride * across->step, low);
                    if (spacing == 2)
                        value = even_lanes(value, load_lanes((vec){0}, from + LANES, high));
                    sums[j] += filters->weight[j][tap] * value;
                }
            }
    }
    const i64 left = across->outputs - x, apart = plan->out_filter;
    if (finishes_quickly(plan, plan->out_pixel) && filters->count == NR) {
        UNROLL for (int j = 0; j < NR; j++)
            store_lanes(to + j * apart, rectified(plan, sums[j]), lanes_below(left));
        return;
    }
    vec kept[NR];
    UNROLL for (int j = 0; j < NR; j++) kept[j] = sums[j];
    for (i64 j = 0; j < filters->count; j++)
        finish_slowly(to + j * apart, plan->out_pixel, &kept[j], left, plan->activation);
}

static void filter_rows(const struct plan *plan, const struct call *call, const float *arranged,
                        i64 top, i64 bottom, i64 first, i64 end) {
    const struct window *window = &plan->window;
    const i64 spacing = window->x.step == 1 ? window->x.stride : 0;
    const struct row first_row = row_at(window, top);
    for (i64 filter = first; filter < end; filter += NR) {
        struct filters filters = {.count = min(NR, end - filter)};
        for (int j = 0; j < NR; j++) {
            i64 each = min(filter + j, end - 1);
            filters.input[j] = call->a + each / plan->multiplier * window->channel_step;
            filters.weight[j] = call->b + each * filter_taps(window);
            filters.bias[j] = FUSED && call->bias ? call->bias[each] : 0;
        }
        struct row row = first_row;
        for (i64 index = top; index < bottom; index++, next_row(window, &row)) {
            float *to = call->c + output_row(plan, row) + filter * plan->out_filter;
            for (i64 x = 0; x < window->x.outputs; x += LANES, to += LANES * plan->out_pixel) {
                if (spacing == 1) filter_tile(plan, &filters, row, x, to, 1);
                else if (spacing == 2) filter_tile(plan, &filters, row, x, to, 2);
                else filter_tile(plan, &filters, row, x, to, 0);
            }
        }
    }
}
#endif

// ------------------------------------------------------------------ threads

static int filter_share(const struct plan *plan, const struct call *call, float *arranged,
                        i64 share) {
    i64 down = share / plan->shares_channels, across = share % plan->shares_channels;
    filter_rows(plan, call, arranged,
                share_start(output_rows(plan), 1, plan->shares_rows, down),
                share_start(output_rows(plan), 1, plan->shares_rows, down + 1),
                share_start(shared_channels(plan), UNIT, plan->shares_channels, across),
                share_start(shared_channels(plan), UNIT, plan->shares_channels, across + 1));
    return 0;
}

// Returns 0, or 1 if scratch memory could not be had.
int launch(const struct plan *plan, const struct call *call) {
    float *arranged = NULL;
#if ACROSS_CHANNELS
    if (!(arranged = arrange_weight(plan, call->b))) return 1;
#endif
    i64 shares = plan->shares_rows * plan->shares_channels;
    run_shares(filter_share, plan, call, arranged, shares, shares);
    free(arranged);
    return 0;
}
