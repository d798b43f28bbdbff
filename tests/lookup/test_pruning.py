"""Keeping the few blueprints that lose least."""

import itertools
import random
import statistics
from dataclasses import replace

import pytest

from cubek import InputError, Table
from cubek.core.blueprint import VENDOR
from cubek.lookup.pruner import prune
from tests.lookup.made_up import ATOMIC, GPU, PROBLEM, VENDOR_US, blueprint, finalist, result


def table_of(*races, **flags):
    """A race gives each blueprint's time, by its depth."""
    entries = (
        result(replace(PROBLEM, m=100 + m), *(finalist(blueprint(d), us) for d, us in race.items()))
        for m, race in enumerate(races)
    )
    return Table([GPU], (replace(entry, **flags) for entry in entries))


def depths(table):
    return {f.blueprint.pipeline_depth for entry in table.entries for f in entry.finalists}


def test_one_that_is_second_everywhere_is_kept_before_any_winner():
    pruned = prune(table_of({1: 50, 3: 55}, {2: 50, 3: 55}), 1)
    assert depths(pruned.table) == {3}
    assert (pruned.geomean, pruned.worst) == pytest.approx((1.1, 1.1))


def test_with_room_for_the_winners_nothing_is_lost():
    pruned = prune(table_of({1: 50, 3: 55}, {2: 50, 3: 55}), 2)
    assert (depths(pruned.table), pruned.worst) == ({1, 2}, 1.0)


def test_the_first_choice_is_given_up_where_two_others_do_better():
    table = table_of({1: 50, 3: 55, 4: 99}, {2: 50, 3: 55}, {4: 97})
    assert depths(prune(table, 2).table) == {1, 2}


def test_a_problem_that_keeps_no_kernel_goes_to_the_vendor_or_where_that_is_barred_borrows():
    races, last = ({1: 50}, {1: 50}, {2: 80}), replace(PROBLEM, m=102)
    assert prune(table_of(*races), 1).table.lookup(last).blueprint == VENDOR
    barred = prune(table_of(*races, no_vendor=True), 1)
    hit = barred.table.lookup(last)
    assert (hit.blueprint, hit.match, barred.dropped) == (blueprint(1), "nearest", 1)


def test_a_pruned_tables_loss_is_still_against_the_best_that_was_found():
    pruned = prune(table_of({1: 50, 3: 55}, {2: 50, 3: 55}), 1).table
    assert Table.from_json(pruned.to_json()).loss[GPU.id].geomean == 1.1


def test_an_atomic_that_may_not_serve_takes_no_place():
    entries = [
        replace(e, finalists=(*e.finalists, finalist(ATOMIC, 1)))
        for e in table_of({1: 50}, {2: 60}).entries
    ]
    assert depths(prune(Table([GPU], entries), 1).table) == {1}


@pytest.mark.parametrize("seed", range(10))
def test_it_comes_within_two_percent_of_trying_every_set(seed):
    draws = random.Random(seed)
    races = [{d: draws.uniform(40, 95) for d in draws.sample(range(1, 11), 5)} for _ in range(25)]

    def loss(kept):
        return statistics.geometric_mean(
            min(race.get(depth, VENDOR_US) for depth in kept) / min(race.values()) for race in races
        )

    kept = depths(prune(table_of(*races), 3).table)
    assert len(kept) == 3
    assert loss(kept) <= 1.02 * min(map(loss, itertools.combinations(range(1, 11), 3)))


def test_no_kernels_is_bad_input():
    with pytest.raises(InputError, match="give 1 or more"):
        prune(table_of({1: 50}), 0)
