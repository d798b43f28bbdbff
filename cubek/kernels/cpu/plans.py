"""A problem and a blueprint as the `struct plan` that a built library reads."""

import struct
from typing import TypeVar

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.cpu.conv_microkernel import GatheringTile, ImplicitProduct
from cubek.kernels.cpu.depthwise import CpuDepthwise, read_depthwise
from cubek.kernels.cpu.isa import Tile
from cubek.kernels.cpu.microkernel import BlockedGemm, RegisterTile
from cubek.kernels.cpu.placement import read_blueprint
from cubek.kernels.cpu.scratch import allocated_bytes, fit
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.window import Axis
from cubek.ops.matmul.problem import MatmulProblem

_ACTIVATIONS = ("none", "relu", "gelu", "silu")  # in the order of epilogue.h
_NO_AXIS = Axis(size=1, taps=1, stride=1, dilation=1, padding=0)

Read = TypeVar("Read")


def _accepted(outcome: Read | Refusal) -> Read:
    if isinstance(outcome, Refusal):
        raise outcome
    return outcome


def tile_of(blueprint: Blueprint) -> Tile:
    """What the blueprint's library is built for."""
    if blueprint.strategy == CpuDepthwise.name:
        return _accepted(read_depthwise(blueprint))[0]
    tile_type = GatheringTile if blueprint.op == ConvProblem.op else RegisterTile
    return _accepted(read_blueprint(blueprint, tile_type))[0].tile


def describe(problem: GemmProblem, blueprint: Blueprint, geometry: Geometry, threads: int) -> bytes:
    """`threads` is how many to make room for. The plan is right with any number."""
    if isinstance(problem, MatmulProblem):
        fields = _matmul(problem, *_accepted(read_blueprint(blueprint)), geometry)
    elif blueprint.strategy == CpuDepthwise.name:
        fields = _depthwise(problem, _accepted(read_depthwise(blueprint))[1])
    else:
        fields = _conv(problem, *_accepted(read_blueprint(blueprint)), threads)
    return struct.pack(f"{len(fields)}q", *fields)


def conv_scratch_bytes(problem: ConvProblem, blueprint: Blueprint, threads: int) -> int:
    """The most that a launch planned for `threads` allocates, however many it then runs on."""
    if blueprint.strategy == CpuDepthwise.name:
        across_channels = _accepted(read_depthwise(blueprint))[0].across_channels
        return allocated_bytes(problem.tensors[1].elements) if across_channels else 0
    kernel, shares = _accepted(read_blueprint(blueprint))
    return fit(ImplicitProduct.of(problem), kernel, shares, threads).extra_bytes


def _blocking(problem: GemmProblem, kernel: BlockedGemm, shares: Size) -> list[int]:
    return [
        *(kernel.block.m, kernel.block.n, kernel.block.k, shares.m, shares.n, shares.k),
        *(kernel.pack_a, kernel.pack_b, _ACTIVATIONS.index(problem.activation)),
    ]


def _matmul(
    problem: MatmulProblem, kernel: BlockedGemm, shares: Size, geometry: Geometry
) -> list[int]:
    a_strides = (geometry.a_lead, 1) if problem.a_layout == "row" else (1, geometry.a_lead)
    b_strides = (1, geometry.b_lead) if problem.b_layout == "row" else (geometry.b_lead, 1)
    splits = min(shares.k, ceil_div(problem.k, kernel.tile.isa.lanes))  # so that none is empty
    return [
        *(problem.m, problem.n, problem.k, problem.batch),
        *(geometry.a_batch, *a_strides, geometry.b_batch, *b_strides),
        *_blocking(problem, kernel, Size(shares.m, shares.n, splits)),
    ]


def _axes(problem: ConvProblem) -> list[tuple[Axis, int]]:
    """Three axes and their steps in the input. Idle ones go first, so that rows are long."""
    steps = problem.tensors[0].strides[2:]
    axes = [
        (axis, step) for axis, step in zip(problem.axes, steps, strict=True) if axis.padded_size > 1
    ]
    return [(_NO_AXIS, 1)] * (3 - len(axes)) + axes


def _window(problem: ConvProblem, x_taps_merged: bool = False) -> list[int]:
    """`struct window`."""
    fields = []
    for index, (axis, step) in enumerate(_axes(problem)):
        taps = 1 if x_taps_merged and index == 2 else axis.taps
        fields += [axis.size, axis.out_size, taps, axis.stride, axis.dilation, axis.padding, step]
    return [*fields, *problem.tensors[0].strides[:2]]


def _gather(problem: ConvProblem, into_lines: bool) -> list[int]:
    """`struct gather`."""
    (x, weight, _), channels = problem.tensors, problem.group_inputs
    if not weight.channels_last and not weight.has_one_layout:
        return [*_window(problem), channels, problem.taps, 0]
    across, step = _axes(problem)[-1]
    adjacent = step == channels and across.dilation == 1 and (x.channels_last or channels == 1)
    if into_lines and adjacent:
        *axes, image_step, _ = _window(problem, x_taps_merged=True)
        return [*axes, image_step, 1, channels * across.taps, 1, channels]
    return [*_window(problem), channels, 1, 0]


def _conv(problem: ConvProblem, kernel: BlockedGemm, shares: Size, threads: int) -> list[int]:
    item = ImplicitProduct.of(problem)
    fitted, product = fit(item, kernel, shares, threads), item.product
    x = problem.tensors[0]
    image_step, channel_step, *_, pixel_step = x.strides
    # Each operand's strides: of the batch, of a row of A or column of B, of K, and of a group.
    of_weight = (0, product.k, 1, problem.group_outputs * product.k)
    in_matrix = (0, 0) if item.gathers else (pixel_step, channel_step)
    of_input = (image_step, *in_matrix, problem.group_inputs * channel_step)
    a, b = (of_weight, of_input) if item.filters_down else (of_input, of_weight)
    return [
        *(product.m, product.n, product.k, x.shape[0] if item.filters_down else 1),
        *(*a[:3], *b[:3]),
        *_blocking(problem, fitted.kernel, fitted.shares),
        *(problem.groups, a[3], b[3], item.filters_down, item.gathers, fitted.most_busy),
        *_gather(problem, into_lines=kernel.tile.along_k or not item.filters_down),
    ]


def _depthwise(problem: ConvProblem, shares: Size) -> list[int]:
    image_step, filter_step, *_, pixel_step = problem.tensors[2].strides
    return [
        *_window(problem),
        *(problem.input[0], problem.groups, problem.group_outputs),
        *(image_step, filter_step, pixel_step),
        *(shares.m, shares.n, _ACTIVATIONS.index(problem.activation)),
    ]
