"""Blueprints of a chosen size for grouped products and layers of experts."""

from cubek.core.blueprint import Blueprint, Schedule
from cubek.core.routine import accepted, routines_of
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.gpu.planning.kernel import BlockSettings
from cubek.kernels.gpu.planning.placement import FLAT, ONE_STAGE, Placement
from cubek.kernels.gpu.planning.product import StageProduct
from cubek.ops.grouped.experts.problem import ExpertsProblem

SMALL_LAYER = ExpertsProblem(4, 24, 16, 3, 2, "bf16")


def down(m=16, n=32, k=32, planes=2, depth=2, cubes_per_sm=0, tma=False, **others):
    return {
        f"down_{name}": value for name, value in (locals() | others).items() if name != "others"
    }


def ragged(device, problem, transport, block=(16, 32, 32), planes=2, stays=False, depth=2, **knobs):
    name = f"{problem.op}_{transport}"
    item, settings = routines_of("gpu")[name].item(problem), BlockSettings(Size(*block), planes)
    share = StageProduct.swapping if knobs.get("swapped") else StageProduct.of
    blueprint = Blueprint(
        op=problem.op,
        strategy=name,
        tiling=accepted(share(device.hardware, item, settings)).tiling(ONE_STAGE),
        order=Placement().order,
        count_plan=FLAT,
        pipeline_depth=depth,
        schedule=Schedule.PERSISTENT if stays else Schedule.TILED,
        knobs=(down() if problem.op == "experts" else {}) | knobs,
    )
    return selection.force(device, problem, blueprint)


def small_layer(device):
    """Tests that compile share this one."""
    return ragged(device, SMALL_LAYER, "tma", dependent_launch=True, **down(tma=True))
