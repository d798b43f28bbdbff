"""What changed between two tables."""

from dataclasses import dataclass, replace

from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.lookup.table import Table

_SETTINGS = ("trials", "no_vendor", "allow_atomics", "contended", "driver")


@dataclass(frozen=True)
class Change:
    """One device's and problem's entry, in both tables."""

    old: Result
    new: Result

    def winner_changed(self, *, captured: bool = False) -> bool:
        then, now = (entry.winner(captured=captured) for entry in (self.old, self.new))
        return then.blueprint != now.blueprint

    @property
    def new_toolchain(self) -> Toolchain:
        """With the old source, if the old entry's best kernels are the same in the new."""
        return self.old.toolchain_in(self.new)

    @property
    def is_real(self) -> bool:
        """A sweep that carries an entry over to an edited source does not change it."""
        return self.old != replace(self.new, toolchain=self.new_toolchain)

    @property
    def settings(self) -> list[str]:
        return [name for name in _SETTINGS if getattr(self.old, name) != getattr(self.new, name)]

    @property
    def incomparable(self) -> str | None:
        """Why the two times say nothing about each other."""
        if self.old.toolchain.timing != self.new.toolchain.timing:
            return "another timing method"
        return "contended" if self.old.contended or self.new.contended else None

    @property
    def ratio(self) -> float | None:
        """The new winner's time over the old one's."""
        if self.incomparable:
            return None
        return self.new.winner().timing.time_us / self.old.winner().timing.time_us

    @property
    def kinds(self) -> list[str]:
        """In what ways it changed. `evidence` is any other way, such as times within the noise."""
        then, now = self.old.winner().timing, self.new.winner().timing
        applies = {
            "winner": self.winner_changed() or self.winner_changed(captured=True),
            "toolchain": self.old.toolchain != self.new_toolchain,
            "slower": not self.incomparable and then.beats(now, captured=True),
            "faster": not self.incomparable and now.beats(then, captured=True),
            "settings": bool(self.settings),
        }
        return [kind for kind, holds in applies.items() if holds] or ["evidence"]


@dataclass(frozen=True)
class Difference:
    added: tuple[Result, ...]
    removed: tuple[Result, ...]
    changed: tuple[Change, ...]
    unchanged: int


def diff(old: Table, new: Table) -> Difference:
    then, now = ({(e.device, e.problem): e for e in table.entries} for table in (old, new))
    shared = [Change(entry, now[key]) for key, entry in then.items() if key in now]
    changed = tuple(change for change in shared if change.old != change.new and change.is_real)
    return Difference(
        added=tuple(entry for key, entry in now.items() if key not in then),
        removed=tuple(entry for key, entry in then.items() if key not in now),
        changed=changed,
        unchanged=len(shared) - len(changed),
    )
