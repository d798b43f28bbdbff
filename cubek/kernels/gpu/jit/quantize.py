"""Rounding a dense matrix to fp8, with a scale for each block of a row."""

import triton
import triton.language as tl


@triton.jit
def quantize_kernel(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    k: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    block = tl.program_id(0) * FORM.blocks + tl.arange(0, FORM.blocks)
    steps = tl.cdiv(k, FORM.length)
    cols = (block % steps * FORM.length)[:, None] + tl.arange(0, FORM.length)[None, :]
    offsets = (block // steps).to(tl.int64)[:, None] * k + cols
    inside = (block < blocks)[:, None] & (cols < k)
    wide = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    # Triton's own division is approximate, which would round some values otherwise than torch.
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(wide), 1), FORM.least), FORM.largest)
    tl.store(scales + block, scale, block < blocks)
    tl.store(values + offsets, tl.div_rn(wide, scale[:, None]).to(values.dtype.element_ty), inside)
