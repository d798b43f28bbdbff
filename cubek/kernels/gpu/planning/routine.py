"""The GPU's strategies as routines: where cubes lie, and how the work is shared among them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

from cubek.core.blueprint import Blueprint, Requirements, Schedule
from cubek.core.errors import Cause, Refusal
from cubek.core.fields import DTYPE_BYTES
from cubek.core.hardware import Hardware
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind
from cubek.core.matmul import MatmulProblem
from cubek.core.microkernel import KernelEstimate
from cubek.core.routine import Candidate, Op, Routine
from cubek.core.tiling import GlobalPartition, Size, ceil_div
from cubek.kernels.gpu.planning import cost
from cubek.kernels.gpu.planning.direct import DirectMatmul
from cubek.kernels.gpu.planning.explicit import ExplicitMatmul
from cubek.kernels.gpu.planning.kernel import MAX_DEPTH, OTHER_REGISTERS, GpuKernel, Task, refuse
from cubek.kernels.gpu.planning.product import GROUP_INSTRUCTIONS, group_instruction, matrix_feature
from cubek.kernels.gpu.planning.staging import StagedMatmul
from cubek.kernels.gpu.planning.strategy import STRATEGIES, Buffering, Product, Strategy, Transport

MAX_SPLITS = 256
MAX_PLACEMENT = 1024  # for a swizzle's width and a global partition's sides

_SPLITS_OFFERED = 2
_MIN_STEPS_PER_SHARE = 2
_FULL_WAVES = 0.9  # a share of the last wave above which stream-K has nothing to win
_USUAL_ORDER = CubeOrder(OrderKind.SWIZZLE_ROW, 8)
_OTHER_ORDERS = (CubeOrder(OrderKind.SWIZZLE_ROW, 16), CubeOrder(OrderKind.SWIZZLE_COL, 8))
_FLAT = CountPlan(PlanKind.FLATTENED)


@dataclass(frozen=True)
class Placement:
    """The fields of a blueprint that belong to the routine, not to its microkernel."""

    order: CubeOrder = _USUAL_ORDER
    count_plan: CountPlan = _FLAT
    global_partition: GlobalPartition = GlobalPartition()
    split_k: int = 1
    atomic: bool = False
    schedule: Schedule = Schedule.TILED
    cubes_per_sm: int = 1

    @property
    def several_stages(self) -> bool:
        return self.schedule != Schedule.TILED or self.global_partition != _PLAIN.global_partition


_PLAIN = Placement()


class GpuRoutine(Routine[Op, GpuKernel]):
    splits: ClassVar[tuple[int, ...]] = (2, 4, 8, 16, 32, 64)

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.name = strategy.name
        self.microkernel = ExplicitMatmul if strategy.needs_gluon else StagedMatmul
        if strategy.is_direct:
            self.microkernel = DirectMatmul
        specialized = strategy.buffering == Buffering.SPECIALIZED
        self._features = (
            ("mma_sync",) * strategy.needs_gluon
            + ("tma",) * (strategy.transport == Transport.TMA)
            + ("specialization",) * specialized
        )
        # Those that can keep a card busy, and so have something to gain from finer placement.
        self._is_deep = (
            strategy.buffering != Buffering.SIMPLE and strategy.transport != Transport.SYNC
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
        if self.strategy.product == Product.CMMA and self.strategy.needs_gluon and group != "wgmma":
            return Refusal(
                Cause.FEATURE, f"it is written for wgmma, and {hardware.name} has {group}"
            )
        return Requirements(align_bytes=item.align_bytes).refusal(item.problem, hardware)

    def place(self, hardware: Hardware, problem: Op, kernel: GpuKernel) -> Iterator[Candidate]:
        if kernel.narrows_copies:  # fewer planes, or a deeper stage, would copy whole vectors
            return
        counts = self.count(hardware, kernel, _PLAIN)
        if counts.shared_bytes > hardware.shared_bytes or cost.spills(hardware, counts):
            return
        yield (plain := self.candidate(hardware, kernel, _PLAIN, counts))
        for placement in self._placements(hardware, kernel, counts):
            if not cost.spills(hardware, placed := self.count(hardware, kernel, placement)):
                yield self.candidate(hardware, kernel, placement, placed, plain.blueprint)

    def _placements(
        self, hardware: Hardware, kernel: GpuKernel, plain: KernelEstimate
    ) -> Iterator[Placement]:
        problem, sms, cubes = kernel.task.problem, hardware.workers, plain.cubes
        resident = cost.resident_cubes(hardware, plain)
        useful = [
            splits
            for splits in self.splits
            if cubes * splits <= sms * max(2, resident)
            and plain.steps >= splits * _MIN_STEPS_PER_SHARE
        ]
        # The fewest that give most SMs a cube, and those after it.
        filling = [splits for splits in useful if cubes * splits >= 0.7 * sms] or useful[-1:]
        for splits in filling[:_SPLITS_OFFERED]:
            yield Placement(split_k=splits)
            if self._is_deep or self.strategy.is_direct:
                yield Placement(split_k=splits, atomic=True)
        if not self._is_deep:
            return
        # The order matters only to operands that L2 cannot hold, across several waves.
        sides = (problem.m / kernel.block.m, problem.n / kernel.block.n)
        if min(sides) > 8 and problem.operand_bytes > hardware.l2_bytes and resident <= 2:
            yield from map(Placement, _OTHER_ORDERS)
        each = max(1, min(2, resident, hardware.shared_bytes // kernel.shared_bytes(True)))
        if cubes > sms * resident and resident <= 2:
            yield Placement(schedule=Schedule.PERSISTENT, cubes_per_sm=each)
        enough = cubes * plain.steps >= 4 * sms * each * _MIN_STEPS_PER_SHARE
        if enough and cubes / sms / ceil_div(cubes, sms) < _FULL_WAVES and cubes > sms // 4:
            yield Placement(schedule=Schedule.STREAM_K, cubes_per_sm=each)

    def _adopt(self, hardware: Hardware, problem: Op, blueprint: Blueprint) -> Candidate | Refusal:
        if blueprint.tiling is None:
            return refuse("needs a tiling")
        kernel = self.microkernel.read(hardware, self.item(problem), blueprint)
        if isinstance(kernel, Refusal):
            return kernel
        stages, plan = blueprint.tiling.global_partition, blueprint.count_plan
        settled = kernel.tiling(stages)
        least = 1 if self.strategy.buffering == Buffering.SIMPLE else 2
        most = MAX_DEPTH if self._is_deep else least
        alone = (stages, plan, blueprint.split_k) == (GlobalPartition(), _FLAT, 1)
        faults = {
            f"this block can only be shared out as tile {settled.tile}, partition "
            f"{settled.partition} and stage {settled.stage}": settled != blueprint.tiling,
            f"pipeline_depth must be from {least} to {most}": not least <= kernel.depth <= most,
            f"split_k may be at most {MAX_SPLITS}": blueprint.split_k > MAX_SPLITS,
            f"a swizzle's width and a global partition's sides may be at most {MAX_PLACEMENT}": (
                max(blueprint.order.width, stages.m, stages.n, stages.batches) > MAX_PLACEMENT
            ),
            "the from_problem plan ignores the order; use row_major, or another plan": (
                plan.kind == PlanKind.FROM_PROBLEM and blueprint.order != CubeOrder()
            ),
            f"a {blueprint.schedule} schedule shares out the work itself: it needs the flattened "
            "plan, and no global partition or split_k": blueprint.schedule != Schedule.TILED
            and not alone,
            f"its knobs are: {', '.join(kernel.knobs) or 'none'}": blueprint.knobs != kernel.knobs,
        }
        for reason, found in faults.items():
            if found:
                return refuse(reason)
        placement = Placement(
            *(blueprint.order, plan, stages, blueprint.split_k, blueprint.atomic),
            *(blueprint.schedule, blueprint.cubes_per_sm),
        )
        return self.candidate(hardware, kernel, placement)

    def count(self, hardware: Hardware, kernel: GpuKernel, placement: Placement) -> KernelEstimate:
        """The counts of a launch, as if each stage and split had a cube of its own."""
        problem, block, splits = kernel.task.problem, kernel.block, placement.split_k
        space = Size(min(problem.m, block.m), min(problem.n, block.n), ceil_div(problem.k, splits))
        outputs = problem.batch * problem.m * problem.n
        counts = KernelEstimate(
            cubes=prod(
                (ceil_div(problem.m, block.m), ceil_div(problem.n, block.n), problem.batch, splits)
            ),
            threads=kernel.threads,
            multiplying_threads=kernel.planes.threads,
            shared_bytes=kernel.shared_bytes(placement.several_stages),
            minimum_bytes=problem.operand_bytes,
            stored_bytes=space.m * space.n * (4 if splits > 1 else DTYPE_BYTES[problem.out_dtype]),
            atomics=space.m * space.n * placement.atomic,
        )
        kernel.estimate(kernel.task, space, kernel.planes, counts)
        if splits > 1:
            counts.launches += 1 + placement.atomic
            if counts.loader_registers:  # with fewer to spare, laying fp32 sums out may spill
                sums = block.m * block.n // counts.multiplying_threads
                counts.registers = max(counts.registers, OTHER_REGISTERS + 3 * sums // 2)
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
            knobs=kernel.knobs,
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


class GpuMatmul(GpuRoutine[MatmulProblem]):
    op = "matmul"

    def item(self, problem: MatmulProblem) -> Task:
        return Task(self.strategy, problem)


GPU_ROUTINES = {name: GpuMatmul(strategy) for name, strategy in STRATEGIES.items()}
