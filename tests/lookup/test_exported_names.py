import csv
import runpy
from dataclasses import replace

import pytest

from cubek.lookup.exporter import export
from cubek.lookup.table import Table
from tests.lookup.made_up import GPU, result


def table_of(name):
    return Table([replace(GPU, id=name)], [result(device=name)])


@pytest.mark.parametrize(
    ("name", "cell"),
    [(" =1+1", "' =1+1"), ("a;@b", "a;'@b"), ("a\n-1", "a\n'-1"), ('a-b,"c"', 'a-b,"c"')],
)
def test_no_part_of_a_name_becomes_a_formula(tmp_path, name, cell):
    export(table_of(name), tmp_path / "tuned.csv")
    with (tmp_path / "tuned.csv").open(newline="") as file:
        assert [row["device"] for row in csv.DictReader(file)] == [cell]


def test_no_part_of_a_name_becomes_code(tmp_path):
    name = '\'"""}); raise SystemExit\n{0} \\ \N{SNOWMAN}'
    export(table_of(name), tmp_path / "tuned.py")
    assert list(runpy.run_path(str(tmp_path / "tuned.py"))["table"].devices) == [name]
