// The product of packed.h, on a matrix of rows.
#include "packed.h"

// The routine's `plan` packs this.
struct plan {
    i64 m, n, k;
    i64 group, groups;
    i64 mc, nc, kc;
    i64 shares_m, shares_n;
    i64 activation;
};

struct target {
    element *c;
    const element *bias;
    i64 n, activation;
};

// While their last sums are made. Writing them would otherwise wait for the lines.
static void fetch_rows(const struct target *target, struct piece part) {
    const element *c = target->c + part.top * target->n + part.left;
    for (i64 i = 0; i < part.rows; i++, c += target->n)
        for (i64 j = 0; j < part.cols; j += 64 / sizeof(element)) __builtin_prefetch(c + j, 1);
}

OUTLINE void write_rows(const struct target *target, const float *sums, struct piece part) {
    const i64 n = target->n, activation = target->activation, whole = part.cols / LANES * LANES;
    element *c = target->c + part.top * n + part.left;
    const element *bias = FUSED && target->bias ? target->bias + part.left : NULL;
    const lanes rest = lanes_below(part.cols - whole);
    for (i64 i = 0; i < part.rows; i++, c += n, sums += LANES) {
        for (i64 j = 0; j < whole; j += LANES) {
            vec value = bias ? load(sums + j * MR) + DECODE(bias + j) : load(sums + j * MR);
            store_elements(c + j, activate(value, activation), ALL_LANES);
        }
        if (!rest) continue;
        vec value = load(sums + whole * MR);
        if (bias) value += DECODE_LANES((vec){0}, bias + whole, rest);
        store_elements(c + whole, activate(value, activation), rest);
    }
}

static int multiply_share(const struct plan *plan, const struct call *call, float *unused,
                          struct scratch *own, i64 share, struct progress *progress) {
    i64 share_m = share / plan->shares_n, share_n = share % plan->shares_n;
    i64 top = share_start(plan->m, MR, plan->shares_m, share_m);
    i64 bottom = share_start(plan->m, MR, plan->shares_m, share_m + 1);
    i64 left = share_start(plan->n, STRIP, plan->shares_n, share_n);
    i64 right = share_start(plan->n, STRIP, plan->shares_n, share_n + 1);
    if (top == bottom || left == right) return 0;
    i64 mc = even_block(bottom - top, plan->mc, MR), nc = even_block(right - left, plan->nc, NR);
    i64 kc = plan->kc, across = ceil_div(right - left, nc);
    i64 pieces = ceil_div(bottom - top, mc) * across;
    if (!enter(progress, pieces, 2)) return 0;
    const struct weight *weight = (const struct weight *)call->b;
    fetch_start(weight, left, right - left, plan->k, plan->groups);

    i64 a_floats = packed_floats(mc, plan->k), sums_floats = round_up(mc * nc, LINE);
    i64 floats = a_floats + sums_floats + STAGED * kc * nc;
    _Alignas(64) float little[4096];  // the heap would cost a small product a twentieth of its time
    float *scratch = floats <= 4096 ? little : reserve(own, floats);
    if (!scratch) return 1;
    const struct target target = {call->c, call->bias, plan->n, plan->activation};
    const struct step step = {
        .weight = weight, .group_size = plan->group,
        .sums = scratch + a_floats, .stage = scratch + a_floats + sums_floats,
    };
    for (i64 index = claim_after(progress, -1), packed = -1; index < pieces;
         index = claim_after(progress, index)) {
        i64 row = top + index / across * mc, col = left + index % across * nc;
        struct piece piece = {row, col, min(mc, bottom - row), min(nc, right - col)};
        if (packed != row) pack_rows(scratch, call->a + row * plan->k, NULL, piece.rows, plan->k, kc);
        packed = row;
        multiply_piece(&target, step, scratch, piece, plan->k, kc, plan->groups,
                       col + nc < right ? col + nc : left, index + 1 < pieces);
    }
    return 0;
}

// Returns 0, or 1 if scratch memory could not be had.
int launch(const struct plan *plan, const struct call *call) {
    ask_for_huge_pages(call->c, plan->m * plan->n);
    return run_shares(multiply_share, plan, call, NULL, plan->shares_m * plan->shares_n, INT64_MAX,
                      visits_for(plan->m, (double)plan->n * plan->k, call));
}
