"""The lines with which an engine says that it has no config file, as the problems they name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cubek.core.errors import InputError
from cubek.ops.engine.models import Model, top_k_of
from cubek.ops.engine.names import NAME, Name, values_per_size
from cubek.ops.engine.problem import ENGINES, EngineProblem
from cubek.workloads.reading import Reading, without_colour

SIGN = re.compile(r"Using default (?:MoE (kernel )?|W8A8 Block \w+ kernel )config")
_USUAL_GROUP = 128


@dataclass(frozen=True)
class Given:
    """What a line leaves unsaid, from the user's flags."""

    hidden: int | None = None
    top_k: int | None = None
    dtype: str | None = None


def names_in(text: str, engine: str, reading: Reading) -> list[Name]:
    """Each once, however many ranks and passes logged it."""
    names: dict[Name, None] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if "Using default" not in line or not (sign := SIGN.search(line := without_colour(line))):
            continue
        found = NAME.search(line, sign.end())
        if not found or (found["k"] and not (found["dtype"] == "fp8_w8a8" and found["block_k"])):
            reading.skip("it names no file of the MoE or the dense block-fp8 kernel", [number])
            continue
        writer = "sglang" if sign[1] or ", " in found[0] else "vllm"
        if writer != engine:
            raise InputError(
                f"line {number} is {ENGINES[writer]}'s; tune it with `engine {writer}`"
            )
        names[Name.read(found)] = None
    return list(names)


def problem_named(
    name: Name, engine: str, models: Sequence[Model], given: Given, reading: Reading
) -> EngineProblem:
    """At one token."""
    n = name.n * values_per_size(engine, name.dtype)
    hidden, top_k, dtype, group = name.k, 0, next((x.layers[0].dtype for x in models), "bf16"), 0
    quantization = "none" if name.dtype in ("", "float32") else name.dtype
    per_channel = name.per_channel
    if name.experts:
        every = (layer for model in models for layer in model.experts())
        layers = (x for x in every if n and x.k % n == 0 and name.experts <= x.experts + 1)
        for layer in sorted(layers, key=lambda each: abs(each.experts - name.experts))[:1]:
            # One more is a shared expert, which every token meets. Fewer are this rank's share.
            extra = name.experts - layer.experts
            share = round(top_k_of(layer) * min(name.experts / layer.experts, 1))
            hidden, top_k, dtype = layer.n, max(share, 1) + (extra == 1), layer.dtype
            if stored := layer.format:
                group = stored.group_size
                if engine == "vllm" and stored.scaling:  # its names say neither of these
                    quantization = "int8_w8a8" if stored.weights == "int8" else quantization
                    per_channel = stored.scaling == "row" and quantization != "none"
        hidden, top_k = given.hidden or hidden, given.top_k or top_k
        if not (hidden and top_k):
            raise InputError(
                f"{name.spelt(engine)} says neither the hidden size nor the top-k; name the model "
                "that it is of beside the log, or give --hidden and --top-k"
            )
    if name.block_n and quantization == "none":
        quantization = "int8_w8a8"
    if quantization == "int4_w4a16" and not group:
        group = _USUAL_GROUP
        reading.note(f"groups of {group} are assumed for int4; name the model for its own")
    while group and (n % group or hidden % group):
        group //= 2
    problem = EngineProblem(
        *(engine, "moe" if name.experts else "dense", 1, n, hidden, name.experts, top_k),
        dtype="fp32" if name.dtype == "float32" else given.dtype or dtype,
        quantization=quantization,
        block_n=name.block_n,
        block_k=name.block_k or group * quantization.endswith("a16"),
        per_channel=per_channel,
    )
    if not name.dtype and problem.dtype == "fp32":  # the engine loaded it in 16 bits
        return replace(problem, dtype="bf16")
    return problem
