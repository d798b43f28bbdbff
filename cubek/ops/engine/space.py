"""The configs that are worth trying on an engine's kernel. Each is one entry of its file."""

import itertools
from collections.abc import Iterator, Mapping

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


def blueprint_of(config: Config) -> Blueprint:
    return Blueprint(op=EngineProblem.op, strategy="config", knobs=dict(config))


def configs(problem: EngineProblem, hardware: Hardware) -> Iterator[Config]:
    for values in itertools.product(*_KNOBS.values()):
        config = dict(zip(_KNOBS, values, strict=True))
        if config["BLOCK_SIZE_K"] <= (problem.block_k or config["BLOCK_SIZE_K"]):
            yield config
