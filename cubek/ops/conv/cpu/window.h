// How a filter slides over a convolution's input. There are always three axes.
#pragma once
#include "vector.h"

// routine.py packs these two. A step is a distance in the input, in elements.
struct axis {
    i64 size, outputs, taps, stride, dilation, padding, step;
};
struct window {
    struct axis z, y, x;
    i64 image_step, channel_step;
};

// The input coordinate that `tap` of `output` reads.
INLINE i64 source(const struct axis *axis, i64 output, i64 tap) {
    return output * axis->stride + tap * axis->dilation - axis->padding;
}

INLINE int inside(const struct axis *axis, i64 at) { return (uint64_t)at < (uint64_t)axis->size; }

// The taps of `output` that read no padding.
struct taps {
    i64 first, end;
};

INLINE struct taps real_taps(const struct axis *axis, i64 output) {
    i64 at = source(axis, output, 0), room = max(0, axis->size - at), before = max(0, -at);
    if (axis->dilation == 1) return (struct taps){before, min(axis->taps, room)};
    return (struct taps){ceil_div(before, axis->dilation),
                         min(axis->taps, ceil_div(room, axis->dilation))};
}

// The output positions that differ only in x.
struct row {
    i64 image, z, y;
};

INLINE struct row row_at(const struct window *window, i64 index) {
    i64 plane = index / window->y.outputs;
    return (struct row){plane / window->z.outputs, plane % window->z.outputs,
                        index % window->y.outputs};
}

INLINE void next_row(const struct window *window, struct row *row) {
    if (++row->y < window->y.outputs) return;
    row->y = 0;
    if (++row->z < window->z.outputs) return;
    row->z = 0;
    row->image++;
}

// Where the input row under a tap starts, or -1 if it is padding.
INLINE i64 source_row(const struct window *window, struct row row, i64 tap_z, i64 tap_y) {
    i64 z = source(&window->z, row.z, tap_z), y = source(&window->y, row.y, tap_y);
    if (!inside(&window->z, z) || !inside(&window->y, y)) return -1;
    return row.image * window->image_step + z * window->z.step + y * window->y.step;
}
