"""What the commands that read stored results say about them."""

from collections import Counter

from cubek.cli import display
from cubek.core.result import Result
from cubek.kernels.discovery import current_toolchain
from cubek.lookup.table import Table


def changes_since(table: Table, result: Result) -> list[str]:
    return result.toolchain.changes(current_toolchain(table.devices[result.device]))


def say_caveats(table: Table) -> None:
    for caveat in display.caveats(table.entries):
        display.note(caveat)
    stale = Counter("; ".join(changes_since(table, entry)) for entry in table.entries)
    for changes, count in stale.items():
        if changes:
            display.note(f"{count} of {len(table)} stale here ({changes}); a sweep renews them")
