// A channels-last convolution with a packed weight, as a product whose rows are output pixels.
//
// A run is the channels under one tap, or under a row of taps where the channels are few. Only a
// run that is 16-bit, or partly padding, is copied.
#include "slivers.h"
#include "window.h"

// packed.py packs this.
struct plan {
    struct blocks blocks;
    struct window window;
    i64 span;                      // the taps along x in one run
    i64 runs_together, run_depth;  // a block of K: whole runs, or a part of one
    i64 copies;                    // whether any run may be copied
};

INLINE i64 runs_of(const struct plan *plan) {
    return plan->window.z.taps * plan->window.y.taps * plan->window.x.taps / plan->span;
}

// Of all the groups.
INLINE i64 run_floats(const struct plan *plan) {
    return plan->span * plan->blocks.groups * plan->blocks.channels;
}

// The parts of a thread's room, in floats from its start. The sums come first.
struct parts {
    i64 starts, zeros, copies, end;
};

INLINE struct parts parts_of(const struct plan *plan, i64 mc) {
    const i64 pitch = mc + MR, runs = runs_of(plan), run = round_up(run_floats(plan), LINE);
    const i64 starts = pitch * NR, zeros = starts + round_up(2 * runs * pitch, LINE);
    return (struct parts){starts, zeros, zeros + run, zeros + run + plan->copies * mc * runs * run};
}

INLINE i64 room_floats(const struct plan *plan, i64 mc) { return parts_of(plan, mc).end; }

// `count` floats, of which those from `first` to `end` are the input's and the others zero.
OUTLINE void copy_run(float *to, const element *from, i64 first, i64 end, i64 count) {
    for (i64 at = 0; at < count; at += LANES)
        store(to + at, at >= first && at + LANES <= end
                           ? DECODE(from + at)
                           : DECODE_LANES((vec){0}, from + at, lanes_between(first - at, end - at)));
}

// Where each run of each of a piece's rows starts.
OUTLINE void find_runs(const struct plan *plan, const element *x, float *room, i64 mc,
                       struct piece piece) {
    const struct window *window = &plan->window;
    const struct axis across = window->x;
    const struct parts parts = parts_of(plan, mc);
    const i64 pitch = mc + MR, span = plan->span, floats = run_floats(plan);
    const float **starts = (const float **)(room + parts.starts);
    float *zeros = room + parts.zeros, *copy = room + parts.copies;
    memset(zeros, 0, floats * sizeof(float));
    struct row row = row_at(window, piece.top / across.outputs);
    for (i64 done = 0, left = piece.top % across.outputs; done < piece.rows; left = 0) {
        const i64 count = min(across.outputs - left, piece.rows - done);
        const float **to = starts + done;
        for (i64 tap_z = 0; tap_z < window->z.taps; tap_z++)
            for (i64 tap_y = 0; tap_y < window->y.taps; tap_y++) {
                const i64 line = source_row(window, row, tap_z, tap_y), size = line < 0 ? 0 : across.size;
                for (i64 tap = 0; tap < across.taps; tap += span, to += pitch)
                    for (i64 i = 0, at = source(&across, left, tap); i < count; i++, at += across.stride) {
                        const element *from = x + line + at * across.step;
                        if (!ELEMENT && at >= 0 && at + span <= size) to[i] = (const float *)from;
                        else if (max(at, 0) >= min(at + span, size)) to[i] = zeros;
                        else {
                            copy_run(copy, from, max(-at, 0) * across.step,
                                     min(floats, (size - at) * across.step), floats);
                            to[i] = copy, copy += round_up(floats, LINE);
                        }
                    }
            }
        done += count;
        next_row(window, &row);
    }
    for (i64 run = 0; run < runs_of(plan); run++, starts += pitch)
        for (i64 i = 0; i < FEWEST_ROWS; i++) starts[piece.rows + i] = starts[0];
}

static void multiply_piece(const struct plan *plan, const struct operands *call, float *room, i64 mc,
                           struct piece piece) {
    const struct blocks *cut = &plan->blocks;
    const i64 runs = runs_of(plan), length = plan->span * cut->channels, pitch = mc + MR;
    const i64 run_bytes = ceil_div(length, CHUNK) * CHUNK_BYTES, panel_bytes = runs * run_bytes;
    const i64 block_bytes = plan->runs_together * ceil_div(plan->run_depth, CHUNK) * CHUNK_BYTES;
    const i64 each = ceil_div(cut->filters, NR), out_row = cut->groups * cut->filters;
    const char *panels = (const char *)(call->weight + 1);
    const float *const *starts = (const float *const *)(room + parts_of(plan, mc).starts);
    const i64 lead = ELEMENT ? 0 : MR * plan->window.x.stride * plan->window.x.step;
    if (piece.is_new) find_runs(plan, call->x, room, mc, piece);
    for (i64 panel = piece.first; panel < piece.end; panel++) {
        const i64 group = panel / each, left = panel % each * NR, first = group * cut->filters + left;
        const i64 next = panel + 1 < piece.end ? panel + 1 : piece.next;
        float bias[NR];
        struct block block = {
            .pitch = pitch, .lead = piece.is_new && panel == piece.first ? lead : 0,
            .from = bias, .sums = room,
            .out_row = out_row, .cols = min(NR, cut->filters - left), .activation = cut->activation,
        };
        read_bias(bias, call->bias, first, block.cols);
        for (i64 run = 0; run < runs; run += plan->runs_together)
            for (i64 front = 0; front < length; front += plan->run_depth) {
                block.starts = starts + run * pitch;
                block.runs = min(plan->runs_together, runs - run);
                block.offset = group * cut->channels + front;
                block.depth = min(plan->run_depth, length - front);
                block.b = panels + panel * panel_bytes + run * run_bytes + front / CHUNK * CHUNK_BYTES;
                block.ahead = block.b + block.runs * ceil_div(block.depth, CHUNK) * CHUNK_BYTES;
                int fetches = piece.fetches;
                if (run + block.runs == runs && front + block.depth == length) {
                    block.out = call->out + piece.top * out_row + first;
                    if (call->residual) block.residual = call->residual + piece.top * out_row + first;
                    block.ahead = panels + next * panel_bytes, fetches &= next >= 0;
                }
                multiply_block(block, piece.rows, fetches * block_bytes);
                block.from = room, block.from_row = NR;
            }
    }
}

int launch(const struct plan *plan, const struct operands *call) {
    const i64 depth = runs_of(plan) * plan->span * plan->blocks.channels;
    return run_blocks(plan, call, plan->blocks.rows, depth);
}
