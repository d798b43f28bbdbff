"""Quantized weights and block scales on a GPU: results, refusals and what they compile to."""

from dataclasses import replace

import pytest
import torch

import cubek
from cubek import MatmulProblem
from cubek.autotune.measure.checker import Checker
from cubek.core.blueprint import Schedule
from cubek.core.errors import Refusal
from cubek.core.types import WEIGHT_TYPES
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.device import InterpreterDevice, StandInDevice
from cubek.kernels.gpu.words import Words
from cubek.kernels.layouts import Weight, arranged, dequantized, layout_of
from tests.gpu.blueprints import sized
from tests.gpu.machine_code import H100, compiled, machine_code, opcodes

pytestmark = [pytest.mark.torch, pytest.mark.triton, pytest.mark.usefixtures("one_torch_thread")]

PIPELINED, TMA = "matmul_pipelined", "matmul_double_tma_cmma"
SPECIALIZED, GEMV = "matmul_specialized_tma_cmma", "vecmat_plane_parallel"
FEW_ROWS = {"block": (16, 32, 32)}
SWAPPED = {"block": (16, 64, 64), "knobs": {"swapped": True}}
TEAMS = {"block": (16, 128, 64), "planes": 8, "knobs": {"swapped": True}}
STREAM = {"schedule": Schedule.STREAM_K}


def layer(format, group=0, dtype="bf16", shape=(18, 70, 200), **fields):
    return MatmulProblem(*shape, dtype, weight_format=format, group_size=group, **fields)


def in_blocks(shape=(70, 136, 272), **fields):
    return MatmulProblem(*shape, "fp8", scaling="block", **{"b_layout": "col"} | fields)


def launch_of(device, problem, strategy, settings):
    device.hardware = replace(device.hardware, workers=3)
    if settings is None:
        blueprint = selection.infer(device, problem, strategy)
    else:
        blueprint = sized(device, problem, strategy, **settings)
    return selection.prepare(device, problem, blueprint, problem.geometry)


def every_code(format):
    codes = torch.arange(1 << WEIGHT_TYPES[format].bits).byte()
    codes = codes[codes & 127 != 127] if format == "fp8" else codes  # NaN
    return codes.view(getattr(torch, WEIGHT_TYPES[format].torch_name))


@pytest.mark.parametrize(
    ("problem", "strategy", "settings"),
    [
        (layer("int4", 64, zero_points=True, epilogue="bias_silu"), PIPELINED, FEW_ROWS),
        (layer("int4", 96, "fp16", (3, 33, 201)), PIPELINED, FEW_ROWS | {"split_k": 3}),
        (layer("int8", epilogue="bias"), PIPELINED, SWAPPED | {"split_k": 2, "atomic": True}),
        (
            layer("int4", 0, "fp32", (3, 7, 70)),
            PIPELINED,
            FEW_ROWS | {"split_k": 2, "atomic": True},
        ),
        (layer("int8", shape=(3, 7, 1)), PIPELINED, None),
        (layer("mxfp4", 32, "fp32", (5, 20, 75)), PIPELINED, FEW_ROWS),
        (layer("fp8", 64, "fp32", precision="tf32"), TMA, SWAPPED),
        (layer("int8", 0, "fp16", zero_points=True), TMA, SWAPPED | STREAM),
        (layer("int4", 128, zero_points=True, shape=(5, 136, 576)), SPECIALIZED, TEAMS | STREAM),
        (layer("fp8", 0, "fp16"), SPECIALIZED, SWAPPED | {"split_k": 2, "in_launch": True}),
        (layer("int4", 32, "fp32", (5, 20, 75), zero_points=True), "matmul_double_unit", FEW_ROWS),
        (layer("int4", 96, shape=(1, 5, 1100), zero_points=True), GEMV, None),
        (layer("int8", 48, "fp32", (2, 5, 300)), "matmul_double_vecmat", None),
        (layer("mxfp4", 0, "fp16", (1, 5, 70)), "matmul_simple_vecmat", None),
        (in_blocks(b_layout="row"), PIPELINED, {"block": (32, 64, 64), "split_k": 2}),
        (in_blocks(epilogue="bias"), TMA, {"block": (64, 128, 128)}),
        (in_blocks((9, 136, 272)), TMA, SWAPPED),
        (in_blocks(), SPECIALIZED, {"block": (128, 128, 128), "planes": 8} | STREAM),
        (in_blocks((9, 200, 272)), SPECIALIZED, TEAMS | {"split_k": 2}),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_each_form_is_right_on_ragged_sizes(problem, strategy, settings):
    launch = launch_of(InterpreterDevice(), problem, strategy, settings)
    assert Checker(problem, "cpu").check(launch).fault is None


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("format", "strategy"),
    [*((each, PIPELINED) for each in WEIGHT_TYPES), ("int4", SPECIALIZED), ("int8", SPECIALIZED)],
)
def test_every_code_is_decoded_exactly_in_every_place(format, strategy, dtype):
    codes = every_code(format)
    values = codes[(torch.arange(len(codes))[:, None] + torch.arange(32)) % len(codes)]
    weight = Weight(values, torch.ones(len(codes), 1))
    problem = layer(format, 0, dtype, (32, len(codes), 32))
    settings = {"block": (32, 128, 32)} if strategy == PIPELINED else SWAPPED
    launch = launch_of(InterpreterDevice(), problem, strategy, settings)
    x = torch.eye(32, dtype=getattr(torch, problem.in_type.torch_name))
    operands = arranged(layout_of(launch), (x, values.t(), None, None, weight.scales, None))
    assert torch.equal(launch(*operands).float().t(), dequantized(weight, format, 0, torch.float32))


@pytest.mark.parametrize("format", WEIGHT_TYPES)
def test_any_rows_of_a_packed_weight_come_back(format):
    torch.manual_seed(0)
    codes = every_code(format)
    weight = Weight(codes[torch.randint(len(codes), (259, 45))], *torch.rand(2, 259, 2))
    found = Words(format).unpack(Words(format).pack(weight), 256, 259, 45)
    for got, whole in zip(found, weight, strict=True):
        assert got.dtype == whole.dtype
        assert torch.equal(got.float(), whole[256:].float())


def test_a_really_compiled_kernel_is_given_what_it_was_promised():
    problem = layer("int4", 128, zero_points=True, shape=(5, 70, 200))
    launch = launch_of(StandInDevice(), problem, SPECIALIZED, SWAPPED)
    assert Checker(problem, "cpu").check(launch).fault is None


def test_the_public_call_lays_a_weight_out_for_the_kernel():
    torch.manual_seed(0)
    values = torch.randint(16, (40, 72), dtype=torch.uint8)
    weight = cubek.QuantizedWeight(values, *torch.rand(2, 40, 3), block=(1, 32))
    x, dense = torch.randn(2, 3, 72), weight.dequantize()
    cubek.use(cubek.Table(), device="interpreter")
    got = cubek.linear(x, weight, strategy=PIPELINED)
    torch.testing.assert_close(got, x @ dense.T, rtol=0, atol=1e-4)
    assert torch.equal(weight.dequantize(), dense)


def test_a_bundle_holds_the_kernel_under_its_name():
    problem = layer("int4", 128, zero_points=True, shape=(5, 70, 200))
    blueprint = sized(H100, problem, SPECIALIZED, **SWAPPED)
    contents = H100.package([(problem, blueprint)], pytest.fail)
    (variant,) = H100.code_key(problem, blueprint, problem.geometry)
    assert contents[variant.name][".cubin"] == compiled(problem, blueprint).kernel


@pytest.mark.parametrize(
    ("card", "problem", "strategy", "reason"),
    [
        ("h100", layer("packed"), PIPELINED, "none is packed"),
        ("h100", layer("int4", 16), PIPELINED, "int4 groups must be multiples of 32"),
        ("h100", layer("int8", 24), GEMV, "int8 groups must be multiples of 16"),
        ("h100", layer("mxfp4", 32), SPECIALIZED, "mxfp4 groups are multiples of 64"),
        ("h100", layer("int8"), "matmul_double_async_cyclic_mma", "only specialized TMA"),
        ("h100", layer("int8"), "matmul_naive", "lanes that lie along K"),
        ("b200", layer("int8"), SPECIALIZED, "around wgmma, not tcgen05"),
        ("b200", in_blocks(), SPECIALIZED, "around wgmma, not tcgen05"),
        ("a100", in_blocks(), PIPELINED, "needs fp8"),
    ],
)
def test_what_a_form_cannot_take_is_refused_with_the_reason(card, problem, strategy, reason):
    with pytest.raises(Refusal, match=reason):
        selection.infer(find_device(card), problem, strategy)


@pytest.mark.parametrize(
    ("made_for", "settings", "forced_on", "reason"),
    [
        (layer("int4", 128), SWAPPED, layer("int4", 96), "would span two scales"),
        (layer("int8"), {"block": (16, 32, 16)}, layer("int4"), "32 codes at a time"),
        (layer(""), {"block": (64, 64, 64)}, layer("int4"), "must be swapped"),
        (replace(in_blocks(), scaling="row"), {"block": (64, 64, 256)}, in_blocks(), "128 deep"),
        (replace(in_blocks(), scaling="row"), {"block": (64, 256, 64)}, in_blocks(), "128 wide"),
    ],
)
def test_a_forced_block_must_suit_the_format(made_for, settings, forced_on, reason):
    with pytest.raises(Refusal, match=reason):
        selection.force(H100, forced_on, sized(H100, made_for, PIPELINED, **settings))


def test_tma_stores_no_rows_that_are_too_short_to_swizzle():
    with pytest.raises(Refusal, match="rows to hold 32 bytes"):
        sized(H100, in_blocks(), SPECIALIZED, (64, 16, 64), 8, tma_store=True)


def test_estimates_follow_the_bytes_of_the_weight():
    problems = (
        layer(name, shape=(16, 28672, 4096), b_layout="col") for name in ("int4", "int8", "")
    )
    nibbles, whole, halves = (
        selection.offer(H100, p, TMA).candidates[0].estimate_us for p in problems
    )
    assert 1.3 * nibbles < whole < halves / 1.5


def test_fingerprints_and_code_keys_tell_formats_apart_but_not_rows():
    first = layer("int4", 64)
    others = (layer("int4", 128), layer("mxfp4", 64), replace(first, zero_points=True))
    blueprint = sized(H100, first, PIPELINED, **SWAPPED)
    prints = {selection.fingerprint(H100, each, blueprint) for each in (first, *others)}
    assert len(prints - {""}) == 4
    problems = (first, replace(first, m=3), *others)
    assert len({H100.code_key(each, blueprint, each.geometry) for each in problems}) == 4


@pytest.mark.parametrize(
    ("strategy", "settings"), [(PIPELINED, FEW_ROWS), (TMA, SWAPPED), (SPECIALIZED, SWAPPED)]
)
def test_codes_reach_the_tensor_cores_unconverted_and_in_registers(strategy, settings):
    problem = layer("int4", 128, shape=(16, 256, 576))
    kernel = compiled(problem, sized(H100, problem, strategy, depth=3, **settings))
    walk = kernel.asm["ttgir"].partition("tt.join")[2].partition("scf.yield")[0]
    assert "dot " in walk
    assert "local_alloc" not in walk
    assert not {"I2F", "I2FP"} & opcodes(each for each in machine_code(kernel) if ".RP" not in each)


@pytest.mark.parametrize(
    ("card", "problem"),
    [
        ("a100", layer("fp8", shape=(16, 256, 576))),
        ("l40s", in_blocks((16, 256, 272))),
        ("b200", layer("mxfp4", 32, shape=(16, 256, 576))),
        ("mi300x", layer("int4", 128, "fp16", (16, 256, 576), zero_points=True)),
    ],
    ids=str,
)
def test_other_cards_compile_them_within_what_was_planned(card, problem):
    device = find_device(card)
    blueprint = selection.infer(device, problem, PIPELINED)
    made = device.inspect(problem, blueprint)
    assert not made.spill_bytes
    assert made.shared_bytes <= blueprint.requires.shared_bytes
