"""What the check lets through, and what it does not."""

import pytest
import torch

from cubek.autotune.measure.checker import Checker
from cubek.autotune.measure.operands import allocate
from cubek.ops.matmul.check import reference
from cubek.ops.matmul.problem import MatmulProblem

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]

DTYPES = ("fp32", "fp16", "bf16")
SHAPES = [(33, 17, 65), (1, 1, 64), (1, 1, 65), (1, 1, 2**16), (1, 1, 2**20 + 1), (4, 4, 2**16)]
SMALL = MatmulProblem(12, 10, 20)


def right(a, b, out):
    return out.copy_(a.float() @ b.float())


def fault(problem, launch):
    return Checker(problem, "cpu").check(launch).fault


def beside(tensor, offset):
    """The element that lies `offset` from the start of `tensor`, inside it or not."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


def to_tf32(tensor, rounding):
    bits = tensor.contiguous().view(torch.int32)
    bias = {"truncate": 0, "away": 0x1000, "even": 0xFFF + (bits >> 13 & 1)}[rounding]
    return (bits + bias & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [*SHAPES, (1, 1, 1), (5, 3, 1), (5, 3, 2), (1, 1, 3), (2, 2, 4)])
def test_right_answers_pass(shape, dtype):
    assert fault(MatmulProblem(*shape, dtype), right) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fields",
    [
        {"batch": 3},
        {"a_layout": "col"},
        {"b_layout": "col"},
        {"batch": 2, "a_layout": "col", "b_layout": "col"},
        {"align_bytes": 4},
    ],
    ids=str,
)
def test_right_answers_pass_in_every_layout(fields, dtype):
    verdict = Checker(MatmulProblem(37, 24, 56, dtype, **fields), "cpu").check(right)
    assert verdict.fault is None
    roundoff = {"fp32": 2**-24, "fp16": 2**-11, "bf16": 2**-8}[dtype]
    assert roundoff / 10 < verdict.error < roundoff * 10


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sum_taken_one_term_at_a_time_in_fp32_passes(dtype):
    def sequential(a, b, out):
        terms = (a.float()[:, :, None] * b.float()).numpy()
        out.copy_(torch.from_numpy(terms.cumsum(axis=1)[:, -1]))

    assert fault(MatmulProblem(4, 4, 2**16, dtype), sequential) is None


@pytest.mark.parametrize("rounding", ["truncate", "away", "even"])
@pytest.mark.parametrize("operands", ["a", "b", "ab"])
@pytest.mark.parametrize("shape", [*SHAPES[:4], (1, 1, 2**16 + 1), (1, 1, 1), (1, 1, 2)])
def test_tf32_rounding_is_caught_unless_the_problem_allows_it(shape, operands, rounding):
    def rounds(a, b, out):
        a = to_tf32(a, rounding) if "a" in operands else a
        right(a, to_tf32(b, rounding) if "b" in operands else b, out)

    assert fault(MatmulProblem(*shape), rounds)
    assert fault(MatmulProblem(*shape, precision="tf32"), rounds) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("steps", [2, 64])
def test_accumulating_in_fp16_is_caught(shape, dtype, steps):
    def narrow(a, b, out):
        total = torch.zeros(out.shape, dtype=torch.float16)
        for left, other in zip(a.chunk(steps, -1), b.chunk(steps, -2), strict=True):
            total = (total.float() + left.float() @ other.float()).half()
        out.copy_(total)

    assert fault(MatmulProblem(*shape, dtype), narrow)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_one_dropped_k_element_is_caught(shape, dtype):
    checker, k = Checker(MatmulProblem(*shape, dtype), "cpu"), shape[2]
    for dropped in (0, 1, k // 2, k - 2, k - 1):

        def drops(a, b, out, dropped=dropped):
            right(a.index_fill(-1, torch.tensor(dropped), 0), b, out)

        assert checker.check(drops).fault, dropped


def test_a_half_writing_kernel_cannot_hide_behind_an_earlier_answer():
    checker = Checker(SMALL, "cpu")
    assert checker.check(right).fault is None
    verdict = checker.check(lambda a, b, out: right(a[:6], b, out[:6]))
    assert verdict.fault == "60 of 120 outputs are unwritten or NaN"


def test_a_kernel_that_accumulates_into_its_output_is_rejected():
    assert "unwritten or NaN" in fault(SMALL, lambda a, b, out: out.add_(a @ b))


def test_a_kernel_that_keeps_its_first_answer_is_rejected():
    answers = []

    def remembers(a, b, out):
        answers.append(a @ b)
        out.copy_(answers[0])

    assert "beyond the bound" in fault(SMALL, remembers)


@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("offset", [3, -1])
def test_a_kernel_that_changes_an_input_is_rejected_and_harms_no_other(operand, offset):
    def scribbles(*tensors, out):
        right(*tensors, out)
        beside(tensors[operand], offset).fill_(7)

    checker = Checker(SMALL, "cpu")
    assert checker.check(scribbles).fault == "it changed an input"
    assert checker.check(right).fault is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [-1, 120, 120 + 10_000])
def test_a_kernel_that_overruns_its_output_is_rejected(dtype, offset):
    def overruns(a, b, out):
        beside(right(a, b, out), offset).zero_()

    assert fault(MatmulProblem(12, 10, 20, dtype), overruns) == "it wrote outside the output"


def test_a_read_past_an_input_that_reaches_the_result_is_rejected():
    def overreads(a, b, out):
        right(a, b, out)[-1, -1:] += 0 * beside(a, a.numel())

    assert fault(SMALL, overreads) == "1 of 120 outputs are unwritten or NaN"


@pytest.mark.parametrize("dtype", DTYPES)
def test_operands_are_laid_out_as_the_problem_says(dtype):
    problem = MatmulProblem(8, 16, 24, dtype, batch=2, b_layout="col", align_bytes=4)
    a, b, out = (allocate(each, "cpu").view() for each in (*problem.operands, problem.result))
    assert (a.shape, a.stride()) == ((2, 8, 24), (192, 24, 1))
    assert (b.shape, b.stride()) == ((2, 24, 16), (384, 1, 24))
    assert [tensor.data_ptr() % 16 for tensor in (a, b, out)] == [4, 4, 0]


def test_the_reference_is_the_same_when_worked_out_in_blocks(monkeypatch):
    monkeypatch.setattr("cubek.ops.matmul.check._SIDE", 4)
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(3, 9, 7, generator=generator)
    b = torch.randn(3, 10, 7, generator=generator).mT
    torch.testing.assert_close(
        reference(MatmulProblem(9, 10, 7, batch=3), torch.float64, a, b), a.double() @ b.double()
    )
