"""Whether our kernels could ever serve a layer, of which only some sizes are known.

A layer that they could not is left as torch's own operation, which a compiler can fuse.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from cubek.core import forks
from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.lookup.borrowing import BORROW_RATIO
from cubek.lookup.table import Table
from cubek.runtime.dispatch.planner import Planner

_MOST_LOOKUPS = 32  # for one family of entries; a layer with more neighbours is taken to be served
_MOST_ANSWERS = 4096

_Sized = tuple[tuple[int, ...], Result]


class Sketch(NamedTuple):
    """What is known of a problem: its extents, with 0 for one left open, and some attributes."""

    op: str
    extents: tuple[int, ...]
    traits: tuple[tuple[str, object], ...]

    @classmethod
    def of(cls, op: str, *extents: int, **traits: object) -> Self:
        """A trait that is None is left open."""
        return cls(
            op,
            tuple(map(operator.index, extents)),
            tuple(item for item in traits.items() if item[1] is not None),
        )

    def may_join(self, tuned: Problem) -> bool:
        alike = (getattr(tuned, name) == value for name, value in self.traits)
        return tuned.op == self.op and len(tuned.extents) == len(self.extents) and all(alike)

    def describes(self, problem: Problem) -> bool:
        """Whether that may be a call of its layer, whatever has been fused into it."""
        traits = tuple(each for each in self.traits if each[0] != "epilogue")
        sizes = zip(self.extents, problem.extents, strict=False)
        is_alike = problem.op == self.op and self._replace(traits=traits).may_join(problem)
        return is_alike and all(own in (0, other) for own, other in sizes)

    def as_if(self, tuned: Problem) -> Problem | None:
        """Its problem, with what it leaves open taken from a tuned one."""
        extents = tuple(
            own or other for own, other in zip(self.extents, tuned.extents, strict=True)
        )
        with suppress(InputError):
            if (
                tuned.product
                and (problem := tuned.product.with_extents(extents)).family == tuned.family
            ):
                return problem
        return None


# Traced graphs depend on this, and are traced again when a layer that they left to torch is won.
epoch = "0"
_left_out: set[tuple[str, Sketch]] = set()


@dataclass
class _Findings:
    table: Table | None = None
    families: dict[str, list["_Family"]] = field(default_factory=dict)
    answers: dict[tuple[str, Sketch], bool] = field(default_factory=dict)


_findings: WeakKeyDictionary[Planner, _Findings] = WeakKeyDictionary()


@forks.uninterrupted()
def _may_win(planner: Planner, layer: Sketch, place: str) -> bool:
    found = _findings.get(planner)
    if found is None or found.table is not planner.table:  # a built-in table may have joined it
        found = _findings[planner] = _Findings(planner.table)
    if (answer := found.answers.get((place, layer))) is None:
        if place not in found.families:
            found.families[place] = _families(planner, place)
        if len(found.answers) >= _MOST_ANSWERS:
            found.answers.clear()
        answer = any(_wins(planner, layer, entries) for entries in found.families[place])
        found.answers[place, layer] = answer
    return answer


def may_win(planner: Planner, layer: Sketch, place: str = "") -> bool:
    """`place` is the tensors' device type, "cpu" or "cuda"; empty, it may be either."""
    if planner.reports:  # any layer may be won later, but only if its misses are seen
        return ("dtype", "other") not in layer.traits and place in ("", "cpu", "cuda")
    return not planner.is_idle(None) and _may_win(planner, layer, place)


class _Family:
    """Entries that lend to each other, indexed by the octaves of the sizes that a layer knows."""

    def __init__(self, entries: list[Result]) -> None:
        self.first = entries[0]
        self._sized = [(entry.problem.extents, entry) for entry in entries]
        self._lends_far = [entry for entry in entries if entry.no_vendor]
        self._octaves: dict[tuple[bool, ...], dict[tuple[int, ...], list[_Sized]]] = {}

    def _index(self, wanted: tuple[int, ...]) -> dict[tuple[int, ...], list[_Sized]]:
        if (known := tuple(map(bool, wanted))) not in self._octaves:
            index = defaultdict(list)
            for own, entry in self._sized:
                shown = tuple(compress(own, known))
                index[tuple(map(int.bit_length, shown))].append((shown, entry))
            self._octaves[known] = index
        return self._octaves[known]

    def at(self, wanted: tuple[int, ...]) -> list[Result]:
        given = tuple(filter(None, wanted))
        alike = self._index(wanted).get(tuple(map(int.bit_length, given)), ())
        return [entry for shown, entry in alike if shown == given]

    def near(self, wanted: tuple[int, ...]) -> Iterator[Result]:
        given = tuple(filter(None, wanted))
        centre, reach = [size.bit_length() for size in given], math.log2(BORROW_RATIO)
        yield from self._lends_far
        for octaves, members in self._index(wanted).items():
            if all(abs(own - other) <= reach for own, other in zip(octaves, centre, strict=True)):
                for shown, entry in members:
                    if all(
                        max(pair) <= BORROW_RATIO * min(pair)
                        for pair in zip(shown, given, strict=True)
                    ):
                        yield entry


def _families(planner: Planner, place: str) -> list[_Family]:
    """The entries that could serve there, in groups that lend to each other."""
    groups: dict[Hashable, list[Result]] = defaultdict(list)
    devices, host = planner.table.devices, planner.host
    for entry in planner.table.entries:
        simulated = host is not None and entry.device == host.hardware.id
        lies = "cpu" if simulated or devices[entry.device].kind == "cpu" else "cuda"
        if place in ("", lies):
            groups[entry.device, entry.problem.family].append(entry)
    return [_Family(entries) for entries in groups.values() if any(map(Result.served, entries))]


def _wins(planner: Planner, layer: Sketch, entries: _Family) -> bool:
    if not layer.may_join(entries.first.problem):
        return False
    if own := entries.at(layer.extents):
        return any(map(Result.served, own))
    lenders = filter(Result.served, entries.near(layer.extents))
    borrowers = filter(None, (layer.as_if(entry.problem) for entry in lenders))
    if len(problems := list(islice(borrowers, _MOST_LOOKUPS + 1))) > _MOST_LOOKUPS:
        return True
    return any(
        not planner.table.lookup(
            problem, entries.first.device, captured=captured
        ).blueprint.is_vendor
        for problem in dict.fromkeys(problems)
        for captured in (False, True)
    )


def for_a_graph(planner: Planner, layers: list[Sketch], place: str) -> bool:
    """As `may_win`, for any of one call's passes. A "no" is reviewed with each new table."""
    if not (wins := any(may_win(planner, layer, place) for layer in layers)):
        _left_out.update((place, layer) for layer in layers)
    return wins


def asked_of(planner: Planner) -> set[tuple[str, Sketch]]:
    """The places and layers that the next table will be asked about too."""
    return {*_findings.get(planner, _Findings()).answers.copy(), *_left_out.copy()}


def review(planner: Planner) -> None:
    global epoch
    if any(may_win(planner, layer, place) for place, layer in list(_left_out)):
        epoch = str(int(epoch) + 1)
        _left_out.clear()
