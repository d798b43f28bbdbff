// The packers that block.h asks for, where B is a matrix with the plan's strides.

INLINE void pack_b_lines(float *to, const struct plan *plan, const struct block *block, i64 col,
                         i64 cols) {
    pack_lines(to, block->b + col * plan->b_col, plan->b_col, plan->b_depth, cols, block->depth);
}

INLINE void pack_b_panels(float *to, const struct plan *plan, const struct block *block, i64 col,
                          i64 cols) {
    pack_panels(to, block->b + col * plan->b_col, plan->b_col, plan->b_depth, cols, block->depth);
}
