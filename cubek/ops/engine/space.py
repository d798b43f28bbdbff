"""The configs that are worth trying on an engine's kernel. Each is one entry of its file."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from cubek.core.blueprint import Blueprint
from cubek.core.hardware import Hardware
from cubek.ops.engine.problem import EngineProblem

Config = Mapping[str, int | str | bool]

BLOCKS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
_KNOBS = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_K": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
_ON_AMD = {
    "num_warps": (2, 4, 8),
    "num_stages": (2,),
    "waves_per_eu": (0, 2),
    "matrix_instr_nonkdim": (16, 32),
}
_MOST_SUMS = 256  # a thread's; more spill, and take most of a search's time to compile
_WGMMA_ROWS = 64


def blueprint_of(config: Config) -> Blueprint:
    return Blueprint(op=EngineProblem.op, strategy="config", knobs=dict(config))


def is_amd(hardware: Hardware) -> bool:
    return hardware.arch.startswith("gfx")


def blueprints(problem: EngineProblem, hardware: Hardware) -> tuple[Blueprint, ...]:
    """The same for every token count, so that they share their compiles and their evidence."""
    return _blueprints(replace(problem, tokens=1), hardware)


@lru_cache(16)
def _blueprints(problem: EngineProblem, hardware: Hardware) -> tuple[Blueprint, ...]:
    knobs: dict[str, tuple[int, ...]] = _KNOBS | (_ON_AMD if is_amd(hardware) else {})
    knobs["BLOCK_SIZE_K"] = tuple(k for k in knobs["BLOCK_SIZE_K"] if _suits(k, problem, hardware))
    if problem.engine == "vllm" and _has_groups(problem):
        knobs["SPLIT_K"] = (1,)  # that kernel requires it, and its launcher does not add it
    every = (dict(zip(knobs, each, strict=True)) for each in itertools.product(*knobs.values()))
    return tuple(blueprint_of(each) for each in every if _fits(each, problem, hardware))


def _has_groups(problem: EngineProblem) -> bool:
    return problem.block_k > 0 and problem.input_bits > 8


def _suits(block_k: int, problem: EngineProblem, hardware: Hardware) -> bool:
    if _has_groups(problem):  # these kernels read whole tiles of the weight, and vLLM whole groups
        is_whole = problem.n % block_k == problem.k % block_k == 0
        return is_whole and (problem.engine != "vllm" or block_k % problem.block_k == 0)
    if (problem.engine, problem.kernel) == ("sglang", "dense") and is_amd(hardware):
        return block_k == problem.block_k  # its loader would raise a smaller one
    return problem.block_k % block_k == 0  # a tile of K takes one scale


def _fits(config: Mapping[str, int], problem: EngineProblem, hardware: Hardware) -> bool:
    m, n, k = (config[name] for name in BLOCKS)
    # Without wgmma, one stage is in registers.
    buffers = config["num_stages"] - (m < _WGMMA_ROWS or "wgmma" not in hardware.features)
    shared_bits = buffers * k * (m * problem.input_bits + n * problem.weight_bits)
    threads = config["num_warps"] * hardware.plane_width
    return (
        shared_bits <= 8 * hardware.shared_bytes
        and m * n <= _MOST_SUMS * threads
        and config.get("matrix_instr_nonkdim", 0) <= min(m, n)
    )
