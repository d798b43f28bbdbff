"""Reading 4-bit weights as GPTQ, AWQ and compressed-tensors store them: eight codes to a word."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cubek.core.errors import InputError
from cubek.core.fields import parse_choice, parse_extent
from cubek.core.tiling import ceil_div
from cubek.core.types import INT4_ZERO_POINT
from cubek.kernels.layouts import split_nibbles

_PER_WORD = 8
_ONE_EACH = 0x11111111
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's columns


class Unpacked(NamedTuple):
    """The arguments of a QuantizedWeight."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None
    format: str
    block: tuple[int, int]


def read_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    group_size: int | None,
    checkpoint_format: str,
) -> Unpacked:
    version = parse_choice("checkpoint_format", checkpoint_format, ("gptq", "gptq_v2"))
    groups, n = _matrix("scales", scales).shape
    values = _codes(_words("qweight", qweight, None, n).t())
    words = _words("qzeros", qzeros, groups, ceil_div(n, _PER_WORD))
    # The first format takes one from each zero point, by whole words: a 0 borrows from the next.
    zeros = _codes(words + _ONE_EACH * (version == "gptq"))[:, :n]
    k = values.shape[1]
    if g_idx is not None:
        if not isinstance(g_idx, Tensor) or g_idx.shape != (k,):
            raise InputError(f"g_idx must be a tensor with a group for each of the {k} inputs")
        group_size = _size(group_size or max(int((g_idx == 0).sum()), 1), k)
        if not torch.equal(g_idx.long(), torch.arange(k, device=g_idx.device) // group_size):
            raise InputError(
                f"g_idx does not put each run of {group_size} inputs in one group, as happens "
                "with desc_act; use a checkpoint made with desc_act=False or static groups"
            )
    return _unpacked(values, scales.t(), zeros.t(), group_size)


def read_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None) -> Unpacked:
    groups, n = _matrix("scales", scales).shape

    def columns(name: str, words: Tensor, rows: int | None) -> Tensor:
        codes = _codes(_words(name, words, rows, ceil_div(n, _PER_WORD)))
        return codes.view(len(codes), -1, _PER_WORD)[..., _AWQ_PLACES].flatten(1)[:, :n].t()

    values, zeros = columns("qweight", qweight, None), columns("qzeros", qzeros, groups)
    return _unpacked(values, scales.t(), zeros, group_size)


def read_compressed_tensors(
    packed: Tensor,
    scales: Tensor,
    shape: Tensor | Sequence[int],
    zero_points: Tensor | None,
    group_size: int | None,
) -> Unpacked:
    sizes = shape.tolist() if isinstance(shape, Tensor) else shape
    if not isinstance(sizes, Sequence) or len(sizes) != 2:
        raise InputError("weight_shape must be the layer's two sizes, outputs and then inputs")
    n, k = (parse_extent("weight_shape", size) for size in sizes)
    values = _codes(_words("weight_packed", packed, n, ceil_div(k, _PER_WORD)))[:, :k]
    rows, groups = _matrix("weight_scale", scales).shape
    if rows != n:
        raise InputError(f"weight_scale has {rows} rows; give one for each of the {n} outputs")
    if zero_points is not None:
        words = _words("weight_zero_point", zero_points, ceil_div(n, _PER_WORD), groups)
        zero_points = _codes(words.t())[:, :n].t()
    return _unpacked(values, scales, zero_points, group_size)


def _matrix(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dim() != 2 or not tensor.numel():
        raise InputError(f"{name} must be a tensor with two axes, neither of them empty")
    return tensor


def _words(name: str, tensor: Tensor, rows: int | None, columns: int) -> Tensor:
    wanted = (rows or len(_matrix(name, tensor)), columns)
    if _matrix(name, tensor).dtype != torch.int32 or tensor.shape != wanted:
        raise InputError(
            f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}; for 4-bit codes, which are "
            f"all that can be read, give torch.int32 of shape {wanted}"
        )
    return tensor


def _codes(words: Tensor) -> Tensor:
    """Along the last axis, from each word's low bits up."""
    return split_nibbles(words.contiguous().flatten().view(torch.uint8)).view(len(words), -1)


def _size(group_size: int, k: int) -> int:
    return k if group_size == -1 else parse_extent("group_size", group_size)  # as configs write it


def _unpacked(values: Tensor, scales: Tensor, zeros: Tensor | None, size: int | None) -> Unpacked:
    k, groups = values.shape[1], scales.shape[1]
    if size is None:
        size = ceil_div(k, groups)
        usual = 1 << (size - 1).bit_length()
        if k % groups or (groups > 1 and usual != size and ceil_div(k, usual) == groups):
            raise InputError(
                f"{k} inputs can make {groups} groups in several ways; give group_size"
            )
    size = _size(size, k)
    if ceil_div(k, size) != groups:
        raise InputError(
            f"{k} inputs in groups of {size} need {ceil_div(k, size)} scales for each output, "
            f"and there are {groups}; check group_size"
        )
    is_symmetric = zeros is None or bool((zeros == INT4_ZERO_POINT).all())
    return Unpacked(values, scales, None if is_symmetric else zeros, "int4", (1, size))
