// A 3x3 convolution by Winograd's F(SIDE x SIDE, 3 x 3), for a SIDE of 2 or 4.
//
// The rows of its products are tiles of the output, and there is a product for each of a tile's
// POINTS. A panel holds the transformed weights of each point, and then the nine taps themselves.
#include "slivers.h"

#define PATCH (SIDE + 2)  // the side of the input under a tile
#define POINTS (PATCH * PATCH)
#define TAPS 9

// packed.py packs this.
struct plan {
    struct blocks blocks;
    i64 height, width, out_height, out_width, padding_y, padding_x;
};

// ------------------------------------------------------------------ transforms, along one axis

INLINE void spread(vec *to, const vec *d, const int step) {
#if SIDE == 2
    to[0] = d[0] - d[2], to[step] = d[1] + d[2], to[2 * step] = d[2] - d[1], to[3 * step] = d[1] - d[3];
#else
    const vec even = d[4] - 4 * d[2], odd = d[3] - 4 * d[1], near = d[4] - d[2], far = d[3] - d[1];
    to[0] = 4 * (d[0] - d[2]) + near, to[5 * step] = d[5] - d[3] - 4 * far;
    to[step] = even + odd, to[2 * step] = even - odd;
    to[3 * step] = near + 2 * far, to[4 * step] = near - 2 * far;
#endif
}

INLINE void collect(vec *to, const vec *m, const int step) {
#if SIDE == 2
    to[0] = m[0] + m[1] + m[2], to[step] = m[1] - m[2] - m[3];
#else
    const vec sum = m[1] + m[2], gap = m[1] - m[2], outer_sum = m[3] + m[4], outer_gap = m[3] - m[4];
    to[0] = m[0] + sum + outer_sum, to[step] = gap + 2 * outer_gap;
    to[2 * step] = sum + 4 * outer_sum, to[3 * step] = gap + 8 * outer_gap + m[5];
#endif
}

// F(4, 3) has thirds in each axis of its weights, so they are stored nine times too large, and whole
// numbers stay exact. So does this product, for a multiple of 9, if it is rounded by itself.
INLINE vec rescaled(vec value) {
    if (SIDE == 2) return value;
    value *= 1.f / 9;
#ifdef __aarch64__
    __asm__("" : "+w"(value));
#else
    __asm__("" : "+v"(value));
#endif
    return value;
}

// ------------------------------------------------------------------ tiles

struct tile {
    i64 image, y, x;  // of its first output
};

INLINE struct tile tile_at(const struct plan *plan, i64 index) {
    const i64 across = ceil_div(plan->out_width, SIDE), down = ceil_div(plan->out_height, SIDE);
    return (struct tile){index / across / down, index / across % down * SIDE, index % across * SIDE};
}

INLINE void next_tile(const struct plan *plan, struct tile *tile) {
    if ((tile->x += SIDE) < plan->out_width) return;
    tile->x = 0;
    if ((tile->y += SIDE) < plan->out_height) return;
    tile->y = 0, tile->image++;
}

// The channels of a pixel of a tile's patch, or `padding`.
INLINE const element *pixel_at(const struct plan *plan, const element *input, struct tile tile, i64 i,
                               i64 j, const element *padding) {
    const i64 y = tile.y + i - plan->padding_y, x = tile.x + j - plan->padding_x;
    if ((uint64_t)y >= (uint64_t)plan->height || (uint64_t)x >= (uint64_t)plan->width) return padding;
    return input + ((tile.image * plan->height + y) * plan->width + x) * plan->blocks.channels;
}

// A thread's room, in floats. A plane is one point's, and an odd number of lines long, so that a
// tile's points fall in different sets of the cache.
struct parts {
    i64 row, sums_plane, input_plane;
    i64 input, starts, zeros, end;
};

INLINE struct parts parts_of(const struct plan *plan, i64 mc) {
    const i64 row = round_up(plan->blocks.channels, LINE), pitch = mc + MR;
    const i64 sums_plane = pitch * NR | LINE, input_plane = mc * row | LINE;
    const i64 input = POINTS * sums_plane, starts = input + POINTS * input_plane;
    const i64 zeros = starts + round_up(2 * pitch, LINE);
    return (struct parts){row, sums_plane, input_plane, input, starts, zeros, zeros + max(row, NR)};
}

INLINE i64 room_floats(const struct plan *plan, i64 mc) { return parts_of(plan, mc).end; }

INLINE void spread_vector(float *to, i64 plane, const element *const *pixels, i64 at, lanes which) {
    vec turned[PATCH][PATCH], line[PATCH];
    UNROLL for (int j = 0; j < PATCH; j++) {
        UNROLL for (int i = 0; i < PATCH; i++) {
            const element *from = pixels[i * PATCH + j] + at;
            line[i] = which == ALL_LANES ? DECODE(from) : DECODE_LANES((vec){0}, from, which);
        }
        spread(&turned[0][j], line, PATCH);
    }
    UNROLL for (int i = 0; i < PATCH; i++) {
        spread(line, turned[i], 1);
        UNROLL for (int j = 0; j < PATCH; j++, to += plane) store(to + at, line[j]);
    }
}

OUTLINE void spread_edge(float *to, i64 plane, const element *const *pixels, i64 at, lanes which) {
    if (which != ALL_LANES) spread_vector(to, plane, pixels, at, which);
}

OUTLINE void spread_input(const struct plan *plan, const element *x, float *room, struct parts parts,
                          struct piece piece) {
    const i64 channels = plan->blocks.channels;
    const float **starts = (const float **)(room + parts.starts);
    memset(room + parts.zeros, 0, (parts.end - parts.zeros) * sizeof(float));
    struct tile tile = tile_at(plan, piece.top);
    for (i64 row = 0; row < piece.rows; row++, next_tile(plan, &tile)) {
        const element *pixels[POINTS];
        for (int i = 0; i < PATCH; i++)
            for (int j = 0; j < PATCH; j++)
                pixels[i * PATCH + j] = pixel_at(plan, x, tile, i, j, (element *)(room + parts.zeros));
        float *to = room + parts.input + row * parts.row;
        i64 at = 0;
        for (; at + LANES <= channels; at += LANES)
            spread_vector(to, parts.input_plane, pixels, at, ALL_LANES);
        if (at < channels) spread_edge(to, parts.input_plane, pixels, at, lanes_below(channels - at));
        starts[row] = to;
    }
    for (i64 i = 0; i < FEWEST_ROWS; i++) starts[piece.rows + i] = starts[0];
}

// The transforms mix a tile's pixels, so a NaN or an infinity would reach outputs that do not read
// it. Such a tile's sums are made again from the taps.
OUTLINE void sum_directly(const struct plan *plan, const element *x, struct tile tile, const char *taps,
                          int v, vec *sums) {
    const i64 channels = plan->blocks.channels, chunks = ceil_div(channels, CHUNK);
    for (int at = 0; at < SIDE * SIDE; at++) {
        vec sum = {0};
        for (int tap = 0; tap < TAPS; tap++) {
            const element *from = pixel_at(plan, x, tile, at / SIDE + tap / 3, at % SIDE + tap % 3, NULL);
            for (i64 k = 0; k < channels; k++)
                sum += (from ? DECODE_ONE(from + k) : 0) *
                       weights_at(taps + (tap * chunks + k / CHUNK) * CHUNK_BYTES, v, k % CHUNK);
        }
        sums[at] = sum;
    }
}

INLINE int has_nan(vec value) {
    int found = 0;
    UNROLL for (int i = 0; i < LANES; i++) found |= value[i] != value[i];
    return found;
}

// One vector of a tile's sums. Returns zeros if they are all finite, and else a NaN.
INLINE vec collect_vector(vec *sums, const float *from, i64 plane) {
    vec turned[SIDE][PATCH], line[PATCH], probe = {0};
    UNROLL for (int j = 0; j < PATCH; j++) {
        UNROLL for (int i = 0; i < PATCH; i++) line[i] = load(from + (i * PATCH + j) * plane);
        collect(&turned[0][j], line, PATCH);
    }
    UNROLL for (int i = 0; i < SIDE; i++) {
        collect(line, turned[i], 1);
        vec total = {0};
        UNROLL for (int j = 0; j < SIDE; j++) total += sums[i * SIDE + j] = rescaled(line[j]);
        probe += total * 0;
    }
    return probe;
}

OUTLINE void collect_output(const struct plan *plan, const struct operands *call, const float *room,
                            i64 plane, struct piece piece, i64 first, const char *taps) {
    const i64 filters = plan->blocks.filters, cols = min(NR, filters - first);
    const i64 activation = plan->blocks.activation, down = plan->out_width * filters;
    const vec floor = floor_of(activation);
    float bias[NR];
    read_bias(bias, call->bias, first, cols);
    struct tile tile = tile_at(plan, piece.top);
    for (i64 row = 0; row < piece.rows; row++, next_tile(plan, &tile)) {
        vec sums[NV][SIDE * SIDE], probe = {0};
        for (int v = 0; v * LANES < cols; v++)
            probe += collect_vector(sums[v], room + row * NR + v * LANES, plane);
        if (has_nan(probe))
            for (int v = 0; v * LANES < cols; v++) sum_directly(plan, call->x, tile, taps, v, sums[v]);
        const i64 corner = (tile.image * plan->out_height + tile.y) * down + tile.x * filters + first;
        const i64 height = min(SIDE, plan->out_height - tile.y), width = min(SIDE, plan->out_width - tile.x);
        for (i64 i = 0; i < height; i++)
            for (i64 j = 0; j < width; j++) {
                element *out = call->out + corner + i * down + j * filters;
                const element *residual = call->residual ? call->residual + (out - call->out) : NULL;
                if (cols < NR || activation > RELU)
                    for (int v = 0, at = 0; at < cols; v++, at += LANES)
                        finish_vector(out + at, residual ? residual + at : NULL,
                                      sums[v][i * SIDE + j] + load(bias + at), lanes_below(cols - at),
                                      activation);
                else UNROLL for (int v = 0; v < NV; v++) {
                    vec value = sums[v][i * SIDE + j] + load(bias + v * LANES);
                    if (residual) value += DECODE(residual + v * LANES);
                    store_elements(out + v * LANES, at_least(floor, value), ALL_LANES);
                }
            }
    }
}

static void multiply_piece(const struct plan *plan, const struct operands *call, float *room, i64 mc,
                           struct piece piece) {
    const struct parts parts = parts_of(plan, mc);
    const i64 point_bytes = ceil_div(plan->blocks.channels, CHUNK) * CHUNK_BYTES;
    const i64 panel_bytes = (POINTS + TAPS) * point_bytes;
    const char *panels = (const char *)(call->weight + 1);
    if (piece.is_new) spread_input(plan, call->x, room, parts, piece);
    struct block block = {
        .starts = (const float *const *)(room + parts.starts), .runs = 1,
        .depth = plan->blocks.channels, .from = room + parts.zeros,
    };
    for (i64 panel = piece.first; panel < piece.end; panel++) {
        const i64 next = panel + 1 < piece.end ? panel + 1 : piece.next;
        for (i64 point = 0; point < POINTS; point++) {
            const int is_last = point == POINTS - 1;
            block.b = panels + panel * panel_bytes + point * point_bytes;
            block.ahead = is_last ? panels + next * panel_bytes : block.b + point_bytes;
            block.offset = point * parts.input_plane, block.sums = room + point * parts.sums_plane;
            multiply_block(block, piece.rows, piece.fetches && (next >= 0 || !is_last) ? point_bytes : 0);
        }
        collect_output(plan, call, room, parts.sums_plane, piece, panel * NR, block.b + point_bytes);
    }
}

int launch(const struct plan *plan, const struct operands *call) {
    const i64 tiles = ceil_div(plan->out_height, SIDE) * ceil_div(plan->out_width, SIDE);
    const i64 pixels = plan->blocks.rows / tiles * plan->out_height * plan->out_width;
    return run_blocks(plan, call, pixels, TAPS * plan->blocks.channels);
}
