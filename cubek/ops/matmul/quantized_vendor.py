"""Torch's products of fp8 and int8 matrices, which torch.matmul does not have."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cubek.kernels import cuda, torch_private
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.ops.matmul.problem import SCALE_BLOCK

_ALIGN_BYTES = 16  # what cuBLASLt needs of every address and lead
_FP8_MULTIPLE = 16  # of K and N, for torch._scaled_mm
_INT8_MULTIPLE = 8  # of K and N, for torch._int_mm
_INT8_MIN_ROWS = 17
_INT8_PADDED_ROWS = 32
# By compute capability. A card's matrix cores take one kind of fp8.
_AMD_DTYPES = {(9, 4): ("int8", "fp8_fnuz"), (9, 5): ("int8", "fp8")}
_NVIDIA_SINCE = {"int8": (8, 0), "fp8": (8, 9)}
BLOCK_RECIPES = [4], [5]  # of torch's ScalingType: A's 1x128, and B's 128x128
SCALES_TOGETHER = 4  # cuBLASLt reads block scales by sixteen bytes


class Extras(NamedTuple):
    """The operands that follow A and B. Each is contiguous, and serves all batches."""

    bias: Tensor | None = None
    a_scale: Tensor | None = None
    b_scale: Tensor | None = None


def scaled_product(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    fused: Extras,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """`a @ b`, scaled and biased: in the output's dtype if one launch does it all, else unrounded.

    It may use `out`, and then returns it.
    """
    if not _suits_tensor_cores(a, b):
        return _scale_and_bias(_widened_sums(a, b), fused, b)
    shape = (*a.shape[:-1], b.shape[1])
    rows, cols = _along_k(a.reshape(-1, a.shape[-1])), _along_k(b.t()).t()
    if a.dtype == torch.int8:
        if out_dtype == torch.int32 and out is not None and len(rows) >= _INT8_MIN_ROWS:
            torch_private.int_mm(rows, cols, out=out.view(-1, shape[-1]))
            return out
        return _scale_and_bias(_int8_sums(rows, cols).view(shape), fused, b)
    multiply = partial(torch_private.scaled_mm, rows, cols, use_fast_accum=fast_accum)
    if not _fuses(fused, len(rows), out_dtype):
        one = _one(a)
        sums = multiply(one, one, out_dtype=torch.float32)
        return _scale_and_bias(sums.view(shape), fused, b)
    bias, a_scale, b_scale = fused
    if a_scale is None or b_scale is None:
        a_scale = b_scale = _one(a)
    scales = a_scale.view(-1, 1), b_scale.view(1, -1)
    if out is None:
        return multiply(*scales, bias, out_dtype=out_dtype).view(shape)
    multiply(*scales, bias, out_dtype=out_dtype, out=out.view(len(rows), -1))
    return out


def block_product(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    fused: Extras,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """As `scaled_product`, with block scales. Sums leave the tensor cores after every block."""
    bias, a_scale, b_scale = fused
    assert a_scale is not None and b_scale is not None
    (k, n), shape = b.shape, (*a.shape[:-1], b.shape[1])
    rows = a if a.dim() == 2 else a.unsqueeze(0).flatten(0, -2)
    is_plain = not any(each is not None and _needs_gradient(each) for each in fused)
    if is_plain and _suits_tensor_cores(a, b) and _has_block_recipes(a.device):
        if bias is None or (out_dtype == torch.bfloat16 and _is_aligned(bias)):
            return _by_recipes(rows, b, a_scale, b_scale, bias, out_dtype).view(shape)
        sums = _by_recipes(rows, b, a_scale, b_scale, None, torch.float32)
    else:
        # Scaling the sums leaves the operands exact, whatever precision torch is allowed.
        sums = rows.new_zeros((len(rows), n), dtype=torch.float32)
        by_column = b_scale.repeat_interleave(SCALE_BLOCK, 1)[:, :n]
        for step, start in enumerate(range(0, k, SCALE_BLOCK)):
            ks = slice(start, start + SCALE_BLOCK)
            part = scaled_product(rows[:, ks], b[ks], None, Extras(), torch.float32, fast_accum)
            sums = torch.addcmul(sums, part * a_scale[:, step, None], by_column[step])
    return (sums if bias is None else sums + bias).view(shape)


def _has_block_recipes(device: torch.device) -> bool:
    """Torch has them from cuBLASLt 12.9, and for Hopper alone."""
    release = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return release >= (12, 9) and device.type == "cuda" and cuda.capability(device)[0] == 9


def _by_recipes(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    count = len(a)
    if spare := -count % SCALES_TOGETHER:
        a = functional.pad(a.view(torch.uint8), (0, 0, 0, spare)).view(a.dtype)
    a_recipe, b_recipe = BLOCK_RECIPES
    return torch_private.scaled_mm_v2(
        _along_k(a), _along_k(b.t()).t(),
        [_in_columns(a_scale)], a_recipe, [], [_in_columns(b_scale)], b_recipe, [], bias, dtype,
    )[:count]  # fmt: skip


def _in_columns(scales: Tensor) -> Tensor:
    """A column-major copy, with its columns padded as cuBLASLt reads them."""
    columns, spare = scales.t(), -len(scales) % SCALES_TOGETHER
    padded = functional.pad(columns, (0, spare)) if spare else columns
    return padded.clone(memory_format=torch.contiguous_format).t()


def _has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda":
        return False
    name, capability = DTYPE_NAMES[dtype], cuda.capability(device)
    if torch.version.hip:
        return name in _AMD_DTYPES.get(capability, ())
    return name in _NVIDIA_SINCE and capability >= _NVIDIA_SINCE[name]


def _suits_tensor_cores(a: Tensor, b: Tensor) -> bool:
    multiple = _INT8_MULTIPLE if a.dtype == torch.int8 else _FP8_MULTIPLE
    return (
        _has_tensor_cores(a.device, a.dtype)
        and b.dim() == 2
        and not (b.shape[0] % multiple or b.shape[1] % multiple)
        and min(a.numel(), b.numel()) > 0
        and not (_needs_gradient(a) or _needs_gradient(b))
    )


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_aligned(tensor: Tensor) -> bool:
    return int(tensor.storage_offset()) * tensor.element_size() % _ALIGN_BYTES == 0


def _along_k(lines: Tensor) -> Tensor:
    """8-bit tensor cores read both operands along K. A copy costs less than doing without them."""
    lead, step = lines.stride()
    dense_or_aligned = lead == lines.shape[1] or (lead > lines.shape[1] and not lead % _ALIGN_BYTES)
    if step == 1 and dense_or_aligned and _is_aligned(lines):
        return lines
    return lines.clone(memory_format=torch.contiguous_format)


def _fuses(fused: Extras, rows: int, out_dtype: torch.dtype) -> bool:
    """Whether torch._scaled_mm takes these on every card that it runs on."""
    bias, a_scale, b_scale = fused
    if any(each is not None and (_needs_gradient(each) or not _is_aligned(each)) for each in fused):
        return False
    if a_scale is not None and b_scale is not None and a_scale.numel() * b_scale.numel() > 1:
        return out_dtype == torch.bfloat16 and a_scale.numel() == rows
    return bias is None or out_dtype != torch.float32


def _one(like: Tensor) -> Tensor:
    """A scale of one. It is kept where that is safe, since making it takes a launch."""
    traced = torch.compiler.is_compiling() or type(like) is not Tensor
    if traced or (like.is_cuda and cuda.is_capturing()):
        return torch.ones((), dtype=torch.float32, device=like.device)
    return _kept_one(like.device)


@cache
def _kept_one(device: torch.device) -> Tensor:
    return torch.tensor(1.0, dtype=torch.float32, device=device)


def _int8_sums(rows: Tensor, cols: Tensor) -> Tensor:
    count = len(rows)
    if count >= _INT8_MIN_ROWS:
        return torch_private.int_mm(rows, cols)
    padded = functional.pad(rows, (0, 0, 0, _INT8_PADDED_ROWS - count))
    return torch_private.int_mm(padded, cols)[:count]


def _widened_sums(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.int8:
        # Exact for any K. Through int64, an overflow wraps as a tensor core's does.
        return torch.matmul(a.double(), b.double()).long().int()
    if torch_private.any_autocast() and not a.is_meta:
        with torch.autocast(a.device.type, enabled=False):  # it would round the sums to 16 bits
            return torch.matmul(a.float(), b.float())
    return torch.matmul(a.float(), b.float())


def _scale_and_bias(sums: Tensor, fused: Extras, b: Tensor) -> Tensor:
    bias, a_scale, b_scale = fused
    if (bias is None and a_scale is None) or not sums.numel():
        return sums
    # A's scale covers one matrix's rows, or those of a whole stack that is folded into one.
    rows = 1 if a_scale is None else a_scale.numel()
    values = sums.reshape(-1, rows, b.shape[-1] if b.dim() > 1 else 1)
    if a_scale is None or b_scale is None:
        values = values.float()
    else:
        values = values * a_scale.view(-1, 1) * b_scale.view(-1)
    return (values if bias is None else values + bias).view(sums.shape)
