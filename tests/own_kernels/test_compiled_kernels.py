"""Under torch.compile, a user's kernel keeps the one config that was checked for the call."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import cubek
from cubek.core.result import Finalist, Result, Timing
from cubek.kernels.discovery import current_toolchain, find_device
from cubek.ops.user.problem import KernelProblem
from cubek.ops.user.source import blueprint_of

pytestmark = [
    pytest.mark.torch,
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::cubek.CubekWarning"),
]

CONFIGS = [
    triton.Config({"BLOCK": 32}),
    triton.Config({"BLOCK": 64}),
    triton.Config({"BLOCK": 64}, num_warps=8),
]


@triton.jit
def _double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def without_the_first(configs, named_args, **kwargs):
    return configs[1:]


@pytest.mark.parametrize(
    ("n", "dynamic", "prune", "kept"),
    [
        (128, False, None, 2),
        (200, False, None, 0),
        (128, True, None, 0),
        (200, False, without_the_first, 1),
    ],
)
def test_the_graph_has_the_winner_or_else_the_first_config(n, dynamic, prune, kept, monkeypatch):
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    monkeypatch.setattr("torch.utils._triton.has_triton", lambda *_, **__: True)  # it wants a card
    kernel = cubek.tunable(CONFIGS, ["n"], prune_configs_by={"early_config_prune": prune})(_double)
    hardware = find_device("interpreter").hardware
    entry = Result(
        device=hardware.id,
        problem=KernelProblem(kernel._name, ("n",), (128,), ("x=float32", "out=float32")),
        toolchain=replace(current_toolchain(hardware), source=kernel._digest),
        finalists=(Finalist(blueprint_of(CONFIGS[2]), Timing(1.0, 0.0)),),
        vendor=Timing(9.0, 0.0),
        trials=2,
    )
    left = []

    def backend(graph, inputs):
        (call,) = [node for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
        left.extend(kernel_side_table.get_kernel(call.kwargs["kernel_idx"]).configs)
        return lambda *_: (torch.ones(1),)

    def double(x):
        kernel[(4,)](x, out := torch.empty_like(x), len(x))
        return out

    cubek.use(cubek.Table([hardware], [entry]), device="interpreter")
    torch.compiler.reset()
    try:
        torch.compile(double, backend=backend, fullgraph=True, dynamic=dynamic)(torch.ones(n))
    finally:
        cubek.use(cubek.Table())
    assert list(map(blueprint_of, left)) == [blueprint_of(CONFIGS[kept])]
