// One cache block of C = A * B, with fp32 sums, for any vector width. The build defines:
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
// A block of B stays in L2, and is swept with slivers of A, MR rows high, that stay in L1.
//
// A microkernel reads rows of A along K, and B along its vectors. An operand that is stored the
// other way is packed; one that is stored that way is packed only if the plan says so. Packing
// widens, and the plan must pack a 16-bit A, and with BF16_DOT a B whose vectors lie along N.
#include "epilogue.h"
#include "pack.h"
#include "team.h"
#include "tiles.h"

// Only the last slivers of a block ask for the next, lest A and C push it out of L2 again.
#define ASKING_SLIVERS 8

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

// Memory serves many long streams faster than a few. So where B is read only once, each column of
// a tile walks a run of `apart` lines of its own.
//
// Not inlined, which leaves the general registers to its lines.
OUTLINE void stream_tiles(const struct sliver *sliver, const element *b, i64 b_stride, i64 apart) {
    for (i64 col = 0; col < apart; col++)
        dot_tile(sliver, b + col * b_stride, apart * b_stride, col, NR, apart, (struct ahead){0},
                 ELEMENT != 0, 1);
}

OUTLINE void dot_tiles(const struct sliver *sliver, const void *b, i64 b_stride, i64 col, i64 cols,
                       int narrow) {
    for (; col < cols; col += NR) {
        const void *lines = b_at(b, col * b_stride, narrow);
        struct ahead ahead = ahead_of(sliver, col);
        if (ELEMENT && narrow) dot_tile(sliver, lines, b_stride, col, cols - col, 1, ahead, 1, 0);
        else dot_tile(sliver, lines, b_stride, col, cols - col, 1, ahead, 0, 0);
    }
}

static void multiply_block(const struct plan *plan, struct block block, float *a_scratch,
                           float *scratch) {
    if (plan->pack_b && !block.b_is_packed) prepare_b_lines(scratch, plan, &block, 0, block.cols);
    const int streams = !plan->pack_b && plan->m <= MR && block.depth == plan->k;
    const i64 apart = streams ? block.cols / NR : 0;
    for (i64 row = 0; row < block.rows; row += MR) {
        struct sliver sliver = sliver_at(plan, &block, row, a_scratch);
        stream_tiles(&sliver, block.b, plan->b_col, apart);
        if (plan->pack_b) dot_tiles(&sliver, scratch, packed_row(block.depth), 0, block.cols, 0);
        else dot_tiles(&sliver, block.b, plan->b_col, apart * NR, block.cols, ELEMENT != 0);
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
            dot_tile(&sliver, scratch + j * line, line, cols + j, 1, 1, (struct ahead){0}, 0, 0);
        finish_sliver(plan, &block, row);
    }
}
#endif
