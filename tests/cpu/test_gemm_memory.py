"""What the kernel reads, writes and allocates, on every ISA that can be run or emulated."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cubek.core.tiling import Level, Size
from cubek.ops.matmul.problem import MatmulProblem
from tests.cpu.gemm_cases import (
    FLOAT_ISAS,
    HOST_ISAS,
    Case,
    blueprint_of,
    both_forms,
    cases,
    exact_product,
    shipped_tiles,
    tile_name,
)
from tests.cpu.gemm_driver import Driver

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]


@pytest.fixture(scope="module", params=both_forms(FLOAT_ISAS), ids=tile_name)
def driver(request, tmp_path_factory):
    return Driver(request.param, tmp_path_factory.mktemp("driver"))


def answer_to(driver, problem, blueprint, **options):
    case = Case(problem, blueprint, problem.geometry)
    return driver.run(case, *case.operands(), **options)[0]


@settings(max_examples=60)
@given(data=st.data())
def test_sums_are_exact_and_nothing_is_touched_past_an_edge(driver, data):
    case = data.draw(cases(driver.tile))
    a, b = case.operands()
    for answer in driver.run(case, a, b):
        assert answer.status == 0
        assert torch.equal(answer.out, exact_product(a, b))


def tiles_along_n():
    tiles = [tile for isa in HOST_ISAS[:1] for tile in shipped_tiles(isa) if not tile.along_k]
    return [*tiles, *(replace(tile, cols=tile.isa.lanes) for tile in tiles[:1])]


@pytest.mark.parametrize("tile", tiles_along_n(), ids=tile_name)
def test_b_of_any_width_is_read_in_place_and_only_within_its_edges(tile, tmp_path):
    driver, blueprint = Driver(tile, tmp_path), blueprint_of(tile, pack="none")
    for n in range(1, 2 * tile.cols + tile.isa.lanes + 2):
        problem = MatmulProblem(tile.rows + 1, n, 19)
        case = Case(problem, blueprint, problem.geometry)
        a, b = case.operands()
        for answer in driver.run(case, a, b):
            assert torch.equal(answer.out.flatten(), exact_product(a, b).flatten())
            assert (answer.scratch_bytes == 0) == (n >= tile.isa.lanes)


def test_scratch_is_bounded_by_the_cache_blocks(driver):
    blueprint = blueprint_of(driver.tile, partition=Size(2, 1, 32 // driver.tile.size.k))
    block = blueprint.tiling.elements(Level.PARTITION)
    padded_blocks = 4 * (block.m + block.n) * (block.k + 16)

    def scratch_bytes(m, n, k, batch=1):
        problem = MatmulProblem(m * block.m, n * block.n, k * block.k, batch=batch)
        return answer_to(driver, problem, blueprint).scratch_bytes

    one_block = scratch_bytes(1, 1, 1)
    assert 0 < one_block <= padded_blocks
    for larger in ((30, 1, 1), (1, 30, 1), (1, 1, 30), (1, 1, 1, 30)):
        assert scratch_bytes(*larger) == one_block


def test_each_thread_holds_one_set_of_blocks_however_many_shares_it_has(driver):
    problem = MatmulProblem(60, 260, 64)
    blueprint = blueprint_of(driver.tile, partition=Size(1, 1, 2), shares=Size(4, 4, 1))
    alone = answer_to(driver, problem, blueprint).scratch_bytes
    assert 0 < answer_to(driver, problem, blueprint, threads=3).scratch_bytes <= 3 * alone


def test_operands_read_in_place_take_no_scratch(driver):
    problem = MatmulProblem(9, 64, 40, b_layout="col" if driver.tile.along_k else "row")
    assert answer_to(driver, problem, blueprint_of(driver.tile, pack="none")).scratch_bytes == 0


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_allocation_is_reported_and_leaks_nothing(driver, threads):
    problem, blueprint = MatmulProblem(9, 20, 64), blueprint_of(driver.tile, shares=Size(1, 1, 2))
    statuses = [
        answer_to(driver, problem, blueprint, threads=threads, allocations=allowed).status
        for allowed in range(4)
    ]
    # It needs the partial sums, and blocks for each thread.
    assert statuses == [1, 1, threads - 1, 0]
