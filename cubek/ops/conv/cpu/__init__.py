"""A convolution's strategies on a CPU."""

from typing import Any

from cubek.ops.conv.cpu.depthwise import CpuDepthwise
from cubek.ops.conv.cpu.packed import CpuConvPacked, CpuWinograd
from cubek.ops.conv.cpu.phases import CpuConvPhases
from cubek.ops.conv.cpu.routine import CpuConv

_KINDS = (CpuConv, CpuConvPhases, CpuDepthwise, CpuConvPacked, CpuWinograd)
ROUTINES: dict[str, Any] = {kind.name: kind() for kind in _KINDS}
