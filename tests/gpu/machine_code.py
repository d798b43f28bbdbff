"""What a blueprint compiles to for an H100."""

import re
import subprocess
import tempfile
from functools import cache
from itertools import islice

import triton

from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import audit, compiler
from cubek.kernels.gpu.launches import plan_launches

H100 = find_device("h100")
WATCHED = {"HGMMA", "HMMA", "LDGSTS", "UTMALDG", "USETMAXREG", "LDG"}
INSTRUCTION_BYTES = 16


def compiled(problem, blueprint):
    launches = plan_launches(H100.hardware, problem, blueprint, problem.geometry)
    return compiler.compile_variant(H100.hardware, launches.multiply.variant)


def binary(kernel):
    """Its instructions alone, with no name or source line."""
    return audit.instructions(kernel.asm["cubin"])


def machine_codes(kernels):
    """Disassembled in one run, since starting the tool takes forty times as long as a kernel."""
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(map(binary, kernels))
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-b", "SM90a", "-ndf", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = iter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing))
    codes = [tuple(islice(lines, len(binary(each)) // INSTRUCTION_BYTES)) for each in kernels]
    for kernel, code in zip(kernels, codes, strict=True):
        assert len(code) * INSTRUCTION_BYTES == len(binary(kernel))
        assert audit.ends_a_group(kernel.asm["cubin"]) == ["gsb0" in x for x in code if "GMMA" in x]
    return codes


def machine_code(kernel):
    return machine_codes([kernel])[0]


@cache
def at_one_tiling(sized, problem, *strategies):
    """The blueprint, the kernel and the machine code of each, by name."""
    blueprints = [sized(H100, problem, strategy, (64, 64, 64)) for strategy in strategies]
    kernels = [compiled(problem, blueprint) for blueprint in blueprints]
    made = zip(blueprints, kernels, machine_codes(kernels), strict=True)
    return dict(zip(strategies, made, strict=True))


def opcodes(code):
    return {re.sub(r"^@\S+\s+", "", line).split()[0].split(".")[0] for line in code}


def promised_opcodes(strategy):
    """Those of `WATCHED` that its name calls for."""
    promised = {"HGMMA" if strategy.endswith("cmma") else "HMMA"}
    if "tma" in strategy:
        promised.add("UTMALDG")
    else:
        promised.add("LDGSTS" if "async" in strategy or "specialized" in strategy else "LDG")
    return promised | ({"USETMAXREG"} if "specialized" in strategy else set())
