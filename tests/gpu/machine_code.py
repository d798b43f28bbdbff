"""What a blueprint compiles to for an H100."""

import re

from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import audit, compiler
from cubek.kernels.gpu.launches import plan_launches

H100 = find_device("h100")
WATCHED = {"HGMMA", "HMMA", "LDGSTS", "UTMALDG", "USETMAXREG", "LDG"}


def compiled(problem, blueprint):
    launches = plan_launches(H100.hardware, problem, blueprint, problem.geometry)
    return compiler.compile_variant(H100.hardware, launches.multiply.variant)


def machine_code(kernel):
    listing = compiler.machine_code(kernel)
    code = tuple(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing))
    if groups := ["gsb0" in line for line in code if "GMMA" in line]:
        assert audit.ends_a_group(kernel.asm["cubin"]) == groups
    return code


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
