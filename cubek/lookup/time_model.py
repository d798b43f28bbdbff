"""How a blueprint's time changes from one problem to another, from its tiling alone.

Only ratios of these times are used. They see padding, idle workers and a long walk along K.
"""

import math
from collections.abc import Callable
from functools import lru_cache

from cubek.core.blueprint import Blueprint, Schedule
from cubek.core.hardware import Hardware
from cubek.core.tiling import Level, TilingScheme, ceil_div
from cubek.ops.matmul.problem import MatmulProblem

LogTime = Callable[[MatmulProblem], float]

_LAUNCH_US = 2.0  # of a GPU kernel, or of a call on the CPU
_WAKE_US = 2.0  # for a CPU's other threads
_STEP_US = 0.05  # the latency of one step along K that a pipeline does not hide
_SM_BYTES_PER_US = 50e3  # what one multiprocessor draws from L2


@lru_cache(maxsize=1024)
def log_time(blueprint: Blueprint, hardware: Hardware) -> LogTime:
    # A CPU's convolution may be laid out as the transpose of its `gemm`.
    if blueprint.tiling is None or (hardware.kind == "cpu" and blueprint.requires.conv_pass):
        return lambda _: 0.0
    model = _on_cpu if hardware.kind == "cpu" else _on_gpu
    return model(blueprint, blueprint.tiling, hardware)


def _multiply_adds_per_us(tflops: float, hardware: Hardware) -> float:
    return max(tflops, 1e-3) * 5e5 / hardware.workers


def _on_gpu(blueprint: Blueprint, tiling: TilingScheme, hardware: Hardware) -> LogTime:
    block, splits = tiling.elements(Level.STAGE), blueprint.split_k
    on_tensor_cores = tiling.tile.k > 1 and hardware.matrix_tflops > 0
    tflops = hardware.matrix_tflops if on_tensor_cores else hardware.vector_tflops
    multiply_us = block.m * block.n * block.k / _multiply_adds_per_us(tflops, hardware)
    a_us, b_us = (side * block.k / 8 / _SM_BYTES_PER_US for side in (block.m, block.n))  # a bit
    evens_out = blueprint.schedule == Schedule.STREAM_K

    def of(gemm: MatmulProblem) -> float:
        cubes = ceil_div(gemm.m, block.m) * ceil_div(gemm.n, block.n) * gemm.batch * splits
        waves = cubes / hardware.workers if evens_out else ceil_div(cubes, hardware.workers)
        load_us = a_us * gemm.in_type.bits + b_us * gemm.b_type.bits
        step_us = waves * (multiply_us + load_us) + _STEP_US * min(waves, 1)
        return math.log(_LAUNCH_US + ceil_div(gemm.k, block.k * splits) * step_us)

    return of


def _on_cpu(blueprint: Blueprint, tiling: TilingScheme, hardware: Hardware) -> LogTime:
    tile, threads, splits = tiling.tile, tiling.stage, blueprint.split_k
    tile_us = tile.m * tile.n * tile.k / _multiply_adds_per_us(hardware.vector_tflops, hardware)
    fixed_us = _LAUNCH_US + _WAKE_US * (threads.m * threads.n * splits > 1)

    def of(gemm: MatmulProblem) -> float:
        rows, columns = ceil_div(gemm.m, tile.m * threads.m), ceil_div(gemm.n, tile.n * threads.n)
        busiest_tiles = gemm.batch * rows * columns * ceil_div(gemm.k, tile.k * splits)
        return math.log(fixed_us + busiest_tiles * tile_us)

    return of
