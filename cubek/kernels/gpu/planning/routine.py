"""The GPU's strategies as routines: where cubes lie, and how the work is shared among them."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import ClassVar

from cubek.core.blueprint import Blueprint, Requirements, Schedule
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.mapping import CubeOrder, PlanKind
from cubek.core.microkernel import KernelEstimate
from cubek.core.routine import Candidate, Op, Routine
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.gpu.planning import cost, offering, triton_release
from cubek.kernels.gpu.planning.direct import DirectMatmul
from cubek.kernels.gpu.planning.explicit import ExplicitMatmul
from cubek.kernels.gpu.planning.kernel import (
    MAX_DEPTH,
    BlockSettings,
    GpuKernel,
    Task,
    refuse,
)
from cubek.kernels.gpu.planning.placement import FLAT, MAX_IN_LAUNCH_SPLITS, ONE_STAGE, Placement
from cubek.kernels.gpu.planning.product import GROUP_INSTRUCTIONS, group_instruction, matrix_feature
from cubek.kernels.gpu.planning.registers import placed_registers
from cubek.kernels.gpu.planning.shortlist import FEW, likeliest_first, settings_listed
from cubek.kernels.gpu.planning.specialized import SpecializedMatmul
from cubek.kernels.gpu.planning.staging import StagedMatmul
from cubek.kernels.gpu.planning.strategy import STRATEGIES, Buffering, Product, Strategy, Transport
from cubek.ops.matmul.problem import MatmulProblem

MAX_SPLITS = 256
MAX_PLACEMENT = 1024  # for a swizzle's width and a global partition's sides

_LEADERS = 3  # the blocks of a strategy on which the finer choices are varied


class GpuRoutine(Routine[Op, GpuKernel]):
    splits: ClassVar[tuple[int, ...]] = (2, 4, 8, 16, 32, 64)

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.name = strategy.name
        self._is_specialized = strategy.buffering == Buffering.SPECIALIZED
        self.microkernel = ExplicitMatmul if strategy.needs_gluon else StagedMatmul
        if self._is_specialized:
            self.microkernel = SpecializedMatmul
        elif strategy.is_direct:
            self.microkernel = DirectMatmul
        self._features = (
            ("mma_sync",) * strategy.needs_gluon
            + ("tma",) * (strategy.transport == Transport.TMA)
            + ("specialization",) * self._is_specialized
        )

    def device_refusal(self, hardware: Hardware, problem: Op) -> Refusal | None:
        item, group = self.item(problem), group_instruction(hardware)
        features = self._features + (matrix_feature(item),) * (problem.element_bytes == 1)
        if refusal := Requirements(features=features).device_refusal(hardware):
            return refusal
        if self.strategy.product == Product.CMMA and group is None:
            twin = self.name.removesuffix("cmma") + "mma"
            return Refusal(
                Cause.FEATURE,
                f"mma.sync is the widest instruction of {hardware.name}, so it is {twin}",
            )
        is_ring = self.strategy.needs_gluon and not self._is_specialized
        if self.strategy.product == Product.CMMA and is_ring and group != "wgmma":
            return Refusal(
                Cause.FEATURE, f"it is written for wgmma, and {hardware.name} has {group}"
            )
        if (self.strategy.product, group, problem.dtype) == (Product.CMMA, "tcgen05", "int8") and (
            refusal := triton_release.refusal("int8 tcgen05", triton_release.HAS_INT8_TCGEN05)
        ):
            return refusal
        return Requirements(align_bytes=item.align_bytes).refusal(item.problem, hardware)

    def survey(self, hardware: Hardware, problem: Op) -> Iterator[Candidate | Refusal]:
        every = self.microkernel.settings(hardware)
        return self._survey(hardware, problem, every, len(every))

    def shortlist(self, hardware: Hardware, problem: Op) -> Iterator[Candidate | Refusal]:
        every, item = tuple(self.microkernel.settings(hardware)), self.item(problem)
        if not self.strategy.is_direct:
            every = likeliest_first(hardware, item, every)
        return self._survey(hardware, problem, every, settings_listed(hardware, item))

    def _survey(
        self, hardware: Hardware, problem: Op, every: Sequence[BlockSettings], breadth: int
    ) -> Iterator[Candidate | Refusal]:
        """Until `breadth` settings have given candidates. Variations on the best few follow."""
        if refusal := self.refusal(hardware, problem):
            yield refusal
            return
        found: list[Candidate] = []
        productive = 0
        for settings in every:
            outcomes = list(self.survey_at(hardware, problem, settings))
            yield from outcomes
            found += (made := [each for each in outcomes if isinstance(each, Candidate)])
            if (productive := productive + bool(made)) == breadth:
                break
        if breadth > FEW:
            for leader in _leaders(found):
                yield from self._variations(hardware, problem, leader)

    def _variations(
        self, hardware: Hardware, problem: Op, blueprint: Blueprint
    ) -> Iterator[Candidate | Refusal]:
        kernel = self.microkernel.read(hardware, self.item(problem), blueprint)
        assert not isinstance(kernel, Refusal)
        usual = Placement.of(blueprint)
        counts = self.count(hardware, kernel, usual)
        varied = [(kernel, each) for each in offering.variations(hardware, kernel, usual, counts)]
        for its, placement in (*varied, *((each, usual) for each in kernel.variations(hardware))):
            if self._placement_fault(hardware, its, placement):
                continue
            if not cost.spills(hardware, counts := self.count(hardware, its, placement)):
                candidate = self.candidate(hardware, its, placement, counts)
                yield candidate.blueprint.refusal(problem, hardware) or candidate

    def place(self, hardware: Hardware, problem: Op, kernel: GpuKernel) -> Iterator[Candidate]:
        if kernel.narrows_copies:  # fewer planes, or a deeper stage, would copy whole vectors
            return
        whole = offering.whole_stages(self.strategy)
        plain = self.count(hardware, kernel, whole)
        if plain.shared_bytes > hardware.shared_bytes or cost.spills(hardware, plain):
            return
        twin = None
        for placement in offering.placements(hardware, problem, kernel, plain, self.splits):
            counts = plain if placement is whole else self.count(hardware, kernel, placement)
            if counts.shared_bytes <= hardware.shared_bytes and not cost.spills(hardware, counts):
                yield (made := self.candidate(hardware, kernel, placement, counts, twin))
                twin = made.blueprint

    def _adopt(self, hardware: Hardware, problem: Op, blueprint: Blueprint) -> Candidate | Refusal:
        if blueprint.tiling is None:
            return refuse("needs a tiling")
        kernel = self.microkernel.read(hardware, self.item(problem), blueprint)
        if isinstance(kernel, Refusal):
            return kernel
        placement = Placement.of(blueprint)
        settled, knobs = kernel.tiling(placement.global_partition), kernel.knobs | placement.knobs
        least = 1 if self.strategy.buffering == Buffering.SIMPLE else 2
        most = MAX_DEPTH if self.strategy.is_deep else least
        if settled != blueprint.tiling:
            return refuse(
                f"this block can only be shared out as tile {settled.tile}, partition "
                f"{settled.partition} and stage {settled.stage}"
            )
        if not least <= kernel.depth <= most:
            return refuse(f"pipeline_depth must be from {least} to {most}")
        if blueprint.knobs != knobs:
            name = min(name for name, _ in blueprint.knobs.items() ^ knobs.items())
            known = kernel.KNOBS | Placement.KNOBS
            if name in known:
                given = reprlib.repr(blueprint.knobs.get(name))
                return refuse(
                    f"the knob {name} cannot be {given}; use {known[name]}, or leave it out"
                )
            return refuse(f"its knobs are: {', '.join(known)}")
        if fault := self._placement_fault(hardware, kernel, placement):
            return refuse(fault)
        return self.candidate(hardware, kernel, placement)

    def _placement_fault(
        self, hardware: Hardware, kernel: GpuKernel, placement: Placement
    ) -> str | None:
        stages, plan, splits = placement.global_partition, placement.count_plan, placement.split_k
        is_flat = (stages, plan) == (ONE_STAGE, FLAT)
        faults = {
            f"split_k may be at most {MAX_SPLITS}": splits > MAX_SPLITS,
            f"a swizzle's width and a global partition's sides may be at most {MAX_PLACEMENT}": (
                max(placement.order.width, stages.m, stages.n, stages.batches) > MAX_PLACEMENT
            ),
            "the from_problem plan ignores the order; use row_major, or another plan": (
                plan.kind == PlanKind.FROM_PROBLEM and placement.order != CubeOrder()
            ),
            f"a {placement.schedule} schedule shares out the work itself: it needs the flattened "
            "plan, and no global partition or split_k": placement.schedule != Schedule.TILED
            and not (is_flat and splits == 1),
            f"a reduction in the launch needs a split_k of 2 to {MAX_IN_LAUNCH_SPLITS} that is not "
            "atomic, the flattened plan, and no global partition": placement.in_launch
            and not (is_flat and 1 < splits <= MAX_IN_LAUNCH_SPLITS and not placement.atomic),
            "a reduction in the launch needs an NVIDIA card": placement.in_launch
            and not offering.is_nvidia(hardware),
            "a dependent launch needs sm_90 or later": placement.dependent_launch
            and not offering.launches_dependents(hardware),
        }
        named = (reason for reason, found in faults.items() if found)
        return next(named, None) or kernel.placement_fault(placement)

    def count(self, hardware: Hardware, kernel: GpuKernel, placement: Placement) -> KernelEstimate:
        """The counts of a launch, as if each stage and split had a cube of its own."""
        problem, block, splits = kernel.task.problem, kernel.block, placement.split_k
        space = Size(min(problem.m, block.m), min(problem.n, block.n), ceil_div(problem.k, splits))
        outputs = problem.batch * problem.m * problem.n
        span = kernel.span.m  # a cluster is launched whole, even where it overhangs
        down = ceil_div(problem.m, span) * (span // block.m)
        counts = KernelEstimate(
            cubes=down * ceil_div(problem.n, block.n) * problem.batch * splits,
            threads=kernel.threads,
            multiplying_threads=kernel.multiplying_threads,
            shared_bytes=kernel.shared_bytes(placement.several_stages),
            minimum_bytes=problem.operand_bytes,
            stored_bytes=space.m * space.n * (4 if splits > 1 else problem.out_type.size_bytes),
            atomics=space.m * space.n * placement.atomic,
            starts_early=placement.dependent_launch,
        )
        kernel.estimate(kernel.task, space, kernel.planes, counts)
        counts.writes_overlap |= placement.tma_store
        counts.registers = placed_registers(kernel, placement, counts)
        if placement.in_launch:
            counts.gathered_bytes = counts.stored_bytes * splits
        elif splits > 1:
            counts.launches += 1 + placement.atomic
            counts.reduced_bytes = 4 * outputs * (1 if placement.atomic else splits)
        if placement.schedule != Schedule.TILED:
            counts.resident_cubes = hardware.workers * placement.cubes_per_sm
        if placement.schedule == Schedule.STREAM_K:
            counts.launches += 1
            counts.balanced = True
            parts = min(2 * counts.resident_cubes, counts.resident_cubes + counts.cubes)
            counts.reduced_bytes = 4 * space.m * space.n * parts
        return counts

    def candidate(
        self,
        hardware: Hardware,
        kernel: GpuKernel,
        placement: Placement,
        counts: KernelEstimate | None = None,
        twin: Blueprint | None = None,
    ) -> Candidate:
        """`twin` is this kernel's, on the same stages. Sharing its parts shortens a listing."""
        counts = counts or self.count(hardware, kernel, placement)
        if twin and twin.requires.shared_bytes == counts.shared_bytes:
            requires = twin.requires
        else:
            requires = self.requirements(kernel, counts.shared_bytes)
        if requires.boxed_output != placement.tma_store:
            requires = replace(requires, boxed_output=placement.tma_store)
        blueprint = Blueprint(
            op=self.op,
            strategy=self.name,
            tiling=twin.tiling if twin else kernel.tiling(placement.global_partition),
            order=placement.order,
            count_plan=placement.count_plan,
            pipeline_depth=kernel.depth,
            split_k=placement.split_k,
            atomic=placement.atomic,
            schedule=placement.schedule,
            cubes_per_sm=placement.cubes_per_sm,
            compiler_picks=kernel.COMPILER_PICKS,
            knobs=kernel.knobs | placement.knobs,
            requires=requires,
        )
        return Candidate(blueprint, cost.time_us(hardware, kernel.task.problem, counts))

    def requirements(self, kernel: GpuKernel, shared_bytes: int) -> Requirements:
        item, instruction, needs = kernel.task, kernel.instruction, kernel.needs
        dtype, group = item.problem.dtype, (instruction,) * (instruction in GROUP_INSTRUCTIONS)
        return replace(
            needs,
            device_kind="gpu",
            features=self._features + needs.features + group,
            dtype=dtype,
            precision="tf32" if dtype == "fp32" and instruction != "unit" else None,
            align_bytes=max(item.align_bytes, needs.align_bytes),
            shared_bytes=shared_bytes,
            threads=kernel.threads,
        )


def _leaders(candidates: list[Candidate]) -> list[Blueprint]:
    """The best of each of a few stages, the best that splits K, and the best with no cluster."""
    ranked = [each.blueprint for each in sorted(candidates, key=attrgetter("estimate_us"))]
    by_stage: dict[object, Blueprint] = {}
    for blueprint in ranked:
        by_stage.setdefault(blueprint.tiling, blueprint)
        if len(by_stage) == _LEADERS:
            break
    split = islice((each for each in ranked if each.split_k > 1), 1)
    alone = islice((each for each in ranked if "cluster" not in each.knobs), 1)
    return list(dict.fromkeys([*by_stage.values(), *split, *alone]))


class GpuMatmul(GpuRoutine[MatmulProblem]):
    op = "matmul"

    def item(self, problem: MatmulProblem) -> Task:
        return Task(self.strategy, problem)


GPU_ROUTINES = {name: GpuMatmul(strategy) for name, strategy in STRATEGIES.items()}
