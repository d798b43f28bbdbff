// The blocked product of gemm.h, on strided matrices that each have a C of their own.
#define OWN_FIELDS
#define PACKS_SLIVERS 0
#define THIN_EDGES 0
#include "gemm.h"
#include "strided.h"

INLINE i64 matrices(const struct plan *plan) { return plan->batch; }
INLINE i64 most_busy(const struct plan *plan) { return INT64_MAX; }
INLINE int is_swapped(const struct plan *plan) { return 0; }

INLINE struct matrix matrix_at(const struct plan *plan, i64 index) {
    return (struct matrix){index * plan->a_batch, index * plan->b_batch, index * plan->m * plan->n,
                           0, plan->n};
}

INLINE void pack_a_lines(float *to, const struct plan *plan, const struct block *block, i64 row,
                         i64 rows) {
    pack_lines(to, block->a + row * plan->a_row, plan->a_row, plan->a_depth, rows, block->depth);
}
