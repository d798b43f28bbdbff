"""`cpu_conv`, and a convolution's window as the templates read it."""

from pathlib import Path
from typing import Any

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.operand import Geometry
from cubek.core.tiling import Size, ceil_div
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.cost import COPY_RATE, SCALAR_RATE, TRANSPOSE_RATE
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, BlockedGemm
from cubek.kernels.cpu.routine import BlockedRoutine, blocking, packed
from cubek.ops.conv.cpu.microkernel import BlockedConv, ConvMatrices, fit
from cubek.ops.conv.fields import FORWARD
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.conv.window import Axis
from cubek.ops.matmul.problem import MatmulProblem

_NO_AXIS = Axis(size=1, taps=1, stride=1, dilation=1, padding=0)


class CpuConv(BlockedRoutine[ConvProblem]):
    op = "conv"
    name = "cpu_conv"
    microkernel = BlockedConv
    template = Path(__file__).with_name("conv.c")

    def item(self, problem: ConvProblem) -> ConvMatrices:
        return ConvMatrices.of(problem)

    def matrices(self, problem: ConvProblem) -> MatmulProblem:
        return self.item(problem).gemm

    def fitted(
        self, hardware: Hardware, problem: ConvProblem, kernel: BlockedGemm, shares: Size
    ) -> tuple[BlockedGemm, Size]:
        fitted = fit(self.item(problem), kernel, shares, hardware.workers)
        return fitted.kernel, fitted.shares

    def needs(self, problem: ConvProblem, kernel: BlockedGemm) -> dict[str, Any]:
        item, packs = self.item(problem), (kernel.pack_a, kernel.pack_b)
        for name, is_packed, ready in zip("ab", packs, item.lie_ready(kernel.tile), strict=True):
            if not (is_packed or ready):
                raise Refusal(Cause.LAYOUT, f"with these layouts, this tile must pack {name}")
        pointwise = not packs[item.filters_down]  # the input is then read where it lies
        return {"conv_pass": FORWARD, "conv_layouts": problem.layouts, "pointwise": pointwise}

    def time_us(
        self,
        hardware: Hardware,
        item: Any,
        kernel: BlockedGemm,
        share: Size,
        counts: KernelEstimate,
    ) -> float:
        b_bytes = kernel.pack_b * share.n * share.k * FLOAT_BYTES
        b_bytes *= ceil_div(share.m, kernel.block.m)
        a_bytes = counts.packed_bytes - b_bytes
        input_bytes, weight_bytes = (b_bytes, a_bytes) if item.filters_down else (a_bytes, b_bytes)
        weight_rate = COPY_RATE if item.filters_down or kernel.tile.along_k else TRANSPOSE_RATE
        pack_us = input_bytes / _input_rate(item, kernel) + weight_bytes / weight_rate
        return cost.time_us(hardware, item.gemm, kernel, share, counts, pack_us)

    def scratch_bytes(self, problem: ConvProblem, blueprint: Blueprint, threads: int) -> int:
        """The most that a launch planned for `threads` allocates, however many it then runs on."""
        return fit(self.item(problem), *self.read(blueprint), threads).extra_bytes

    def plan(
        self, problem: ConvProblem, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> bytes:
        item, x = self.item(problem), problem.tensors[0]
        fitted, gemm = fit(item, *self.read(blueprint), threads), item.gemm
        image_step, channel_step, *_, pixel_step = x.strides
        # Each operand's strides: of the batch, of a row of A or column of B, of K, and of a group.
        of_weight = (0, gemm.k, 1, problem.group_outputs * gemm.k)
        in_matrix = (0, 0) if item.gathers else (pixel_step, channel_step)
        of_input = (image_step, *in_matrix, problem.group_inputs * channel_step)
        a, b = (of_weight, of_input) if item.filters_down else (of_input, of_weight)
        return packed(
            *(gemm.m, gemm.n, gemm.k, x.shape[0] if item.filters_down else 1),
            *(*a[:3], *b[:3]),
            *blocking(problem, fitted.kernel, fitted.shares),
            *(problem.groups, a[3], b[3], item.filters_down, item.gathers, fitted.most_busy),
            *_gather(problem, into_lines=fitted.kernel.tile.along_k or not item.filters_down),
        )


def _input_rate(item: ConvMatrices, kernel: BlockedGemm) -> float:
    """How fast a convolution's input is packed, which depends on what lies together in it."""
    problem, (x, weight, _) = item.problem, item.problem.tensors
    into_lines = kernel.tile.along_k or not item.filters_down
    if not item.gathers:
        return COPY_RATE if x.channels_last == into_lines else TRANSPOSE_RATE
    if into_lines:
        in_runs = x.channels_last and (weight.channels_last or weight.has_one_layout)
        return COPY_RATE if in_runs else SCALAR_RATE
    if x.channels_last or problem.stride[-1] not in (1, 2, 4):
        return SCALAR_RATE / 2
    return COPY_RATE / problem.stride[-1] * kernel.tile.isa.lanes / 16


def _axes(problem: ConvProblem) -> list[tuple[Axis, int]]:
    """Three axes and their steps in the input. Idle ones go first, so that rows are long."""
    steps = problem.tensors[0].strides[2:]
    axes = [
        (axis, step) for axis, step in zip(problem.axes, steps, strict=True) if axis.padded_size > 1
    ]
    return [(_NO_AXIS, 1)] * (3 - len(axes)) + axes


def window_fields(problem: ConvProblem, x_taps_merged: bool = False) -> list[int]:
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
        return [*window_fields(problem), channels, problem.taps, 0]
    across, step = _axes(problem)[-1]
    adjacent = step == channels and across.dilation == 1 and (x.channels_last or channels == 1)
    if into_lines and adjacent:
        *axes, image_step, _ = window_fields(problem, x_taps_merged=True)
        return [*axes, image_step, 1, channels * across.taps, 1, channels]
    return [*window_fields(problem), channels, 1, 0]
