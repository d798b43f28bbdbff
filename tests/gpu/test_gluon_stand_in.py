"""The stand-in must fail a kernel that would race or hang on a card."""

import inspect
import textwrap
import types

import pytest
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from cubek import MatmulProblem
from cubek.autotune.measure.checker import Checker
from cubek.kernels import selection
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.kernels.gpu.gluon import kernel as ring
from cubek.kernels.gpu.gluon import output, specialized, stages
from cubek.kernels.gpu.hazards import HazardError
from cubek.kernels.gpu.jit import kernel as plain
from cubek.kernels.gpu.jit import splits
from tests.gpu.arrangements import CASES, reuse_scratch
from tests.gpu.blueprints import sized

pytestmark = [pytest.mark.torch, pytest.mark.triton]

DEVICE = InterpreterDevice()
PROBLEM = MatmulProblem(8, 8, 160, "fp16")


def plant(monkeypatch, kernel, old, new):
    """Change one piece of a kernel's own source."""
    source = textwrap.dedent(inspect.getsource(kernel.fn))
    assert old in source
    module = compile(source.replace(old, new), "planted", "exec")
    code = next(item for item in module.co_consts if isinstance(item, types.CodeType))
    monkeypatch.setattr(kernel.fn, "__code__", code)
    # The interpreter compiles a plain kernel again from its source, and keeps that.
    planted = types.FunctionType(code, kernel.fn.__globals__)
    planted.__annotations__ = kernel.fn.__annotations__
    monkeypatch.setitem(interpreter.InterpretedFunction.rewritten_fn, kernel.fn, planted)


def check(strategy):
    launch = selection.prepare(DEVICE, PROBLEM, sized(DEVICE, PROBLEM, strategy), PROBLEM.geometry)
    return Checker(PROBLEM, "cpu").check(launch).fault


@pytest.mark.parametrize(
    ("strategy", "kernel", "old", "new", "hazard"),
    [
        (
            "simple_async_cyclic_mma",
            ring.walk_ring,
            "hw.wait_for_copies(AHEAD",
            "(AHEAD",
            "missing wait",
        ),
        ("double_async_cyclic_cmma", ring.walk_ring, "(AHEAD - 1 if", "(AHEAD if", "missing wait"),
        (
            "double_async_cyclic_mma",
            ring.walk_ring,
            "hw.wait_for_copies(0)",
            "pass",
            "missing wait",
        ),
        ("double_async_cyclic_mma", ring._deposit, "hw.commit_copies()", "pass", "missing wait"),
        ("double_tma_mma", ring.walk_ring, "hw.wait(ring", "(ring", "missing wait"),
        ("double_tma_mma", ring.walk_ring, "done // KERNEL.depth % 2", "0", "missing wait"),
        ("double_tma_mma", stages.request, "LHS.cube_bytes +", "2 * LHS.cube_bytes +", "deadlock"),
        ("double_tma_mma", stages.publish, "hw.fence()", "pass", "missing fence"),
        ("simple_cyclic_cmma", stages.publish, "hw.fence()", "pass", "missing fence"),
        ("simple_cyclic_mma", stages.publish, "hw.barrier()", "pass", "missing barrier"),
        ("ordered_double_mma", ring._deposit, "hw.barrier()", "pass", "missing barrier"),
        ("double_cyclic_cmma", stages.multiply, "(IN_FLIGHT,", "(2,", "missing wait"),
        ("specialized_tma_cmma", specialized._walk, "hw.wait(ring", "(ring", "missing wait"),
        (
            "specialized_tma_cmma",
            specialized._walk,
            "done + 1 - RUNNING, done >= start + RUNNING",
            "done + 1, True",
            "is refilled",
        ),
        ("specialized_tma_cmma", specialized._walk, "group_mma(0", "group_mma(1", "missing wait"),
        (
            "specialized_tma_mma",
            specialized.produce,
            "hw.wait(empty",
            "(empty",
            "arrivals|missing wait",
        ),
        ("specialized_tma_mma", specialized.produce, "depth + 1) % 2", "depth) % 2", "deadlock"),
        ("specialized_cyclic_cmma", specialized._walk, "hw.fence()", "pass", "missing fence"),
        ("specialized_tma_mma", specialized._release, "hw.fence()", "pass", "missing fence"),
        (
            "specialized_cyclic_mma",
            ring.gluon_kernel,
            "32 * KERNEL.loader_planes",
            "1",
            "arrivals",
        ),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, strategy, kernel, old, new, hazard):
    plant(monkeypatch, kernel, old, new)
    with pytest.raises(HazardError, match=hazard):
        check(f"matmul_{strategy}")


@pytest.mark.parametrize(
    ("case", "kernel", "old", "new", "hazard"),
    [
        (
            "cooperative",
            specialized.walk_in_teams,
            "KERNEL.lhs.parts * KERNEL.rhs.parts",
            "1",
            "missing|deadlock",
        ),
        ("ping-pong", specialized.consume, "hw.wait(turns", "(turns", "missing|deadlock"),
        ("ping-pong", specialized._walk, "hw.arrive(turns", "(turns", "deadlock"),
        ("TMA store", output._store_box, "hw.wait_for_stores(OTHERS)", "pass", "missing wait"),
        (
            "TMA store",
            output._store_box,
            "(OTHERS)\n    hw.barrier()",
            "(OTHERS)",
            "missing barrier",
        ),
        (
            "TMA store",
            output._store_box,
            "hw.fence()\n    hw.barrier()",
            "hw.fence()",
            "missing barrier",
        ),
        ("TMA store", output._store_box, "hw.fence()", "pass", "missing fence"),
        ("TMA store", output.retire_staging, "hw.wait_for_stores(0)", "pass", "work in flight"),
        ("cluster", specialized.produce, "len(empty)", "1", "the other cube may be reading"),
        ("cluster", specialized.produce, "len(empty)", "1, 2", "others may be reading"),
        ("cluster", stages.begin_work, "hw.cluster_barrier()", "pass", "may not be set up"),
        ("cluster", stages.end_work, "hw.cluster_barrier()", "pass", "retired signal"),
        ("fp8", specialized._add_promoted, "short, KERNEL, 0)", "short, KERNEL, 1)", "is refilled"),
        ("block scales by halves", specialized._add_promoted, "(PART + 1) %", "PART %", "missing"),
        (
            "block scales by halves",
            specialized.produce,
            "hw.arrive_after_copies(",
            "dict(x=",
            "missing",
        ),
        ("swapped", stages.begin_work, "await_earlier_launch()", "pass", "the launch before"),
        ("swapped ring", ring.walk_ring, "await_earlier_launch()", "pass", "the launch before"),
        ("swapped plain", plain.multiply_kernel, "await_earlier_launch()", "pass", "launch before"),
        ("swapped", splits.take_ticket, "tl.debug_barrier()", "pass", "others are still storing"),
        ("tensor memory", specialized.drain, "hw.wait(ready", "(ready", "deadlock"),
        ("tensor memory", specialized.issue, "hw.wait(drained", "(drained", "missing|deadlock"),
        ("tensor memory", specialized.issue, "[empty.index(slot)]", "[]", "deadlock"),
        (
            "tensor memory",
            specialized.issue,
            "hw.arrive_after_mma(ready.index(buffer)",
            "hw.arrive(ready.index(buffer), True",
            "missing wait",
        ),
        ("tensor memory", specialized.drain, "== STRIPS - 1", "== 0", "missing barrier"),
        ("tensor memory copies", specialized.issue, "hw.fence()", "pass", "missing fence"),
        ("two cubes", ring.gluon_kernel, 'RHS.cluster == "cols"', "False", "other cube"),
        ("two cubes", specialized.walk_in_tensor_memory, "1, True", "1, False", "other cube"),
    ],
)
def test_a_fault_in_an_arrangement_is_caught(monkeypatch, case, kernel, old, new, hazard):
    launch, problem = CASES[case].launch(), CASES[case].problem
    plant(monkeypatch, kernel, old, new)
    with pytest.raises((HazardError, InterpreterError), match=hazard):
        Checker(problem, "cpu").check(launch)


@pytest.mark.parametrize(
    ("case", "kernel", "old", "new"),
    [
        ("swapped", specialized.consume, "open_ticket(", "("),
        ("swapped", splits.take_ticket, "tl.store(ticket, 0, is_last)", "pass"),
        ("swapped teams", splits._ticket, "+ TEAM", ""),
        ("fp8", stages.multiply, "not KERNEL.promoted", "True"),
        ("tensor memory", specialized.issue, "use_acc=step > first", "use_acc=True"),
        ("tensor memory idle split", specialized.drain, "KERNEL.may_idle", "False"),
    ],
)
def test_a_fault_that_is_no_race_gives_a_wrong_result(monkeypatch, case, kernel, old, new):
    reuse_scratch(monkeypatch, 0)
    plant(monkeypatch, kernel, old, new)
    assert CASES[case].fault()


def test_planting_nothing_changes_nothing(monkeypatch):
    plant(monkeypatch, specialized.consume, "done = 0", "done = 1 - 1")
    assert check("matmul_specialized_tma_cmma") is None
