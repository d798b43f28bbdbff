"""Results, through Triton's interpreter: exact integers, bounded error and guard bands."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from cubek import MatmulProblem
from cubek.autotune.measure.checker import Checker
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind, map_cubes
from cubek.core.tiling import GlobalPartition
from cubek.kernels import selection
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.kernels.gpu.jit.placement import flat_index, position
from cubek.kernels.gpu.simulation import interpret
from tests.gpu.blueprints import sized

pytestmark = [pytest.mark.torch, pytest.mark.triton, pytest.mark.usefixtures("one_torch_thread")]

DEVICE = InterpreterDevice()
FAMILIES = ["matmul_pipelined", "matmul_double_tma_cmma", "matmul_simple_unit"]
ORDERS = [
    CubeOrder(),
    CubeOrder(OrderKind.COL_MAJOR),
    CubeOrder(OrderKind.SWIZZLE_ROW, 2),
    CubeOrder(OrderKind.SWIZZLE_COL, 3),
]
PLANS = [
    CountPlan(PlanKind.FLATTENED),
    CountPlan(PlanKind.SM_FIRST, 1),
    CountPlan(PlanKind.CUBE_FIRST, 0.25),
    CountPlan(PlanKind.SPREAD),
]


def fault(problem, blueprint, device=DEVICE):
    launch = selection.prepare(device, problem, blueprint, problem.geometry)
    return Checker(problem, "cpu").check(launch).fault


@pytest.mark.parametrize("strategy", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "a_layout", "b_layout", "batch"),
    [
        ("fp16", "row", "row", 1),
        ("bf16", "row", "col", 2),
        ("fp16", "col", "col", 1),
        ("fp32", "col", "row", 2),
    ],
)
def test_each_family_is_right_on_ragged_sizes(strategy, dtype, a_layout, b_layout, batch):
    precision = "tf32" if "cmma" in strategy else "ieee"
    problem = MatmulProblem(
        72, 40, 56, dtype, batch=batch, a_layout=a_layout, b_layout=b_layout, precision=precision
    )
    assert fault(problem, sized(DEVICE, problem, strategy)) is None


@settings(max_examples=20)
@given(
    sizes=st.tuples(*[st.integers(1, 70)] * 3),
    dtype=st.sampled_from(["fp16", "bf16", "fp32"]),
    layouts=st.tuples(*[st.sampled_from(["row", "col"])] * 2),
    align_bytes=st.sampled_from([4, 16]),
    split_k=st.integers(1, 4),
    atomic=st.booleans(),
)
def test_any_size_alignment_and_split_is_right(sizes, dtype, layouts, align_bytes, split_k, atomic):
    problem = MatmulProblem(
        *sizes, dtype, a_layout=layouts[0], b_layout=layouts[1], align_bytes=align_bytes
    )
    split = {"split_k": split_k, "atomic": atomic and split_k > 1}
    assert fault(problem, sized(DEVICE, problem, "matmul_pipelined", **split)) is None


@pytest.mark.parametrize("atomic", [False, True])
def test_tma_splits_k_across_a_batch(atomic):
    problem = MatmulProblem(24, 40, 136, "bf16", batch=2, b_layout="col")
    blueprint = sized(DEVICE, problem, "matmul_double_tma_cmma", split_k=4, atomic=atomic)
    assert fault(problem, blueprint) is None


@triton.jit
def record_places(places, x_cubes, y_cubes, WORK: tl.constexpr):
    x, y, z = position(flat_index(), x_cubes, y_cubes, WORK)
    tl.store(places + 3 * flat_index(), x)
    tl.store(places + 3 * flat_index() + 1, y)
    tl.store(places + 3 * flat_index() + 2, z)


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: plan.kind)
def test_the_device_places_cubes_as_the_core_does(order, plan):
    counts = (5, 4, 2)
    mapping = map_cubes(counts, order, plan, 12, (64, 13, 3))
    gx, gy, gz = mapping.grid
    places = torch.full((gz, gy, gx, 3), -1, dtype=torch.int32)
    work = SimpleNamespace(order=order.kind.value, order_width=order.width)
    interpret(record_places, mapping.grid, places, *counts[:2], work)
    for z, y, x in torch.cartesian_prod(*map(torch.arange, (gz, gy, gx))).tolist():
        expected = mapping.locate((x, y, z))
        found = tuple(places[z, y, x].tolist())
        assert found == expected if expected else found[2] >= counts[2]


@pytest.mark.parametrize(
    ("order", "plan"), [*zip(ORDERS, PLANS, strict=True), (CubeOrder(), CountPlan())]
)
def test_idle_cubes_and_overhanging_partitions_write_nothing(order, plan):
    device = InterpreterDevice()
    device.hardware = replace(device.hardware, workers=5, max_grid=(7, 5, 3))
    problem = MatmulProblem(40, 36, 16, "fp16", batch=3)
    placement = {"order": order, "count_plan": plan, "global_partition": GlobalPartition(2, 1, 2)}
    blueprint = sized(device, problem, "matmul_pipelined", (16, 16, 16), 2, **placement)
    assert fault(problem, blueprint, device) is None


@pytest.mark.parametrize("strategy", FAMILIES)
@pytest.mark.parametrize(
    ("rows", "lead"),
    [(256, 2**23 - 8), (264, 2**23 - 8), (40, 2**26)],
    ids=["just under", "just over", "inside one tile"],
)
def test_rows_around_two_to_the_31_elements_are_right(strategy, rows, lead):
    problem = MatmulProblem(rows, 16, 32, "fp16")
    # Only the pages that are touched are ever allocated.
    a = torch.empty(rows, lead, dtype=torch.float16)[:, :32].random_(-3, 4)
    b = torch.empty(32, 16, dtype=torch.float16).random_(-3, 4)
    borrowed = sized(DEVICE, MatmulProblem(64, 16, 32, "fp16"), strategy)
    geometry = replace(problem.geometry, a_lead=lead)
    result = selection.prepare(DEVICE, problem, borrowed, geometry)(a, b)
    assert torch.equal(result.double(), a.double() @ b.double())


@pytest.mark.parametrize("strategy", FAMILIES)
def test_batches_past_two_to_the_31_elements_are_right(strategy):
    problem, stride = MatmulProblem(8, 16, 32, "fp16", batch=3), 2**30 + 64
    a = torch.empty(3, stride, dtype=torch.float16)[:, :256].random_(-3, 4).view(3, 8, 32)
    b = torch.empty(32, 16, dtype=torch.float16).random_(-3, 4)
    geometry = replace(problem.geometry, a_batch=stride, b_batch=0)
    result = selection.prepare(DEVICE, problem, sized(DEVICE, problem, strategy), geometry)(a, b)
    assert torch.equal(result.double(), a.double() @ b.double())


def test_an_output_past_two_to_the_31_elements_is_written_in_place():
    problem = MatmulProblem(40960, 128256, 16, "fp16")
    blueprint = sized(
        DEVICE,
        problem,
        "matmul_pipelined",
        (64, 256, 16),
        4,
        order=CubeOrder(),
        count_plan=CountPlan(),
    )
    a = torch.empty(40960, 16, dtype=torch.float16).random_(-3, 4)
    b = torch.empty(16, 128256, dtype=torch.float16).random_(-3, 4)
    out = torch.empty(40960, 128256, dtype=torch.float16)
    launch = selection.prepare(DEVICE, problem, blueprint, problem.geometry)
    builder = triton.runtime.interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        # Of 320,640 cubes, run only the last.
        patch.setattr(
            builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", (639, 500, 0))
        )
        run = triton.runtime.interpreter.GridExecutor.__init__
        patch.setattr(
            triton.runtime.interpreter.GridExecutor,
            "__init__",
            lambda self, fn, names, grid, *rest: run(self, fn, names, (1, 1, 1), *rest),
        )
        launch(a, b, out=out)
    assert torch.equal(out[-64:, -256:].double(), a[-64:].double() @ b[:, -256:].double())


@pytest.mark.parametrize("strategy", ["matmul_pipelined", "matmul_simple_unit"])
def test_identity_times_large_integers_is_exact_in_fp32(strategy):
    problem = MatmulProblem(32, 32, 32)
    numbers = torch.arange(2049, 2049 + 32 * 32, dtype=torch.float32).view(32, 32)
    blueprint = sized(DEVICE, problem, strategy, (32, 32, 16))
    launch = selection.prepare(DEVICE, problem, blueprint, problem.geometry)
    assert torch.equal(launch(torch.eye(32), numbers), numbers)
