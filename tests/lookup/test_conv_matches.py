"""Exact, nearest and default for a convolution."""

from dataclasses import replace

import pytest

from cubek import ConvProblem, Hit, Table
from cubek.core.blueprint import VENDORS
from tests.lookup.made_up import CONV, GPU, conv_result, mixed_table, result

DEFAULT = Hit(VENDORS["conv"], "default")


def table_of(*entries):
    return Table([GPU], entries)


def images(count):
    return replace(CONV, input=(count, *CONV.input[1:]))


def test_a_win_and_a_loss_both_match_exactly():
    won, lost = conv_result(), conv_result(images(9), 200.0)
    table = table_of(won, lost)
    assert table.lookup(CONV) == Hit(won.finalists[0].blueprint, "exact", won)
    assert table.lookup(images(9)) == Hit(VENDORS["conv"], "exact", lost)


def test_with_no_evidence_the_vendors_convolution_serves():
    assert Table().lookup(CONV) == DEFAULT
    assert table_of(result(CONV.gemm, no_vendor=True)).lookup(CONV) == DEFAULT
    assert table_of(conv_result()).lookup(CONV.gemm) == Hit(VENDORS["matmul"], "default")


@pytest.mark.parametrize(
    ("far", "near_far"),
    [
        ({"input": (32, 64, 56, 40)}, {"input": (20, 64, 56, 40)}),
        ({"input": (8, 64, 14, 40)}, {"input": (8, 64, 20, 40)}),
        ({"input": (8, 64, 56, 160)}, {"input": (8, 64, 56, 100)}),
        ({"weight": (512, 64, 3, 3)}, {"weight": (320, 64, 3, 3)}),
        (
            {"input": (8, 256, 56, 40), "weight": (128, 256, 3, 3)},
            {"input": (8, 160, 56, 40), "weight": (128, 160, 3, 3)},
        ),
    ],
    ids=["batch", "height", "width", "out channels", "in channels"],
)
def test_each_size_counts_towards_the_distance(far, near_far):
    here, there = conv_result(), conv_result(replace(CONV, **far))
    table = table_of(here, there)
    assert table.lookup(replace(CONV, **near_far)).entry == there
    hit = table.lookup(replace(CONV, input=(7, 64, 57, 41), padding=0))
    assert (hit.match, hit.entry) == ("nearest", here)


@pytest.mark.parametrize(
    "change",
    [
        *({"input": (33, 64, 56, 40)}, {"input": (8, 64, 13, 40)}, {"weight": (31, 64, 3, 3)}),
        *({"dtype": "bf16"}, {"precision": "tf32"}, {"epilogue": "bias"}, {"pass_": "data_grad"}),
        *({"layout": "contiguous"}, {"weight_layout": "contiguous"}, {"out_layout": "contiguous"}),
        *({"weight": (128, 64, 1, 9)}, {"stride": (1, 2)}, {"dilation": 2}),
        {"weight": (128, 32, 3, 3), "groups": 2},
    ],
    ids=str,
)
def test_nothing_is_borrowed_from_a_distant_or_different_convolution(change):
    tuned = replace(CONV, dtype="fp32")
    assert table_of(conv_result(tuned)).lookup(replace(tuned, **change)) == DEFAULT


def test_grouped_and_depthwise_convolutions_borrow_only_from_their_own_kind():
    def grouped(channels, each):
        return ConvProblem((8, channels, 14, 14), (channels, each, 3, 3), groups=channels // each)

    table = table_of(conv_result(grouped(64, 1)), conv_result(grouped(256, 2)))
    assert table.lookup(grouped(256, 1)).entry.problem == grouped(64, 1)
    assert table.lookup(grouped(64, 2)).entry.problem == grouped(256, 2)


def test_a_winner_that_cannot_run_the_call_is_passed_over():
    single = replace(CONV, weight=(128, 64, 1, 1), padding=0)
    farther = conv_result(replace(single, input=(16, 64, 56, 40)))
    table = table_of(conv_result(single, pointwise=True), farther)
    assert table.lookup(replace(single, input=(7, 64, 56, 40))).entry.problem == single
    assert table.lookup(replace(single, padding=1)).entry == farther
    assert table_of(conv_result(max_m=CONV.positions)).lookup(images(9)) == DEFAULT


def test_a_devices_matmuls_sort_before_its_convolutions():
    ops = [entry.problem.op for entry in mixed_table().entries if entry.device == GPU.id]
    assert ops == ["matmul"] * 4 + ["conv"] * 5
