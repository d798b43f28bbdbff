"""A launch as a C function: what it is given, what it keeps, and a torch that it cannot read."""

import subprocess
import sys

import pytest
import torch

import cubek
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from tests.runtime.operand_views import assert_same, integers
from tests.runtime.tables import PROBLEM, cpu_blueprint

pytestmark = pytest.mark.torch

A, B = integers(PROBLEM.m, PROBLEM.k), integers(PROBLEM.k, PROBLEM.n)


class Subclass(torch.Tensor):
    pass


@pytest.fixture
def launch():
    return selection.prepare(find_device("cpu"), PROBLEM, cpu_blueprint(), PROBLEM.geometry)


def test_any_tensor_with_memory_is_an_operand(launch):
    with torch.inference_mode():
        inferred = A.clone()
    for a in (A, inferred, torch.nn.Parameter(A), A.as_subclass(Subclass)):
        assert_same(launch(a, B, None, None, out=None), A @ B)
    out = torch.empty(PROBLEM.m, PROBLEM.n)
    assert launch(A, B, out=out) is out
    assert_same(out, A @ B)


def test_an_address_stands_for_its_tensor(launch):
    assert_same(launch(A, B.data_ptr()), A @ B)


def test_what_has_no_address_is_an_error_and_runs_nothing(launch):
    out = torch.zeros(PROBLEM.m, PROBLEM.n)
    with pytest.raises(AttributeError, match="data_ptr"):
        launch(A, "b", out=out)
    with pytest.raises(RuntimeError, match="storage"):
        launch(A.to_sparse(), B, out=out)
    with pytest.raises(TypeError, match="keyword"):
        launch(A, B, result=out)
    assert not out.any()


def test_calls_neither_keep_nor_lose_a_reference(launch):
    out, strategy = torch.empty(PROBLEM.m, PROBLEM.n), cpu_blueprint()

    def counts():
        for _ in range(50):
            launch(A, B, out=out), cubek.matmul(A, B, strategy)
            with pytest.raises(AttributeError):
                launch(A, "b", out=out)
        return [sys.getrefcount(each) for each in (A, B, out, strategy)]

    counts()
    assert counts() == counts()
    assert sys.getrefcount(launch(A, B)) == sys.getrefcount(A @ B)


UNREADABLE = """
import torch, cubek
from cubek.kernels import torch_private
from cubek.runtime.dispatch import serving
torch_private.implementation_of = lambda tensor: (tensor._cdata, 12345)
a, b = torch.ones(8, 16), torch.ones(16, 24)
for _ in range(3):
    assert torch.equal(cubek.matmul(a, b, "cpu_gemm"), a @ b)
assert serving.current.shortcuts.guarded and not serving.current.shortcuts.by_signature
"""


def test_a_torch_whose_tensors_lie_otherwise_is_asked_in_python():
    subprocess.run([sys.executable, "-c", UNREADABLE], check=True)
