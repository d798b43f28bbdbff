"""Ending a real sweep from outside."""

import json
import os
import signal

import pytest

from cubek.db.store import Store
from tests.cli.commands import Running, call, compiler_wrapper

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("single_threaded")]

SHAPES = " ".join(f"--matmul 48x40x{k}" for k in range(56, 60))
SWEEP = f"cubek-tune sweep {SHAPES} --trials 8 --json"
TOTAL = 4 * 8


@pytest.fixture
def store():
    return Store()


def states(store):
    return [state for counts in store.trial_states().values() for state in counts.elements()]


def test_kill_9_keeps_every_finished_trial_leaves_no_process_and_resumes(store):
    with Running(SWEEP) as sweep:
        sweep.wait_until(lambda: len(states(store)) >= 3, "three trials were stored")
        assert len(sweep.processes()) > 1
        sweep.kill()
        assert sweep.finish().status == -signal.SIGKILL
    assert 3 <= len(states(store)) < TOTAL
    (kept,) = (n for (_, problem), n in store.trial_states().items() if problem.k == 56)
    ((device, problem),) = (key for key in store.trial_states() if key[1].k == 56)

    def trials():
        return store.trials(device, problem, *store.toolchains(device, problem))

    before = trials()  # one that another test disturbed is measured again
    (first,) = call("cubek-tune sweep --matmul 48x40x56 --trials 8 --json").json["results"]
    assert first["trials"] == 8 and first["new_trials"] >= 8 - kept["ok"]
    assert {each for each in before if not each.contended} <= set(trials())
    assert set(states(store)) == {"ok"}


def test_kill_9_while_a_compiler_hangs_leaves_no_process(store, tmp_path, monkeypatch):
    hung = tmp_path / "hung"
    monkeypatch.setenv("CC", compiler_wrapper(tmp_path, f'*-DLANES*) : >"{hung}"; sleep 600;;'))
    monkeypatch.setenv("CUBEK_CACHE", str(tmp_path / "cache"))
    with Running(SWEEP) as sweep:
        sweep.wait_until(hung.exists, "the compiler hung")
        sweep.kill()
        sweep.finish()
    assert states(store) == []


def test_ctrl_c_keeps_what_was_measured_and_records_no_crash(store):
    with Running(SWEEP) as sweep:
        sweep.wait_until(lambda: len(states(store)) >= 10, "the second problem had begun")
        os.killpg(sweep.pid, signal.SIGINT)
        done = sweep.finish()
    assert done.status == 130
    assert "the same command resumes" in done.err
    assert "Traceback" not in done.err
    kept, report = states(store), json.loads(done.out)
    assert set(kept) == {"ok"}
    assert 10 <= len(kept) < TOTAL
    assert report["interrupted"]
    shown = call("cubek-tune show --json").json
    assert len(shown["results"]) == len(report["results"]) >= 1
    unfinished = sum(problem["states"]["ok"] for problem in shown["unfinished"])
    assert 8 * len(shown["results"]) + unfinished == len(kept)
