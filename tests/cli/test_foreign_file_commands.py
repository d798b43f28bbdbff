import json

import pytest

from tests.cli.commands import call


def test_problems_names_the_lines_that_it_skips(tmp_path):
    (log := tmp_path / "run.out").write_text("MIOpenDriver pool -n 1\nMIOpenDriver conv -F 1\n")
    done = call("cubek-tune problems --json", log)
    [skipped] = done.json["skipped"]
    assert (len(done.json["problems"]), skipped["file"], skipped["lines"]) == (1, str(log), [1])
    assert f"{log}: line 1 skipped: {skipped['reason']}" in done.err


@pytest.mark.torch
def test_problems_derives_one_ranks_ranges_from_a_models_folder(tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 50}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ranges = call("cubek-tune problems --tokens 1..64 --tp 2 --json", tmp_path).json["ranges"]
    assert (ranges[0], ranges[-1]) == ("1..64x12x8 fp32 bias", "1..64x25x8 fp32 b=col")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep demo --tokens 4", "apply to a model's config.json"),
        ("sweep --matmul 2x2x2 --tp 2", "apply to a model's config.json"),
        ("problems demo --tp 0", "--tp = 0 is too small"),
    ],
)
def test_a_models_options_need_a_model(arguments, message):
    done = call(f"cubek-tune {arguments}")
    assert (done.status, message in done.err) == (2, True)
