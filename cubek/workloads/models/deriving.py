"""From a config, a token count and a degree of tensor parallelism to problems."""

import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from cubek.core.errors import InputError
from cubek.core.fields import parse_extent
from cubek.core.types import parse_dtype
from cubek.workloads.limits import check_problem_count
from cubek.workloads.models.config import USE_CAPTURE, Config
from cubek.workloads.models.families import FAMILIES, Family
from cubek.workloads.models.projections import Projection, Transformer
from cubek.workloads.models.quantization import quantized_fields
from cubek.workloads.ranges import Span, parse_size
from cubek.workloads.reading import Reading
from cubek.workloads.work import Work, matmul_works

DEFAULT_TOKENS = Span(1, 8192)
_FLOATS = ("fp16", "bf16", "fp32")


def parse_tokens(texts: Iterable[str]) -> list[int | Span]:
    """Counts and ranges, each text holding one or several between commas."""
    tokens = []
    for text in texts:
        if re.fullmatch(r"([0-9]+\.+)?[0-9]{1,3},[0-9]{3}", text.strip()):
            raise InputError(
                f"--tokens {text} could be one count or two; "
                "write it without the comma, or give --tokens twice"
            )
        for part in text.split(","):
            size = parse_size("--tokens", part)
            tokens.append(size if isinstance(size, Span) else parse_extent("--tokens", size))
    return list(dict.fromkeys(tokens))


def read_model(text: str, reading: Reading) -> list[Work]:
    reading.is_model = True
    config, deployment = Config.parse(text), reading.deployment
    model = Transformer(config, _family(config, reading), deployment.tp or 1, reading.note)
    projections = list(model.projections())
    plain, quantized = _arithmetic(config, reading)
    if config.is_nested:
        reading.note(f"only the language model is derived; for the other parts, {USE_CAPTURE}")
    for option in sorted(reading.defaults.keys() & {"batch", "epilogue"}):
        reading.note(f"--{option} does not apply to a model's config")
    works: list[Work] = []
    for projection in projections:
        fields = {
            "n": projection.n,
            "k": projection.k,
            "b_layout": projection.b_layout,
            "epilogue": "bias" if projection.bias else "none",
            **(quantized if projection.quantized else plain),
        }
        for tokens in deployment.tokens or [DEFAULT_TOKENS]:
            rows, calls = _rows_and_calls(projection, tokens)
            works += matmul_works(fields | {"m": rows}, calls, (projection.name,))
            check_problem_count(len(works))
    return works


def _family(config: Config, reading: Reading) -> Family:
    name = reprlib.repr(config.family)
    if config.get("is_encoder_decoder"):
        raise InputError(f"{name} is an encoder-decoder, which is not derived; {USE_CAPTURE}")
    if config.family in FAMILIES:
        return FAMILIES[config.family]
    config.size("vocab_size")  # or it is no language model
    if any(key.startswith(("mamba_", "ssm_")) for key in config.values):
        raise InputError(f"{name} has state-space layers, which are not derived; {USE_CAPTURE}")
    like = "bert" if "type_vocab_size" in config.values else "llama"
    reading.note(
        f"model_type {name} is not a known one, so its layers are taken to be those of {like}; "
        f"to be sure, {USE_CAPTURE}"
    )
    return FAMILIES[like]


def _arithmetic(config: Config, reading: Reading) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of layers that are never quantized, and of the rest. Options win over a config,
    as a model is often loaded in another dtype than it was saved in."""
    options = reading.defaults
    asked = parse_dtype(options["dtype"]) if "dtype" in options else None
    if asked in _FLOATS:
        dtype = str(asked)
    elif config.get("dtype") in (None, "auto"):
        dtype = "fp32"
        reading.note("the config states no dtype, so fp32 is assumed; --dtype gives another")
    else:
        try:
            dtype = parse_dtype(config.get("dtype"), _FLOATS)
        except InputError as error:
            raise InputError(f"{error}, through --dtype") from None
    plain = {"dtype": dtype} | _only(options, "a_layout", "b_layout", "precision")
    if asked is None:
        narrow = quantized_fields(config, dtype, reading.note)
    else:
        narrow = {} if asked in _FLOATS else {"dtype": asked, "scaling": "tensor"}
    if narrow:
        narrow |= {"out_dtype": dtype} | _only(options, "scaling", "out_dtype")
    return plain, plain | narrow


def _only(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _rows_and_calls(projection: Projection, tokens: int | Span) -> tuple[int | Span, int]:
    """A few tokens reach only a few experts."""
    ends = (tokens.low, tokens.high) if isinstance(tokens, Span) else (tokens, tokens)
    low, high = (math.ceil(end * projection.share) for end in ends)
    reached = min(projection.experts, math.ceil(ends[1] * projection.share * projection.experts))
    return Span(low, high) if low < high else low, projection.calls * reached
