"""What the check lets through for a convolution, and what it does not."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from torch.nn import functional

from cubek.autotune.measure.checker import Checker
from cubek.autotune.measure.operands import random_calls, random_operands
from cubek.kernels.vendor import vendor_for
from cubek.ops.conv.check import reference
from cubek.ops.conv.fields import PASSES
from cubek.ops.conv.problem import ConvProblem
from tests.autotune.conv_cases import by_autograd, conv_problems
from tests.autotune.test_checking import beside, to_tf32

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]

DTYPES = ("fp32", "fp16", "bf16")
LAYER = ConvProblem((2, 6, 7, 8), (4, 3, 3, 3), padding=1, groups=2)
# Each writes one element or few, so no other can give a fault away.
LONG_SUMS = {
    "forward": ConvProblem((1, 2048, 5, 5), (1, 2048, 5, 5)),
    "data_grad": ConvProblem((1, 1, 1, 1), (8192, 1, 3, 3), padding=2, pass_="data_grad"),
    "weight_grad": ConvProblem((16, 1, 64, 64), (1, 1, 1, 1), pass_="weight_grad"),
}


def right(problem):
    def launch(a, b, bias=None, *, out):
        return out.copy_(by_autograd(problem, a, b, bias))

    return launch


def fault(problem, launch):
    return Checker(problem, "cpu").check(launch).fault


@settings(max_examples=120)
@example(problem=ConvProblem((1, 2, 1), (2, 2, 1), stride=2, padding=1))  # it reads only padding
@given(problem=conv_problems(DTYPES))
def test_right_answers_pass(problem):
    assert fault(problem, right(problem)) is None


def test_an_answer_of_zeros_has_no_error():
    problem = ConvProblem((1, 2, 1), (2, 2, 1), stride=2, padding=1)
    assert Checker(problem, "cpu").check(right(problem)).error == 0


@settings(max_examples=120)
@given(problem=conv_problems(["fp32"]))
def test_the_vendor_gives_the_right_answer_in_the_problems_layout(problem):
    ((operands, out),) = random_calls(problem, "cpu")
    launch, expected = vendor_for(problem), by_autograd(problem, *operands).float()
    own = launch(*operands)
    assert own.stride() == problem.pass_tensors[2].strides
    assert launch(*operands, out=out) is out
    for got in (own, out):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pass_", PASSES)
def test_the_reference_is_the_same_when_worked_out_a_few_images_at_a_time(monkeypatch, pass_):
    monkeypatch.setattr("cubek.ops.conv.check.CHUNK", 700)
    problem = replace(LAYER, input=(5, 6, 7, 8), pass_=pass_)
    a, b = random_operands(problem, "cpu")[:2]
    got = reference(problem, torch.float64, a, b)
    torch.testing.assert_close(got, by_autograd(problem, a, b))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pass_", PASSES)
def test_one_dropped_term_of_a_long_sum_is_caught(pass_, dtype):
    problem = replace(LONG_SUMS[pass_], dtype=dtype)
    checker, k = Checker(problem, "cpu"), problem.pass_tensors[0].elements
    assert checker.check(right(problem)).fault is None
    for dropped in (0, 1, k // 2, k - 1):

        def drops(a, b, out, dropped=dropped):
            right(problem)(
                a.flatten().index_fill(0, torch.tensor(dropped), 0).view_as(a), b, out=out
            )

        assert checker.check(drops).fault, dropped


@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("pass_", PASSES)
def test_tf32_rounding_is_caught_unless_the_problem_allows_it(pass_, operand):
    problem = LONG_SUMS[pass_]

    def rounds(*tensors, out):
        a, b = (to_tf32(t, "even") if at == operand else t for at, t in enumerate(tensors))
        right(problem)(a, b, out=out)

    assert "small integers" in fault(problem, rounds)
    assert fault(replace(problem, precision="tf32"), rounds) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pass_", ["forward", "data_grad"])
def test_a_dropped_tap_is_caught(pass_, dtype):
    problem = replace(LAYER, dtype=dtype, pass_=pass_, stride=2)

    def drops(a, w, out):
        w = w.clone()
        w[:, :, 2, 0] = 0
        right(problem)(a, w, out=out)

    assert "small integers are wrong" in fault(problem, drops)


@pytest.mark.parametrize("mode", ["circular", "replicate"])
@pytest.mark.parametrize(("pass_", "x_at"), [("forward", 0), ("weight_grad", 1)])
def test_padding_read_as_data_is_caught(pass_, x_at, mode):
    problem = replace(LAYER, dtype="bf16", pass_=pass_)
    unpadded = right(replace(problem, input=(2, 6, 9, 10), padding=0))

    def pads_with(mode):
        return lambda *tensors, out: unpadded(
            *(
                functional.pad(t, [1] * 4, mode) if at == x_at else t
                for at, t in enumerate(tensors)
            ),
            out=out,
        )

    assert fault(problem, pads_with("constant")) is None
    assert "small integers are wrong" in fault(problem, pads_with(mode))


@pytest.mark.parametrize("operand", [0, 1, 2])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("pass_", PASSES)
def test_an_operand_taken_for_the_other_layout_is_caught(pass_, layout, operand):
    problem = replace(LAYER, pass_=pass_, layout=layout)
    stated = problem.pass_tensors[operand]
    other = replace(stated, channels_last=not stated.channels_last)

    def mistakes(a, b, out):
        tensors = [a, b, out]
        tensors[operand] = tensors[operand].as_strided(other.shape, other.strides)
        right(problem)(*tensors[:2], out=tensors[2])

    assert "small integers are wrong" in fault(problem, mistakes)


@pytest.mark.parametrize("pass_", PASSES)
def test_a_write_past_the_end_is_caught(pass_):
    problem = replace(LAYER, pass_=pass_, layout="channels_last")

    def overruns(a, b, out):
        beside(right(problem)(a, b, out=out), out.numel()).zero_()

    assert fault(problem, overruns) == "it wrote outside the output"


def test_a_data_gradient_must_zero_the_pixels_that_no_tap_reaches():
    problem = ConvProblem((1, 2, 4, 4), (3, 2, 1, 1), stride=2, pass_="data_grad")

    def skips(dy, w, out):
        out[..., ::2, ::2] = by_autograd(problem, dy, w)[..., ::2, ::2]

    assert fault(problem, skips) == "24 of 32 outputs are unwritten or NaN"


@pytest.mark.parametrize("ran", ["none", "bias", "relu", "bias_gelu"])
def test_another_epilogue_is_caught(ran):
    other = replace(LAYER, epilogue=ran)

    def launch(x, w, bias, out):
        out.copy_(by_autograd(other, x, w, bias if other.has_bias else None))

    assert fault(replace(LAYER, epilogue="bias_relu"), launch)


def test_every_group_taking_the_first_groups_bias_is_caught():
    problem = replace(LAYER, epilogue="bias")

    def launch(x, w, bias, out):
        out.copy_(by_autograd(problem, x, w, bias[:2].repeat(2)))

    assert fault(problem, launch)
