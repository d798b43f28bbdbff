"""The CPU kernel's sums, against float64."""

import mmap
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cubek
from cubek.autotune.measure.checker import Checker
from cubek.core.errors import Refusal
from cubek.core.operand import Geometry
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.cpu.device import CpuDevice
from cubek.ops.matmul.problem import MatmulProblem
from tests.cpu.gemm_cases import (
    HOST_ISAS,
    blueprint_of,
    both_forms,
    cases,
    exact_product,
    needs_vectors,
    shipped_tiles,
    tile_name,
)

pytestmark = [pytest.mark.torch, needs_vectors, pytest.mark.usefixtures("one_torch_thread")]

every_tile = pytest.mark.parametrize(
    "tile", [tile for isa in HOST_ISAS for tile in shipped_tiles(isa)], ids=tile_name
)
each_form = pytest.mark.parametrize("tile", both_forms(HOST_ISAS), ids=tile_name)


def fault_of(problem, blueprint):
    launch = selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)
    return Checker(problem, "cpu").check(launch).fault


@every_tile
@settings(max_examples=15)
@given(data=st.data())
def test_any_blueprint_passes_the_check(tile, data):
    case = data.draw(cases(tile, dense=True))
    assert fault_of(case.problem, case.blueprint) is None


@each_form
@settings(max_examples=15)  # for the launcher; test_gemm_memory.py has many more
@given(data=st.data())
def test_padded_and_broadcast_operands_give_exact_sums(tile, data):
    case = data.draw(cases(tile))
    a, b = case.operands()
    launch = selection.prepare(CpuDevice(), case.problem, case.blueprint, case.geometry)
    assert torch.equal(launch(a, b), exact_product(a, b))


@pytest.mark.parametrize("tuned_for", [(1, 2048, 2048), (512, 512, 512), (7, 1, 4096), (3, 5, 2)])
def test_a_borrowed_blueprint_is_right_or_says_that_it_cannot_run(tuned_for):
    device, outcomes = CpuDevice(), set()
    candidates = selection.offer(device, MatmulProblem(*tuned_for)).candidates
    others = [
        MatmulProblem(1, 1, 1),
        MatmulProblem(61, 131, 530),
        MatmulProblem(2, 1030, 17, batch=2),
        MatmulProblem(33, 3, 70, a_layout="col", b_layout="col"),
    ]
    for candidate, problem in product(candidates[:: len(candidates) // 6 + 1], others):
        # What a lookup checks without any kernel must be all that the kernel needs.
        refusal = candidate.blueprint.refusal(problem, device.hardware)
        outcomes.add(refusal is None)
        if refusal:
            with pytest.raises(Refusal):
                fault_of(problem, candidate.blueprint)
        else:
            assert fault_of(problem, candidate.blueprint) is None
    assert True in outcomes


@each_form
@pytest.mark.parametrize("splits", [1, 3])
def test_nan_and_infinity_spread_as_in_torch(tile, splits):
    generator = torch.Generator().manual_seed(0)
    a = torch.randint(-2, 3, (13, 53), generator=generator).float()
    b = torch.randint(-2, 3, (53, 71), generator=generator).float()
    a[0, 0], a[5, 52], a[12, 20], a[12, 50] = torch.nan, torch.inf, torch.inf, -torch.inf
    b[52, 70], b[3, 9] = -torch.inf, torch.nan
    a[7] = 0  # zero times infinity is NaN, so no zero may be skipped
    expected = torch.matmul(a, b)
    assert all(kind(expected).any() for kind in (torch.isnan, torch.isinf, torch.isfinite))
    got = cubek.matmul(a, b, blueprint_of(tile, shares=Size(2, 2, splits)))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@each_form
def test_subnormals_and_all_24_bits_survive(tile):
    values = torch.tensor([1e-45, -1e-40, 2049.0, 2.0**24 - 1, 3e38]).repeat(19, 4)
    assert torch.equal(cubek.matmul(torch.eye(19), values, blueprint_of(tile)), values)


@each_form
def test_a_split_sum_does_not_depend_on_the_thread_count(tile):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(20, 300, generator=generator), torch.randn(300, 90, generator=generator)
    blueprint = blueprint_of(tile, shares=Size(2, 3, 5))
    alone = cubek.matmul(a, b, blueprint)
    torch.testing.assert_close(alone, exact_product(a, b), rtol=0, atol=1e-4)
    for threads in (2, 3, 7):
        torch.set_num_threads(threads)
        assert torch.equal(cubek.matmul(a, b, blueprint), alone)


@pytest.fixture
def vast_buffer():
    """Over 2^31 floats, of which only the pages that are touched take memory."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    try:
        memory = mmap.mmap(-1, 4 * (2**31 + 2**29), flags=flags)
    except OSError as error:
        pytest.skip(f"cannot reserve 10 GiB of address space: {error}")
    return torch.frombuffer(memory, dtype=torch.float32)


@each_form
@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("far_axis", [0, 1, 2], ids=["batch", "rows", "columns"])
def test_lines_just_under_and_over_two_to_the_31(vast_buffer, tile, side, far_axis):
    shape, generator = (18, 18, 18), torch.Generator().manual_seed(0)
    strides = [18, 1]
    strides.insert(far_axis, 2**27 - 1)  # line 16 straddles element 2^31, and line 17 is past it
    far = vast_buffer.as_strided(shape, strides)
    far.copy_(torch.randint(-8, 9, shape, generator=generator))
    near = torch.randint(-8, 9, shape, generator=generator).float()
    a, b = (far, near) if side == "a" else (near, far)
    problem = MatmulProblem(
        18, 18, 18, batch=18, **{f"{side}_layout": "col" if far_axis == 2 else "row"}
    )
    spread, dense = (strides[0], max(strides[1:])), (18 * 18, 18)
    geometry = Geometry(*(spread + dense if side == "a" else dense + spread), shape)
    packs = [
        pack
        for pack in ("none", "a", "b", "ab")
        if "a" in pack or problem.a_layout == "row"
        if "b" in pack or problem.b_layout == ("col" if tile.along_k else "row")
    ]
    for pack, shares in product(packs, [Size(1, 1, 1), Size(3, 2, 2)]):
        blueprint = blueprint_of(tile, shares=shares, pack=pack)
        launch = selection.prepare(CpuDevice(), problem, blueprint, geometry)
        assert torch.equal(launch(a, b), exact_product(a, b))
    assert torch.equal(cubek.matmul(a, b, blueprint), exact_product(a, b))
