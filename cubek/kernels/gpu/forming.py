"""From a microkernel to the forms that its jitted pieces are compiled with."""

from dataclasses import replace

from cubek.core.blueprint import Schedule
from cubek.kernels.gpu.forms import OperandForm, OutputForm, WalkForm
from cubek.kernels.gpu.planning.direct import DirectMatmul
from cubek.kernels.gpu.planning.division import LANES, ThreadLayout, cyclic
from cubek.kernels.gpu.planning.explicit import SWIZZLES, ExplicitMatmul
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.specialized import Consumers, SpecializedMatmul
from cubek.kernels.gpu.planning.staging import StagedMatmul
from cubek.kernels.gpu.planning.strategy import Buffering, Product, Transport

_MATRIX_PRODUCTS = {"fp32": "tf32", "int8": "int8"}
_INSTRUCTION_BYTES = 32  # along K


def operand_forms(kernel: GpuKernel, wide: bool) -> tuple[OperandForm, OperandForm]:
    problem, part, transport = kernel.task.problem, kernel.part, kernel.task.strategy.transport
    depth = kernel.tile_depth if isinstance(kernel, DirectMatmul) else part.k
    tma = transport == Transport.TMA
    ragged_k = not tma and problem.k % part.k != 0
    forms = [
        OperandForm(part.m, depth, problem.a_layout, transport.value, True, ragged_k, wide),
        OperandForm(depth, part.n, problem.b_layout, transport.value, ragged_k, True, wide),
    ]
    if isinstance(kernel, ExplicitMatmul):
        layouts = [None, None] if tma else kernel.divided()
        clusters = ("rows", "cols" if kernel.instruction == "tcgen05" else "both")
        for index, layout in enumerate(layouts):
            assert isinstance(layout, ThreadLayout | None)
            forms[index] = replace(
                forms[index],
                threads=layout,
                buffers=kernel.buffers[index],
                swizzle_bytes=kernel.swizzles()[index],
                element_bytes=problem.element_bytes,
                parts=kernel.parts[index],
                cluster=clusters[index] if kernel.cubes > 1 else "",
            )
    return forms[0], forms[1]


def walk_form(kernel: GpuKernel, placement: Placement) -> WalkForm:
    strategy, problem = kernel.task.strategy, kernel.task.problem
    if isinstance(kernel, ExplicitMatmul):
        return _explicit_walk(kernel, placement)
    if strategy.product == Product.DEPTHWISE:
        assert kernel.task.lowering is not None
        return WalkForm("depthwise", "fp32", multiplier=kernel.task.lowering.conv.group_outputs)
    by_hand = strategy.buffering == Buffering.DOUBLE and strategy.transport == Transport.SYNC
    if isinstance(kernel, DirectMatmul):
        product = "outer" if kernel.tile_depth == 1 else strategy.product.value
        return WalkForm(product, problem.sum_dtype, prefetch=by_hand)
    assert isinstance(kernel, StagedMatmul)
    return WalkForm(
        "unit" if kernel.instruction == "unit" else _MATRIX_PRODUCTS.get(problem.dtype, "matrix"),
        problem.sum_dtype,
        prefetch=by_hand,
        swapped=kernel.product.swapped,
        promoted=kernel.product.promotes(kernel.task),
        fenced=kernel.lacks_fence and kernel.instruction == "wgmma",
    )


def _explicit_walk(kernel: ExplicitMatmul, placement: Placement) -> WalkForm:
    problem, (down, across) = kernel.task.problem, kernel.team_owners
    walk = WalkForm(
        kernel.instruction,
        problem.sum_dtype,
        swapped=kernel.product.swapped,
        promoted=kernel.product.promotes(kernel.task),
        fenced=kernel.instruction != "mma" or kernel.task.strategy.transport == Transport.TMA,
        depth=kernel.depth,
        planes_m=down,
        planes_n=across,
        instruction_n=kernel.product.tile_n,
        instruction_k=_INSTRUCTION_BYTES // problem.element_bytes,
    )
    if not isinstance(kernel, SpecializedMatmul):
        return walk
    return replace(
        walk,
        loader_planes=kernel.loader_planes,
        loader_registers=kernel.loader_registers,
        teams=kernel.teams,
        team_registers=kernel.team_registers,
        takes_turns=kernel.consumers == Consumers.PING_PONG,
        cubes=kernel.cubes,
        sum_buffers=(kernel.instruction == "tcgen05") * (1 + placement.several_stages),
    )


def output_form(kernel: GpuKernel, placement: Placement) -> OutputForm:
    problem, span = kernel.task.problem, kernel.span
    finishing = (problem.scaling, problem.has_bias, problem.activation)
    form = OutputForm("direct", *finishing, strip_cols=kernel.strip_cols(placement))
    if placement.schedule == Schedule.STREAM_K or placement.in_launch:
        target = "in_launch" if placement.in_launch else "stream_k"
        form = replace(
            form, target=target, slot_rows=span.m, slot_cols=span.n, splits=placement.split_k
        )
    elif placement.split_k > 1:
        form = replace(form, target="atomic" if placement.atomic else "workspace")
    if not isinstance(kernel, ExplicitMatmul):
        return form
    rows, cols, lowering = kernel.part.m, form.strip_cols, kernel.task.lowering
    if placement.tma_store:
        size = problem.out_type.size_bytes
        box = OperandForm(
            *(rows, cols, "row", "tma", True, True, False),
            buffers=min(2, kernel.part.n // cols),
            swizzle_bytes=min(SWIZZLES[-1], cols * size),
            element_bytes=size,
            cluster="rows" if kernel.cubes > 1 else "",
        )
        return replace(form, box=box)
    # No wider than gives each thread its own elements.
    rows, planes = rows // kernel.cubes, kernel.team_planes
    each = max(1, rows * cols // (planes * LANES))
    run = rows if lowering and lowering.writes_along_pixels else cols
    threads = cyclic(run, min(kernel.widths.width("out"), each), planes)
    return replace(form, threads=threads)
