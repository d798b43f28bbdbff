"""What can be read off a compiled kernel that would make it slow on a card."""

import re
from typing import Any

from cubek.core.hardware import Hardware
from cubek.kernels.gpu import compiler
from cubek.kernels.gpu.launches import Plan
from cubek.kernels.gpu.planning.explicit import ExplicitMatmul
from cubek.kernels.gpu.planning.instructions import GROUP_INSTRUCTIONS
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.specialized import SpecializedMatmul
from cubek.kernels.gpu.planning.strategy import Buffering, Transport

CHECKS = ("spills", "loads", "pipeline", "serial", "operands", "main loop")
VECTOR_BYTES = 16

Faults = dict[str, str]  # by check

_GROUP_THREADS = 128
_SCALE_BYTES = 4  # a step needs too few scales for each thread to load a vector
_LOAD = re.compile(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
# Of a tile. Offsets, indices and a bias are lines.
_OPERAND_LOAD = re.compile(r"tt\.load .*[<x](?!1x)\d+x(?!1x)\d+x!tt\.ptr<(?:b?f16|f8|i32)")
_COPY = re.compile(r"cp\.async\.c[ag]\.shared\.global\S* \[.*?\], \[.*?\], (\w+)")
_RING = re.compile(r"local_alloc : \(\).*memdesc<(\d+)(?:x\d+){2,}x(?:b?f16|f8|i32)")
_SCALE_ACCESS = re.compile(r".*(?:copy_global_to_local|local_load).*xf32, #shared.*\n")
_REQUEST = re.compile(r"async_(?:tma_)?copy_global_to_local")
_WAIT = re.compile(r"async_wait.*num = (\d+)")
_PRODUCT = re.compile(r"warp_group_dot |tt\.dot |tc_gen5_mma ")
_REGISTER_OPERAND = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{")
_MACHINE_PRODUCT = re.compile(r"\b(?:[A-Z]G?MMA|UTC[A-Z]MMA)\b")
_BRANCH = re.compile(r"@!?U?P\d\s+BRA\b.*`\((\S+)\)|BRA\.U\s+!?UP\d.*`\((\S+)\)")
_BARRIER = re.compile(r"\bBAR\.SYNC\S* \w+(?:, (\w+))?")
_FULL_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x0\b")


def load_fault(ptx: str, ttgir: str, has_scales: bool = False) -> str | None:
    """Of the operands. Where none passes through registers, plain loads are of something else."""
    products = [each.start() for each in re.finditer(r"mma\.sync|wgmma\.mma|tcgen05\.mma", ptx)]
    walk = ptx[: products[-1]] if products else ptx.partition("st.global")[0]
    loads = _LOAD.findall(walk) if _OPERAND_LOAD.search(ttgir) else []
    widths = {int(lanes or 1) * int(bits) // 8 for lanes, bits in loads}
    widths |= {int(size, 0) for size in _COPY.findall(ptx)}
    if "cp.async.bulk.tensor" in ptx:
        widths.add(VECTOR_BYTES)
    least = min(widths - ({_SCALE_BYTES} if has_scales else set()), default=0)
    return f"loads of {least} bytes" if least < VECTOR_BYTES else None


def _main_loop(ttgir: str) -> tuple[str, str]:
    """What precedes the last innermost loop that multiplies, and its body."""
    lines = ttgir.splitlines()
    loops = []
    for start in (at for at, line in enumerate(lines) if "scf.for" in line):
        margin = lines[start][: -len(lines[start].lstrip())]
        end = next(at for at in range(start, len(lines)) if lines[at].startswith(margin + "}"))
        if any(map(_PRODUCT.search, lines[start:end])):
            loops.append((start, end))
    start, end = loops[-1]
    return "\n".join(lines[:start]), "\n".join(lines[start:end])


def pipeline_fault(kernel: GpuKernel, ttgir: str) -> str | None:
    """Both operands have a ring, all stages but one are asked for ahead, and no wait drains it."""
    strategy, depth = kernel.task.strategy, kernel.depth
    if strategy.transport == Transport.SYNC or depth == 1:  # there are no asynchronous stages
        return None
    before, body = _main_loop(_SCALE_ACCESS.sub("", ttgir) if kernel.task.scales else ttgir)
    rings = sorted(int(count) for count in _RING.findall(ttgir)[:2])
    if isinstance(kernel, ExplicitMatmul):
        wanted = [depth * parts for parts in kernel.parts]
    else:  # Triton gives an operand one buffer fewer where the stage in use is in registers
        held = min(2, body.count("local_load"))
        if kernel.instruction == "tcgen05" and kernel.task.codes and rings == [depth - 1] * 2:
            held = 2  # where each step waits for its product, that frees A's buffer too
        wanted = [depth - 1] * held + [depth] * (2 - held)
    if rings != sorted(wanted):
        return f"rings of {rings or 'no'} buffers for {depth} stages"
    if strategy.buffering == Buffering.SPECIALIZED:  # its loaders run until the ring is full
        return "its loaders wait for their copies" if _WAIT.search(ttgir) else None
    if (ahead := len(_REQUEST.findall(before)) // 2) < depth - 1 or not _REQUEST.search(body):
        return f"{ahead} stages asked for ahead, not {depth - 1}"
    if strategy.transport != Transport.TMA:
        groups = before.count("async_commit_group") // ahead  # of one stage
        if (left := min(map(int, _WAIT.findall(body))) // groups) < depth - 2:
            return f"a wait leaves {left} stages in flight, not {depth - 2}"
    return None


def product_loops(machine_code: str) -> list[str]:
    """The bodies of the innermost loops that multiply. Each team has its own."""
    lines = machine_code.splitlines()
    labels = {line.rstrip(":"): at for at, line in enumerate(lines) if line.startswith(".L")}
    loops = [
        (start, end)
        for end, line in enumerate(lines)
        if (branch := _BRANCH.search(line)) and (start := labels[branch[1] or branch[2]]) < end
        if any(map(_MACHINE_PRODUCT.search, lines[start:end]))
    ]
    # ptxas moves a wait's retries past the end, from where they branch back into the loop.
    innermost: list[tuple[int, int]] = []
    for start, end in sorted(loops, key=lambda loop: loop[1] - loop[0]):
        if not any(start < last and first < end for first, last in innermost):
            innermost.append((start, end))
    return ["\n".join(lines[start:end]) for start, end in innermost]


def main_loop_fault(kernel: SpecializedMatmul, machine_code: str) -> str | None:
    """No barrier past one group of planes, and no needless wait for all products."""
    task = kernel.task
    if not (loops := product_loops(machine_code)):
        return "no loop multiplies"
    for loop in loops:
        for threads in _BARRIER.findall(loop):
            if (count := int(threads, 0) if threads else kernel.threads) > _GROUP_THREADS:
                return f"a barrier of {count} threads"
        if _FULL_WAIT.search(loop) and not (kernel.product.promotes(task) or task.codes):
            return "a wait for every wgmma"
    return None


def faults_of(hardware: Hardware, launches: Plan) -> Faults:
    """No launch of the call may spill. The other checks are of those that multiply."""
    compiled = {step: compiler.compile_variant(hardware, step.variant) for step in launches.steps}
    spilled = max(compiler.describe(each).spill_bytes or 0 for each in compiled.values())
    faults = {"spills": f"{spilled} bytes spilled"} if spilled else {}
    for kernel, step in launches.products:
        faults |= _product_faults(kernel, compiled[step])
    return faults


def _product_faults(kernel: GpuKernel, compiled: Any) -> Faults:
    compiler.refuse_traps(kernel, compiled)
    ptx = compiled.asm["ptx"]
    # A weight that is decoded belongs in registers.
    is_grouped = kernel.instruction in GROUP_INSTRUCTIONS and not kernel.task.codes
    found = (
        load_fault(ptx, compiled.asm["ttgir"], bool(kernel.task.scales)),
        pipeline_fault(kernel, compiled.asm["ttgir"]),
        "ptxas serializes its wgmmas" if compiler.describe(compiled).serialized else None,
        "A passes through registers" if is_grouped and _REGISTER_OPERAND.search(ptx) else None,
        main_loop_fault(kernel, compiler.machine_code(compiled))
        if isinstance(kernel, SpecializedMatmul)
        else None,
    )
    return {check: fault for check, fault in zip(CHECKS[1:], found, strict=True) if fault}
