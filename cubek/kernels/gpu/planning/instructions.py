"""The tensor cores' instructions, and what they make of each element type."""

from typing import NamedTuple

from cubek.core.hardware import Hardware
from cubek.kernels.gpu.planning.triton_release import HAS_INT8_TCGEN05, Release

GROUP_INSTRUCTIONS = ("wgmma", "tcgen05")  # issued by four planes, on 64 rows or more
GROUP_PLANES = 4


class GpuType(NamedTuple):
    triton_name: str
    feature: str = "mma"  # that a device must have for its tensor cores to take it
    precision: str | None = None  # that the caller must allow for that
    reads_across_k: bool = False  # they take its tiles in either layout; others must be turned
    widest_wgmma: int = 256  # columns, of the powers of two that Triton allows
    tcgen05_since: Release = ()  # an earlier Triton takes it to mma.sync


GPU_TYPES = {
    "fp16": GpuType("fp16", reads_across_k=True),
    "bf16": GpuType("bf16", reads_across_k=True),
    "fp32": GpuType("fp32", "tf32", precision="tf32"),
    "fp8": GpuType("fp8e4nv", "fp8"),
    "fp8_fnuz": GpuType("fp8e4b8", "fp8_fnuz"),
    "int8": GpuType("i8", widest_wgmma=128, tcgen05_since=HAS_INT8_TCGEN05),
    "int32": GpuType("i32"),
}


def group_instruction(hardware: Hardware) -> str | None:
    return next((name for name in GROUP_INSTRUCTIONS if name in hardware.features), None)


def is_nvidia(hardware: Hardware) -> bool:
    return hardware.arch.startswith("sm_")
