"""A convolution's strategies on a CPU."""

from cubek.ops.conv.cpu.depthwise import CpuDepthwise
from cubek.ops.conv.cpu.phases import CpuConvPhases
from cubek.ops.conv.cpu.routine import CpuConv

ROUTINES = {routine.name: routine for routine in (CpuConv(), CpuConvPhases(), CpuDepthwise())}
