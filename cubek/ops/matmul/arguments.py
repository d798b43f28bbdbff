"""Reading the bias, scales, activation, output dtype and accumulation of a call."""

from itertools import product
from math import prod

import torch
from torch import Tensor

from cubek.core.errors import InputError
from cubek.core.fields import EPILOGUES
from cubek.core.tiling import ceil_div
from cubek.core.types import INPUT_DTYPES, OUTPUT_DTYPES, TYPES, parse_dtype
from cubek.kernels.dtypes import DTYPE_NAMES, TORCH_DTYPES
from cubek.ops.matmul.problem import SCALE_BLOCK, SCALINGS, MatmulProblem
from cubek.ops.matmul.quantized_vendor import Extras
from cubek.ops.matmul.reading import can_multiply
from cubek.ops.matmul.vendor import Fusion
from cubek.runtime.dispatch.calls import activation_name

_QUANTIZED = [name for name in INPUT_DTYPES if TYPES[name].is_quantized]
_FP8 = [name for name in _QUANTIZED if TYPES[name].is_float]
_WIDE = [name for name in INPUT_DTYPES if name not in _QUANTIZED]

_Request = tuple[str, bool, str, str, str, bool]  # the dtype, then a Fusion's fields as asked for


def _settled_fusions() -> dict[_Request, Fusion | str]:
    """Each request as a problem settles it, or its refusal. A call has no time to make one."""
    settled: dict[_Request, Fusion | str] = {}
    for dtype, epilogue, scaling, out, fast in product(
        _QUANTIZED, EPILOGUES, SCALINGS, ("", *OUTPUT_DTYPES), (False, True)
    ):
        problem = MatmulProblem(
            1, 1, 1, dtype, epilogue=epilogue, scaling=scaling, out_dtype=out,
            precision="fast" if fast else "ieee",
        )  # fmt: skip
        refusal = problem.impossibility()
        request = (dtype, problem.has_bias, problem.activation, scaling, out, fast)
        settled[request] = refusal.reason if refusal else Fusion.of(problem)
    return settled


_FUSIONS = _settled_fusions()


def bias_obstacle(bias: Tensor | None, weight: Tensor) -> str | None:
    """Why a linear layer's bias cannot be fused."""
    if bias is None or (
        weight.dim() == 2
        and bias.shape == weight.shape[:1]
        and bias.dtype is weight.dtype
        and bias.device == weight.device
        and bias.is_contiguous()
    ):
        return None
    return "a bias that is not a contiguous vector of N elements, of the weight's dtype and device"


def read_scaled(
    a: Tensor, b: Tensor, given: Extras, activation: object, out_dtype: object, fast_accum: object
) -> tuple[Tensor, Extras, Fusion]:
    """A scaled product's arguments as a launch takes them. Over one B, A becomes one matrix."""
    _check_operands(a, b, given)
    bias, a_scale, b_scale = given
    n = b.shape[-1] if b.dim() > 1 else 1
    folds = a.dim() > 2 and b.dim() <= 2
    scaling = "none"
    if a_scale is not None and b_scale is not None:
        rows = tuple(a.shape[:-1] if folds else a.shape[-2:-1]) or (1,)
        scaling, a_scale, b_scale = _read_scales(rows, b, a_scale, b_scale)

    out = "" if out_dtype is None else _out_dtype_name(out_dtype)
    if not isinstance(fast_accum, bool):
        raise InputError(f"use_fast_accum is {fast_accum!r}; give True or False")
    dtype, activation = DTYPE_NAMES[a.dtype], activation_name(activation)
    fusion = _FUSIONS[dtype, bias is not None, activation, scaling, out, fast_accum]
    if isinstance(fusion, str):
        raise InputError(fusion)
    if bias is not None:
        wanted = TORCH_DTYPES[fusion.out_dtype]
        if bias.dtype != wanted or bias.shape != (n,):
            raise InputError(
                f"bias is {bias.dtype} of shape {tuple(bias.shape)}; "
                f"give the output's dtype, {wanted}, and shape {(n,)}"
            )
        bias = bias.contiguous()
    return a.flatten(0, -2) if folds else a, Extras(bias, a_scale, b_scale), fusion


def scale_blocks(b: Tensor) -> tuple[int, int] | None:
    """The shape of B's block scales, if it is a matrix."""
    if b.dim() != 2:
        return None
    return ceil_div(b.shape[0], SCALE_BLOCK), ceil_div(b.shape[1], SCALE_BLOCK)


def _read_scales(
    rows: tuple[int, ...], b: Tensor, a_scale: Tensor, b_scale: Tensor
) -> tuple[str, Tensor, Tensor]:
    for name, scale in (("a_scale", a_scale), ("b_scale", b_scale)):
        if scale.dtype != torch.float32:
            raise InputError(f"{name} is {scale.dtype}; give torch.float32")
    m, n, blocks = prod(rows), b.shape[-1] if b.dim() > 1 else 1, scale_blocks(b)
    # Where B is one block, its scale is a tensor's and A's are rows', which is the same product.
    if blocks is None or tuple(b_scale.shape) != blocks or b_scale.numel() == 1:
        row_shapes = [rows[-1:], rows, (m,)]
        _check_shape("b_scale", b_scale, [(n,), (1, n), *([blocks] if blocks else [])])
        _check_shape("a_scale", a_scale, [*row_shapes, *((*each, 1) for each in row_shapes)])
        if a_scale.numel() == b_scale.numel() == 1:
            return "tensor", _spread(a_scale, 1), _spread(b_scale, 1)
        return "row", _spread(a_scale, m), _spread(b_scale, n)
    steps = blocks[0]
    if tuple(a_scale.shape) not in ((*rows, steps), (m, steps)):
        raise InputError(
            f"a_scale has shape {tuple(a_scale.shape)}; beside B's block scales, "
            f"give one for each row and {SCALE_BLOCK} of K: {(*rows, steps)}"
        )
    return "block", a_scale.reshape(m, steps).contiguous(), b_scale.contiguous()


def check_quantizing(a: Tensor, b: Tensor, a_scale: object, b_scale: object, asked: object) -> None:
    """What `quantize_input` needs. The rest is checked once A is quantized."""
    if asked is not True:
        raise InputError(f"quantize_input is {asked!r}; give True or False")
    if not (isinstance(a, Tensor) and a.dim() and DTYPE_NAMES.get(a.dtype) in _WIDE):
        raise InputError("quantize_input takes an `a` of fp32, bf16 or fp16, with an axis of K")
    if a_scale is not None:
        raise InputError("quantize_input works out a_scale; give None for it")
    if not (isinstance(b, Tensor) and b.dim() == 2 and DTYPE_NAMES.get(b.dtype) in _FP8):
        raise InputError("quantize_input takes a `b` that is one matrix of fp8")
    if not (isinstance(b_scale, Tensor) and tuple(b_scale.shape) == scale_blocks(b)):
        raise InputError(f"quantize_input takes block scales; give a b_scale of {scale_blocks(b)}")


def _out_dtype_name(out_dtype: object) -> str:
    name = DTYPE_NAMES.get(out_dtype, "") if isinstance(out_dtype, torch.dtype) else ""
    return name if name in OUTPUT_DTYPES else parse_dtype(out_dtype, OUTPUT_DTYPES)


def _check_operands(a: Tensor, b: Tensor, given: Extras) -> None:
    bias, a_scale, b_scale = given
    named = (("a", a), ("b", b), ("a_scale", a_scale), ("b_scale", b_scale), ("bias", bias))
    for name, tensor in named:
        if tensor is None and name not in ("a", "b"):
            continue
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != a.device:
            raise InputError(f"{name} is on {tensor.device}, but a is on {a.device}")
    if a.dtype != b.dtype or DTYPE_NAMES.get(a.dtype) not in _QUANTIZED:
        raise InputError(
            f"a and b are {a.dtype} and {b.dtype}; give both as torch.float8_e4m3fn, both as "
            "torch.float8_e4m3fnuz or both as torch.int8, ask to quantize_input, "
            "or use cubek.matmul"
        )
    if not can_multiply(a.shape, b.shape):
        raise InputError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    if (a_scale is None) != (b_scale is None):
        raise InputError("give both a_scale and b_scale, or neither")


def _check_shape(name: str, scale: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if scale.numel() != 1 and tuple(scale.shape) not in shapes:
        choices = " or ".join(map(str, dict.fromkeys(shapes)))
        raise InputError(f"{name} has shape {tuple(scale.shape)}; give one element, or {choices}")


def _spread(scale: Tensor, count: int) -> Tensor:
    """`count` contiguous elements, repeating the scale's own if it has fewer."""
    flat = scale if scale.dim() == 1 else scale.reshape(-1)
    own = flat.shape[0]
    return flat.contiguous() if own == count else flat.repeat(count // own)
