"""Which candidate to measure next. It asks and is told, does no I/O, and repeats for a seed."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from cubek.autotune.search.knobs import Floats, Indices, Knobs, KnobSpace
from cubek.core.cached import cached_property
from cubek.core.errors import InputError

if TYPE_CHECKING:
    from cubek.autotune.search.surrogate import Surrogate

_OPENING = 8  # trials before the model is asked; with a prior, half as many
# An estimate misjudges similar candidates alike, so a knob unlike a pick's is worth this.
_CROWDING = 0.02
_MOST_UNLIKE = 6  # knobs; past that, more unlike is only further from what the prior knows
_LOCAL_EVERY = 3  # steps, one of which changes a single knob of the best
_PRIOR_TRUST = 0.5  # the share of an estimated gap that is expected before any trial shows it
_PRIOR_CAP = 1.0  # log: estimates beyond e times the best say only "slow"
_LEAST_CAP = 0.3  # log: times within 1.35x of the best are always told apart

# A step weighs this many candidates, so its cost hardly grows with the space or the trials.
_AT_RANDOM, _NEARBY, _BY_PRIOR = 1000, 300, 500
_BEST_KEPT, _LATEST_KEPT = 80, 60


class Method(StrEnum):
    MODEL = "model"
    RANDOM = "random"
    EXHAUSTIVE = "exhaustive"


def parse_method(name: object) -> Method:
    try:
        return Method(str(name).strip().lower())
    except ValueError:
        raise InputError(f"unknown search {name!r}; use {' or '.join(Method)}") from None


class Search:
    """Over indices into `candidates`. `prior` estimates their times, in any unit."""

    def __init__(
        self,
        candidates: Sequence[Knobs],
        prior: Floats | None = None,
        seed: int = 0,
        method: Method = Method.MODEL,
    ) -> None:
        self._candidates, self._method = candidates, method
        self._random = np.random.default_rng([abs(int(seed)), int(seed < 0)])
        self._free = np.ones(len(candidates), dtype=bool)
        self._unasked, self._cursor = len(candidates), 0
        self._times: dict[int, float] = {}  # infinite for a failure
        self._pending: dict[int, None] = {}
        self._order = self._random.permutation(len(candidates))
        self._prior = None
        if prior is not None and np.isfinite(prior).any() and method != Method.RANDOM:
            self._prior = _log_ratios(prior)
            self._order = self._order[np.argsort(self._prior[self._order], kind="stable")]

    @cached_property
    def _space(self) -> KnobSpace:
        return KnobSpace(self._candidates)

    @cached_property
    def _surrogate(self) -> "Surrogate":
        from cubek.autotune.search.surrogate import Surrogate

        scales = self._space.scales
        return Surrogate(scales if self._prior is None else np.append(scales, scales.max() + 1))

    def best(self) -> int | None:
        fastest = min(self._times, key=self._times.__getitem__, default=None)
        return None if fastest is None or math.isinf(self._times[fastest]) else fastest

    def reserve(self, index: int) -> None:
        """Count a candidate as under way."""
        self.skip(index)
        self._pending[index] = None

    def skip(self, index: int) -> None:
        """Never ask for this one, and learn nothing from it."""
        self._unasked -= bool(self._free[index])
        self._free[index] = False
        self._pending.pop(index, None)

    def tell(self, index: int, time: float | None) -> None:
        self.skip(index)
        self._times[index] = time if time is not None and math.isfinite(time) else math.inf

    def ask(self, count: int) -> list[int]:
        """Up to `count` new candidates, chosen to be measured together."""
        count = min(count, self._unasked)
        if count <= 0:
            return []
        target = self._fit() if self._can_model() else None
        batch = []
        for _ in range(count):
            batch.append(self._opening() if target is None else self._promising(target))
            self.reserve(batch[-1])
            if target is not None and len(batch) < count:
                self._surrogate.expect(self._points(np.array(batch[-1:])))
        return batch

    def _can_model(self) -> bool:
        enough = _OPENING if self._prior is None else _OPENING // 2
        return (
            self._method == Method.MODEL
            and len(self._times) >= enough
            and self.best() is not None
            and self._space.knob_count > 0
        )

    def _opening(self) -> int:
        """The next by prior, or else at random."""
        if self._prior is None or self._method != Method.MODEL:
            while not self._free[self._order[self._cursor]]:
                self._cursor += 1
            return int(self._order[self._cursor])
        pool = self._order[self._free[self._order]][:_BY_PRIOR]
        score = self._prior[pool]
        for earlier in [*self._times, *self._pending][-_OPENING:]:
            score = score - _CROWDING * np.minimum(self._space.changes(earlier)[pool], _MOST_UNLIKE)
        return int(pool[score.argmin()])

    def _points(self, indices: Indices) -> Floats:
        """The prior is a coordinate too, so that the model can learn to distrust it."""
        points = self._space.points(indices)
        return points if self._prior is None else np.column_stack([points, self._trend(indices)])

    def _trend(self, indices: Indices) -> Floats:
        if self._prior is None:
            return np.zeros(len(indices))
        return np.minimum(self._prior[indices], _PRIOR_CAP)

    def _fit(self) -> int:
        """Model how the log times differ from the prior. Returns the candidate to beat."""
        fastest = sorted(self._times, key=self._times.__getitem__)[:_BEST_KEPT]
        kept = np.array(list(dict.fromkeys([*fastest, *list(self._times)[-_LATEST_KEPT:]])))
        logs = _log_ratios(np.array([self._times[index] for index in kept]))
        # How slow the slow half is does not matter, and a failure is one more slow candidate.
        cap = max(float(np.median(logs[np.isfinite(logs)])), _LEAST_CAP)
        surprises = np.minimum(logs, cap) - _PRIOR_TRUST * self._trend(kept)
        self._surrogate.fit(self._points(kept), surprises, len(self._times))
        if self._pending:
            self._surrogate.expect(self._points(np.array(list(self._pending))))
        return fastest[0]

    def _promising(self, best: int) -> int:
        """The most expected improvement: in turn among the best's neighbours, and anywhere."""
        changes = self._space.changes(best)

        def sample(eligible: np.ndarray, count: int) -> Indices:
            found = np.flatnonzero(eligible & self._free)
            return found if len(found) <= count else self._random.choice(found, count, False)

        pool = np.empty(0, dtype=np.intp)
        if (len(self._times) + len(self._pending)) % _LOCAL_EVERY == 0:
            # A prior can hold a knob at one value, and then no trial could show it to be wrong.
            habits = self._space.breaks_habit(np.array([*self._times, *self._pending]))
            pool = sample((changes <= 1) & habits, _AT_RANDOM)
            pool = pool if len(pool) else sample(changes <= 1, _AT_RANDOM)
            pool = pool if len(pool) else sample(changes <= 2, _AT_RANDOM)
        if not len(pool):
            parts = [sample(changes <= 2, _AT_RANDOM), sample(changes == 3, _NEARBY)]
            parts.append(sample(self._free, _AT_RANDOM))
            if self._prior is not None:
                parts.append(self._order[self._free[self._order]][:_BY_PRIOR])
            pool = self._random.permutation(np.unique(np.concatenate(parts)))
        gains = self._surrogate.improvements(self._points(pool), -_PRIOR_TRUST * self._trend(pool))
        return int(pool[gains.argmax()])


def _log_ratios(times: Floats) -> Floats:
    """Each over the least. Scores that reach zero or below are first lifted above it."""
    finite = times[np.isfinite(times)]
    least = finite.min()
    unit = least if least > 0 else (np.median(finite) - least) or 1.0
    return np.asarray(np.log1p((times - least) / unit))
