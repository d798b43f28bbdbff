"""Each way of making an fp8 call reaches the winner of its own dtype and accumulation."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import cubek
from cubek import MatmulProblem, Table
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.vendor import vendor_for
from cubek.runtime.compile.operators import ops
from tests.runtime.conv_operands import RAW
from tests.runtime.fused_operands import assert_rounds, in_float64, operands_of
from tests.runtime.tables import result
from tests.runtime.test_exec_serving import applied
from tests.runtime.test_operators import compiled

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:.*(torch.jit|deprecated)")]

EXACT = MatmulProblem(32, 48, 16, "fp8", b_layout="col", scaling="tensor")
FAST = replace(EXACT, precision="fast")
PROBLEMS = [EXACT, FAST, *(replace(each, dtype="fp8_fnuz") for each in (EXACT, FAST))]
BF16 = torch.bfloat16


def by_cubek(a, b, scales, fast):
    return cubek.scaled_matmul(a, b, *scales, use_fast_accum=fast)


def by_torch(a, b, scales, fast):
    return torch._scaled_mm(a, b, *scales, out_dtype=BF16, use_fast_accum=fast)


def into_out(a, b, scales, fast):
    out = torch.empty(len(a), b.shape[1], dtype=BF16)
    return torch._scaled_mm(a, b, *scales, None, None, BF16, fast, out=out)


def by_torch_v2(a, b, scales, fast):
    return torch._scaled_mm_v2(
        a, b, scales[:1], [0], [0], scales[1:], [0], [0], None, BF16, use_fast_accum=fast
    )


def call(spelling, problem):
    a, b, (_, *scales) = operands_of(problem)
    got = spelling(a, b, scales, problem.precision == "fast")
    assert_rounds(got, in_float64(a, b, None, *scales), BF16)


@pytest.fixture
def ran(monkeypatch):
    """The problems that a winner of ours served."""
    problems = []

    def prepare(device, problem, blueprint, geometry):
        return lambda *given, **out: problems.append(problem) or vendor_for(problem)(*given, **out)

    monkeypatch.setattr(selection, "prepare", prepare)
    yield problems
    torch.compiler.reset()


def table_won(*problems):
    hardware, blueprint = find_device("cpu").hardware, replace(RAW, op="matmul")
    return Table([hardware], [result(hardware, each, blueprint) for each in problems])


@pytest.mark.parametrize("spelling", [by_cubek, by_torch, into_out])
def test_capture_tells_them_apart(spelling):
    with cubek.capture() as seen:
        for problem in PROBLEMS * 2:
            call(spelling, problem)
    assert seen.calls == dict.fromkeys(PROBLEMS, 2)


@pytest.mark.parametrize("spelling", [by_cubek, by_torch, into_out, by_torch_v2])
def test_each_is_served_by_its_own_winner(spelling, ran):
    with applied(table_won(*PROBLEMS)):
        for problem in PROBLEMS * 2:
            call(spelling, problem)
    assert ran == PROBLEMS * 2


@pytest.mark.parametrize("spelling", [by_cubek, by_torch])
@pytest.mark.parametrize("won", PROBLEMS, ids=str)
def test_a_winner_is_lent_only_to_its_own_kind(spelling, won, ran):
    with applied(table_won(won)):
        for problem, m in product(PROBLEMS, (32, 40)):
            call(spelling, replace(problem, m=m))
    assert ran == [won, replace(won, m=40)]


@pytest.mark.parametrize("won", [EXACT, FAST], ids=str)
def test_a_graph_holds_our_operator_only_for_the_kind_that_won(won, ran):
    cubek.use(table_won(won))
    graphs = []
    spelling = compiled(by_cubek, graphs)
    for problem in (EXACT, FAST):
        call(spelling, problem)
    assert (ran, list(map(len, graphs))) == ([won], [won == EXACT, won == FAST])


def test_the_operator_accumulates_in_full_unless_it_is_told(ran):
    cubek.use(table_won(EXACT, FAST))
    a, b, fused = operands_of(EXACT)
    arguments = (a, b, *fused, "none", "tensor", "bf16", None)
    ops.scaled_matmul(*arguments)
    ops.scaled_matmul(*arguments, use_fast_accum=True)
    assert ran == [EXACT, FAST]
    checks = ("test_faketensor", "test_aot_dispatch_dynamic")
    operator = ops.scaled_matmul.default
    torch.library.opcheck(operator, arguments, {"use_fast_accum": True}, test_utils=checks)


def test_int8_has_one_accumulation(ran):
    cubek.use(table_won(problem := replace(EXACT, dtype="int8")))
    a, b, (_, *scales) = operands_of(problem)
    by_cubek(a, b, scales, True)
    assert ran == [problem]


def test_bad_arguments_are_named():
    a, b, (_, *scales) = operands_of(EXACT)
    with pytest.raises(cubek.InputError, match="use_fast_accum is 'no'; give True or False"):
        by_cubek(a, b, scales, "no")
    with pytest.raises(cubek.InputError, match=r"both as torch\.float8_e4m3fnuz"):
        by_cubek(a, b.to(torch.float8_e4m3fnuz), scales, False)
