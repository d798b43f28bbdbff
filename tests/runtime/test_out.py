"""`matmul` and `linear` write into a tensor that the caller gives."""

import pytest
import torch
from torch.testing import assert_close

import cubek
from cubek import MatmulProblem
from tests.runtime.models import table_winning

pytestmark = pytest.mark.torch

CALLS = {
    "matmul": lambda x, w, bias, **out: cubek.matmul(x, w.t(), **out),
    "linear": lambda x, w, bias, **out: cubek.linear(x, w, bias, "gelu", **out),
}


@pytest.fixture(params=CALLS)
def call(request, fresh_runtime):
    square = (
        MatmulProblem(16, 16, 16, b_layout="col", epilogue=each) for each in ("none", "bias_gelu")
    )
    cubek.use(table_winning(square))
    return CALLS[request.param]


def operands(*leading):
    return torch.randn(*leading, 16), torch.randn(16, 16), torch.randn(16)


@pytest.mark.parametrize("strategy", [None, "vendor", "cpu_gemm"])
@pytest.mark.parametrize("leading", [(16,), (2, 8), (), (0,), (500,)])
def test_it_holds_the_result_and_is_returned(call, leading, strategy):
    given, out = operands(*leading), torch.full((*leading, 16), torch.nan)
    version = out._version
    assert call(*given, out=out, strategy=strategy) is out
    assert_close(out, call(*given), atol=1e-4, rtol=1e-4)
    assert out._version > version


def test_our_kernel_writes_it_with_no_copy(call, runs):
    given, out = operands(16), torch.empty(16, 16)
    call(*given, out=out)
    with torch.profiler.profile() as profile:
        call(*given, out=out)
    assert len(runs) == 2 and "aten::copy_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "pick", [lambda x: x, lambda x: torch.empty(16, 16).t(), lambda x: torch.empty(0)]
)
def test_an_operand_a_view_or_an_empty_tensor_will_do(call, pick):
    given = operands(16)
    expected, out = call(*given), pick(given[0])
    assert call(*given, out=out) is out
    assert_close(out, expected)


@pytest.mark.parametrize(
    "out",
    [torch.ones(16, 8), torch.ones(16, 16).double(), torch.ones(16, 16).requires_grad_(), [1]],
)
def test_any_other_is_refused_and_kept(call, out):
    with pytest.raises(cubek.InputError, match="out"):
        call(*operands(16), out=out)
    assert torch.as_tensor(out).eq(1).all()


def test_under_torch_compile(call):
    given, out = operands(16), torch.empty(16, 16)
    torch.compile(lambda: call(*given, out=out), backend="aot_eager", fullgraph=True)()
    assert_close(out, call(*given))
