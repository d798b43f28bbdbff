"""A template as a program of its own, on the host or under an emulator."""

import shutil
import struct
import subprocess
import weakref
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from subprocess import PIPE

import pytest
import torch

from cubek.core.routine import routines_of
from cubek.kernels.cpu.compiler import ISAS, Compiler, Library, find_compiler
from cubek.kernels.cpu.device import probe
from tests.cpu.gemm_cases import HOST_ISAS, Case

_SOURCE = Path(__file__).with_name("fenced_driver.c")
_CROSS_COMPILER, _EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_HEADER = struct.Struct("2q")


def compiler_for(isa: str) -> Compiler:
    """A compiler that can build for `isa`, whether or not the host can run what it builds."""
    if (isa == "neon") == ("neon" in HOST_ISAS):
        return find_compiler()
    if isa != "neon":
        pytest.skip(f"the host's compiler does not build for {isa}")
    if not shutil.which(_CROSS_COMPILER):
        pytest.skip(f"{_CROSS_COMPILER} is not installed")
    return Compiler((_CROSS_COMPILER,), "cross", openmp=False)


@dataclass(frozen=True)
class Answer:
    status: int
    scratch_bytes: int
    out: torch.Tensor


class Driver:
    def __init__(self, tile, folder: Path, strategy="cpu_gemm", *, fused=False, dtype="fp32"):
        self.tile, self.dtype, self._routine = tile, dtype, routines_of("cpu")[strategy]
        if tile.isa.bf16_dot and tile.isa.name not in probe().features:
            # Without its flag, plain C stands for the one instruction.
            tile = replace(tile, isa=replace(tile.isa, flags=ISAS["avx512"].flags))
        library = Library(self._routine.template, tile, fused, dtype)
        isa, program = tile.isa.name.removesuffix("bf16"), str(folder / "driver")
        emulated = isa not in HOST_ISAS
        if emulated and isa != "neon":
            pytest.skip(f"this CPU has no {isa}")
        if emulated and not shutil.which(_EMULATOR):
            pytest.skip(f"{_EMULATOR} is not installed")
        arguments = [*compiler_for(isa).arguments(library), *["-static"] * emulated]
        arguments += [f'-DTEMPLATE="{library.template}"']
        subprocess.run([*arguments, _SOURCE, "-o", program], check=True)
        self._command, self._process = [_EMULATOR] * emulated + [program], None

    def _ask(self, request: bytes, reply_bytes: int) -> bytearray:
        """One process answers until it crashes, since starting it takes longer than most cases."""
        if not (process := self._process):
            process = self._process = subprocess.Popen(self._command, stdin=PIPE, stdout=PIPE)
            weakref.finalize(self, lambda: (process.kill(), process.communicate()))
        process.stdin.write(request)
        process.stdin.flush()
        if len(reply := process.stdout.read(reply_bytes)) < reply_bytes:
            self._process = None
            raise AssertionError(f"the kernel crashed: {process.wait()}")
        return bytearray(reply)

    def run(self, case: Case, a, b, bias=None, *, threads=1, allocations=2**62) -> list[Answer]:
        """One answer with the unmapped pages behind the buffers, and one with them in front."""
        plan = self._routine.plan(case.problem, case.blueprint, case.geometry, threads)
        a, b = (each.new_empty(0).set_(each.untyped_storage()) for each in (a, b))
        bias = a.new_empty(0) if bias is None else bias
        contents = b"".join(each.view(torch.uint8).numpy().tobytes() for each in (a, b, bias))
        requests = (
            struct.pack("6q", len(a), len(b), len(bias), threads, in_front, allocations)
            + (plan + contents)
            for in_front in (False, True)
        )
        shape = case.geometry.out_shape
        size = _HEADER.size + a.element_size() * prod(shape)
        return [
            Answer(
                *_HEADER.unpack_from(reply),
                torch.frombuffer(reply, dtype=a.dtype, offset=_HEADER.size).view(shape),
            )
            for reply in (self._ask(request, size) for request in requests)
        ]
