"""Reading the arguments of torch's own operators as products."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.problem import Problem
from cubek.kernels.dtypes import DTYPE_NAMES, TORCH_DTYPES
from cubek.kernels.launch import Launch
from cubek.ops.matmul import reading, vendor
from cubek.ops.matmul.arguments import read_scaled, scale_blocks
from cubek.ops.matmul.plans import plan_product
from cubek.ops.matmul.problem import MatmulProblem
from cubek.ops.matmul.quantized_vendor import BLOCK_RECIPES, Extras
from cubek.ops.matmul.vendor import PLAIN, Fusion
from cubek.runtime.dispatch import guards
from cubek.runtime.dispatch.planner import Plan, Planner

_RECIPES = ([0], [0]), ([1], [1]), BLOCK_RECIPES  # of torch's ScalingType; first tensors and rows


class TorchProduct(NamedTuple):
    # From the arguments of any call like this one to a launch's operands, and those of this one.
    pick: Callable[..., tuple[Any, ...]]
    operands: tuple[Any, ...]
    fusion: Fusion = PLAIN
    whole: bool = True  # the operator does nothing that the fields above leave out

    def problems(self, on_gpu: bool) -> list[Problem]:
        a, b = self.operands[:2]
        if not (a.numel() and b.numel()):
            return []
        a, b = (
            torch.empty(each.shape, dtype=each.dtype, device="meta") if is_copied else each
            for each, is_copied in zip((a, b), reading.scattered(a, b), strict=True)
        )
        precision = vendor.precision() if on_gpu else "ieee"
        if isinstance(read := reading.describe(a, b, precision, self.fusion, True), Refusal):
            raise read
        return [read[0]]

    def plan(self, planner: Planner, out: Tensor | None) -> tuple[Launch | None, list[Plan]]:
        (a, b), pick, fusion = self.operands[:2], self.pick, self.fusion
        if not (self.whole and reading.is_product(a, b)):
            return None, []
        dtype = TORCH_DTYPES[fusion.out_dtype] if fusion.out_dtype else a.dtype
        if out is not None and not guards.can_hold(out, reading.product_shape(a, b), dtype, a):
            return None, []  # torch resizes, checks or rejects it
        copy_a, copy_b = reading.scattered(a, b)

        def dense(a: Tensor, b: Tensor, *extras: Any) -> tuple[Any, ...]:
            return a.contiguous() if copy_a else a, b.contiguous() if copy_b else b, *extras

        a, b = dense(a, b)
        launch = (plan := plan_product(planner, a, b, None, fusion)).launch
        if not plan.is_ours:
            return None, [plan]
        if copy_a or copy_b:
            return lambda *given, out=None, **_: launch(*dense(*pick(*given)), out=out), [plan]
        return lambda *given, out=None, **_: launch(*pick(*given), out=out), [plan]


class WeightProduct(NamedTuple):
    """A call on a weight that torch has packed. It is recorded, and served only as a layer's."""

    x: Tensor
    n: int
    fields: dict[str, Any]  # the problem's, which describe the weight

    def problems(self, on_gpu: bool) -> list[Problem]:
        x, n, fields = self
        if x.dtype not in DTYPE_NAMES:
            raise Refusal(Cause.DTYPE, f"our kernels do not take {x.dtype}")
        return [reading.weight_problem(x, n, on_gpu, **fields)] if x.numel() * n else []

    def plan(self, planner: Planner, out: None) -> tuple[None, list[Plan]]:
        return None, []


_Read = TorchProduct | WeightProduct | str | None


def _fits(axes: tuple[int, int], a: Tensor, b: Tensor) -> bool:
    return (a.dim(), b.dim()) == axes and a.shape[:-2] == b.shape[:-2]


def _plain(axes: tuple[int, int], a: Tensor, b: Tensor, whole: bool = True) -> _Read:
    return TorchProduct(lambda *pair: pair, (a, b), whole=whole) if _fits(axes, a, b) else None


def _accumulated(axes: tuple[int, int], _: Tensor, a: Tensor, b: Tensor, **scales: Any) -> _Read:
    return _plain(axes, a, b, whole=False)


def _added(
    axes: tuple[int, int],
    addend: Tensor,
    a: Tensor,
    b: Tensor,
    activation: str = "none",
    *,
    beta: Any = 1,
    alpha: Any = 1,
) -> _Read:
    is_row = addend.shape in (b.shape[-1:], (1, *b.shape[-1:])) and _fits(axes, a, b)
    if not (is_row and beta == alpha == 1 and (addend.dtype, addend.device) == (b.dtype, b.device)):
        return _plain(axes, a, b, whole=False)
    fusion = Fusion(True, activation)
    if addend.is_contiguous():
        return TorchProduct(lambda bias, a, b: (a, b, bias), (a, b), fusion)
    return TorchProduct(lambda bias, a, b: (a, b, bias.contiguous()), (a, b), fusion)


def _activated(
    addend: Tensor, a: Tensor, b: Tensor, use_gelu: bool = False, **scales: Any
) -> _Read:
    product = _added((2, 2), addend, a, b, "gelu" if use_gelu else "relu", **scales)
    if use_gelu and a.is_cuda and isinstance(product, TorchProduct) and product.whole:
        # cuBLASLt's is the tanh approximation, and ours is exact.
        return product._replace(fusion=Fusion(True), whole=False)
    return product


def _quantized(translate: Callable[..., Any], *arguments: Any) -> _Read:
    """`translate` gives `read_scaled`'s arguments, and whether they say all; or else a reason."""
    a, b = arguments[:2]
    if not _fits((2, 2), a, b):
        return None
    if isinstance(translated := translate(*arguments), str):
        return translated
    (extras, out_dtype, fast_accum), whole = translated
    try:
        fusion = read_scaled(a, b, extras, None, out_dtype, fast_accum)[2]
    except InputError:
        return f"our kernels do not take {a.dtype} to {out_dtype} with these scales and bias"

    def pick(a: Tensor, b: Tensor, *rest: Any) -> tuple[Any, ...]:
        given = translate(a, b, *rest)[0][0]
        return a, b, *read_scaled(a, b, given, None, out_dtype, fast_accum)[1]

    return TorchProduct(pick, (a, b), fusion, whole)


def _int_mm(a: Tensor, b: Tensor) -> Any:
    return (Extras(), torch.int32, False), True


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Any:
    return (
        Extras(bias, a_scale, b_scale),
        out_dtype or a.dtype,
        use_fast_accum,
    ), result_scale is None


def _scaled_mm_v2(a: Tensor, b: Tensor, *arguments: Any) -> Any:
    # The rest, which torch leaves out at their defaults: contraction_dim and use_fast_accum.
    a_scales, a_recipe, _, b_scales, b_recipe, _, bias, out_dtype, *rest = arguments
    if (a_recipe, b_recipe) not in _RECIPES or (rest and rest[0]) or not (a_scales and b_scales):
        return "our kernels take scales of tensors, of rows, or of 1x128 by 128x128 blocks"
    b_scale = b_scales[0]
    if b_recipe == BLOCK_RECIPES[1] and b_scale.dim() == 2 and (blocks := scale_blocks(b)):
        b_scale = b_scale[: blocks[0]]  # torch has them padded
    return _scaled_mm(a, b, a_scales[0], b_scale, bias, None, out_dtype, *rest[1:])


def _int8_weight(x: Tensor, weight: Tensor, scales: Tensor) -> _Read:
    fields = {"weight_format": "int8"}
    return WeightProduct(x, len(weight), fields) if x.dim() == weight.dim() == 2 else None


def _int4_weight(x: Tensor, weight: Tensor, group_size: int, scales_and_zeros: Tensor) -> _Read:
    """Each back end packs the weight in its own shape, but has [groups, N, 2] beside it."""
    if (x.dim(), scales_and_zeros.dim()) != (2, 3):
        return None
    fields = {"weight_format": "int4", "group_size": group_size, "zero_points": True}
    return WeightProduct(x, scales_and_zeros.shape[1], fields)


def _with_out(**readers: Callable[..., _Read]) -> dict[str, Callable[..., _Read]]:
    return readers | {f"{name}.out": reader for name, reader in readers.items()}


_ACTIVATED = _with_out(_addmm_activation=_activated)
_BY_EPILOGUE = {
    "none": _with_out(mm=partial(_plain, (2, 2)), bmm=partial(_plain, (3, 3)))
    | _with_out(mv=partial(_plain, (2, 1)), dot=partial(_plain, (1, 1))),
    "bias": _with_out(addmm=partial(_added, (2, 2)), baddbmm=partial(_added, (3, 3))),
    "bias_relu": _ACTIVATED,
    "bias_gelu": _ACTIVATED,
}
_QUANTIZED = _with_out(
    _int_mm=partial(_quantized, _int_mm),
    _scaled_mm=partial(_quantized, _scaled_mm),
    _scaled_mm_v2=partial(_quantized, _scaled_mm_v2),
)
READERS = {
    **{name: read for readers in _BY_EPILOGUE.values() for name, read in readers.items()},
    **_QUANTIZED,
    **_with_out(addmv=partial(_accumulated, (2, 1)), addbmm=partial(_accumulated, (3, 3))),
    "_weight_int8pack_mm": _int8_weight,
    "_weight_int4pack_mm": _int4_weight,
    "_weight_int4pack_mm_for_cpu": _int4_weight,
    "addmm_": partial(_accumulated, (2, 2)),
    "addmv_": partial(_accumulated, (2, 1)),
    "baddbmm_": partial(_accumulated, (3, 3)),
}


def operators_for(problem: MatmulProblem) -> Iterable[str]:
    if problem.weight_format:
        return ()
    return _QUANTIZED if problem.in_type.is_quantized else _BY_EPILOGUE.get(problem.epilogue, ())
