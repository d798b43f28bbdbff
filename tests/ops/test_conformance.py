"""What every operation must do. A new one needs only its samples here."""

import copy
import pickle
from dataclasses import replace
from functools import wraps

import pytest

from cubek import ConvProblem, ExpertsProblem, GroupedProblem, MatmulProblem, Table
from cubek.core.blueprint import VENDORS
from cubek.core.errors import InputError
from cubek.core.operation import OPS, part
from cubek.core.problem import GemmProblem, Problem, problem_from_json
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.user.problem import KernelProblem
from cubek.workloads.sources import read_source
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work
from tests.lookup.made_up import GPU

SAMPLES = [
    MatmulProblem(33, 48, 64, b_layout="col", epilogue="bias_gelu"),
    MatmulProblem(24, 32, 48, "fp16", batch=3, a_layout="col"),
    MatmulProblem(24, 32, 64, "int8", b_layout="col", scaling="row"),
    MatmulProblem(3, 48, 96, weight_format="int4", group_size=32, zero_points=True),
    MatmulProblem(3, 48, 96, weight_format="mxfp4"),
    ConvProblem((2, 16, 9, 9), (32, 16, 3, 3), padding=1, epilogue="bias"),
    ConvProblem((2, 16, 12), (16, 8, 3), "fp16", stride=2, groups=2, pass_="data_grad"),
    GroupedProblem(37, 48, 64, 5, b_layout="col"),
    GroupedProblem(37, 48, 64, 5, "bf16", pass_="weight_grad", skew=1.2),
    GroupedProblem(9, 48, 96, 3, weight_format="int4", group_size=32, zero_points=True),
    ExpertsProblem(11, 64, 48, 6, 2),
    ExpertsProblem(11, 64, 48, 6, 3, epilogue="bias_swigluoai", b_layout="row", interleaved=True),
    ExpertsProblem(5, 64, 32, 4, 2, weight_format="mxfp4", group_size=32),
    KernelProblem("softmax", ("rows", "cols"), (64, 100), ("x=fp16",)),
    EngineProblem("vllm", "moe", 16, 256, 512, experts=8, top_k=2),
    EngineProblem("sglang", "dense", 4, 256, 512, 0, 0, "fp16", "fp8_w8a8", 128, 128),
]
every_problem = pytest.mark.parametrize("problem", SAMPLES, ids=str)
every_product = pytest.mark.parametrize(
    "problem", [each for each in SAMPLES if each.product], ids=str
)


def test_every_operation_has_samples():
    assert {each.op for each in SAMPLES} == set(OPS) == set(Problem.kinds())


@every_problem
def test_a_problem_is_a_value(problem):
    twins = [problem_from_json(problem.to_json()), pickle.loads(pickle.dumps(problem))]
    assert {problem, copy.deepcopy(problem), *twins} == {problem}
    assert len({each.family for each in SAMPLES}) == len(SAMPLES)
    assert problem.size_ratio(problem) == 1 and min(problem.extents) > 0 and problem.caption


@every_problem
def test_a_sweep_file_holds_it(problem, tmp_path):
    write_sweep_file(tmp_path / "one.toml", [Work(problem, 7)])
    (work,) = read_source(str(tmp_path / "one.toml"))
    assert (work.problem, work.calls) == (problem, 7)


@every_problem
def test_torch_serves_it_when_nothing_is_tuned_and_no_other_operations_kernel_does(problem):
    hit = Table([GPU]).lookup(problem)
    assert (hit.match, hit.blueprint) == ("default", VENDORS[problem.op])
    others = (replace(VENDORS[op], strategy="other") for op in OPS if op != problem.op)
    assert all(each.refusal(problem, GPU) for each in others)


@every_product
def test_a_longer_one_is_of_its_family_and_one_unit_away(problem):
    longer = problem.with_length(2 * problem.extents[0])
    assert (longer.family, longer.size_ratio(problem)) == (problem.family, 2)
    assert longer.point("cpu")[0] - problem.point("cpu")[0] == pytest.approx(1)
    assert longer.operations == 2 * problem.operations
    assert longer.operand_bytes > problem.operand_bytes
    assert problem.with_extents(problem.extents) == problem
    with pytest.raises(InputError):
        problem.with_length(0)


@every_product
def test_it_can_be_cut_down_and_grown_for_a_check(problem):
    _, fields = max(
        problem.cuts(), key=lambda cut: cut[0] * (replace(problem, **cut[1]) != problem)
    )
    assert replace(problem, **fields).operand_bytes < problem.operand_bytes
    assert all(each.operations > problem.operations for each in problem.grown(64))


@pytest.mark.torch
@every_product
def test_the_vendor_passes_the_check_and_a_wrong_launch_does_not(problem):
    from cubek.kernels.discovery import find_device

    with part(problem.op, "check").rig(find_device("cpu"), problem) as rig:
        if problem.element_bytes != 2:  # torch's CPU sums 16-bit convolutions in 16 bits
            assert rig.check(rig.vendor).fault is None
        negated = wraps(rig.vendor)(lambda *operands, out: rig.vendor(*operands, out=out).neg_())
        assert rig.check(negated).fault


@pytest.mark.torch
@pytest.mark.triton
@pytest.mark.parametrize("name", ["cpu", "interpreter"])
@every_product
def test_a_back_end_runs_it_rightly_or_says_why_not(problem, name):
    from cubek.kernels import selection
    from cubek.kernels.discovery import find_device

    offer = selection.offer(device := find_device(name), problem)
    assert offer.candidates or (name == "cpu" and problem.dtype != "fp32")
    assert all(refusal.reason for _, refusal in offer.refusals)
    for candidate in offer.candidates[:1]:
        with part(problem.op, "check").rig(device, problem) as rig:
            assert rig.check(rig.prepare(candidate.blueprint)).fault is None


@pytest.mark.torch
@every_product
def test_torchs_own_call_of_it_is_read_as_it(problem):
    if not part(problem.op, "call").READERS:  # torch runs it as many calls, so it is met at a layer
        assert not part(problem.op, "call").operators_for(problem)
        return
    import cubek
    from cubek.autotune.measure.operands import random_operands
    from cubek.kernels.vendor import vendor_for

    if problem.in_type.is_quantized:  # on a CPU, torch has only a widened product
        problem = replace(problem, dtype="fp32", out_dtype="", scaling="none")
    if problem.gemm.weight_format:  # and with fp32 inputs, only a dequantized one
        problem = replace(problem, weight_format="", group_size=0, zero_points=False)
    with cubek.capture() as seen:
        vendor_for(problem)(*random_operands(problem, "cpu"))
    unfused = problem
    if problem.is_fused:
        unfused = replace(problem, epilogue="bias" if problem.has_bias else "none")
    assert [(each.family, each.extents) for each in seen.calls] == [
        (unfused.family, unfused.extents)
    ]
    assert list(seen.calls.values()) == [1]
    assert set(part(problem.op, "call").operators_for(unfused)) <= set(
        part(problem.op, "call").READERS
    )


def test_those_that_our_kernels_run_have_every_part():
    for op in GemmProblem.kinds():
        assert all(part(op, name) for name in ("spelling", "check", "vendor", "call", "gpu", "cpu"))
