"""What serving does about results that another toolchain measured."""

import reprlib
from collections.abc import Sequence
from typing import Literal, get_args

from cubek.core.errors import InputError, Refusal
from cubek.core.hardware import Hardware, Origin
from cubek.core.result import Result
from cubek.kernels import cuda
from cubek.kernels.device import NO_COMPILER, Device
from cubek.kernels.discovery import device_for, find_device
from cubek.kernels.freshness import expected_toolchain, serving_toolchain
from cubek.lookup.table import Hit, Table

Stale = Literal["vendor", "serve", "error"]


def parse_stale(stale: object) -> Stale:
    policies: tuple[Stale, ...] = get_args(Stale)
    for policy in policies:
        if isinstance(stale, str) and stale == policy:
            return policy
    raise InputError(f"stale is {reprlib.repr(stale)}; use 'vendor', 'serve' or 'error'")


def changes(table: Table, entry: Result) -> str:
    """In words; empty for a fresh entry."""
    return "; ".join(entry.toolchain.changes(expected_toolchain(table, entry)))


def ours_won(table: Table, hit: Hit) -> bool:
    """In a race that is still fresh."""
    return bool(hit.entry and not (hit.blueprint.is_vendor or changes(table, hit.entry)))


def may_be_fresh(table: Table, entry: Result) -> bool:
    """Whether it would be, should its fingerprints still hold. None is worked out."""
    current = serving_toolchain(table, entry.device)
    return entry.toolchain == entry.expected(current, entry.fingerprint_of)


def missing_compiler(table: Table, hardware: Hardware) -> Refusal | None:
    """Where that is why entries read as stale, timing them again is not the remedy."""
    if serving_toolchain(table, hardware.id).compiler != NO_COMPILER:
        return None
    found = device_for(hardware).compiler()
    return found if isinstance(found, Refusal) else None


def stale_error(table: Table, entries: Sequence[Result]) -> InputError:
    first = entries[0]
    others = f" and {len(entries) - 1} more" * (len(entries) > 1)
    remedy = missing_compiler(table, table.devices[first.device]) or (
        "renew it with `cubek-tune verify`, or let stale be 'serve' or 'vendor'"
    )
    return InputError(
        f"the tuning for {first.problem}{others} on {first.device} is stale "
        f"({changes(table, first)}); {remedy}"
    )


def require_fresh(table: Table, host: Device | None) -> None:
    """Raises for stale entries that this process could serve. Other devices' are not its affair."""
    for hardware in table.devices.values():
        own = (entry for entry in table.entries if entry.device == hardware.id)
        stale = [entry for entry in own if changes(table, entry)]
        if stale and _is_at_hand(hardware, host):
            raise stale_error(table, stale)


def _is_at_hand(hardware: Hardware, host: Device | None) -> bool:
    if hardware.kind == "cpu" or hardware.origin == Origin.SIMULATED:
        return hardware.id == (host or find_device("cpu")).hardware.id
    cards = (find_device(f"cuda:{index}") for index in range(cuda.count()))
    return any(card.hardware.id == hardware.id for card in cards)
