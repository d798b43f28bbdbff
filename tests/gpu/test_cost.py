"""The estimate's floor, and how bandwidth ramps up from it."""

from dataclasses import replace

import pytest

from cubek.core.microkernel import KernelEstimate
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.kernels.gpu.planning import cost
from cubek.ops.matmul.problem import MatmulProblem

H100 = CATALOGUE["h100"]


def streaming(hardware, n, k):
    """One row times a weight, shared evenly among the SMs through deep rings."""
    problem = MatmulProblem(1, n, k, "bf16", b_layout="col")
    each = problem.operand_bytes // hardware.workers
    counts = KernelEstimate(
        cubes=hardware.workers,
        threads=128,
        multiplying_threads=128,
        minimum_bytes=problem.operand_bytes,
        steps=each // 32768 + 1,
        steps_ahead=4,
        run_bytes=512,
        loaded_bytes=each,
        shared_bytes=65536,
        instruction="mma",
        registers=64,
    )
    return problem, counts


def time_us(hardware, n, k):
    return cost.time_us(hardware, *streaming(hardware, n, k))


def share_of_bandwidth(hardware, side):
    return 2 * side**2 / time_us(hardware, side, side) / (hardware.memory_gb_per_s * 1e3)


# The bounds surround the vendor's recorded times; docs/performance.md has their source.
@pytest.mark.parametrize(
    ("card", "least_us", "most_us"), [("h100", 2.8, 3.6), ("b200", 2.3, 3.0), ("a100", 4.1, 6.0)]
)
def test_the_smallest_products_cost_a_floor(card, least_us, most_us):
    smallest, larger = (time_us(CATALOGUE[card], side, side) for side in (128, 512))
    assert least_us < smallest < larger < most_us


@pytest.mark.parametrize(
    ("side", "least", "most"), [(1024, 0.13, 0.2), (2560, 0.42, 0.56), (16384, 0.78, 0.9)]
)
def test_bandwidth_ramps_up_with_the_weight(side, least, most):
    assert least < share_of_bandwidth(H100, side) < most


def test_a_second_launch_does_not_start_memory_again():
    problem, counts = streaming(H100, 512, 512)
    once, twice = (cost.time_us(H100, problem, replace(counts, launches=n)) for n in (1, 2))
    assert twice - once == pytest.approx(cost.FITTED.launch_us)


def test_an_unrecorded_architecture_has_a_floor_too():
    assert time_us(replace(H100, arch="sm_999"), 128, 128) == time_us(H100, 128, 128)
