// A layer of experts in one call: sort the choices, gate and up, down, and the weighted sum.
#include "walk.h"

#define SWIGLUOAI (SILU + 1)  // with the constants of experts/problem.py
#define OAI_ALPHA 1.702f
#define OAI_LIMIT 7.f

// The routine's `plan` packs this.
struct job {
    i64 tokens, top_k, experts, threads;
    i64 activation, interleaved;
    struct shape first, down;
};

struct operands {
    i64 threads;
    element *out;
    const element *hidden, *gate_up, *down;
    const i64 *index;
    const float *weights;
    const element *gate_up_bias, *down_bias;
};

// NaN stays NaN.
INLINE vec at_most(vec x, float limit) { return choose(x > limit, splat(limit), x); }

INLINE vec gated(vec gate, vec up, i64 activation) {
    if (activation != SWIGLUOAI) return activate(gate, activation) * up;
    gate = at_most(gate, OAI_LIMIT), up = -at_most(-at_most(up, OAI_LIMIT), OAI_LIMIT);
    return (up + 1.f) * silu(gate * OAI_ALPHA) * (1 / OAI_ALPHA);
}

// The first `count` of a vector of sums, with any bias. The other lanes are 0.
INLINE vec biased(const float *sums, const element *bias, i64 at, i64 count) {
    const lanes which = lanes_below(count);
    vec values = load_lanes((vec){0}, sums, which);
    return bias ? values + DECODE_LANES((vec){0}, bias + at, which) : values;
}

static void write_gated(const struct walk *walk, struct span span, const float *sums, i64 sums_row) {
    const i64 width = walk->shape->width, left = span.left, cols = span.cols;
    const element *bias = walk->bias ? walk->bias + span.chunk->group * 2 * width : NULL;
    element *to = walk->c + span.chunk->top * width + left;
    for (i64 i = 0; i < span.chunk->rows; i++, sums += sums_row, to += width)
        for (i64 j = 0; j < cols; j += LANES) {
            vec gate, up;
            if (walk->halves == INTERLEAVED) {
                const i64 at = 2 * (left + j), count = 2 * (cols - j);
                vec low = biased(sums + 2 * j, bias, at, count);
                vec high = biased(sums + 2 * j + LANES, bias, at + LANES, count - LANES);
                gate = even_lanes(low, high), up = odd_lanes(low, high);
            } else {
                gate = biased(sums + j, bias, left + j, cols - j);
                up = biased(sums + cols + j, bias, width + left + j, cols - j);
            }
            store_elements(to + j, gated(gate, up, walk->activation), lanes_below(cols - j));
        }
}

// A row for each choice, by expert and then by token. `ends` starts as zeros. Each choice's row goes
// in `rows`, or -1 if its expert is not here, and each row's token in `tokens`.
static void sort_choices(const struct job *job, const i64 *index, int32_t *ends, int32_t *rows,
                         int32_t *tokens) {
    const i64 choices = job->tokens * job->top_k;
    for (i64 at = 0; at < choices; at++) {
        rows[at] = (uint64_t)index[at] < (uint64_t)job->experts ? index[at] : -1;
        if (rows[at] >= 0) ends[rows[at]]++;
    }
    for (i64 expert = 0, start = 0; expert < job->experts; expert++) {
        const i64 count = ends[expert];
        ends[expert] = start, start += count;
    }
    for (i64 token = 0, at = 0; token < job->tokens; token++)
        for (i64 end = at + job->top_k; at < end; at++)
            if (rows[at] >= 0) tokens[rows[at] = ends[rows[at]]++] = token;
}

// In the order of the token's choices.
static void sum_choices(element *out, const element *results, const int32_t *rows,
                        const float *weights, i64 top_k, i64 size) {
    for (i64 j = 0; j < size; j += LANES) {
        const lanes which = lanes_below(size - j);
        vec sum = {0};
        for (i64 at = 0; at < top_k; at++)
            if (rows[at] >= 0)
                sum += DECODE_LANES((vec){0}, results + rows[at] * size + j, which) * weights[at];
        store_elements(out + j, sum, which);
    }
}

INLINE element *allocate_elements(i64 count) {
    element *start = (element *)allocate(ceil_div(count * sizeof(element), sizeof(float)));
    if (start) ask_for_huge_pages(start, count);
    return start;
}

static int run_layer(const struct job *job, const struct operands *call, struct walk walks[2],
                     int32_t *ends, i64 threads) {
    const i64 size = job->first.k, width = job->down.k, top_k = job->top_k;
    int32_t *rows = ends + job->experts, *tokens = rows + job->tokens * top_k;
    sort_choices(job, call->index, ends, rows, tokens);
    for (i64 expert = 0, start = 0; expert < job->experts; start = ends[expert++]) {
        const i64 count = ends[expert] - start;
        const element *first = matrix_of(&job->first, call->gate_up, expert);
        const element *down = matrix_of(&job->down, call->down, expert);
        const element *inner = walks[0].c + start * width;
        add_chunks(walks, (struct chunk){call->hidden, tokens + start, size, 1, first, expert, start,
                                         count, size});
        add_chunks(walks + 1, (struct chunk){inner, NULL, width, 1, down, expert, start, count, width});
    }
    share_out(walks, threads), share_out(walks + 1, threads);
    int failed = 0;
    // Always the whole team, as in team.h.
#pragma omp parallel num_threads(call->threads) if (threads > 1) reduction(| : failed)
    {
        struct scratch own = {0};
        for (int product = 0; product < 2; product++) {
#pragma omp for schedule(static)
            for (i64 thread = 0; thread < threads; thread++)
                failed |= take_units(walks + product, thread, threads, &own);
        }
        free(own.data);
#pragma omp for schedule(static) nowait
        for (i64 token = 0; token < job->tokens; token++)
            sum_choices(call->out + token * size, walks[1].c, rows + token * top_k,
                        call->weights + token * top_k, top_k, size);
    }
    return failed;
}

// Returns 0, or 1 if scratch memory could not be had.
int launch(const struct job *job, const struct operands *call) {
    const i64 choices = job->tokens * job->top_k, threads = busy_threads(call->threads, job->threads);
    struct walk walks[2] = {
        {&job->first, job->interleaved ? INTERLEAVED : APART, write_gated,
         allocate_elements(choices * job->down.k), call->gate_up_bias, job->activation},
        {&job->down, WHOLE, write_sums, allocate_elements(choices * job->down.n), call->down_bias},
    };
    int32_t *ends = calloc(job->experts + 2 * choices, sizeof(int32_t));
    int has_room = !!ends;
    for (struct walk *walk = walks; walk < walks + 2; walk++)
        has_room &= walk->c &&
                    make_room(walk, most_chunks(walk->shape, choices, job->experts), threads);
    const int failed = !has_room || run_layer(job, call, walks, ends, threads);
    for (struct walk *walk = walks; walk < walks + 2; walk++) free(walk->c), free(walk->runs);
    free(ends);
    return failed;
}
