"""`cubek.linear`: F.linear's answers, by our kernel where the table has one and it is safe."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.nn import functional

import cubek
from cubek.core.fields import EPILOGUES
from cubek.kernels.discovery import find_device
from cubek.runtime.dispatch import serving
from tests.runtime.fused_operands import ACTIVATIONS, assert_rounds, in_float64, values
from tests.runtime.operand_views import assert_same, integers, pair
from tests.runtime.tables import PROBLEM, cpu_blueprint, result, table_of
from tests.runtime.test_matmul_guards import SCENARIOS, Subclass

pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore:.*(torch.jit|beta state|prototype stage|deprecated)"),
]


@pytest.fixture(autouse=True)
def every_epilogue_tuned(fresh_runtime):
    hardware, blueprint = find_device("cpu").hardware, cpu_blueprint()
    kinds = product(EPILOGUES, ("row", "col"))
    problems = (replace(PROBLEM, epilogue=epilogue, b_layout=layout) for epilogue, layout in kinds)
    entries = (result(hardware, problem, blueprint, no_vendor=True) for problem in problems)
    cubek.use(cubek.Table([hardware], entries))


def layer():
    return integers(8, 16), integers(24, 16), integers(24)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("leading", "m"), [((), 1), ((5,), 5), ((2, 3, 4), 24)])
def test_the_table_serves_the_problem_with_its_epilogue(activation, biased, leading, m, runs):
    x, w = values(*leading, 19), values(37, 19, seed=1)
    for seed in (2, 3):
        bias = values(37, seed=seed) if biased else None
        exact = in_float64(x, w.T, bias, activation=activation)
        assert_rounds(cubek.linear(x, w, bias, activation), exact, torch.float32)
        assert_rounds(cubek.linear(x, w, bias, activation, "vendor"), exact, torch.float32)
    epilogue = "_".join(filter(None, ["bias" * biased, activation])) or "none"
    expected = cubek.MatmulProblem(m, 37, 19, b_layout="col", epilogue=epilogue)
    assert [run.problem for run in runs] == [expected] * 2


def test_calls_on_the_same_operands_are_told_apart(runs):
    x, w, bias = integers(16, 16), integers(16, 16).flip(0), integers(16)
    for _ in range(2):
        assert_same(cubek.matmul(x, w), x @ w)
        assert_same(cubek.linear(x, w), x @ w.T)
        assert_same(cubek.linear(x, w.T, bias), x @ w + bias)
        assert_same(cubek.linear(x, w, None, "relu"), (x @ w.T).relu())
    assert len(runs) == 8


def test_a_plain_win_is_not_borrowed_for_an_epilogue(runs):
    cubek.use(table_of("cpu", replace(PROBLEM, b_layout="col"), cpu_blueprint()))
    x, w, bias = layer()
    assert_same(cubek.linear(x, w, bias, "relu"), functional.linear(x, w, bias).relu())
    assert not runs


def test_a_named_strategy_takes_scattered_views_through_copies(runs):
    x, w, bias = integers(2, 8, 32)[..., ::2], integers(24, 48)[:, ::3], integers(24)
    got = cubek.linear(x, w, bias, "relu", cpu_blueprint())
    assert_same(got, functional.linear(x, w, bias).relu())
    assert len(runs) == 1


OTHER_BIASES = {
    "scalar": lambda bias: bias[0],
    "one element": lambda bias: bias[:1],
    "matrix": lambda bias: bias.repeat(8, 1),
    "strided": lambda bias: bias.repeat(2)[::2],
    "expanded": lambda bias: bias[:1].expand(24),
    "negated": torch._neg_view,
    "lazy zeros": lambda bias: torch._efficientzerotensor(24),
    "subclass": lambda bias: bias.as_subclass(Subclass),
}


@pytest.mark.parametrize("convert", OTHER_BIASES.values(), ids=OTHER_BIASES)
def test_any_other_bias_goes_to_torch(convert, runs):
    x, w, bias = layer()
    cubek.linear(x, w, bias, "silu")
    bias = convert(bias)
    got, expected = cubek.linear(x, w, bias, "silu"), functional.silu(functional.linear(x, w, bias))
    assert torch.equal(got, expected)
    assert (type(got), got.requires_grad) == (type(expected), expected.requires_grad)
    with pytest.raises(cubek.Refusal, match="only torch can serve"):
        cubek.linear(x, w, bias, "silu", "cpu_gemm")
    assert len(runs) == 1


def test_what_torch_rejects_raises_its_error(runs):
    x, w, bias = layer()
    for arguments in [(x, w, bias[:5]), (x, w, bias.double()), (x, w.T), (x, w[None]), (x, w, 1.0)]:
        with pytest.raises((RuntimeError, TypeError)) as expected:
            functional.linear(*arguments)
        with pytest.raises(expected.type):
            cubek.linear(*arguments)
    assert not runs


def test_empty_operands_and_a_vector_weight_are_as_in_torch():
    x, w, bias = layer()
    for arguments in [(x[:0], w, bias), (x[:, :0], w[:, :0], bias), (x, w[0]), (x[0], w[0])]:
        assert_same(
            cubek.linear(*arguments, activation="relu"), functional.linear(*arguments).relu()
        )


@pytest.mark.parametrize("activation", ["tanh", "none", "", torch.relu, ["relu"]])
def test_an_unknown_activation_is_an_input_error(activation):
    with pytest.raises(cubek.InputError, match="unknown activation"):
        cubek.linear(*layer(), activation)


def test_an_unhashable_strategy_is_an_input_error():
    with pytest.raises(cubek.InputError, match="strategy must be"):
        cubek.linear(*layer(), strategy=[])


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "nested"])
def test_matmuls_guards_hold(name, runs):
    def by(linear):
        return SCENARIOS[name](lambda a, b: linear(a, b.t()), *pair())

    by_ours = by(cubek.linear)
    assert_same(by_ours, by(functional.linear))
    assert not runs


def test_parameters_are_served_without_gradients_and_differentiated_with_them(runs):
    x, *parameters = layer()
    parameters = [torch.nn.Parameter(each) for each in parameters]
    expected = functional.linear(x, *parameters).relu()
    with torch.no_grad():
        assert torch.equal(cubek.linear(x, *parameters, "relu"), expected)
    got = cubek.linear(x, *parameters, "relu")
    assert_same(*(torch.autograd.grad(out.sum(), parameters) for out in (got, expected)))
    assert runs[0] == runs[1]


def test_torch_compile_makes_one_graph_of_it(runs):
    compiled = torch.compile(cubek.linear, fullgraph=True, backend="eager")
    assert_same(compiled(*layer(), "relu"), functional.linear(*layer()).relu())
    torch.compiler.reset()
    assert [run.problem.epilogue for run in runs] == ["bias_relu"]


def test_a_default_device_does_not_stop_it(runs):
    x, w, bias = layer()
    with torch.device("meta"):
        got = cubek.linear(x, w, bias), cubek.matmul(x, w.T)
        assert torch.empty(1).is_meta
    assert_same(got, (functional.linear(x, w, bias), x @ w.T))
    assert len(runs) == 2


def test_another_mode_beside_a_default_device_still_sees_the_call(runs):
    a, b = pair()
    torch.set_default_device("cpu")
    try:
        assert_same(SCENARIOS["function mode"](cubek.matmul, a, b), 2 * (a @ b))
        assert not runs
        assert_same(cubek.matmul(a, b), a @ b)
    finally:
        torch.set_default_device(None)
    assert len(runs) == 1


def test_remembered_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(serving, "REMEMBERED_CALLS", 4)
    _, w, bias = layer()
    for m in range(1, 12):
        cubek.linear(integers(m, 16), w, bias)
        assert 0 < len(serving.current.launches) <= 4
