"""A model's layers as an engine runs them: named by role, split over ranks, and fused."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from cubek.core.errors import InputError
from cubek.core.tiling import ceil_div, round_up
from cubek.workloads.models.folder import USE_CAPTURE
from cubek.workloads.models.layers import Layer, outermost

_VOCABULARY_STEP = 64  # what vLLM pads a vocabulary to before it splits it
_ATTENTION = r"((?<!linear_)att(n|ention)(\.self|\.\d)?\.|(mixer|block)\.(?=[qkvo]_proj))"
_MLP = r"(?<!norm\.)(mlp(_block)?|mixer|ffn|feed_forward|experts?|ReluDense|\d)\."
# By role: how a module's path ends, and the axis that ranks share.
_ROLES = {
    **{
        f"{name[0]}_proj": (rf"{_ATTENTION}({name}|w?{name[0]}(_proj|_lin)?)", "n")
        for name in ("query", "key", "value")
    },
    "qkv_proj": (rf"{_ATTENTION}(w?qkv(_proj)?|query_key_value|c_attn)", "n"),
    "o_proj": (rf"{_ATTENTION}(w?o|(o|out|c)_proj|out_lin|(output\.)?dense)", "k"),
    "q_a_proj": (rf"{_ATTENTION}q_a_proj", ""),
    "kv_a_proj": (rf"{_ATTENTION}kv_a_proj_with_mqa", ""),
    "q_b_proj": (rf"{_ATTENTION}q_b_proj", "n"),
    "kv_b_proj": (rf"{_ATTENTION}kv_b_proj", "n"),
    "gate_proj": (rf"{_MLP}(gate_proj|w1|wi_0)", "n"),
    "up_proj": (
        rf"{_MLP}(up_proj|w3|wi(_1)?|fc1|fc_in|c_fc|lin1|dense_h_to_4h|intermediate\.dense)",
        "n",
    ),
    "gate_up_proj": (rf"{_MLP}(gate_up_proj|input_linear)", "n"),
    "down_proj": (
        rf"{_MLP}(down_proj|w2|wo|fc2|fc_out|c_proj|lin2|dense_4h_to_h|output(\.dense|_linear))",
        "k",
    ),
    "router": (r"\.(gate|router)(\.(gate|linear|layer|proj|classifier))?", ""),
    "shared_expert_gate": (r"\.shared_expert_gate", ""),
    "head_transform": (r"(transform|head)\.dense|vocab_transform", ""),
}
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "qkv_a_proj": ("q_a_proj", "kv_a_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
_LINEAR_ATTENTION = {"*.linear_attn.in_proj_*": "colwise", "*.linear_attn.out_proj": "rowwise"}
_CROSS_ATTENTION = re.compile("(?i)cross|encoder_attn|encdec")


def on_one_rank(
    model: Any, layers: Sequence[Layer], tp: int, note: Callable[[str], None]
) -> list[Layer]:
    """`layers`, labelled. One with no known role is split as the model's own plan says."""
    head, plan = model.get_output_embeddings(), _LINEAR_ATTENTION | (model.tp_plan or {})
    found, whole = [], set()
    for layer in layers:
        role, axis = _role(layer.module)
        if head is not None and getattr(head, "weight", None) is _weight(model, layer):
            padded = round_up(layer.n, _VOCABULARY_STEP) if layer.n % tp else layer.n
            found.append(replace(layer, label="lm_head", n=ceil_div(padded, tp)))
            continue
        if role:
            is_shared = "shared_expert" in layer.module.rpartition(".")[0]
            label = "expert." * bool(layer.experts) + "shared_expert." * is_shared + role
        else:
            label = re.sub(r"^.*?\.\d+\.|^model\.", "", layer.module)
            styles = (plan[key] for key in plan if fnmatch.fnmatchcase(layer.module, key))
            if not (axis := {"colwise": "n", "rowwise": "k"}.get(next(styles, ""), "")):
                whole.add(layer.path)
        layer = replace(layer, label=label)
        found.append(_split(model, layer, axis, tp) if axis and tp > 1 else layer)
    if whole and tp > 1:
        names = outermost(whole, {layer.path for layer in layers} - whole)
        note(f"no rule says how ranks share {names}, so each has the whole; to be sure, "
             f"{USE_CAPTURE}")  # fmt: skip
    return found


def _weight(model: Any, layer: Layer) -> Any:
    owner, _, name = layer.path.rpartition(".")
    return None if layer.experts else getattr(model.get_submodule(owner), name)


def _role(module: str) -> tuple[str, str]:
    for role, (ending, axis) in _ROLES.items():
        if re.search(f"(?i)({ending})$", module):
            return role, axis
    return "", ""


def _split(model: Any, layer: Layer, axis: str, tp: int) -> Layer:
    def share(name: str, size: int) -> int:
        if size % tp:
            raise InputError(f"--tp {tp} does not divide {name} = {size}; give one that does")
        return size // tp

    if axis == "k":  # the ranks add their products up, and the bias only after that
        return replace(layer, k=share(f"the K of {layer.label}", layer.k), bias=False)
    if not re.fullmatch("(q|k|v|qkv|q_b|kv_b)_proj", layer.label):
        halves = 2 if layer.label.endswith("gate_up_proj") else 1
        name = (
            "the MLP's intermediate size" if "up_" in layer.label or "gate_" in layer.label else ""
        )
        return replace(
            layer, n=halves * share(name or f"the N of {layer.label}", layer.n // halves)
        )

    attention = model.get_submodule(layer.module.rpartition(".")[0])
    holders = (attention, getattr(attention, "config", None), model.config.get_text_config())
    heads = _count(holders, "num_heads", "num_attention_heads") or tp
    share("num_attention_heads", heads)
    head_dim = _count([attention], "head_dim", "head_size") or layer.k // heads
    # The queries' part of N, and the heads of the rest.
    if layer.label == "qkv_proj":
        queries, kv_heads = heads * head_dim, (layer.n // head_dim - heads) // 2
    elif layer.label in ("k_proj", "v_proj"):
        keys = getattr(getattr(attention, "k_proj", None), "out_features", layer.n)
        queries, kv_heads = 0, keys // head_dim
    else:
        queries, kv_heads = layer.n, 1
    kv_heads = max(kv_heads, 1)
    kept = 1 if tp % kv_heads == 0 else share("num_key_value_heads", kv_heads)
    rest = (layer.n - queries) // kv_heads * kept
    return replace(layer, n=share(f"the N of {layer.label}", queries) + rest)


def _count(holders: Sequence[object], *names: str) -> int | None:
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def with_fused(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Engines join projections that take the same input, where they have the same format."""
    seen: dict[tuple[str, str], Layer] = {}
    for layer in layers:
        yield layer
        parent, (prefix, dot, role) = layer.module.rpartition(".")[0], layer.label.rpartition(".")
        if (parent, role) in seen or _CROSS_ATTENTION.search(parent):
            continue
        seen[parent, role] = layer
        for fused, roles in _FUSED.items():
            if role in roles and all((parent, each) in seen for each in roles):
                parts = [seen[parent, each] for each in roles]
                if len({replace(x, path="", label="", n=0, bias=False) for x in parts}) == 1:
                    n, bias = sum(x.n for x in parts), any(x.bias for x in parts)
                    yield replace(layer, label=prefix + dot + fused, n=n, bias=bias)
