"""Which blocks a listing of every strategy looks at: counting all of them would take a second."""

import math
from functools import lru_cache

from cubek.core.hardware import Hardware
from cubek.core.tiling import ceil_div
from cubek.kernels.gpu.planning.instructions import group_instruction
from cubek.kernels.gpu.planning.kernel import BlockSettings, Task
from cubek.kernels.gpu.planning.strategy import Arithmetic, Transport
from cubek.ops.matmul.problem import MatmulProblem

FEW = 2

_THIN = 4  # rows or columns, up to which a kernel with no tiles may win
_MOST_SUMS = 128  # in one thread's registers
_L2_BYTES_PER_US = 60e3  # into one SM
_STEP_US = 0.04  # the least that a step's waits and barriers take
_STAGE_US = 0.5  # to fill a pipeline, and to write the sums
_SPLIT_US = 1.0
_LINE_BYTES = 128  # of L2, and of the widest swizzle
_SHORT_LINE_COST = 1.5


def settings_listed(hardware: Hardware, item: Task) -> int:
    """How many settings with candidates a strategy gets. Those that seldom win get a few."""
    strategy, problem = item.strategy, item.problem
    if strategy.product == Arithmetic.ANY:
        return 36
    if strategy.is_direct:
        is_thin = min(problem.m, problem.n) <= _THIN or strategy.product == Arithmetic.OWN
        return 24 if is_thin else FEW
    if not strategy.is_deep or (strategy.product == Arithmetic.MMA and group_instruction(hardware)):
        return 12 if strategy.product == Arithmetic.UNIT and not item.allows_matrix_unit else FEW
    return 20 if strategy.transport == Transport.TMA else 6


@lru_cache(maxsize=64)
def likeliest_first(
    hardware: Hardware, problem: MatmulProblem, run: int, every: tuple[BlockSettings, ...]
) -> tuple[BlockSettings, ...]:
    return tuple(sorted(every, key=lambda settings: _rough_us(hardware, problem, run, settings)))


def _rough_us(
    hardware: Hardware, problem: MatmulProblem, run: int, settings: BlockSettings
) -> float:
    """What any kernel of this block pays: its padding, its traffic, its steps and its waves.

    No step spans two runs of K.
    """
    block, size = settings.block, problem.element_bytes
    b_size = problem.b_type.bits / 8
    stage_bytes = (block.m * size + block.n * b_size) * block.k
    sums = block.m * block.n // (settings.planes * hardware.plane_width)
    if 2 * stage_bytes > hardware.shared_bytes or (
        sums > _MOST_SUMS and "tcgen05" not in hardware.features
    ):
        return math.inf  # no ring of it fits, or its sums do not
    stages = ceil_div(problem.m, block.m) * ceil_div(problem.n, block.n) * problem.batch
    tflops = hardware.matrix_tflops * 2 / size or hardware.vector_tflops
    multiply = 2 * block.m * block.n * block.k * hardware.workers / (tflops * 1e6)
    load = (
        (min(block.m, problem.m) * size + min(block.n, problem.n) * b_size)
        * block.k
        / _L2_BYTES_PER_US
    )
    step = multiply * max(1, 4 / settings.planes) + load + _STEP_US
    if group_instruction(hardware) and block.k * b_size < _LINE_BYTES <= run * b_size:
        step *= _SHORT_LINE_COST
    steps = ceil_div(problem.k, run) * ceil_div(run, block.k)
    whole = ceil_div(stages, hardware.workers) * (steps * step + _STAGE_US)
    shared_out = max(1, stages * steps / hardware.workers) * step + _STAGE_US + _SPLIT_US
    # A stream of steps has no waves, but its partial sums are written and read again.
    return min(whole, 1.1 * shared_out + 8 * block.m * block.n / _L2_BYTES_PER_US)
