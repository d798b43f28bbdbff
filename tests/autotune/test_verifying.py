"""What verifying measures and keeps, and how it tells a slowdown from noise."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest

from cubek.autotune.interfaces import ProblemFailedError, Race
from cubek.autotune.verify.renewal import Verdict
from cubek.autotune.verify.run import verify
from cubek.core.result import Finalist, Result, Timing
from cubek.core.trial import State, Trial
from cubek.lookup.table import Table
from cubek.ops.matmul.problem import MatmulProblem
from tests.autotune.planted import HARDWARE, TOOLCHAIN, PlantedDevice, blueprint, name_of

PROBLEM = MatmulProblem(8, 8, 8)
TIMES = {"vendor": 100.0, "best": 50.0, "second": 55.0, "far": 80.0}
UPGRADED = replace(TOOLCHAIN, compiler="planted 2")


def raced(times, names, spread=0.0, contended=False):
    timings = {name: Timing(us, spread * us) for name, us in times.items()}
    finalists = tuple(Finalist(blueprint(name), timings[name]) for name in names)
    return Race(finalists, timings["vendor"], contended)


def entry(times=TIMES, spread=0.0, **fields):
    race = raced(times, [name for name in times if name != "vendor"], spread)
    usual = {"device": HARDWARE.id, "problem": PROBLEM, "toolchain": TOOLCHAIN, "trials": 32}
    return Result(finalists=race.finalists, vendor=race.vendor, **usual | fields)


def scaled(factor, *names):
    return {name: us * (factor if name in names else 1) for name, us in TIMES.items()}


def ours_slower(factor):
    return scaled(factor, "best", "second", "far")


class Racer:
    """Each race takes the next of `races`, and the last one repeats."""

    def __init__(self, *races, spread=0.0, contended=False, fails=None, names=TIMES, **device):
        self.device = PlantedDevice([*names, "never a finalist"], **device)
        self._races, self._spread, self._contended = races or [TIMES], spread, contended
        self._fails = fails or {}
        self.checked, self.fields, self.closed = [], [], False

    def turn(self):
        return nullcontext()

    def trials(self, problem, blueprints, leader, screen):
        for each in blueprints:
            self.checked.append(name := name_of(each))
            yield Trial(each, self._fails.get(name, State.OK), "", (1.0,), (1.0,))

    def race(self, problem, entrants):
        times = self._races[min(len(self.fields), len(self._races) - 1)]
        self.fields.append(names := [name_of(trial.blueprint) for trial in entrants])
        if isinstance(times, Exception):
            raise times
        return raced(times, names, self._spread, self._contended)

    def close(self):
        self.closed = True


def verified(racer, old=None, tolerance=0.05):
    table = Table([racer.device.hardware], [old or entry()])
    (only,) = verify(table, [[racer]], tolerance).verified
    assert racer.closed
    return only


def winner(done):
    return name_of(done.kept.winner().blueprint)


def test_a_stale_entry_is_renewed_by_one_race_of_its_close_finalists():
    racer = Racer(TIMES | {"second": 45.0, "vendor": 90.0}, toolchain=UPGRADED)
    done = verified(racer)
    assert racer.checked == ["best", "second"]
    assert racer.fields == [["best", "second"]]
    assert (done.verdict, winner(done), done.kept.vendor.time_us) == (Verdict.OK, "second", 90.0)
    assert (done.kept.toolchain, done.kept.trials) == (UPGRADED, 32)


def test_a_far_finalist_that_wins_another_problem_is_raced_too():
    other = entry({"vendor": 100.0, "far": 80.0}, problem=replace(PROBLEM, m=16))
    racer = Racer()
    verify(Table([HARDWARE], [entry(), other]), [[racer]])
    assert racer.fields == [["best", "second", "far"], ["far"]]


@pytest.mark.parametrize(("no_vendor", "serves"), [(False, "vendor"), (True, "best")])
def test_a_vendor_that_got_faster_takes_over_and_is_no_slowdown(no_vendor, serves):
    done = verified(Racer(scaled(0.3, "vendor"), toolchain=UPGRADED), entry(no_vendor=no_vendor))
    assert (done.verdict, winner(done)) == (Verdict.OK, serves)


@pytest.mark.parametrize("state", [State.WRONG_RESULT, State.COMPILE_ERROR, State.TIMEOUT])
def test_winners_that_an_upgrade_broke_give_way_to_the_other_finalists(state):
    done = verified(Racer(fails={"best": state, "second": state}, toolchain=UPGRADED))
    assert (done.verdict, winner(done)) == (Verdict.BROKEN, "far")
    assert [trial.state for trial in done.failures] == [state, state]


def test_a_runner_up_that_fails_is_dropped_and_breaks_nothing():
    done = verified(Racer(fails={"second": State.CRASH}))
    assert (done.verdict, winner(done)) == (Verdict.OK, "best")
    assert done.kept.timing_of(blueprint("second")) is None


def test_with_every_finalist_gone_the_vendor_serves_and_a_search_is_owed():
    done = verified(Racer(names=(), toolchain=UPGRADED))
    assert (done.verdict, winner(done), done.kept.trials) == (Verdict.BROKEN, "vendor", 0)


def test_a_missed_deadline_under_the_same_toolchain_costs_no_winner():
    done = verified(Racer(fails={"best": State.TIMEOUT}))
    assert (done.verdict, done.kept, done.failures) == (Verdict.ERROR, entry(), ())
    assert "--compile-timeout" in done.error


def test_an_entry_that_cannot_be_raced_stays_and_the_rest_are_renewed():
    table = Table([HARDWARE], [entry(), entry(problem=replace(PROBLEM, m=16))])
    verification = verify(
        table, [[Racer(ProblemFailedError("planted"), TIMES, toolchain=UPGRADED)]]
    )
    assert [done.verdict for done in verification.verified] == [Verdict.ERROR, Verdict.OK]
    assert [each.toolchain for each in verification.renewed().entries] == [TOOLCHAIN, UPGRADED]


def test_entries_of_an_absent_device_are_kept_as_they_are():
    absent = entry(device="absent")
    table = Table([HARDWARE, replace(HARDWARE, id="absent")], [entry(), absent])
    verification = verify(table, [[Racer(toolchain=UPGRADED)]])
    assert verification.unverified() == [absent]
    assert verification.renewed().entries[0] == absent


def test_a_contended_race_does_not_replace_a_good_one():
    assert verified(Racer(scaled(1.5, *TIMES), contended=True)).kept == entry()


def test_times_of_another_method_are_renewed_but_not_compared():
    toolchain = replace(TOOLCHAIN, timing="cold")
    done = verified(Racer(scaled(10, *TIMES), toolchain=toolchain))
    assert (done.verdict, done.kept.toolchain) == (Verdict.INCOMPARABLE, toolchain)


@pytest.mark.parametrize(
    ("kind", "times", "tolerance", "verdict"),
    [
        ("gpu", ours_slower(1.06), 0.05, Verdict.OK),
        ("gpu", ours_slower(1.09), 0.05, Verdict.SLOWER),
        ("gpu", ours_slower(1.09), 0.10, Verdict.OK),
        ("gpu", scaled(1.3, *TIMES), 0.05, Verdict.OK),
        ("gpu", scaled(1.4, *TIMES), 0.05, Verdict.SLOWER),
        ("gpu", scaled(3, "vendor"), 0.05, Verdict.OK),
        ("cpu", ours_slower(1.3), 0.05, Verdict.OK),
        ("cpu", ours_slower(1.35), 0.05, Verdict.SLOWER),
        ("cpu", scaled(2, *TIMES), 0.05, Verdict.OK),
        ("cpu", scaled(2.2, *TIMES), 0.05, Verdict.SLOWER),
    ],
)
def test_where_a_steady_slowdown_begins(kind, times, tolerance, verdict):
    assert verified(Racer(times, kind=kind), tolerance=tolerance).verdict == verdict


def test_a_winning_vendor_that_slows_down_is_a_slowdown():
    old = entry(scaled(0.3, "vendor"))
    assert verified(Racer(scaled(0.4, "vendor"), kind="gpu"), old).verdict == Verdict.SLOWER


def test_a_slowdown_that_a_far_finalist_escapes_is_none():
    done = verified(Racer(ours_slower(3) | {"far": 50.0}))
    assert (done.verdict, winner(done)) == (Verdict.OK, "far")


def test_two_slow_races_and_a_steady_one_are_noise():
    done = verified(Racer(ours_slower(1.8), ours_slower(1.8), TIMES))
    assert (done.verdict, done.kept.winner().timing.time_us) == (Verdict.OK, 50.0)


@pytest.mark.parametrize(
    ("times", "disturbance"),
    [
        (ours_slower(1.2), {"spread": 0.2}),
        (ours_slower(1.2), {"contended": True}),
        (scaled(5, *TIMES), {"contended": True}),
    ],
)
def test_what_a_disturbance_could_explain_is_called_noisy(times, disturbance):
    racer = Racer(times, kind="gpu", **disturbance)
    assert verified(racer).verdict == Verdict.NOISY
    assert len(racer.fields) == 6


@pytest.mark.parametrize(("slowdown", "caught"), [(1.0, 0), (1.3, 100)])
def test_among_drifting_clocks_and_jitter_only_a_real_slowdown_fails(slowdown, caught):
    draws, jitter = random.Random(0), 0.02

    def jittered(times, clock):
        return {name: us * clock * draws.gauss(1, jitter) for name, us in times.items()}

    def verdict():
        clock = draws.uniform(1.0, 1.25)
        races = [jittered(ours_slower(slowdown), clock) for _ in range(6)]
        old = entry(jittered(TIMES, 1.0), jitter)
        return verified(Racer(*races, spread=jitter, kind="gpu"), old).verdict

    assert [verdict() for _ in range(100)].count(Verdict.SLOWER) == caught
