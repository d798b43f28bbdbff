"""Outside a CUDA graph the host's cost counts, and inside one it does not."""

import pytest
import torch

import cubek
from cubek.core.result import Finalist, Timing
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.runtime.compile.operators import ops
from cubek.runtime.dispatch import guards
from tests.runtime.tables import gpu_blueprint, table_of

pytestmark = [pytest.mark.torch, pytest.mark.triton]

PROBLEM = cubek.MatmulProblem(8, 16, 32, "fp16")


@pytest.mark.parametrize("matmul", [cubek.matmul, lambda a, b: ops.matmul(a, b, None)])
def test_warming_up_loads_the_kernel_that_only_a_capture_will_run(monkeypatch, matmul):
    capturing, loads, launches = False, [], []
    monkeypatch.setattr(guards, "is_capturing", lambda on_card: capturing)
    load = InterpreterDevice.load

    def watched_load(self, variant, grid):
        loads.append((variant, capturing))
        run = load(self, variant, grid)
        return lambda *arguments: (launches.append(capturing), run(*arguments))

    monkeypatch.setattr(InterpreterDevice, "load", watched_load)
    ours = Finalist(gpu_blueprint(PROBLEM), Timing(4.0, 0.0, host_us=20.0))
    vendor = Timing(6.0, 0.0, host_us=8.0)
    cubek.use(
        table_of("interpreter", PROBLEM, finalists=(ours,), vendor=vendor), device="interpreter"
    )
    a, b = torch.ones(8, 32).half(), torch.ones(32, 16).half()
    for capturing in (False, True):  # noqa: B007
        assert torch.equal(matmul(a, b), torch.full((8, 16), 32).half())
    assert launches == [True]
    assert {variant for variant, _ in loads} == {variant for variant, during in loads if not during}
