import pytest

from cubek.core.microkernel import Vectorization


@pytest.mark.parametrize(
    ("ceiling", "lengths", "width"),
    [(8, [], 8), (12, [], 8), (1, [64], 1), (8, [64], 8), (8, [12], 4), (8, [6, 64], 2)],
)
def test_a_width_is_the_largest_power_of_two_that_meets_every_constraint(ceiling, lengths, width):
    vectorization = Vectorization(["a"], ceiling)
    for length in lengths:
        vectorization.divides("a", length)
    assert vectorization.widths["a"] == width


def test_operands_are_constrained_apart():
    vectorization = Vectorization("ab", 8)
    vectorization.divides("a", 1)
    assert vectorization.widths == {"a": 1, "b": 8}
