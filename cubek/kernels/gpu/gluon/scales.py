"""Scales that ride the ring with their step's tiles.

A team that loaded its own would wait for memory at every step. Each kind is a vector in each slot:
along M for block scales, where B's one scale is repeated, and along N for a weight's.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cubek.kernels.gpu.gluon import primitives as hw
from cubek.kernels.gpu.gluon.layouts import scales_layout, scales_loading_layout, sums_layout
from cubek.kernels.gpu.jit.scales import address_scales


@gluon.jit
def allocate_scales(KERNEL: tl.constexpr) -> tl.tensor:
    if KERNEL.scales is None:
        buffers = 0
    else:
        COUNT: tl.constexpr = KERNEL.depth * KERNEL.scaled_teams * KERNEL.scales.kinds
        LINES: tl.constexpr = KERNEL.scaled_lines
        buffers = gl.allocate_shared_memory(gl.float32, [COUNT, LINES], scales_layout(KERNEL))
    return buffers


@gluon.jit
def _buffer(
    buffers: tl.tensor,
    slot: tl.tensor,
    TEAM: tl.constexpr,
    KIND: tl.constexpr,
    KERNEL: tl.constexpr,
) -> tl.tensor:
    TEAMS: tl.constexpr = KERNEL.scaled_teams
    return buffers.index((slot * TEAMS + TEAM % TEAMS) * KERNEL.scales.kinds + KIND)


@gluon.jit
def request_scales(
    sources: tl.tuple,
    buffers: tl.tensor,
    sizes: tl.tuple,
    corner: tl.tuple,
    slot: tl.tensor,
    KERNEL: tl.constexpr,
) -> None:
    SCALES: tl.constexpr = KERNEL.scales
    LINES: tl.constexpr = KERNEL.scaled_lines
    TEAMS: tl.constexpr = KERNEL.scaled_teams
    for team in gl.static_range(TEAMS):
        lines = team * LINES + gl.arange(0, LINES, scales_loading_layout(KERNEL))
        places = address_scales(sources, sizes[:3], corner, (lines, lines), SCALES)
        for kind in gl.static_range(len(places)):
            pointers, mask = places[kind]
            into = _buffer(buffers, slot, team, kind, KERNEL)
            hw.copy(into, pointers + 0 * lines, mask & (lines >= 0))


@gluon.jit
def read_scales(
    buffers: tl.tensor, slot: tl.tensor, TEAM: tl.constexpr, KERNEL: tl.constexpr
) -> tl.tuple:
    """Each thread reads those of its own sums."""
    ACROSS: tl.constexpr = 1 if KERNEL.scales.in_blocks != KERNEL.swapped else 0
    KINDS: tl.constexpr = KERNEL.scales.kinds
    scales: tl.tuple = ()
    for kind in gl.static_range(KINDS):
        buffer = _buffer(buffers, slot, TEAM, kind, KERNEL)
        scales += (
            tl.expand_dims(buffer.load(gl.SliceLayout(ACROSS, sums_layout(KERNEL))), ACROSS),
        )
    return scales
