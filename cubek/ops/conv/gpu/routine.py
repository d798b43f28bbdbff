"""A convolution's GPU strategies: the shared routine and microkernels, on a lowered problem."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

from cubek.core.blueprint import Requirements
from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.operand import Geometry
from cubek.core.tiling import Size
from cubek.kernels.gpu.launches import Binding
from cubek.kernels.gpu.planning.kernel import GpuKernel, Task
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.routine import GpuRoutine
from cubek.kernels.gpu.planning.strategy import (
    Arithmetic,
    Buffering,
    Strategy,
    Transport,
    accelerated,
)
from cubek.ops.conv.gpu import binding, depthwise
from cubek.ops.conv.gpu.depthwise import DepthwiseConv, DepthwiseLowering
from cubek.ops.conv.gpu.lowering import ConvTask, Lowering, lowering_of
from cubek.ops.conv.problem import ConvProblem

# With their padding, indices must stay below 2^30. Boxes may double each of four axes.
_MAX_INDEX = 2**28
_MAX_BOXED_PIXELS = 2**25

_ELEMENT = Size(1, 1, 1)
_GATHER_COST = 1.5  # of a load whose address and mask come from a window, against a plain one

# CubeK's algorithms, each with its buffering and its loader.
_ALGORITHMS = {
    "specialized_tma": (Buffering.SPECIALIZED, "tma"),
    "specialized_async_cyclic": (Buffering.SPECIALIZED, "cyclic"),
    "specialized_async_strided": (Buffering.SPECIALIZED, "strided"),
    "simple_async_tma": (Buffering.SIMPLE, "tma"),
    "simple_async_cyclic": (Buffering.SIMPLE, "async_cyclic"),
    "simple_async_strided": (Buffering.SIMPLE, "async_strided"),
    "simple_sync_cyclic": (Buffering.SIMPLE, "cyclic"),
    "simple_sync_strided": (Buffering.SIMPLE, "strided"),
    "simple_sync_tilewise": (Buffering.SIMPLE, "tilewise"),
}


@lru_cache(maxsize=4096)
def _task(strategy: Strategy, lowering: Lowering, block: Size) -> Task:
    return ConvTask(strategy, lowering.mean_gemm(block), lowering)


class GpuConv(GpuRoutine[ConvProblem]):
    op = "conv"
    # A weight gradient sums over every pixel, into as little as one stage.
    splits = (*GpuRoutine.splits, 128, 256)
    lowering: ClassVar[type[Lowering]] = Lowering

    def __init__(self, strategy: Strategy) -> None:
        super().__init__(strategy)
        self._tma = strategy.transport == Transport.TMA
        self._limits = Requirements(
            max_m=_MAX_INDEX,
            max_n=_MAX_INDEX,
            max_k=_MAX_INDEX,
            max_pixels=_MAX_BOXED_PIXELS if self._tma else _MAX_INDEX,
        )

    @property
    def algorithm(self) -> str:
        """As CubeK shows it: a forced convolution leaves its instruction to the blueprint."""
        algorithm = self.name.rpartition("_")[0]
        return algorithm if algorithm in _ALGORITHMS else self.name

    def bind(self, kernel: GpuKernel, placement: Placement, geometry: Geometry) -> Binding:
        return binding.bind(kernel, placement, binding.gathered)

    def item(self, problem: ConvProblem) -> Task:
        return _task(self.strategy, self.lowering(problem, self._tma), _ELEMENT)

    def device_refusal(self, hardware: Hardware, problem: ConvProblem) -> Refusal | None:
        return self._limits.refusal(problem, hardware) or super().device_refusal(hardware, problem)

    def count(self, hardware: Hardware, kernel: GpuKernel, placement: Placement) -> KernelEstimate:
        lowering = lowering_of(kernel.task)
        if lowering.is_boxed:
            kernel = replace(kernel, task=_task(self.strategy, lowering, kernel.part))
        counts = super().count(hardware, kernel, placement)
        counts.minimum_bytes = lowering.conv.operand_bytes
        if not lowering.conv.is_pointwise:
            counts.loads_per_step *= _GATHER_COST
        for size in lowering.repacked_bytes:
            counts.launches += 1
            counts.reduced_bytes += 2 * size
        return counts

    def requirements(self, kernel: GpuKernel, shared_bytes: int) -> Requirements:
        """The pass settles how tiles lie, and repacking aligns them whatever the channels."""
        limits = self._limits
        return replace(
            super().requirements(kernel, shared_bytes),
            conv_pass=lowering_of(kernel.task).conv.pass_,
            a_layout=None,
            b_layout=None,
            align_bytes=1,
            max_m=limits.max_m,
            max_n=limits.max_n,
            max_k=limits.max_k,
            max_pixels=limits.max_pixels,
        )


class GpuDepthwise(GpuConv):
    lowering = DepthwiseLowering

    def __init__(self) -> None:
        super().__init__(
            Strategy("conv_depthwise", Buffering.SIMPLE, Transport.SYNC, Arithmetic.OWN)
        )
        self.microkernel = DepthwiseConv

    def bind(self, kernel: GpuKernel, placement: Placement, geometry: Geometry) -> Binding:
        return binding.bind(kernel, placement, depthwise.in_place)


def _strategies() -> Iterator[Strategy]:
    yield Strategy("conv_pipelined", Buffering.DOUBLE, Transport.ANY, Arithmetic.ANY)
    yield Strategy("conv_double_tma_cmma", Buffering.DOUBLE, Transport.TMA, Arithmetic.CMMA)
    for algorithm, (buffering, loader) in _ALGORITHMS.items():
        yield from accelerated(algorithm, buffering, loader)
    yield Strategy("conv_unit", Buffering.SIMPLE, Transport.SYNC, Arithmetic.UNIT)


ROUTINES = {each.name: each for each in (*map(GpuConv, _strategies()), GpuDepthwise())}
