"""Calls that only torch can honour go to torch, even where our kernel has served their shapes."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import cubek
from tests.lookup.child_python import HASTY
from tests.runtime.models import HAS_TORCHSCRIPT
from tests.runtime.operand_views import assert_is_product, assert_same, integers, pair
from tests.runtime.tables import cpu_blueprint, cpu_table_for_any_shape

pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore:.*(torch.jit|beta state|prototype stage|deprecated)"),
]


class Subclass(torch.Tensor):
    pass


class DoublingDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        return out * 2 if function is torch.ops.aten.mm.default else out


class DoublingFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        return out * 2 if function is torch.matmul else out


def tangent(matmul, a, b):
    with torch.no_grad(), forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(matmul(forward_ad.make_dual(a, a + 1), b)))


def inside(context):
    def scenario(matmul, a, b):
        with context():
            return matmul(a, b)

    return scenario


def traced_by(trace):
    """A trace that missed the product would replay the old one on new operands."""
    return lambda matmul, a, b: trace(lambda x, y: matmul(x, y), a, b)(a + 1, b)


def converted(convert):
    return lambda matmul, a, b: matmul(convert(a), convert(b))


def subclass(matmul, a, b):
    out = matmul(a, b.as_subclass(Subclass))
    return type(out) is Subclass, out.as_subclass(torch.Tensor)


def nested(matmul, a, b):
    return matmul(
        torch.nested.nested_tensor([a, a[:3]]), torch.nested.nested_tensor([b, b])
    ).unbind()


def fake(matmul, a, b):
    with torch._subclasses.FakeTensorMode() as mode:
        return matmul(mode.from_tensor(a), mode.from_tensor(b)).shape


SCENARIOS = {
    "forward AD": tangent,
    "autocast": inside(lambda: torch.autocast("cpu", torch.bfloat16)),
    "dispatch mode": inside(DoublingDispatch),
    "function mode": inside(DoublingFunctions),
    "fx": traced_by(lambda f, *operands: torch.fx.symbolic_trace(f)),
    "make_fx": traced_by(lambda f, *operands: make_fx(f)(*operands)),
    "pre-dispatch": traced_by(lambda f, *operands: make_fx(f, pre_dispatch=True)(*operands)),
    "vmap": lambda matmul, a, b: torch.vmap(matmul, (0, None))(torch.stack([a, -a]), b),
    "func.grad": lambda matmul, a, b: torch.func.grad(lambda x: matmul(x, b).sum())(a),
    "functionalize": lambda matmul, a, b: torch.func.functionalize(matmul)(a, b),
    "subclass": subclass,
    "fake": fake,
    "sparse COO": lambda matmul, a, b: matmul(a.to_sparse(), b),
    "sparse CSR": lambda matmul, a, b: matmul(a.to_sparse_csr(), b),
    "nested": nested,
    "meta": converted(lambda x: x.to("meta")),
    "lazy negation": lambda matmul, a, b: matmul(torch._neg_view(a), b),
    "lazy zeros": lambda matmul, a, b: matmul(torch._efficientzerotensor(a.shape), b).clone(),
    "float64": converted(torch.Tensor.double),
    "bfloat16": converted(torch.Tensor.bfloat16),
    "int32": converted(torch.Tensor.int),
    "complex": converted(lambda x: torch.complex(x, x + 1).conj()),
}
if HAS_TORCHSCRIPT:
    SCENARIOS["jit.trace"] = traced_by(lambda f, *args: torch.jit.trace(f, args, check_trace=False))
each_scenario = pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)


@pytest.fixture(autouse=True)
def already_served(fresh_runtime, runs):
    cubek.use(cpu_table_for_any_shape())
    for strategy in (None, cpu_blueprint()):
        cubek.matmul(*pair(), strategy)
    assert len(runs) == 2
    runs.clear()


@each_scenario
@pytest.mark.parametrize("strategy", [None, "vendor"])
def test_torch_serves(scenario, strategy, runs):
    got = scenario(lambda a, b: cubek.matmul(a, b, strategy), *pair())
    assert_same(got, scenario(torch.matmul, *pair()))
    assert not runs
    cubek.matmul(*pair())
    assert len(runs) == 1


_IN_BF16 = ("autocast", "bfloat16")


@pytest.mark.parametrize("name", _IN_BF16)
def test_a_named_strategy_serves_bf16_as_torch_does(name, runs):
    got = SCENARIOS[name](lambda a, b: cubek.matmul(a, b, "cpu_gemm"), *pair())
    assert_same(got, SCENARIOS[name](torch.matmul, *pair()))
    assert len(runs) == 1


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in _IN_BF16])
def test_a_named_strategy_is_refused(name):
    scenario = SCENARIOS[name]
    for strategy in ("cpu_gemm", cpu_blueprint()):
        with pytest.raises(cubek.Refusal):
            scenario(lambda a, b, strategy=strategy: cubek.matmul(a, b, strategy), *pair())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_ours_serves_parameters_when_no_gradient_is_wanted(context, runs):
    a, weight = integers(8, 16), torch.nn.Parameter(integers(24, 16))
    with context():
        out, expected = cubek.matmul(a, weight.T), torch.matmul(a, weight.T)
        assert_is_product(cubek.matmul(weight, a.T), weight, a.T)
    assert len(runs) == 2
    assert_same(out, expected)
    assert (type(out), out.requires_grad) == (torch.Tensor, False)
    assert out.is_inference() == expected.is_inference()


def test_our_output_can_join_a_graph(runs):
    scale = torch.ones((), requires_grad=True)
    a, b = pair()
    cubek.matmul(a, b).mul_(scale).sum().backward()
    assert len(runs) == 1
    assert_same(scale.grad, (a @ b).sum())


_FIRST_USE = """
import torch, cubek
compiled = torch.compile(lambda a: cubek.matmul(a, a), fullgraph=True, backend="eager")
print(compiled(torch.ones(2, 2)).tolist())
"""


def test_the_first_use_of_all_may_be_inside_a_compiled_function(pytestconfig):
    command = [sys.executable, "-c", HASTY + _FIRST_USE]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.stdout == "[[2.0, 2.0], [2.0, 2.0]]\n", done.stderr
