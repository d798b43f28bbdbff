"""How a call's tensors meet the kernel: all that differs between a matmul and a convolution."""

from dataclasses import dataclass, replace
from typing import Any

from cubek.core.mapping import Triple
from cubek.core.operand import Geometry
from cubek.kernels.gpu.forming import operand_forms
from cubek.kernels.gpu.forms import OperandForm, OutputForm, WindowForm
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.steps import Box, Input
from cubek.ops.matmul.problem import MatmulProblem


@dataclass(frozen=True)
class Binding:
    gemm: MatmulProblem  # that the kernel walks
    divisors: Triple  # of its M, N and K
    inputs: tuple[Input, Input]
    out: OutputForm
    out_sizes: Triple  # the output as matrices with no padding: rows, columns and how many
    phases: WindowForm = WindowForm()
    conv: Any = 0  # a matmul has no such sizes, and a kernel cannot go without the argument
    conv_divisors: Any = 1
    out_box: Box | None = None


def matrix_input(form: OperandForm, shape: Triple, batch_stride: int, lead: int) -> Input:
    """`shape` is the matrices, and the rows and columns of one."""
    if form.transport != "tma":
        return Input(form, batch_stride, lead)
    count, *matrix = shape
    matrix = matrix if form.layout == "row" else matrix[::-1]
    box = Box(matrix, [lead, 1])
    if count > 1:
        box = Box(
            [count if batch_stride else 1, *matrix], [batch_stride or lead * matrix[0], lead, 1]
        )
    return Input(replace(form, batched=count > 1), batch_stride, lead, box)


def bind_matmul(kernel: GpuKernel, out: OutputForm, geometry: Geometry) -> Binding:
    problem, block, widths = kernel.task.problem, kernel.span, kernel.widths
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    wide = max(geometry.a_lead, geometry.b_lead, n) * max(block.m, block.n, block.k) >= 2**31
    lhs, rhs = operand_forms(kernel, wide)
    inputs = (
        matrix_input(lhs, (batch, m, k), geometry.a_batch, geometry.a_lead),
        matrix_input(rhs, (batch, k, n), geometry.b_batch, geometry.b_lead),
    )
    divisors = size_divisors(kernel, widths.width("out"))
    out, box = matrix_output(replace(out, wide=wide), (batch, m, n))
    return Binding(problem, divisors, inputs, out, (m, n, batch), out_box=box)


def matrix_output(out: OutputForm, shape: Triple) -> tuple[OutputForm, Box | None]:
    """Dense matrices as TMA writes them, if it does."""
    if out.box is None:
        return out, None
    described = matrix_input(out.box, shape, shape[1] * shape[2], shape[2])
    return replace(out, box=described.form), described.box


def size_divisors(kernel: GpuKernel, of_columns: int) -> Triple:
    """A size is a multiple of each vector that runs along it."""
    problem, a, b = kernel.task.problem, kernel.widths.width("a"), kernel.widths.width("b")
    a_rows, b_rows = problem.a_layout == "row", problem.b_layout == "row"
    return (
        1 if a_rows else a,
        max(of_columns, b if b_rows else 1),
        max(a if a_rows else 1, 1 if b_rows else b),
    )
