"""Any tensors that torch.matmul takes give torch's answer, and any others its error."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cubek
from cubek import MatmulProblem
from tests.runtime.operand_views import (
    FORMS,
    REGULAR_FORMS,
    View,
    assert_is_product,
    assert_same,
    integers,
    pair,
    view_pairs,
)
from tests.runtime.tables import cpu_blueprint, cpu_table_for_any_shape

pytestmark = pytest.mark.torch

SIZES = st.sampled_from([2, 1, 3, 5, 8, 17, 33, 1, 4, 16, 0])
BATCHES = (2, 3, 1, 2, 3, 1, 0)


def check_call(views, runs, strategy=None):
    """Whether our kernel ran, once the call is found to be right and to change no input."""
    a, b = views[0].build(), views[1].build(seed=1)
    before = [operand.untyped_storage().tolist() for operand in (a, b)]
    runs.clear()
    first, second = cubek.matmul(a, b, strategy), cubek.matmul(a, b, strategy)
    assert_is_product(first, a, b)
    assert_same(second, first)
    assert first.data_ptr() != second.data_ptr() or not first.numel()
    assert first.is_contiguous() or not runs
    assert [operand.untyped_storage().tolist() for operand in (a, b)] == before
    return len(runs) == 2


def is_empty(views):
    return any(0 in view.shape for view in views)


@settings(max_examples=60)
@given(views=view_pairs(SIZES, batches=BATCHES))
def test_a_named_strategy_runs_any_operands(runs, views):
    assert check_call(views, runs, "cpu_gemm") != is_empty(views)


@settings(max_examples=200)
@given(views=view_pairs(SIZES, batches=BATCHES))
def test_a_forced_blueprint_runs_any_operands(runs, views):
    assert check_call(views, runs, cpu_blueprint()) != is_empty(views)


@settings(max_examples=200)
@given(views=view_pairs(SIZES, batches=BATCHES))
def test_a_table_answers_any_operands_and_serves_the_regular_ones(runs, views):
    cubek.use(cpu_table_for_any_shape())
    ran = check_call(views, runs)
    if is_empty(views):
        assert not ran
    elif all(view.form in REGULAR_FORMS and len(view.shape) < 4 for view in views):
        assert ran


@pytest.mark.parametrize(
    ("a", "b", "problem"),
    [
        (View((16,)), View((16,)), MatmulProblem(1, 1, 16)),
        (View((16,)), View((3, 16, 8)), MatmulProblem(1, 8, 16, batch=3)),
        (View((2, 3, 4, 16)), View((16, 8)), MatmulProblem(24, 8, 16)),
        (View((5, 1, 16), "padded"), View((16, 8)), MatmulProblem(5, 8, 16)),
        (View((4, 16)), View((16, 8), "transposed"), MatmulProblem(4, 8, 16, b_layout="col")),
        (View((2, 3, 4, 16)), View((2, 3, 16, 8)), MatmulProblem(4, 8, 16, batch=6)),
        (View((4, 16), "misaligned"), View((16, 8)), MatmulProblem(4, 8, 16, align_bytes=4)),
        (
            View((3, 4, 16), "transposed"),
            View((16, 8)),
            MatmulProblem(4, 8, 16, batch=3, a_layout="col"),
        ),
    ],
)
def test_a_call_is_read_as_the_problem_that_a_sweep_would_name(runs, a, b, problem):
    cubek.use(cpu_table_for_any_shape())
    assert check_call((a, b), runs)
    assert runs[0].problem == problem


@pytest.mark.parametrize("side", [0, 1], ids=["a", "b"])
def test_views_of_one_shape_never_share_a_launch(runs, side):
    cubek.use(cpu_table_for_any_shape())
    for strategy in (None, cpu_blueprint()):
        for form in FORMS * 2:
            views = [View((2, 8, 8)), View((2, 8, 8))]
            views[side] = View((2, 8, 8), form, axis=1)
            if check_call(views, runs, strategy):
                assert runs[0].problem.align_bytes == (4 if form == "misaligned" else 16)


def test_an_operand_that_starts_inside_an_element_is_read_where_it_lies(runs):
    cubek.use(cpu_table_for_any_shape())
    a = torch.frombuffer(bytearray(4 * 16 + 1), dtype=torch.float32, offset=1).view(4, 4)
    a.copy_(integers(4, 4))
    b = integers(4, 4)
    assert_is_product(cubek.matmul(a, b, "cpu_gemm"), a, b)
    assert [run.blueprint.strategy for run in runs] == ["cpu_gemm"]


def test_the_output_is_fp32_whatever_the_default_dtype(runs):
    a, b = pair()
    torch.set_default_dtype(torch.float64)
    try:
        assert_is_product(cubek.matmul(a, b, cpu_blueprint()), a, b)
    finally:
        torch.set_default_dtype(torch.float32)


MISMATCHES = {
    "depths": (torch.ones(2, 3), torch.ones(4, 5)),
    "vectors": (torch.ones(3), torch.ones(4)),
    "a depth of one": (torch.ones(2, 1), torch.ones(4, 5)),
    "batches": (torch.ones(2, 2, 3), torch.ones(3, 3, 5)),
    "empty": (torch.ones(0, 3), torch.ones(4, 5)),
    "scalars": (torch.tensor(2.0), torch.tensor(3.0)),
    "dtypes": (torch.ones(2, 3), torch.ones(3, 5, dtype=torch.float16)),
    "a list": (torch.ones(2, 2), [[1.0, 2.0], [3.0, 4.0]]),
    "None": (None, torch.ones(2, 2)),
}


@pytest.mark.parametrize("strategy", [None, "cpu_gemm", "vendor"])
@pytest.mark.parametrize("operands", MISMATCHES.values(), ids=MISMATCHES)
def test_mismatched_operands_raise_torchs_error(operands, strategy):
    cubek.use(cpu_table_for_any_shape())
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torch.matmul(*operands)
    with pytest.raises(expected.type) as raised:
        cubek.matmul(*operands, strategy)
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("strategy", "message"),
    [("cpu_gem", "closest are cpu_gemm"), (3, "name or a Blueprint"), ({}, "name or a Blueprint")],
)
def test_a_strategy_that_is_not_one_is_bad_input(strategy, message, needs_gradient):
    a, b = pair()
    with pytest.raises(cubek.InputError, match=message):
        cubek.matmul(a.requires_grad_(needs_gradient), b, strategy)


def test_the_strategy_decides_what_runs_whatever_ran_before(runs):
    cubek.use(cpu_table_for_any_shape())
    a, b = pair()
    forced = cpu_blueprint(partition=(1, 1, 4))
    for strategy in (None, forced, "vendor", cubek.Blueprint(strategy="vendor"), None):
        assert_is_product(cubek.matmul(a, b, strategy), a, b)
    assert [run.blueprint for run in runs] == [cpu_blueprint(), forced, cpu_blueprint()]
    assert_is_product(cubek.matmul(a, b, "matmul_auto"), a, b)
    assert len(runs) == 4
    with pytest.raises(cubek.Refusal, match="does not run on a cpu"):
        cubek.matmul(a, b, "matmul_pipelined")


def test_threads_call_at_once_while_the_table_is_replaced(runs):
    torch.set_num_threads(2)
    table, start = cpu_table_for_any_shape(), Barrier(4)
    cubek.use(table)

    def work(seed):
        start.wait()
        for m in range(1, 31):
            a, b = integers(m, 40, seed=seed), integers(40, 50, seed=seed + m)
            assert_is_product(cubek.matmul(a, b), a, b)
            if m % 10 == seed:
                cubek.use(table)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(runs) == 4 * 30
