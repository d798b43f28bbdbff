"""Whether a stored result still describes the code that would run here.

Equal source digests settle it at once. Only where they differ are its best kernels' fingerprints
worked out again, so an edit costs just the results that it reaches.
"""

from dataclasses import replace
from functools import lru_cache, partial

from cubek.core.blueprint import Blueprint
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.kernels import selection
from cubek.kernels.discovery import current_toolchain, device_for
from cubek.lookup.bundle import binaries_of
from cubek.lookup.table import Table

_MOST_FINGERPRINTS = 2**16


@lru_cache(_MOST_FINGERPRINTS)
def current_fingerprint(hardware: Hardware, problem: Problem, blueprint: Blueprint) -> str:
    return selection.fingerprint(device_for(hardware), problem, blueprint)


def _expected(hardware: Hardware, result: Result, current: Toolchain) -> Toolchain:
    # Only the program that defines a user's kernel knows its source.
    if not result.problem.product:
        return replace(current, source=result.toolchain.source)
    return result.expected(current, partial(current_fingerprint, hardware, result.problem))


def is_fresh(hardware: Hardware, result: Result) -> bool:
    current = current_toolchain(hardware)
    if set(result.toolchain.changed_parts(current)) - {"source"}:
        return False
    return result.toolchain == _expected(hardware, result, current)


def serving_toolchain(table: Table, device: str) -> Toolchain:
    """What would run the table's entries for a device id here.

    A bundle's CPU libraries are already built, so this machine's C compiler has no say in them.
    """
    hardware, binaries = table.devices[device], binaries_of(table, device)
    if binaries and hardware.kind == "cpu":
        return current_toolchain(hardware, binaries.build.compiler)
    return current_toolchain(hardware)


def expected_toolchain(table: Table, entry: Result) -> Toolchain:
    """What the entry's toolchain must equal for it to be fresh here."""
    return _expected(table.devices[entry.device], entry, serving_toolchain(table, entry.device))
