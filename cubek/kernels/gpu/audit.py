"""Holding a compiled kernel to what its blueprint promised.

Triton has been seen to compile, without a word, each of the things looked for here. A kernel that
shows one is refused with the trap's name and the version, before it can run.
"""

import re
import struct
from math import prod

from cubek.kernels.gpu.planning import triton_release
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.strategy import Arithmetic, Buffering, Transport

_MARKS = {
    "mma": r"mma\.sync|v_mfma|v_wmma",
    "wgmma": r"wgmma\.mma_async",
    "tcgen05": r"tcgen05\.mma",
    "async": r"cp\.async\.c[ag]",
    "tma": r"cp\.async\.bulk\.tensor",
    "specialized": r"setmaxnreg",
    "tf32": r"mma\S*[._][tx]f32|mfma\S*xf32|kind::tf32",
}
_IS_CODE = 4  # a flag of an ELF section
_WGMMA_OPCODES = range(0x1F0, 0x1F4)  # one for each kind of input
_NO_SCOREBOARD = 7
_BOX_COPY = re.compile(
    r"async_tma_copy_global_to_local.*?tensordesc<(?:tensor<)?([0-9x]+)x[a-z]"
    r".*-> \S*<([0-9x]+)x[a-z]"
)
_FENCE, _GROUP_MMA = r"fence\.proxy\.async", r"wgmma\.mma_async|tcgen05\.mma"


def marks(listing: str) -> set[str]:
    """The kinds of instruction that a listing uses."""
    return {name for name, pattern in _MARKS.items() if re.search(pattern, listing)}


def instruction_trap(kernel: GpuKernel, listing: str) -> str | None:
    strategy, found = kernel.task.strategy, marks(listing)
    if "tf32" in found and kernel.task.problem.precision != "tf32":
        return "silent TF32: IEEE arithmetic was turned into a TF32 product"
    if strategy.product in (Arithmetic.CMMA, Arithmetic.MMA) and kernel.instruction not in found:
        return f"silent fallback: it has no {kernel.instruction} instruction"
    if strategy.transport in (Transport.TMA, Transport.ASYNC) and strategy.transport not in found:
        return f"silent fallback: its {strategy.transport} copies became plain loads"
    if strategy.buffering == Buffering.SPECIALIZED and "specialized" not in found:
        return "ignored specialization: it has no loader planes"
    if kernel.span != kernel.block and not re.search(r"multicast::cluster", listing):
        return "ignored cluster: its cubes share nothing"
    # Beside TMA, cp.async brings only scales, which threads read.
    is_boxed = strategy.transport == Transport.TMA and not kernel.by_pointers
    return None if is_boxed else fence_trap(listing)


def fence_trap(listing: str) -> str | None:
    """wgmma and tcgen05 read through the async proxy, and cp.async writes through the generic one.

    So a proxy fence must stand between the wait for a copy and the product that reads it.
    """
    if "async" not in marks(listing):
        return None
    wait = r"cp\.async\.wait" if "cp.async.wait" in listing else r"mbarrier\.try_wait"
    unfenced = False
    for waited, fenced, _ in re.findall(f"({wait})|({_FENCE})|({_GROUP_MMA})", listing):
        if unfenced and not (waited or fenced):
            trap = "missing fence: the tensor cores may read what cp.async has not yet written"
            since = triton_release.FENCES_COPIES
            if triton_release.is_at_least(since):  # it can still misplace a first stage's fence
                return trap
            return f"{trap}; Triton {triton_release.spelled(since)} mends that"
        unfenced = bool(waited)
    return None


def instructions(cubin: bytes) -> bytes:
    start, size, count = struct.unpack_from("<40xQ10xHH", cubin)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, start + size * at) for at in range(count))
    return b"".join(cubin[at : at + length] for flags, at, length in sections if flags & _IS_CODE)


def ends_a_group(cubin: bytes) -> list[bool]:
    """For each wgmma. Hopper alone has them, and a disassembler takes 0.3 s just to start."""
    return [
        high >> 20 & 7 != _NO_SCOREBOARD
        for low, high in struct.iter_unpack("<QQ", instructions(cubin))
        if low & 0x1FF in _WGMMA_OPCODES
    ]


def is_serialized(ptx: str, cubin: bytes) -> bool:
    """Whether ptxas ends a group at each wgmma, to wait for it, where the PTX has longer groups."""
    is_grouped = ptx.count("wgmma.mma_async") > ptx.count("wgmma.commit_group")
    return is_grouped and all(ends_a_group(cubin))


def box_trap(ttgir: str) -> str | None:
    """TMA writes a descriptor's whole box, so the buffer that it is copied into must be as large.

    Triton 3.6 halves the buffers of a warp-specialised loop and leaves the box as it was.
    """
    for box, buffer in _BOX_COPY.findall(ttgir):
        if prod(map(int, box.split("x"))) != prod(map(int, buffer.split("x"))):
            return f"descriptor mismatch: it copies a {box} box into a {buffer} buffer"
    return None
