// C = A * B with fp32 sums, for any vector width. The build defines:
//   LANES    floats in a vector
//   ELEMENT  the type of A, B, C and the bias, as element.h numbers them
//   BF16_DOT 1: bf16 is multiplied in pairs along K, by the processor's own instruction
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
// other way is packed; one that is stored that way is packed only if the plan says so. Packing
// widens, and the plan must pack a 16-bit A, and with BF16_DOT a B whose vectors lie along N.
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
    element *c;
    float *sums;
    i64 a_row, c_row, sums_row;
    i64 sums_step;  // from row to row between slivers: 0 where they all use the same memory
    i64 top, left, front;  // its place in the matrix
    i64 rows, cols, depth;
    int first, last;      // along K
    int b_is_packed;      // for the rows that this thread did before
    const element *bias;  // of the whole matrix
    struct ahead next;    // the next block of B, and how much of a panel each sliver asks for
    i64 asking_row;       // the first that asks. It is negative in a later part of the rows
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

INLINE void prepare_a(float *to, const struct plan *plan, const struct block *block, i64 row,
                      i64 rows) {
    pack_a_lines(to, plan, block, row, rows);
    if (BF16_DOT || (ELEMENT == 1 && DOT && !plan->pack_b)) pair_lines(to, rows, block->depth);
}

INLINE void prepare_b_lines(float *to, const struct plan *plan, const struct block *block, i64 col,
                            i64 cols) {
    pack_b_lines(to, plan, block, col, cols);
    if (BF16_DOT) pair_lines(to, cols, block->depth);
}

// `packed` is the block's rows of A, or room for one sliver's.
INLINE struct sliver sliver_at(const struct plan *plan, const struct block *block, i64 row,
                               float *packed) {
    struct sliver sliver = {
        .a = (const float *)(block->a + row * block->a_row), .a_row = block->a_row,
        .c = block->sums + row * block->sums_step, .c_row = block->sums_row,
        .rows = min(MR, block->rows - row), .depth = block->depth, .first = block->first,
    };
    if (plan->pack_a) {
        if (PACKS_SLIVERS) prepare_a(packed, plan, block, row, sliver.rows);
        sliver.a_row = packed_row(block->depth);
        sliver.a = PACKS_SLIVERS ? packed : packed + row * sliver.a_row;
    }
    if (row >= block->asking_row) {
        struct ahead next = block->next;
        i64 asked = (row - block->asking_row) / MR * next.each;
        sliver.ahead = (struct ahead){next.lines + asked * next.stride, next.stride,
                                      next.count - asked, min(next.each, NR - asked)};
    }
    return sliver;
}

#define FINISHES (FUSED || ELEMENT)  // else the sums are the result

// The epilogue of the sliver at `row`, while the cache still holds it.
INLINE void finish_sliver(const struct plan *plan, const struct block *block, i64 row) {
    if (!FINISHES || !block->last) return;
    int down = is_swapped(plan);
    const element *bias = block->bias ? block->bias + (down ? block->top + row : block->left) : NULL;
    finish_rows(block->c + row * block->c_row, block->c_row, block->sums + row * block->sums_step,
                block->sums_row, min(MR, block->rows - row), block->cols, bias, down,
                plan->activation);
}

#if DOT
INLINE i64 b_scratch_floats(const struct plan *plan, i64 nc, i64 kc) {
    return plan->pack_b ? nc * packed_row(kc) : 0;
}

#define STREAM_AHEAD (16 * LINE_ELEMENTS)

// Memory serves many long streams faster than a few. So where B is read only once, each column of
// a tile walks a run of `apart` lines of its own.
//
// Not inlined, which leaves the general registers to its lines.
OUTLINE void dot_tiles(const struct sliver *sliver, const void *b, i64 b_stride, i64 cols,
                       i64 apart, int narrow) {
    for (i64 tile = 0; tile * NR < cols; tile++) {
        int streams = tile < apart;
        i64 col = streams ? tile : tile * NR, step = streams ? apart : 1, stride = step * b_stride;
        const void *lines = b_at(b, col * b_stride, narrow);
        struct ahead ahead = {(const element *)lines + STREAM_AHEAD, stride, NR};
        if (!streams) ahead = ahead_of(sliver, col);
        if (ELEMENT && narrow) dot_tile(sliver, lines, stride, col, cols - col, step, ahead, 1);
        else dot_tile(sliver, lines, stride, col, cols - col, step, ahead, 0);
    }
}

static void multiply_block(const struct plan *plan, struct block block, float *a_scratch,
                           float *scratch) {
    if (plan->pack_b && !block.b_is_packed) prepare_b_lines(scratch, plan, &block, 0, block.cols);
    const i64 apart = plan->m <= MR && block.depth == plan->k ? block.cols / NR : 0;
    for (i64 row = 0; row < block.rows; row += MR) {
        struct sliver sliver = sliver_at(plan, &block, row, a_scratch);
        if (plan->pack_b) dot_tiles(&sliver, scratch, packed_row(block.depth), block.cols, 0, 0);
        else dot_tiles(&sliver, block.b, plan->b_col, block.cols, apart, ELEMENT != 0);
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

INLINE void prepare_b_panels(float *to, const struct plan *plan, const struct block *block,
                             i64 cols) {
#if BF16_DOT
    i64 ready = plan->b_depth == 1 ? cols / NR * NR : 0;
    pack_paired_panels(to, block->b, plan->b_col, ready, block->depth);
    if (ready == cols) return;
    pack_b_panels(to + ready * block->depth, plan, block, ready, cols - ready);
    pair_panels(to + ready * block->depth, cols - ready, block->depth);
#else
    pack_b_panels(to, plan, block, 0, cols);
#endif
}

static void multiply_block(const struct plan *plan, struct block block, float *a_scratch,
                           float *scratch) {
    i64 thin = thin_cols(block.cols, block.depth), line = packed_row(block.depth);
    float *panels = scratch + thin * line;
    int packed = packs_panels(plan);
    i64 cols = block.cols - thin, back = packed ? 0 : round_up(cols, LANES) - cols;
    if (!block.b_is_packed) {
        if (thin) prepare_b_lines(scratch, plan, &block, cols, thin);
        if (packed && cols) prepare_b_panels(panels, plan, &block, cols);
    }
    const char *b = packed ? (const char *)panels : (const char *)block.b;
    i64 b_stride = packed ? NR : plan->b_depth;
    i64 per_col = packed ? block.depth * sizeof(float) : sizeof(element);
    // Only edge tiles move a vector back, so a full one that must is cut in two.
    i64 full = (cols + (back ? 0 : LANES - 1)) / NR * NR;
    i64 cut = full + (cols - full > NR - LANES ? NV / 2 * LANES : 0);
    for (i64 row = 0; row < block.rows; row += MR) {
        struct sliver sliver = sliver_at(plan, &block, row, a_scratch);
        sliver.cold = !packed && (ELEMENT || (row == 0 && !block.b_is_packed));
        full_tiles(&sliver, b, b_stride, per_col, full, cols);
        if (full < cut) edge_tile(&sliver, b + full * per_col, b_stride, full, cut - full, 0);
        if (cut < cols) edge_tile(&sliver, b + cut * per_col, b_stride, cut, cols - cut, back);
        for (i64 j = 0; j < thin; j++)
            dot_tile(&sliver, scratch + j * line, line, cols + j, 1, 1, (struct ahead){0}, 0);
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

// Only the last slivers of a block ask for the next, lest A and C push it out of L2 again.
#define ASKING_SLIVERS 8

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
