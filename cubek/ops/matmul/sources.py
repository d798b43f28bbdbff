"""What the weight-only layers of torchao and compressed-tensors hold. Neither is imported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubek.core.types import E2M1_MAGNITUDES, INT4_ZERO_POINT
from cubek.kernels.layouts import split_nibbles
from cubek.kernels.torch_private import own_parameters, pack_int4
from cubek.ops.matmul.weights import QuantizedWeight

_FP8 = torch.float8_e4m3fn
_SHUFFLED_ROWS = 64  # torch's int4 order on a CPU mixes no more than this many
# By compressed-tensors' type and bits. Its NVFP4 has a strategy that we do not take.
_FORMATS = {("int", 4): "int4", ("int", 8): "int8", ("float", 4): "mxfp4", ("float", 8): "fp8"}
# Any of these makes a torchao layer change its input first.
_OF_THE_INPUT = ("act_quant_kwargs", "act_pre_scale", "act_mapping_type", "activation_quantization")


class Source(NamedTuple):
    """A layer's weight in our terms. `bulk` is its large tensor, which `refill` can make again."""

    format: str
    block: tuple[int, int]
    scales: Tensor
    zero_points: Tensor | None
    bulk: Tensor
    values: Callable[[Tensor], Tensor]  # from `bulk`
    refill: Callable[[QuantizedWeight], Tensor]

    def read(self) -> QuantizedWeight | None:
        """None unless it stands for just what the layer holds."""
        values = self.values(self.bulk.detach())
        weight = QuantizedWeight(values, self.scales, self.zero_points, self.format, self.block)
        again = self.refill(weight)
        if again.dtype == _FP8:
            return weight
        return weight if again.dtype == self.bulk.dtype and again.equal(self.bulk) else None


def is_quantized(layer: Any) -> bool:
    return _is_torchao(own_parameters(layer).get("weight")) or "quantization_scheme" in vars(layer)


def state_of(layer: Any, held: dict[str, Any]) -> tuple[Any, ...]:
    """Every object that a source is worked out from, after the layer's `weight` itself."""
    weight, own = held.get("weight"), layer.__dict__
    if (scheme := own.get("quantization_scheme")) is None:
        return weight, *(weight.__dict__.values() if _is_torchao(weight) else ())
    return (
        weight, weight, held.get("weight_scale"), held.get("weight_zero_point"),
        own.get("quantization_status"), scheme.input_activations, scheme.output_activations,
    )  # fmt: skip


def has_only_their_forward(layer: Any) -> bool:
    """compressed-tensors gives a layer one `forward`, and wraps that in one that moves inputs."""
    own = layer.__dict__
    given = own.get("forward"), own.get("_original_forward_func")
    return all(
        getattr(each, "__globals__", {}).get("__name__", "").startswith("compressed_tensors.")
        for each in given
        if each is not None
    )


def source_of(layer: Any) -> Source | None:
    held = own_parameters(layer)
    if not isinstance(weight := held.get("weight"), Tensor) or weight.dim() != 2:
        return None
    if "quantization_scheme" in vars(layer):
        return None if _is_torchao(weight) else _decompressed(layer, held)
    if not _is_torchao(weight) or any(vars(weight).get(name) is not None for name in _OF_THE_INPUT):
        return None
    read = _TORCHAO.get(type(weight).__name__)
    return read(weight) if read and weight.block_size else None  # type: ignore[attr-defined]


def _is_torchao(weight: Any) -> bool:
    return type(weight).__module__.startswith("torchao.")


def _offset(zero_points: Tensor | None, by: int) -> Tensor | None:
    return zero_points.float() + by if zero_points is not None and zero_points.any() else None


def _integers(w: Any, is_narrow: bool = False) -> Source:
    by = INT4_ZERO_POINT * is_narrow
    return Source(
        "int4" if is_narrow else "int8", tuple(w.block_size), w.scale, _offset(w.zero_point, by),
        w.qdata,
        lambda qdata: (qdata + by).view(torch.uint8) if by else qdata,
        lambda weight: weight.unpacked().view(torch.int8) - by,
    )  # fmt: skip


def _int8(w: Any) -> Source | None:
    source = _integers(w)
    # With one scale to a row, the layer's own call ignores its zero points.
    return None if source.zero_points is not None and source.block[1] >= w.shape[1] else source


def _intx(w: Any) -> Source:
    return _integers(w, str(w.target_dtype) in (f"torch.int{bits}" for bits in range(1, 5)))


def _fp8(w: Any) -> Source | None:
    parts = w.scale, None, w.qdata, Tensor.detach, QuantizedWeight.unpacked
    return Source("fp8", tuple(w.block_size), *parts) if w.qdata.dtype == _FP8 else None


def _int4_of_torch(w: Any) -> Source:
    """Its value is (code - 8) * scale + zero."""
    scales, zeros = w.scale_and_zero.float().permute(2, 1, 0)
    return Source(
        "int4", tuple(w.block_size), scales, INT4_ZERO_POINT - zeros / scales, w.qdata,
        _unshuffled, lambda weight: pack_int4(weight.unpacked()),
    )  # fmt: skip


def _unshuffled(pairs: Tensor) -> Tensor:
    """The order differs by processor, so it is learnt by packing each code's own index."""
    codes = split_nibbles(pairs)
    whole = len(codes) // _SHUFFLED_ROWS * _SHUFFLED_ROWS
    for part in filter(len, (codes[:whole], codes[whole:])):
        size = part[:_SHUFFLED_ROWS].numel()
        places = torch.arange(size, device=pairs.device).view(-1, part.shape[1])
        came_from = sum(
            split_nibbles(pack_int4(places >> shift & 15)).flatten().long() << shift
            for shift in range(0, size.bit_length(), 4)
        )
        part.view(-1, size)[:, came_from] = part.view(-1, size).clone()
    return codes


_TORCHAO: dict[str, Callable[[Any], Source | None]] = {
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _intx,
    "Float8Tensor": _fp8,
    "Int4OpaqueTensor": _int4_of_torch,
}


def _e2m1_codes(steps: Tensor) -> Tensor:
    sizes, is_negative = steps.new_tensor(E2M1_MAGNITUDES), steps.signbit()
    codes = torch.bucketize(steps.abs_(), (sizes[:-1] + sizes[1:]) / 2, out_int32=True)
    return codes.to(torch.uint8).add_(is_negative, alpha=len(sizes))


def _decompressed(layer: Any, held: dict[str, Any]) -> Source | None:
    """A model's first call has compressed-tensors expand its weights, and keep their scales."""
    scheme, dense, scales = layer.quantization_scheme, held["weight"], held.get("weight_scale")
    if getattr(layer, "quantization_status", None) != "decompressed" or scales is None:
        return None
    if scheme.input_activations or scheme.output_activations or "weight_g_idx" in held:
        return None
    (n, k), given, dtype = dense.shape, scheme.weights, dense.dtype
    format = _FORMATS.get((given.type, max(given.num_bits, 4)))
    blocks = {"tensor": (n, k), "channel": (1, k), "group": (1, given.group_size)}
    block = given.block_structure if given.strategy == "block" else blocks.get(given.strategy)
    if not (format and block):
        return None
    by = INT4_ZERO_POINT * (format == "int4")
    zero_points = _offset(held.get("weight_zero_point"), by) if given.type == "int" else None

    def spread(small: Tensor) -> Tensor:
        rows, columns = (torch.arange(size, device=small.device) for size in (n, k))
        return small.reshape(-1, *small.shape[-1:] or (1,))[rows // block[0]][
            :, columns // block[1]
        ]

    def values(dense: Tensor) -> Tensor:
        steps = dense.to(torch.float32, copy=True).div_(spread(scales)).nan_to_num_(0)
        if format == "fp8":
            return steps.clamp_(-torch.finfo(_FP8).max, torch.finfo(_FP8).max).to(_FP8)
        if format == "mxfp4":
            return _e2m1_codes(steps)
        steps.add_(by if zero_points is None else spread(zero_points)).round_()
        return steps.to(torch.uint8 if by else torch.int8)

    return Source(format, block, scales, zero_points, dense, values, lambda w: w.dequantize(dtype))
