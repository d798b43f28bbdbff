"""Ranges as users write them, and workloads dealt out to machines."""

import random

import pytest

from cubek import InputError, MatmulProblem
from cubek.cli.problem_options import problem_of, typed_works
from cubek.workloads.shards import parse_shard, shard
from cubek.workloads.sources import read_source
from cubek.workloads.work import Work, merge


def ranged(text, **fields):
    return typed_works("matmul", text, fields)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", '[[matmul]]\nshape = "1..100x8x4"'),
        ("a.toml", '[[matmul]]\nM = "1 .. 100"\nn = 8\nk = "4"'),
        ("a.csv", "m,n,k\n1..100,8,4"),
        ("a.csv", "M;N;K\n\n1\N{HORIZONTAL ELLIPSIS}100;8;4..4"),
    ],
)
def test_a_range_reads_the_same_from_any_source(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    works = read_source(str(tmp_path / name))
    assert works == ranged("1..100X8x4")
    assert [work.problem.m for work in works] == [1, 4, 16, 64, 100]
    assert str(works[0].ranges[0]) == "1..100x8x4 fp32"


def test_a_range_keeps_a_layout_that_its_first_point_has_no_use_for():
    works = ranged("1..16x8x4", a_layout="col")
    assert [work.problem.a_layout for work in works] == ["row", "col", "col"]
    assert next(works[0].ranges[0].gaps()).halves()[0].ends()[1].a_layout == "col"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("64..1x8x8", "smaller end first, as in 1..64"),
        ("1..x8x8", "two ends"),
        ("1..2..3x8x8", "two ends"),
        ("0..4x8x8", "m = 0 is too small"),
        ("8x1..9999999999x8", "n = 9999999999 is too large"),
        ("1..4x8", "not a shape"),
        ("1..ax8x8", "whole number"),
    ],
)
def test_a_bad_range_names_its_fault(text, message):
    with pytest.raises(InputError, match=message):
        ranged(text)


def test_a_command_for_one_shape_refuses_a_range():
    with pytest.raises(InputError, match="a range is for `cubek-tune sweep`"):
        problem_of("matmul", "1..4x8x8", {})


def test_ranges_count_towards_the_limit_on_problems(tmp_path):
    (tmp_path / "a.toml").write_text(
        '[[matmul]]\nshape = "1..2000000000x1..99999999x1..99999"\n' * 50
    )
    with pytest.raises(InputError, match="more than 100,000 problems"):
        read_source(str(tmp_path / "a.toml"))


@pytest.mark.parametrize("count", [1, 3, 7, 100])
def test_shards_cover_the_work_once_in_any_order_and_keep_a_range_whole(count):
    works = merge(
        [*(Work(MatmulProblem(m, 4096, 4096)) for m in range(50, 2000, 50)), *ranged("1..64x8x8")]
    )
    shards = [shard(works, number, count) for number in range(1, count + 1)]
    assert sorted(w.problem for part in shards for w in part) == sorted(w.problem for w in works)
    assert {sum(bool(work.ranges) for work in part) for part in shards} <= {0, 4}
    assert set(shard(random.Random(0).sample(works, len(works)), 1, count)) == set(shards[0])


def test_shards_cost_about_the_same():
    works = [Work(MatmulProblem(m, 8192, 8192)) for m in range(100, 8000, 100)]
    costs = [sum(work.problem.m for work in shard(works, number, 4)) for number in range(1, 5)]
    assert max(costs) < 1.05 * min(costs)


@pytest.mark.parametrize("text", ["0/4", "5/4", "1", "1/0", "a/b", "-1/4"])
def test_a_bad_shard_says_how_they_are_numbered(text):
    with pytest.raises(InputError, match="from 1 to n"):
        parse_shard(text)
