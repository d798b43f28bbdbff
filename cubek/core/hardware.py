"""A device as a plain value, so that planning never needs the device itself."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum

from cubek.core.errors import InputError

GIB = 2**30
DEVICE_KINDS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu"}  # by the names that users give them
_MAX_WORKERS = 2**16  # past any device; planning counts through them


class Origin(StrEnum):
    PROBED = "probed"  # present: its times are real
    CATALOGUE = "catalogue"  # absent: it can be planned and compiled for
    SIMULATED = "simulated"  # results are real, times rank nothing


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device model. Rates are rough and serve only to order candidates."""

    id: str
    name: str
    kind: str  # "gpu" or "cpu"
    arch: str  # "sm_90", "gfx942", "x86_64"
    origin: Origin
    features: tuple[str, ...]
    workers: int  # multiprocessors, or torch's threads
    memory_bytes: int
    l2_bytes: int  # of the whole GPU, or of one core
    memory_gb_per_s: float
    vector_tflops: float
    matrix_tflops: float = 0.0  # 16-bit inputs
    plane_width: int = 1
    max_threads_per_cube: int = 1
    shared_bytes: int = 0  # the most that one cube may take
    l1_bytes: int = 0
    max_grid: tuple[int, ...] = (2**31 - 1, 65535, 65535)

    def __post_init__(self) -> None:
        if self.kind not in ("gpu", "cpu"):
            raise InputError(f"a device's kind is gpu or cpu, not {self.kind!r}")
        if len(self.max_grid) != 3 or min(self.workers, self.plane_width, *self.max_grid) < 1:
            raise InputError("a device needs positive counts and a grid limit of three axes")
        if self.workers > _MAX_WORKERS:
            raise InputError(f"a device may have at most {_MAX_WORKERS:,} workers")


def gpu_id(name: str, arch: str, workers: int, memory_bytes: int) -> str:
    """One id for every name that a GPU model reports, and different ids for its variants.

    AMD cards report several names for one model, so theirs is left out. Memory is rounded up to
    its nominal size, because drivers and ECC each reserve a different part of it.
    """
    step = 8 if memory_bytes > 16 * GIB else 2
    parts = [
        arch.replace("_", ""),
        f"{workers}cu",
        f"{math.ceil(memory_bytes / GIB / step) * step}g",
    ]
    if arch.startswith("sm_"):
        words = re.findall("[a-z0-9]+", name.lower())
        model = [word for word in words if re.search("[0-9]", word)][:1]
        variant = [word for word in ("pcie", "nvl", "mig", "laptop") if word in words]
        parts = model + variant + parts
    return "-".join(parts)


def cpu_id(name: str, features: tuple[str, ...], l2_bytes: int, threads: int) -> str:
    """A CPU's id. It holds the thread count, which changes the winners as much as the model.

    Virtual machines give many generations one name; the vectors and the cache tell them apart.
    """
    words = re.findall("[a-z0-9]+", re.sub(r"\((r|tm)\)|@.*|\bcpu\b|processor", " ", name.lower()))
    return "-".join([*words, *features[:1], f"{l2_bytes // 1024}k", f"{threads}t"])
