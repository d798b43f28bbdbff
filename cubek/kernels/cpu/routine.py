"""What the CPU's strategies share: how threads divide work, and what a blueprint means.

The tile is the register block, the partition the cache block, and the stage the grid of threads.
"""

import struct
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.core.routine import Candidate, Kernel, Op, Routine, accepted, refuse
from cubek.core.tiling import Level, Size, TilingScheme, ceil_div, round_up
from cubek.kernels.cpu import cost
from cubek.kernels.cpu.compiler import ELEMENTS, ISAS, Isa, Library, Tile
from cubek.kernels.cpu.microkernel import FLOAT_BYTES, BlockedGemm, RegisterTile
from cubek.kernels.launch import Launch
from cubek.ops.matmul.problem import MatmulProblem

MAX_SCRATCH_BYTES = 64 * 2**20  # for one thread; past any cache, so no useful block needs more
MAX_SHARES = 4096
_MAX_BLOCK = 2**32
_PACKING = {"none": (False, False), "a": (True, False), "b": (False, True), "ab": (True, True)}
_MAX_SPLIT_OUTPUTS = 2**16  # each share of K has a copy of C, which must stay in its L2
_MIN_SPLIT_DEPTH = 32
_ACTIVATIONS = ("none", "relu", "gelu", "silu")  # in the order of epilogue.h

# From a library and its plan to a launch on a problem's operands.
Loader = Callable[[Library, bytes, GemmProblem, Geometry], Launch]


class CpuRoutine(Routine[Op, Kernel]):
    template: ClassVar[Path]

    @abstractmethod
    def tile(self, blueprint: Blueprint) -> Tile:
        """What the blueprint's library is built around."""

    @abstractmethod
    def plan(self, problem: Op, blueprint: Blueprint, geometry: Geometry, threads: int) -> bytes:
        """The template's `struct plan`. It has room for `threads`, and is right with any number."""

    def library(self, problem: Op, blueprint: Blueprint) -> Library:
        return Library(self.template, self.tile(blueprint), problem.is_fused, problem.dtype)

    def panel(self, blueprint: Blueprint) -> int:
        """The width of the panels that it wants a weight in; 0 if it reads B as the call has it."""
        return 0

    def filters(self, problem: Op, blueprint: Blueprint) -> tuple[int, ...]:
        """The fields of the `Filters` that it wants a weight in, if any."""
        return ()

    def bind(
        self, load: Loader, problem: Op, blueprint: Blueprint, geometry: Geometry, threads: int
    ) -> Launch:
        """A strategy that does more than call its library wraps this."""
        plan = self.plan(problem, blueprint, geometry, threads)
        return load(self.library(problem, blueprint), plan, problem, geometry)

    def device_refusal(self, hardware: Hardware, problem: Op) -> Refusal | None:
        if ISAS.keys().isdisjoint(hardware.features):
            return Refusal(
                Cause.FEATURE, f"needs AVX2, AVX-512 or NEON, which {hardware.name} lacks"
            )
        if problem.dtype not in ELEMENTS:
            known = ", ".join(ELEMENTS)
            return Refusal(Cause.DTYPE, f"our CPU kernels take {known}, not {problem.dtype}")
        return None

    def blueprint(
        self, problem: Op, tile: Tile, knobs: dict[str, Any], needs: dict[str, Any], **fields: Any
    ) -> Blueprint:
        isa, dtype = tile.isa, "bf16" if tile.isa.bf16_dot else problem.dtype
        requires = Requirements(device_kind="cpu", features=(isa.feature,), dtype=dtype, **needs)
        knobs = {"isa": isa.name, **knobs}
        return Blueprint(op=self.op, strategy=self.name, knobs=knobs, requires=requires, **fields)


class BlockedRoutine(CpuRoutine[Op, BlockedGemm]):
    """One whose template includes gemm.h."""

    @abstractmethod
    def matrices(self, problem: Op) -> MatmulProblem:
        """The product that the template runs."""

    @abstractmethod
    def needs(self, problem: Op, kernel: BlockedGemm) -> dict[str, Any]:
        """The fields of its requirements that are the operation's own."""

    def time_us(
        self,
        hardware: Hardware,
        item: Any,
        kernel: BlockedGemm,
        share: Size,
        counts: KernelEstimate,
    ) -> float:
        return cost.time_us(hardware, item, kernel, share, counts)

    def place(self, hardware: Hardware, problem: Op, kernel: BlockedGemm) -> Iterator[Candidate]:
        gemm, tile = self.matrices(problem), kernel.tile
        rows, cols = ceil_div(gemm.m, tile.rows), ceil_div(gemm.n, tile.isa.lanes)
        grids = thread_grids(hardware.workers, gemm.batch, rows, cols)
        splits = min(hardware.workers // gemm.batch, gemm.k // _MIN_SPLIT_DEPTH)
        if splits > 1 and gemm.batch * gemm.m * gemm.n <= _MAX_SPLIT_OUTPUTS:
            grids.append(Size(1, 1, splits))
        for shares in grids:
            yield self.candidate(hardware, problem, *self.fitted(hardware, problem, kernel, shares))

    def fitted(
        self, hardware: Hardware, problem: Op, kernel: BlockedGemm, shares: Size
    ) -> tuple[BlockedGemm, Size]:
        """As they will run, so that no two candidates come to the same launch."""
        return kernel, shares

    def candidate(
        self, hardware: Hardware, problem: Op, kernel: BlockedGemm, shares: Size
    ) -> Candidate:
        gemm, item, tile = self.matrices(problem), self.item(problem), kernel.tile
        size, block = tile.size, kernel.block
        partition = Size(block.m // size.m, block.n // size.n, block.k // size.k)
        tiling = TilingScheme(size, partition, Size(shares.m, shares.n, 1))
        knobs = {"pack": "a" * kernel.pack_a + "b" * kernel.pack_b or "none"}
        needs = self.needs(problem, kernel)
        needs["max_outputs"] = _MAX_SPLIT_OUTPUTS if shares.k > 1 else None
        blueprint = self.blueprint(problem, tile, knobs, needs, tiling=tiling, split_k=shares.k)
        share = Size(
            min(gemm.m, round_up(ceil_div(gemm.m, shares.m), tile.rows)),
            min(gemm.n, round_up(ceil_div(gemm.n, shares.n), tile.isa.lanes)),
            ceil_div(gemm.k, shares.k),
        )
        counts = KernelEstimate(cubes=gemm.batch * shares.m * shares.n * shares.k)
        kernel.estimate(item, share, CubePlanes(1, 1), counts)
        return Candidate(blueprint, self.time_us(hardware, item, kernel, share, counts))

    def _adopt(self, hardware: Hardware, problem: Op, blueprint: Blueprint) -> Candidate:
        kernel, shares = self.read(blueprint)
        if problem.element_bytes < FLOAT_BYTES and not kernel.pack_a:
            raise Refusal(Cause.DTYPE, f"{problem.dtype} is widened as it is packed: pack a or ab")
        if not (kernel.pack_b or kernel.tile.reads_in_place):
            raise refuse(f"with {kernel.tile.isa.name}, vectors along N must pack ab")
        return with_no_other_fields(self.candidate(hardware, problem, kernel, shares), blueprint)

    def read(self, blueprint: Blueprint) -> tuple[BlockedGemm, Size]:
        """The blocked product and the grid of threads that it describes. Raises a Refusal."""
        tiling, isa, packing = read_knobs(blueprint, "pack", _PACKING)
        if tiling.tile.k not in (1, isa.lanes):
            raise refuse(f"tile.k must be 1, or {isa.lanes} for vectors along K")
        tile = RegisterTile(isa, tiling.tile.m, tiling.tile.n, along_k=tiling.tile.k > 1)
        block = tiling.elements(Level.PARTITION)
        kernel = self.microkernel(tile, block, *_PACKING[packing])
        if kernel.scratch_bytes > MAX_SCRATCH_BYTES or max(block.m, block.n) > _MAX_BLOCK:
            raise refuse(f"a cache block of {block} is larger than any cache")
        shares = Size(tiling.stage.m, tiling.stage.n, blueprint.split_k)
        return accepted(shares_refusal(shares) or tile.refusal() or (kernel, shares))

    def tile(self, blueprint: Blueprint) -> Tile:
        return self.read(blueprint)[0].tile


def read_knobs(
    blueprint: Blueprint, name: str, values: Collection[str]
) -> tuple[TilingScheme, Isa, str]:
    """Its tiling, its instruction set, and the value of its one other knob."""
    tiling, knobs = blueprint.tiling, blueprint.knobs
    isa, value = ISAS.get(str(knobs.get("isa"))), str(knobs.get(name))
    if tiling is None or isa is None or value not in values or len(knobs) != 2:
        raise refuse(
            f"needs a tiling and just two knobs: isa ({', '.join(ISAS)}) "
            f"and {name} ({', '.join(values)})"
        )
    if isa.byte_dot:
        raise refuse(f"{isa.name} multiplies only an integer weight that is laid out ahead")
    return tiling, isa, value


def with_no_other_fields(candidate: Candidate, given: Blueprint) -> Candidate:
    """`candidate`, which was made from the fields of `given` that its strategy reads."""
    if candidate.blueprint != replace(given, requires=candidate.blueprint.requires):
        raise refuse(
            "a CPU has no use for an order, count plan, global partition, pipeline depth or "
            "atomics; leave them at their defaults"
        )
    return candidate


def shares_refusal(shares: Size) -> Refusal | None:
    if shares.m * shares.n * shares.k > MAX_SHARES:
        return Refusal(Cause.THREADS, f"a matrix may be cut into at most {MAX_SHARES} shares")
    return None


def thread_grids(threads: int, batch: int, rows: int, cols: int) -> list[Size]:
    """Ways to cut one matrix of `rows` by `cols` units: not at all, or so as to use the team."""
    grids = {(1, 1)}
    for team in {threads, ceil_div(threads, batch), max(1, threads // 4)}:
        cuts = (cut for cut in range(1, team + 1) if team % cut == 0)
        grids |= {(min(cut, rows), min(team // cut, cols)) for cut in cuts}
    return [Size(down, across, 1) for down, across in sorted(grids)]


def activation_number(problem: GemmProblem) -> int:
    return _ACTIVATIONS.index(problem.activation)


def blocking(problem: GemmProblem, kernel: BlockedGemm, shares: Size) -> list[int]:
    """The fields of gemm.h's `struct plan` from `mc` on."""
    return [
        *(kernel.block.m, kernel.block.n, kernel.block.k, shares.m, shares.n, shares.k),
        *(kernel.pack_a, kernel.pack_b, activation_number(problem)),
    ]


def packed(*fields: int) -> bytes:
    return struct.pack(f"{len(fields)}q", *fields)
