"""The placements that are worth a trial for a kernel on a problem."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cubek.core.blueprint import Schedule
from cubek.core.hardware import Hardware
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind, allocate_sms
from cubek.core.microkernel import KernelEstimate
from cubek.core.problem import GemmProblem
from cubek.core.tiling import GlobalPartition, ceil_div
from cubek.kernels.gpu.planning import cost
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.placement import MAX_IN_LAUNCH_SPLITS, Placement
from cubek.kernels.gpu.planning.strategy import Product, Strategy, Transport

_SPLITS_OFFERED = 2
_MIN_STEPS_PER_SHARE = 2
_FULL_WAVES = 0.9  # a share of the last wave above which stream-K has nothing to win
_MOST_GATHERED = 128  # partial sums that each thread of the last cube reads back
_OTHER_ORDERS = (CubeOrder(OrderKind.SWIZZLE_ROW, 16), CubeOrder(OrderKind.SWIZZLE_COL, 8))
_PLAIN, _EARLY = Placement(), Placement(dependent_launch=True)
_PAIRS = (GlobalPartition(m=2), GlobalPartition(n=2), GlobalPartition(batches=2))


def is_nvidia(hardware: Hardware) -> bool:
    return hardware.arch.startswith("sm_")


def launches_dependents(hardware: Hardware) -> bool:
    return "tma" in hardware.features  # both came with sm_90


def whole_stages(strategy: Strategy) -> Placement:
    """A cube for each stage. Every card that has TMA can start a launch early."""
    return _EARLY if strategy.is_deep and strategy.transport == Transport.TMA else _PLAIN


def placements(
    hardware: Hardware,
    problem: GemmProblem,
    kernel: GpuKernel,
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


def _is_quick_to_gather(kernel: GpuKernel, splits: int) -> bool:
    if kernel.task.strategy.product == Product.ELEMENTS:  # its threads share nothing
        return False
    sums = kernel.block.m * kernel.block.n / kernel.multiplying_threads
    return splits <= MAX_IN_LAUNCH_SPLITS and splits * sums <= _MOST_GATHERED


def _sharings(
    hardware: Hardware, kernel: GpuKernel, plain: KernelEstimate, splits: tuple[int, ...]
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
    hardware: Hardware, kernel: GpuKernel, usual: Placement, counts: KernelEstimate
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
    if max(stages[1], stages[2] * usual.split_k) > 1:
        yield replace(tiled, order=CubeOrder(), count_plan=CountPlan())
    if counts.cubes > sms and allocate_sms(sms, counts.cubes, 0)[0] > 1:
        for kind in (PlanKind.SM_FIRST, PlanKind.CUBE_FIRST):
            yield replace(tiled, count_plan=CountPlan(kind))
    if counts.cubes >= 2 * sms:
        for count, partition in zip(stages, _PAIRS, strict=True):
            if count > 1:
                yield replace(tiled, global_partition=partition)
