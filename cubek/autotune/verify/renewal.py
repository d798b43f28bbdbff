"""Checking and racing one stored result's finalists again, with no search."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import StrEnum

from cubek.autotune.interfaces import (
    CHECK_ONLY,
    Executor,
    ProblemFailedError,
    forced_now,
    no_screen,
    race_of_survivors,
)
from cubek.autotune.verify.slowdown import ALLOWANCES, Reading, read
from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.hardware import Origin
from cubek.core.result import Finding, Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.lookup.merge import standing, without

_CLOSE_FINALISTS = 3
_CLOSE = 1.25  # times our best; one further behind is raced only if those ahead fail or slow down
_CONFIRMING_RACES = 3  # that must read as slower, with none that reads as steady
_MOST_RACES = 6


class Verdict(StrEnum):
    OK = "ok"
    INCOMPARABLE = "incomparable"  # right, but the old times and the new measure different things
    NOISY = "noisy"  # right, but too disturbed to tell whether it is slower
    SLOWER = "slower"
    BROKEN = "broken"  # a winner no longer compiles, runs or passes the check
    ERROR = "error"  # it could not be raced here


@dataclass(frozen=True)
class Verified:
    old: Result
    kept: Result  # what stands from now on
    verdict: Verdict
    raced: Result | None = None
    failures: tuple[Trial, ...] = ()
    error: str = ""


class _OverdueError(Exception):
    """Code that passed before missed a deadline, which says more of the machine than of it."""


def winners(entry: Result) -> set[Blueprint]:
    """Our blueprints that serve, or would but for a disturbed race."""
    return replace(entry, contended=False).served()


def shortlist(entry: Result, serving: Collection[Blueprint]) -> list[Blueprint]:
    """The finalists worth racing again. `serving` win elsewhere: borrowing needs their times."""
    ranked = sorted(entry.finalists, key=lambda finalist: finalist.timing.time_us)
    chosen = {best.blueprint for best in entry.bests()}
    chosen.update(
        finalist.blueprint
        for finalist in ranked[:_CLOSE_FINALISTS]
        if finalist.timing.time_us <= _CLOSE * ranked[0].timing.time_us
    )
    return [f.blueprint for f in ranked if f.blueprint in chosen or f.blueprint in serving]


class Renewal:
    """Of one entry. The caller holds the device's turn."""

    def __init__(self, executor: Executor, toolchain: Toolchain, old: Result) -> None:
        self._executor, self._device = executor, executor.device
        self._toolchain, self._old = toolchain, old
        self._untried = [finalist.blueprint for finalist in old.finalists]
        self._stored_as: dict[Blueprint, Blueprint] = {}
        self._passed: dict[Blueprint, Trial] = {}
        self._failed: dict[Blueprint, Trial] = {}

    def run(self, first: Sequence[Blueprint], tolerance: float) -> Verified:
        old = self._old
        try:
            self._check(first)
            raced, verdict = self._judge(tolerance)
        except _OverdueError as error:
            return self._verified(old, Verdict.ERROR, error=str(error))
        except ProblemFailedError as error:
            return self._verified(without(old, self._failed), Verdict.ERROR, error=str(error))
        if winners(old) & self._failed.keys():
            verdict = Verdict.BROKEN
        kept = standing(old, raced, self._failed)
        if old.finalists and not kept.finalists:
            kept = replace(kept, trials=0)  # nothing is left of the search, so a sweep repeats it
        return self._verified(kept, verdict, raced)

    def _verified(
        self, kept: Result, verdict: Verdict, raced: Result | None = None, error: str = ""
    ) -> Verified:
        # A finalist has run before, so a crash now is no safer than a wrong result.
        findings = (
            Finding.of(replace(trial, blueprint=blueprint), self._toolchain)
            for stored, trial in self._failed.items()
            if trial.state in (State.WRONG_RESULT, State.CRASH)
            for blueprint in (stored, trial.blueprint)
        )
        failures = tuple(self._failed.values())
        return Verified(self._old, kept.heeding(findings), verdict, raced, failures, error)

    def _judge(self, tolerance: float) -> tuple[Result, Verdict]:
        old, hardware, raced = self._old, self._device.hardware, self._race()
        if old.toolchain.timing != self._toolchain.timing or hardware.origin == Origin.SIMULATED:
            return raced, Verdict.INCOMPARABLE
        readings: list[Reading] = []
        allowance = ALLOWANCES[hardware.kind]
        while (reading := read(old, raced, tolerance, allowance)) != Reading.STEADY:
            readings.append(reading)
            if readings.count(Reading.SLOWER) == _CONFIRMING_RACES:
                return raced, Verdict.SLOWER
            if len(readings) == _MOST_RACES:
                return raced, Verdict.NOISY
            self._check(self._untried)
            raced = self._race()
        return raced, Verdict.OK

    def _check(self, blueprints: Sequence[Blueprint]) -> None:
        problem, runnable = self._old.problem, []
        self._untried = [each for each in self._untried if each not in blueprints]
        for stored in blueprints:
            forced = forced_now(self._device, problem, stored)
            if isinstance(forced, Refusal):
                self._failed[stored] = Trial(stored, State.REFUSED, str(forced))
            elif forced not in self._stored_as:
                self._stored_as[forced] = stored
                runnable.append(forced)
        if not runnable:
            return
        trials = self._executor.trials(problem, runnable, lambda: CHECK_ONLY, no_screen)
        with closing(trials):
            for trial in trials:
                self._record(trial)

    def _record(self, trial: Trial) -> None:
        old, stored = self._old, self._stored_as[trial.blueprint]
        if trial.state == State.TIMEOUT and self._passed_before(stored):
            raise _OverdueError(
                f"{old.problem}: {stored} timed out ({trial.detail}) under the toolchain that it "
                "passed with; raise --compile-timeout or --run-timeout"
            )
        self._passed.pop(stored, None)
        (self._passed if trial.state == State.OK else self._failed)[stored] = trial

    def _passed_before(self, stored: Blueprint) -> bool:
        """Whether the old race ran this very code, with the same software around it."""
        old = self._old
        changed = old.toolchain.changed_parts(self._toolchain)
        if old.driver != self._device.driver or changed not in ([], ["source"]):
            return False
        then = old.fingerprint_of(stored)
        return not changed or (
            bool(then) and self._executor.fingerprints(old.problem, [stored]) == [then]
        )

    def _entrants(self) -> list[Trial]:
        if self._failed:
            self._check(self._untried)
        return list(self._passed.values())

    def _race(self) -> Result:
        old = self._old
        race = race_of_survivors(self._executor, old.problem, self._entrants, self._record)
        raced = replace(
            old,
            toolchain=self._toolchain,
            finalists=race.finalists,
            vendor=race.vendor,
            driver=self._device.driver,
            contended=race.contended or old.contended_trials > 0,
            renewals=old.renewals + 1,
        )
        if old.unpruned_us is None:
            return raced
        # The winner that was pruned away cannot be timed, so it keeps its lead in proportion.
        lead = old.unpruned_us / old.winner().timing.cost_us(False)
        return replace(raced, unpruned_us=lead * raced.winner().timing.cost_us(False))
