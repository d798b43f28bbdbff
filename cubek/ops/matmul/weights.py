"""Constant weights, which lie in whatever order the kernels that serve them read."""

import reprlib
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from math import prod
from multiprocessing.context import get_spawning_popen
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from cubek.core.errors import InputError
from cubek.core.fields import parse_choice, parse_extent
from cubek.core.tiling import ceil_div
from cubek.core.types import WEIGHT_TYPES
from cubek.kernels import torch_private
from cubek.kernels.cpu.panels import Panels
from cubek.kernels.layouts import Layout, Rows, Weight, dequantized, key_of, row_blocks
from cubek.ops.matmul import packings
from cubek.ops.matmul.problem import PACKED

_E8M0_BIAS = 127
_MOST_ZERO_POINT = 2.0**64  # a kernel multiplies it by an input that has been scaled to an integer

_handles = count(2)  # a graph would specialize on 0 and 1
by_handle: "WeakValueDictionary[int, PackedWeight]" = WeakValueDictionary()


@cache
def anchor_on(device: torch.device) -> Tensor:
    with torch.inference_mode(False), torch_private.unobserved():
        return torch.zeros(1, device=device)


class PackedWeight:
    """A linear layer's weight, of `shape` (N, K); or a stack of them, held as one of all rows."""

    # What a call reads. A layer's turn finds them in no cache, so they lie in the object itself.
    __slots__ = ("__dict__", "__weakref__", "anchor", "kind", "panels_at")

    def __init__(self, weight: Weight, format: str, group_size: int = 0) -> None:
        *_, k = shape = tuple(weight.values.shape)
        weight = weight.each(lambda tensor: tensor.flatten(0, -2))
        state = {
            "shape": shape,
            "format": format,
            "group_size": group_size if group_size < k else 0,
            "has_zero_points": weight.zero_points is not None,
            "_home": (Rows(format), Rows(format).pack(weight)),
        }
        self.__setstate__(state)

    @classmethod
    def of(cls, tensor: Tensor) -> "PackedWeight":
        """It shares the tensor's memory until a launch lays it out."""
        return cls(Weight(tensor.detach()), PACKED)

    def __getstate__(self) -> dict[str, Any]:
        rows = Rows(self.format)
        weight = self._home[1] if self._home[0] == rows else self._packed_as(rows)
        if self.format == "fp8":  # torch cannot unpickle that type
            weight = weight._replace(values=weight.values.view(torch.uint8))
        if child := get_spawning_popen():  # their files must stay open until it has started
            vars(child).setdefault("cubek_weights", []).append(weight)
        names = ("shape", "format", "group_size", "has_zero_points")
        return {name: getattr(self, name) for name in names} | {"_home": (rows, weight)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.shape: tuple[int, ...] = state["shape"]
        self.format: str = state["format"]
        self.group_size: int = state["group_size"]
        self.has_zero_points: bool = state["has_zero_points"]
        layout, weight = state["_home"]
        if self.format == "fp8":
            weight = weight._replace(values=weight.values.view(torch.float8_e4m3fn))
        self._home: tuple[Layout, Weight] = layout, weight
        self.device, self.dtype = weight.values.device, weight.values.dtype
        # In a call's key these two stand for the weight, however it lies.
        self.anchor = anchor_on(self.device)
        self.kind = key_of(
            (self.shape, self.format, self.dtype, self.group_size, self.has_zero_points)
        )
        self.served: dict[str, Weight] = {}  # by the key of the layout that was asked for
        self.panels_at = 0  # the address of one of those that is in panels, once there is one
        self._is_settled = False
        self._lock = threading.Lock()
        by_handle[number := next(_handles)] = self
        self.handle = torch_private.dynamic_int(number)  # so that like layers share one graph

    @property
    def nbytes(self) -> int:
        """Of all the layouts that it is held in."""
        held = {id(t): t for each in (self._home[1], *self.served.values()) for t in each}
        return sum(tensor.nbytes for tensor in held.values() if tensor is not None)

    def blocks(self, matrix: int = 0) -> Iterator[tuple[slice, Weight]]:
        """The rows of one matrix, unpacked a few at a time."""
        n, k = self.shape[-2:]
        return row_blocks(*self._home, n, k, matrix * n)

    def input_gradient(self, dy: Tensor, matrix: int = 0) -> Tensor:
        """In fp32. No dequantized copy of the matrix is ever whole."""
        parts = (
            dy[..., rows].float() @ dequantized(part, self.format, self.group_size, torch.float32)
            for rows, part in self.blocks(matrix)
        )
        return sum(parts, next(parts))

    def _whole(self) -> Weight:
        layout, packed = self._home
        return layout.unpack(packed, 0, prod(self.shape[:-1]), self.shape[-1])

    def _packed_as(self, layout: Layout) -> Weight:
        return layout.pack(self._whole())

    def unpacked(self) -> Tensor:
        return self._whole().values.contiguous()

    def laid_out(self, layout: Layout, moves: bool = True) -> Weight:
        """For a launch that asks for `layout`. The first that `moves` it frees the old order."""
        with self._lock, torch.inference_mode(False), torch_private.unobserved():
            if found := self.served.get(key_of(layout)):
                return found
            held, packed = self._home
            if not layout.accepts(held):
                packed = self._packed_as(layout)
                if moves and not self._is_settled:
                    self._home = layout, packed
            self._is_settled |= moves
            if isinstance(layout, Panels):
                self.panels_at = packed.values.data_ptr()
            return self.served.setdefault(key_of(layout), packed)


class QuantizedWeight(PackedWeight):
    """A quantized weight for `cubek.linear`. It keeps a packed copy of what it is given.

    `weight[n, k] = (values[n, k] - zero_points[i, j]) * scales[i, j]`, where `i = n // block[0]`
    and `j = k // block[1]`.

    `values` is [N, K], unpacked: int8 for "int8"; uint8 of 0 to 15 for "int4", whose zero point is
    8 unless given, and for "mxfp4", as e2m1 codes; float8_e4m3fn for "fp8". For `cubek.experts`
    and `cubek.grouped_matmul`, all three tensors have a first axis of experts.
    """

    def __init__(
        self,
        values: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        format: str = "int4",
        block: tuple[int, int] = (1, 128),
    ) -> None:
        format = parse_choice("format", format, tuple(WEIGHT_TYPES))
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise InputError(f"block is {reprlib.repr(block)}; give two sizes, as in (1, 128)")
        self.block = parse_extent("block[0]", block[0]), parse_extent("block[1]", block[1])
        _check_values(values, format)
        if zero_points is not None and WEIGHT_TYPES[format].is_float:
            raise InputError(f"{format} has no zero points; leave them out")
        if format == "mxfp4" and isinstance(scales, Tensor) and scales.dtype == torch.uint8:
            scales = torch.exp2(scales.double() - _E8M0_BIAS)
        weight = Weight(
            values.detach().clone() if WEIGHT_TYPES[format].bits == 8 else values.detach(),
            _for_each_row("scales", scales, values, self.block),
            None
            if zero_points is None
            else _for_each_row("zero_points", zero_points, values, self.block),
        )
        if weight.zero_points is not None and weight.zero_points.abs().max() > _MOST_ZERO_POINT:
            raise InputError(
                "zero_points holds a number beyond 2**64; give them in steps of a scale"
            )
        super().__init__(weight, format, self.block[1])

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        group_size: int | None = None,
        checkpoint_format: str = "gptq",
    ) -> Self:
        """From a 4-bit GPTQ layer's tensors. The keywords are as in its quantization config."""
        return cls(
            *packings.read_gptq(qweight, qzeros, scales, g_idx, group_size, checkpoint_format)
        )

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None
    ) -> Self:
        """From a 4-bit AWQ layer's tensors, in the usual order, which AWQ calls GEMM."""
        return cls(*packings.read_awq(qweight, qzeros, scales, group_size))

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_shape: Tensor | Sequence[int],
        weight_zero_point: Tensor | None = None,
        *,
        group_size: int | None = None,
    ) -> Self:
        """From the tensors of a 4-bit layer in the pack-quantized format."""
        tensors = weight_packed, weight_scale, weight_shape, weight_zero_point
        return cls(*packings.read_compressed_tensors(*tensors, group_size))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"block": self.block}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.block = state.get("block") or self.block

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.shape}, format={self.format!r}, block={self.block})"

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that it stands for."""
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        exact = torch.promote_types(dtype, torch.float32)
        for index, matrix in enumerate(out.view(-1, *self.shape[-2:])):
            for rows, part in self.blocks(index):
                matrix[rows] = dequantized(part, self.format, self.group_size, exact)
        return out

    def to(self, device: torch.device | str | int) -> Self:
        """A copy on `device`."""
        if not isinstance(device, torch.device | str | int):
            raise InputError(f"a QuantizedWeight moves to a device, not to {device!r}")
        state, moved = self.__getstate__(), type(self).__new__(type(self))
        rows, packed = state["_home"]
        moved.__setstate__(state | {"_home": (rows, packed.each(lambda t: t.to(device)))})
        return moved


def _check_values(values: Tensor, format: str) -> None:
    kind = WEIGHT_TYPES[format]
    if not isinstance(values, Tensor):
        raise InputError(f"values must be a tensor, not {type(values).__name__}")
    is_shaped = values.dim() in (2, 3) and values.numel()
    if values.dtype != getattr(torch, kind.torch_name) or not is_shaped:
        raise InputError(
            f"values is {values.dtype} of shape {tuple(values.shape)}; "
            f"for {format} give torch.{kind.torch_name} of shape [N, K] or [E, N, K], with no 0"
        )
    if kind.bits == 4 and int(values.max()) > 15:
        raise InputError(f"values holds {int(values.max())}; give {format} unpacked, as 0 to 15")
    if kind.bits == 8 and kind.is_float and int((values.view(torch.uint8) & 127).max()) == 127:
        raise InputError("values holds NaN; clamp a weight to 448 before it is cast to fp8")


def _for_each_row(name: str, given: Tensor, values: Tensor, block: tuple[int, int]) -> Tensor:
    """In fp32, with a row for each of the weight's."""
    if not isinstance(given, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(given).__name__}")
    (*stack, n, k), has = values.shape, tuple(given.shape)
    down, across = ceil_div(n, block[0]), ceil_div(k, block[1])
    shape = (*stack, down, across)
    lacks_an_axis = len(has) < len(shape) and has[: len(stack)] == tuple(stack)
    if has != shape and not (lacks_an_axis and 1 in (down, across) and prod(has) == prod(shape)):
        raise InputError(
            f"{name} has shape {has}, but a weight of {tuple(values.shape)} in blocks of {block} "
            f"needs {shape}; give the block that it was quantized in"
        )
    if given.device != values.device:
        raise InputError(f"{name} is on {given.device}, but values is on {values.device}")
    rows = torch.arange(n, device=values.device) // block[0]
    if not (spread := given.detach().float().reshape(shape)[..., rows, :]).isfinite().all():
        raise InputError(f"{name} holds an infinity or NaN; give finite numbers")
    return spread
