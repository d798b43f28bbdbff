"""The format of each layer's weight, from all that a model's folder says about it."""

import fnmatch
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cubek.core.errors import InputError
from cubek.workloads.models.folder import FLOATS, Stored, parse_json, section, text_configs
from cubek.workloads.reading import MAX_TOML_MIB, located

LINEAR = "Linear"  # among a layer's names, as configs also name layers by class
_MAX_PATTERNS = 2000  # each is tried on every layer; plain names cost nothing
_MATCH_SECONDS = 1
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "",
}
_IGNORE_LISTS = (
    *("ignore", "ignored_layers", "exclude", "exclude_modules"),
    *("modules_to_not_convert", "llm_int8_skip_modules", "skip_modules"),
)
# Engines name the layers that they fuse.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_STORED = {"F8_E4M3": "fp8", "F8_E4M3FNUZ": "fp8_fnuz", "I8": "int8"}


@dataclass(frozen=True)
class Format:
    weights: str  # one of our 8-bit dtypes, or else the method's or the type's name
    scales: str = "block"  # one for each: tensor, row or block
    narrow_inputs: bool = False  # the activations are quantized too

    @property
    def is_eight_bit(self) -> bool:
        return self.narrow_inputs and self.weights in _STORED.values()


_BY_NAME = {
    "fp8": Format("fp8", "tensor", True),
    **dict.fromkeys(
        ("fbgemm_fp8", "w8a8_fp8", "ptpc_fp8", "fp8_per_channel_per_token", "fp8_dynamic"),
        Format("fp8", "row", True),
    ),
    **dict.fromkeys(
        ("mxfp8", "fp8_pb_wo", "fp8_block_scales", "fp8_block"), Format("fp8", "block", True)
    ),
    **dict.fromkeys(
        ("w8a8_int8", "w8a8_sq_per_channel", "int8_sq", "w8a8"), Format("int8", "row", True)
    ),
    "blockwise_int8": Format("int8", "block", True),
}


def _without_wrappers(name: str) -> str:
    """Releases differ in where a multimodal model keeps its language model."""
    return re.sub(r"^((model|language_model|thinker)\.)+", "", name)


class Patterns:
    """Names, globs and regular expressions. With `parents`, a module stands for all in it."""

    def __init__(self, entries: object, *, parents: bool = True) -> None:
        import regex  # transformers brings it, and unlike `re` it can give up on a match

        self._parents = parents
        self._names: set[str] = set()
        self._compiled: list[tuple[str, Any]] = []
        for entry in map(str, entries if isinstance(entries, list) else filter(None, [entries])):
            if re.fullmatch(r"[\w.]+", entry):
                parent, dot, last = (name := _without_wrappers(entry.strip("."))).rpartition(".")
                self._names |= {name, *(parent + dot + each for each in _FUSED.get(last, ()))}
                continue
            if len(self._compiled) > _MAX_PATTERNS or re.search(r"\{[\d,]{4}|(\}.*){4}", entry):
                raise InputError("too many or too large patterns of layers; list their names")
            glob = fnmatch.translate(entry).removesuffix(r"\Z").removesuffix(r"\z")
            forms = [rf"(.*\.)?{glob}(\.|$)", rf"(?:{entry})(\.|$)"]
            for form in [entry[3:]] if entry.startswith("re:") else forms:
                try:
                    self._compiled.append((entry, regex.compile(form)))
                except (regex.error, RecursionError):
                    if entry.startswith("re:"):
                        raise InputError(f"{reprlib.repr(entry)} is no valid pattern") from None

    def match(self, names: Iterable[str]) -> bool:
        for name in names:
            parts = name.split(".")
            ends = range(1, len(parts) + 1) if self._parents else [len(parts)]
            if any(".".join(parts[at:end]) in self._names for end in ends for at in range(end)):
                return True
            for entry, pattern in self._compiled if name != LINEAR else ():
                try:
                    if pattern.match(name, timeout=_MATCH_SECONDS):
                        return True
                except TimeoutError:
                    raise InputError(f"{reprlib.repr(entry)} takes too long to match") from None
        return False


_Rule = tuple[Patterns | None, Format | None]  # with no patterns, it is for the usual layers


def stated_scheme(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config's keys about quantization, over those of the files beside it."""
    scheme: dict[str, Any] = {}
    is_fp8 = "float8" in str(config.get("dtype") or config.get("torch_dtype"))
    tables: list[dict[str, Any]] = [{"quant_method": "fp8"}] if is_fp8 else []
    for name, method in _SIDE_FILES.items():
        if (path := folder / name).is_file():
            with located(name), path.open("rb") as file:
                values = parse_json(file.read(MAX_TOML_MIB * 2**20))
            tables.append({"quant_method": method} | (section(values, "quantization") or values))
    for each in reversed(list(text_configs(config))):
        values = section(each, "quantization_config", "compression_config", "quantization")
        tables.append(values | section(values, "quantization"))
        if values and each.get("expert_dtype"):
            tables.append({"expert_dtype": each["expert_dtype"]})
    for table in tables:
        scheme |= {key: value for key, value in table.items() if value not in (None, [], "")}
    return scheme


def implied_dtype(scheme: dict[str, Any]) -> str | None:
    """The kernels of GPTQ and AWQ take fp16; later methods start from bf16 models."""
    if not scheme:
        return None
    stated = scheme.get("bnb_4bit_compute_dtype")
    if stated in ("float16", "bfloat16"):
        return str(stated)
    return "fp16" if re.search("gptq|awq|bitsandbytes", _method(scheme)) else "bf16"


def _method(scheme: dict[str, Any]) -> str:
    return str(scheme.get("quant_method") or "an unnamed method").lower()


class Quantization:
    def __init__(self, scheme: dict[str, Any], stored: dict[str, Stored]) -> None:
        self._stored = {_without_wrappers(name): tensor for name, tensor in stored.items()}
        try:
            self._rules = list(_rules(scheme)) if scheme else []
        except (AttributeError, TypeError) as error:
            raise InputError(f"its quantization config is of an unknown form ({error})") from None

    def format_of(self, names: Sequence[str], *, is_usual: bool) -> Format | None:
        """None for a plain weight. Heads and routers are not usual: a method leaves them alone."""
        applying = (
            found
            for patterns, found in self._rules
            if (patterns.match(names) if patterns else is_usual)
        )
        stated = next(applying, None)
        for name in map(_without_wrappers, names):
            if weight := self._stored.get(f"{name}.weight") or self._stored.get(name):
                if weight.dtype in FLOATS:
                    return None
                kind = _STORED.get(weight.dtype, weight.dtype)
                if stated:
                    return replace(stated, weights=kind) if kind == "fp8_fnuz" else stated
                return Format(kind, self._stored_scales(name), kind.startswith("fp8"))
            if any(f"{name}.{packed}" in self._stored for packed in ("qweight", "weight_packed")):
                return stated or Format("an unnamed method")
        return stated

    def _stored_scales(self, name: str) -> str:
        scale = self._stored.get(f"{name}.weight_scale")
        scale = scale or self._stored.get(f"{name}.weight_scale_inv")
        if scale is None or scale.elements == 1:
            return "tensor"
        return "row" if f"{name}.weight_scale" in self._stored else "block"


def _rules(scheme: dict[str, Any]) -> Iterator[_Rule]:
    """The first that applies to a layer decides."""
    method, groups = _method(scheme), section(scheme, "config_groups")
    for key in _IGNORE_LISTS:
        yield Patterns(scheme.get(key), parents="compressed" not in method), None
    spared = [key[2:] for key in section(scheme, "dynamic") if key.startswith("-:")]  # GPTQ's
    yield Patterns([f"re:{pattern}" for pattern in spared]), None
    if "4" in str(scheme.get("expert_dtype")):
        yield Patterns("experts"), Format("mxfp4")

    by_format: dict[Format | None, list[str]] = {}
    for name, layer in section(scheme, "quantized_layers").items():  # ModelOpt's
        by_format.setdefault(_named(layer.get("quant_algo")), []).append(name)
    for name, layer in section(scheme, "layer_quant_config").items():  # Quark's
        by_format.setdefault(_described(layer), []).append(name)
    yield from ((Patterns(names), found) for found, names in by_format.items())

    presets = {name: targets for name, targets in groups.items() if isinstance(targets, list)}
    yield from ((Patterns(each, parents=False), _named(name)) for name, each in presets.items())
    described = (group for name, group in groups.items() if name not in presets)
    # A name or a pattern comes before a class.
    for group in sorted(described, key=lambda group: LINEAR in group.get("targets", [LINEAR])):
        targets = group.get("targets")
        yield Patterns(targets, parents=False) if targets else None, _described(group)
    if groups and "compressed" in method:
        return
    if "global_quant_config" in scheme:
        yield None, _described(section(scheme, "global_quant_config"))
    elif method.startswith("modelopt") or "quant_algo" in scheme:
        if not (groups or by_format):
            yield None, _named(scheme.get("quant_algo"))
    elif not groups and "compressed" not in method:
        found = _of_method(method, scheme)
        if found and scheme.get("weight_block_size"):
            found = replace(found, scales="block")
        if blocks := scheme.get("modules_in_block_to_quantize"):
            yield Patterns([name for block in blocks for name in block]), found
        else:
            yield Patterns("experts") if method == "mxfp4" else None, found
        if scheme.get("lm_head"):
            yield Patterns("lm_head"), found


def _of_method(method: str, scheme: dict[str, Any]) -> Format | None:
    stated = str(scheme.get("quant_type")).lower().replace("_", "")  # torchao's
    if both := re.search(r"(float8|int8)dynamicactivation\1weight", stated):
        by_row = both[1] == "int8" or "perrow" in stated
        scales = "block" if "perblock" in stated else "row" if by_row else "tensor"
        return Format(both[1].replace("float", "fp"), scales, True)
    if method == "quanto" and scheme.get("weights") == scheme.get("activations") in (
        "int8",
        "float8",
    ):
        return Format(scheme["weights"].replace("float", "fp"), "row", True)
    return _named("fp8_e5m2" if scheme.get("fmt") == "e5m2" else method)


def _named(name: object) -> Format | None:
    return _BY_NAME.get(str(name).lower(), Format(str(name).lower())) if name else None


def _described(group: dict[str, Any]) -> Format | None:
    """From a table for the weights and one for the inputs, as compressed-tensors and Quark have."""
    weights = section(group, "weights", "weight")
    inputs = section(group, "input_activations", "input_tensors")
    if not weights:
        return Format("stages of quantizers") if group.get("weight") else None
    extents = {_extent(weights), _extent(inputs)}
    scales = next(extent for extent in ("block", "row", "tensor") if extent in extents)
    return Format(_type(weights), scales, bool(inputs) and _type(inputs) == _type(weights))


def _type(table: dict[str, Any]) -> str:
    if "dtype" in table:
        return re.sub("^fp8_e4m3$", "fp8", str(table["dtype"]))
    bits = reprlib.repr(table.get("num_bits", 8))
    return f"fp{bits}" if table.get("type") == "float" else f"int{bits}"


def _extent(table: dict[str, Any]) -> str:
    usual = "group" if table.get("group_size") else "tensor"
    name = str(table.get("strategy") or table.get("qscheme") or usual).removeprefix("per_")
    return {"tensor": "tensor", "channel": "row", "token": "row"}.get(name, "block")
