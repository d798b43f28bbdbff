"""A card's whole host path, down to Triton's own C launcher, over a libcuda that runs nothing."""

import ctypes
import os
import subprocess
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from cubek.kernels import cuda, discovery
from cubek.kernels.gpu.catalogue import simulated_h100
from cubek.kernels.gpu.device import CardDevice, GpuDevice

_SOURCE = Path(__file__).resolve().parents[2] / "tests" / "gpu" / "libcuda_stub.c"
_SONAME = "libcuda.so.1"


def environment(folder: Path) -> dict[str, str]:
    """For a child process, in which the stub that is built into `folder` is the driver."""
    library = folder / _SONAME
    build = ["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{_SONAME}", _SOURCE, "-o", library]
    subprocess.run(list(map(str, build)), check=True)
    return {**os.environ, "TRITON_LIBCUDA_PATH": str(folder), "LD_PRELOAD": str(library)}


class StubCard(CardDevice):
    """Its tensors are on the CPU."""

    def __init__(self) -> None:
        GpuDevice.__init__(self, "stand-in", simulated_h100("stand-in"))
        self.index = 0


def install() -> ctypes.CDLL:
    """In that child, make "stand-in" name this card for good. Returns the stub."""
    import triton
    from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

    from cubek.kernels.gpu.simulation import StandInDriver

    driver = StandInDriver(StubCard().hardware)
    vars(driver).update(utils=CudaUtils(), launcher_cls=CudaLauncher)
    triton.runtime.driver.set_active(driver)
    discovery._ON_THE_HOST["stand-in"] = StubCard
    patch.multiple(cuda, current_index=driver.get_current_device, on_device=nullcontext).start()
    return ctypes.CDLL(os.environ["LD_PRELOAD"])
