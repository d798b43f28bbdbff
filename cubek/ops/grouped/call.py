"""`cubek.grouped_matmul`, and torch's own call of it as the hooks read it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from cubek.core.errors import InputError
from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.problem import Problem
from cubek.kernels.launch import Launch
from cubek.ops.grouped import eager, plans, traced, vendor
from cubek.ops.matmul import call as of_matmul
from cubek.ops.matmul.packed import INPUTS
from cubek.ops.matmul.weights import PackedWeight
from cubek.runtime.compile.operators import are_plain, strategy_text
from cubek.runtime.dispatch import guards
from cubek.runtime.dispatch.coverage import Sketch
from cubek.runtime.dispatch.planner import Plan, Planner, Strategy


def grouped_matmul(
    a: Tensor,
    b: Tensor | PackedWeight,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: Strategy = None,
) -> Tensor:
    """`F.grouped_mm(a, b, offs=offs)`, by the kernel that won this call's problem.

    `b` may be a QuantizedWeight of shape [groups, N, K], which stands for its transpose.
    `strategy` is as for `matmul`.
    """
    if not (isinstance(a, Tensor) and isinstance(b, Tensor | PackedWeight)):
        raise InputError("a must be a tensor, and b a tensor or a QuantizedWeight")
    if bias is not None or out_dtype not in (None, a.dtype):
        if isinstance(b, PackedWeight):
            raise InputError("a quantized b takes no bias and no out_dtype; leave them out")
        return functional.grouped_mm(a, b, offs=offs, bias=bias, out_dtype=out_dtype)
    if fault := _fault(a, b, offs):
        raise InputError(fault)
    if isinstance(b, Tensor) and a.dim() == 3:
        if offs is None:
            with torch.autocast(a.device.type, enabled=False):
                return of_matmul.matmul(a, b, strategy)
        return product(b.t(), a.mT, offs, strategy).t().contiguous()
    assert offs is not None
    return product(a, b, offs, strategy)


def product(a: Tensor, b: Tensor | PackedWeight, offs: Tensor, strategy: Strategy) -> Tensor:
    """Of checked operands."""
    tensors = (a, b, offs) if isinstance(b, Tensor) else (a, offs)
    if is_dynamo_compiling():
        has_operator = are_plain(*tensors)
    elif torch.compiler.is_exporting() or a.is_meta:  # torch works out shapes only for 16 bits
        has_operator = True
    else:
        why = guards.obstacle(*tensors)
        is_served = why in (None, guards.AUTOCAST, guards.HARMLESS_MODE)
        has_operator = is_served and bool(guards.gradients_wanted(*tensors))
        if not has_operator:
            return eager.grouped_matmul(a, b, offs, strategy)
    if has_operator:
        return traced.grouped_matmul(a, b, offs, strategy_text(strategy))
    return eager.by_torch(a, b, offs)


def _fault(a: Tensor, b: Tensor | PackedWeight, offs: Any) -> str | None:
    is_packed = isinstance(b, PackedWeight)
    axes, depth = (a.dim(), len(b.shape)), b.shape[-1 if is_packed else -2 :][:1]
    if axes not in (((2, 3),) if is_packed else ((2, 3), (2, 2), (3, 2), (3, 3))):
        wanted = "a matrix and a stack" if is_packed else "matrices, or stacks of them"
        return f"{_shapes(a, b)}; give {wanted}"
    if a.shape[-1] != depth[0] or (axes == (3, 3) and a.shape[0] != b.shape[0]):
        return f"{_shapes(a, b)}, which cannot be multiplied"
    if a.dtype not in INPUTS or not (is_packed or a.dtype == b.dtype):
        return f"a is {a.dtype} and b {b.dtype}; give both as float32, bfloat16 or float16"
    if a.device != b.device:
        return f"a is on {a.device}, but b is on {b.device}; move one with `to`"
    if axes == (3, 3):
        return None if offs is None else "two stacks have a group for each matrix; leave offs out"
    if not (isinstance(offs, Tensor) and offs.dtype == torch.int32 and offs.dim() == 1):
        return "offs must be an int32 vector of where each group ends"
    if offs.device != a.device:
        return f"offs is on {offs.device}, but a is on {a.device}; move it with `to`"
    if 3 in axes and offs.shape[0] != (groups := (a if axes[0] == 3 else b).shape[0]):
        return f"offs has {offs.shape[0]} ends, but there are {groups} groups; give one for each"
    return None


def _shapes(a: Tensor, b: Tensor | PackedWeight) -> str:
    return f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}"


class _TorchCall(NamedTuple):
    a: Tensor
    b: Tensor
    offs: Tensor

    def problems(self, on_gpu: bool) -> list[Problem]:
        problem = eager.problem_of(*self, on_gpu)
        return [problem] if problem else []

    def plan(self, planner: Planner, out: None) -> tuple[Launch | None, list[Plan]]:
        if self.b.shape[-1] * self.b.element_size() % FULL_ALIGN_BYTES:
            return None, []  # torch's result has gaps
        return eager.plan_product(planner, *self, None, False)


def _read(a: Tensor, b: Tensor, offs: Any = None, *rest: Any, **named: Any) -> Any:
    has_more = any(each not in (None, a.dtype) for each in (*rest[1:], named.get("out_dtype")))
    if has_more or any(each is not None for each in (*rest[:1], named.get("bias"))):
        return "a grouped product with a bias or another result type"
    if _fault(a, b, offs) or not (vendor.is_aligned(a) and vendor.is_aligned(b)):
        return None
    return _TorchCall(a, b, offs) if a.dim() == 2 else "a grouped product whose A is a stack"


def operators_for(problem: Problem) -> tuple[str, ...]:
    return tuple(READERS)


def layer_sketches(layer: Any) -> list[Sketch]:
    return []


READERS, RULES = {"_grouped_mm": _read}, plans.RULES
ROUTES: dict[Any, Any] = {}
LAYERS: dict[Any, Any] = {}
KEEPERS = ()
