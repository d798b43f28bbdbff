"""The GPU's strategies as routines: where cubes lie, and how the work is shared among them."""

import reprlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import ClassVar

from cubek.core.blueprint import Blueprint, Requirements, Schedule
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.operand import Geometry
from cubek.core.routine import Candidate, Op, Routine, refuse
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.gpu.launches import Binding, Plan, plan_product
from cubek.kernels.gpu.planning import cost, triton_release
from cubek.kernels.gpu.planning.direct import DirectMatmul
from cubek.kernels.gpu.planning.explicit import ExplicitMatmul
from cubek.kernels.gpu.planning.instructions import GROUP_INSTRUCTIONS, group_instruction
from cubek.kernels.gpu.planning.kernel import MAX_DEPTH, BlockSettings, GpuKernel, Task
from cubek.kernels.gpu.planning.placement import (
    Placement,
    placed_registers,
    placements,
    variations,
    whole_stages,
)
from cubek.kernels.gpu.planning.shortlist import FEW, likeliest_first, settings_listed
from cubek.kernels.gpu.planning.specialized import SpecializedMatmul
from cubek.kernels.gpu.planning.staging import StagedMatmul
from cubek.kernels.gpu.planning.strategy import Arithmetic, Buffering, Strategy, Transport

_LEADERS = 3  # the blocks of a strategy on which the finer choices are varied


class CubeRoutine(Routine[Op, GpuKernel]):
    """One that shares a product's stages among cubes."""

    splits: ClassVar[tuple[int, ...]] = (2, 4, 8, 16, 32, 64)

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.name = strategy.name
        is_specialized = strategy.buffering == Buffering.SPECIALIZED
        self.microkernel = ExplicitMatmul if strategy.needs_gluon else StagedMatmul
        if is_specialized:
            self.microkernel = SpecializedMatmul
        elif strategy.is_direct:
            self.microkernel = DirectMatmul
        self._features = (
            ("mma_sync",) * strategy.needs_gluon
            + ("tma",) * (strategy.transport == Transport.TMA)
            + ("specialization",) * is_specialized
        )

    @property
    def axes(self) -> dict[str, object]:
        """What its trials teach a search carries over to the strategies that share one."""
        strategy = self.strategy
        names = ("buffering", "transport", "product")
        division = (strategy.lhs, strategy.rhs)
        return {name: getattr(strategy, name) for name in names} | {"division": division}

    @abstractmethod
    def plan(
        self, hardware: Hardware, problem: Op, blueprint: Blueprint, geometry: Geometry
    ) -> Plan:
        """The launches for a blueprint that it has accepted."""

    def device_refusal(self, hardware: Hardware, problem: Op) -> Refusal | None:
        item: Task = self.item(problem)
        if refusal := item.weight_refusal():
            return refusal
        features = self._features + (item.type.feature,) * problem.in_type.is_quantized
        if refusal := Requirements(features=features).device_refusal(hardware):
            return refusal
        is_cmma = self.strategy.product == Arithmetic.CMMA
        if is_cmma and (refusal := self._cmma_refusal(hardware, item)):
            return refusal
        return _of_format(Requirements(align_bytes=item.align_bytes), item).call_refusal(
            item.problem
        )

    def _cmma_refusal(self, hardware: Hardware, item: Task) -> Refusal | None:
        group, name = group_instruction(hardware), hardware.name
        if group is None:
            twin = self.name.removesuffix("cmma") + "mma"
            return Refusal(
                Cause.FEATURE, f"mma.sync is the widest instruction of {name}, so it is {twin}"
            )
        if group == "wgmma":
            return None
        if self.microkernel is ExplicitMatmul:
            return Refusal(Cause.FEATURE, f"it is written for wgmma, and {name} has {group}")
        if self.microkernel is SpecializedMatmul and (item.codes or item.scales):
            return Refusal(Cause.FEATURE, f"it decodes and scales around wgmma, not {group}")
        return triton_release.refusal(f"{item.problem.dtype} {group}", item.type.tcgen05_since)

    def survey(self, hardware: Hardware, problem: Op) -> Iterator[Candidate | Refusal]:
        every = self.microkernel.settings(hardware)
        return self._survey(hardware, problem, every, len(every))

    def shortlist(self, hardware: Hardware, problem: Op) -> Iterator[Candidate | Refusal]:
        every, item = tuple(self.microkernel.settings(hardware)), self.item(problem)
        if not self.strategy.is_direct:
            every = likeliest_first(hardware, item.problem, item.k_run, every)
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
        usual = Placement.of(blueprint)
        counts = self.count(hardware, kernel, usual)
        varied = [(kernel, each) for each in variations(hardware, kernel, usual, counts)]
        for its, placement in (*varied, *((each, usual) for each in kernel.variations(hardware))):
            if placement.fault(hardware, its):
                continue
            if not cost.spills(hardware, counts := self.count(hardware, its, placement)):
                candidate = self.candidate(hardware, its, placement, counts)
                yield candidate.blueprint.refusal(problem, hardware) or candidate

    def place(self, hardware: Hardware, problem: Op, kernel: GpuKernel) -> Iterator[Candidate]:
        if kernel.narrows_copies:  # fewer planes, or a deeper stage, would copy whole vectors
            return
        whole = whole_stages(self.strategy)
        plain = self.count(hardware, kernel, whole)
        if plain.shared_bytes > hardware.shared_bytes or cost.spills(hardware, plain):
            return
        twin = None
        for placement in placements(hardware, problem, kernel, plain, self.splits):
            counts = plain if placement is whole else self.count(hardware, kernel, placement)
            if counts.shared_bytes <= hardware.shared_bytes and not cost.spills(hardware, counts):
                yield (made := self.candidate(hardware, kernel, placement, counts, twin))
                twin = made.blueprint

    def _adopt(self, hardware: Hardware, problem: Op, blueprint: Blueprint) -> Candidate:
        if blueprint.tiling is None:
            raise refuse("needs a tiling")
        kernel = self.microkernel.read(hardware, self.item(problem), blueprint)
        placement = Placement.of(blueprint)
        settled, knobs = kernel.tiling(placement.global_partition), kernel.knobs | placement.knobs
        least = 1 if self.strategy.buffering == Buffering.SIMPLE else 2
        most = MAX_DEPTH if self.strategy.is_deep else least
        if settled != blueprint.tiling:
            raise refuse(
                f"this block can only be shared out as tile {settled.tile}, partition "
                f"{settled.partition} and stage {settled.stage}"
            )
        if not least <= kernel.depth <= most:
            raise refuse(f"pipeline_depth must be from {least} to {most}")
        if blueprint.knobs != knobs:
            name = min(name for name, _ in blueprint.knobs.items() ^ knobs.items())
            known = kernel.KNOBS | Placement.KNOBS
            if name in known:
                given = reprlib.repr(blueprint.knobs.get(name))
                raise refuse(
                    f"the knob {name} cannot be {given}; use {known[name]}, or leave it out"
                )
            raise refuse(f"its knobs are: {', '.join(known)}")
        if fault := placement.fault(hardware, kernel):
            raise refuse(fault)
        return self.candidate(hardware, kernel, placement)

    def count(self, hardware: Hardware, kernel: GpuKernel, placement: Placement) -> KernelEstimate:
        """The counts of a launch, as if each stage and split had a cube of its own."""
        problem, block, splits = kernel.task.problem, kernel.block, placement.split_k
        space = Size(min(problem.m, block.m), min(problem.n, block.n), ceil_div(problem.k, splits))
        outputs = problem.batch * problem.m * problem.n
        scales = problem.groups * (problem.has_quantized_weight + problem.zero_points)
        span = kernel.span.m  # a cluster is launched whole, even where it overhangs
        down = ceil_div(problem.m, span) * (span // block.m)
        counts = KernelEstimate(
            cubes=down * ceil_div(problem.n, block.n) * problem.batch * splits,
            threads=kernel.threads,
            multiplying_threads=kernel.multiplying_threads,
            shared_bytes=kernel.shared_bytes(placement.several_stages),
            minimum_bytes=problem.operand_bytes + 4 * problem.n * scales,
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
        group = (instruction,) * (instruction in GROUP_INSTRUCTIONS)
        return replace(
            _of_format(needs, item),
            device_kind="gpu",
            features=self._features + needs.features + group,
            dtype=item.problem.dtype,
            precision=None if instruction == "unit" else item.type.precision,
            align_bytes=max(item.align_bytes, needs.align_bytes),
            shared_bytes=shared_bytes,
            threads=kernel.threads,
        )


class GpuRoutine(CubeRoutine[Op]):
    """One whose stages are all known ahead, so that the shared kernels run it."""

    @abstractmethod
    def bind(self, kernel: GpuKernel, placement: Placement, geometry: Geometry) -> Binding:
        """How a call's tensors meet the kernel."""

    def plan(
        self, hardware: Hardware, problem: Op, blueprint: Blueprint, geometry: Geometry
    ) -> Plan:
        kernel = self.microkernel.read(hardware, self.item(problem), blueprint)
        binding = self.bind(kernel, Placement.of(blueprint), geometry)
        return plan_product(hardware, blueprint, kernel, binding, geometry)


def _of_format(needs: Requirements, item: Task) -> Requirements:
    if not (item.codes or item.scales):
        return needs
    name = item.problem.weight_format
    return replace(needs, weight_format=name, block_scales=not name)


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
