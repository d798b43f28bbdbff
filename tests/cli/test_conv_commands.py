"""Convolutions through both commands, alone and beside matmuls."""

import csv
import json
from dataclasses import replace

import pytest

from cubek import ConvProblem, MatmulProblem
from cubek.autotune.sweep.run import Report
from cubek.core.hardware import Origin
from cubek.core.problem import problem_from_json
from cubek.db.store import Store
from tests.autotune.planted import PlantedDevice
from tests.cli.commands import call
from tests.db.stocked import KEY, TRIAL
from tests.lookup.made_up import CONV, GPU, TOOLCHAIN

SPEC = "input=2x8x9x10,weight=16x8x3x3,stride=2x1,padding=1"
PROBLEM = ConvProblem((2, 8, 9, 10), (16, 8, 3, 3), stride=(2, 1), padding=1)
TAKES_A_SPEC = [
    *(f"cubek-tune {command} --conv" for command in ("sweep", "problems", "candidates")),
    "cubek-run conv",
]


def test_each_option_goes_to_the_operations_that_have_it():
    options = "--dtype bf16 --batch 2 --b-layout col --layout channels_last --pass weight_grad"
    specs = f"--conv {SPEC} --conv {SPEC.replace('=2x8', '=Nx8')}"
    listed = call(f"cubek-tune problems --matmul 3x4x5 {specs} {options} --json").json
    assert list(map(problem_from_json, listed["problems"])) == [
        MatmulProblem(3, 4, 5, "bf16", batch=2, b_layout="col"),
        replace(PROBLEM, dtype="bf16", layout="channels_last", pass_="weight_grad"),
    ]
    assert listed["calls"] == [1, 2]


@pytest.mark.parametrize("command", TAKES_A_SPEC)
@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("input=1x2x3", "no value for weight"),
        (f"{SPEC},dilation=0", "dilation = 0 is too small"),
        (f"{SPEC},groups=3", "groups = 3 does not divide"),
        (f"{SPEC} --dtype int8", "use fp16, bf16 or fp32 for a convolution"),
        (f"{SPEC} --layout col", "error: unknown layout 'col'"),
        (f"{SPEC} --pass back", "error: unknown pass 'back'"),
        (f"{SPEC} --a-layout row", "--a-layout does not apply to a convolution"),
        (f"{SPEC} --out-dtype fp16", "--out-dtype does not apply to a convolution"),
        (f"{SPEC} --batch 4", "--batch changes nothing"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_convolution_gets_one_message(command, rest, message):
    done = call(f"{command} {rest} --json")
    assert (done.status, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert message in done.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cubek-run matmul 8x8x8 --layout nhwc", "--layout does not apply to a matmul"),
        ("cubek-tune sweep demo --pass all", "--pass does not apply to a matmul"),
        (f"cubek-run conv {SPEC} --pass all", "takes one pass"),
        ("cubek-tune candidates", "give --matmul MxNxK or --conv SPEC"),
        (f"cubek-tune candidates --matmul 8x8x8 --conv {SPEC}", "for one problem"),
    ],
)
def test_other_mistakes(line, message):
    done = call(line)
    assert (done.status, message in done.err) == (2, True)


def test_help_lists_only_the_options_that_apply():
    conv, matmul = (call(f"cubek-run {op} --help").out for op in ("conv", "matmul"))
    assert ("--pass" in conv, "--b-layout" in conv) == (True, False)
    assert ("--pass" in matmul, "--b-layout" in matmul) == (False, True)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "origin", "options", "precisions"),
    [
        ("gpu", Origin.PROBED, "", ["ieee", "tf32"]),
        ("gpu", Origin.PROBED, "--precision ieee", ["ieee"]),
        ("gpu", Origin.PROBED, "--dtype fp16", ["ieee"]),
        ("gpu", Origin.SIMULATED, "", ["ieee"]),
        ("cpu", Origin.PROBED, "", ["ieee"]),
    ],
)
def test_a_card_sweeps_an_unstated_precision_both_ways(
    monkeypatch, kind, origin, options, precisions
):
    def sweep(problems, *_):
        swept.extend(problems)
        return Report()

    swept, card = [], PlantedDevice(kind=kind, origin=origin)
    monkeypatch.setattr("cubek.cli.sweep.find_devices", lambda *_: [card])
    monkeypatch.setattr("cubek.cli.sweep.sweep", sweep)
    done = call(f"cubek-tune sweep --matmul 8x8x8 --conv {SPEC} {options}")
    assert [(problem.op, problem.precision) for problem in swept] == [
        ("matmul", "ieee"),
        *(("conv", precision) for precision in precisions),
    ]
    assert ("at both ieee and tf32" in done.err) == (len(precisions) == 2)


def test_show_lists_unfinished_problems_of_both_operations():
    store = Store()
    store.add_device(GPU)
    store.add_trial(GPU.id, CONV, TOOLCHAIN, TRIAL)
    store.add_trial(*KEY, TRIAL)
    unfinished = call("cubek-tune show --json").json["unfinished"]
    assert [each["problem"]["op"] for each in unfinished] == ["matmul", "conv"]


@pytest.mark.torch
@pytest.mark.usefixtures("single_threaded")
def test_a_mixed_sweep_is_shown_exported_and_served(tmp_path):
    problems = f"--matmul 8x8x8 --conv {SPEC} --conv {SPEC},pass=weight_grad"
    swept = call(f"cubek-tune sweep {problems} --device cpu --trials 1 --no-vendor --json")
    matmul, forward, gradient = swept.json["results"]
    assert (matmul["strategy"], forward["strategy"]) == ("cpu_gemm", "cpu_conv")
    assert problem_from_json(forward["problem"]) == PROBLEM
    assert (gradient["strategy"], gradient["own_us"]) == ("vendor", None)

    shown = call("cubek-tune show")
    (row,) = (line for line in shown.out.splitlines() if "weight_grad" in line)
    assert "vendor" in row.split()
    assert "1 of 3 won by the vendor" in shown.err

    for name in ("tuned.csv", "tuned.json"):
        assert call("cubek-tune export", tmp_path / name).status == 0
    rows = csv.DictReader((tmp_path / "tuned.csv").read_text().splitlines())
    assert [row["strategy"] for row in rows] == ["cpu_gemm", "cpu_conv", "vendor"]

    for spec, match in ((SPEC, "exact"), (SPEC.replace("=2x8", "=3x8"), "nearest")):
        run = call(f"cubek-run conv {spec} --device cpu --json --table", tmp_path / "tuned.json")
        assert (run.json["match"], run.json["blueprint"]) == (match, forward["blueprint"])
        assert run.json["source"] == forward["problem"]
        assert run.json["error"] < 2**-20


@pytest.mark.torch
@pytest.mark.usefixtures("single_threaded")
def test_a_listed_candidate_is_run_as_it_is_and_only_for_its_operation(tmp_path):
    problem = f"{SPEC} --layout channels_last --epilogue bias_relu --device cpu --json"
    (chosen,) = call(f"cubek-tune candidates --conv {problem} --limit 1").json["candidates"]
    (file := tmp_path / "blueprint.json").write_text(json.dumps(chosen))
    run = call(f"cubek-run conv {problem} --blueprint", file).json
    assert (run["strategy"], run["blueprint"]) == ("cpu_conv_forced", chosen["blueprint"])
    done = call("cubek-run matmul 8x8x8 --device cpu --blueprint", file)
    assert (done.status, "for conv, not for matmul" in done.err) == (2, True)


@pytest.mark.torch
@pytest.mark.triton
@pytest.mark.usefixtures("single_threaded")
def test_a_gpu_strategy_runs_a_gradient_in_the_interpreter():
    spec = "input=1x8x4x5,weight=8x8x2x2,stride=2x1,pass=weight_grad"
    options = "--device interpreter --dtype fp16 --strategy simple_sync_cyclic_cmma --json"
    run = call(f"cubek-run conv {spec} {options}").json
    assert (run["strategy"], run["problem"]["pass"]) == ("simple_sync_cyclic_cmma", "weight_grad")
    assert 0 < run["error"] < 2**-11
