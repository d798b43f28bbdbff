"""bf16 and fp16 on the CPU: fp32 sums, one rounding, and nothing touched past an edge."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cubek
from cubek.core.errors import Cause, Refusal
from cubek.core.fields import EPILOGUES
from cubek.core.tiling import Level, Size
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import ISAS, Library
from cubek.kernels.cpu.device import CpuDevice, probe
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.ops.conv.cpu import ROUTINES
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.cpu import CpuGemm
from cubek.ops.matmul.problem import MatmulProblem
from tests.cpu.conv_cases import assert_convolves, cases_for, operands_of, small_tiles
from tests.cpu.gemm_cases import (
    Case,
    assert_finishes,
    blueprint_of,
    cases,
    first_tile,
    needs_vectors,
)
from tests.cpu.gemm_driver import Driver, compiler_for

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]

FORMS = ("along_n", "along_k", "across_channels", "across_positions")
PAIRS = ("avx512", "avx512bf16", "avx2")


def built(request, tmp_path_factory, strategy):
    isa, form, dtype = request.param.split()
    tile = small_tiles([isa])[FORMS.index(form)]
    strategy = "cpu_depthwise" if form.startswith("across") else strategy
    return Driver(tile, tmp_path_factory.mktemp("driver"), strategy, fused=True, dtype=dtype)


# A build takes a second, so these are every conversion and every form, but not every pairing.
@pytest.fixture(
    scope="module",
    params=[
        *("avx512 along_k bf16", "avx2 along_n fp16", "neon along_k fp16"),
        *("avx512bf16 along_n bf16", "avx512bf16 along_k bf16"),
    ],
)
def gemm(request, tmp_path_factory):
    return built(request, tmp_path_factory, "cpu_gemm")


@pytest.fixture(
    scope="module",
    params=["avx2 along_k bf16", "avx512 across_channels fp16", "neon across_positions bf16"],
)
def conv(request, tmp_path_factory):
    return built(request, tmp_path_factory, "cpu_conv")


def dense_case(driver, m, n, k, *, epilogue="none", **settings):
    """A linear layer, with B in place where the tile can read it so."""
    problem = MatmulProblem(m, n, k, driver.dtype, b_layout="col", epilogue=epilogue)
    pack = "a" if problem.b_layout == driver.tile.b_layout == "col" else "ab"
    return Case(problem, blueprint_of(driver.tile, pack=pack, **settings), problem.geometry)


def assert_right(driver, case, threads=1):
    """Sums of these integers are exact in fp32, and far from it in 16 bits. Returns the scratch."""
    (a, b), problem = case.operands(), case.problem
    bias = (torch.arange(problem.n) % 37 / 8).to(a.dtype) if problem.has_bias else None
    sums = (a.double() @ b.double() + (0 if bias is None else bias)).view(case.geometry.out_shape)
    for answer in driver.run(case, a, b, bias, threads=threads):
        assert answer.status == 0
        assert_finishes(answer.out, sums, problem, case.blueprint)
    return answer.scratch_bytes


@settings(max_examples=20)
@given(data=st.data(), epilogue=st.sampled_from(EPILOGUES))
def test_any_product_is_rounded_once_and_stays_inside_its_buffers(gemm, data, epilogue):
    case = data.draw(cases(gemm.tile, dtype=gemm.dtype))
    assert_right(gemm, replace(case, problem=replace(case.problem, epilogue=epilogue)))


@pytest.mark.parametrize("depth", [96, 256], ids=["blocks", "one_block"])
def test_scratch_holds_neither_the_weight_nor_the_result(gemm, depth):
    partition = Size(16, 2, depth // gemm.tile.size.k)
    case = dense_case(gemm, 21, 4099, 167, epilogue="bias", partition=partition)
    assert assert_right(gemm, case) < 21 * 4099 * (2 if depth < 167 else 1)


def test_threads_that_join_a_share_add_to_the_same_sums(gemm):
    if gemm.tile.isa.name == "neon":
        pytest.skip("its build has no threads")
    # The first two shares are empty, so their threads come to help.
    partition = Size(100, 1, 64 // gemm.tile.size.k)
    lanes, shares = gemm.tile.isa.lanes, Size(1, 3, 1)
    assert_right(gemm, dense_case(gemm, 1001, lanes, 2001, partition=partition, shares=shares), 3)


def test_every_value_is_rounded_as_torch_rounds_it(gemm):
    """To each is added a little less than half its last place, just half, and a little more."""
    dtype = TORCH_DTYPES[gemm.dtype]
    values = torch.arange(-(2**15), 2**15, 7 if gemm.tile.isa.name == "neon" else 1).short()
    values, largest = values.view(dtype), torch.finfo(dtype).max
    if gemm.tile.isa.bf16_dot:  # the instruction takes subnormal numbers as zeros
        values = values[~(values.abs() < 1e-30)]
    values = torch.cat([values, torch.tensor([largest, torch.inf, -torch.inf], dtype=dtype)])
    places = torch.nextafter(values, torch.tensor(0, dtype=dtype)) - values
    b = torch.zeros(len(values), 32, dtype=dtype)
    b[:, 4], b[:, 9] = values, places.nan_to_num(0, 0, 0)
    a = torch.zeros(4, 32, dtype=dtype)
    a[:, 4], a[:, 9] = 1, torch.tensor([-0.4375, -0.5, -0.5625, 0.5])
    case = dense_case(gemm, 4, len(values), 32, partition=Size(2, 8, 32))
    expected = (a[:, 4:5].float() * b[:, 4].float() + a[:, 9:10].float() * b[:, 9].float()).to(
        dtype
    )
    assert expected[1, -3].isinf() and expected.isnan().any()
    got = gemm.run(case, a, b.T)[0].out
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_an_infinity_reaches_only_its_own_row_or_column(gemm):
    case = dense_case(gemm, 5, 37, 71)
    a, b = case.operands()
    a[0, 1, 70], a[0, 3, 0], b[0, 33, 36], b[0, 0, 5] = torch.inf, torch.nan, -torch.inf, torch.inf
    expected = (a.double() @ b.double()).to(a.dtype)[0]
    got = gemm.run(case, a, b)[0].out
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_a_convolution_is_rounded_once_within_its_buffers_and_planned_scratch(conv):
    for index, (problem, blueprint) in enumerate(cases_for(conv.tile, 30, dtype=conv.dtype)):
        case, threads = Case(problem, blueprint, problem.geometry), 1 + index % 3
        operands, out = operands_of(problem), problem.tensors[2]
        planned = ROUTINES[blueprint.strategy].scratch_bytes(problem, blueprint, threads)
        for answer in conv.run(case, *operands, threads=threads):
            assert answer.status == 0 and answer.scratch_bytes <= planned
            got = answer.out.as_strided(out.shape, out.strides)
            assert_convolves(got, problem, operands, blueprint)


@needs_vectors
def test_a_data_gradient_is_rounded_once():
    problem = ConvProblem((2, 6, 9, 11), (40, 6, 3, 3), "bf16", stride=2, pass_="data_grad")
    blueprint = selection.infer(CpuDevice(), problem, "cpu_conv_phases")
    dy, weight, _ = operands_of(problem)
    got = selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)(dy, weight)
    sums = torch.nn.grad.conv2d_input(problem.input, weight.double(), dy.double(), stride=2)
    assert_finishes(got, sums, problem)


@needs_vectors
def test_a_layer_is_served_from_views_that_are_only_two_bytes_aligned():
    values = torch.randint(-8, 9, (40_000,), generator=torch.Generator().manual_seed(0)).bfloat16()
    x, weight, bias = values[1:302].view(1, 301), values[3:30_404].view(101, 301), values[5:106]
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double()).bfloat16()
    assert torch.equal(cubek.linear(x, weight, bias, strategy="cpu_gemm"), expected)


def offered(features, problem):
    device = CpuDevice(replace(probe(), features=features, workers=2, l2_bytes=2**20))
    return [each.blueprint for each in selection.offer(device, problem).candidates]


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_the_bf16_instruction_is_an_early_candidate_for_bf16_alone(dtype):
    blueprints = offered(PAIRS, MatmulProblem(64, 1536, 576, dtype, b_layout="col"))
    isas = [each.knobs["isa"] for each in blueprints]
    assert ("avx512bf16" in isas[:4]) == ("avx512bf16" in isas) == (dtype == "bf16")


@pytest.mark.parametrize(
    ("dtype", "pack", "cause"), [("fp16", "ab", Cause.DTYPE), ("bf16", "a", Cause.BLUEPRINT)]
)
def test_the_bf16_instruction_is_refused_what_it_would_misread(dtype, pack, cause):
    device = CpuDevice(replace(probe(), features=PAIRS))
    blueprint = blueprint_of(first_tile("avx512bf16"), pack=pack)
    with pytest.raises(Refusal) as raised:
        selection.force(device, MatmulProblem(8, 64, 64, dtype), blueprint)
    assert raised.value.cause == cause


def test_the_bf16_instruction_makes_every_sum_of_its_tile():
    tile = replace(first_tile("avx512", along_k=True), isa=ISAS["avx512bf16"], rows=2, cols=2)
    assembly = compiler_for("avx512").assembly(Library(CpuGemm.template, tile, dtype="bf16"))
    assert assembly.count("vdpbf16ps") >= 4 and "prefetcht1" in assembly


@pytest.mark.parametrize("features", [("avx512", "avx2"), ("avx2",)], ids="+".join)
def test_a_few_rows_read_a_layers_weight_once_in_place_in_streams_or_short_blocks(features):
    for m, (n, k) in product((1, 8), ((576, 576), (8192, 2048))):
        best = offered(features, MatmulProblem(m, n, k, "bf16", b_layout="col"))[0]
        block = best.tiling.elements(Level.PARTITION)
        assert (best.knobs["pack"], best.tiling.stage.m) == ("a", 1)
        assert block.k >= k if m <= best.tiling.tile.m else block.n <= n / 8
