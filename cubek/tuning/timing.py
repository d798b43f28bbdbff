"""Timing two versions of a model in alternating rounds, as a whole and layer by layer."""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from time import monotonic, perf_counter
from typing import Any, NamedTuple

from torch.nn import Module

from cubek.autotune.measure import sampling
from cubek.core.result import NOISE_FLOOR
from cubek.kernels.device import Device
from cubek.tuning.runs import Runs

Version = Callable[[], Any]  # makes the model that version, and gives what is to be called

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 31
_SAMPLE_S = 0.02
_PLAIN_ROUNDS, _PLAIN_SHARE = 5, 0.8  # a loss is plain if it shows in this share of so many rounds


class Times(NamedTuple):
    """In microseconds for one run of the examples, by round."""

    before: Sequence[float]
    after: Sequence[float]

    @property
    def before_us(self) -> float:
        return statistics.median(self.before)

    @property
    def after_us(self) -> float:
        """By the rounds' own ratios, which a drifting clock leaves alone."""
        ratios = (after / before for before, after in zip(*self, strict=True) if before)
        return self.before_us * statistics.median([*ratios] or [1])

    @property
    def pays(self) -> bool:
        return self.before_us > self.after_us * (1 + NOISE_FLOOR)

    @property
    def plainly_loses(self) -> bool:
        losses = [after > before * (1 + NOISE_FLOOR) for before, after in zip(*self, strict=True)]
        return len(losses) >= _PLAIN_ROUNDS and statistics.mean(losses) >= _PLAIN_SHARE


class Stopwatch:
    def __init__(self, runs: Runs, device: Device) -> None:
        self._runs, self._card = runs, device.card
        self._spent: Counter[Hashable] = Counter()  # seconds, by group of layers

    def _now(self) -> float:
        if self._card:
            self._card.synchronize()
        return perf_counter()

    def sample(self, model: Any) -> Counter[Hashable]:
        """Microseconds for one run: by group of layers, and under None for the whole."""
        with self._runs.undisturbed():
            self._spent.clear()
            start, count = self._now(), 0
            while not count or perf_counter() - start < _SAMPLE_S:
                self._runs.run(model)
                count += 1
            self._spent[None] = self._now() - start  # type: ignore[assignment]
        return Counter({key: 1e6 * seconds / count for key, seconds in self._spent.items()})

    def race(self, before: Version, after: Version, deadline: float) -> dict[Hashable, Times]:
        current: tuple[Version | None, Any] = None, None

        def sampler(version: Version) -> Any:
            nonlocal current
            if current[0] is not version:
                current = version, version()
                with self._runs.undisturbed():  # it packs weights, and fills the caches
                    self._runs.run(current[1])
            return self.sample(current[1])

        rows: list[Any] = []
        rounds = sampling.rounds([partial(sampler, before), partial(sampler, after)])
        for row in islice(rounds, _MOST_ROUNDS):
            rows.append(row)
            if len(rows) >= _FEWEST_ROUNDS and monotonic() > deadline:
                break
        sides = list(zip(*rows, strict=True))
        return {key: Times(*([each[key] for each in side] for side in sides)) for key in rows[0][0]}

    @contextmanager
    def by_layer(self, groups: Mapping[Module, Hashable]) -> Iterator[None]:
        """From outside the layers, since one with a hook is served another way."""
        kind: Any = Module
        plain, keys = kind.__call__, {id(layer): key for layer, key in groups.items()}

        def timed(layer: Module, /, *arguments: Any, **keywords: Any) -> Any:
            if (key := keys.get(id(layer))) is None:
                return plain(layer, *arguments, **keywords)
            start = self._now()
            out = plain(layer, *arguments, **keywords)
            self._spent[key] += self._now() - start  # type: ignore[assignment]
            return out

        kind.__call__ = timed
        try:
            yield
        finally:
            kind.__call__ = plain
