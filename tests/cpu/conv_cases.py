"""Seeded convolutions and blueprints for the CPU kernels, well beyond what a sweep would try."""

from dataclasses import replace
from itertools import chain, islice, repeat
from random import Random

import torch
from torch.nn import functional

from cubek.core.blueprint import Blueprint
from cubek.core.fields import EPILOGUES
from cubek.core.tiling import Size, TilingScheme
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import ISAS
from cubek.kernels.cpu.device import CpuDevice
from cubek.kernels.cpu.microkernel import RegisterTile
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.ops.conv.cpu.depthwise import DepthwiseTile
from cubek.ops.conv.cpu.microkernel import ConvMatrices
from cubek.ops.conv.fields import FORMATS
from cubek.ops.conv.problem import ConvProblem
from tests.cpu.gemm_cases import assert_finishes, blueprint_of

_ONE = Size(1, 1, 1)


def small_tiles(isas) -> list[RegisterTile | DepthwiseTile]:
    """Each form of both kernels, small enough to build quickly."""
    return [
        tile
        for isa in map(ISAS.get, isas)
        for tile in (
            RegisterTile(isa, 3, 2 * isa.lanes, along_k=False),
            RegisterTile(isa, 2, 3, along_k=True),
            DepthwiseTile(isa, 4, 2 * isa.lanes, across_channels=True),
            DepthwiseTile(isa, 3 * isa.lanes, 1, across_channels=False),
        )
    ]


def form_name(tile) -> str:
    if isinstance(tile, DepthwiseTile):
        return f"{tile.isa.name}-across-{'channels' if tile.across_channels else 'positions'}"
    return f"{tile.isa.name}-along-{'k' if tile.along_k else 'n'}"


def _random_axis(rng: Random, longest: int) -> tuple[int, int, int, int, int]:
    size, stride = rng.randint(1, longest), rng.choice([1, 1, 1, 2, 2, 3, 4, 5])
    kind = rng.choice(["usual"] * 5 + ["whole input", "wide padding", "same"])
    if kind == "whole input":
        return size, size, stride, 0, 1
    taps, dilation = rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 1, 2, 3])
    span = (taps - 1) * dilation + 1
    if kind == "same":
        return size, taps, 1, span // 2, dilation
    padding = span + rng.randint(0, 2) if kind == "wide padding" else rng.randint(0, span // 2)
    return max(size, span - 2 * padding), taps, stride, padding, dilation


def random_problem(rng: Random, *, depthwise=False, fused=True) -> ConvProblem:
    rank = rng.choice([1, 2, 2, 3])
    longest = {1: [70], 2: [7, rng.choice([8, 36])], 3: [3, 4, 9]}[rank]
    sizes, taps, stride, padding, dilation = zip(
        *(_random_axis(rng, n) for n in longest), strict=True
    )
    extra = [int(rng.random() < 0.15) for _ in longest]
    if rng.random() < 0.2:
        taps, stride, padding, extra = (1,) * rank, rng.choice([1, 1, 2]), 0, 0
    if depthwise or rng.random() < 0.1:
        groups, inputs = rng.choice([1, 3, 8, 17, 37] if depthwise else [2, 5]), 1
        outputs = rng.choice([1, 1, 1, 2, 3])
    else:
        groups, outputs = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 7, 16, 17, 36])
        inputs = rng.choice([1, 3, 3, 4, 19, 70 if max(taps) < 3 else 8])
    return ConvProblem(
        (rng.randint(1, 3), groups * inputs, *sizes), (groups * outputs, inputs, *taps),
        stride=stride, padding=padding, dilation=dilation, extra_padding=extra, groups=groups,
        layout=rng.choice(FORMATS),
        weight_layout=rng.choice(["same", "same", *FORMATS]),
        out_layout=rng.choice(["auto", "auto", *FORMATS]),
        epilogue=rng.choice(EPILOGUES) if fused else "none",
    )  # fmt: skip


def edge_problems(*, depthwise=False) -> list[ConvProblem]:
    """The cases that a random draw must not be trusted to reach, in each memory format."""
    return [
        ConvProblem(
            (2, channels, *sizes), (2 * channels, 1 if depthwise else channels, *taps),
            groups=channels if depthwise else 1, layout=layout, **window,
        )
        for layout in FORMATS
        for channels, sizes, taps, window in (
            (1, (9, 21), (3, 3), {"padding": 1}),
            (3, (11, 37), (7, 7), {"stride": 2, "padding": 3}),
            (3, (9, 83), (5, 5), {"stride": 4, "padding": 2}),
            (1, (2, 60), (2, 33), {"padding": 1}),  # past gather.h's MAX_ROW_TAPS
            (3, (5, 18), (5, 18), {}),  # the filter is the whole input
            (3, (4, 5), (2, 3), {"padding": (3, 20)}),  # whole vectors see only padding
            (70, (7, 7), (1, 1), {}),  # one column past the last whole vector
        )
    ]  # fmt: skip


def conv_blueprint(tile, **settings) -> Blueprint:
    return replace(blueprint_of(tile, **settings), op="conv", strategy="cpu_conv")


def depthwise_blueprint(tile, shares=_ONE) -> Blueprint:
    return Blueprint(
        op="conv",
        strategy="cpu_depthwise",
        tiling=TilingScheme(Size(tile.positions, tile.channels, 1), _ONE, replace(shares, k=1)),
        knobs={"isa": tile.isa.name, "across": "channels" if tile.across_channels else "positions"},
    )


def random_blueprint(rng: Random, tile, problem: ConvProblem) -> Blueprint:
    shares = Size(rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 1, 2, 50]))
    if isinstance(tile, DepthwiseTile):
        return depthwise_blueprint(tile, shares)
    item = ConvMatrices.of(problem)
    gathered = "ab"[item.filters_down] * (not problem.is_pointwise)
    pack = "".join(
        name
        for name, ready in zip("ab", item.lie_ready(tile), strict=True)
        if not ready or name == gathered or rng.random() < 0.3
    )
    partition = Size(*rng.choices([1, 2, 5, 64], k=2), rng.choice([1, 5, 16, 100, 500]))
    return conv_blueprint(tile, partition=partition, shares=shares, pack=pack or "none")


def cases_for(tile, count: int, *, fused=True, dtype="fp32") -> list[tuple[ConvProblem, Blueprint]]:
    """The edge cases that `tile` can run, then random ones, up to `count`."""
    rng, depthwise = Random(form_name(tile)), isinstance(tile, DepthwiseTile)
    drawn = (random_problem(rng, depthwise=depthwise, fused=fused) for _ in repeat(None))
    problems = (replace(p, dtype=dtype) for p in chain(edge_problems(depthwise=depthwise), drawn))
    runnable = (each for each in problems if not (depthwise and tile.layout_refusal(each)))
    return [(each, random_blueprint(rng, tile, each)) for each in islice(runnable, count)]


def operands_of(problem: ConvProblem):
    """Small multiples of a power of two, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape, strides, scale):
        values = torch.randint(-8, 9, shape, generator=generator) * scale
        return torch.empty_strided(shape, strides, dtype=TORCH_DTYPES[problem.dtype]).copy_(values)

    x, weight, _ = problem.pass_tensors
    bias = drawn(problem.weight[:1], (1,), 1 / 4) if problem.has_bias else None
    return drawn(x.shape, x.strides, 1 / 64), drawn(weight.shape, weight.strides, 1), bias


def sums_in_float64(problem: ConvProblem, x, weight, bias=None):
    after = [side for extra in reversed(problem.extra_padding) for side in (0, extra)]
    return getattr(functional, f"conv{problem.rank}d")(
        functional.pad(x.double().contiguous(), after),
        weight.double().clone(memory_format=torch.contiguous_format),
        None if bias is None else bias.double(),
        *(problem.stride, problem.padding, problem.dilation, problem.groups),
    )


def assert_convolves(got, problem: ConvProblem, operands, blueprint=None):
    assert_finishes(got, sums_in_float64(problem, *operands), problem, blueprint)


def launched(problem: ConvProblem, blueprint: Blueprint, x, weight, bias=None):
    launch = selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)
    return launch(x, weight, bias)
