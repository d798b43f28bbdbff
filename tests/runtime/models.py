"""Small models, and tables in which our kernels win whatever those run."""

from contextlib import contextmanager
from dataclasses import replace
from heapq import nsmallest

import pytest
import torch
from torch import nn
from torch.nn import functional

import cubek
from cubek.core.result import Timing
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.runtime.intercept import everywhere
from tests.runtime.tables import result

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")  # it is gone from torch 2.16
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


class Mixer(nn.Module):
    """Every spelling of a plain product."""

    def __init__(self):
        super().__init__()
        self.w, self.bias = nn.Parameter(torch.randn(16, 16) / 4), nn.Parameter(torch.randn(16))

    def forward(self, x):
        rows = x.flatten(0, 1)
        rows = torch.addmm(self.bias, rows, self.w) + rows.mm(self.w)
        x = functional.linear(rows, self.w, self.bias).view_as(x) @ self.w
        return torch.bmm(torch.softmax(torch.matmul(x, x.mT) / 16, -1), x)


class Net(nn.Module):
    PRODUCTS = 9

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3, padding=1)
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16, bias=False)
        self.mixer = Mixer()

    def forward(self, images, *, scale=1.0):
        x = self.conv(images).flatten(2).mT.contiguous()
        return self.mixer(self.down(self.up(x).relu_())) * scale


def seeded(kind=Net):
    torch.manual_seed(0)
    return kind()


def images(batch=2):
    return torch.randn(batch, 3, 4, 5, generator=torch.Generator().manual_seed(batch))


def table_winning(problems, lost=lambda problem: False, **fields):
    """Torch wins the problems that are `lost`, and those that we have no kernel for."""
    device, entries = find_device("cpu"), []
    for problem in problems:
        offered = (each.blueprint for each in selection.offer(device, problem).candidates)
        # The smallest tile is the quickest to build, and most problems share it.
        smallest = nsmallest(1, offered, key=lambda each: each.tiling.tile.m * each.tiling.tile.n)
        entry = result(device.hardware, problem, *smallest, **fields)
        entries.append(replace(entry, vendor=Timing(1.0, 0.0)) if lost(problem) else entry)
    return cubek.Table([device.hardware], entries)


@contextmanager
def applied(table):
    """As in a process under `cubek-tune exec`."""
    cubek.use(table)
    everywhere.serve(table)
    try:
        yield
    finally:
        everywhere.serve(cubek.Table())


def problems_of(run):
    """Those that `run` and its backward pass ask for under an empty table."""
    cubek.use(cubek.Table())
    if isinstance(out := run(), torch.Tensor) and out.requires_grad:
        leaves = [node.variable for node in _nodes(out.grad_fn) if hasattr(node, "variable")]
        torch.autograd.grad(out.sin().sum(), leaves)
    return list(cubek.stats().misses)


def _nodes(node):
    return {node}.union(*(_nodes(earlier) for earlier, _ in node.next_functions if earlier))


def tune_for(model, *inputs, **options):
    """Optimize `model`, and serve it from a table of its forward and backward problems."""
    cubek.optimize(model)
    cubek.use(table_winning(problems_of(lambda: model(*inputs)), **options))
    return model


def shifted(tensor, offset):
    """As in a mapped safetensors file whose header has an odd length."""
    memory = bytearray(offset) + tensor.detach().numpy().tobytes()
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=offset).view(tensor.shape)
