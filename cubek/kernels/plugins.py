"""Microkernels that other packages register, each wrapped as a matmul strategy."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.codec import text_digest
from cubek.core.errors import Cause, CubekWarning, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.operand import Geometry
from cubek.core.routine import Candidate, Routine, refuse
from cubek.core.tiling import Size, TilingScheme, ceil_div
from cubek.kernels import definitions
from cubek.kernels.launch import Launch
from cubek.ops.matmul.problem import MatmulProblem

if TYPE_CHECKING:
    from torch import Tensor

GROUP = "cubek.microkernels"
PREFIX = "plugin_"

_MEMBERS = ("DECLINE", "DEVICE_KIND", "best", "cube_space", "launch")
_ONE = Size(1, 1, 1)


class PluginRoutine(Routine[MatmulProblem, Any]):
    """The microkernel is a dataclass, whose fields are its blueprint's knobs."""

    op = "matmul"

    def __init__(self, name: str, microkernel: Any) -> None:
        self.name, self.microkernel = PREFIX + name, microkernel
        if not dataclasses.is_dataclass(self.microkernel):
            raise TypeError("it is not a dataclass")
        if lacking := [member for member in _MEMBERS if not hasattr(microkernel, member)]:
            raise TypeError(f"it lacks {', '.join(lacking)}")
        self.kind: str = microkernel.DEVICE_KIND
        self.digest = text_digest(repr(definitions.reached(microkernel)))

    def device_refusal(self, hardware: Hardware, problem: MatmulProblem) -> Refusal | None:
        if problem.is_fused or problem.out_dtype != problem.dtype:
            return Refusal(Cause.CALL, "a plugin runs only plain products")
        return Requirements(device_kind=self.kind).device_refusal(hardware)

    def place(self, hardware: Hardware, problem: MatmulProblem, kernel: Any) -> Iterator[Candidate]:
        space = kernel.cube_space
        blueprint = Blueprint(
            strategy=self.name,
            tiling=TilingScheme(space, _ONE, _ONE),
            knobs=dataclasses.asdict(kernel),
            requires=Requirements(
                device_kind=self.kind, dtype=problem.dtype, precision=problem.precision
            ),
        )
        cubes = problem.batch * ceil_div(problem.m, space.m) * ceil_div(problem.n, space.n)
        counts = KernelEstimate(cubes=cubes)
        kernel.estimate(problem, space, CubePlanes(1, hardware.plane_width), counts)
        multiplying_us = counts.operations / (hardware.vector_tflops * 1e6)
        moving_us = (counts.loaded_bytes + counts.stored_bytes) / (hardware.memory_gb_per_s * 1e3)
        # Through JSON, which refuses a field that a store could not hold.
        blueprint = Blueprint.from_json(blueprint.to_json())
        yield Candidate(blueprint, 1 + cubes * max(multiplying_us, moving_us))

    def _adopt(self, hardware: Hardware, problem: MatmulProblem, blueprint: Blueprint) -> Candidate:
        for each in self.survey(hardware, problem):
            if isinstance(each, Candidate) and each.blueprint.knobs == blueprint.knobs:
                return each
        raise refuse("its microkernel offers no candidate with these knobs")

    def prepare(self, problem: MatmulProblem, blueprint: Blueprint, geometry: Geometry) -> Launch:
        kernel = self.microkernel(**blueprint.knobs)
        batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
        a_strides = _strides(geometry.a_batch, geometry.a_lead, problem.a_layout)
        b_strides = _strides(geometry.b_batch, geometry.b_lead, problem.b_layout)

        def launch(
            a: "Tensor", b: "Tensor", bias: None = None, *, out: "Tensor | None" = None
        ) -> "Tensor":
            out = a.new_empty(geometry.out_shape) if out is None else out
            a, b = a.as_strided((batch, m, k), a_strides), b.as_strided((batch, k, n), b_strides)
            kernel.launch(a.detach(), b.detach(), out.view(batch, m, n))
            return out

        return launch


def _strides(batch_stride: int, lead: int, layout: str) -> tuple[int, int, int]:
    return (batch_stride, lead, 1) if layout == "row" else (batch_stride, 1, lead)


@cache
def installed() -> dict[str, PluginRoutine]:
    """By strategy name. One that cannot be loaded costs only itself."""
    routines = {}
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        try:
            routines[PREFIX + point.name] = PluginRoutine(point.name, point.load())
        except Exception as error:  # importing another package can raise anything
            message = f"the microkernel {point.name} ({point.value}) is left out: {error}"
            warnings.warn(message, CubekWarning, stacklevel=1)
    return routines


def for_hardware(hardware: Hardware) -> list[PluginRoutine]:
    return [routine for routine in installed().values() if routine.kind == hardware.kind]


def levelled(candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """`candidates`, which come by estimate, with each plugin's best made to tie with ours.

    A plugin's counts order its own candidates. They must not rule another strategy out.
    """
    bests: dict[str, float] = {}
    for each in candidates:
        bests.setdefault(each.blueprint.strategy, each.estimate_us)
    ours = [best for name, best in bests.items() if name not in installed()]
    if len(ours) in (0, len(bests)):
        return tuple(candidates)

    def scaled(each: Candidate) -> Candidate:
        if (name := each.blueprint.strategy) not in installed():
            return each
        return Candidate(each.blueprint, ours[0] * (each.estimate_us / bests[name]))

    def place(each: Candidate) -> tuple[float, bool]:
        return each.estimate_us, each.blueprint.strategy in installed()

    return tuple(sorted(map(scaled, candidates), key=place))
