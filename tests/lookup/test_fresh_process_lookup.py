"""What a serving process sees."""

import json
import random
from dataclasses import replace

import pytest

import cubek
from cubek.lookup.exporter import export
from tests.lookup.child_python import run_python
from tests.lookup.made_up import GPU, PROBLEM, blueprint, finalist, mixed_table, result

LOOK_UP = """
import sys
import cubek
table = cubek.load(sys.argv[1])
conv = cubek.ConvProblem((4, 64, 56, 56), (128, 64, 3, 3), "fp16", layout="channels_last")
for problem in (cubek.MatmulProblem(256, 512, 1024, "bf16"), conv):
    print(table.lookup(problem, "stand-in").match)
print(*{"torch", "triton", "sqlalchemy", "numpy", "pydantic"} & sys.modules.keys())
"""

CHOICES = """
import sys
import cubek
table = cubek.load(sys.argv[1])
for m in (128, 256, 512):
    hit = table.lookup(cubek.MatmulProblem(m, 512, 1024, "bf16"))
    print(hit.entry.problem.m, hit.blueprint.strategy)
"""


@pytest.mark.parametrize("name", ["tuned.json", "tuned.py"])
def test_loading_and_looking_up_import_no_framework(tmp_path, name):
    export(mixed_table(), tmp_path / name)
    assert run_python(LOOK_UP, tmp_path / name) == "exact\nnearest\n\n"


def test_ranks_with_other_hash_seeds_and_entry_orders_agree_on_every_tie(tmp_path):
    # Each race is a dead heat, and m = 256 is as near to one entry as to the other.
    entries = [
        result(replace(PROBLEM, m=m), *(finalist(blueprint(strategy=name)) for name in names))
        for m, names in ((128, "cabd"), (512, "hgef"))
    ]
    data = cubek.Table([GPU], entries).to_json()
    for rank in range(4):
        data["entries"].reverse()
        for entry in data["entries"]:
            random.Random(rank).shuffle(entry["finalists"])
        (tmp_path / "tuned.json").write_text(json.dumps(data))
        chosen = run_python(CHOICES, tmp_path / "tuned.json", PYTHONHASHSEED=str(rank))
        assert chosen.splitlines() == ["128 a", "128 a", "512 e"]


def test_public_names_are_listed_before_they_load_and_others_are_absent():
    listed = run_python("import cubek; print(*dir(cubek))").split()
    assert {"load", "use", "matmul", "MatmulProblem", "Table", "Blueprint"} <= set(listed)
    with pytest.raises(AttributeError, match="no attribute 'retune'"):
        _ = cubek.retune
