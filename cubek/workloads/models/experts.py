"""A model's stacked experts: one problem for a layer, or else a grouped product for each weight."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from cubek.core.fields import epilogue_name
from cubek.ops.grouped.experts.spelling import SPELLING as OF_LAYERS
from cubek.ops.grouped.spelling import SPELLING as OF_PRODUCTS
from cubek.workloads.ranges import Span
from cubek.workloads.reading import Reading
from cubek.workloads.spelling import Grid, Values

if TYPE_CHECKING:
    from cubek.workloads.models.layers import Layer

_OF_ALL = ("dtype", "b_layout", "precision", "weight_format", "group_size", "zero_points")
_OPTIONS = ("skew", "group_size", "zero_points")


def joined(layers: Sequence["Layer"]) -> Iterator["Layer"]:
    """Where one launch covers both weights, the first stands for them, and keeps its gate."""
    kinds: dict[str, set[object]] = {}
    for layer in layers:
        if layer.gate:
            kinds.setdefault(_owner(layer), set()).add((layer.dtype, layer.format))
    for layer in layers:
        if not layer.gate or len(kinds[_owner(layer)]) > 1:
            yield replace(layer, gate=None)
        elif layer.path.endswith("gate_up_proj"):
            yield replace(layer, label="experts")


def _owner(layer: "Layer") -> str:
    return layer.path.rpartition(".")[0]


def grid_of_experts(layer: "Layer", tokens: int | Span, fields: Values, reading: Reading) -> Grid:
    """`fields` are those of one expert's matmul."""
    top_k = int(layer.experts * (layer.rows or 1))
    values = {name: fields[name] for name in (*_OF_ALL, "calls", "label") if name in fields}
    options = {name: value for name, value in reading.defaults.items() if name in _OPTIONS}
    if not layer.gate:
        rows = (
            Span(tokens.low * top_k, tokens.high * top_k)
            if isinstance(tokens, Span)
            else tokens * top_k
        )
        values |= {"rows": rows, "n": layer.n, "k": layer.k, "groups": layer.experts}
        return OF_PRODUCTS.grid(values, options)
    values |= {"tokens": tokens, "hidden": layer.k, "intermediate": layer.n // 2}
    values |= {"experts": layer.experts, "top_k": top_k, "interleaved": layer.gate.interleaved}
    values["epilogue"] = epilogue_name(layer.bias, layer.gate.activation)
    return OF_LAYERS.grid(values, options)
