"""All use of `torch.cuda`, which is also how torch reaches AMD cards, and of their libraries."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from cubek.core.collector import collector_paused

_BUSY_PERCENT = 10
_UTILIZATION_PERIOD_S = 1.1  # the driver averages over up to a second
_WAITING = "CUBEK_CALLER_WAITS"  # a variable, so that it reaches the workers


def count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def is_initialized() -> bool:
    return bool(torch.cuda.is_initialized())


class Properties(NamedTuple):
    name: str
    arch: str
    workers: int
    memory_bytes: int
    l2_bytes: int
    plane_width: int
    shared_bytes: int | None


def probe(index: int) -> Properties:
    """Reads properties only: it opens no context on the card."""
    card = torch.cuda.get_device_properties(index)
    # ROCm adds flags to the name, as in gfx942:sramecc+:xnack-.
    arch = (
        card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    )
    return Properties(
        card.name,
        arch,
        card.multi_processor_count,
        card.total_memory,
        card.L2_cache_size,
        card.warp_size,
        getattr(card, "shared_memory_per_block_optin", None),  # absent on ROCm
    )


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def uuid(index: int) -> str:
    """The physical card, whatever index this process sees it at."""
    return str(torch.cuda.get_device_properties(index).uuid)


def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def driver_version() -> str:
    try:
        return str(_nvml().nvmlSystemGetDriverVersion())
    except Exception:  # NVML's errors share no base with a failed import; AMD has no NVML
        return ""


class _Monitor(NamedTuple):
    """Making or asking one raises whatever NVML or AMD SMI does, or an ImportError."""

    load_percent: Callable[[], int]
    processes: Callable[[], list[Any]]


def _monitor(index: int) -> _Monitor:
    """Neither library counts cards as CUDA or HIP does, so none is looked up by its index."""
    card: Any = torch.cuda.get_device_properties(index)  # its annotations lack the PCI address
    if torch.version.hip:
        import amdsmi

        amdsmi.amdsmi_init()
        # HIP's UUID is not AMD SMI's.
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        handle = amdsmi.amdsmi_get_processor_handle_from_bdf(address)
        return _Monitor(
            lambda: int(amdsmi.amdsmi_get_gpu_activity(handle)["gfx_activity"]),
            lambda: amdsmi.amdsmi_get_gpu_process_list(handle),
        )
    # A MIG slice has no load to report, and nor has the card that it is cut from.
    nvml = _nvml()
    handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{card.uuid}")
    return _Monitor(
        lambda: int(nvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        lambda: nvml.nvmlDeviceGetComputeRunningProcesses(handle),
    )


def is_busy(index: int) -> bool:
    """Whether kernels ran in the last second. A card that cannot say, as under MIG, is idle."""
    try:
        return _monitor(index).load_percent() > _BUSY_PERCENT
    except Exception:  # from NVML or AMD SMI, or from importing one
        return False


@contextmanager
def waiting() -> Iterator[None]:
    """For a process that holds a context while its workers time. They then take it for no rival."""
    torch.cuda.empty_cache()
    os.environ[_WAITING] = "1"
    try:
        yield
    finally:
        del os.environ[_WAITING]


def generator_state(index: int) -> torch.Tensor:
    return torch.cuda.get_rng_state(index)


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def current_index() -> int:
    return torch.cuda.current_device()


def on_device(index: int) -> AbstractContextManager[object]:
    return torch.cuda.device(index)


def ensure_context(index: int) -> bool:
    """Whether this thread had none. It then gets the one that torch and Triton use for that card.

    The CUDA runtime makes one current only when it has work for the driver. A thread whose tensors
    all came from torch's cache, as in a backward pass or a server's pool, may have none.
    """
    current = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(current))
    if not current:
        _call("cuCtxSetCurrent", _primary_context(index))
    return not current


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call(name: str, *arguments: object) -> None:
    if error := getattr(_libcuda(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {error}")


@cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@dataclass(frozen=True)
class CudaCard:
    index: int

    def activate(self) -> None:
        torch.cuda.set_device(self.index)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    def capture(self, work: Callable[[], object]) -> Callable[[], float]:
        graph = torch.cuda.CUDAGraph()
        # A collected Triton kernel unloads its module, which would end the capture.
        with collector_paused(), torch.cuda.graph(graph):
            work()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def replay_us() -> float:
            # The first replay keeps the card busy while the host queues the one that is timed.
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3

        return replay_us

    def others_active(self) -> bool:
        try:
            monitor = _monitor(self.index)
            if len(monitor.processes()) < 2 + (_WAITING in os.environ):
                return False
            monitor.load_percent()  # a card that cannot say is not worth the wait below
        except Exception:  # as in is_busy
            return False
        # Another process is there. Only with this one quiet does the load show whether it works.
        self.synchronize()
        time.sleep(_UTILIZATION_PERIOD_S)
        return is_busy(self.index)
