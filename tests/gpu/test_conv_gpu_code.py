"""Each convolution strategy compiles to code of its own, with what its name promises."""

import re
from dataclasses import replace

import pytest

from cubek import ConvProblem
from cubek.core.routine import Candidate
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import audit, compiler
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.kernels.gpu.launches import plan_launches
from cubek.ops.conv.gpu.routine import ROUTINES as GPU_CONV_ROUTINES
from cubek.workloads.sources import read_source
from tests.gpu.conv_cases import sized
from tests.gpu.cubek_names import CONVOLUTIONS
from tests.gpu.machine_code import (
    H100,
    WATCHED,
    at_one_tiling,
    binary,
    compiled,
    machine_code,
    opcodes,
    promised_opcodes,
)

pytestmark = pytest.mark.triton

LAYER = ConvProblem((8, 64, 28, 28), (128, 64, 3, 3), "fp16", padding=1, layout="channels_last")


def launches(problem, blueprint):
    return plan_launches(H100.hardware, problem, blueprint, problem.geometry)


@pytest.fixture
def every_strategy():
    return at_one_tiling(sized, LAYER, *CONVOLUTIONS)


@pytest.mark.parametrize("strategy", CONVOLUTIONS)
def test_a_convolutions_code_has_what_its_name_promises_and_nothing_it_rules_out(
    every_strategy, strategy
):
    blueprint, kernel, code = every_strategy[strategy]
    assert opcodes(code) & WATCHED == promised_opcodes(strategy)
    assert 32 * kernel.metadata.num_warps == blueprint.requires.threads
    assert kernel.metadata.shared <= blueprint.requires.shared_bytes
    H100.build(LAYER, blueprint)  # and it shows no trap


def test_no_two_of_the_eighteen_are_the_same_machine_code(every_strategy):
    assert len({binary(kernel) for _, kernel, _ in every_strategy.values()}) == 18


def test_ieee_fp32_stays_off_the_tensor_cores():
    problem = replace(LAYER, dtype="fp32")
    code = machine_code(compiled(problem, sized(H100, problem, "conv_unit", (64, 64, 16))))
    assert opcodes(code) & WATCHED == {"LDG"}


@pytest.mark.parametrize(
    ("card", "pass_", "instruction"),
    [
        ("a100", "data_grad", "mma"),
        ("b200", "weight_grad", "tcgen05"),
        ("mi300x", "forward", "mma"),
    ],
)
def test_other_cards_convolve_on_their_tensor_cores(card, pass_, instruction):
    device, problem = find_device(card), replace(LAYER, stride=2, pass_=pass_)
    blueprint = sized(device, problem, "conv_pipelined", (64, 64, 32))
    made = device.inspect(problem, blueprint)
    assert instruction in audit.marks(made.listing)
    assert made.shared_bytes <= blueprint.requires.shared_bytes


@pytest.mark.parametrize("card", CATALOGUE)
def test_every_card_has_a_tensor_core_candidate_for_each_layer_of_resnet(card):
    layers = [work.problem for work in read_source("resnet50") if work.problem.op == "conv"]
    assert len(layers) == 23
    for layer in layers:
        found = GPU_CONV_ROUTINES["conv_pipelined"].survey(
            find_device(card).hardware, replace(layer, dtype="fp16")
        )
        assert any(isinstance(c, Candidate) and c.blueprint.tiling.tile.k == 16 for c in found)


def test_no_copy_is_larger_than_its_operand_and_channels_last_needs_none():
    blueprint = sized(H100, LAYER, "conv_pipelined")
    assert [each.repack for each in launches(LAYER, blueprint).inputs] == [None, None]
    contiguous = replace(LAYER, layout="contiguous")
    copies = [each.repack.elements for each in launches(contiguous, blueprint).inputs]
    assert copies == [operand.elements for operand in contiguous.pass_tensors[:2]]


def test_images_of_any_size_share_a_few_compiles():
    blueprint = sized(H100, LAYER, "conv_pipelined")
    sizes = [(batch, 64, side, side + 3) for batch in (1, 7, 32) for side in range(5, 90)]
    variants = {launches(replace(LAYER, input=size), blueprint).multiply.variant for size in sizes}
    assert len(variants) <= 3


def test_lanes_run_along_the_pixels_of_a_contiguous_tensor_with_an_odd_number_of_them():
    problem = ConvProblem((2, 64, 15, 15), (64, 1, 3, 3), "fp16", padding=1, groups=64)
    blueprint = sized(H100, problem, "conv_depthwise", (128, 8, 9))
    dense = replace(LAYER, input=(2, 32, 15, 15), weight=(32, 32, 3, 3), layout="contiguous")
    repack = launches(dense, sized(H100, dense, "conv_pipelined")).inputs[0].repack
    for variant in (launches(problem, blueprint).multiply.variant, repack.step.variant):
        ttgir = compiler.compile_variant(H100.hardware, variant).asm["ttgir"]
        *shape, layout = re.search(r"tt\.load.*<(\d+)x(\d+)x!tt.ptr<f16>, (#\w+)>", ttgir).groups()
        fastest = re.search(rf"{layout} = .*order = \[(\d)", ttgir)[1]
        assert shape[int(fastest)] == "128"
