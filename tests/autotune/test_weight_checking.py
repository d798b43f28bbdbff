"""The check and the timing of products with a quantized weight or block scales."""

import random
from dataclasses import replace

import pytest
import torch

from cubek import MatmulProblem
from cubek.autotune.measure import operands
from cubek.autotune.measure.checker import Checker
from cubek.autotune.measure.timers import WallTimer
from cubek.kernels.cpu.device import CpuDevice
from cubek.kernels.layouts import Rows, Weight, arranged, dequantized, layout_of, reading
from cubek.kernels.vendor import ACTIVATIONS, vendor_for

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]

FORMATS = [("int8", 0, False), ("int8", 64, True), ("int4", 128, True), ("int4", 32, False)]
FORMATS += [("fp8", 128, False), ("mxfp4", 32, False)]


def kernel(problem, damage=lambda weight: None, rounds_to=torch.float32):
    def launch(a, b, bias, _, scales, zero_points, *, out):
        weight = Weight(b.t(), scales, zero_points).each(torch.clone)
        damage(weight)
        dense = dequantized(weight, problem.weight_format, problem.group_size, torch.float32)
        sums = a.float() @ dense.to(rounds_to).float().t() + (0 if bias is None else bias)
        return out.copy_(ACTIVATIONS[problem.activation](sums))

    return launch


def misplacing(field, row, place):
    """One element is read from its neighbour's place, the first that holds another number."""

    def damage(weight):
        flat = weight[field].view(-1)
        at = row * weight[field].shape[1] + place % weight[field].shape[1]
        numbers = flat.float()
        if flat.dtype == torch.uint8:  # MXFP4 has two zeros
            numbers = numbers.masked_fill(numbers == 8, 0)
        others = (numbers.roll(-at) != numbers[at]).nonzero()
        flat[at] = flat[(at + int(others[0])) % len(flat)]

    return damage


@pytest.mark.parametrize(("dtype", "epilogue"), [("bf16", "none"), ("fp32", "bias_relu")])
@pytest.mark.parametrize(("format", "group", "zero_points"), FORMATS)
def test_one_misplaced_value_scale_or_zero_point_is_caught(
    format, group, zero_points, dtype, epilogue
):
    fields = {"weight_format": format, "group_size": group, "zero_points": zero_points}
    problem = MatmulProblem(1, 24, 4160, dtype, epilogue=epilogue, **fields)
    checker, draws = Checker(problem, "cpu"), random.Random(0)
    assert checker.check(kernel(problem)).fault is None
    for field in range(2 + zero_points):
        for _ in range(12):
            # A ReLU hides a column whose bias is negative enough, as it would in any product.
            row, place = draws.randrange(24) * (epilogue == "none"), draws.randrange(4160)
            assert checker.check(kernel(problem, misplacing(field, row, place))).fault, (field, row)


def test_rounding_the_weight_to_the_inputs_type_is_caught():
    problem = MatmulProblem(16, 64, 256, "bf16", weight_format="int4", group_size=32)
    assert Checker(problem, "cpu").check(kernel(problem, rounds_to=torch.bfloat16)).fault


@pytest.mark.parametrize("m", [2, 260])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("format", "group", "zero_points"), [*FORMATS, ("packed", 0, False)])
def test_torchs_own_call_is_near_the_reference(format, group, zero_points, dtype, m):
    fields = {"weight_format": format, "group_size": group, "zero_points": zero_points}
    problem = MatmulProblem(m, 144, 208, dtype, epilogue="bias_silu", **fields)
    error = Checker(problem, "cpu").measure_error(vendor_for(problem)).error
    assert error < 3 * problem.out_type.roundoff + 1e-6


@pytest.mark.parametrize(("operand", "at"), [(3, (2, 1)), (4, (1, 1))])
def test_one_misplaced_block_scale_is_caught(operand, at):
    def kernel(is_right):
        def launch(*given, out):
            a, b, _, a_scale, b_scale = given = [t if t is None else t.clone() for t in given]
            if not is_right:
                given[operand][at] = given[operand][at[0], at[1] - 1]
            rows = a.float() * a_scale.repeat_interleave(128, 1)[:, :300]
            spread = b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
            return out.copy_(rows @ (b.float() * spread[:300, :200]))

        return launch

    checker = Checker(MatmulProblem(3, 200, 300, "fp8", scaling="block"), "cpu")
    assert checker.check(kernel(True)).fault is None
    assert "small integers" in checker.check(kernel(False)).fault


@pytest.mark.parametrize(
    ("problem", "copies"),
    [
        (MatmulProblem(1, 256, 256, b_layout="col"), 4),
        (MatmulProblem(1, 256, 256, epilogue="bias"), 4),
        (MatmulProblem(1, 512, 512, weight_format="int4"), 8),
        (MatmulProblem(1, 256, 256), 1),
        (MatmulProblem(1, 64, 64, b_layout="col"), 1),
    ],
    ids=str,
)
def test_a_cpu_times_a_layer_on_weights_that_have_left_the_cache(problem, copies, monkeypatch):
    monkeypatch.setattr(operands, "cold_bytes", lambda: 2**20)
    seen = []

    def launch(a, b, *others):
        seen.append((a.data_ptr(), b.data_ptr()))

    marked = reading(Rows("int4"), launch) if problem.weight_format else launch
    sample = WallTimer(CpuDevice(), problem).sampler(marked)
    while len(seen) < 2 * copies:
        sample()
    assert len(set(seen)) == copies and len({a for a, _ in seen}) == 1
    assert seen[:copies] == seen[copies : 2 * copies]


@pytest.mark.parametrize("rival", ["mkl", "onednn"])
@pytest.mark.parametrize(("dtype", "epilogue"), [("fp32", "bias_gelu"), ("bf16", "none")])
def test_a_compiled_graphs_rival_has_its_weight_packed_and_passes_the_check(rival, dtype, epilogue):
    problem = MatmulProblem(
        5, 48, 40, dtype, weight_format="packed", epilogue=epilogue, rival=rival
    )
    launch = vendor_for(problem)
    assert Checker(problem, "cpu").check(launch).fault is None
    weight = arranged(layout_of(launch), operands.random_operands(problem, "cpu"))[1]
    assert weight.is_mkldnn or dtype != "fp32" or not torch.backends.mkl.is_available()
    assert problem.family != replace(problem, rival="").family
