"""`cubek.autotune.search`, on made-up spaces whose best is known."""

import math
import subprocess
import sys
from itertools import product

import numpy as np
import pytest

from cubek import InputError
from cubek.autotune import search
from cubek.autotune.search.knobs import KnobSpace

SIZES = [2**power for power in range(3, 11)]
SPACE = [
    {"rows": rows, "columns": columns, "depth": depth, "loader": loader}
    for rows, columns, depth, loader in product(SIZES, SIZES, range(8), ("plain", "tma", "async"))
]
BEST = {"rows": 128, "columns": 32, "depth": 3, "loader": "tma"}


def cost(knobs):
    away = math.log2(knobs["rows"] / 128) ** 2 + math.log2(knobs["columns"] / 32) ** 2
    return (
        (1 + away / 5) * (1 + abs(knobs["depth"] - 3) / 10) * (1 + (knobs["loader"] != "tma") / 4)
    )


def tried(measure=cost, space=SPACE, **options):
    log = []
    search(space, lambda knobs: log.append(knobs) or measure(knobs), **options)
    return log


@pytest.mark.parametrize("seed", range(3))
def test_forty_trials_find_the_best_of_1536(seed):
    assert search(SPACE, cost, trials=40, seed=seed) == BEST


def test_a_seed_repeats_itself_and_nothing_is_measured_twice():
    first, again, other = (tried(trials=14, seed=seed) for seed in (5, np.int64(5), -5))
    assert first == again != other
    assert len(set(map(id, first))) == 14


def test_it_learns_where_candidates_fail():
    def fails(knobs):
        return knobs["rows"] * knobs["columns"] > 4096  # 56% of the space, and the best's border

    log = tried(lambda knobs: None if fails(knobs) else cost(knobs), trials=48)
    assert BEST in log
    assert sum(map(fails, log[8:])) <= 14  # 22 by chance


def test_a_rough_prior_saves_trials_as_a_function_or_a_list():
    def rough(knobs):
        return 1e3 * cost(knobs | {"depth": 3, "rows": knobs["rows"] * 1.5})

    log = tried(trials=16, prior=rough)
    assert BEST in log
    assert tried(trials=16, prior=list(map(rough, SPACE))) == log


def test_a_prior_that_is_the_wrong_way_round_is_overruled():
    assert cost(search(SPACE, cost, trials=50, prior=lambda knobs: 1 / cost(knobs))) <= 1.1


@pytest.mark.parametrize("penalty", [1.2, 3])
def test_a_prior_cannot_hold_a_knob_at_one_value(penalty):
    best = search(SPACE, cost, 50, prior=lambda knobs: 1 if knobs["rows"] == 8 else penalty)
    assert best == BEST


def test_a_batch_is_announced_before_it_is_measured():
    batches, log = [], []

    def measure(knobs):
        assert knobs in batches[-1]
        log.append(knobs)
        return cost(knobs)

    assert search(SPACE, measure, trials=44, batch=8, prepare=batches.append) == BEST
    assert list(map(len, batches)) == [8, 8, 8, 8, 8, 4]
    assert len(set(map(id, log))) == 44


def test_exhaustive_measures_everything_by_prior_and_random_ignores_what_it_finds():
    log = tried(method="exhaustive", prior=cost)
    assert list(map(cost, log)) == pytest.approx(sorted(map(cost, SPACE)))
    assert tried(method="random") == tried(lambda knobs: None, method="Random", prior=cost)


@pytest.mark.parametrize("failure", [None, math.nan, math.inf])
def test_nothing_is_best_when_everything_fails(failure):
    assert search(SPACE, lambda knobs: failure, trials=12) is None


@pytest.mark.parametrize(
    "space",
    [
        [{"n": 1}],
        [{} for _ in range(12)],
        [{"n": n, "block": [n % 3, 8], "hint": slice([n]), "big": 10**400 * n} for n in range(12)],
        [{"n": n - 6.5} | ({"extra": "x"} if n % 2 else {}) for n in range(12)],
        [{"n": n, "cap": (None, 4, math.inf)[n % 3], "on": n > 5} for n in np.arange(12)],
    ],
)
def test_any_knob_values_and_any_scores_will_do(space):
    scores = {id(knobs): abs(place - 7) - 2 for place, knobs in enumerate(space)}
    log = tried(
        lambda knobs: scores[id(knobs)], space, prior=[None, 0, -1] * 4 if space[1:] else None
    )
    assert sorted(map(id, log)) == sorted(scores)
    assert search(space, lambda knobs: scores[id(knobs)]) is space[min(7, len(space) - 1)]


def test_sizes_lie_evenly_by_doubling_and_names_equally_far_apart():
    space = KnobSpace(
        [{"n": n, "name": name, "fixed": 1} for n, name in zip((4, 16, 64), "abc", strict=True)]
    )
    points = space.points(np.arange(3))
    assert points[:, 0].tolist() == pytest.approx([0, 0.5, 1])
    assert math.dist(points[0, 1:], points[2, 1:]) == pytest.approx(1)
    assert (space.scales.tolist(), space.changes(0).tolist()) == ([0, 1, 1, 1], [0, 2, 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": []}, "no candidates"),
        ({"candidates": [3]}, "dict of knob values, not 3"),
        ({"trials": 0}, "trials is 0"),
        ({"batch": 1.5}, "batch is 1.5"),
        ({"seed": "x"}, "seed is 'x'"),
        ({"method": "grid"}, "unknown search 'grid'"),
        ({"prior": [1.0]}, "1 values for 1,536"),
        ({"measure": lambda knobs: False}, "measure gave False"),
        ({"prior": 3}, "prior is a function"),
        ({"measure": lambda knobs: "fast"}, "measure gave 'fast'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        search(**{"candidates": SPACE, "measure": cost} | arguments)


def test_importing_it_loads_neither_torch_nor_the_model():
    code = "import sys, cubek.autotune as a; a.search; print({'torch', 'sklearn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
