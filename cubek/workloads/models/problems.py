"""From a config, a token count and a degree of tensor parallelism to problems."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cubek.core.errors import InputError
from cubek.core.fields import parse_choice, parse_extent
from cubek.core.types import parse_dtype
from cubek.ops.matmul.problem import PACKED, WEIGHT_FORMATS
from cubek.ops.matmul.spelling import SPELLING
from cubek.workloads.models.experts import grid_of_experts, joined
from cubek.workloads.models.folder import (
    FLOATS,
    USE_CAPTURE,
    Stored,
    parse_json,
    stored_dtype,
    stored_tensors,
    text_configs,
)
from cubek.workloads.models.formats import MXFP4, Format
from cubek.workloads.models.quantization import (
    LINEAR,
    Patterns,
    Quantization,
    implied_dtype,
    stated_scheme,
)
from cubek.workloads.ranges import Span, parse_size
from cubek.workloads.reading import Reading, check_problem_count
from cubek.workloads.work import Work

if TYPE_CHECKING:
    from cubek.workloads.models.layers import Layer

DEFAULT_TOKENS = Span(1, 8192)
_FLOATS = tuple(FLOATS.values())
_GROUPS = ("group_size", "zero_points")
_NEVER_USUAL = ("lm_head", "head_transform", "router", "shared_expert_gate")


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


def model_layers(text: str, folder: Path, reading: Reading) -> list["Layer"]:
    """On one rank, each with its format. Fused ones follow their parts."""
    reading.is_model = True
    config = parse_json(text)
    if not config.get("model_type"):
        raise InputError(
            "JSON with no model_type, so not a model's config.json; add that key, "
            f"list shapes in a TOML or CSV file, or {USE_CAPTURE}"
        )
    scheme, stored = stated_scheme(config, folder), stored_tensors(folder, reading.note)
    return _layers(config, _dtype(config, scheme, stored, reading), scheme, stored, reading)


def read_model(text: str, folder: Path, reading: Reading) -> list[Work]:
    layers = model_layers(text, folder, reading)
    for option in sorted(reading.defaults.keys() & {"batch", "epilogue"}):
        reading.note(f"--{option} does not apply to a model's config")

    calls: Counter[Layer] = Counter()
    for layer in joined(layers):
        calls[replace(layer, path="", calls=0)] += layer.calls
    works: list[Work] = []
    for layer, count in calls.items():
        if (fields := _fields(layer, reading)) is None:
            continue
        if layer.experts and not layer.is_grouped:
            reading.note(
                f"each expert is a matmul of its own, over an even share of the tokens "
                f"({layer.rows}); a fused MoE kernel does not make these calls"
            )
        for tokens in reading.tokens or [DEFAULT_TOKENS]:
            work = {"calls": count, "label": layer.label}
            if layer.is_grouped:
                works += grid_of_experts(layer, tokens, fields | work, reading)
            else:
                rows, reached = _rows_and_experts(layer, tokens)
                work |= {"m": rows, "calls": count * reached}
                works += SPELLING.grid(fields | work, _only(reading.defaults, *_GROUPS))
            check_problem_count(len(works))
    if not works:
        raise InputError("\n  ".join(["none of its layers can be tuned:", *reading.remarks()]))
    return works


def _dtype(
    config: dict[str, Any], scheme: dict[str, Any], stored: dict[str, Stored], reading: Reading
) -> str:
    """Options win over a config, as a model is often loaded in another dtype than it was saved."""
    if "dtype" in reading.defaults and (asked := parse_dtype(reading.defaults["dtype"])) in _FLOATS:
        return asked
    found = (each.get(key) for each in text_configs(config) for key in ("dtype", "torch_dtype"))
    stated = [each for each in found if each and not re.search("auto|float8", str(each))]
    dtype = stated[-1] if stated else stored_dtype(stored)
    if dtype is None:
        dtype = implied_dtype(scheme) or "fp32"
        reading.note(f"the config states no dtype, so {dtype} is assumed; --dtype gives another")
    try:
        return parse_dtype(dtype, _FLOATS)
    except InputError as error:
        raise InputError(f"{error}, through --dtype") from None


def _layers(
    config: dict[str, Any],
    dtype: str,
    scheme: dict[str, Any],
    stored: dict[str, Stored],
    reading: Reading,
) -> list["Layer"]:
    # These import torch, which takes seconds that no other file should cost.
    from cubek.kernels.torch_private import tied_modules
    from cubek.workloads.models.deployment import on_one_rank, with_fused
    from cubek.workloads.models.layers import layers_of
    from cubek.workloads.models.meta_model import built_model, checkpoint_namer

    with built_model(config, dtype, reading.note) as model:
        owners = tied_modules(model)
        tied = {path for path, each in model.named_modules() if id(each) in owners}
        whole = layers_of(model, reading.note)
        layers = on_one_rank(model, whole, reading.tp, reading.note)
        name_of = checkpoint_namer(model)
    delicate = Patterns(list(model._keep_in_fp32_modules or ()))
    is_replaced, asked, freezes = _asked_for(reading.defaults)
    quantization = Quantization(scheme, stored)
    for index, layer in enumerate(layers):
        is_linear = layer.is_linear and layer.dtype == dtype
        is_usual = is_linear and layer.label not in _NEVER_USUAL
        is_usual = is_usual and not delicate.match([layer.module])
        if is_replaced:
            found = asked if is_usual else None
        else:
            names = [*layer.names(name_of(layer.path)), *[LINEAR] * is_linear]
            found = quantization.format_of(names, is_usual=is_usual)
        if freezes and layer.is_linear and layer.module not in tied and not layer.experts:
            found = found or Format(PACKED)
        layers[index] = replace(layer, format=found)
    if scheme and not is_replaced and all(x.format in (None, Format(PACKED)) for x in layers):
        reading.note(f"its quantization reaches none of these layers, so they are in {dtype}")
    return list(with_fused(layers))


def _asked_for(options: Mapping[str, Any]) -> tuple[bool, Format | None, bool]:
    """Whether they replace the model's quantization, with what, and whether it is frozen."""
    name = parse_choice("weight_format", options.get("weight_format", PACKED), WEIGHT_FORMATS)
    freezes = name == PACKED and "weight_format" in options
    if (dtype := parse_dtype(options.get("dtype", "fp32"))) not in _FLOATS:
        return True, Format(dtype, "tensor"), freezes
    if name == PACKED:
        return "dtype" in options, None, freezes
    return True, None if name == "none" else MXFP4 if name == "mxfp4" else Format(name), False


def _fields(layer: "Layer", reading: Reading) -> dict[str, Any] | None:
    fields = {"n": layer.n, "k": layer.k, "batch": layer.batch, "dtype": layer.dtype}
    fields |= {"b_layout": layer.b_layout, "epilogue": "bias" if layer.bias else "none"}
    fields |= _only(reading.defaults, "a_layout", "b_layout", "precision")
    if (found := layer.format) is None:
        return fields
    if layer.is_grouped and found.scaling:
        found = found.of_the_weights()
        if found.fields(layer.dtype):
            reading.note(f"its experts are tuned as {found.weights} weights with unrounded inputs")
    own = found.fields(layer.dtype)
    if own is None or (layer.batch > 1 and found.scaling in ("", "block")):
        what = found.weights if own is None else f"a batch of {found.weights}"
        reading.note(
            f"the layers in {what[:80]} are left out, since that format is not tuned; "
            "--dtype or --weight-format takes their shapes"
        )
        return None
    if found.scaling:
        return fields | own | _only(reading.defaults, "scaling", "out_dtype")
    return fields | {name: own[name] for name in own.keys() - (reading.defaults.keys() & _GROUPS)}


def _only(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _rows_and_experts(layer: "Layer", tokens: int | Span) -> tuple[int | Span, int]:
    """A few tokens reach only a few experts."""
    if layer.rows is None:
        return 1, 1
    ends = (tokens.low, tokens.high) if isinstance(tokens, Span) else (tokens, tokens)
    low, high = (math.ceil(end * layer.rows) for end in ends)
    reached = min(layer.experts, math.ceil(ends[1] * layer.rows * layer.experts))
    return Span(low, high) if low < high else low, reached or 1
