"""Timing two versions of a model in alternating rounds, as a whole and layer by layer."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import monotonic, perf_counter
from typing import Any, NamedTuple

from torch.nn import Module

from cubek.autotune.measure import sampling
from cubek.core.result import NOISE_FLOOR
from cubek.kernels.device import Device
from cubek.tuning.runs import Runs, Step

Version = Callable[[], Any]  # makes the model that version, and gives what is to be called

_FEWEST_ROUNDS, _ENOUGH_ROUNDS = 3, 15
_SAMPLE_S, _PART_US = 0.02, 3e5
_PRECISION = 0.01  # of the speed-up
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
    def is_settled(self) -> bool:
        """Whether more rounds would say little more."""
        ratios = [math.log(after / before) for before, after in zip(*self, strict=True)]
        if len(ratios) < _ENOUGH_ROUNDS:
            return False
        low, _, high = statistics.quantiles(ratios)
        return (high - low) / math.sqrt(len(ratios)) < _PRECISION  # about the median's own error

    @property
    def pays(self) -> bool:
        return self.before_us > self.after_us * (1 + NOISE_FLOOR)

    @property
    def plainly_loses(self) -> bool:
        losses = [after > before * (1 + NOISE_FLOOR) for before, after in zip(*self, strict=True)]
        return len(losses) >= _PLAIN_ROUNDS and statistics.mean(losses) >= _PLAIN_SHARE


class Stopwatch:
    """A round runs only a part of many examples. Short rounds follow a drifting clock closely."""

    def __init__(self, runs: Runs, device: Device) -> None:
        self._runs, self._card = runs, device.card
        self._spent: dict[Hashable, float] = defaultdict(float)  # seconds, by group of layers
        least_s = _SAMPLE_S / len(runs.steps)
        alone = {step: self._sample(runs.model, [step], least_s)[None] for step in runs.steps}
        self.run_us = sum(alone.values())  # of all the examples, on the model as it is now
        count = min(len(alone), math.ceil(self.run_us / _PART_US))
        self.part_s = self.run_us / count / 1e6
        parts: list[dict[Step, float]] = [{} for _ in range(count)]
        for step in sorted(alone, key=alone.__getitem__, reverse=True):
            min(parts, key=lambda part: sum(part.values()))[step] = alone[step]
        self._parts = [(list(part), self.run_us / sum(part.values())) for part in parts]

    def _now(self) -> float:
        if self._card:
            self._card.synchronize()
        return perf_counter()

    def _sample(self, model: Any, steps: list[Step], least_s: float) -> dict[Hashable, float]:
        """Microseconds for one run: by group of layers, and under None for the whole."""
        with self._runs.undisturbed():
            self._spent.clear()
            start, count = self._now(), 0
            while not count or perf_counter() - start < least_s:
                self._runs.run(model, steps)
                count += 1
            self._spent[None] = self._now() - start
        return {key: 1e6 * seconds / count for key, seconds in self._spent.items()}

    def race(self, before: Version, after: Version, deadline: float) -> dict[Hashable, Times]:
        rows: list[Any] = []
        current: tuple[Any, Any] = None, None
        model = None

        def sampler(version: Version) -> Any:
            nonlocal current, model
            steps, scale = self._parts[len(rows) % len(self._parts)]
            if current != (version, steps):
                model, current = model if current[0] is version else version(), (version, steps)
                self._sample(model, steps, 0)  # it packs weights, plans, and fills the caches
            return {key: scale * us for key, us in self._sample(model, steps, _SAMPLE_S).items()}

        def times(key: Hashable) -> Times:
            return Times(
                *([each.get(key, 0.0) for each in side] for side in zip(*rows, strict=True))
            )

        for row in sampling.rounds([partial(sampler, before), partial(sampler, after)]):
            rows.append(row)
            is_late = len(rows) >= _FEWEST_ROUNDS and monotonic() > deadline
            if is_late or (len(rows) >= len(self._parts) and times(None).is_settled):
                break
        return {key: times(key) for key in rows[0][0]}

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
            self._spent[key] += self._now() - start
            return out

        kind.__call__ = timed
        try:
            yield
        finally:
            kind.__call__ = plain
