"""How `make gpu` stops and goes on, and what its page says. Small scripts play the stages."""

import json
import math
import sys
import time
from dataclasses import replace

import psutil
import pytest

from benchmarks.gpu import all as gpu_all
from benchmarks.gpu import run as gpu_run
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.reports import UNFINISHED, Figure, short_rows, speeds, work_folder
from benchmarks.gpu.stages import Benchmark, CheckStep, Ending, FurtherRound
from cubek.core.codec import encode
from cubek.core.hardware import Origin
from cubek.kernels.discovery import find_device

pytestmark = [pytest.mark.torch, pytest.mark.triton]

TARGETS = {("own", "torch"): 1.0}
ROWS = {"quick": {"us": {"own": 1, "torch": 2}}, "slow": {"us": {"own": 8, "torch": 1}}}
ADD_A_ROW = f"""
rows = json.loads(report.read_text())["rows"] if report.exists() else {{}}
report.write_text(json.dumps({{"rows": rows | {{str(len(rows)): {{}}}}}}))
sys.exit({UNFINISHED} if len(rows) < 2 else 0)
"""


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def made(name, body="", kind=Benchmark, report=None):
        report, script = tmp_path / f"{report or name}.json", tmp_path / f"stage_{name}.py"
        script.write_text(
            f"import json, os, sys, time, pathlib\nreport = pathlib.Path({str(report)!r})\n"
            f"print({name!r}, file=open(report.with_name('ran'), 'a'), flush=True)\n{body}"
        )
        return kind(name, (script.stem,), report, name)

    return made


def run(folder, stages, seconds=math.inf):
    """The stages that ran, and the journal as the next run would read it."""
    (ran := folder / "ran").write_text("")
    Journal(folder).run(stages, time.monotonic() + seconds, lambda stage: None)
    return ran.read_text().split(), Journal(folder)


def report_of(rows, complete=True):
    figures = [encode(each) for each in speeds(TARGETS, rows)]
    return {"figures": figures, "rehearsal": False, "complete": complete}


def test_a_run_that_is_out_of_time_stops_and_the_next_goes_on(tmp_path, stage):
    stages = [stage("first"), stage("rows", ADD_A_ROW), stage("last")]
    assert run(tmp_path, stages, seconds=19)[0] == ["first"]
    assert run(tmp_path, stages, seconds=19)[0] == ["rows"]
    assert run(tmp_path, stages)[0] == ["rows", "rows", "last"]
    assert run(tmp_path, stages)[0] == []


def test_a_failure_costs_one_stage_which_is_later_tried_again_last(tmp_path, stage):
    broken, sound = stage("broken", "sys.exit('no such kernel')"), stage("sound")
    ran, journal = run(tmp_path, [broken, sound])
    assert ran == ["broken", "sound"]
    assert journal.entries["broken"].reason == "exit 1: no such kernel"
    assert run(tmp_path, [broken, sound, stage("new")])[0] == ["new", "broken"]


def test_a_stage_that_gets_no_further_does_not_block_the_rest(tmp_path, stage):
    stuck = stage("stuck", f"sys.exit({UNFINISHED})")
    ran, journal = run(tmp_path, [stuck, stage("next")])
    assert (ran, journal.ending(stuck)) == (["stuck", "next"], Ending.FAILED)


def test_a_stage_that_hangs_is_killed_with_its_children(tmp_path, stage):
    body = "if child := os.fork(): report.with_name('pid').write_text(str(child))\ntime.sleep(600)"
    _, journal = run(tmp_path, [hung := stage("hung", body)], seconds=5)
    assert journal.ending(hung) == Ending.FAILED
    try:
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < child.create_time() + 60
    except psutil.NoSuchProcess:
        pass


def test_further_rounds_end_once_the_target_is_met(tmp_path, stage):
    def leaves(rows):
        return f"report.write_text({json.dumps(report_of(rows))!r})"

    stages = [
        stage("job", leaves(ROWS)),
        stage("job-round1", leaves({"quick": ROWS["quick"]}), FurtherRound, "job"),
        stage("job-round2", "", FurtherRound, "job"),
    ]
    ran, journal = run(tmp_path, stages)
    assert (ran, journal.ending(stages[2])) == (["job", "job-round1"], Ending.NOT_NEEDED)


def test_only_the_rows_under_a_missed_target_are_short():
    assert short_rows(report_of(ROWS)) == ["slow"]
    assert short_rows(report_of(ROWS | {"quicker": {"us": {"own": 1, "torch": 8}}})) == []
    slow = Figure.geomean("tuning", {"a": 5, "b": 80}, 10, in_seconds=True)
    assert (slow.missed, slow.worst) == (True, ("b",))


def test_another_toolchain_starts_afresh(tmp_path, monkeypatch):
    device = find_device("stand-in")
    before, newer = work_folder(tmp_path, device), replace(device.toolchain(), torch="9.0")
    monkeypatch.setattr(device, "toolchain", lambda: newer)
    assert work_folder(tmp_path, device) != before


def test_the_page_opens_with_wrong_kernels_and_sets_figures_beside_targets(tmp_path, stage, capsys):
    card = find_device("stand-in")
    card.hardware = replace(card.hardware, origin=Origin.PROBED)
    trial = {"problem": "8x8x8", "blueprint": "planted", "state": "wrong_result", "detail": "off"}
    found = json.dumps({"steps": {"check": {"trials": [trial]}}})
    whole = gpu_run.Run(card, tmp_path, 0)
    whole.stages = [
        stage("check", f"report.write_text({found!r}); sys.exit(1)", CheckStep),
        stage("job", f"report.write_text({json.dumps(report_of(ROWS, complete=False))!r})"),
        stage("later"),
    ]
    assert whole.go_on(["check", "job"], math.inf) == 1
    assert "WRONG RESULT: 8x8x8: planted" in capsys.readouterr().err
    page = (tmp_path / "stand-in.md").read_text()
    assert page.split("\n\n")[1:3] == ["## WRONG RESULTS", "- 8x8x8: planted: wrong_result: off"]
    assert (
        "| 0.500x | 1.000x | **missed** so far | 2 | 0.125x at slow | `python -m stage_job" in page
    )
    assert "| later | not measured |" in page
    assert card.toolchain().compiler in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "make gpu DEVICE=stand-in"),
        (["--device=h100"], "not a card that is present"),
        (["--device=stand-in", "--only", "matmuls"], "no stage 'matmuls'"),
    ],
)
def test_it_says_why_it_cannot_start(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["all.py", f"--folder={tmp_path}", *arguments])
    monkeypatch.setattr(gpu_all.signal, "signal", lambda *_: None)
    monkeypatch.setattr("cubek.kernels.cuda.count", lambda: 0)
    assert gpu_all.main() == gpu_all.CANNOT_START
    assert message in capsys.readouterr().err
