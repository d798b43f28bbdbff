"""Tuning one problem on one device, from wherever the store says it had got to."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from cubek.autotune.interfaces import Executor, Race, Sink, forced_now, no_screen, race_of_survivors
from cubek.autotune.search.blueprints import BlueprintSearch
from cubek.autotune.search.methods import Method
from cubek.autotune.search.prior import Surprise, surprises
from cubek.autotune.search.screen import Screen
from cubek.autotune.sweep.carry_over import carry_over
from cubek.autotune.sweep.neighbours import lent_by
from cubek.core.blueprint import Blueprint
from cubek.core.cached import cached_property
from cubek.core.errors import Refusal
from cubek.core.problem import Problem
from cubek.core.result import Finding, Result
from cubek.core.routine import Candidate
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.kernels import selection
from cubek.kernels.device import Device

DEFAULT_TRIALS = 32

_REPEATS = 3  # of a contended trial, in a sweep whose race was quiet


@dataclass(frozen=True, kw_only=True)
class Options:
    trials: int = DEFAULT_TRIALS  # for each problem: stored and failed ones, but no duplicates
    budget_s: float = math.inf  # for the whole sweep
    no_vendor: bool = False
    allow_atomics: bool = False
    all_strategies: bool = False  # also try each strategy's best, however many trials that takes
    retry_failed: bool = False
    method: Method = Method.MODEL
    seed: int = 0


@dataclass(frozen=True)
class Outcome:
    result: Result
    new_trials: int
    failures: tuple[Trial, ...] = ()  # of this run
    cut_short: bool = False  # time ran out before the search did


class Observer:
    """Hears how a sweep is going, from any thread. This one ignores it."""

    def note(self, message: str) -> None:
        pass

    def advanced(self, device: Device, problem: Problem, share: float) -> None:
        """`share` of the work on `problem` is done."""

    def finished(self, outcome: Outcome) -> None:
        pass


class Tuner:
    """One visit to a problem. After a lost device it may be called again, and counts on."""

    def __init__(
        self,
        problem: Problem,
        executor: Executor,
        sink: Sink,
        toolchain: Toolchain,
        options: Options,
        observer: Observer,
    ) -> None:
        self.problem, self._executor, self._device = problem, executor, executor.device
        self._model, self._sink, self._toolchain = self._device.hardware.id, sink, toolchain
        self._options, self._observer = options, observer
        self.new: dict[Blueprint, Trial] = {}  # duplicates aside
        self._tried: set[Blueprint] = set()  # those, less any that only failed in a race
        self._cut_short = False

    def tune(
        self, seconds: Callable[[], float], nearby: Callable[[], Sequence[Result]] = tuple
    ) -> Outcome:
        """`seconds` gives the time that this problem may take, once its turn has come.

        `nearby` gives other problems' results. Their trials correct the estimates. Their winners
        open the search, and join the race, so that a lookup knows how they do here.
        """
        # Listing a GPU's candidates takes far longer than reading the store.
        options = self._options
        owes_a_race = carry_over(self._executor, self._sink, self.problem, self._toolchain)
        only_trials = not (options.all_strategies or options.retry_failed or owes_a_race)
        if only_trials and (settled := self._settled(options.trials)):
            return settled
        candidates = self._candidates()
        if not owes_a_race and (settled := self._exhausted(candidates)):
            return settled
        with self._executor.turn():
            # The tuner that was waited for may have done this very problem.
            if not owes_a_race and (settled := self._exhausted(candidates)):
                return settled
            return self._measure(candidates, time.monotonic() + seconds(), nearby())

    def cross_time(self, result: Result, guests: Sequence[Blueprint]) -> Outcome | None:
        """Race `result`'s finalists again with `guests`. None, if nothing comes of it."""
        if not (absent := [guest for guest in guests if not result.timing_of(guest)]):
            return None
        # One that was not timed for being a duplicate must be, under its own name.
        trials = {each: t for each, t in self._trials().items() if t.state != State.DUPLICATE}
        absent = [each for each in absent if each not in trials or trials[each].state == State.OK]
        if not (absent := self._runnable(absent)):
            return None
        field = [*(finalist.blueprint for finalist in result.finalists), *absent]

        def record(trial: Trial, *, is_tried: bool = False) -> None:
            self._record(trial, is_tried)
            trials[trial.blueprint] = trial

        def entrants() -> list[Trial]:
            return [trials[each] for each in field if trials[each].state == State.OK]

        with self._executor.turn():
            untried = [each for each in field if each not in trials]
            for trial in self._executor.trials(self.problem, untried, lambda: None, no_screen):
                record(trial, is_tried=True)
            race = race_of_survivors(self._executor, self.problem, entrants, record)
        outcome = self._store(race, result.trials, result.contended_trials)
        # Or the caller would race for as long as it is contended.
        return outcome if self.new or outcome.result != result else None

    def _record(self, trial: Trial, is_tried: bool) -> None:
        self._sink.add_trial(self._model, self.problem, self._toolchain, trial)
        if trial.state != State.DUPLICATE:
            self.new[trial.blueprint] = trial
            if is_tried:
                self._tried.add(trial.blueprint)

    def _outcome(self, result: Result) -> Outcome:
        failures = tuple(trial for trial in self.new.values() if trial.state != State.OK)
        return Outcome(result, len(self._tried), failures, self._cut_short)

    def _results(self) -> list[Result]:
        return self._sink.results(self._model, self.problem)

    def _findings(self) -> set[Finding]:
        return {finding for result in self._results() for finding in result.findings}

    def _trials(self) -> dict[Blueprint, Trial]:
        """The stored ones. Code that was found wrong counts as that, whatever its trial says."""
        stored = self._sink.trials(self._model, self.problem, self._toolchain)
        trials = {trial.blueprint: trial for trial in stored}
        for finding in self._findings():
            wrong = Trial(finding.blueprint, State.WRONG_RESULT)
            if finding.covers(trials.get(finding.blueprint, wrong), self._toolchain):
                trials[finding.blueprint] = wrong
        return trials

    def _runnable(self, blueprints: Iterable[Blueprint]) -> list[Blueprint]:
        """They stay as they are, since that is how a lookup would lend them."""
        now = partial(forced_now, self._device, self.problem)
        return [each for each in blueprints if isinstance(now(each), Blueprint)]

    def _evidence(self, nearby: Sequence[Result]) -> list[Surprise]:
        """From nearby problems, and from this one under its last other toolchain."""
        own = [result for result in self._results() if result.toolchain != self._toolchain]
        evidence = []
        for result in (*own[:1], *nearby):
            trials = self._sink.trials(self._model, result.problem, result.toolchain)
            evidence += surprises(self._device, result.problem, trials)
        return evidence

    def _resumed(
        self,
        candidates: Sequence[Candidate],
        first: Sequence[Blueprint] = (),
        nearby: Sequence[Result] = (),
    ) -> BlueprintSearch:
        method, seed = self._options.method, self._options.seed
        search = BlueprintSearch(candidates, first, method, seed, partial(self._evidence, nearby))
        for trial in self._trials().values():
            search.tell(trial)
        return search

    def _wanted(self, search: BlueprintSearch) -> int:
        return min(self._options.trials, search.spent + search.untried)

    def _exhausted(self, candidates: Sequence[Candidate]) -> Outcome | None:
        """The stored result, if `candidates` hold nothing more that is asked for."""
        search = self._resumed(candidates)
        if self._options.retry_failed and search.unlucky():
            return None
        if not self._options.all_strategies:
            return self._settled(self._wanted(search))
        return None if search.owed() else self._settled(max(self._wanted(search), search.spent))

    def _candidates(self) -> tuple[Candidate, ...]:
        if isinstance(missing := self._device.compiler(), Refusal):
            self._observer.note(f"{missing}. Only the vendor is timed")
            return ()
        offer = selection.offer(self._device, self.problem, atomics=self._options.allow_atomics)
        if not offer.candidates:
            self._observer.note(f"{offer.refusals[0][1]}. Only the vendor is timed for it")
        return offer.candidates

    @cached_property
    def _incumbents(self) -> tuple[Blueprint, ...]:
        return selection.incumbents(self._device, self.problem)

    def _has_raced_incumbents(self, result: Result) -> bool:
        absent = [each for each in self._incumbents if not result.timing_of(each)]
        trials = self._trials() if absent else {}
        return all(each in trials and trials[each].state != State.OK for each in absent)

    def _flagged(self, result: Result) -> Result:
        options = self._options
        return replace(result, no_vendor=options.no_vendor, allow_atomics=options.allow_atomics)

    def _settled(self, wanted: int) -> Outcome | None:
        """The stored result, if it answers what is asked. Flags change it without measuring."""
        for age, stored in enumerate(results := self._results()):
            if stored.toolchain == self._toolchain and stored.trials >= wanted:
                if stored.contended or any(trial.contended for trial in self._trials().values()):
                    return None
                if not self._has_raced_incumbents(stored):
                    return None
                # Among sources the newest result serves, and an edit may have been undone.
                newer = (each.toolchain.changed_parts(self._toolchain) for each in results[:age])
                if (result := self._flagged(stored)) != stored or ["source"] in newer:
                    self._sink.put_result(result)
                return self._outcome(result)
        return None

    def _inheritance(self) -> tuple[list[Blueprint], int]:
        """The finalists of an earlier result that still run, and the trials that they stand for.

        Another toolchain's come first. This one's own may be from a table, and so have no trials.
        """
        results = (each for each in self._results() if each.finalists)
        if not (old := min(results, key=lambda r: r.toolchain == self._toolchain, default=None)):
            return [], 0
        forced = (forced_now(self._device, self.problem, f.blueprint) for f in old.finalists)
        survivors = [each for each in forced if isinstance(each, Blueprint)]
        changed = old.toolchain.changed_parts(self._toolchain)
        # An edit to a user's kernel may change anything, so its search is made anew.
        anew = not changed or ("source" in changed and not self.problem.product)
        trials = self._sink.trials(self._model, self.problem, old.toolchain)
        misled = old.contended_trials or any(trial.contended for trial in trials)
        return survivors, 0 if anew or misled else old.trials

    def _measure(
        self, candidates: Sequence[Candidate], deadline: float, nearby: Sequence[Result]
    ) -> Outcome:
        problem, executor = self.problem, self._executor
        inherited, inherited_trials = self._inheritance() if candidates else ([], 0)
        guests = lent_by(nearby, problem, self._device.hardware) if candidates else []
        guests = self._runnable(guests)[: self._options.trials // 2]
        # On a spent budget only one is tried, and a guest would then pass from shape to shape.
        likeliest = [best.blueprint for best in candidates[:1] if guests]
        search = self._resumed(candidates, [*inherited, *likeliest, *guests], nearby)
        wanted, all_strategies = self._wanted(search), self._options.all_strategies
        screen = Screen(search.trials, partial(executor.identities, problem))
        screen.reprieved.update(inherited, guests)  # each has earned its place by measurement
        if all_strategies:
            screen.reprieved.update(search.strategy_bests)
        # The race that follows costs about as much as five trials.
        expected = wanted + len(search.owed()) * all_strategies + 5
        self._cut_short = False

        def record(trial: Trial, *, is_tried: bool = False) -> None:
            self._record(trial, is_tried)
            search.tell(trial)

        def next_batch() -> list[Blueprint]:
            count = wanted - search.spent
            # A CPU compiles a whole batch before timing any of it, so on a budget they start small.
            if self._device.hardware.kind == "cpu" and math.isfinite(deadline):
                count = min(count, len(self.new) + 1)
            return search.ask(count)

        def last_resort() -> list[Blueprint]:
            """A kernel that is sure to be slow is better than none."""
            batch = [] if search.finalists() else search.screened()[:1]
            screen.reprieved.update(batch)
            return batch

        def run(ask: Callable[[], list[Blueprint]], until: float = deadline) -> None:
            def must_stop() -> bool:
                late = bool(self.new) and time.monotonic() > until and bool(ask())
                self._cut_short |= late
                return late

            while not must_stop() and (batch := ask()):
                with closing(executor.trials(problem, batch, search.leader, screen)) as trials:
                    for trial in trials:
                        record(trial, is_tried=True)
                        share = search.spent / max(expected, search.spent + 1)
                        self._observer.advanced(self._device, problem, share)
                        if must_stop():
                            return

        def repeat(blueprints: Iterable[Blueprint]) -> None:
            before = {blueprint: search.trials[blueprint] for blueprint in blueprints}
            run(lambda: [each for each, old in before.items() if search.trials[each] is old])

        def entrants() -> list[Trial]:
            invited = (*self._incumbents, *guests)
            timed = [search.trials[each] for each in invited if each in search.trials]
            passed = [trial for trial in timed if trial.state == State.OK]
            return list(dict.fromkeys([*search.finalists(), *passed]))

        def final() -> Race:
            if not self._cut_short and search.heat():
                search.promote(race_of_survivors(executor, problem, search.heat, record).finalists)
            return race_of_survivors(executor, problem, entrants, record)

        run(lambda: [each for each in self._incumbents if each not in search.trials], math.inf)
        if self._options.retry_failed:
            repeat(search.unlucky())
        # The first shows whether the device is quiet now. The search learns from the new times.
        repeat(first := search.contended()[:1])
        if search.contended()[:1] != first:
            repeat(search.contended())
        # After an upgrade, timing the old finalists again stands for the old search.
        renewing = bool(inherited) and wanted <= inherited_trials
        if renewing:
            run(lambda: [blueprint for blueprint in inherited if blueprint not in search.trials])
            renewing = bool(search.finalists())
        if not renewing:
            run(next_batch)
        if all_strategies:
            run(search.owed)
        run(last_resort, math.inf)

        race = final()
        if not (race.contended or self._cut_short) and search.contended():  # a disturbance is over
            for _ in range(_REPEATS):
                repeat(search.contended())
            race = final()
        complete = renewing and all(blueprint in search.trials for blueprint in inherited)
        searched = max(search.spent, inherited_trials * complete)
        return self._store(race, searched, len(search.contended()))

    def _store(self, race: Race, trials: int, contended_trials: int) -> Outcome:
        """The outcome has what serves from now on."""
        raced = Result(
            device=self._model,
            problem=self.problem,
            toolchain=self._toolchain,
            finalists=race.finalists,
            vendor=race.vendor,
            trials=trials,
            driver=self._device.driver,
            contended=race.contended or contended_trials > 0,
            contended_trials=contended_trials,
        )
        raced = self._flagged(raced).heeding(self._findings())
        stands = self._sink.put_result(raced) or raced
        if raced.contended and not stands.contended:
            self._observer.note(
                f"{self.problem}: another process used the device, so the earlier "
                "result stands; sweep again when it is quiet"
            )
        return self._outcome(stands)
