"""Invented results and trials for reports. No time here was measured."""

import math
import random
from dataclasses import replace

from cubek.core.blueprint import Blueprint
from cubek.core.hardware import Origin
from cubek.core.result import Timing
from cubek.core.tiling import Size, TilingScheme
from cubek.core.trial import State, Trial
from cubek.core.usage import Usage
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.lookup.table import Table
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.problem import MatmulProblem
from cubek.ops.user.problem import KernelProblem
from tests.lookup.made_up import CPU, CPU_BLUEPRINT, blueprint, finalist, result

# Both claim to be probed, since a report draws nothing for a simulated device.
CARD = replace(CATALOGUE["a100"], id="made-up-card", name="A made-up card", origin=Origin.PROBED)
HOST = replace(CPU, origin=Origin.PROBED)
HOSTILE = "</title></svg><img src=x onerror=alert(1)><script>alert(1)</script>\"'&amp; $\\nope{$ 漢"
WEIGHTS = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (1024, 4096), (128256, 4096))


class Trials:
    """The same trials for every problem."""

    def __init__(self, *trials, usages=()):
        self._trials, self.asked, self.usages = list(trials), [], lambda: usages

    def trials(self, device, problem, toolchain):
        self.asked.append(problem)
        return self._trials


def timed(speedup, depth=3, **fields):
    return Trial(blueprint(depth), State.OK, "", (100 / speedup,), (100.0,), **fields)


def on_host(m, own_us=50.0, dtype="fp32", **fields):
    """The vendor takes 100 us."""
    problem = MatmulProblem(m, 64, 64, dtype)
    return result(problem, finalist(CPU_BLUEPRINT, own_us), **{"device": HOST.id} | fields)


def users_result(name, size, own_us=50.0, device=HOST, knob="BLOCK"):
    config = Blueprint(op="kernel", strategy="config", knobs={knob: 64 if size < 4096 else 256})
    problem = KernelProblem(name, ("n",), (size,), ("x=fp32",))
    return result(problem, finalist(config, own_us), device=device.id)


def _on_card(problem, chance):
    gemm = problem.gemm
    rows = min(max(16, 1 << gemm.m.bit_length() - 1), 128)
    tiling = TilingScheme(
        Size(16, 8, 16), Size(rows // 16, 4, 4), Size(1, 2 + 2 * (gemm.n > 5000), 1)
    )
    ours = blueprint(
        chance.randint(2, 5),
        op=problem.op,
        strategy=f"{problem.op}_{'split_k' if gemm.m < 16 else 'pipelined'}",
        tiling=tiling,
    )
    vendor_us = 3 + problem.operations / 2.4e8 + problem.operand_bytes / 1.5e6
    own_us = vendor_us / math.exp(chance.gauss(0.25 - 0.03 * math.log2(gemm.m), 0.1))
    return result(problem, finalist(ours, own_us), device=CARD.id, vendor=Timing(vendor_us, 0.0))


def card_table(rows=14):
    """A language model's products at `rows` values of M, some convolutions and a user's kernel."""
    chance = random.Random(0)
    sizes = sorted({round(2 ** (13 * step / (rows - 1))) + step for step in range(rows)})
    problems = [MatmulProblem(m, n, k, "bf16", b_layout="col") for m in sizes for n, k in WEIGHTS]
    problems += [
        ConvProblem(
            (8, 64 << stage, 56 >> stage, 56 >> stage), (64 << stage,) * 2 + (taps,) * 2, "fp16"
        )
        for stage in range(4)
        for taps in (1, 3)
    ]
    entries = [_on_card(problem, chance) for problem in problems]
    entries += [users_result("softmax", 256 << step, 70 + 8 * step, CARD) for step in range(6)]
    return Table([CARD], entries)


def hostile_report_inputs():
    """`HOSTILE` wherever a user's text can reach a report, and a word too long for any screen."""
    device = replace(HOST, id=HOSTILE, name=HOSTILE + "w" * 150, arch=HOSTILE)
    users = users_result(HOSTILE, 512, device=device, knob=HOSTILE)
    ours = result(
        MatmulProblem(8, 64, 64),
        finalist(replace(CPU_BLUEPRINT, strategy=HOSTILE)),
        device=device.id,
        toolchain=replace(users.toolchain, compiler=HOSTILE + "\ud800\x00"),
    )
    crash = Trial(blueprint(strategy=HOSTILE), State.CRASH, HOSTILE + "w" * 300)
    return Table([device, HOST], [users, ours, on_host(4)]), Trials(
        *[timed(1.5)] * 7, crash, usages=[Usage.of(HOSTILE.replace("/", "|"), {users.problem: 3})]
    )
