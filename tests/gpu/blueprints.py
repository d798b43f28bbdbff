"""Blueprints of a chosen size, made by the routines themselves."""

from dataclasses import replace

from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.gpu.planning.kernel import BlockSettings
from cubek.kernels.gpu.planning.placement import Placement
from cubek.kernels.gpu.planning.strategy import Buffering
from cubek.ops.matmul.gpu import ROUTINES as GPU_ROUTINES


def chosen(device, routine, problem, block, planes, knobs):
    """The routine's first kernel of this block that has these knobs."""
    rows = 16 if block[0] == 8 and knobs else block[0]  # swapped, it narrows to the problem
    settings = BlockSettings(Size(rows, *block[1:]), planes)
    kernels = routine.microkernel.candidates(device.hardware, routine.item(problem), settings)
    return next(kernel for kernel in kernels if knobs.items() <= kernel.knobs.items())


def sized(
    device, problem, strategy, block=(64, 32, 32), planes=4, depth=None, knobs=None, **placement
):
    routine, knobs = GPU_ROUTINES[strategy], knobs or {}
    # Planning offers no block larger than its problem, so plan for a larger one, aligned alike.
    roomy = replace(problem, **{axis: getattr(problem, axis) + 1024 for axis in "mnk"})
    if knobs.get("swapped"):
        roomy = replace(roomy, m=block[0])
    kernel = chosen(device, routine, roomy, block, planes, knobs)
    depth = depth or (1 if routine.strategy.buffering == Buffering.SIMPLE else 2)
    made = routine.candidate(device.hardware, replace(kernel, depth=depth), Placement(**placement))
    return selection.force(device, problem, made.blueprint)
