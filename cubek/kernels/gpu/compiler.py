"""Compiling a variant for any target. It needs no card, no driver and no torch."""

import inspect
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import triton

from cubek.core.codec import text_digest
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.kernels.gpu import audit, triton_private
from cubek.kernels.gpu.constexprs import Piece
from cubek.kernels.gpu.launches import Parameter, Variant, filled, leaves
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.triton_private import NO_DEAD_CHECKS, TRITON_GLOBALS, GPUTarget
from cubek.kernels.launch import Compiled

_DEBUG_LINES = re.compile(r"^\s*(\.loc\s|\.file\s|//|;|\$L__(tmp|func)|\.Ltmp).*\n", re.MULTILINE)
_STACK_ACCESS = re.compile(r"\b(STL|LDL)\b")
_SYMBOL = re.compile(r'@(?:"[^"]*"|[A-Za-z_][\w$.]*)')

_front_ends: dict[tuple[Hardware, Variant], Path | None] = {}  # of what this process has compiled


def target(hardware: Hardware) -> GPUTarget:
    if hardware.arch.startswith("sm_"):
        return GPUTarget("cuda", int(hardware.arch[3:]), hardware.plane_width)
    return GPUTarget("hip", hardware.arch, hardware.plane_width)


def _type(parameter: Parameter) -> Any:
    if parameter.box is None:
        return filled(parameter.divisor, parameter.type)
    described = f"{parameter.type}{parameter.box.block}"
    if parameter.box.buffers:
        from cubek.kernels.gpu.gluon.layouts import buffer_layout

        described += f",{buffer_layout(parameter.box)!r}"
    return f"tensordesc<{described}>"


def source_of(variant: Variant) -> Any:
    function = variant.kernel.load()
    forms = dict(zip(function.arg_names[len(variant.parameters) :], variant.forms, strict=True))
    signature = dict(zip(function.arg_names, map(_type, variant.parameters), strict=False))
    divisors = {
        path: [["tt.divisibility", divisor]]
        for path, divisor in leaves(tuple(each.divisor for each in variant.parameters)).items()
        if divisor > 1
    }
    signature |= dict.fromkeys(forms, "constexpr")
    return triton_private.source(function, signature, forms, divisors)


def _pieces(form: Any) -> Iterator[Any]:
    members = inspect.getmembers(type(form), lambda member: isinstance(member, Piece))
    yield from (piece.load() for _, piece in members)
    for inner in filter(is_dataclass, vars(form).values()):
        yield from _pieces(inner)


def _parsed(variant: Variant) -> Any:
    pieces = [piece for form in variant.forms for piece in _pieces(form)]
    return triton_private.parsed_in_turn(source_of(variant), pieces)


def compile_options(variant: Variant) -> dict[str, int]:
    options = {"num_warps": variant.planes, "num_stages": variant.depth, "enable_fp_fusion": True}
    if variant.registers:
        options["maxnreg"] = variant.registers
    return options | dict(variant.options)


def compile_variant(hardware: Hardware, variant: Variant) -> Any:
    """Triton's CompiledKernel, through its cache on disk. Raises a Refusal if it cannot fit."""
    options = compile_options(variant) | NO_DEAD_CHECKS
    kernel = triton.compile(_parsed(variant), target=target(hardware), options=options)
    _front_ends[hardware, variant] = triton_private.front_end_file(kernel)
    if kernel.metadata.shared > hardware.shared_bytes:
        raise Refusal(
            Cause.SHARED_MEMORY,
            f"compiled, it needs {kernel.metadata.shared:,} bytes of shared memory; "
            f"{hardware.name} allows {hardware.shared_bytes:,}",
        )
    return kernel


@cache
def variant_digest(hardware: Hardware, variant: Variant) -> str:
    """Under one Triton, equal for variants that become the same machine code. Nothing is assembled.

    The front end follows only the branches that a variant's forms select. Once calls are inlined,
    no comment, line number, file or name is left in what it makes.
    """
    options, made = compile_options(variant), _front_ends.get((hardware, variant))
    with TRITON_GLOBALS:
        text = triton_private.inlined_ir(_parsed(variant), target(hardware), options, made)
    numbers: dict[str, str] = {}
    text = _SYMBOL.sub(lambda name: numbers.setdefault(name[0], f"@{len(numbers)}"), text)
    return text_digest(repr((text, sorted(options.items()))))


def _listing(compiled: Any) -> str:
    return str(compiled.asm.get("amdgcn") or compiled.asm["ptx"])


def refuse_traps(kernel: GpuKernel, compiled: Any) -> None:
    trap = audit.instruction_trap(kernel, _listing(compiled))
    if trap := trap or audit.box_trap(compiled.asm.get("ttgir", "")):
        name = kernel.task.strategy.name
        raise Refusal(Cause.TOOLCHAIN, f"Triton {triton.__version__} miscompiles {name}: {trap}")


def code_digest(compiled: Any) -> str:
    """Equal for kernels that differ only in what they say about their source lines."""
    code = re.split(r"\.section\s+\.debug", _listing(compiled))[0]
    launch = (compiled.metadata.shared, compiled.metadata.num_warps)
    return text_digest(f"{launch}{_DEBUG_LINES.sub('', code)}")


def describe(compiled: Any) -> Compiled:
    """The listing of a compiled kernel, and the resources that it takes."""

    def figure(name: str, text: str) -> int:
        return int(re.findall(rf"{name}:\s*(\d+)", text)[0])

    shared, listing = compiled.metadata.shared, _listing(compiled)
    if "amdgcn" in compiled.asm:
        spilled = 4 * figure(r"\.vgpr_spill_count", listing)
        return Compiled(listing, ".amdgcn", shared, figure(r"\.vgpr_count", listing), spilled)
    usage = _read_binary(compiled.asm["cubin"], triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    spilled, serialized = (
        figure("STACK", usage),
        audit.is_serialized(listing, compiled.asm["cubin"]),
    )
    if spilled and "__local_depot" in listing:  # LLVM may declare a frame that nothing uses
        spilled *= bool(_STACK_ACCESS.search(machine_code(compiled)))
    return Compiled(listing, ".ptx", shared, figure("REG", usage), spilled, serialized)


def machine_code(compiled: Any) -> str:
    """An NVIDIA kernel's SASS."""
    return _read_binary(compiled.asm["cubin"], triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf")


@lru_cache(maxsize=16)  # a disassembly takes a third as long as the compile
def _read_binary(cubin: bytes, tool: str, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(cubin)
        binary.flush()
        command = [tool, *flags, binary.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
