"""A layer's four launches: the sort, gate and up, down, and the weighted sum."""

from dataclasses import dataclass
from math import gcd

from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.hardware import Hardware
from cubek.core.tiling import ceil_div
from cubek.kernels.gpu.constexprs import Piece
from cubek.kernels.gpu.launches import Parameter, Step, Variant, pointer_to
from cubek.kernels.gpu.planning.instructions import is_nvidia
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.gpu.launches import RaggedLaunch

_JIT = "cubek.ops.grouped.experts.gpu.jit"
_SORT, _SUM = Piece(_JIT, "sort_kernel"), Piece(_JIT, "sum_kernel")

_FEW_SLOTS = 512
# A sort's slots at a time and its planes. Each strip costs a wait, and each plane its instructions.
_SHORT_SORT, _LONG_SORT = (128, 4), (4096, 16)
_SUM_COLS, _SUM_PLANES = 1024, 4
_REGISTERS = 128


@dataclass(frozen=True)
class StripForm:
    strip: int  # the elements that a cube takes at a time
    dependent: bool  # the launch before this one may still be running


@dataclass(frozen=True)
class LayerLaunches:
    bind = Piece("cubek.ops.grouped.experts.gpu.launcher", "bind")

    sort: Step
    gate_up: RaggedLaunch
    down: RaggedLaunch
    sum: Step

    @property
    def steps(self) -> list[Step]:
        return [self.sort, self.gate_up.step, self.down.step, self.sum]

    @property
    def products(self) -> list[tuple[GpuKernel, Step]]:
        return self.gate_up.products + self.down.products


def plan_layer(
    hardware: Hardware,
    problem: ExpertsProblem,
    gate_up: RaggedLaunch,
    down: RaggedLaunch,
    dependent: bool,
) -> LayerLaunches:
    """The sort and the sum are the same code for every blueprint."""

    def variant(kernel: Piece, parameters: list[Parameter], strip: int, planes: int) -> Variant:
        options = (("launch_pdl", True),) * dependent
        form = StripForm(strip, dependent)
        # Given no limit, ptxas saves registers by waiting for one load before it starts the next.
        limit = _REGISTERS if is_nvidia(hardware) else None
        return Variant(kernel, tuple(parameters), (form,), planes, 1, limit, options)

    slots, hidden = problem.tokens * problem.top_k, problem.hidden
    sizes, counts = (slots, problem.top_k, problem.experts), [Parameter("i32")] * 3
    routing, floats = Parameter("*i32"), Parameter(pointer_to(problem.dtype), FULL_ALIGN_BYTES)
    breadth = _SHORT_SORT if slots <= _FEW_SLOTS else _LONG_SORT
    sort = variant(_SORT, [Parameter("*i64"), routing, *counts], *breadth)
    columns = Parameter("i32", gcd(hidden, FULL_ALIGN_BYTES // problem.element_bytes))
    summed = [floats, Parameter("*fp32"), routing, floats, *counts, columns]
    strips = problem.tokens * ceil_div(hidden, _SUM_COLS)
    return LayerLaunches(
        Step(sort, (problem.experts, 1, 1), sizes),
        gate_up,
        down,
        Step(variant(_SUM, summed, _SUM_COLS, _SUM_PLANES), (strips, 1, 1), (*sizes, hidden)),
    )
