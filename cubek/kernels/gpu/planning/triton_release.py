"""Which Triton will compile what is planned, found without importing it."""

import re
from functools import cache

from cubek.core.errors import Cause, Refusal
from cubek.core.toolchain import version_of

Release = tuple[int, ...]

FENCES_COPIES = (3, 7, 1)  # it puts a proxy fence between cp.async and the tensor cores
HAS_CLUSTERS = (3, 8, 0)  # Gluon has multicast, and signals that two cubes share
HAS_INT8_TCGEN05 = (3, 8, 0)


def spelled(release: Release) -> str:
    return ".".join(map(str, release))


@cache
def version() -> str | None:
    return version_of("triton")


@cache
def installed() -> Release | None:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", version() or "")
    return tuple(map(int, found.groups())) if found else None


def is_at_least(release: Release) -> bool:
    """With no Triton here, plans are for the newest."""
    return (installed() or release) >= release


def refusal(feature: str, release: Release) -> Refusal | None:
    if is_at_least(release):
        return None
    return Refusal(Cause.TOOLCHAIN, f"{feature} needs Triton {spelled(release)} or later")
