"""Which candidates are asked for, and which reach the final race."""

from dataclasses import replace

from cubek.autotune.search.blueprints import FINALISTS, BlueprintSearch
from cubek.core.routine import Candidate
from cubek.core.tiling import Size
from cubek.core.trial import State, Trial
from tests.autotune.planted import blueprint, name_of


def timed(name, time_us, contended=False, **fields):
    planted = replace(blueprint(name), **fields)
    return Trial(planted, State.OK, "", (time_us,), (100.0,), contended=contended)


def told(*trials):
    search = BlueprintSearch([])
    for trial in trials:
        search.tell(trial)
    return search


def finalists(*trials):
    return [name_of(trial.blueprint) for trial in told(*trials).finalists()]


def crowd(prefix, **fields):
    return [timed(f"{prefix}-{n}", 50.0 + n, **fields) for n in range(FINALISTS + 1)]


def test_it_asks_for_what_is_given_first_then_by_estimate_and_never_twice():
    candidates = [Candidate(blueprint(name), 1.0 + rank) for rank, name in enumerate("abcd")]
    search = BlueprintSearch(candidates, first=[blueprint("c")])
    search.tell(Trial(blueprint("a"), State.CRASH))
    assert [name_of(asked) for asked in search.ask(9)] == ["c", "b", "d"]
    assert search.ask(0) == search.ask(-1) == []


def test_settings_of_one_tile_do_not_keep_another_tile_waiting():
    alike = [Candidate(blueprint(str(n)), 10.0) for n in range(20)]
    other = replace(blueprint("other"), tiling=replace(blueprint("").tiling, tile=Size(2, 2, 2)))
    assert other in BlueprintSearch([*alike, Candidate(other, 10.1)]).ask(2)


def test_the_best_of_another_strategy_is_a_finalist_unless_it_is_far_behind():
    others = [timed("close", 60.0, strategy="b"), timed("far", 90.0, strategy="c")]
    assert finalists(*crowd("ours"), *others)[FINALISTS:] == ["close"]


def test_a_deterministic_finalist_is_kept_however_far_atomics_lead():
    assert finalists(*crowd("atomic"), timed("plain", 99.0))[FINALISTS:] == ["plain"]


def test_contended_timings_neither_set_the_pace_nor_crowd_out_a_quiet_one():
    trials = [*crowd("lucky", contended=True), timed("quiet", 80.0)]
    assert told(*trials).leader() == 0.8
    assert "quiet" in finalists(*trials)
