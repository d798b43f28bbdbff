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

    table, store = tmp_path / "tuned.json", ("--db", tmp_path / "range.db")
    sweep = f"cubek-tune sweep --{op} {typed.format('4..6')} --device cpu --no-vendor --json"
    results = call(f"{sweep} --trials 2 --search random --seed 3 --budget 1h", *store).json
    assert [(length(x["problem"]), x["trials"]) for x in results["results"]] == [(4, 2), (6, 2)]
    assert call("cubek-tune export --max-kernels 1 --json", table, *store).json["pruning"]
    served = [
        call(f"cubek-run {op} {typed.format(size)} --device cpu --json --table", table).json
        for size in (4, 5)
    ]
    assert served[0]["blueprint"] == served[1]["blueprint"]
    assert (served[1]["match"], served[1]["strategy"]) == ("nearest", strategy)
    assert set(map(length, served[1]["sources"])) <= {4, 6} and served[1]["sources"]


def test_an_unknown_search_is_refused_with_the_choices():
    done = call("cubek-tune sweep demo --search grid")
    assert done.status == 2 and "model or random or exhaustive" in done.err
