"""Where more trials could save a workload the most time."""

from cubek.autotune.measure.capacity import available_bytes, needed_bytes
from cubek.core.hardware import Hardware
from cubek.core.problem import GemmProblem, Problem
from cubek.core.result import Result
from cubek.kernels.device import Device

FIRST_TRIALS = 4  # every problem gets these before any gets more
FIRST_SHARE = 0.5  # of the budget, at most, for those
RANGE_SHARE = 0.3  # of the budget is kept for the points that ranges add
SPARE_SHARE = 0.2  # and for the lengths that a capture did not meet

_LONGEST_SPARE_US = 1e5  # at the roofline; racing a longer call would take minutes
_LEAST_GAIN = 0.05  # the roofline is rough, and a warm cache beats it


def peak_tflops(hardware: Hardware, problem: GemmProblem) -> float:
    if not hardware.matrix_tflops or (problem.dtype == "fp32" and problem.precision == "ieee"):
        return hardware.vector_tflops
    return hardware.matrix_tflops * 16 / problem.in_type.bits


def roofline_us(hardware: Hardware, problem: Problem) -> float:
    """0 where it is not known."""
    if not (product := problem.product):
        return 0.0
    return max(
        product.operations / (peak_tflops(hardware, product) * 1e6),
        product.operand_bytes / (hardware.memory_gb_per_s * 1e3),
    )


def is_cheap(device: Device, problem: GemmProblem) -> bool:
    """Whether it may be raced though nobody asked for it."""
    is_quick = roofline_us(device.hardware, problem) <= _LONGEST_SPARE_US
    return is_quick and needed_bytes(problem) <= available_bytes(device)


def possible_gain_us(hardware: Hardware, result: Result) -> float:
    """What one call might still save. It shrinks as far as our best is behind what serves."""
    served_us, own = result.best_us, result.own()
    room_us = max(served_us - roofline_us(hardware, result.problem), _LEAST_GAIN * served_us)
    return room_us * min(1.0, served_us / own.timing.cost_us(False)) if own else room_us
