"""Torch's own grouped product, and a loop where it has none."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.kernels import cuda
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import Rows, Weight, reading, row_blocks
from cubek.ops.grouped.problem import GroupedProblem, Ragged
from cubek.ops.matmul.vendor import advice, is_deterministic, precision, racing
from cubek.ops.matmul.weight_vendor import blockwise_linear, wide_type

__all__ = ["advice", "is_deterministic", "precision", "racing"]  # it follows a matmul's settings

_OWN_KERNEL = (9, 10)  # Hopper and the data centres' Blackwell
Product = Callable[[Tensor, Tensor], Tensor]  # of rows that lie by group, and the groups' ends


def is_aligned(matrix: Tensor) -> bool:
    """As F.grouped_mm needs."""
    (rows, cols), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    lead = down if across == 1 and down >= cols else across if down == 1 and across >= rows else 1
    steps = (lead, *matrix.stride()[:-2], 0 if matrix.is_cpu else matrix.storage_offset())
    return not any(step * matrix.element_size() % FULL_ALIGN_BYTES for step in steps)


def runs(offs: Tensor, rows: int) -> list[slice]:
    ends = offs.cummax(0).values.clamp(0, rows).tolist()
    return [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]


def in_turn(a: Tensor, offs: Tensor, n: int, multiply: Callable[[Tensor, int], Tensor]) -> Tensor:
    out = a.new_zeros(len(a), n)
    for group, rows in enumerate(runs(offs, len(a))):
        if rows.stop > rows.start:
            out[rows] = multiply(a[rows], group)
    return out


def grouped_product(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """Of a matrix, and a stack or another matrix. It takes any strides."""
    if is_aligned(a) and is_aligned(b) and a.dtype != torch.float64:
        return functional.grouped_mm(a, b, offs=offs).contiguous()
    if b.dim() == 3:
        return in_turn(a, offs, b.shape[2], lambda rows, group: rows @ b[group])
    return torch.stack([a[:, rows] @ b[rows] for rows in runs(offs, len(b))])


def quantized_product(
    blocks_of: Callable[[int], Iterable[tuple[slice, Weight]]], n: int, format: str, group_size: int
) -> Product:
    """It dequantizes a few rows at a time, of the groups that have any to multiply."""

    def multiply(rows: Tensor, group: int) -> Tensor:
        return blockwise_linear(rows, blocks_of(group), None, format, group_size, wide_type(rows))

    return lambda a, offs: in_turn(a, offs, n, multiply)


def product_with(problem: Ragged, n: int, k: int, b: Tensor, *of_b: Tensor | None) -> Product:
    """From a launch's operands."""
    if not (format := problem.weight_format):
        return lambda a, offs: grouped_product(a, b, offs)
    held = (Rows(format), Weight(b, *of_b), n, k)
    return quantized_product(lambda at: row_blocks(*held, at * n), n, format, problem.group_size)


def waits_for_host(problem: Ragged, device: torch.device | str) -> bool:
    """Whether torch reads the offsets back from a card, so that no CUDA graph can hold the call."""
    if torch.device(device).type != "cuda":
        return False
    are_rows_aligned = not any(size * 2 % FULL_ALIGN_BYTES for size in problem.extents[1:3])
    has_kernel = not torch.version.hip and cuda.capability(torch.device(device))[0] in _OWN_KERNEL
    return not (has_kernel and are_rows_aligned and problem.b_type.name == "bf16")


def described(problem: Ragged, launch: Launch) -> Launch:
    vars(launch).update(
        always_allocates=True, waits_for_host=lambda device: waits_for_host(problem, device)
    )
    return reading(Rows(problem.weight_format), launch) if problem.weight_format else launch


def launch_for(problem: GroupedProblem) -> Launch:
    def launch(a: Tensor, b: Tensor, offs: Tensor, *scales: Any, out: Any = None) -> Tensor:
        result = product_with(problem, problem.n, problem.k, b, *scales)(a, offs)
        if a.is_cpu and result.dim() == 2:
            result[max(int(offs[-1]), 0) :].zero_()  # torch leaves them as its allocator did
        return result if out is None else out.copy_(result)

    return described(problem, launch)
