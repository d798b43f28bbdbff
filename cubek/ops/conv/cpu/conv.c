// The blocked product of gemm.h, with a convolution's input gathered as it is packed. The strides
// of a gathered operand's rows and columns are 0.
#include "gather.h"

#define OWN_FIELDS                                                                     \
    i64 groups; /* matrices in each of the batch */                                    \
    i64 a_group, b_group;                                                              \
    i64 filters_down; /* 1: A is the weight and B the input. 0: the other way round */ \
    i64 gathers;      /* 0: the input is a plain matrix */                             \
    i64 most_busy;                                                                     \
    struct gather gather;
#define PACKS_SLIVERS 1
#define THIN_EDGES 1  // images of 7x7 and 14x14 leave 1 and 4 columns past their last whole vector
#include "gemm.h"

INLINE i64 matrices(const struct plan *plan) { return plan->batch * plan->groups; }
INLINE i64 most_busy(const struct plan *plan) { return plan->most_busy; }
INLINE int is_swapped(const struct plan *plan) { return plan->filters_down; }

// With filters across, the groups' columns lie side by side in one C.
INLINE struct matrix matrix_at(const struct plan *plan, i64 index) {
    i64 image = index / plan->groups, group = index % plan->groups, m = plan->m, n = plan->n;
    i64 a = image * plan->a_batch + group * plan->a_group;
    i64 b = image * plan->b_batch + group * plan->b_group;
    if (plan->filters_down) return (struct matrix){a, b, index * m * n, group * m, n};
    return (struct matrix){a, b, group * n, group * n, plan->groups * n};
}

INLINE void pack_a_lines(float *to, const struct plan *plan, const struct block *block, i64 row,
                         i64 rows) {
    if (plan->gathers && !plan->filters_down)
        return gather_lines(to, block->a, &plan->gather, block->top + row, rows, block->front,
                            block->depth);
    pack_lines(to, block->a + row * plan->a_row, plan->a_row, plan->a_depth, rows, block->depth);
}

INLINE void pack_b_lines(float *to, const struct plan *plan, const struct block *block, i64 col,
                         i64 cols) {
    if (plan->gathers && plan->filters_down)
        return gather_lines(to, block->b, &plan->gather, block->left + col, cols, block->front,
                            block->depth);
    pack_lines(to, block->b + col * plan->b_col, plan->b_col, plan->b_depth, cols, block->depth);
}

INLINE void pack_b_panels(float *to, const struct plan *plan, const struct block *block, i64 col,
                          i64 cols) {
    if (plan->gathers && plan->filters_down)
        return gather_panels(to, block->b, &plan->gather, block->left + col, cols, block->front,
                             block->depth);
    pack_panels(to, block->b + col * plan->b_col, plan->b_col, plan->b_depth, cols, block->depth);
}
