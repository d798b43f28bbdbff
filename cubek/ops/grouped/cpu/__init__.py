"""The grouped product on a CPU. `walk.h` shares out the work of all groups in one call."""

from cubek.ops.grouped.cpu.routine import CpuGrouped
from cubek.ops.matmul.cpu import CpuGemm
from cubek.ops.matmul.cpu_packed import CpuPacked

ROUTINES = {
    each.name: each
    for each in (
        CpuGrouped("cpu_grouped", CpuGemm()),
        CpuGrouped("cpu_grouped_packed", CpuPacked()),
    )
}
