"""Cube orders and count plans, against vectors worked out from CubeK's formulas."""

import math
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.mapping import (
    CountPlan,
    CubeOrder,
    OrderKind,
    PlanKind,
    allocate_sms,
    map_cubes,
    spread,
)

ROW, COL, SWIZZLE_ROW, SWIZZLE_COL = (
    OrderKind(name) for name in ("row_major", "col_major", "swizzle_row", "swizzle_col")
)
CUDA_GRID = (2**31 - 1, 65535, 65535)
EXACT, QUARTER, FULL = 0, 0.25, 1

# The digits of a word are x, y and, where there are several, z.
SEQUENCES = [
    ((4, 4, 1), ROW, 1, "00 01 02 03 10 11 12 13 20 21 22 23 30 31 32 33"),
    ((4, 4, 1), COL, 1, "00 10 20 30 01 11 21 31 02 12 22 32 03 13 23 33"),
    ((4, 4, 1), SWIZZLE_ROW, 2, "00 10 11 01 02 12 13 03 23 33 32 22 21 31 30 20"),
    ((4, 4, 1), SWIZZLE_COL, 2, "00 01 11 10 20 21 31 30 32 33 23 22 12 13 03 02"),
    ((6, 3, 1), ROW, 1, "00 01 02 10 11 12 20 21 22 30 31 32 40 41 42 50 51 52"),
    ((6, 3, 1), COL, 1, "00 10 20 30 40 50 01 11 21 31 41 51 02 12 22 32 42 52"),
    ((6, 3, 1), SWIZZLE_ROW, 3, "00 10 20 21 11 01 02 12 22 32 42 52 51 41 31 30 40 50"),
    ((6, 3, 1), SWIZZLE_COL, 3, "00 01 02 12 11 10 20 21 22 32 31 30 40 41 42 52 51 50"),
    ((2, 2, 2), ROW, 1, "000 010 100 110 001 011 101 111"),
    ((2, 2, 2), COL, 1, "000 100 010 110 001 101 011 111"),
    ((2, 2, 2), SWIZZLE_ROW, 2, "000 100 110 010 001 101 111 011"),
    ((2, 2, 2), SWIZZLE_COL, 2, "000 010 110 100 001 011 111 101"),
    ((5, 3, 1), SWIZZLE_ROW, 2, "00 10 11 01 02 12 22 32 31 21 20 30 40 41 42"),
    ((3, 2, 1), SWIZZLE_ROW, 2, "00 10 11 01 21 20"),
]


def every_place(counts):
    return list(product(*map(range, counts)))


@pytest.mark.parametrize(("counts", "kind", "width", "words"), SEQUENCES)
def test_an_order_visits_tiles_in_its_sequence(counts, kind, width, words):
    expected = [tuple(map(int, word.ljust(3, "0"))) for word in words.split()]
    order = CubeOrder(kind, width)
    assert [order.position(i, *counts[:2]) for i in range(math.prod(counts))] == expected


@pytest.mark.parametrize("kind", [SWIZZLE_ROW, SWIZZLE_COL])
def test_a_ragged_swizzle_is_a_permutation(kind):
    for x, y, width in product(range(1, 13), range(1, 13), range(1, 7)):
        visited = [CubeOrder(kind, width).position(i, x, y) for i in range(x * y)]
        assert sorted(visited) == every_place((x, y, 1))


def test_a_swizzle_one_wide_is_the_plain_order():
    assert CubeOrder(SWIZZLE_ROW, 1) == CubeOrder(ROW) == CubeOrder()
    assert CubeOrder(SWIZZLE_COL, 1) == CubeOrder(COL)


@pytest.mark.parametrize(("kind", "width"), [(ROW, 2), (COL, 8), (SWIZZLE_ROW, 0)])
def test_a_width_that_means_nothing_is_rejected(kind, width):
    with pytest.raises(InputError, match="width"):
        CubeOrder(kind, width)


@pytest.mark.parametrize(
    ("kind", "slack"),
    [("flattened", 0.5), ("sm_first", -0.1), ("cube_first", 1.5), ("sm_first", math.nan)],
)
def test_a_slack_that_means_nothing_is_rejected(kind, slack):
    with pytest.raises(InputError, match="sm_slack"):
        CountPlan(PlanKind(kind), slack)


@pytest.mark.parametrize(
    ("sms", "cubes", "slack", "used", "each", "extra"),
    [
        (16, 120, EXACT, 8, 15, 0),
        (16, 120, FULL, 16, 8, 8),
        (16, 120, QUARTER, 8, 15, 0),
        (12, 50, EXACT, 2, 25, 0),
        (12, 50, FULL, 12, 5, 10),
        (12, 50, QUARTER, 4, 13, 2),
        (132, 1000, EXACT, 4, 250, 0),
        (132, 1000, FULL, 132, 8, 56),
        (132, 1000, QUARTER, 44, 23, 12),
        (108, 7, EXACT, 1, 7, 0),
        (108, 7, FULL, 108, 1, 101),
        (108, 7, QUARTER, 27, 1, 20),
    ],
)
def test_sm_allocation(sms, cubes, slack, used, each, extra):
    assert allocate_sms(sms, cubes, slack) == (used, each)
    for kind, grid in ((PlanKind.SM_FIRST, (used, each)), (PlanKind.CUBE_FIRST, (each, used))):
        mapping = map_cubes((cubes, 1, 1), CubeOrder(), CountPlan(kind, slack), sms, CUDA_GRID)
        assert (mapping.kind, mapping.grid) == (kind, (*grid, 1))
        assert [mapping.locate(cube) for cube in every_place(mapping.grid)].count(None) == extra


@pytest.mark.parametrize(
    ("cubes", "max_grid", "grid"),
    [
        (120, (65535,) * 3, (8, 1, 15)),
        (70000, (65535,) * 3, (10000, 1, 7)),
        (1024, CUDA_GRID, (1024, 1, 1)),
        (100, (8, 8, 8), (7, 2, 8)),
        (17, (4, 4, 4), (3, 2, 4)),
        (65, (4, 4, 4), None),
    ],
)
def test_spread(cubes, max_grid, grid):
    assert spread(cubes, max_grid) == grid


@pytest.mark.parametrize(
    ("kind", "grid", "roomy", "tight"),
    [
        ("from_problem", (4, 3, 2), (4, 3, 2), [(3, 9, 9), (9, 2, 9), (9, 9, 1)]),
        ("flattened", (24, 1, 1), (25, 1, 1), [(24, 9, 9)]),
        ("sm_first", (8, 3, 1), (9, 4, 1), [(8, 9, 9), (9, 3, 9)]),
        ("cube_first", (3, 8, 1), (4, 9, 1), [(3, 9, 9), (9, 8, 9)]),
    ],
)
def test_a_plan_becomes_spread_at_the_grid_limit(kind, grid, roomy, tight):
    def mapped(max_grid):
        return map_cubes((4, 3, 2), CubeOrder(), CountPlan(PlanKind(kind)), 16, max_grid)

    assert (mapped(roomy).kind, mapped(roomy).grid) == (kind, grid)
    assert {mapped(max_grid).kind for max_grid in tight} == {PlanKind.SPREAD}


def test_only_the_from_problem_plan_ignores_the_order():
    def second_tile(kind):
        mapping = map_cubes((4, 4, 1), CubeOrder(ROW), CountPlan(kind), 4, CUDA_GRID)
        return mapping.locate((1, 0, 0))

    assert second_tile(PlanKind.FROM_PROBLEM) == (1, 0, 0)
    assert second_tile(PlanKind.FLATTENED) == (0, 1, 0)


@pytest.mark.parametrize("order_kind", OrderKind)
@pytest.mark.parametrize("plan_kind", PlanKind)
@given(
    counts=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3)),
    width=st.integers(1, 10),
    sms=st.integers(1, 40),
    slack=st.sampled_from([EXACT, QUARTER, FULL]),
    max_grid=st.just(CUDA_GRID) | st.tuples(*[st.integers(1, 12)] * 3),
)
def test_each_tile_is_covered_exactly_once(
    order_kind, plan_kind, counts, width, sms, slack, max_grid
):
    order = CubeOrder(order_kind, width if order_kind in (SWIZZLE_ROW, SWIZZLE_COL) else 1)
    by_sm = plan_kind in (PlanKind.SM_FIRST, PlanKind.CUBE_FIRST)
    mapping = map_cubes(counts, order, CountPlan(plan_kind, slack * by_sm), sms, max_grid)
    if math.prod(counts) > math.prod(max_grid):
        assert isinstance(mapping, Refusal)
        assert mapping.cause == Cause.GRID
        return
    assert all(side <= limit for side, limit in zip(mapping.grid, max_grid, strict=True))
    located = [mapping.locate(cube) for cube in every_place(mapping.grid)]
    assert sorted(filter(None, located)) == every_place(counts)
