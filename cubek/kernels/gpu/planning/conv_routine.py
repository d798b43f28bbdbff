"""The convolution strategies: the matmul's routine and microkernels, on a lowered problem."""

from dataclasses import replace
from functools import lru_cache

from cubek.core.blueprint import Requirements
from cubek.core.errors import Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.tiling import Size
from cubek.kernels.gpu.planning.depthwise import DepthwiseConv
from cubek.kernels.gpu.planning.kernel import GpuKernel, Task
from cubek.kernels.gpu.planning.lowering import DepthwiseLowering, Lowering
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.routine import GpuRoutine
from cubek.kernels.gpu.planning.strategy import CONV_STRATEGIES, Product, Strategy, Transport
from cubek.ops.conv.problem import ConvProblem

# With their padding, indices must stay below 2^30. Boxes may double each of four axes.
_MAX_INDEX = 2**28
_MAX_BOXED_PIXELS = 2**25

_ELEMENT = Size(1, 1, 1)
_GATHER_COST = 1.5  # of a load whose address and mask come from a window, against a plain one


@lru_cache(maxsize=4096)
def _task(strategy: Strategy, lowering: Lowering, block: Size) -> Task:
    return Task(strategy, lowering.mean_gemm(block), lowering)


class GpuConv(GpuRoutine[ConvProblem]):
    op = "conv"
    # A weight gradient sums over every pixel, into as little as one stage.
    splits = (*GpuRoutine.splits, 128, 256)

    def __init__(self, strategy: Strategy) -> None:
        super().__init__(strategy)
        self._lowering = Lowering
        if strategy.product == Product.DEPTHWISE:
            self.microkernel, self._lowering = DepthwiseConv, DepthwiseLowering
        self._tma = strategy.transport == Transport.TMA
        self._limits = Requirements(
            max_m=_MAX_INDEX,
            max_n=_MAX_INDEX,
            max_k=_MAX_INDEX,
            max_pixels=_MAX_BOXED_PIXELS if self._tma else _MAX_INDEX,
        )

    def item(self, problem: ConvProblem) -> Task:
        return _task(self.strategy, self._lowering(problem, self._tma), _ELEMENT)

    def device_refusal(self, hardware: Hardware, problem: ConvProblem) -> Refusal | None:
        return self._limits.refusal(problem, hardware) or super().device_refusal(hardware, problem)

    def count(self, hardware: Hardware, kernel: GpuKernel, placement: Placement) -> KernelEstimate:
        lowering = kernel.task.lowering
        assert lowering is not None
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
        assert kernel.task.lowering is not None
        limits = self._limits
        return replace(
            super().requirements(kernel, shared_bytes),
            conv_pass=kernel.task.lowering.conv.pass_,
            a_layout=None,
            b_layout=None,
            align_bytes=1,
            max_m=limits.max_m,
            max_n=limits.max_n,
            max_k=limits.max_k,
            max_pixels=limits.max_pixels,
        )


GPU_CONV_ROUTINES = {name: GpuConv(strategy) for name, strategy in CONV_STRATEGIES.items()}
