"""From a microkernel to the forms that its jitted pieces are compiled with."""

from dataclasses import replace

from cubek.core.blueprint import Blueprint, Schedule
from cubek.kernels.gpu.forms import OperandForm, OutputForm, WalkForm
from cubek.kernels.gpu.planning.direct import DirectMatmul
from cubek.kernels.gpu.planning.division import LANES, ThreadLayout, cyclic
from cubek.kernels.gpu.planning.explicit import ExplicitMatmul
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.strategy import Buffering, Product, Transport

_MATRIX_PRODUCTS = {"fp32": "tf32", "fp8": "fp8", "int8": "int8"}


def operand_forms(kernel: GpuKernel, wide: bool) -> tuple[OperandForm, OperandForm]:
    problem, block, transport = kernel.task.problem, kernel.block, kernel.task.strategy.transport
    depth = kernel.tile_depth if isinstance(kernel, DirectMatmul) else block.k
    tma = transport == Transport.TMA
    ragged_k = not tma and problem.k % block.k != 0
    forms = [
        OperandForm(block.m, depth, problem.a_layout, transport.value, True, ragged_k, wide),
        OperandForm(depth, block.n, problem.b_layout, transport.value, ragged_k, True, wide),
    ]
    if isinstance(kernel, ExplicitMatmul):
        layouts = [None, None] if tma else kernel.divided()
        for index, layout in enumerate(layouts):
            assert isinstance(layout, ThreadLayout | None)
            forms[index] = replace(
                forms[index],
                threads=layout,
                buffers=kernel.buffers[index],
                swizzle_bytes=kernel.swizzles()[index],
            )
    return forms[0], forms[1]


def walk_form(kernel: GpuKernel) -> WalkForm:
    strategy, problem = kernel.task.strategy, kernel.task.problem
    if isinstance(kernel, ExplicitMatmul):
        return WalkForm(
            kernel.instruction,
            problem.sum_dtype,
            depth=kernel.depth,
            planes_m=kernel.product.owners[0],
            planes_n=kernel.product.owners[1],
            instruction_n=kernel.product.tile_n,
            fenced=kernel.instruction == "wgmma" or strategy.transport == Transport.TMA,
            loader_planes=kernel.loader_planes,
            loader_registers=kernel.loader_registers,
        )
    if strategy.product == Product.DEPTHWISE:
        assert kernel.task.lowering is not None
        return WalkForm("depthwise", "fp32", multiplier=kernel.task.lowering.conv.group_outputs)
    if isinstance(kernel, DirectMatmul):
        product = "outer" if kernel.tile_depth == 1 else strategy.product.value
    elif kernel.instruction == "unit":
        product = "unit"
    else:
        product = _MATRIX_PRODUCTS.get(problem.dtype, "matrix")
    by_hand = strategy.buffering == Buffering.DOUBLE and strategy.transport == Transport.SYNC
    return WalkForm(product, problem.sum_dtype, prefetch=by_hand)


def output_form(kernel: GpuKernel, blueprint: Blueprint) -> OutputForm:
    problem, target, threads = kernel.task.problem, "direct", None
    if blueprint.schedule == Schedule.STREAM_K:
        target = "stream_k"
    elif blueprint.split_k > 1:
        target = "atomic" if blueprint.atomic else "workspace"
    if isinstance(kernel, ExplicitMatmul):
        # No wider than gives each thread its own elements.
        block, planes, lowering = kernel.block, kernel.planes.count, kernel.task.lowering
        each = block.m * block.n // (planes * LANES)
        run = block.m if lowering and lowering.writes_along_pixels else block.n
        threads = cyclic(run, min(kernel.widths.width("out"), each), planes)
    return OutputForm(
        target, problem.scaling, problem.has_bias, problem.activation, threads=threads
    )
