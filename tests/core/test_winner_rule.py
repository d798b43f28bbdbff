"""The vendor serves unless one of ours wins by more than the noise."""

import math
from itertools import permutations

import pytest

from cubek import InputError
from cubek.core.blueprint import VENDOR
from cubek.core.result import Finalist, Timing
from cubek.ops.user.problem import KernelProblem
from tests.lookup.made_up import ATOMIC, PROBLEM, blueprint, finalist, result

OURS = blueprint()


def winner(*finalists, captured=False, **fields):
    return result(PROBLEM, *finalists, **fields).winner(captured=captured).blueprint


@pytest.mark.parametrize(
    ("time_us", "spread_us", "vendor_spread_us", "expected"),
    [
        (97.9, 0, 0, OURS),
        (98.0, 0, 0, VENDOR),
        (100.0, 0, 0, VENDOR),
        (150.0, 0, 0, VENDOR),
        (94.9, 3, 4, OURS),
        (95.0, 3, 4, VENDOR),
        (80.0, 25, 0, VENDOR),
        (80.0, 0, 25, VENDOR),
    ],
)
def test_a_win_must_pass_two_percent_and_both_spreads(
    time_us, spread_us, vendor_spread_us, expected
):
    vendor = Timing(100.0, vendor_spread_us)
    assert winner(finalist(OURS, time_us, spread_us), vendor=vendor, captured=True) == expected


def test_an_eager_win_must_also_repay_our_own_call():
    assert [winner(finalist(OURS, us)) for us in (94.9, 95.0)] == [OURS, VENDOR]
    small = {"vendor": Timing(4.0, 0.0)}
    assert winner(finalist(OURS, 2.0), **small) == VENDOR
    assert winner(finalist(OURS, 2.0), **small, captured=True) == OURS
    users = result(KernelProblem("softmax", ("n",), (8,), ()), finalist(OURS, 2.0), **small)
    assert users.winner().blueprint == OURS


def test_host_cost_counts_only_outside_capture():
    slow_to_launch = finalist(OURS, 90.0, host_us=20.0)
    assert winner(slow_to_launch) == VENDOR
    assert winner(slow_to_launch, captured=True) == OURS
    assert winner(slow_to_launch, vendor=Timing(100.0, 0.0, host_us=20.0)) == OURS


def test_host_cost_also_ranks_our_own_kernels():
    ours = (finalist(blueprint(2), 50.0, host_us=20.0), finalist(blueprint(3), 60.0, host_us=5.0))
    assert winner(*ours) == blueprint(3)
    assert winner(*ours, captured=True) == blueprint(2)


def test_a_contended_race_promotes_nothing_but_keeps_our_best():
    race = result(contended=True)
    assert race.winner() == Finalist(VENDOR, race.vendor)
    assert race.own().blueprint == OURS


def test_no_vendor_lets_a_slower_kernel_win():
    slower = finalist(OURS, 500.0)
    assert winner(slower, no_vendor=True) == OURS
    assert winner(slower, no_vendor=True, contended=True) == OURS


@pytest.mark.parametrize("no_vendor", [False, True])
def test_the_vendor_serves_where_none_of_ours_ran(no_vendor):
    race = result(finalists=(), no_vendor=no_vendor)
    assert race.own() is None
    assert race.winner().blueprint == VENDOR


def test_atomics_win_only_where_the_sweep_allowed_them():
    ours = (finalist(ATOMIC, 10.0), finalist(OURS, 50.0))
    assert winner(*ours) == OURS
    assert winner(*ours, allow_atomics=True) == ATOMIC


def test_near_ties_break_one_way_whatever_the_order_or_the_jitter():
    winners = {
        winner(*map(finalist, map(blueprint, depths), times))
        for depths in permutations((2, 3, 4))
        for times in permutations((50.0, 50.2, 50.4))
    }
    assert winners == {blueprint(2)}


def test_a_lead_beyond_the_tie_band_decides():
    assert winner(finalist(blueprint(2), 50.6), finalist(blueprint(4), 50.0)) == blueprint(4)


def test_a_tie_goes_to_the_kernel_without_atomics():
    assert winner(finalist(ATOMIC, 50.0), finalist(OURS, 50.4), allow_atomics=True) == OURS


@pytest.mark.parametrize(
    "times", [(0, 0), (-1, 0), (1, -1), (1, 0, -1), (math.nan, 0), (math.inf, 0), (1, 0, math.nan)]
)
def test_an_impossible_time_is_rejected(times):
    with pytest.raises(InputError):
        Timing(*times)
