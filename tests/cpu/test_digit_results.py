"""The kernels that cut a bf16 input into integers, which must round none of it."""

import random
from dataclasses import replace

import pytest
import torch

from cubek import Blueprint, MatmulProblem, QuantizedWeight, Refusal
from cubek.autotune.measure.checker import Checker
from cubek.core.tiling import Size, TilingScheme
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import ISAS
from cubek.kernels.cpu.device import CpuDevice, probe
from cubek.kernels.cpu.panels import Panels
from cubek.kernels.layouts import reading
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.problem import GroupedProblem
from tests.cpu.packed_driver import built, fenced_launch

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]
VNNI, AVX2, WORDS = "avx512vnni", "avx2bytes", "avx2words"
TWO_CORES = {"workers": 2, "memory_gb_per_s": 20.0, "vector_tflops": 0.2, "l2_bytes": 2**20}
CAPABLE = {
    isa: CpuDevice(replace(probe(), features=features, **TWO_CORES))
    for isa, features in ((VNNI, ("avx512", VNNI, "avx2")), (AVX2, ("avx2",)), (WORDS, ("avx2",)))
}
TILES = {VNNI: Size(3, 32, 8), AVX2: Size(2, 16, 8), WORDS: Size(2, 24, 8)}

# The format, zero points, the instructions, and where it is decoded.
KINDS = [
    ("int4", False, VNNI, "registers"),
    ("int4", True, VNNI, "cache"),
    ("int8", False, VNNI, "cache"),
    ("int8", True, VNNI, "registers"),
    ("int4", False, AVX2, "cache"),
    ("int4", True, AVX2, "registers"),
    ("int4", False, WORDS, "registers"),
    ("int4", True, WORDS, "registers"),
    ("int8", False, WORDS, "registers"),
    ("int8", True, WORDS, "registers"),
]


def sketch(isa, decode="registers", partition=(2, 2, 16), shares=(1, 2), panel=16, op="matmul"):
    return Blueprint(
        op=op,
        strategy="cpu_packed" if op == "matmul" else f"cpu_{op}_packed",
        tiling=TilingScheme(TILES[isa], Size(*partition), Size(*shares, 1)),
        knobs={"isa": isa, "decode": decode, "fetch": 1, "panel": panel},
    )


@pytest.fixture(scope="module", params=KINDS, ids=lambda kind: "-".join(map(str, kind)))
def build(request, tmp_path_factory):
    format, zero_points, *form = request.param
    problem = MatmulProblem(1, 1, 1, "bf16", weight_format=format, zero_points=zero_points)
    return problem, form, built(problem, sketch(*form), tmp_path_factory.mktemp("digits"))


def test_any_sizes_and_blocks_pass_the_check_and_stay_inside_their_tensors(build):
    smallest, form, command = build
    draws = random.Random(str(smallest))
    for m, n, k in [(1, 1, 1), (4, 64, 128), (2, 33, 603), (14, 150, 77), (7, 17, 900)]:
        for group in (0, 128, 384):
            problem = replace(smallest, m=m, n=n, k=k, group_size=group)
            partition = (draws.randint(1, 3), draws.randint(1, 3), draws.choice((1, 16, 35, 48)))
            shares = (draws.randint(1, 2), draws.randint(1, 3))
            blueprint = sketch(*form, partition, shares, draws.choice((16, 32, 64)))
            layout = Panels(problem.weight_format, blueprint.knobs["panel"])
            launch = reading(layout, fenced_launch(command, problem, blueprint))
            assert Checker(problem, "cpu").check(launch).fault is None, (problem, blueprint)


def picked_out(build, x):
    """Through a weight whose every output takes one input, and zero times the others."""
    smallest, form, command = build
    (m, k), format = x.shape, smallest.weight_format
    zero = 3 if smallest.zero_points else 8 * (format == "int4")
    values = (torch.eye(k) + zero).to(torch.uint8 if format == "int4" else torch.int8)
    ones = torch.ones(k, k // 128)
    weight = QuantizedWeight(values, ones, ones * zero if smallest.zero_points else None, format)
    problem = replace(smallest, m=m, n=k, k=k, group_size=128)
    launch = fenced_launch(command, problem, sketch(*form, partition=(8, 2, 16)))
    return launch(x, weight.laid_out(Panels(format, 16)).values, None, None, out=x.clone())


@pytest.mark.parametrize("order", ["by size", "shuffled", "within 18 exponents"])
def test_every_finite_value_comes_through_exactly_whatever_its_neighbours(build, order):
    bits = torch.arange(0x7F80)
    noise = torch.rand(len(bits), generator=torch.Generator().manual_seed(0))
    keys = {"by size": bits, "shuffled": noise, "within 18 exponents": bits + noise * 18 * 128}
    sizes = bits[keys[order].argsort()].to(torch.int16).view(torch.bfloat16)
    x = torch.cat([sizes, -sizes]).view(-1, 256)
    assert torch.equal(picked_out(build, x), x)


def test_an_infinity_or_a_nan_spreads_as_it_does_in_floats(build):
    x = torch.randn(5, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0, 3], x[2, 130], x[3, 255] = torch.inf, -torch.inf, torch.nan
    expected = (x.float()[:, None] * torch.eye(256)).sum(-1).bfloat16()
    torch.testing.assert_close(picked_out(build, x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [2**23 - 2**16, -(2**23 - 2**16), -(2**15), 2**15 - 2**8, -128])
def test_the_largest_codes_by_the_largest_digits_overflow_no_sum(build, value):
    smallest, form, command = build
    format, x = smallest.weight_format, torch.full((2, 256), float(value)).bfloat16()
    x[:, ::128] = 2**22  # which sets the unit to 1
    code, dtype, zero = (15, torch.uint8, 8) if format == "int4" else (127, torch.int8, 0)
    ones = torch.ones(16, 2)
    zeros = ones * zero if smallest.zero_points else None
    weight = QuantizedWeight(torch.full((16, 256), code, dtype=dtype), ones, zeros, format)
    problem = replace(smallest, m=2, n=16, k=256, group_size=128)
    launch = fenced_launch(command, problem, sketch(*form))
    got = launch(x, weight.laid_out(Panels(format, 16)).values, None, None, out=x.new_empty(2, 16))
    assert torch.equal(got, (x.double().sum(1, True) * (code - zero)).bfloat16().expand(2, 16))


@pytest.mark.parametrize(
    ("kind", "sizes", "format", "isa", "decode"),
    [
        (MatmulProblem, (13, 80, 400), "int8", VNNI, "registers"),
        (GroupedProblem, (37, 48, 300, 5), "int4", VNNI, "cache"),
        (ExpertsProblem, (9, 272, 144, 5, 2), "int4", VNNI, "registers"),
        (ExpertsProblem, (9, 272, 144, 5, 2), "int4", AVX2, "registers"),
        (ExpertsProblem, (9, 288, 160, 5, 2), "mxfp4", WORDS, "registers"),
        (GroupedProblem, (37, 48, 300, 5), "int8", WORDS, "registers"),
        (ExpertsProblem, (9, 272, 144, 5, 2), "int8", WORDS, "registers"),
        (ExpertsProblem, (9, 272, 144, 5, 2), "int4", WORDS, "registers"),
    ],
)
def test_the_instruction_itself_passes_each_operations_check(kind, sizes, format, isa, decode):
    if ISAS[isa].feature not in probe().features:
        pytest.skip(f"this CPU has no {isa}")
    problem = kind(*sizes, "bf16", weight_format=format, group_size=128)
    blueprint = sketch(isa, decode, op=problem.op)
    launch = selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)
    assert Checker(problem, "cpu").check(launch).fault is None


@pytest.mark.parametrize("isa", CAPABLE)
@pytest.mark.parametrize(
    ("dtype", "format", "group", "takers"),
    [
        ("bf16", "int4", 128, {VNNI, AVX2, WORDS}),
        ("bf16", "int8", 0, {VNNI, WORDS}),
        ("bf16", "int8", 40, {WORDS}),
        ("fp32", "int8", 0, set()),
        ("bf16", "int4", 64, {WORDS}),
        ("bf16", "mxfp4", 32, {WORDS}),
        ("fp16", "int4", 128, set()),
        ("bf16", "fp8", 128, set()),
        ("bf16", "packed", 0, set()),
    ],
)
def test_it_is_offered_for_what_it_can_run_and_refuses_the_rest(isa, dtype, format, group, takers):
    problem = MatmulProblem(2, 512, 512, dtype, weight_format=format, group_size=group)
    isas = [each.knobs["isa"] for each in offered(isa, problem)]
    here = {VNNI} if isa == VNNI else {AVX2, WORDS}
    assert {*isas} & {*CAPABLE} == takers & here
    assert (isas[0] in CAPABLE) == bool(takers & here)
    if isa not in takers:
        formats = {VNNI: "int8 or int4", AVX2: "int4", WORDS: "int8 or int4 or mxfp4"}[isa]
        with pytest.raises(Refusal, match=f"bf16 by {formats},"):
            selection.force(CAPABLE[isa], problem, sketch(isa))


def test_words_take_no_stage():
    problem = MatmulProblem(2, 512, 512, "bf16", weight_format="int8")
    with pytest.raises(Refusal, match="in registers"):
        selection.force(CAPABLE[WORDS], problem, sketch(WORDS, "cache"))


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("rows", [2, 3, 4, 5, 6])
def test_a_small_batch_is_first_offered_a_tile_with_no_idle_row(format, rows):
    for dtype in ("bf16", "fp32"):
        first, *_ = offered(WORDS, MatmulProblem(rows, 2048, 2048, dtype, weight_format=format))
        assert rows % first.tiling.tile.m == 0


def test_zero_points_are_not_first_offered_a_tile_that_fills_the_registers():
    problem = MatmulProblem(4, 1536, 1024, weight_format="int4", group_size=128, zero_points=True)
    assert offered(WORDS, problem)[0].tiling.tile == Size(4, 16, 8)


@pytest.mark.parametrize("cols", [32, 48, 64])
def test_one_row_has_every_width_of_edge(cols, tmp_path):
    blueprint = replace(
        sketch(WORDS), tiling=TilingScheme(Size(1, cols, 8), Size(1, 1, 8), Size(1, 1, 1))
    )
    smallest = MatmulProblem(1, 1, 203, "bf16", weight_format="int8", group_size=40)
    command = built(smallest, blueprint, tmp_path)
    for n in range(cols - 3, 2 * cols, 8):
        problem = replace(smallest, n=n)
        launch = reading(Panels("int8", 16), fenced_launch(command, problem, blueprint))
        assert Checker(problem, "cpu").check(launch).fault is None, problem


def offered(isa, problem):
    return [each.blueprint for each in selection.offer(CAPABLE[isa], problem).candidates]


@pytest.mark.parametrize("isa", CAPABLE)
def test_no_dense_kernel_goes_by_its_name(isa):
    problem = MatmulProblem(8, 512, 512, "bf16")
    first, *_ = blueprints = offered(isa, problem)
    assert {each.knobs["isa"] for each in blueprints} == {*CAPABLE[isa].hardware.features} - {VNNI}
    with pytest.raises(Refusal, match="only an integer weight"):
        selection.force(CAPABLE[isa], problem, replace(first, knobs=first.knobs | {"isa": isa}))
