"""One sweep, through real worker processes, of candidates that fail in every way."""

import re
from itertools import groupby
from types import SimpleNamespace

import psutil
import pytest

from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.core.trial import State
from cubek.db.store import Store
from tests.autotune.planted import TOOLCHAIN, PlantedDevice, name_of
from tests.autotune.scripted import PROBLEM, ScriptedExecutor, tune, winner
from tests.autotune.watching import assert_all_end, wait_until

pytestmark = pytest.mark.torch

COMPILE_TIMEOUT_S, RUN_TIMEOUT_S = 2, 3
NAMES = [
    *("slow-first", "segfaults", "slow-second", "poisons-process", "slow-third"),
    *("aborts-compiler", "hangs-compiler", "does-not-compile", "does-not-fit"),
    *("hangs-running", "fast-and-wrong", "fails-in-race"),
]


def forked_processes():
    """The fork server itself stays for the next sweep."""
    return {each for child in psutil.Process().children() for each in child.children(True)}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    device, store = PlantedDevice(NAMES, folder), Store(folder / "store.db")
    before = forked_processes()
    executor = LocalExecutor(device, BuildPool(COMPILE_TIMEOUT_S), RUN_TIMEOUT_S)
    outcome = tune(executor, store, no_vendor=True)
    journal = device.journal()
    return SimpleNamespace(
        folder=folder,
        store=store,
        outcome=outcome,
        journal=journal,
        trials={name_of(t.blueprint): t for t in store.trials("planted", PROBLEM, TOOLCHAIN)},
        first_process={name: pid for event, name, pid in journal[::-1] if event == "prepared"},
        before=before,
    )


def test_each_fault_is_blamed_on_its_own_candidate_and_the_rest_finish(swept):
    assert {name: trial.state for name, trial in swept.trials.items()} == {
        **dict.fromkeys(("slow-first", "slow-second", "slow-third"), State.OK),
        **dict.fromkeys(("segfaults", "poisons-process", "fails-in-race"), State.CRASH),
        **dict.fromkeys(("hangs-compiler", "hangs-running"), State.TIMEOUT),
        "aborts-compiler": State.CRASH,
        "does-not-compile": State.COMPILE_ERROR,
        "does-not-fit": State.REFUSED,
        "fast-and-wrong": State.WRONG_RESULT,
    }
    wait_until(lambda: forked_processes() <= swept.before, "no worker was left", 20)


def test_after_a_segfault_the_rest_run_in_a_new_process(swept):
    assert "Segmentation fault" in swept.trials["segfaults"].detail
    process = swept.first_process
    assert process["slow-first"] == process["segfaults"] != process["slow-second"]


def test_after_a_sticky_error_the_rest_run_in_a_new_process(swept):
    assert "illegal memory access" in swept.trials["poisons-process"].detail
    process = swept.first_process
    assert process["slow-second"] == process["poisons-process"] != process["slow-third"]


def test_a_resumed_sweep_skips_the_candidates_that_failed(swept):
    resumed = ScriptedExecutor(dict.fromkeys([*NAMES, "new"], 50.0))
    tune(resumed, swept.store)
    assert resumed.measured == ["new"]
    assert sorted(resumed.races[0]) == ["new", "slow-first", "slow-second", "slow-third"]


def test_an_abort_in_the_compiler_costs_one_candidate(swept):
    assert swept.trials["aborts-compiler"].detail.startswith(
        "while compiling: the process died (Abort"
    )
    assert "aborts-compiler" not in swept.first_process


def test_compiling_and_running_have_separate_deadlines(swept):
    assert swept.trials["hangs-compiler"].detail == "while compiling: no answer within 2 s"
    running = re.fullmatch(r"no answer within (\S+) s", swept.trials["hangs-running"].detail)
    assert float(running[1]) >= RUN_TIMEOUT_S


@pytest.mark.parametrize("name", ["hangs-compiler", "hangs-running"])
def test_a_hung_worker_and_its_grandchild_are_killed(swept, name):
    assert_all_end(swept.folder / name)


def test_a_fast_wrong_candidate_is_rejected_and_does_not_win(swept):
    assert swept.trials["fast-and-wrong"].samples_us == ()
    assert winner(swept.outcome).startswith("slow")
    assert swept.first_process["fast-and-wrong"] != swept.first_process["fails-in-race"]


def test_a_finalist_that_fails_only_in_the_race_is_dropped(swept):
    finalists = sorted(name_of(finalist.blueprint) for finalist in swept.outcome.result.finalists)
    assert finalists == ["slow-first", "slow-second", "slow-third"]


def test_on_a_cpu_nothing_is_timed_while_compiling(swept):
    runs = [{name for _, name, _ in run} for _, run in groupby(swept.journal, lambda e: e[0])]
    assert swept.journal[0][0] == "built" and len(runs[0]) > 2
    # Each batch is built whole, and all of it is timed before the next one is built.
    assert all(built <= timed for built, timed in zip(runs[::2], runs[1::2], strict=True))
