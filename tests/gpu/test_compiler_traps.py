"""Kernels that Triton 3.6 compiles wrongly without a word are refused there, by name."""

import pytest
import triton
import triton.language as tl
from triton.compiler import ASTSource

from cubek import MatmulProblem, Refusal
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import compiler
from cubek.kernels.gpu.launches import plan_launches
from tests.gpu.blueprints import sized

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="traps of Triton 3.6"),
]

H100 = find_device("h100")


@triton.jit
def middle_axis_sum(a, b, out):
    square = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(
        out + square, tl.sum(tl.load(a + square)[:, :, None] * tl.load(b + square)[None, :, :], 1)
    )


@triton.jit
def specialized_with_host_descriptors(a, b, out, steps):
    row = tl.program_id(0) * 128
    sums = tl.zeros((128, 128), tl.float32)
    for step in tl.range(0, steps, warp_specialize=True):
        sums = tl.dot(a.load([row, step * 64]), b.load([step * 64, 0]), sums)
    rows = row + tl.arange(0, 128)
    tl.store(out + rows[:, None] * 128 + tl.arange(0, 128)[None, :], sums)


def audit_as(strategy, problem, function, *types):
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)))
    made = triton.compile(source, target=compiler.target(H100.hardware), options={"num_warps": 4})
    blueprint = sized(H100, problem, strategy)
    planned = plan_launches(H100.hardware, problem, blueprint, problem.geometry).kernel
    compiler.refuse_traps(planned, made)


def test_a_sum_that_became_a_tf32_product_is_refused():
    with pytest.raises(
        Refusal, match=r"Triton 3\.6\S* miscompiles matmul_simple_unit: silent TF32"
    ):
        audit_as("matmul_simple_unit", MatmulProblem(32, 32, 32), middle_axis_sum, *["*fp32"] * 3)


def test_a_specialized_loop_whose_buffers_no_longer_fit_its_descriptors_is_refused():
    types = ("tensordesc<fp16[128, 64]>", "tensordesc<fp16[64, 128]>", "*fp32", "i32")
    with pytest.raises(Refusal, match="matmul_double_tma_cmma: descriptor mismatch"):
        problem = MatmulProblem(128, 128, 128, "fp16")
        audit_as("matmul_double_tma_cmma", problem, specialized_with_host_descriptors, *types)


def test_our_unit_kernel_is_refused_where_it_would_run_on_blackwells_tensor_cores():
    b200, problem = find_device("b200"), MatmulProblem(128, 128, 128, "bf16")
    with pytest.raises(Refusal, match="miscompiles matmul_simple_unit: silent TF32"):
        b200.build(problem, sized(b200, problem, "matmul_simple_unit", (64, 64, 16)))
