"""`cubek.autotune.search`: the sweep's search, for anything that can be measured."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from cubek.autotune.search.knobs import Floats
from cubek.autotune.search.methods import Method, Search, parse_method
from cubek.core.errors import InputError

DEFAULT_TRIALS = 50

KnobsT = TypeVar("KnobsT", bound=Mapping[str, Any])


def search(
    candidates: Iterable[KnobsT],
    measure: Callable[[KnobsT], float | None],
    trials: int | None = None,
    seed: int = 0,
    prior: Callable[[KnobsT], float | None] | Iterable[float | None] | None = None,
    *,
    method: str = "model",
    batch: int = 1,
    prepare: Callable[[list[KnobsT]], object] | None = None,
) -> KnobsT | None:
    """The fastest of the `trials` candidates that it measures; None if they all fail.

    A candidate is a dict of knob values. `measure` gives its time, or None for a failure. `prior`
    estimates times, in any unit: a function of a candidate, or a value for each. `method` is
    "model", "random" or "exhaustive". `trials` defaults to 50, or for "exhaustive" to all.
    Candidates are chosen `batch` at a time, and `prepare` is handed each batch before any of it is
    measured, so that it can compile them together.
    """
    space, how = list(candidates), parse_method(method)
    if not space:
        raise InputError("there are no candidates to search")
    if strays := [each for each in space if not isinstance(each, Mapping)][:1]:
        raise InputError(f"a candidate is a dict of knob values, not {reprlib.repr(strays[0])}")
    if trials is None:
        trials = len(space) if how == Method.EXHAUSTIVE else DEFAULT_TRIALS
    for name, count in (("trials", trials), ("batch", batch)):
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"{name} is {count!r}; give a whole number, 1 or more")
    if not isinstance(seed, Integral):
        raise InputError(f"seed is {seed!r}; give a whole number")
    chooser = Search(space, None if prior is None else _estimates(space, prior), seed, how)
    while indices := chooser.ask(min(batch, trials)):
        trials -= len(indices)
        if prepare:
            prepare([space[index] for index in indices])
        for index in indices:
            chooser.tell(index, _time("measure", measure(space[index])))
    best = chooser.best()
    return None if best is None else space[best]


def _time(source: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, bool):  # False would be the best time of all
        with suppress(TypeError, ValueError):
            return float(value)
    raise InputError(f"{source} gave {reprlib.repr(value)}; give a time, or None")


def _estimates(
    space: list[KnobsT], prior: Callable[[KnobsT], float | None] | Iterable[float | None]
) -> Floats:
    """One with no estimate is taken to be slow."""
    if not (callable(prior) or isinstance(prior, Iterable)) or isinstance(prior, Mapping):
        raise InputError("prior is a function of a candidate, or a list with a time for each")
    given = map(prior, space) if callable(prior) else prior
    times = np.array([_time("prior", each) for each in given], dtype=float)
    if len(times) != len(space):
        raise InputError(f"prior has {len(times):,} values for {len(space):,} candidates")
    return np.where(np.isfinite(times), times, np.inf)
