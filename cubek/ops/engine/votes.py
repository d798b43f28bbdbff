"""What the winners of other shapes say about a problem."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cubek.core.errors import InputError
from cubek.ops.engine.files import Listing, read_entries
from cubek.ops.engine.names import NAME, SIMULATED, Name
from cubek.ops.engine.space import BLOCKS, Config


class Winner(NamedTuple):
    name: Name
    tokens: int
    config: Config


def winners_in(files: Listing) -> Iterator[Winner]:
    """Of the files that can be read and that a card has timed."""
    for text, file in files.items():
        found = NAME.fullmatch(text)
        if found and not found["down"] and not found["device"].startswith(SIMULATED):
            with suppress(InputError):
                name = Name.read(found)
                yield from (Winner(name, *entry) for entry in read_entries(file).items())


def usual_top_k(experts: int) -> int:
    """A file's name does not have it."""
    return 8 if experts >= 64 else 4 if experts > 16 else min(experts, 2)


def _sizes(name: Name, rows: float) -> list[float]:
    return [math.log2(max(size, 2**-9)) for size in (rows, name.n, name.k)]


def _kinds(name: Name) -> list[object]:
    card = next((word for word in name.device.replace("-", "_").split("_") if word[1:2].isdigit()
                 or word.startswith("MI")), name.device)  # fmt: skip
    return [card, name.device.startswith("AMD"), name.dtype, name.block_k]


# A winner counts for e times less with each unit of these. Of `_sizes`, for each doubling:
_SIZE_WEIGHTS = (1.0, 0.5, 0.5)
_KIND_WEIGHTS = (1.0, 2.0, 2.0, 2.0)  # of `_kinds`, where they differ


class Voters:
    """The winners of one kernel."""

    def __init__(self, winners: Iterable[Winner]) -> None:
        places: dict[object, int] = {}
        self._codes: dict[object, int] = {}
        self._configs: list[Config] = []
        choices, sizes, kinds = [], [], []
        for name, tokens, config in winners:
            if not all(type(config.get(each)) is int for each in BLOCKS):
                continue
            choices.append(places.setdefault(frozenset(config.items()), len(places)))
            self._configs += [config] * (len(places) - len(self._configs))
            share = usual_top_k(name.experts) / name.experts if name.experts else 1
            sizes.append(_sizes(name, tokens * share))
            kinds.append([self._codes.setdefault(x, len(self._codes)) for x in _kinds(name)])
        self._choices = np.array(choices, dtype=np.intp)
        self._sizes = np.reshape(sizes, (-1, len(_SIZE_WEIGHTS)))
        self._kinds = np.reshape(kinds, (-1, len(_KIND_WEIGHTS)))

    def votes(self, name: Name, rows: float) -> Iterator[tuple[Config, float]]:
        """Each config that has won, with 1 for each win on just such a problem, and else less."""
        kinds = [self._codes.get(each, -1) for each in _kinds(name)]
        distances = abs(self._sizes - _sizes(name, rows)) @ _SIZE_WEIGHTS
        distances += (self._kinds != kinds) @ _KIND_WEIGHTS
        totals = np.bincount(self._choices, np.exp(-distances))
        return zip(self._configs, totals.tolist(), strict=True)
