"""The products with a model's weights, as a pass over a few tokens makes them."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch

from cubek.core.errors import InputError
from cubek.core.types import parse_dtype
from cubek.kernels.torch_private import ITEM, TorchDispatchMode
from cubek.ops.grouped.experts.modules import Gate, gate_of, is_experts
from cubek.workloads.models.folder import USE_CAPTURE
from cubek.workloads.models.formats import Format
from cubek.workloads.models.meta_model import cause_of

_TOKENS = 13  # a prime that is no model's size, so that rows which follow it can be told
_MODULE_STEPS = 300  # operations for each module; published models make a fifth of this
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_EXPERT = re.compile(r"\.experts\.(?:expert_)?\d+\.")
_NOT_TEXT = re.compile("vis(ion|ual)|audio|image|video|speech|projector|vq")
_CHOSEN = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_SHOWN_NAMES = 8


@dataclass(frozen=True)
class Layer:
    path: str  # of the weight
    n: int
    k: int
    dtype: str
    bias: bool = False
    b_layout: str = "col"
    batch: int = 1
    rows: Fraction | None = Fraction(1)  # for each token, on average; None is one row in all
    experts: int = 0  # that this layer stands for
    is_grouped: bool = False  # whether one product serves all of those
    gate: Gate | None = None  # theirs, where `cubek.experts` covers them
    calls: int = 1  # in one pass; of each expert
    is_linear: bool = True  # or else a bare parameter, which no method quantizes unasked
    label: str = ""
    format: Format | None = None

    @property
    def module(self) -> str:
        return self.path.removesuffix(".weight")

    def names(self, in_checkpoint: str) -> list[str]:
        """What a quantization config may call it. The first expert stands for all."""
        names = [in_checkpoint.removesuffix(".weight"), self.module]
        parent, _, leaf = self.module.rpartition(".")
        if self.experts and parent.endswith(".experts"):
            names += [f"{parent}.0.{leaf.replace('gate_up', 'gate')}", parent]
        return list(dict.fromkeys(names))


class _Trace(TorchDispatchMode):
    """Follows each weight through its views and casts, to the products that take it."""

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: Counter[Layer] = Counter()
        self.convolved: set[str] = set()
        self.uneven: set[str] = set()
        self._steps_left = _MODULE_STEPS * sum(1 for _ in model.modules())
        self._linears = {layer.path: layer for layer in _linears(model)}
        self._weights: dict[int, tuple[str, torch.Tensor]] = {}  # held, so that no id is reused
        for path, tied in list(model.named_parameters(remove_duplicate=False)):
            owner, _, name = path.rpartition(".")
            if tied.dim() > 1:
                weight = torch.nn.Parameter(torch.empty_like(tied, device="meta"), False)
                setattr(model.get_submodule(owner), name, weight)
                self._weights[id(weight)] = path, weight

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise InputError("a count of steps in it is too large for a pass to end; check it")
        name = func.overloadpacket.__name__
        if func is ITEM and args[0].is_meta:
            return args[0].dtype == torch.bool or 0  # mostly asked by checks of the input
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        paths = [self._weights.get(id(each), ("",))[0] for each in tensors]
        if paths and all(paths) and isinstance(result, torch.Tensor):
            self._weights[id(result)] = paths[0], result
        elif name == "convolution" and paths[1]:
            self.convolved.add(paths[1])
        elif name in _PRODUCTS and paths[-1]:
            self._record(paths[-1], tensors[-2], tensors[-1], "add" in name)
        elif name in _PRODUCTS and paths[-2]:
            self._record(paths[-2], tensors[-1], tensors[-2].mT, "add" in name)
        return result

    def _record(self, path: str, x: torch.Tensor, weight: torch.Tensor, bias: bool) -> None:
        k, n = weight.shape[-2:]
        batch = weight.shape[0] if weight.dim() == 3 and weight.stride(0) else 1
        rows = x.numel() // k // batch
        if rows % _TOKENS:
            self.uneven.add(path)
        share = None if rows == 1 else Fraction(1 if rows % _TOKENS else rows // _TOKENS)
        bias = bias or (path in self._linears and self._linears[path].bias)
        layout = "col" if weight.stride(-2) == 1 else "row"
        layer = Layer(path, n, k, parse_dtype(str(weight.dtype)), bias, layout, batch, share)
        self.layers[replace(layer, is_linear=path in self._linears)] += 1


def layers_of(model: Any, note: Callable[[str], None]) -> list[Layer]:
    entry = getattr(model, "thinker", model)  # an omni model has no pass of its own
    parameters = inspect.signature(entry.forward).parameters
    if "input_ids" not in parameters:
        raise InputError(f"{type(model).__name__} takes no text, so tokens say nothing of it; "
                         f"{USE_CAPTURE}")  # fmt: skip
    ids = torch.zeros((1, _TOKENS), dtype=torch.long, device="meta")
    inputs = {"input_ids": ids, "use_cache": False}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids
        note("the encoder and the decoder are each given --tokens")

    experts = {layer.path: layer for layer in _experts(model)}
    for path in {path.partition(".experts.")[0] for path in experts}:
        with suppress(AttributeError):  # which experts run depends on values, and there are none
            model.get_submodule(f"{path}.experts").forward = lambda x, *_, **__: x.clone()
    trace, failure = _Trace(model), None
    try:
        with torch.no_grad(), torch.device("meta"), trace:
            entry(**inputs)
    except InputError:
        raise
    except Exception as error:
        failure = cause_of(error)

    layers = [replace(layer, calls=calls) for layer, calls in trace.layers.items()]
    layers = [layer for layer in layers if not _is_expert(layer.path)]
    reached = {layer.path for layer in layers}
    rest = [x for x in _linears(model) if x.path not in reached and not _is_expert(x.path)]
    others = [path for path in _other_weights(model) if failure or _NOT_TEXT.search(path)]
    if failure:
        note(
            f"a pass without weights stopped ({failure}), so each remaining linear layer is taken "
            f"to run once on all tokens; to be sure, {USE_CAPTURE}"
        )
        rest += [
            replace(_layer(path, model.get_parameter(path), False, False), is_linear=False)
            for path in others
            if path.endswith((".gate.weight", ".router.weight")) and path not in reached
        ]
        layers += [layer for layer in rest if not _NOT_TEXT.search(layer.path)]
    blocks = {x.module.rsplit(".", up)[0] for x in layers for up in (1, 2, 3)}
    layers += [x for x in experts.values() if x.path.partition(".experts.")[0] in blocks]
    listed = {layer.path for layer in layers}
    left_out = {*(layer.path for layer in rest), *experts, *others} - listed
    if names := outermost(left_out, listed):
        note(f"only the language model is derived, without {names}; for those, {USE_CAPTURE}")
    if names := outermost(trace.convolved, listed):
        note(f"the convolutions of {names} are not listed; for those, {USE_CAPTURE}")
    if names := outermost(trace.uneven, listed - trace.uneven):
        note(
            f"the rows of {names} do not follow the tokens, so M is 1 where it is one a "
            f"sequence, and else --tokens; to be sure, {USE_CAPTURE}"
        )
    if not any(re.search(r"\.\d", layer.path) for layer in layers):
        raise InputError(f"no layer of it runs on text; check its depth, or {USE_CAPTURE}")
    return layers


def _is_expert(path: str) -> bool:
    return ".experts." in path


def _linears(model: Any) -> Iterator[Layer]:
    for path, module in model.named_modules():
        is_row_major = type(module).__name__ == "Conv1D"  # GPT-2's linear layer
        if isinstance(module, torch.nn.Linear) or is_row_major:
            yield _layer(f"{path}.weight", module.weight, module.bias is not None, is_row_major)


def _layer(path: str, weight: torch.Tensor, bias: bool, is_row_major: bool) -> Layer:
    n, k = weight.shape[-2:][:: -1 if is_row_major else 1]
    return Layer(path, n, k, parse_dtype(str(weight.dtype)), bias, "row" if is_row_major else "col")


def _other_weights(model: Any) -> Iterator[str]:
    """Those that a product might take, though no linear layer holds them."""
    for path, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            weights = module.named_parameters(path, recurse=False)
            yield from (name for name, w in weights if w.dim() > 1 and not _is_expert(name))


def _experts(model: Any) -> Iterator[Layer]:
    """One layer for each of an expert's weights, whether they are stacked or in a list."""
    for path, block in model.named_modules():
        if not isinstance(stack := getattr(block, "experts", None), torch.nn.Module):
            continue
        path, weights = f"{path}.experts", dict(stack.named_parameters())
        found: dict[Layer, int] = Counter()
        for layer in _linears(stack):
            found[replace(layer, path=_EXPERT.sub(".experts.0.", f"{path}.{layer.path}"))] += 1
        stacked = {name: weight for name, weight in weights.items() if weight.dim() == 3}
        for name, weight in stacked.items():
            hidden = model.config.get_text_config().hidden_size
            is_row_major = getattr(stack, "is_transposed", None)
            if is_row_major is None:
                is_row_major = weight.shape[2 if "down" in name else 1] == hidden
            layer = _layer(f"{path}.{name}", weight, f"{name}_bias" in weights, is_row_major)
            found[layer] = len(weight)
        holders = [*block.modules(), getattr(stack, "config", None), model.config.get_text_config()]
        values = (getattr(holder, name, None) for name in _CHOSEN for holder in holders)
        chosen = next((value for value in values if isinstance(value, int) and value > 0), None)
        if not (found and chosen):
            cause = "have no num_experts_per_tok" if found else "are of a form that is not read"
            raise InputError(f"the experts of {path} {cause}; {USE_CAPTURE}")
        gate = gate_of(stack) if (is_grouped := is_experts(stack)) else None
        for layer, count in found.items():
            rows = Fraction(min(chosen, count), count)
            yield replace(layer, experts=count, rows=rows, is_grouped=is_grouped, gate=gate)


def outermost(paths: Iterable[str], others: Iterable[str]) -> str:
    """The largest modules that hold some of `paths` and none of `others`."""

    def prefixes(path: str) -> list[str]:
        return [path[: dot.start()] for dot in re.finditer(r"\.|$", path)]

    taken = {prefix for path in others for prefix in prefixes(path)}
    tops = (next((top for top in prefixes(path) if top not in taken), path) for path in paths)
    names = sorted({re.sub(r"\.\d+\b", ".*", top) for top in tops})
    more = f" and {len(names) - _SHOWN_NAMES} more" if names[_SHOWN_NAMES:] else ""
    return ", ".join(names[:_SHOWN_NAMES]) + more
