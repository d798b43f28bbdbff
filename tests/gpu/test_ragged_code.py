"""What grouped products and layers of experts compile to, and that code on its way to a call."""

from dataclasses import replace

import pytest

from benchmarks.gpu.code_faults import faults_of
from cubek.core.errors import Refusal
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.launches import plan_launches
from cubek.kernels.gpu.planning import triton_release
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.problem import GroupedProblem
from tests.gpu.ragged_blueprints import SMALL_LAYER, ragged

pytestmark = [pytest.mark.torch, pytest.mark.triton]

PRODUCT = GroupedProblem(4096, 1536, 2048, 128, "fp16")


def test_the_likeliest_blueprint_of_a_large_layer_is_clean_on_an_h100():
    problem, h100 = ExpertsProblem(4096, 2048, 768, 128, 8, "bf16"), find_device("h100")
    blueprint = selection.infer(h100, problem, "experts_auto")
    planned = plan_launches(h100.hardware, problem, blueprint, problem.geometry)
    assert faults_of(h100.hardware, planned) == {}
    listing = h100.inspect(problem, blueprint).listing
    assert listing.count(".entry") == 2 and "cp.async.bulk.tensor.3d" in listing


@pytest.mark.parametrize(
    ("problem", "block", "planes", "stays"),
    [
        (replace(PRODUCT, rows=32768), (64, 256, 64), 8, False),  # an empty walk would serialize it
        (replace(PRODUCT, rows=32768, pass_="weight_grad"), (128, 128, 32), 4, True),
    ],
    ids=str,
)
def test_large_stages_neither_stall_nor_spill(problem, block, planes, stays):
    h100 = find_device("h100")
    made = h100.inspect(problem, ragged(h100, problem, "pipelined", block, planes, stays))
    assert (made.spill_bytes, made.serialized) == (0, False)


@pytest.mark.parametrize(
    ("card", "problem", "instruction"),
    [
        ("a100", replace(PRODUCT, pass_="weight_grad"), "mma.sync"),
        ("mi300x", replace(PRODUCT, weight_format="int8"), "v_mfma"),
    ],
    ids=str,
)
def test_other_cards_use_their_tensor_cores(card, problem, instruction):
    device = find_device(card)
    compiled = device.inspect(problem, ragged(device, problem, "pipelined", (32, 32, 32)))
    assert instruction in compiled.listing and compiled.spill_bytes == 0


@pytest.mark.skipif(triton_release.is_at_least(triton_release.FENCES_COPIES), reason="it fences")
def test_gathered_rows_beside_boxes_are_held_to_their_fence():
    b200, problem = find_device("b200"), replace(SMALL_LAYER, hidden=256)
    with pytest.raises(Refusal, match="missing fence"):
        b200.inspect(problem, ragged(b200, problem, "tma", (128, 64, 64), 4, depth=3))
