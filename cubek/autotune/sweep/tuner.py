"""Tuning one problem on one device, from wherever the store says it had got to."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

from cubek.autotune.interfaces import Executor, Race, Sink
from cubek.autotune.search.blueprints import BlueprintSearch
from cubek.autotune.search.methods import Method
from cubek.autotune.search.prior import Surprise, surprises
from cubek.autotune.sweep.carry_over import carry_over
from cubek.autotune.sweep.neighbours import lent_by
from cubek.autotune.sweep.screen import Screen
from cubek.core.blueprint import Blueprint
from cubek.core.errors import InputError, Refusal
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
    def __init__(
        self,
        executor: Executor,
        sink: Sink,
        toolchain: Toolchain,
        options: Options,
        observer: Observer,
    ) -> None:
        self._executor, self._device = executor, executor.device
        self._sink, self._toolchain = sink, toolchain
        self._options, self._observer = options, observer

    def tune(
        self,
        problem: Problem,
        seconds: Callable[[], float],
        nearby: Callable[[], Sequence[Result]] = tuple,
    ) -> Outcome:
        """`seconds` gives the time that this problem may take, once its turn has come.

        `nearby` gives other problems' results. Their trials correct the estimates. Their winners
        open the search, and join the race, so that a lookup knows how they do here.
        """
        # Listing a GPU's candidates takes far longer than reading the store.
        options = self._options
        owes_a_race = carry_over(self._executor, self._sink, problem, self._toolchain)
        only_trials = not (options.all_strategies or options.retry_failed or owes_a_race)
        if only_trials and (settled := self._settled(problem, options.trials)):
            return settled
        candidates = self._candidates(problem)

        def exhausted() -> Outcome | None:
            return None if owes_a_race else self._exhausted(problem, candidates)

        if settled := exhausted():
            return settled
        with self._executor.turn():
            # The tuner that was waited for may have done this very problem.
            return exhausted() or self._measure(
                problem, candidates, time.monotonic() + seconds(), nearby()
            )

    def cross_time(self, result: Result, guests: Sequence[Blueprint]) -> Outcome | None:
        """Race `result`'s finalists again with `guests`. None, if nothing comes of it."""
        problem, device_id = result.problem, result.device
        if not (absent := [guest for guest in guests if not result.timing_of(guest)]):
            return None
        trials = self._trials(problem)
        # One that was not timed for being a duplicate must be, under its own name.
        trials = {each: trial for each, trial in trials.items() if trial.state != State.DUPLICATE}
        absent = [each for each in absent if each not in trials or trials[each].state == State.OK]
        if not (absent := self._runnable(problem, absent)):
            return None
        field = [*(finalist.blueprint for finalist in result.finalists), *absent]
        new: dict[Blueprint, Trial] = {}

        def record(ended: Iterable[Trial]) -> None:
            for trial in ended:
                self._sink.add_trial(device_id, problem, self._toolchain, trial)
                trials[trial.blueprint] = new[trial.blueprint] = trial

        def entrants() -> list[Trial]:
            return [trials[each] for each in field if trials[each].state == State.OK]

        with self._executor.turn():
            untried = [each for each in field if each not in trials]
            record(self._executor.trials(problem, untried, lambda: None, lambda *_: None))
            while not isinstance(race := self._executor.race(problem, entrants()), Race):
                record(race)
        stands = self._store(problem, race, result.trials, result.contended_trials)
        if stands == result and not new:  # or the caller would race for as long as it is contended
            return None
        return Outcome(stands, len(new), _failures(new.values()))

    def _findings(self, problem: Problem) -> set[Finding]:
        results = self._sink.results(self._device.hardware.id, problem)
        return {finding for result in results for finding in result.findings}

    def _trials(self, problem: Problem) -> dict[Blueprint, Trial]:
        """The stored ones. Code that was found wrong counts as that, whatever its trial says."""
        stored = self._sink.trials(self._device.hardware.id, problem, self._toolchain)
        trials = {trial.blueprint: trial for trial in stored}
        for finding in self._findings(problem):
            wrong = Trial(finding.blueprint, State.WRONG_RESULT)
            if finding.covers(trials.get(finding.blueprint, wrong), self._toolchain):
                trials[finding.blueprint] = wrong
        return trials

    def _runnable(self, problem: Problem, blueprints: Iterable[Blueprint]) -> list[Blueprint]:
        """They stay as they are, since that is how a lookup would lend them."""
        runnable = []
        for blueprint in blueprints:
            with suppress(Refusal):
                selection.force(self._device, problem, blueprint)
                runnable.append(blueprint)
        return runnable

    def _evidence(self, problem: Problem, nearby: Sequence[Result]) -> list[Surprise]:
        """From nearby problems, and from this one under its last other toolchain."""
        device_id = self._device.hardware.id
        own = [r for r in self._sink.results(device_id, problem) if r.toolchain != self._toolchain]
        return [
            surprise
            for result in (*own[:1], *nearby)
            for surprise in surprises(
                self._device,
                result.problem,
                self._sink.trials(device_id, result.problem, result.toolchain),
            )
        ]

    def _resumed(
        self,
        problem: Problem,
        candidates: Sequence[Candidate],
        first: Sequence[Blueprint] = (),
        nearby: Sequence[Result] = (),
    ) -> BlueprintSearch:
        method, seed = self._options.method, self._options.seed
        evidence = partial(self._evidence, problem, nearby)
        search = BlueprintSearch(candidates, first, method, seed, evidence)
        for trial in self._trials(problem).values():
            search.tell(trial)
        return search

    def _wanted(self, search: BlueprintSearch) -> int:
        return min(self._options.trials, search.spent + search.untried)

    def _exhausted(self, problem: Problem, candidates: Sequence[Candidate]) -> Outcome | None:
        """The stored result, if `candidates` hold nothing more that is asked for."""
        search = self._resumed(problem, candidates)
        if self._options.retry_failed and search.unlucky():
            return None
        if not self._options.all_strategies:
            return self._settled(problem, self._wanted(search))
        if search.owed():
            return None
        return self._settled(problem, max(self._wanted(search), search.spent))

    def _candidates(self, problem: Problem) -> tuple[Candidate, ...]:
        missing = self._device.compiler()
        if isinstance(missing, Refusal):
            self._observer.note(f"{missing}. Only the vendor is timed")
            return ()
        offer = selection.offer(self._device, problem, atomics=self._options.allow_atomics)
        if not offer.candidates:
            self._observer.note(f"{offer.refusals[0][1]}. Only the vendor is timed for it")
        return offer.candidates

    def _settled(self, problem: Problem, wanted: int) -> Outcome | None:
        """The stored result, if it answers what is asked. Flags change it without measuring."""
        results = self._sink.results(self._device.hardware.id, problem)
        for age, stored in enumerate(results):
            if stored.toolchain == self._toolchain and stored.trials >= wanted:
                if stored.contended or any(t.contended for t in self._trials(problem).values()):
                    return None
                result = replace(
                    stored,
                    no_vendor=self._options.no_vendor,
                    allow_atomics=self._options.allow_atomics,
                )
                # Among sources the newest result serves, and an edit may have been undone.
                newer = (each.toolchain.changed_parts(self._toolchain) for each in results[:age])
                if result != stored or ["source"] in newer:
                    self._sink.put_result(result)
                return Outcome(result, new_trials=0)
        return None

    def _inheritance(self, problem: Problem) -> tuple[list[Blueprint], int]:
        """The finalists of an earlier result that still run, and the trials that they stand for.

        Another toolchain's come first. This one's own may be from a table, and so have no trials.
        """
        device_id = self._device.hardware.id
        results = (each for each in self._sink.results(device_id, problem) if each.finalists)
        if not (old := min(results, key=lambda r: r.toolchain == self._toolchain, default=None)):
            return [], 0
        survivors = []
        for finalist in old.finalists:
            with suppress(Refusal, InputError):  # the second is a strategy that is gone
                survivors.append(selection.force(self._device, problem, finalist.blueprint))
        changed = old.toolchain.changed_parts(self._toolchain)
        # An edit to a user's kernel may change anything, so its search is made anew.
        anew = not changed or ("source" in changed and not problem.product)
        trials = self._sink.trials(device_id, problem, old.toolchain)
        misled = old.contended_trials or any(trial.contended for trial in trials)
        return survivors, 0 if anew or misled else old.trials

    def _measure(
        self,
        problem: Problem,
        candidates: Sequence[Candidate],
        deadline: float,
        nearby: Sequence[Result],
    ) -> Outcome:
        device_id = self._device.hardware.id
        inherited, inherited_trials = self._inheritance(problem) if candidates else ([], 0)
        guests = lent_by(nearby, problem, self._device.hardware) if candidates else []
        guests = self._runnable(problem, guests)[: self._options.trials // 2]
        # On a spent budget only one is tried, and a guest would then pass from shape to shape.
        likeliest = [best.blueprint for best in candidates[:1] if guests]
        search = self._resumed(problem, candidates, [*inherited, *likeliest, *guests], nearby)
        wanted, all_strategies = self._wanted(search), self._options.all_strategies
        screen = Screen(search.trials, partial(self._executor.identities, problem))
        screen.reprieved.update(inherited, guests)  # each has earned its place by measurement
        if all_strategies:
            screen.reprieved.update(search.strategy_bests)
        # The race that follows costs about as much as five trials.
        expected = wanted + len(search.owed()) * all_strategies + 5
        new: dict[Blueprint, Trial] = {}
        cut_short = False

        def record(trial: Trial) -> None:
            self._sink.add_trial(device_id, problem, self._toolchain, trial)
            search.tell(trial)
            if trial.state != State.DUPLICATE:
                new[trial.blueprint] = trial

        def next_batch(total: int) -> list[Blueprint]:
            count = total - search.spent
            # A CPU compiles a whole batch before timing any of it, so on a budget they start small.
            if self._device.hardware.kind == "cpu" and math.isfinite(deadline):
                count = min(count, len(new) + 1)
            return search.ask(count)

        def last_resort() -> list[Blueprint]:
            """A kernel that is sure to be slow is better than none."""
            batch = [] if search.finalists() else search.screened()[:1]
            screen.reprieved.update(batch)
            return batch

        def entrants() -> list[Trial]:
            timed = [search.trials[guest] for guest in guests if guest in search.trials]
            passed = [trial for trial in timed if trial.state == State.OK]
            return list(dict.fromkeys([*search.finalists(), *passed]))

        def run(ask: Callable[[], list[Blueprint]], *, on_budget: bool = True) -> None:
            def must_stop() -> bool:
                nonlocal cut_short
                late = on_budget and bool(new) and time.monotonic() > deadline and bool(ask())
                cut_short |= late
                return late

            while not must_stop() and (batch := ask()):
                trials = self._executor.trials(problem, batch, search.leader, screen)
                with closing(trials):
                    for trial in trials:
                        record(trial)
                        share = search.spent / max(expected, search.spent + 1)
                        self._observer.advanced(self._device, problem, share)
                        if must_stop():
                            return

        def repeat(blueprints: Iterable[Blueprint]) -> None:
            before = {blueprint: search.trials[blueprint] for blueprint in blueprints}
            run(lambda: [each for each, old in before.items() if search.trials[each] is old])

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
            run(partial(next_batch, wanted))
        if all_strategies:
            run(search.owed)
        run(last_resort, on_budget=False)

        def race_of(rivals: Callable[[], list[Trial]]) -> Race:
            while not isinstance(race := self._executor.race(problem, rivals()), Race):
                for trial in race:
                    record(trial)
            return race

        def final() -> Race:
            if not cut_short and search.heat():
                search.promote(race_of(search.heat).finalists)
            return race_of(entrants)

        measured, race = set(new), final()
        if not race.contended and not cut_short and search.contended():  # a disturbance has passed
            for _ in range(_REPEATS):
                repeat(disturbed := search.contended())
                measured.update(each for each in disturbed if each in new)
            race = final()
        complete = renewing and all(blueprint in search.trials for blueprint in inherited)
        searched = max(search.spent, inherited_trials * complete)
        result = self._store(problem, race, searched, len(search.contended()))
        return Outcome(result, len(measured), _failures(new.values()), cut_short)

    def _store(self, problem: Problem, race: Race, trials: int, contended_trials: int) -> Result:
        """Returns what serves from now on."""
        raced = Result(
            device=self._device.hardware.id,
            problem=problem,
            toolchain=self._toolchain,
            finalists=tuple(sorted(race.finalists, key=lambda finalist: finalist.timing.time_us)),
            vendor=race.vendor,
            trials=trials,
            driver=self._device.driver,
            no_vendor=self._options.no_vendor,
            allow_atomics=self._options.allow_atomics,
            contended=race.contended or contended_trials > 0,
            contended_trials=contended_trials,
        ).heeding(self._findings(problem))
        stands = self._sink.put_result(raced) or raced
        if raced.contended and not stands.contended:
            self._observer.note(
                f"{problem}: another process used the device, so the earlier "
                "result stands; sweep again when it is quiet"
            )
        return stands


def _failures(trials: Iterable[Trial]) -> tuple[Trial, ...]:
    return tuple(trial for trial in trials if trial.state != State.OK)
