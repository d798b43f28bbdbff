"""A range swept, cut down to one kernel, and a size between its points served."""

import pytest

from cubek.core.problem import problem_from_json
from tests.cli.commands import call

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("single_threaded")]


@pytest.mark.parametrize(
    ("op", "typed", "strategy"),
    [("matmul", "{}x24x16", "cpu_gemm"), ("conv", "input={}x8x6x6,weight=16x8x3x3", "cpu_conv")],
)
def test_a_size_between_a_ranges_points_borrows_from_a_table_of_one_kernel(
    tmp_path, op, typed, strategy
):
    def length(problem):
        return problem_from_json(problem).extents[0]

    def run(size, options="--epilogue bias_relu"):
        line = f"cubek-run {op} {typed.format(size)} {options} --device cpu --json --table"
        return call(line, table).json

    table, store = tmp_path / "tuned.json", ("--db", tmp_path / "range.db")
    sweep = f"cubek-tune sweep --{op} {typed.format('4..6')} --epilogue bias_relu --device cpu"
    search = "--no-vendor --trials 2 --search random --seed 3 --budget 1h"
    results = call(f"{sweep} {search} --json", *store).json["results"]
    assert [(length(row["problem"]), row["trials"]) for row in results] == [(4, 2), (6, 2)]
    assert call("cubek-tune export --max-kernels 1 --json", table, *store).json["pruning"]
    at_a_point, between = run(4), run(5)
    assert at_a_point["blueprint"] == between["blueprint"]
    assert (between["match"], between["strategy"]) == ("nearest", strategy)
    assert set(map(length, between["sources"])) <= {4, 6} and between["sources"]
    assert run(4, options="")["match"] == "default"  # a fused winner serves only its own epilogue


def test_an_unknown_search_is_refused_with_the_choices():
    done = call("cubek-tune sweep demo --search grid")
    assert done.status == 2 and "model or random or exhaustive" in done.err
