"""Running a grouped product's launch on torch's tensors."""

from typing import Any

from torch import Tensor

from cubek.core.operand import Geometry
from cubek.core.problem import GemmProblem
from cubek.kernels import torch_private
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.launcher import Loader, Runner, bind_step, describers_of, finished
from cubek.kernels.launch import Launch, out_strides_of
from cubek.ops.grouped.gpu.launches import RaggedLaunch


def multiplier(load: Loader, planned: RaggedLaunch) -> Runner:
    """It takes A, B, the output, the offsets, a bias, scales and zero points."""
    return bind_step(load, planned.step, describers_of(planned.inputs))


def bind(
    load: Loader, planned: RaggedLaunch, problem: GemmProblem, geometry: Geometry, torch_device: str
) -> Launch:
    allocate = torch_private.allocator(torch_device.partition(":")[0])
    multiply, dtype = multiplier(load, planned), TORCH_DTYPES[problem.dtype]
    shape, strides = geometry.out_shape, out_strides_of(problem, geometry)

    def launch(
        a: Tensor,
        b: Tensor,
        offs: Tensor,
        scales: Any = None,
        zero_points: Any = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            out = allocate(shape, strides, dtype)
        multiply(a, b, out, offs, None, scales, zero_points)
        return out

    return finished(launch, planned.inputs[1])
