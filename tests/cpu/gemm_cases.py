"""Blueprints and operands for the CPU kernel, well beyond what its own search would try."""

from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import strategies as st

from cubek.core.blueprint import Blueprint
from cubek.core.operand import Geometry
from cubek.core.tiling import Size, TilingScheme
from cubek.kernels.cpu.compiler import ISAS, Compiler, find_compiler
from cubek.kernels.cpu.device import probe
from cubek.kernels.cpu.microkernel import RegisterTile
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.ops.matmul.problem import MatmulProblem

FLOAT_ISAS = [name for name, isa in ISAS.items() if isa.is_general]
HOST_ISAS = tuple(name for name in probe().features if name in FLOAT_ISAS)
_ONE_SHARE = Size(1, 1, 1)
_SMALL_BLOCK = Size(2, 2, 16)

needs_vectors = pytest.mark.skipif(not HOST_ISAS, reason="this CPU has no AVX2, AVX-512 or NEON")
needs_openmp = pytest.mark.skipif(
    not (isinstance(find_compiler(), Compiler) and find_compiler().openmp),
    reason="the C compiler cannot build for torch's OpenMP",
)


def shipped_tiles(isa: str) -> list[RegisterTile]:
    return RegisterTile.settings(replace(probe(), features=(isa,)))


def first_tile(isa: str, *, along_k: bool = False) -> RegisterTile:
    return next(tile for tile in shipped_tiles(isa) if tile.along_k == along_k)


def both_forms(isas) -> list[RegisterTile]:
    return [first_tile(isa, along_k=along_k) for isa in isas for along_k in (False, True)]


def tile_name(tile: RegisterTile) -> str:
    return f"{tile.isa.name}-{tile.size}"


def blueprint_of(tile, *, partition=_SMALL_BLOCK, shares=_ONE_SHARE, pack="ab") -> Blueprint:
    return Blueprint(
        strategy="cpu_gemm",
        tiling=TilingScheme(tile.size, partition, Size(shares.m, shares.n, 1)),
        split_k=shares.k,
        knobs={"isa": tile.isa.name, "pack": pack},
    )


@dataclass(frozen=True)
class Case:
    problem: MatmulProblem
    blueprint: Blueprint
    geometry: Geometry

    def operands(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Small integers, with NaN in every gap, on storage that ends with the last element."""
        problem, geometry = self.problem, self.geometry
        generator = torch.Generator().manual_seed(0)

        def operand(rows, cols, layout, batch_stride, lead):
            shape = (problem.batch, rows, cols)
            strides = (batch_stride, *((lead, 1) if layout == "row" else (1, lead)))
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            storage = torch.full((span,), torch.nan, dtype=TORCH_DTYPES[problem.dtype])
            view = storage.as_strided(shape, strides)
            distinct = view if batch_stride else view[:1]
            distinct.copy_(torch.randint(-8, 9, distinct.shape, generator=generator))
            return view

        return (
            operand(problem.m, problem.k, problem.a_layout, geometry.a_batch, geometry.a_lead),
            operand(problem.k, problem.n, problem.b_layout, geometry.b_batch, geometry.b_lead),
        )


def _extents(unit: int, most: int):
    """Any size, and more often one beside a multiple of `unit`."""
    edges = [count * unit + offset for count in (1, 2, 3) for offset in (-1, 0, 1)]
    return st.integers(1, most) | st.sampled_from([1, *filter(None, edges)])


@st.composite
def cases(draw, tile: RegisterTile, *, dense: bool = False, dtype: str = "fp32") -> Case:
    layouts, counts = st.sampled_from(["row", "col"]), st.integers(1, 3)
    problem = MatmulProblem(
        draw(_extents(tile.rows, 40)),
        draw(_extents(tile.cols, 150)),
        draw(_extents(tile.isa.lanes, 100)),
        dtype,
        batch=draw(counts),
        a_layout=draw(layouts),
        b_layout=draw(layouts),
    )
    pack_a = problem.a_layout == "col" or dtype != "fp32" or draw(st.booleans())
    pack_b = problem.b_layout != ("col" if tile.along_k else "row") or draw(st.booleans())
    pack_b = pack_b or not tile.reads_in_place
    tiles = st.sampled_from([1, 2, 3, 5, 64])
    blueprint = blueprint_of(
        tile,
        partition=Size(draw(tiles), draw(tiles), draw(tiles)),
        shares=Size(draw(counts), draw(counts), draw(st.sampled_from([1, 1, 2, 3, 50]))),
        pack="a" * pack_a + "b" * pack_b or "none",
    )
    if dense:
        return Case(problem, blueprint, problem.geometry)

    def strides(elements, run):
        gaps = st.sampled_from([0, 0, 1, 7])
        lead = run + draw(gaps)
        return 0 if draw(st.booleans()) else elements // run * lead + draw(gaps), lead

    geometry = Geometry(
        *strides(problem.m * problem.k, problem.a_run),
        *strides(problem.k * problem.n, problem.b_run),
        (problem.batch, problem.m, problem.n),
    )
    return Case(problem, blueprint, geometry)


def exact_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.double() @ b.double()).to(a.dtype)


def assert_finishes(got, sums, problem, blueprint=None):
    """That it is `sums` activated and rounded once: exactly, but for a GELU's or SiLU's error."""
    name = problem.activation
    exact = sums if name == "none" else getattr(torch.nn.functional, name)(sums)
    allowed = 2.5e-7 * sums.abs().clamp(min=1) * (name in ("gelu", "silu"))
    low, high = ((exact + error).to(got.dtype) for error in (-allowed, allowed))
    assert got.shape == exact.shape
    assert ((low <= got) & (got <= high)).all(), f"{problem} by {blueprint}"
