"""Torch's products with a weight that is laid out ahead."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubek.core.types import INT4_ZERO_POINT
from cubek.kernels import torch_private
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import Layout, Rows, Weight, dequantized, reading, row_blocks
from cubek.kernels.vendor import IN_PLACE
from cubek.ops.matmul.problem import MKL, MatmulProblem

# From here on, dequantizing for torch's dense product beats its quantized one.
_MANY_ROWS = 256
_INT4_GROUPS = (32, 64, 128, 256)
_MULTIPLE = 16  # of N for torch's int4 call, and of K for its int8 one


def blockwise_linear(
    x: Tensor,
    blocks: Iterable[tuple[slice, Weight]],
    bias: Tensor | None,
    format: str,
    group_size: int,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """In `dtype`. It dequantizes a few rows at a time, and autograd can follow it."""
    x = x.to(dtype)
    parts = [
        functional.linear(
            x,
            dequantized(part, format, group_size, torch.float32).to(dtype),
            None if bias is None else bias[rows].to(dtype),
        )
        for rows, part in blocks
    ]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class TorchInt4:
    """What torch's int4 call reads: K in whole groups, and (scale, offset) pairs in bf16."""

    group_size: int

    def pack(self, weight: Weight) -> Weight:
        codes, scales, zero_points = weight
        assert scales is not None
        # A GPU's tiles are 128 deep.
        depth = self.group_size if codes.is_cpu else max(self.group_size, 128)
        codes = functional.pad(codes, (0, -codes.shape[1] % depth))
        offsets = scales * (0 if zero_points is None else INT4_ZERO_POINT - zero_points)
        pairs = torch.stack((scales.t(), offsets.t()), -1).bfloat16()
        pairs = functional.pad(
            pairs, (0, 0, 0, 0, 0, codes.shape[1] // self.group_size - len(pairs))
        )
        return Weight(torch_private.pack_int4(codes), pairs.contiguous())

    def unpack(self, packed: Weight, start: int, stop: int, k: int) -> Weight:
        raise TypeError("torch's order depends on the processor, so a weight never moves into it")

    def accepts(self, held: Layout) -> bool:
        return held == self


@dataclass(frozen=True)
class TorchPacked:
    """What Inductor's frozen products read. A weight stays plain where that library is absent."""

    only_rows: int  # for MKL, and 0 for oneDNN
    usual_rows: int = field(repr=False)  # the `repr` names a weight's copy, and one serves all

    def pack(self, weight: Weight) -> Weight:
        values = weight.values.contiguous()
        has_mkl = values.dtype == torch.float32 and torch.backends.mkl.is_available()
        if not torch_private.has_packed_conv(values) or (self.only_rows and not has_mkl):
            return Weight(values)
        return Weight(torch_private.pack_linear(values, self.usual_rows, bool(self.only_rows)))

    def unpack(self, packed: Weight, start: int, stop: int, k: int) -> Weight:
        raise TypeError("torch's order depends on the processor, so a weight never moves into it")

    def accepts(self, held: Layout) -> bool:
        return held == self


def _as_inductor(problem: MatmulProblem) -> Launch:
    by_mkl, activate = problem.rival == MKL, IN_PLACE[problem.activation]

    @cache
    def multiply() -> Launch:
        if not by_mkl:
            return torch_private.onednn_linear(problem.activation)
        like = torch.empty((), dtype=torch.float32, device="cpu").expand(problem.n, problem.k)
        sums = torch_private.mkl_linear(problem.m, like)
        return lambda *operands: activate(sums(*operands))

    def launch(x: Tensor, w: Tensor, bias: Any, *absent: None, out: Tensor | None = None) -> Tensor:
        result = multiply()(x, w, bias) if w.is_mkldnn else activate(functional.linear(x, w, bias))
        return result if out is None else out.copy_(result)

    vars(launch)["always_allocates"] = True
    return reading(TorchPacked(problem.m * by_mkl, problem.m), launch)


@cache
def _multiplies_narrow(device_type: str, dtype: torch.dtype) -> bool:
    """Whether torch's 16-bit product is the faster there."""
    has = torch.cpu.get_capabilities()
    native = dtype == torch.bfloat16 and (has.get("avx512_bf16") or has.get("amx_bf16"))
    return device_type != "cpu" or bool(native)


def wide_type(x: Tensor) -> torch.dtype:
    """The one that a dequantized weight is best multiplied in."""
    return x.dtype if _multiplies_narrow(x.device.type, x.dtype) else torch.float32


def launch_for(problem: MatmulProblem) -> Launch:
    """Torch at its best, which with 16-bit inputs may round the scales or the weight likewise."""
    if problem.rival:
        return _as_inductor(problem)
    n, k, format, group = problem.n, problem.k, problem.weight_format, problem.group_size
    is_decode = problem.dtype == "bf16" and problem.m < _MANY_ROWS
    has_int4 = is_decode and format == "int4" and (group or k) in _INT4_GROUPS and not n % _MULTIPLE
    has_int8 = (
        is_decode and format == "int8" and not (group or problem.zero_points or k % _MULTIPLE)
    )
    layout: Layout = TorchInt4(group or k) if has_int4 else Rows(format)

    def sums(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        values, scales, _ = weight
        if scales is None:
            return functional.linear(x, values, bias)
        if has_int4:
            padding = len(scales) * (group or k) - k
            rows = functional.pad(x, (0, padding)) if padding else x
            found = torch_private.int4_mm(rows.view(-1, k + padding), values, group or k, scales)
        elif has_int8 and x.is_cpu:
            found = torch_private.int8_mm(x.view(-1, k), values, scales.view(n).to(x.dtype))
        else:
            blocks = row_blocks(layout, weight, n, k)
            return blockwise_linear(x, blocks, bias, format, group, wide_type(x))
        return (found if bias is None else found.add_(bias)).view(*x.shape[:-1], n)

    activate = IN_PLACE[problem.activation]

    def launch(
        x: Tensor,
        values: Tensor,
        bias: Tensor | None,
        _: None,
        *of_weight: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        result = activate(sums(x, Weight(values, *of_weight), bias))
        return result.to(x.dtype) if out is None else out.copy_(result)

    vars(launch)["always_allocates"] = True
    return reading(layout, launch)
