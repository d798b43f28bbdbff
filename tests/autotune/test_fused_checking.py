"""The check on problems with 8-bit inputs, scales and epilogues."""

from collections import namedtuple

import pytest
import torch
from torch.nn import functional

from cubek.autotune.measure.capacity import needed_bytes
from cubek.autotune.measure.checker import Checker
from cubek.autotune.measure.timers import GraphTimer, WallTimer
from cubek.core.fields import EPILOGUES
from cubek.kernels.gpu.device import StandInCard
from cubek.kernels.vendor import vendor_for
from cubek.ops.matmul.check import reference
from cubek.ops.matmul.problem import MatmulProblem
from tests.autotune.planted import PlantedDevice
from tests.autotune.test_checking import beside, fault

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]

Fused = namedtuple("Fused", "bias a_scale b_scale", defaults=[None] * 3)
ACTIVATIONS = {
    "none": lambda values: values,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}
KINDS = [
    *((dtype, "none") for dtype in ("fp32", "fp16", "bf16")),
    *((dtype, scaling) for dtype in ("fp8", "int8") for scaling in ("none", "tensor", "row")),
    ("fp8_fnuz", "row"),
]
EVERYTHING = MatmulProblem(12, 12, 40, "fp8", scaling="row", epilogue="bias_gelu")


def wide_sums(a, b):
    return (a.double() @ b.double()).int() if a.dtype == torch.int8 else a.float() @ b.float()


def kernel(activation="none", sums=wide_sums, alter=lambda fused: fused):
    """A launch that is right, but for what it is given here."""

    def launch(a, b, *fused, out):
        values, (bias, a_scale, b_scale) = sums(a, b), alter(Fused(*fused))
        if a_scale is not None:
            values = values * a_scale[:, None] * b_scale
        if bias is not None:
            values = values + bias.float()
        return out.copy_(
            ACTIVATIONS[activation](values if activation == "none" else values.float())
        )

    return launch


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(("dtype", "scaling"), KINDS)
def test_right_answers_pass_and_a_dropped_term_or_another_activation_does_not(
    dtype, scaling, epilogue
):
    for m, n, k in [(1, 1, 2), (1, 1, 65), (1, 2, 4096), (19, 21, 70)]:
        problem = MatmulProblem(m, n, k, dtype, scaling=scaling, epilogue=epilogue)
        checker = Checker(problem, "cpu")
        for activation in ACTIVATIONS:
            passed = checker.check(kernel(activation)).fault is None
            assert passed == (activation == problem.activation), (problem, activation)
        for dropped in {0, 1, k // 2, k - 1}:

            def drops(a, b, dropped=dropped):
                return wide_sums(a.float().index_fill(-1, torch.tensor(dropped), 0).to(a.dtype), b)

            assert checker.check(kernel(problem.activation, drops)).fault, (problem, dropped)


@pytest.mark.parametrize("out_dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize(("dtype", "scaling"), KINDS[3:])
@pytest.mark.parametrize("epilogue", ["none", "bias", "bias_gelu", "silu"])
def test_torch_passes_on_8_bit_inputs_into_any_output(dtype, scaling, out_dtype, epilogue):
    layout = {"batch": 2, "a_layout": "col", "b_layout": "col", "align_bytes": 1}
    fields = {"scaling": scaling, "out_dtype": out_dtype, "epilogue": epilogue}
    problem = MatmulProblem(40, 24, 520, dtype, **fields, **layout)
    verdict = Checker(problem, "cpu").check(vendor_for(problem))
    assert verdict.fault is None
    assert verdict.error < {"fp16": 2**-11, "bf16": 2**-8, "fp32": 2**-20}[out_dtype]


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
@pytest.mark.parametrize("epilogue", ["bias", "bias_relu", "bias_gelu"])
@pytest.mark.parametrize(
    "alter",
    [
        lambda f: f._replace(bias=None),
        lambda f: f._replace(bias=f.bias[:, None]),
        lambda f: f._replace(bias=f.bias[:8].repeat(2)),
        lambda f: f._replace(bias=f.bias * f.b_scale),
        lambda f: f._replace(a_scale=None),
        lambda f: f._replace(a_scale=f.a_scale[:1]),
        lambda f: f._replace(a_scale=f.a_scale.roll(1)),
        lambda f: f._replace(b_scale=f.b_scale[:8].repeat(2)),
        lambda f: f._replace(a_scale=f.b_scale, b_scale=f.a_scale),
    ],
)
def test_a_missing_or_misplaced_bias_or_scale_is_caught(dtype, epilogue, alter):
    problem = MatmulProblem(16, 16, 2048, dtype, scaling="row", epilogue=epilogue)
    assert "small integers" in fault(problem, kernel(problem.activation, alter=alter))


@pytest.mark.parametrize("used", [(), (1,), (2,), (1, 1), (2, 2)])
def test_each_tensor_scale_must_be_applied_once(used):
    def alter(fused):
        return Fused(None, *[*(fused[index] for index in used), torch.ones(1), torch.ones(1)][:2])

    assert fault(MatmulProblem(1, 1, 64, "fp8", scaling="tensor"), kernel(alter=alter))


def test_the_tanh_form_of_gelu_is_caught():
    def approximates(a, b, *fused, out):
        values = kernel()(a, b, *fused, out=torch.empty(out.shape))
        out.copy_(functional.gelu(values, approximate="tanh"))

    assert fault(EVERYTHING, approximates)


@pytest.mark.parametrize("name", Fused._fields)
def test_bias_and_scales_are_guarded_like_any_input(name):
    def scribbles(a, b, *fused, out):
        kernel("gelu")(a, b, *fused, out=out)
        beside(getattr(Fused(*fused), name), -1).fill_(7)

    def overreads(a, b, *fused, out):
        kernel("gelu")(a, b, *fused, out=out)[-1, -1:] += 0 * beside(
            getattr(Fused(*fused), name), 12
        )

    checker = Checker(EVERYTHING, "cpu")
    assert checker.check(scribbles).fault == "it changed an input"
    assert checker.check(overreads).fault == "1 of 144 outputs are unwritten or NaN"
    assert checker.check(kernel("gelu")).fault is None


def test_int32_sums_are_exact_over_the_whole_range_of_int8():
    checker, seen = Checker(MatmulProblem(6, 5, 2048, "int8"), "cpu"), set()

    def watched(a, b):
        seen.update(a.unique().tolist())
        return wide_sums(a, b)

    verdict = checker.check(kernel(sums=watched))
    assert (verdict.fault, verdict.error, seen) == (None, 0.0, set(range(-128, 128)))
    assert "beyond" in checker.check(kernel(sums=lambda a, b: a.float() @ b.float())).fault
    half = checker.check(lambda a, b, out: kernel()(a[:3], b, out=out[:3]))
    assert half.fault == "15 of 30 outputs are unwritten or NaN"


def short_sums(bits, run_length):
    """32 terms at a time are aligned to the largest and truncated, as is their sum."""

    def cut(values, largest):
        unit = torch.exp2(torch.frexp(largest).exponent - bits)
        return (values / unit).trunc() * unit

    def sums(a, b):
        total = 0
        for run in (a.float()[:, None] * b.float().T).split(run_length, -1):
            short = torch.zeros(*run.shape[:2], 1)
            for terms in run.split(32, -1):
                terms = torch.cat([short, terms], -1)
                short = cut(terms, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
                short = cut(short, short)
            total = total + short[..., 0]
        return total

    return sums


@pytest.mark.parametrize(("bits", "passes"), [(14, True), (13, True), (8, False)])
@pytest.mark.parametrize(("k", "dtype"), [(32, "fp8"), (1024, "fp8"), (1024, "fp8_fnuz")])
def test_fp8_may_be_summed_as_hopper_sums_it(k, dtype, bits, passes):
    problem = MatmulProblem(32, 32, k, dtype, out_dtype="fp32")
    assert (fault(problem, kernel(sums=short_sums(bits, 256))) is None) == passes


@pytest.mark.parametrize(
    ("precision", "bits", "passes"),
    [("fast", 14, True), ("fast", 13, True), ("fast", 8, False), ("ieee", 13, False)],
)
def test_only_fast_accumulation_may_stay_in_the_short_sum(precision, bits, passes):
    problem = MatmulProblem(16, 16, 2**15, "fp8", out_dtype="fp32", precision=precision)
    assert (fault(problem, kernel(sums=short_sums(bits, problem.k))) is None) == passes


@pytest.mark.parametrize("dtype", ["fp8", "fp8_fnuz"])
@pytest.mark.parametrize("most_terms", [2**20, 16], ids=["dense", "thinned"])
def test_small_integers_stay_exact_and_telling_under_fast_accumulation(
    monkeypatch, dtype, most_terms
):
    monkeypatch.setattr("cubek.autotune.measure.inputs._FAST_MOST_TERMS", most_terms)
    checker = Checker(MatmulProblem(8, 8, 4096, dtype, precision="fast"), "cpu")
    peaks = []

    def watched(a, b):
        peaks.append((a.float()[:, None] * b.float().T).cumsum(-1).abs().max())
        return wide_sums(a, b)

    assert checker.check(kernel(sums=watched)).fault is None
    assert peaks[0] < 8 * most_terms**0.5
    for dropped in (0, 1, 2000, 4095):

        def drops(a, b, dropped=dropped):
            return wide_sums(a.float().index_fill(-1, torch.tensor(dropped), 0), b)

        assert "small integers" in checker.check(kernel(sums=drops)).fault


def test_the_reference_finds_each_scale_and_bias_from_block_to_block(monkeypatch):
    monkeypatch.setattr("cubek.ops.matmul.check._SIDE", 4)
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 9, 7), (2, 7, 10), (10,), (9,), (10,)]
    a, b, *fused = (torch.randn(shape, generator=generator) for shape in shapes)
    expected = kernel("silu")(a, b, *fused, out=torch.empty(2, 9, 10))
    problem = MatmulProblem(9, 10, 7, "fp8", batch=2, scaling="row", epilogue="bias_silu")
    torch.testing.assert_close(reference(problem, torch.float32, a, b, *fused), expected)


@pytest.mark.parametrize("graphs", [False, True])
def test_every_timed_launch_gets_the_bias_and_scales(graphs):
    problem, seen = MatmulProblem(3, 5, 8, "int8", scaling="row", epilogue="bias"), set()

    def launch(a, b, *fused, out=None):
        seen.add(tuple((len(each), each.dtype) for each in fused))

    device = PlantedDevice(origin="simulated")
    timer = GraphTimer(device, problem, StandInCard()) if graphs else WallTimer(device, problem)
    timer.race([launch])
    assert seen == {((5, torch.bfloat16), (3, torch.float32), (5, torch.float32))}


def test_memory_allows_for_torch_widening_8_bit_operands():
    assert needed_bytes(MatmulProblem(1, 1000, 1000, "int8")) > (4 + 8) * 10**6
