"""The search that a sweep drives: it asks for blueprints, and is told how each did."""

import math
from collections.abc import Callable, Iterable, Sequence

from cubek.autotune.search.methods import Method, Search
from cubek.autotune.search.prior import Surprise, corrected_estimates, knobs_of
from cubek.autotune.search.screen import was_screened
from cubek.core.blueprint import Blueprint
from cubek.core.cached import cached_property
from cubek.core.result import Finalist
from cubek.core.routine import Candidate
from cubek.core.trial import State, Trial

# A strategy whose best estimate is this many times the best of all is taken to be unable to win.
REACH = 1.5

# These leave the most to the compiler, so they are the hardest to estimate and likeliest to work.
_BASELINES = ("matmul_pipelined", "conv_pipelined", "grouped_pipelined", "experts_pipelined")

FINALISTS = 4
BATCH = 8  # compiled together; each batch waits for the times of the one before

_CONTENDER = 1.35  # times the leader's: what a clock 15% off each way could hide
# Among many short trials, the fastest few are mostly the luckiest.
_HEAT_AFTER, _MOST_IN_HEAT = 64, 24


def best_of_each_strategy(candidates: Iterable[Candidate]) -> list[Candidate]:
    """`candidates` come by estimate, and so does the result."""
    best: dict[str, Candidate] = {}
    for candidate in candidates:
        best.setdefault(candidate.blueprint.strategy, candidate)
    return list(best.values())


def openers(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The best estimate, the baseline's best, and any that are offered to open with."""
    baseline = (c for c in best_of_each_strategy(candidates) if c.blueprint.strategy in _BASELINES)
    return list(dict.fromkeys([*candidates[:1], *baseline, *(c for c in candidates if c.opens)]))


def within_reach(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates of the strategies that could win, and the baseline's best."""
    leaders = best_of_each_strategy(candidates)
    near = {
        c.blueprint.strategy for c in leaders if c.estimate_us <= REACH * leaders[0].estimate_us
    }
    baseline = next((c for c in leaders if c.blueprint.strategy in _BASELINES), None)
    return [c for c in candidates if c.blueprint.strategy in near or c is baseline]


class BlueprintSearch:
    """Takes `first`, then what `Search` picks. `evidence` is called only once it must pick."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        first: Iterable[Blueprint] = (),
        method: Method = Method.MODEL,
        seed: int = 0,
        evidence: Callable[[], Sequence[Surprise]] = tuple,
    ) -> None:
        self._method, self._seed, self._evidence = method, seed, evidence
        self.strategy_bests = [best.blueprint for best in best_of_each_strategy(candidates)]
        self._queue = dict.fromkeys(first)
        if method == Method.MODEL:
            self._queue |= dict.fromkeys(opener.blueprint for opener in openers(candidates))
        self._candidates = within_reach(candidates) if method == Method.MODEL else candidates
        self._index = {each.blueprint: index for index, each in enumerate(self._candidates)}
        self.trials: dict[Blueprint, Trial] = {}
        self.spent = 0  # the trials that count
        self._leader: float | None = None
        self._promoted: set[Blueprint] = set()

    @cached_property
    def _search(self) -> Search:
        evidence = self._evidence() if self._method == Method.MODEL else ()
        prior = corrected_estimates(self._candidates, evidence)
        knobs = [knobs_of(candidate.blueprint) for candidate in self._candidates]
        return Search(knobs, prior, self._seed, self._method)

    @property
    def untried(self) -> int:
        return len({*self._index, *self._queue}.difference(self.trials))

    def ask(self, count: int) -> list[Blueprint]:
        """The next batch, of `count` at most. What was asked for and not told comes again."""
        waiting = [blueprint for blueprint in self._queue if blueprint not in self.trials]
        batch = max(BATCH, len(self.trials) // 4) if self._method == Method.MODEL else count
        if (room := min(count, batch) - len(waiting)) > 0:
            self._brief(waiting)
            waiting += (self._candidates[index].blueprint for index in self._search.ask(room))
        self._queue = dict.fromkeys(waiting)
        return waiting[: max(0, count)]

    def _brief(self, waiting: Iterable[Blueprint]) -> None:
        """Bring the search up to date. A guest from outside its space teaches it nothing."""
        for blueprint in waiting:
            if blueprint in self._index:
                self._search.reserve(self._index[blueprint])
        for blueprint, trial in self.trials.items():
            if (index := self._index.get(blueprint)) is None:
                continue
            if trial.state == State.DUPLICATE:
                self._search.skip(index)
            else:
                self._search.tell(index, trial.relative_time if trial.state == State.OK else None)

    def screened(self) -> list[Blueprint]:
        return [blueprint for blueprint, trial in self.trials.items() if was_screened(trial)]

    def unlucky(self) -> list[Blueprint]:
        """Those whose failure may have been the machine's doing, or a deadline's."""
        ends = (State.TIMEOUT, State.CRASH, State.COMPILE_ERROR)
        return [blueprint for blueprint, trial in self.trials.items() if trial.state in ends]

    def contended(self) -> list[Blueprint]:
        return [blueprint for blueprint, trial in self.trials.items() if trial.contended]

    def owed(self) -> list[Blueprint]:
        """The strategies' bests that must be tried before every strategy has had its chance."""
        timed = {trial.blueprint.strategy for trial in self._ranking()}
        screened = self.screened()
        return [
            best
            for best in self.strategy_bests
            if best not in self.trials or (best in screened and best.strategy not in timed)
        ]

    def tell(self, trial: Trial) -> None:
        old, self.trials[trial.blueprint] = self.trials.get(trial.blueprint), trial
        self.spent += trial.state != State.DUPLICATE
        if old:
            self.spent -= old.state != State.DUPLICATE
            self._leader = next((t.relative_time for t in self._ranking() if not t.contended), None)
        elif trial.state == State.OK and not trial.contended:
            self._leader = min(self._leader or math.inf, trial.relative_time)

    def _ranking(self) -> list[Trial]:
        passed = [trial for trial in self.trials.values() if trial.state == State.OK]
        return sorted(passed, key=lambda trial: trial.relative_time)

    def leader(self) -> float | None:
        """The best undisturbed time so far, as a share of the vendor's."""
        return self._leader

    def heat(self) -> list[Trial]:
        """After a long search, those who should race for further places in the final."""
        ranking = self._ranking()
        if len(ranking) < _HEAT_AFTER:
            return []
        limit = _CONTENDER * ranking[0].relative_time
        close = [trial for trial in ranking[:_MOST_IN_HEAT] if trial.relative_time <= limit]
        return close if len(close) > FINALISTS else []

    def promote(self, heat: Sequence[Finalist]) -> None:
        """`heat` has the fastest first."""
        self._promoted = {each.blueprint for each in heat[:FINALISTS]}

    def finalists(self) -> list[Trial]:
        """The best few, and the best of each sort that may yet serve.

        Strategies, splits and TMA differ in what they cost the host, and atomics may be barred.
        A contended time may be luck, so the best undisturbed one always races.
        """
        ranking = self._ranking()
        sorts: dict[object, Trial] = {}
        strategies: dict[str, Trial] = {}
        for trial in ranking:
            blueprint = trial.blueprint
            if trial.relative_time <= _CONTENDER * ranking[0].relative_time:
                strategies.setdefault(blueprint.strategy, trial)
                uses_tma = "tma" in blueprint.requires.features
                sorts.setdefault((uses_tma, blueprint.split_k > 1, blueprint.schedule), trial)
            if not blueprint.atomic:
                sorts.setdefault("deterministic", trial)
            if not trial.contended:
                sorts.setdefault("undisturbed", trial)
        varied = list(strategies.values())[:FINALISTS]  # dozens may be close
        promoted = (trial for trial in ranking if trial.blueprint in self._promoted)
        return list(dict.fromkeys([*ranking[:FINALISTS], *promoted, *varied, *sorts.values()]))
