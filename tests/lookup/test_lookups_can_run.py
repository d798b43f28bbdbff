"""Whatever a lookup returns can run that call on that device."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubek import ConvProblem, MatmulProblem, Table
from cubek.core.blueprint import Requirements
from cubek.core.routine import Candidate, gather, routines_of
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.ops.conv.gpu.routine import ROUTINES as GPU_CONV_ROUTINES
from cubek.ops.matmul.gpu import ROUTINES as GPU_ROUTINES
from tests.lookup.made_up import CPU, GPU, PROBLEM, blueprint, finalist, result

GPU_CONVS = GPU_CONV_ROUTINES.values()
SIZES = st.sampled_from([64, 65, 66, 68, 128, 200])
PROBLEMS = st.builds(
    MatmulProblem, SIZES, SIZES, SIZES, st.just("fp16"), align_bytes=st.sampled_from([16, 8, 2])
)
REQUIREMENTS = st.builds(
    Requirements,
    features=st.sampled_from([(), ("tma",), ("wgmma",)]),
    align_bytes=st.sampled_from([1, 4, 16]),
    shared_bytes=st.sampled_from([0, 100_000, 100_001]),
    threads=st.sampled_from([128, 1024, 2048]),
)


def needing(problem, requires, **fields):
    return result(problem, finalist(blueprint(requires=requires)), **fields)


@given(st.dictionaries(PROBLEMS, REQUIREMENTS, min_size=1, max_size=8), st.lists(PROBLEMS))
def test_every_blueprint_returned_fits_the_device_and_the_calls_alignment(tuned, unseen):
    def fits(requires, call):
        row_bytes = (2 * call.k, 2 * call.n, call.align_bytes)
        return (
            requires.shared_bytes <= GPU.shared_bytes
            and requires.threads <= GPU.max_threads_per_cube
            and set(requires.features) <= set(GPU.features)
            and all(size % requires.align_bytes == 0 for size in row_bytes)
        )

    table = Table([GPU], [needing(*item) for item in tuned.items()])
    for call in [*tuned, *unseen]:
        hit = table.lookup(call)
        assert fits(hit.blueprint.requires, call)
        # Every size is near enough to every other, so the vendor is the last resort.
        assert hit.blueprint.is_vendor != any(fits(needs, call) for needs in tuned.values())


def test_a_block_too_large_for_an_a100s_shared_memory_is_never_served_there():
    cards = [CATALOGUE["a100"], CATALOGUE["h100"]]
    large = Requirements(shared_bytes=196_608)
    table = Table(cards, [needing(PROBLEM, large, device=card.id) for card in cards])
    assert [table.lookup(PROBLEM, card.id).match for card in cards] == ["default", "exact"]


def test_a_misaligned_call_passes_over_a_nearer_winner_that_needs_alignment():
    farther = needing(replace(PROBLEM, m=512), Requirements())
    table = Table([GPU], [needing(PROBLEM, Requirements(align_bytes=16)), farther])
    assert table.lookup(replace(PROBLEM, k=1023)).entry == farther


@pytest.mark.parametrize(
    ("hardware", "routines", "fields"),
    [
        (CATALOGUE["h100"], GPU_ROUTINES.values(), {"dtype": "bf16", "b_layout": "col"}),
        (CATALOGUE["a100"], GPU_ROUTINES.values(), {"precision": "tf32"}),
        (CATALOGUE["mi300x"], GPU_ROUTINES.values(), {"dtype": "fp16", "a_layout": "col"}),
        (CPU, routines_of("cpu").values(), {"b_layout": "col"}),
        (CPU, routines_of("cpu").values(), {}),
    ],
    ids=["h100", "a100", "mi300x", "cpu-col", "cpu-row"],
)
def test_a_borrowed_blueprint_is_one_that_its_own_routine_accepts(hardware, routines, fields):
    routines = [each for each in routines if each.op == "matmul"]
    rng, by_name, matches = random.Random(0), {r.name: r for r in routines}, Counter()
    for sizes in ((256, 256, 512), (130, 255, 257)):
        tuned = MatmulProblem(*sizes, **fields)
        for offered in rng.sample(gather(routines, hardware, tuned).candidates, 30):
            entry = result(tuned, finalist(offered.blueprint), device=hardware.id, no_vendor=True)
            table = Table([hardware], [entry])
            for _ in range(8):
                call = MatmulProblem(
                    *rng.choices([1, 7, 64, 250, 1024, 4096, 2**20], k=3),
                    batch=rng.choice([1, 1, 3]),
                    align_bytes=rng.choice([4, 16, 16]),
                    **fields,
                )
                hit = table.lookup(call)
                matches[hit.match] += 1
                if not hit.blueprint.is_vendor:
                    forced = by_name[hit.blueprint.strategy].force(hardware, call, hit.blueprint)
                    assert isinstance(forced, Candidate), f"{hit.blueprint} on {call}: {forced}"
    assert matches["nearest"] > 200


def any_conv(rng, each_group, taps, fields):
    """One of a family: `each_group` input channels in a group, or all of them for None."""
    channels, outputs = rng.choices([4, 6, 64, 200], k=2)
    groups = channels // each_group if each_group else 1
    return ConvProblem(
        (rng.choice([1, 3, 256]), channels, *rng.choices([3, 7, 56, 1000], k=2)),
        (groups * rng.choice([1, 2]) if each_group else outputs, channels // groups, taps, taps),
        groups=groups,
        padding=rng.choice([0, 0, 1, 4]),
        **fields,
    )


@pytest.mark.parametrize(
    ("hardware", "routines", "fields"),
    [
        (CATALOGUE["h100"], GPU_CONVS, {"dtype": "fp16", "layout": "channels_last"}),
        (CATALOGUE["a100"], GPU_CONVS, {"precision": "tf32", "pass_": "weight_grad"}),
        (CATALOGUE["mi300x"], GPU_CONVS, {"pass_": "data_grad", "stride": 2}),
        (CPU, routines_of("cpu").values(), {}),
        (CPU, routines_of("cpu").values(), {"layout": "channels_last"}),
    ],
    ids=["h100", "a100", "mi300x", "cpu", "cpu-last"],
)
def test_a_borrowed_conv_blueprint_is_one_that_its_own_routine_accepts(hardware, routines, fields):
    by_name = {routine.name: routine for routine in routines if routine.op == "conv"}
    rng, matches = random.Random(0), Counter()
    for family in ((None, 1), (None, 3), (1, 3), (2, 3)):
        tuned = any_conv(rng, *family, fields)
        for offered in rng.choices(gather(by_name.values(), hardware, tuned).candidates, k=10):
            entry = result(tuned, finalist(offered.blueprint), device=hardware.id, no_vendor=True)
            table = Table([hardware], [entry])
            for call in (any_conv(rng, *family, fields) for _ in range(8)):
                hit = table.lookup(call)
                matches[hit.match] += 1
                if not hit.blueprint.is_vendor:
                    forced = by_name[hit.blueprint.strategy].force(hardware, call, hit.blueprint)
                    assert isinstance(forced, Candidate), f"{hit.blueprint} on {call}: {forced}"
    assert matches["nearest"] > 100
