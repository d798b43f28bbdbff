"""The fields of a blueprint that belong to the routine: their rules, and those worth a trial."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from cubek.core.blueprint import Blueprint, Schedule
from cubek.core.hardware import Hardware
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind, allocate_sms
from cubek.core.microkernel import KernelEstimate
from cubek.core.problem import GemmProblem
from cubek.core.tiling import GlobalPartition, ceil_div
from cubek.kernels.gpu.planning import cost
from cubek.kernels.gpu.planning.instructions import GROUP_INSTRUCTIONS, GROUP_PLANES, is_nvidia
from cubek.kernels.gpu.planning.strategy import Arithmetic, Strategy, Transport

if TYPE_CHECKING:
    from cubek.kernels.gpu.planning.kernel import GpuKernel

Knobs = dict[str, int | str | bool]

FLAT = CountPlan(PlanKind.FLATTENED)
ONE_STAGE = GlobalPartition()
MAX_IN_LAUNCH_SPLITS = 16  # one cube reads them all, in loads that are unrolled
MAX_SPLITS = 256
MAX_PLACEMENT = 1024  # for a swizzle's width and a global partition's sides

_SPLITS_OFFERED = 2
_MIN_STEPS_PER_SHARE = 2
_FULL_WAVES = 0.9  # a share of the last wave above which stream-K has nothing to win
_MOST_GATHERED = 128  # partial sums that each thread of the last cube reads back
_OTHER_ORDERS = (CubeOrder(OrderKind.SWIZZLE_ROW, 16), CubeOrder(OrderKind.SWIZZLE_COL, 8))
_PAIRS = (GlobalPartition(m=2), GlobalPartition(n=2), GlobalPartition(batches=2))
_MANY_LOADS = 32  # of one thread in a step


@dataclass(frozen=True)
class Placement:
    KNOBS: ClassVar[dict[str, str]] = {
        "reduction": "in_launch",
        "store": "tma",
        "dependent_launch": "true",
    }

    order: CubeOrder = CubeOrder(OrderKind.SWIZZLE_ROW, 8)
    count_plan: CountPlan = FLAT
    global_partition: GlobalPartition = ONE_STAGE
    split_k: int = 1
    atomic: bool = False
    schedule: Schedule = Schedule.TILED
    cubes_per_sm: int = 1
    in_launch: bool = False  # the last split of a stage to end adds them all
    tma_store: bool = False
    dependent_launch: bool = False  # it may start while the launch before it ends

    @classmethod
    def of(cls, blueprint: Blueprint) -> Self:
        assert blueprint.tiling is not None
        return cls(
            order=blueprint.order,
            count_plan=blueprint.count_plan,
            global_partition=blueprint.tiling.global_partition,
            split_k=blueprint.split_k,
            atomic=blueprint.atomic,
            schedule=blueprint.schedule,
            cubes_per_sm=blueprint.cubes_per_sm,
            in_launch=blueprint.knobs.get("reduction") == "in_launch",
            tma_store=blueprint.knobs.get("store") == "tma",
            dependent_launch=blueprint.knobs.get("dependent_launch") is True,
        )

    @property
    def knobs(self) -> Knobs:
        knobs: Knobs = {"reduction": "in_launch"} if self.in_launch else {}
        if self.tma_store:
            knobs["store"] = "tma"
        if self.dependent_launch:
            knobs["dependent_launch"] = True
        return knobs

    @property
    def several_stages(self) -> bool:
        return self.schedule != Schedule.TILED or self.global_partition != ONE_STAGE

    @property
    def cuts_k(self) -> bool:
        """Whether some stage's sums are written before they are whole."""
        return self.split_k > 1 or self.schedule == Schedule.STREAM_K

    def fault(self, hardware: Hardware, kernel: "GpuKernel") -> str | None:
        stages, plan, splits = self.global_partition, self.count_plan, self.split_k
        is_flat = (stages, plan) == (ONE_STAGE, FLAT)
        faults = {
            f"split_k may be at most {MAX_SPLITS}": splits > MAX_SPLITS,
            f"a swizzle's width and a global partition's sides may be at most {MAX_PLACEMENT}": (
                max(self.order.width, stages.m, stages.n, stages.batches) > MAX_PLACEMENT
            ),
            "the from_problem plan ignores the order; use row_major, or another plan": (
                plan.kind == PlanKind.FROM_PROBLEM and self.order != CubeOrder()
            ),
            f"a {self.schedule} schedule shares out the work itself: it needs the flattened "
            "plan, and no global partition or split_k": self.schedule != Schedule.TILED
            and not (is_flat and splits == 1),
            f"a reduction in the launch needs a split_k of 2 to {MAX_IN_LAUNCH_SPLITS} that is not "
            "atomic, the flattened plan, and no global partition": self.in_launch
            and not (is_flat and 1 < splits <= MAX_IN_LAUNCH_SPLITS and not self.atomic),
            "a reduction in the launch needs an NVIDIA card": self.in_launch
            and not is_nvidia(hardware),
            "a dependent launch needs sm_90 or later": self.dependent_launch
            and "tma" not in hardware.features,  # both came with sm_90
        }
        named = (reason for reason, found in faults.items() if found)
        return next(named, None) or kernel.placement_fault(self)


_PLAIN, _EARLY = Placement(), Placement(dependent_launch=True)


def whole_stages(strategy: Strategy) -> Placement:
    """A cube for each stage. Every card that has TMA can start a launch early."""
    return _EARLY if strategy.is_deep and strategy.transport == Transport.TMA else _PLAIN


def placements(
    hardware: Hardware,
    problem: GemmProblem,
    kernel: "GpuKernel",
    plain: KernelEstimate,
    splits: tuple[int, ...],
) -> Iterator[Placement]:
    """The ways to share the work out, each with the finer choices at their likeliest."""
    whole = whole_stages(kernel.task.strategy)
    if not kernel.placement_fault(whole):
        yield whole
    for fields in _sharings(hardware, kernel, plain, splits):
        placement = Placement(**fields, dependent_launch=whole.dependent_launch)
        if placement.schedule == Schedule.PERSISTENT and not problem.boxed_output_refusal():
            boxed = replace(placement, tma_store=True)
            placement = placement if kernel.placement_fault(boxed) else boxed
        if not kernel.placement_fault(placement):
            yield placement


def _is_quick_to_gather(kernel: "GpuKernel", splits: int) -> bool:
    if kernel.task.strategy.product == Arithmetic.ELEMENTS:  # its threads share nothing
        return False
    sums = kernel.block.m * kernel.block.n / kernel.multiplying_threads
    return splits <= MAX_IN_LAUNCH_SPLITS and splits * sums <= _MOST_GATHERED


def _sharings(
    hardware: Hardware, kernel: "GpuKernel", plain: KernelEstimate, splits: tuple[int, ...]
) -> Iterator[dict[str, Any]]:
    strategy, sms, cubes = kernel.task.strategy, hardware.workers, plain.cubes
    resident = cost.resident_cubes(hardware, plain)
    useful = [
        count
        for count in splits
        if cubes * count <= sms * max(2, resident) and plain.steps >= count * _MIN_STEPS_PER_SHARE
    ]
    # The fewest that give most SMs a cube, and those after it.
    filling = [count for count in useful if cubes * count >= 0.7 * sms] or useful[-1:]
    gathers = (strategy.is_deep or strategy.is_direct) and is_nvidia(hardware)
    for count in filling[:_SPLITS_OFFERED]:
        yield {"split_k": count, "in_launch": gathers and _is_quick_to_gather(kernel, count)}
    if not strategy.is_deep:
        return
    each = max(1, min(2, resident, hardware.shared_bytes // kernel.shared_bytes(True)))
    if cubes > sms * resident and resident <= 2:
        yield {"schedule": Schedule.PERSISTENT, "cubes_per_sm": each}
    enough = cubes * plain.steps >= 4 * sms * each * _MIN_STEPS_PER_SHARE
    if enough and cubes / sms / ceil_div(cubes, sms) < _FULL_WAVES and cubes > sms // 4:
        yield {"schedule": Schedule.STREAM_K, "cubes_per_sm": each}


def variations(
    hardware: Hardware, kernel: "GpuKernel", usual: Placement, counts: KernelEstimate
) -> Iterator[Placement]:
    """`usual` with one choice changed, wherever that changes the launch. Some may be refused."""
    yield replace(usual, dependent_launch=not usual.dependent_launch)
    yield replace(usual, tma_store=not usual.tma_store)
    if usual.split_k > 1:
        gathers = not usual.in_launch and _is_quick_to_gather(kernel, usual.split_k)
        yield replace(usual, in_launch=gathers)
        yield replace(usual, in_launch=False, atomic=True)
    problem, span, sms = kernel.task.problem, kernel.span, hardware.workers
    stages = (ceil_div(problem.m, span.m), ceil_div(problem.n, span.n), problem.batch)
    # The order matters only to operands that L2 cannot hold, across several waves.
    if min(stages[:2]) > 8 and problem.operand_bytes > hardware.l2_bytes:
        yield from (replace(usual, order=order) for order in _OTHER_ORDERS)
    # Only a cube to each stage has a grid to shape, or stages to group.
    tiled = replace(usual, schedule=Schedule.TILED, cubes_per_sm=1, in_launch=False)
    if sum(count > 1 for count in (*stages[:2], stages[2] * usual.split_k)) > 1:
        yield replace(tiled, order=CubeOrder(), count_plan=CountPlan())
    if counts.cubes > sms and allocate_sms(sms, counts.cubes, 0)[0] > 1:
        for kind in (PlanKind.SM_FIRST, PlanKind.CUBE_FIRST):
            yield replace(tiled, count_plan=CountPlan(kind))
    if counts.cubes >= 2 * sms:
        for count, partition in zip(stages, _PAIRS, strict=True):
            if count > 1:
                yield replace(tiled, global_partition=partition)


def placed_registers(kernel: "GpuKernel", placement: Placement, counts: KernelEstimate) -> int:
    """One thread's, as kernels that spilled have shown. `counts` has those of the walk."""
    strategy, registers, loads = kernel.task.strategy, counts.registers, counts.loads_per_step
    sums = kernel.block.m * kernel.block.n // kernel.planes.threads
    if counts.loader_registers:
        if placement.in_launch:  # the last cube has every split's sums on their way at once
            registers = max(registers, placement.split_k * sums)
        # With fewer to spare, laying a whole stage of fp32 sums out may spill.
        is_whole = placement.split_k > 1 and kernel.strip_cols(placement) == kernel.block.n
        return max(registers, cost.OTHER_REGISTERS + 3 * sums // 2) if is_whole else registers
    if strategy.needs_gluon:  # a ring keeps its loads' offsets between stages
        return registers + round(2.5 * loads) * placement.several_stages
    if placement.cuts_k and kernel.by_pointers and loads > _MANY_LOADS:
        registers += round(5 * loads)  # where its steps start is known only at run time
    if placement.schedule == Schedule.STREAM_K:  # Triton lays the sums out for both ways to write
        return registers + (sums if kernel.instruction in GROUP_INSTRUCTIONS else sums // 2)
    if placement.several_stages and kernel.instruction == "tcgen05":
        # The next stage is set up while this one is read out to be written.
        return registers + sums * (kernel.by_pointers or kernel.planes.count == GROUP_PLANES)
    return registers
