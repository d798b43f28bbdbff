"""What a user already runs is checked and raced, however little is searched."""

import pytest

from cubek.core.trial import State
from cubek.kernels import selection
from tests.autotune.planted import name_of
from tests.autotune.scripted import PROBLEM, MemorySink, ScriptedExecutor, tune

SCRIPT = {**{f"fast{n}": 10.0 + n for n in range(6)}, "slow": 90.0, "wrong": State.WRONG_RESULT}


@pytest.fixture
def having(monkeypatch):
    def executor_with(*names):
        executor = ScriptedExecutor(SCRIPT)
        offered = (each.blueprint for each in selection.offer(executor.device, PROBLEM).candidates)
        held = tuple(each for each in offered if name_of(each) in names)
        monkeypatch.setattr(selection, "incumbents", lambda device, problem: held)
        return executor

    return executor_with


@pytest.mark.parametrize("options", [{"trials": 1}, {"trials": 8}, {"budget_s": 1e-9}])
def test_each_is_tried_and_only_a_right_one_races(having, options):
    tune(executor := having("slow", "wrong"), MemorySink(), **options)
    assert executor.measured[:2] == ["slow", "wrong"]
    assert all("slow" in race and "wrong" not in race for race in executor.races)


@pytest.mark.parametrize("trials", [1, 8])
def test_a_new_one_reopens_a_finished_problem_once(having, trials):
    tune(having(), sink := MemorySink(), trials=trials)
    tune(second := having("slow", "wrong"), sink, trials=trials)
    assert "slow" in second.races[-1]
    tune(third := having("slow", "wrong"), sink, trials=trials)
    assert third.measured == third.races == []
