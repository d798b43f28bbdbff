"""A template that reads a packed weight, as a program whose tensors lie against unmapped pages."""

import struct
import subprocess
from pathlib import Path

import pytest
import torch

from cubek.core.routine import routines_of
from cubek.kernels.cpu.compiler import ISAS
from tests.cpu.gemm_cases import HOST_ISAS
from tests.cpu.gemm_driver import compiler_for


def built(problem, blueprint, folder):
    isa = blueprint.knobs["isa"]
    feature = ISAS[isa].feature
    runs_as = feature if ISAS[feature].is_general else "avx512"
    emulated = runs_as not in HOST_ISAS
    if emulated and isa != "neon":
        pytest.skip(f"this CPU has no {isa}")
    library = routines_of("cpu")[blueprint.strategy].library(problem, blueprint)
    arguments = compiler_for(runs_as).arguments(library) + ["-static"] * emulated
    if runs_as != feature:  # the instruction then has a plain equivalent
        arguments.remove(f"-m{isa}")
    source, program = Path(__file__).with_name("packed_driver.c"), folder / "driver"
    template = f'-DTEMPLATE="{library.template}"'
    subprocess.run([*arguments, template, source, "-o", program], check=True)
    return ["qemu-aarch64"] * emulated + [program]


def _as_stored(tensor):
    return tensor.as_strided((tensor.numel(),), (1,))


def fenced_launch(command, problem, blueprint):
    plan = routines_of("cpu")[blueprint.strategy].plan(problem, blueprint, problem.geometry, 2)

    def launch(a, values, bias, residual, *absent, out):
        tensors = (a, values, bias, residual, out)
        parts = [plan]
        parts += (
            b"" if t is None else _as_stored(t).view(torch.uint8).numpy().tobytes() for t in tensors
        )
        request = b"".join(struct.pack("q", len(part)) + part for part in parts)
        done = subprocess.run(command, input=request, capture_output=True, timeout=60, check=True)
        _as_stored(out).copy_(torch.frombuffer(bytearray(done.stdout), dtype=out.dtype))
        return out

    return launch
