"""Loops that show what this CPU can do at most, on as many threads as torch has."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import torch

from benchmarks.cpu.peers import Call
from cubek.core.errors import Refusal
from cubek.kernels.cpu import huge_pages
from cubek.kernels.cpu.compiler import ISAS, find_compiler
from cubek.kernels.cpu.device import probe

_STEPS = 5_000_000
_STREAMS = (1, 2, 4, 8)
_VECTOR = """
#define EACH(count) _Pragma("GCC unroll 32") for (int i = 0; i < count; i++)
typedef float vec __attribute__((vector_size(LANES * 4)));
static volatile vec in = {0.5f, -0.25f}, out;
"""
_MULTIPLY = """
void run(long steps, int threads) {
#pragma omp parallel num_threads(threads)
    {
        vec sums[SUMS], x = in, y = in;
        EACH(SUMS) sums[i] = in;
        for (long step = 0; step < steps; step++) EACH(SUMS) sums[i] = sums[i] * x + y;
        EACH(SUMS) out = sums[i];
    }
}
"""
# A load brings a whole cache line. The streams are a few lines short of equal shares, or they would
# all fall in one cache set. The last one reads on to the end.
_READ = """
void run(const char *start, long bytes, int threads) {
    const long share = bytes / threads / 64 * 64, each = (share / STREAMS / 64 - 9) * 64;
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; thread++) {
        const char *line = start + thread * share, *end = line + each;
        vec sums[STREAMS] = {0};
        for (; line < end; line += 64) EACH(STREAMS) {
            __builtin_prefetch(line + i * each + 1024);
            sums[i] += *(const vec *)(line + i * each);
        }
        for (line += (STREAMS - 1) * each; line < start + (thread + 1) * share; line += 64)
            sums[0] += *(const vec *)line;
        EACH(STREAMS) out = sums[i];
    }
}
"""


def _built(source: str, **defines: int) -> Callable[..., object]:
    compiler, isa = find_compiler(), ISAS[probe().features[0]]
    if isinstance(compiler, Refusal) or not compiler.openmp:
        raise SystemExit("this needs GCC with OpenMP")
    flags = [*isa.flags, "-O2", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-shared"]
    flags += (f"-D{name}={value}" for name, value in (defines | {"LANES": isa.lanes}).items())
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "loop.so"))
        command = [*compiler.command, *flags, "-x", "c", "-", "-o", library]
        subprocess.run(command, input=_VECTOR + source, text=True, check=True)
        return ctypes.CDLL(library).run


def multiplier() -> tuple[Call, int]:
    """A call that does nothing but FMAs, and its operations."""
    isa, threads = ISAS[probe().features[0]], torch.get_num_threads()
    sums = isa.registers - 4
    call = partial(_built(_MULTIPLY, SUMS=sums), ctypes.c_long(_STEPS), threads)
    return call, 2 * _STEPS * sums * isa.lanes * threads


class Memory:
    """So many bytes of huge pages, and ways to read them."""

    def __init__(self, size: int) -> None:
        self._floats = huge_pages.empty(size // 4, torch.float32).fill_(1).view(-1, 4096)
        self._loops = [_built(_READ, STREAMS=streams) for streams in _STREAMS]

    def readers(self) -> list[Call]:
        """Of all of it: three of torch's, and loops of a few streams."""
        floats = self._floats
        torchs = floats.sum, floats.max, partial(torch.mv, floats, torch.ones(4096))
        return [*torchs, *self.readers_in_turn(floats.nbytes)]

    def readers_in_turn(self, size: int) -> list[Call]:
        """The loops alone. Each call reads the next `size` bytes."""
        start, length = self._floats.data_ptr(), ctypes.c_long(size)
        starts = range(start, start + self._floats.nbytes - size + 1, size)
        turns, threads = cycle(map(ctypes.c_void_p, starts)), torch.get_num_threads()

        def reader(loop: Callable[..., object]) -> Call:
            return lambda: loop(next(turns), length, threads)

        return list(map(reader, self._loops))
