"""A layer's GPU strategies. Each of its products is planned as a grouped one, and then paired.

A blueprint's own fields are the first product's. The second's are knobs that start with `down_`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from heapq import nsmallest
from itertools import product
from operator import attrgetter
from typing import Self

from cubek.core.blueprint import Blueprint, Requirements, Schedule
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.operand import Geometry
from cubek.core.routine import Candidate, Routine, accepted, refuse
from cubek.core.tiling import Level, Size
from cubek.kernels.gpu.constexprs import OperandForm
from cubek.kernels.gpu.planning import cost
from cubek.kernels.gpu.planning.kernel import (
    MAX_DEPTH,
    PLANE_COUNTS,
    BlockSettings,
    GpuKernel,
    Task,
)
from cubek.kernels.gpu.planning.placement import FLAT, ONE_STAGE, Knobs, Placement, whole_stages
from cubek.kernels.gpu.planning.product import BLOCK_SIDES, StageProduct
from cubek.kernels.gpu.planning.strategy import Strategy, Transport
from cubek.ops.grouped.experts.gpu.launches import LayerLaunches, plan_layer
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.gpu.launches import Fusion
from cubek.ops.grouped.gpu.routine import PIPELINED, TMA, GpuGrouped, RaggedMatmul
from cubek.ops.grouped.gpu.routine import ROUTINES as GROUPED
from cubek.ops.grouped.problem import GroupedProblem

_DOWN = "down_"
_EARLY = "dependent_launch"  # the one knob that holds for all four launches
# Of one product with one transport: the choices that are paired from each block, likeliest first.
_PAIRED = (3,) * 5 + (2,) * 4 + (1,) * 7
_LEADERS = 2  # the pairs that are also offered with launches that do not overlap
_NUMBERS = dict.fromkeys("mnk", BLOCK_SIDES) | {
    "planes": PLANE_COUNTS,
    "depth": tuple(range(2, MAX_DEPTH + 1)),
    "cubes_per_sm": tuple(range(9)),  # 0 for a cube to each stage
}


@dataclass(frozen=True)
class GatheredMatmul(RaggedMatmul):
    """TMA cannot gather, so A comes by pointers however B does."""

    @property
    def by_pointers(self) -> bool:
        return True

    def loads_per_step(self, threads: int) -> float:
        of_a = self.block.m / self.widths["a"] * self.block.k / threads
        return super().loads_per_step(threads) or of_a

    @property
    def narrows_copies(self) -> bool:
        is_boxed = self.task.strategy.transport == Transport.TMA
        return self.loads_per_step(self.threads) < 1 if is_boxed else super().narrows_copies

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        # With two stages, Triton may fence the first box, and then not the wait for A's first copy.
        # The audit would refuse that. A decoded weight brings a fence of its own.
        may_race = item.strategy.transport == Transport.TMA and not item.codes
        for kernel in super().candidates(hardware, item, settings):
            if not (may_race and (kernel.instruction, kernel.depth) == ("tcgen05", 2)):
                yield kernel

    def operand_forms(self, wide: bool) -> tuple[OperandForm, OperandForm]:
        lhs, rhs = super().operand_forms(wide)
        is_ragged = self.task.problem.k % self.block.k != 0
        return replace(lhs, transport=Transport.ANY.value, ragged_cols=is_ragged), rhs


@lru_cache(maxsize=256)
def _products(layer: ExpertsProblem) -> tuple[GroupedProblem, GroupedProblem]:
    names = ("b_layout", "skew", "precision", "weight_format", "group_size", "zero_points")
    fields = {name: getattr(layer, name) for name in names}
    rows, hidden, inner = layer.tokens * layer.top_k, layer.hidden, layer.intermediate
    return (
        GroupedProblem(rows, 2 * inner, hidden, layer.experts, layer.dtype, **fields),
        GroupedProblem(rows, hidden, inner, layer.experts, layer.dtype, **fields),
    )


def _is_worth_pairing(routine: GpuGrouped, layer: ExpertsProblem, blueprint: Blueprint) -> bool:
    usual, placement = whole_stages(routine.strategy), Placement.of(blueprint)
    if (placement.order, placement.dependent_launch) != (usual.order, usual.dependent_launch):
        return False
    if "waves_per_eu" in blueprint.knobs:  # its twins would take a block's few places, and spill
        return False
    # As wgmma's first operand, a box of both halves would be reshaped in registers.
    in_halves = routine.microkernel is GatheredMatmul and not (
        layer.interleaved or layer.is_laid_out
    )
    if in_halves and {"tma", "wgmma", "swapped"} <= {
        *blueprint.requires.features,
        *blueprint.knobs,
    }:
        return False
    return not layer.unmet(blueprint.requires)  # which asks either one's alignment of both


@lru_cache(maxsize=16)
def _likeliest(
    routine: GpuGrouped, hardware: Hardware, layer: ExpertsProblem, which: int
) -> list[Candidate]:
    """The best few of each of the best few blocks, since an estimate is often wrong by a block."""
    problem, by_block = _products(layer)[which], defaultdict(list)
    listed = (each for each in routine.shortlist(hardware, problem) if isinstance(each, Candidate))
    for candidate in sorted(dict.fromkeys(listed), key=attrgetter("estimate_us")):
        if (blueprint := candidate.blueprint).tiling and _is_worth_pairing(
            routine, layer, blueprint
        ):
            by_block[blueprint.tiling.elements(Level.STAGE)].append(blueprint)
    early: Knobs = {_EARLY: True} if "tma" in hardware.features else {}
    return [
        accepted(routine.force(hardware, problem, replace(each, knobs=each.knobs | early)))
        for blueprints, count in zip(by_block.values(), _PAIRED, strict=False)
        for each in blueprints[:count]
    ]


def _as_knobs(hardware: Hardware, down: Blueprint) -> Knobs:
    assert down.tiling is not None
    knobs: Knobs = {
        **vars(down.tiling.elements(Level.STAGE)),
        "planes": down.requires.threads // hardware.plane_width,
        "depth": down.pipeline_depth,
        "cubes_per_sm": down.cubes_per_sm * (down.schedule == Schedule.PERSISTENT),
        "tma": down.strategy == TMA.name,
        **down.knobs,
    }
    return {_DOWN + name: value for name, value in knobs.items() if name != _EARLY}


def _from_knobs(hardware: Hardware, problem: GroupedProblem, given: Knobs) -> Blueprint:
    """The second product's blueprint, which its routine has yet to accept."""
    knobs = {name.removeprefix(_DOWN): v for name, v in given.items() if name.startswith(_DOWN)}
    for name, allowed in _NUMBERS.items():
        if type(knobs.get(name)) is not int or knobs[name] not in allowed:
            raise refuse(f"the knob {_DOWN}{name} must be one of {allowed}")
    if type(is_boxed := knobs.pop("tma", None)) is not bool or _EARLY in knobs:
        raise refuse(f"the knob {_DOWN}tma must be true or false, and {_EARLY} takes no prefix")
    m, n, k, planes, depth, staying = (int(knobs.pop(name)) for name in _NUMBERS)
    routine = GROUPED[(TMA if is_boxed else PIPELINED).name]
    share = StageProduct.swapping if knobs.get("swapped") is True else StageProduct.of
    stage = accepted(share(hardware, routine.item(problem), BlockSettings(Size(m, n, k), planes)))
    return Blueprint(
        op=routine.op,
        strategy=routine.name,
        tiling=stage.tiling(ONE_STAGE),
        order=Placement().order,
        count_plan=FLAT,
        pipeline_depth=depth,
        schedule=Schedule.PERSISTENT if staying else Schedule.TILED,
        cubes_per_sm=staying or 1,
        knobs=knobs | {name: value for name, value in given.items() if name == _EARLY},
    )


@lru_cache(maxsize=1024)
def _both(first: Requirements, second: Requirements) -> Requirements:
    return replace(
        first,
        features=tuple(dict.fromkeys(first.features + second.features)),
        precision=first.precision or second.precision,
        align_bytes=max(first.align_bytes, second.align_bytes),
        shared_bytes=max(first.shared_bytes, second.shared_bytes),
    )


class GpuExperts(Routine[ExpertsProblem, GpuKernel]):
    """Its name says how the first product's weights are loaded."""

    op = "experts"
    microkernel = GatheredMatmul

    def __init__(self, name: str, first: Strategy) -> None:
        self.name, self._first = name, GpuGrouped(replace(first, name=name), GatheredMatmul)
        self.axes = self._first.axes

    def item(self, problem: ExpertsProblem) -> Task:
        return self._first.item(_products(problem)[0])

    def device_refusal(self, hardware: Hardware, problem: ExpertsProblem) -> Refusal | None:
        is_boxed = self._first.strategy.transport == Transport.TMA
        if is_boxed and problem.b_layout == "row" and not problem.interleaved:
            return Refusal(Cause.LAYOUT, "no box holds both halves of a row-major weight")
        first, second = (self._first.device_refusal(hardware, each) for each in _products(problem))
        return first or second

    def survey(self, hardware: Hardware, problem: ExpertsProblem) -> Iterator[Candidate | Refusal]:
        if refusal := self.refusal(hardware, problem):
            yield refusal
            return
        found = self._offered(hardware, problem, _likeliest(self._first, hardware, problem, 0))
        yield from found
        for leader in nsmallest(_LEADERS, found, key=attrgetter("estimate_us")):
            knobs = {name: v for name, v in leader.blueprint.knobs.items() if name != _EARLY}
            yield self.force(hardware, problem, replace(leader.blueprint, knobs=knobs))

    def place(
        self, hardware: Hardware, problem: ExpertsProblem, kernel: GpuKernel
    ) -> list[Candidate]:
        firsts = self._first.place(hardware, _products(problem)[0], kernel)
        return self._offered(hardware, problem, firsts)

    def _offered(
        self, hardware: Hardware, problem: ExpertsProblem, firsts: Iterable[Candidate]
    ) -> list[Candidate]:
        downs = [each for its in GROUPED.values() for each in _likeliest(its, hardware, problem, 1)]
        return list(self._paired(hardware, problem, firsts, downs))

    def _paired(
        self,
        hardware: Hardware,
        problem: ExpertsProblem,
        firsts: Iterable[Candidate],
        downs: Iterable[Candidate],
    ) -> Iterator[Candidate]:
        summed = (problem.top_k + 1) * problem.result.size_bytes
        others_us = 2 * cost.FITTED.launch_us + summed / (hardware.memory_gb_per_s * 1e3)
        seconds = [(each, _as_knobs(hardware, each.blueprint)) for each in downs]
        for first, (down, knobs) in product(firsts, seconds):
            own = first.blueprint
            requires = _both(own.requires, down.blueprint.requires)
            blueprint = replace(own, op=self.op, knobs=own.knobs | knobs, requires=requires)
            yield Candidate(blueprint, first.estimate_us + down.estimate_us + others_us)

    def _parts(
        self, hardware: Hardware, problem: ExpertsProblem, blueprint: Blueprint
    ) -> tuple[Blueprint, Blueprint]:
        knobs = {name: v for name, v in blueprint.knobs.items() if not name.startswith(_DOWN)}
        first = replace(blueprint, op=self._first.op, knobs=knobs)
        return first, _from_knobs(hardware, _products(problem)[1], blueprint.knobs)

    def _adopt(
        self, hardware: Hardware, problem: ExpertsProblem, blueprint: Blueprint
    ) -> Candidate:
        sizes, (own, other) = _products(problem), self._parts(hardware, problem, blueprint)
        first = accepted(self._first.force(hardware, sizes[0], own))
        if isinstance(down := GROUPED[other.strategy].force(hardware, sizes[1], other), Refusal):
            raise Refusal(down.cause, f"in its second product, {down}")
        return next(self._paired(hardware, problem, [first], [down]))

    def plan(
        self, hardware: Hardware, problem: ExpertsProblem, blueprint: Blueprint, geometry: Geometry
    ) -> LayerLaunches:
        sizes, (own, other) = _products(problem), self._parts(hardware, problem, blueprint)
        gated = Fusion(problem.has_bias, problem.activation, problem.interleaved)
        return plan_layer(
            hardware,
            problem,
            self._first.plan(hardware, sizes[0], own, geometry, gated),
            GROUPED[other.strategy].plan(hardware, sizes[1], other, geometry, Fusion(gated.bias)),
            _EARLY in blueprint.knobs,
        )


ROUTINES = {
    name: GpuExperts(name, first)
    for name, first in (("experts_pipelined", PIPELINED), ("experts_tma", TMA))
}
