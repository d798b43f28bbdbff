// C = A * B in fp32, for any vector width. The build defines:
//   LANES    floats in a vector
//   MR, NR   rows and columns of the register tile
//   DOT      0: a vector holds neighbouring columns of C, and A is broadcast into it
//            1: a vector holds neighbouring K of one element of C, and is summed at the end
//   FUSED    1: C = activation(A * B + bias), as the plan and the call say
//
// An operation's template defines these, includes this file, and then defines the functions that
// are declared under `struct block`:
//   OWN_FIELDS     what follows the product's in `struct plan`
//   PACKS_SLIVERS  1: A is packed a sliver at a time, which keeps scratch memory small and the
//                  copy in L1. 0: a block at a time
//   THIN_EDGES     1: a few columns past the last whole vector are taken as dot products
//
// Each thread starts on a share of C, or a copy of a small C and a share of K, and then helps with
// the others'. It keeps one block of B in L2 and sweeps it with slivers of A, MR rows high, that
// stay in L1.
//
// A microkernel reads rows of A along K, and B along its vectors. An operand that is stored the
// other way is packed; one that is stored that way is packed only if the plan says so.
#include "epilogue.h"
#include "pack.h"
#include "team.h"
#include "tiles.h"

// A routine's `plan` packs this. Strides are in elements.
struct plan {
    i64 m, n, k, batch;
    i64 a_batch, a_row, a_depth;
    i64 b_batch, b_col, b_depth;
    i64 mc, nc, kc;  // cache blocks
    i64 shares_m, shares_n, shares_k;
    i64 pack_a, pack_b;
    i64 activation;
    OWN_FIELDS
};

// Some rows of one cache block of C, with its operands where they lie.
struct block {
    const element *a, *b;
    float *c;
    i64 a_row, c_row;
    i64 top, left, front;  // its place in the matrix
    i64 rows, cols, depth;
    int first, last;    // along K
    int b_is_packed;    // for the rows that this thread did before
    const float *bias;  // of the whole matrix
};

// One product of the batch.
struct matrix {
    i64 a, b, c, bias;  // offsets
    i64 c_row;
};

INLINE i64 matrices(const struct plan *plan);
INLINE struct matrix matrix_at(const struct plan *plan, i64 index);
INLINE i64 most_busy(const struct plan *plan);  // the threads whose scratch there is room for
INLINE int is_swapped(const struct plan *plan);  // the call's `a` is B, and the bias runs down C

// Some lines of a block of A or of B, from `first`, as pack.h lays them out.
typedef void packer(float *to, const struct plan *, const struct block *, i64 first, i64 count);
INLINE packer pack_a_lines, pack_b_lines, pack_b_panels;

// ------------------------------------------------------------------ one block

INLINE struct sliver sliver_at(const struct plan *plan, const struct block *block, i64 row,
                               float *a_scratch) {
    struct sliver sliver = {
        .a = block->a + row * block->a_row, .a_row = block->a_row,
        .c = block->c + row * block->c_row, .c_row = block->c_row,
        .rows = min(MR, block->rows - row), .depth = block->depth, .first = block->first,
    };
    if (PACKS_SLIVERS && plan->pack_a) {
        pack_a_lines(a_scratch, plan, block, row, sliver.rows);
        sliver.a = a_scratch;
        sliver.a_row = packed_row(block->depth);
    }
    return sliver;
}

// The epilogue of part of a matrix, which starts at `c`.
INLINE void finish_part(const struct plan *plan, float *c, i64 c_row, const float *bias, i64 top,
                        i64 left, i64 rows, i64 cols) {
    int down = is_swapped(plan);
    finish_rows(c, c_row, rows, cols, bias ? bias + (down ? top : left) : NULL, down,
                plan->activation);
}

// The epilogue of the sliver at `row`, while the cache still holds it.
INLINE void finish_sliver(const struct plan *plan, const struct block *block, i64 row) {
    if (FUSED && block->last)
        finish_part(plan, block->c + row * block->c_row, block->c_row, block->bias,
                    block->top + row, block->left, min(MR, block->rows - row), block->cols);
}

#if DOT
INLINE i64 b_scratch_floats(const struct plan *plan, i64 nc, i64 kc) {
    return plan->pack_b ? nc * packed_row(kc) : 0;
}

static void multiply_block(const struct plan *plan, struct block block, float *a_scratch,
                           float *scratch) {
    if (plan->pack_b && !block.b_is_packed) pack_b_lines(scratch, plan, &block, 0, block.cols);
    const float *b = plan->pack_b ? scratch : block.b;
    i64 b_stride = plan->pack_b ? packed_row(block.depth) : plan->b_col;
    for (i64 row = 0; row < block.rows; row += MR) {
        struct sliver sliver = sliver_at(plan, &block, row, a_scratch);
        for (i64 col = 0; col < block.cols; col += NR)
            dot_tile(&sliver, b + col * b_stride, b_stride, col, block.cols - col);
        finish_sliver(plan, &block, row);
    }
}

#else
// So few columns are cheaper as dot products, once K is deep enough to repay the summing of lanes.
// A routine that asks for them must count its scratch memory by the same limits.
INLINE i64 thin_cols(i64 cols, i64 depth) {
    return THIN_EDGES && cols % LANES <= LANES / 4 && depth >= 4 * LANES ? cols % LANES : 0;
}

// Read in place, a partial vector would run past the end of B. It is moved back if there is room.
INLINE int packs_panels(const struct plan *plan) { return plan->pack_b || plan->n < LANES; }

INLINE i64 b_scratch_floats(const struct plan *plan, i64 nc, i64 kc) {
    i64 panels = (plan->pack_b ? nc : packs_panels(plan) ? NR : 0) * kc;
    return panels + thin_cols(plan->n, kc) * packed_row(kc);
}

static void multiply_block(const struct plan *plan, struct block block, float *a_scratch,
                           float *scratch) {
    i64 thin = thin_cols(block.cols, block.depth), line = packed_row(block.depth);
    float *panels = scratch + thin * line;
    int packed = packs_panels(plan);
    i64 cols = block.cols - thin, back = packed ? 0 : round_up(cols, LANES) - cols;
    if (!block.b_is_packed) {
        if (thin) pack_b_lines(scratch, plan, &block, cols, thin);
        if (packed && cols) pack_b_panels(panels, plan, &block, 0, cols);
    }
    const float *b = packed ? panels : block.b;
    i64 b_stride = packed ? NR : plan->b_depth, per_col = packed ? block.depth : 1;
    // Only narrow tiles move a vector back, so a full one that must is cut in two.
    i64 full = (cols + (back ? 0 : LANES - 1)) / NR * NR;
    i64 cut = full + (cols - full > NR - LANES ? NV / 2 * LANES : 0);
    for (i64 row = 0; row < block.rows; row += MR) {
        struct sliver sliver = sliver_at(plan, &block, row, a_scratch);
        sliver.cold = !packed && row == 0 && !block.b_is_packed;
        for (i64 col = 0; col < full; col += NR)
            panel_tile(&sliver, b + col * per_col, b_stride, col, min(NR, cols - col), 0, NV);
        if (full < cut) narrow_tile(&sliver, b + full * per_col, b_stride, full, cut - full, 0);
        if (cut < cols) narrow_tile(&sliver, b + cut * per_col, b_stride, cut, cols - cut, back);
        for (i64 j = 0; j < thin; j++) dot_tile(&sliver, scratch + j * line, line, cols + j, 1);
        finish_sliver(plan, &block, row);
    }
}
#endif

// ------------------------------------------------------------------ blocking and threads

INLINE i64 outputs(const struct plan *plan) { return matrices(plan) * plan->m * plan->n; }

// Packing a block of B takes about as long as multiplying it by 32 rows, and a thread that joins a
// share packs its own.
#define PART_ROWS 16
#define ROWS_WORTH_JOINING 96

// The first share of K sums into C, and each later one into its own copy in `partials`.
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
    float *c = share_k ? partials + (share_k - 1) * round_up(outputs(plan), LINE) : call->c;

    i64 mc = even_block(bottom - top, plan->mc, MR), nc = even_block(right - left, plan->nc, NR);
    i64 kc = even_block(back - front, plan->kc, LANES);
    i64 part_rows = mc, parts = 1, pieces = 0, enough = 1;
    if (progress && mc >= ROWS_WORTH_JOINING) {
        part_rows = round_up(max(PART_ROWS, ceil_div(mc, MOST_PARTS)), MR);
        parts = ceil_div(mc, part_rows);
        pieces = parts * ceil_div(bottom - top, mc) * ceil_div(back - front, kc) *
                 ceil_div(right - left, nc);
        enough = ceil_div(ROWS_WORTH_JOINING, part_rows);
    }
    if (!enter(progress, pieces, enough)) return 0;
    if (parts == 1) progress = NULL;  // nobody will join

    i64 a_floats = plan->pack_a ? (PACKS_SLIVERS ? MR : mc) * packed_row(kc) : 0;
    i64 floats = a_floats + b_scratch_floats(plan, nc, kc);
    float *scratch = reserve(own, floats);
    if (floats && !scratch) return 1;

    i64 step = 0, piece = claim_after(progress, -1);
    for (i64 i = top; i < bottom; i += mc)
        for (i64 k = front; k < back; k += kc) {
            uint32_t a_is_packed = 0;  // a bit for each part
            for (i64 j = left; j < right; j += nc, step++)
                for (int again = 0; piece < (step + 1) * parts; again = 1) {
                    i64 part = piece - step * parts, row = i + part * part_rows;
                    struct block block = {
                        .a = a + row * plan->a_row + k * plan->a_depth, .a_row = plan->a_row,
                        .b = b + j * plan->b_col + k * plan->b_depth, .b_is_packed = again,
                        .c = c + matrix.c + row * matrix.c_row + j, .c_row = matrix.c_row,
                        .top = row, .rows = min(part_rows, min(i + mc, bottom) - row),
                        .left = j, .cols = min(nc, right - j),
                        .front = k, .depth = min(kc, back - k),
                        .first = k == front,
                        .last = FUSED && k + kc >= back && plan->shares_k == 1,
                        .bias = FUSED && call->bias ? call->bias + matrix.bias : NULL,
                    };
                    if (!PACKS_SLIVERS && plan->pack_a && block.rows > 0) {
                        float *lines = scratch + (row - i) * packed_row(block.depth);
                        if (!(a_is_packed >> part & 1))
                            pack_a_lines(lines, plan, &block, 0, block.rows);
                        a_is_packed |= 1u << part;
                        block.a = lines;
                        block.a_row = packed_row(block.depth);
                    }
                    await_step(progress, part, step);
                    // The last block may be short, and then its last parts are empty.
                    if (block.rows > 0) multiply_block(plan, block, scratch, scratch + a_floats);
                    finish_step(progress, part, step);
                    piece = claim_after(progress, piece);
                }
        }
    return 0;
}

// Always in the same order, so that the result does not depend on the threads.
static void add_partials(const struct plan *plan, const struct call *call, const float *partials) {
    i64 count = outputs(plan);
    float *c = call->c;
    for (i64 share = 1; share < plan->shares_k; share++, partials += round_up(count, LINE)) {
        i64 i = 0;
        for (; i + LANES <= count; i += LANES) store(c + i, load(c + i) + load(partials + i));
        for (; i < count; i++) c[i] += partials[i];
    }
    for (i64 index = 0; FUSED && index < matrices(plan); index++) {
        struct matrix matrix = matrix_at(plan, index);
        const float *bias = call->bias ? call->bias + matrix.bias : NULL;
        finish_part(plan, c + matrix.c, matrix.c_row, bias, 0, 0, plan->m, plan->n);
    }
}

// Needs shares_k <= ceil(k / LANES). Returns 0, or 1 if scratch memory could not be had.
int launch(const struct plan *plan, const struct call *call) {
    i64 shares = matrices(plan) * plan->shares_m * plan->shares_n * plan->shares_k;
    i64 floats = (plan->shares_k - 1) * round_up(outputs(plan), LINE);
    float *partials = floats ? allocate(floats) : NULL;
    if (floats && !partials) return 1;
    ask_for_huge_pages(call->c, outputs(plan));
    int failed = run_shares(multiply_share, plan, call, partials, shares, most_busy(plan),
                            visits_for(plan->m, (double)matrices(plan) * plan->n * plan->k, call));
    if (floats && !failed) add_partials(plan, call, partials);
    free(partials);
    return failed;
}
