"""Rounding an input to fp8 with block scales, for a caller who asks for that."""

from dataclasses import dataclass
from functools import cache, partial
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubek.core.fields import FULL_ALIGN_BYTES, MAX_EXTENT
from cubek.core.tiling import ceil_div
from cubek.kernels import cuda, torch_private
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.kernels.gpu.constexprs import Piece
from cubek.kernels.gpu.device import GpuDevice
from cubek.kernels.gpu.launches import Parameter, Variant
from cubek.kernels.gpu.planning.instructions import GPU_TYPES
from cubek.ops.matmul.plans import RULES
from cubek.ops.matmul.problem import SCALE_BLOCK
from cubek.runtime.dispatch import guards
from cubek.runtime.dispatch.calls import find
from cubek.runtime.dispatch.planner import Planner, Strategy, is_disabled, names_vendor

_KERNEL = Piece("cubek.kernels.gpu.jit.quantize", "quantize_kernel")
_LEAST_MAGNITUDE = 1e-10  # so that a block of zeros has a scale to divide by
_CUBE_BLOCKS, _CUBE_PLANES = 16, 4  # each thread stores sixteen bytes

_checked: set[tuple[str, Variant]] = set()


@dataclass(frozen=True)
class _Form:
    largest: float
    least: float = _LEAST_MAGNITUDE
    length: int = SCALE_BLOCK
    blocks: int = _CUBE_BLOCKS


def quantized(a: Tensor, b: Tensor, strategy: Strategy) -> tuple[Tensor, Tensor]:
    """A in B's type, and its scales. A graph's compiler makes one kernel of torch's operators."""
    if torch.compiler.is_compiling() or names_vendor(strategy) or guards.gradients_wanted(a):
        return by_torch(a, b.dtype)
    with torch_private.no_autocast():
        found: Any = find(quantized, (a, b), RULES, lambda p: (_plan(p, a, b.dtype), []), ())
    return by_torch(a, b.dtype) if isinstance(found, str) else found(a)


def by_torch(a: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    k = a.shape[-1]
    steps = ceil_div(k, SCALE_BLOCK)
    blocks = functional.pad(a.float(), (0, -k % SCALE_BLOCK)).unflatten(-1, (steps, SCALE_BLOCK))
    scales = blocks.abs().amax(-1).clamp(min=_LEAST_MAGNITUDE) / torch.finfo(dtype).max
    values = (blocks / scales[..., None]).flatten(-2)[..., :k]
    return values.to(dtype).contiguous(), scales if a.dim() > 1 else scales[None]


def _plan(planner: Planner, a: Tensor, dtype: torch.dtype) -> Any:
    fallback, device = partial(by_torch, dtype=dtype), planner.device(a)
    if is_disabled() or not (isinstance(device, GpuDevice) and 0 < a.numel() <= MAX_EXTENT):
        return fallback
    if GPU_TYPES[DTYPE_NAMES[dtype]].feature not in device.hardware.features:
        return fallback
    variant = variant_for(a.dtype, dtype, gcd(a.shape[-1], FULL_ALIGN_BYTES))
    try:
        if (device.name, variant) not in _checked:
            if guards.is_capturing(a.is_cuda):
                return fallback
            _check(device, variant, a, dtype)
            _checked.add((device.name, variant))
        return _launch(device, variant, a, dtype)
    except Exception as error:  # compilers and loaders raise anything
        planner.warn_once(quantized, f"torch quantizes the input, since our kernel failed: {error}")
        return fallback


@cache
def variant_for(wide: torch.dtype, narrow: torch.dtype, k_divisor: int) -> Variant:
    names = (GPU_TYPES[DTYPE_NAMES[each]].triton_name for each in (wide, narrow, torch.float32))
    pointers = (Parameter(f"*{name}", FULL_ALIGN_BYTES) for name in names)
    parameters = (*pointers, Parameter("i32"), Parameter("i32", k_divisor))
    return Variant(_KERNEL, parameters, (_Form(torch.finfo(narrow).max),), _CUBE_PLANES)


def _launch(device: GpuDevice, variant: Variant, like: Tensor, dtype: torch.dtype) -> Any:
    k, index = like.shape[-1], like.get_device()
    shape = (*(like.shape[:-1] or (1,)), ceil_div(k, SCALE_BLOCK))
    blocks = like.numel() // k * shape[-1]
    is_dense = like.is_contiguous() and not like.data_ptr() % FULL_ALIGN_BYTES
    with cuda.on_device(index):
        run = device.load(variant, (ceil_div(blocks, _CUBE_BLOCKS), 1, 1))

    def launch(a: Tensor) -> tuple[Tensor, Tensor]:
        a = a if is_dense else a.clone(memory_format=torch.contiguous_format)
        values, scales = a.new_empty(a.shape, dtype=dtype), a.new_empty(shape, dtype=torch.float32)
        with cuda.on_device(index):
            run(a, values, scales, blocks, k, *variant.forms)
        return values, scales

    return launch


def _check(device: GpuDevice, variant: Variant, like: Tensor, dtype: torch.dtype) -> None:
    """On a few cubes' worth, with a ragged edge and a power of two for each block's scale."""
    rows, k = 13, 2 * SCALE_BLOCK + variant.parameters[-1].divisor
    places = torch.arange(rows * k, device=like.device).view(rows, k)
    exact = (places % 31 - 15).float()
    exact[:, ::SCALE_BLOCK] = torch.finfo(dtype).max
    powers = 2.0 ** -(places // k % 4 + places % k // SCALE_BLOCK).float()
    a = (exact * powers).to(like.dtype)
    values, scales = _launch(device, variant, a, dtype)(a)
    if not (values.float().equal(exact) and scales.allclose(powers[:, ::SCALE_BLOCK])):
        raise ArithmeticError("its check gave wrong values")
