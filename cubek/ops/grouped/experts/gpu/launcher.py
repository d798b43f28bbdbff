"""Running a layer's launches on torch's tensors. No size is read back, so a graph can hold them."""

from typing import Any

import torch
from torch import Tensor

from cubek.core.operand import Geometry
from cubek.kernels import torch_private
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.launcher import Loader, bind_step, finished
from cubek.kernels.launch import Launch, out_strides_of
from cubek.ops.grouped.experts.gpu.launches import LayerLaunches
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.gpu.launcher import multiplier


def bind(
    load: Loader,
    planned: LayerLaunches,
    problem: ExpertsProblem,
    geometry: Geometry,
    torch_device: str,
) -> Launch:
    allocate = torch_private.allocator(torch_device.partition(":")[0])
    sort, add_up = bind_step(load, planned.sort), bind_step(load, planned.sum)
    first, second = multiplier(load, planned.gate_up), multiplier(load, planned.down)
    slots, dtype = problem.tokens * problem.top_k, TORCH_DTYPES[problem.dtype]
    routed = (problem.experts + 2 * slots,)
    narrow, wide = (slots * problem.intermediate,), (slots * problem.hidden,)
    shape, strides = geometry.out_shape, out_strides_of(problem, geometry)

    def launch(
        hidden: Tensor,
        gate_up: Tensor,
        down: Tensor,
        index: Tensor,
        weights: Tensor,
        gate_up_bias: Any = None,
        down_bias: Any = None,
        gate_up_scales: Any = None,
        gate_up_zero_points: Any = None,
        down_scales: Any = None,
        down_zero_points: Any = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            out = allocate(shape, strides, dtype)
        routing = allocate(routed, (1,), torch.int32)
        gated, results = allocate(narrow, (1,), dtype), allocate(wide, (1,), dtype)
        sort(index, routing)
        first(hidden, gate_up, gated, routing, gate_up_bias, gate_up_scales, gate_up_zero_points)
        second(gated, down, results, routing, down_bias, down_scales, down_zero_points)
        add_up(results, weights, routing, out)
        return out

    return finished(launch, planned.down.inputs[1])
