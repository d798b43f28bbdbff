"""The benchmarks that wait for a card must not be found broken on one."""

import gzip
import json

import pytest

import cubek
from tests.gpu.scripts import run_script

pytestmark = [pytest.mark.torch, pytest.mark.triton]


def output_of(script, *arguments):
    done = run_script(script, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "times mean nothing" in done.stdout
    return done.stdout


def report_file(folder, name):
    (file,) = folder.glob(f"work/*/{name}.json")
    return file


def rehearse(folder, name, *command):
    output_of(*command, "--folder", folder, "--minutes=30", "--device", "stand-in")
    report = json.loads(report_file(folder, name).read_text())
    assert (report["rehearsal"], report["complete"], report["missing"]) == (True, True, [])
    return report


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("card")
    rehearse(made, "matmul", "gpu.all", "--only", "matmul", "--rounds=0")
    return made


def test_a_run_leaves_a_page_a_table_and_trials_to_replay(folder):
    (entry,) = cubek.load(folder / "stand-in.json").entries
    page = (folder / "stand-in.md").read_text()
    assert "| 1.080x | meaningless | 1 |" in page
    assert "do not ship it" in page
    replayed = output_of("replay.estimate", "--trials", folder / "stand-in.trials.json.gz")
    assert str(entry.problem) in replayed


def test_a_second_run_keeps_the_rows_of_the_first(folder):
    first = json.loads(report_file(folder, "matmul").read_text())
    assert [each["name"] for each in first["figures"]] == ["own over torch", "served over torch"]
    assert rehearse(folder, "matmul", "gpu.matmul")["rows"] == first["rows"]


@pytest.mark.parametrize(
    ("name", "command", "rows"),
    [
        ("conv", "gpu.conv", 1),
        ("fp8", "gpu.matmul --fp8", 1),
        ("int4", "gpu.formats int4", 1),
        ("block_fp8", "gpu.formats block_fp8", 1),
        ("tuners", "gpu.tuners", 1),
        ("next_shape", "gpu.next_shape", 2),
        ("llama", "gpu.steps llama", 6),
    ],
)
def test_each_piece_fills_its_rows(folder, name, command, rows):
    assert len(rehearse(folder, name, *command.split())["rows"]) == rows


def test_layers_of_experts_stand_beside_the_recorded_times_of_the_same_card_and_routing(folder):
    rows = [
        "card,dtype,tokens,hidden,intermediate,top_k,experts,tp,routing,time_us",
        "h100,bfloat16,2,16,8,1,2,1,balanced,40",
        "h100,bfloat16,2,16,8,1,2,2,balanced,1",
        "h100,bfloat16,2,16,8,1,2,1,power_law_1.2,2",
        "h100,fp8_block,2,16,8,1,2,1,balanced,3",
        "b200,bfloat16,2,16,8,1,2,1,balanced,4",
    ]
    (times := folder / "moe times.csv.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    report = rehearse(folder, "experts", "gpu.experts", "--moe-times", times)
    (row,), (own, _, recorded) = report["rows"].values(), report["figures"]
    assert (own["name"], own["target"]) == ("own over torch in bf16", 1.0)
    assert recorded["value"] == pytest.approx(40 / row["even_us"])


def test_a_further_round_doubles_the_trials_of_a_row_that_is_short(folder):
    file = report_file(folder, "matmul")
    first = json.loads(file.read_text())
    first["figures"][0]["value"] = 0.5  # whatever the stand-in's times happened to be
    file.write_text(json.dumps(first))
    (row,) = rehearse(folder, "matmul", "gpu.matmul", "--round=1")["rows"].values()
    assert (row["trials"], row["round"]) == (2, 1)
