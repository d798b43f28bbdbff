"""Small cases of each way to arrange a kernel, on devices so small that cubes take many stages."""

from dataclasses import dataclass, field, replace

import pytest
import torch
from torch._C._dynamo import guards

from cubek import MatmulProblem
from cubek.autotune.measure.checker import Checker
from cubek.core.blueprint import Schedule
from cubek.core.tiling import GlobalPartition
from cubek.kernels import selection
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.kernels.gpu.planning import triton_release
from tests.gpu.blueprints import sized

TMA, COPIES = "matmul_specialized_tma_cmma", "matmul_specialized_cyclic_cmma"
PING_PONG, CLUSTER, SWAPPED = {"consumers": "ping_pong"}, {"cluster": 2}, {"swapped": True}
STAYS = {"schedule": Schedule.PERSISTENT}
BOXED = STAYS | {"tma_store": True}
STREAM = {"schedule": Schedule.STREAM_K}
GATHERED = {"split_k": 3, "in_launch": True}
EARLY = {"dependent_launch": True}

TALL = MatmulProblem(280, 136, 72, "bf16", b_layout="col", epilogue="bias_relu")
TURNED = MatmulProblem(264, 136, 40, "fp16", batch=2, a_layout="col")
DECODE = MatmulProblem(5, 136, 200, "bf16", b_layout="col", epilogue="bias")
FP8 = MatmulProblem(136, 136, 144, "fp8", b_layout="col", scaling="row")
BLOCKS = MatmulProblem(296, 136, 272, "fp8", b_layout="col", scaling="block")
INT8 = MatmulProblem(136, 264, 144, "int8", b_layout="col")


def small(card, workers=2):
    device = InterpreterDevice()
    device.hardware = replace(CATALOGUE[card], workers=workers)
    return device


def needs(release):
    if refusal := triton_release.refusal("this", release):
        pytest.skip(str(refusal))


def needs_clusters(knobs):
    if "cluster" in knobs:
        needs(triton_release.HAS_CLUSTERS)


@dataclass(frozen=True)
class Case:
    card: str
    problem: MatmulProblem
    strategy: str
    block: tuple
    planes: int = 4
    knobs: dict = field(default_factory=dict)
    placement: dict = field(default_factory=dict)

    def blueprint(self, device):
        needs_clusters(self.knobs)
        if (self.card, self.problem.dtype) == ("b200", "int8"):
            needs(triton_release.HAS_INT8_TCGEN05)
        shape = (self.block, self.planes, None, self.knobs)
        return sized(device, self.problem, self.strategy, *shape, **self.placement)

    def launch(self):
        device = small(self.card)
        geometry = self.problem.geometry
        return selection.prepare(device, self.problem, self.blueprint(device), geometry)

    def fault(self):
        return Checker(self.problem, "cpu").check(self.launch()).fault


def h100(*fields):
    return Case("h100", *fields)


def b200(*fields):
    return Case("b200", *fields)


CASES = {
    "cooperative": h100(TALL, TMA, (128, 128, 32), 8, {}, STAYS),
    "cooperative along N": h100(TURNED, TMA, (64, 128, 32), 8, {}, STREAM),
    "cooperative copies": h100(TALL, COPIES, (128, 128, 32), 8, {}, {"split_k": 2}),
    "cooperative mma": h100(TALL, "matmul_specialized_tma_mma", (128, 128, 32), 8, {}, STAYS),
    "cooperative splits": h100(TALL, TMA, (128, 256, 32), 8, {}, GATHERED),
    "TMA store": h100(TALL, TMA, (128, 256, 32), 8, {}, BOXED | EARLY),
    "TMA store of batches": h100(TURNED, TMA, (128, 128, 32), 4, {}, BOXED),
    "ping-pong": h100(TALL, TMA, (64, 128, 32), 4, PING_PONG, BOXED),
    "ping-pong stream": h100(TALL, COPIES, (64, 256, 32), 4, PING_PONG, STREAM),
    "ping-pong partition": h100(
        TALL, TMA, (128, 128, 32), 4, PING_PONG, {"global_partition": GlobalPartition(2, 2)}
    ),
    "cluster": h100(TALL, TMA, (128, 128, 32), 8, CLUSTER, BOXED),
    "cluster ping-pong": h100(TURNED, TMA, (64, 128, 32), 4, CLUSTER | PING_PONG, STAYS),
    "swapped": h100(DECODE, TMA, (8, 64, 64), 4, SWAPPED, GATHERED | EARLY),
    "swapped teams": h100(DECODE, TMA, (8, 128, 64), 8, SWAPPED, GATHERED),
    "swapped ring": h100(
        DECODE, "matmul_double_async_cyclic_cmma", (16, 64, 64), 4, SWAPPED, GATHERED | EARLY
    ),
    "swapped plain": h100(DECODE, "matmul_pipelined", (16, 64, 64), 4, SWAPPED, GATHERED | EARLY),
    "swapped plain TMA": h100(
        replace(DECODE, b_layout="row"), "matmul_double_tma_cmma", (16, 64, 64), 4, SWAPPED, STREAM
    ),
    "plain strips": h100(TALL, "matmul_double_tma_cmma", (128, 256, 32), 8, {}, STAYS),
    "plain strips of splits": h100(TALL, "matmul_pipelined", (128, 128, 32), 4, {}, GATHERED),
    "fp8": h100(FP8, TMA, (128, 128, 64), 8, {}, BOXED),
    "fp8 copies": h100(FP8, COPIES, (128, 128, 64), 8, {}, GATHERED),
    "fp8 fast": h100(replace(FP8, precision="fast"), TMA, (128, 256, 64), 8, {}, BOXED),
    "fp8 swapped": h100(replace(FP8, m=3), TMA, (8, 64, 64), 4, SWAPPED, GATHERED),
    "fp8 by halves": h100(replace(FP8, m=296), TMA, (256, 128, 64), 8, {}, STREAM),
    "block scales by halves": h100(BLOCKS, TMA, (256, 128, 128), 8, {}, BOXED),
    "block scales copies": h100(BLOCKS, COPIES, (128, 128, 64), 8, {}, STAYS),
    "block scales cluster": h100(BLOCKS, TMA, (128, 128, 128), 8, CLUSTER, STAYS),
    "resident": h100(DECODE, TMA, (8, 64, 64), 4, SWAPPED | {"resident": 4}, GATHERED),
    "resident teams": h100(DECODE, TMA, (8, 128, 64), 8, SWAPPED | {"resident": 2}, EARLY),
    "int8": h100(INT8, TMA, (128, 256, 64), 8, {}, BOXED),
    "tensor memory": b200(TALL, TMA, (128, 128, 32), 4, {}, BOXED | EARLY),
    "tensor memory copies": b200(TURNED, COPIES, (128, 128, 32), 4, {}, STREAM),
    "tensor memory idle split": b200(TALL, TMA, (128, 256, 64), 4, {}, GATHERED),
    "tensor memory swapped": b200(DECODE, TMA, (16, 128, 64), 4, SWAPPED, GATHERED),
    "tensor memory fp8": b200(FP8, TMA, (128, 256, 64), 4, {}, STAYS),
    "tensor memory int8": b200(INT8, TMA, (128, 256, 64), 4, {}, BOXED),
    "two cubes": b200(TALL, TMA, (128, 128, 32), 4, CLUSTER, BOXED),
    "two cubes turned": b200(TURNED, TMA, (128, 128, 32), 4, CLUSTER, STAYS),
    "fnuz": Case(
        "mi300x", replace(FP8, m=40, n=40, dtype="fp8_fnuz"), "matmul_pipelined", (64, 64, 64)
    ),
}


def reuse_scratch(monkeypatch, byte):
    """Every launch gets the memory that the last one left, as from torch's allocator."""
    allocate, kept = guards._empty_strided_cpu, {}

    def reused(sizes, strides, dtype):
        fresh = allocate(sizes, strides, dtype)
        if len(sizes) > 1:
            return fresh
        fresh.view(torch.uint8).fill_(byte)
        return kept.setdefault((sizes, dtype), fresh)

    monkeypatch.setattr(guards, "_empty_strided_cpu", reused)
