"""Ranges as users write them, and workloads dealt out to machines."""

import random

import pytest

from cubek import InputError, MatmulProblem
from cubek.cli.problem_options import problem_of, typed_works
from cubek.workloads.ranges import Span
from cubek.workloads.shards import parse_shard, shard
from cubek.workloads.sources import read_source
from cubek.workloads.work import Work, merge, ranges_of, with_tf32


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


OPEN = "input=Nx4x9x8,weight=6x4x3x3"
SIZE_COLUMNS = "in_w;in_h;in_channels;out_channels;filter_w;filter_h"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('[[conv]]\ninput = "1..20x4x9x8"\nweight = "6x4x3x3"', {}),
        ('[[conv]]\ninput = ["1..20", 4, 9, 8]\nweight = "6x4x3x3"', {}),
        ('[[conv]]\ninput = "Nx4x9x8"\nweight = "6x4x3x3"\nbatch = "1..20"', {}),
        ('batch = ["1..20"]\n[[conv]]\ninput = "Nx4x9x8"\nweight = "6x4x3x3"', {}),
        ("input,weight\n1...20x4x9x8,6x4x3x3", {}),
        ("input,weight\nNx4x9x8,6x4x3x3", {"batch": "1..20"}),
        (f"{SIZE_COLUMNS};batch\n8;9;4;6;3;3;1\N{HORIZONTAL ELLIPSIS}20", {}),
    ],
)
def test_a_convolutions_batch_may_be_a_range_in_any_source(read_any, text, options):
    works, _ = read_any(text, **options)
    assert works == typed_works("conv", OPEN.replace("N", "1..20"), {})
    assert works == typed_works("conv", f"{OPEN},batch=1..20", {})
    assert [work.problem.input for work in works] == [(n, 4, 9, 8) for n in (1, 4, 16, 20)]
    assert str(works[0].ranges[0]) == "1..20x4x9x8*6x4x3x3 fp32"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("input=2x4x9..20x8,weight=6x4x3x3", "only the batch may be a range"),
        ("input=1..8x4x9x8,weight=6x4x3x3,batch=1..9", "different batches"),
        (f"{OPEN},batch=8..1", "smaller end first"),
    ],
)
def test_a_convolutions_bad_range(spec, message):
    with pytest.raises(InputError, match=message):
        typed_works("conv", spec, {})


def test_a_range_of_batches_reaches_a_whole_model():
    *convs, classifier = map(str, ranges_of(read_source("resnet50", {"batch": "1..64"})))
    assert len(convs) == 23 and all(each.startswith("1..64x") for each in convs)
    assert classifier.startswith("1..64x1000x2048 ")


def test_a_matmuls_batch_may_be_one_too():
    works = ranged("2..4x8x4", batch=Span(1, 3))
    assert [(w.problem.m, w.problem.batch) for w in works] == [(2, 1), (2, 3), (4, 1), (4, 3)]
    assert str(works[0].ranges[0]) == "2..4x8x4 fp32 batch=1..3"


def test_a_tf32_twin_has_a_range_of_its_own_if_all_its_points_have_twins():
    def ranges(*specs):
        works = merge(work for spec in specs for work in typed_works("conv", spec, {}))
        return [each.largest.precision for each in ranges_of(with_tf32(works))]

    assert ranges(f"{OPEN},batch=1..8") == ["ieee", "tf32"]
    assert ranges(f"{OPEN},batch=1..8,precision=ieee", f"{OPEN},batch=4") == ["ieee"]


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


def test_a_range_may_have_calls_for_each_of_its_points(read_any):
    entry = '[[matmul]]\nm = "1..8"\nn = 2\nk = 2\ncalls = '
    works, _ = read_any(entry + "[30, 1, 2]")
    assert {work.problem.m: work.calls for work in works} == {1: 30, 4: 1, 8: 2}
    with pytest.raises(InputError, match="one for each of the 3 points"):
        read_any(entry + "[30, 1]")
    with pytest.raises(InputError, match=r"give one whole number$"):
        read_any(entry.replace("1..", "") + "[30, 1]")
