"""What a miss is lent, how its neighbours are found, and what the table says that it loses."""

import json
import math
import random
from dataclasses import replace

import pytest

from cubek import Table
from cubek.core.blueprint import VENDOR
from cubek.core.result import Timing
from cubek.core.tiling import Size, TilingScheme
from cubek.lookup import borrowing, kd_tree
from cubek.lookup.borrowing import Loss
from cubek.lookup.kd_tree import KdTree
from tests.lookup.made_up import CPU, CPU_BLUEPRINT, GPU, PROBLEM, blueprint, finalist, result

A, B = blueprint(2), blueprint(4)


def raced(m, a_us, b_us, **sizes):
    return result(replace(PROBLEM, m=m, **sizes), finalist(A, a_us), finalist(B, b_us))


def lent(entries, m, **sizes):
    return Table([GPU], entries).lookup(replace(PROBLEM, m=m, **sizes))


def test_a_blueprint_that_is_good_all_around_is_preferred_to_the_nearest_winner():
    entries = [raced(256, 50, 51), raced(512, 90, 50), raced(128, 90, 50)]
    hit = lent(entries, 300)
    assert (hit.blueprint, hit.match, hit.entry) == (B, "nearest", entries[1])
    assert hit.sources == tuple(entries)


def test_on_a_gpu_a_neighbour_with_the_same_alignment_counts_for_more_than_a_nearer_one():
    entries = [raced(256, 50, 70, k=1024), raced(256, 70, 50, k=3001)]
    assert lent(entries, 256, k=1025).blueprint == B
    assert lent(entries, 256, k=3000).blueprint == A


@pytest.mark.parametrize(("m", "rows"), [(35, 7), (36, 6), (48, 6), (49, 7)])
def test_of_two_that_tie_the_one_whose_tiles_fit_the_new_shape_is_lent(m, rows):
    def tile(rows):
        tiling = TilingScheme(Size(rows, 16, 1), Size(8, 8, 256), Size(1, 1, 1))
        return replace(CPU_BLUEPRINT, tiling=tiling)

    problem = replace(PROBLEM, dtype="fp32", out_dtype="fp32")
    entries = [
        result(replace(problem, m=size), finalist(tile(won), 50), finalist(tile(lost), 50.6))
        for size, won, lost in ((42, 6, 7), (84, 7, 6))
    ]
    table = Table([CPU], (replace(entry, device=CPU.id) for entry in entries))
    assert table.lookup(replace(problem, m=m)).blueprint == tile(rows)


def test_the_vendor_serves_near_its_own_win_however_many_farther_ones_we_won():
    entries = [raced(m, 80, 99) for m in (64, 96, 128, 512, 768, 1024)] + [raced(256, 105, 130)]
    assert lent(entries, 257).blueprint == VENDOR
    assert lent(entries, 600).blueprint == A


def test_a_slight_win_is_lent_nearby_but_not_far_away():
    slight = replace(raced(256, 960, 990), vendor=Timing(1000.0, 0.0))
    assert [lent([slight], m).blueprint for m in (260, 1000)] == [A, VENDOR]


def test_a_lead_in_a_contended_race_is_no_evidence_for_us():
    entries = [replace(raced(256, 10, 99), contended=True), raced(900, 90, 99)]
    assert lent(entries, 257).blueprint == VENDOR


@pytest.mark.parametrize("seed", range(5))
def test_the_tree_finds_what_a_scan_would(seed):
    draws = random.Random(seed)
    points = [(draws.random(), draws.randrange(3), 0.0, draws.gauss(0, 5)) for _ in range(500)]
    target = (draws.random(), 0.5, 2.0, draws.gauss(0, 5))
    scanned = sorted((math.dist(target, point), index) for index, point in enumerate(points))
    assert list(KdTree(points).nearest(target, max_leaves=500)) == scanned


@pytest.mark.parametrize(("n", "match"), [(520, "nearest"), (2**30, "default")])
def test_a_miss_in_a_large_table_looks_at_few_entries(monkeypatch, n, match):
    table = Table([GPU], (raced(m, 50, 60) for m in range(1, 8001)))
    seen, distance = [], math.dist
    monkeypatch.setattr(kd_tree.math, "dist", lambda *ends: seen.append(1) or distance(*ends))
    hit = table.lookup(replace(PROBLEM, m=4000, n=n))
    assert hit.match == match
    assert len(seen) < 800
    assert all(abs(entry.problem.m - 4000) <= borrowing.NEIGHBOURS for entry in hit.sources)


def test_the_loss_counts_what_was_measured_apart_from_what_was_not():
    only_a = result(replace(PROBLEM, m=16384), finalist(A))
    only_b = result(replace(PROBLEM, m=32768), finalist(B))
    table = Table([GPU], [raced(128, 50, 55), raced(256, 72, 50), raced(1, 50, 60), only_a, only_b])
    loss = Loss(geomean=1.2586, worst=1.44, measured=2, unmeasured=2, isolated=1)
    assert table.loss == {GPU.id: loss}
    written = json.loads(json.dumps(table.to_json()))
    assert written["loss"][GPU.id] == vars(loss)
    assert Table.from_json(written).loss == table.loss
