"""A range swept, cut down to one kernel, and a size between its points served."""

import pytest

from tests.cli.commands import call

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("single_threaded")]


def test_a_size_between_a_ranges_points_borrows_from_a_table_of_one_kernel(tmp_path):
    table, store = tmp_path / "tuned.json", ("--db", tmp_path / "range.db")
    sweep = "cubek-tune sweep --matmul 4..6x24x16 --device cpu --no-vendor --json"
    results = call(f"{sweep} --trials 2 --search random --seed 3 --budget 1h", *store).json
    assert [(row["problem"]["m"], row["trials"]) for row in results["results"]] == [(4, 2), (6, 2)]
    assert call("cubek-tune export --max-kernels 1 --json", table, *store).json["pruning"]
    served = [
        call(f"cubek-run matmul {m}x24x16 --device cpu --json --table", table).json for m in (4, 5)
    ]
    assert served[0]["blueprint"] == served[1]["blueprint"]
    assert (served[1]["match"], served[1]["strategy"]) == ("nearest", "cpu_gemm")
    assert {source["m"] for source in served[1]["sources"]} <= {4, 6} and served[1]["sources"]


def test_an_unknown_search_is_refused_with_the_choices():
    done = call("cubek-tune sweep demo --search grid")
    assert done.status == 2 and "model or random or exhaustive" in done.err
