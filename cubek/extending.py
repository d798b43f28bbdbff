"""All that a microkernel in another package needs. It imports no framework."""

from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate, Microkernel
from cubek.core.tiling import Size

__all__ = ["Cause", "CubePlanes", "Hardware", "KernelEstimate", "Microkernel", "Refusal", "Size"]
