// C = A * B, from the blocks of block.h. A template also defines the three functions below.
//
// Each thread starts on a share of C, or a copy of a small C and a share of K, and then helps with
// the others'.
#include "block.h"

// One product of the batch.
struct matrix {
    i64 a, b, c, bias;  // offsets
    i64 c_row;
};

INLINE i64 matrices(const struct plan *plan);
INLINE struct matrix matrix_at(const struct plan *plan, i64 index);
INLINE i64 most_busy(const struct plan *plan);  // the threads whose scratch there is room for

INLINE i64 outputs(const struct plan *plan) { return matrices(plan) * plan->m * plan->n; }

// Packing a block of B takes about as long as multiplying it by 32 rows, and a thread that joins a
// share packs its own.
#define PART_ROWS 16
#define ROWS_WORTH_JOINING 96

// A 16-bit C cannot hold sums between blocks of K, so all of K is walked for a band of columns at a
// time. Each band packs A anew, which over this many columns costs about 1%.
#define BAND_COLS (PACKS_SLIVERS ? 1 : 1024)

// The shares of K sum into copies of C. An fp32 C is the first share's copy.
INLINE i64 partial_copies(const struct plan *plan) {
    return plan->shares_k - (!ELEMENT || plan->shares_k == 1);
}

INLINE float *copy_for(const struct plan *plan, const struct call *call, float *partials,
                       i64 share_k) {
    if (!ELEMENT && !share_k) return (float *)call->c;
    return partials + (share_k - !ELEMENT) * round_up(outputs(plan), LINE);
}

static int multiply_share(const struct plan *plan, const struct call *call, float *partials,
                          struct scratch *own, i64 share, struct progress *progress) {
    i64 share_k = share % plan->shares_k;
    share /= plan->shares_k;
    i64 front = share_start(plan->k, LANES, plan->shares_k, share_k);
    i64 back = share_start(plan->k, LANES, plan->shares_k, share_k + 1);
    i64 share_n = share % plan->shares_n, share_m = share / plan->shares_n % plan->shares_m;
    i64 top = share_start(plan->m, MR, plan->shares_m, share_m);
    i64 left = share_start(plan->n, LANES, plan->shares_n, share_n);
    i64 bottom = share_start(plan->m, MR, plan->shares_m, share_m + 1);
    i64 right = share_start(plan->n, LANES, plan->shares_n, share_n + 1);
    if (top == bottom || left == right) return 0;
    struct matrix matrix = matrix_at(plan, share / plan->shares_n / plan->shares_m);
    int swapped = is_swapped(plan);
    const element *a = (swapped ? call->b : call->a) + matrix.a;
    const element *b = (swapped ? call->a : call->b) + matrix.b;

    i64 mc = even_block(bottom - top, plan->mc, MR), nc = even_block(right - left, plan->nc, NR);
    i64 kc = even_block(back - front, plan->kc, ELEMENT ? LINE_ELEMENTS : LANES);
    i64 part_rows = mc, parts = 1, pieces = 0, enough = 1;
    if (progress && mc >= ROWS_WORTH_JOINING) {
        part_rows = round_up(max(PART_ROWS, ceil_div(mc, MOST_PARTS)), MR);
        parts = ceil_div(mc, part_rows);
        pieces = parts * ceil_div(bottom - top, mc) * ceil_div(back - front, kc) *
                 ceil_div(right - left, nc);
        enough = ceil_div(ROWS_WORTH_JOINING, part_rows);
    }
    const enum entry entry = enter(progress, pieces, enough);
    if (entry == TOO_LATE) return 0;
    const int began = entry == BEGAN;
    if (parts == 1) progress = NULL;  // nobody will join

    // Sums with no copy of C to lie in take a band of scratch, or just a sliver if K is one block.
    int in_copy = !ELEMENT || plan->shares_k > 1, in_band = !in_copy && kc < back - front;
    i64 band = in_band ? even_block(right - left, round_up(BAND_COLS, nc), nc) : right - left;
    i64 sums_row = in_copy ? matrix.c_row : packed_row(in_band ? band : nc);
    i64 sums_floats = in_copy ? 0 : (in_band ? began * mc : MR) * sums_row;
    i64 a_floats = plan->pack_a ? (PACKS_SLIVERS ? MR : mc) * packed_row(kc) : 0;
    i64 floats = sums_floats + a_floats + b_scratch_floats(plan, nc, kc);
    float *sums = reserve(own, floats);
    if (floats && !sums) return 1;
    float *a_scratch = sums + sums_floats, *b_scratch = a_scratch + a_floats;
    if (in_copy) sums = copy_for(plan, call, partials, share_k) + matrix.c;
    if (in_band && !(sums = shared_sums(progress, began, sums))) return 0;

    i64 step = 0, piece = claim_after(progress, -1);
    for (i64 i = top; i < bottom; i += mc) {
        i64 below = min(i + mc, bottom), slivers = ceil_div(below - i, MR);
        i64 asking = min(slivers, ASKING_SLIVERS);
        i64 each = plan->b_depth == 1 ? ceil_div(NR, asking) : 0;  // only lines along K
        for (i64 start = left; start < right; start += band)
            for (i64 k = front, end = min(start + band, right); k < back; k += kc) {
                uint32_t a_is_packed = 0;  // a bit for each part
                for (i64 j = start; j < end; j += nc, step++)
                    for (int again = 0; piece < (step + 1) * parts; again = 1) {
                        i64 part = piece - step * parts, row = i + part * part_rows;
                        int deeper = j + nc >= end && k + kc < back;  // is the next block?
                        i64 next_j = deeper ? start : j + nc;
                        i64 next_k = deeper ? k + kc : next_j < end ? k : front;
                        struct block block = {
                            .a = a + row * plan->a_row + k * plan->a_depth, .a_row = plan->a_row,
                            .b = b + j * plan->b_col + k * plan->b_depth, .b_is_packed = again,
                            .c = call->c + matrix.c + row * matrix.c_row + j, .c_row = matrix.c_row,
                            .sums = sums + (in_copy   ? row * sums_row + j
                                            : in_band ? (row - i) * sums_row + j - start : 0),
                            .sums_row = sums_row, .sums_step = in_copy || in_band ? sums_row : 0,
                            .top = row, .rows = min(part_rows, below - row),
                            .left = j, .cols = min(nc, right - j),
                            .front = k, .depth = min(kc, back - k),
                            .first = k == front, .last = k + kc >= back && plan->shares_k == 1,
                            .bias = FUSED && call->bias ? call->bias + matrix.bias : NULL,
                            .next = {b + next_j * plan->b_col + next_k, plan->b_col,
                                     min(nc, right - next_j), each},
                            .asking_row = i + (slivers - asking) * MR - row,
                        };
                        float *lines = a_scratch;
                        if (!PACKS_SLIVERS && plan->pack_a && block.rows > 0) {
                            lines += (row - i) * packed_row(block.depth);
                            if (!(a_is_packed >> part & 1))
                                prepare_a(lines, plan, &block, 0, block.rows);
                            a_is_packed |= 1u << part;
                        }
                        await_step(progress, part, step);
                        // The last block may be short, and then its last parts are empty.
                        if (block.rows > 0) multiply_block(plan, block, lines, b_scratch);
                        finish_step(progress, part, step);
                        piece = claim_after(progress, piece);
                    }
            }
    }
    // Others may still be using the sums that it lent.
    for (i64 part = 0; in_band && began && part < parts; part++) await_step(progress, part, step);
    return 0;
}

// Always in the same order, so that the result does not depend on the threads.
static void add_partials(const struct plan *plan, const struct call *call, float *partials) {
    i64 count = outputs(plan);
    float *sums = copy_for(plan, call, partials, 0);
    for (i64 share = 1; share < plan->shares_k; share++) {
        const float *more = copy_for(plan, call, partials, share);
        i64 i = 0;
        for (; i + LANES <= count; i += LANES) store(sums + i, load(sums + i) + load(more + i));
        for (; i < count; i++) sums[i] += more[i];
    }
    for (i64 index = 0; FINISHES && index < matrices(plan); index++) {
        struct matrix matrix = matrix_at(plan, index);
        finish_rows(call->c + matrix.c, matrix.c_row, sums + matrix.c, matrix.c_row, plan->m, plan->n,
                    call->bias ? call->bias + matrix.bias : NULL, is_swapped(plan), plan->activation);
    }
}

// Needs shares_k <= ceil(k / LANES). Returns 0, or 1 if scratch memory could not be had.
int launch(const struct plan *plan, const struct call *call) {
    i64 shares = matrices(plan) * plan->shares_m * plan->shares_n * plan->shares_k;
    i64 floats = partial_copies(plan) * round_up(outputs(plan), LINE);
    float *partials = floats ? allocate(floats) : NULL;
    if (floats && !partials) return 1;
    ask_for_huge_pages(call->c, outputs(plan));
    int failed = run_shares(multiply_share, plan, call, partials, shares, most_busy(plan),
                            visits_for(plan->m, (double)matrices(plan) * plan->n * plan->k, call));
    if (floats && !failed) add_partials(plan, call, partials);
    free(partials);
    return failed;
}
