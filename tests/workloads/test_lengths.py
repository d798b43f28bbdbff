"""A capture's sizes that vary, and the lengths that its sweep adds."""

import tomllib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubek import ConvProblem, MatmulProblem, Table
from cubek.autotune.sweep.run import Report, sweep
from cubek.autotune.sweep.tuner import Options
from cubek.workloads.lengths import fold, unmet_lengths
from cubek.workloads.sources import read_source
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work
from tests.autotune.planted import name_of
from tests.autotune.scripted import MemorySink, ScriptedExecutor
from tests.cli.commands import call

LAYER = MatmulProblem(1, 48, 24, b_layout="col", epilogue="bias")
CONV = ConvProblem((1, 4, 9, 9), (6, 4, 3, 3), padding=1, layout="channels_last")


def lengths(problems):
    return [problem.extents[0] for problem in problems]


def test_many_lengths_are_one_entry_and_a_frequent_one_keeps_its_own(tmp_path):
    seen = {9: 2, 11: 1, 14: 3, 20: 1, 37: 30, 50: 4, 90: 1}
    calls = {LAYER.with_length(length): count for length, count in seen.items()}
    write_sweep_file(path := tmp_path / "a.toml", fold(calls))
    entries = tomllib.loads(path.read_text())["matmul"]
    assert [(each["m"], each["calls"]) for each in entries] == [("9..90", [3, 4, 4, 1]), (37, 30)]


def test_a_few_lengths_and_other_layers_stay_as_they_are():
    problems = [LAYER.with_length(m) for m in (1, 5, 47, 197)]
    problems += [replace(LAYER, n=n) for n in range(100, 900, 100)]
    assert fold(dict.fromkeys(problems, 3)) == [Work(problem, 3) for problem in problems]


def test_the_sums_of_a_weights_gradient_fold_too():
    works = fold({MatmulProblem(48, 24, k, a_layout="col"): 1 for k in range(16, 65)})
    assert [(work.problem.k, work.calls) for work in works] == [(16, 17), (64, 32)]


@settings(max_examples=25)
@given(st.sampled_from([LAYER, CONV]), st.dictionaries(st.integers(1, 3000), st.integers(1, 99)))
def test_a_file_keeps_the_calls_and_has_a_point_near_each(tmp_path_factory, layer, seen):
    calls = {layer.with_length(length): count for length, count in ({7: 1} | seen).items()}
    write_sweep_file(path := tmp_path_factory.mktemp("fold") / "a.toml", works := fold(calls))
    assert read_source(str(path)) == works
    added = sum(work.calls for work in works) - sum(calls.values())
    assert 0 <= added <= sum(work.calls == 1 for work in works)
    assert all(min(work.problem.size_ratio(each) for work in works) <= 2 for each in calls)


@pytest.mark.parametrize(
    ("layer", "captured", "added"),
    [
        (LAYER, [1, 47], [4, 16, 188, 752]),
        (LAYER, [197], [788]),
        (LAYER, [1024], [4096]),
        (LAYER, [8192], []),
        (replace(LAYER, batch=12), [16], []),
        (CONV, [1], [4]),
        (CONV, [32], []),
    ],
)
def test_the_lengths_that_a_capture_did_not_meet(layer, captured, added):
    assert lengths(unmet_lengths(Work(layer.with_length(each)) for each in captured)) == added


def test_a_long_call_is_served_by_what_won_at_such_a_length():
    """One kernel wins only short calls, another middling ones, and torch the longest."""
    executor, sink, short = ScriptedExecutor({"a": 0, "b": 0}), MemorySink(), LAYER.with_length(4)

    def times_at(problem, name):
        executor.script = {"a": 50 if problem.m < 64 else 300, "b": 80 if problem.m < 999 else 120}

    executor.before_trial = times_at
    report = sweep([short], [executor], sink, Options(), spare=unmet_lengths([Work(short)]))
    assert [done.result.problem for done in report.outcomes] == [short]
    results = [
        each for stored in sink.problems("planted") for each in sink.results("planted", stored)
    ]
    table = Table([executor.device.hardware], results)
    near, middling, long = (table.lookup(LAYER.with_length(m)) for m in (8, 200, 2048))
    assert (name_of(near.blueprint), name_of(middling.blueprint)) == ("a", "b")
    assert long.match == "nearest" and long.blueprint.is_vendor


@pytest.mark.torch
@pytest.mark.parametrize(
    ("captured_us", "flag", "added"), [(9, "", [4]), (0, "", []), (9, "--no-vendor", [])]
)
def test_only_a_captures_sweep_adds_lengths(tmp_path, monkeypatch, captured_us, flag, added):
    spare = []
    monkeypatch.setattr("cubek.cli.sweep.sweep", lambda *given: spare.extend(given[-1]) or Report())
    write_sweep_file(tmp_path / "a.toml", [Work(CONV)], captured_us=captured_us)
    assert call(f"cubek-tune sweep --device cpu {flag}", tmp_path / "a.toml").status == 0
    assert lengths(spare) == added
