"""What the convolutions read, write and allocate, on every ISA that can be run or emulated."""

from random import Random

import pytest

from cubek.ops.conv.cpu import ROUTINES
from cubek.ops.conv.cpu.depthwise import DepthwiseTile
from cubek.ops.conv.problem import ConvProblem
from tests.cpu.conv_cases import (
    assert_convolves,
    cases_for,
    form_name,
    operands_of,
    random_blueprint,
    small_tiles,
)
from tests.cpu.gemm_cases import FLOAT_ISAS, Case
from tests.cpu.gemm_driver import Driver

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]


@pytest.fixture(scope="module", params=small_tiles(FLOAT_ISAS), ids=form_name)
def driver(request, tmp_path_factory):
    strategy = "cpu_depthwise" if isinstance(request.param, DepthwiseTile) else "cpu_conv"
    return Driver(request.param, tmp_path_factory.mktemp("driver"), strategy, fused=True)


def test_sums_are_exact_within_the_buffers_and_the_planned_scratch(driver):
    for index, (problem, blueprint) in enumerate(cases_for(driver.tile, 40)):
        case, threads = Case(problem, blueprint, problem.geometry), 1 + index % 3
        operands, out = operands_of(problem), problem.tensors[2]
        for answer in driver.run(case, *operands, threads=threads):
            assert answer.status == 0
            got = answer.out.as_strided(out.shape, out.strides)
            assert_convolves(got, problem, operands, blueprint)
            assert answer.scratch_bytes <= ROUTINES[blueprint.strategy].scratch_bytes(
                problem, blueprint, threads
            )


def test_a_failed_allocation_is_reported(driver):
    problem = ConvProblem((1, 20, 9, 9), (20, 1, 3, 3), groups=20, layout="channels_last")
    blueprint = random_blueprint(Random(0), driver.tile, problem)
    case = Case(problem, blueprint, problem.geometry)
    answer, _ = driver.run(case, *operands_of(problem), allocations=0)
    assert answer.status == (ROUTINES[blueprint.strategy].scratch_bytes(problem, blueprint, 1) > 0)
