"""The format of each layer's weight, from all that a model's folder says about it."""

import fnmatch
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cubek.core.errors import InputError
from cubek.core.tiling import ceil_div
from cubek.ops.matmul.problem import SCALE_BLOCK
from cubek.workloads.models.folder import FLOATS, Stored, parse_json, section, text_configs
from cubek.workloads.models.formats import MXFP4, Format, described, named, of_method, of_torchao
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
            self._overrides = list(_overrides(scheme))
        except (AttributeError, LookupError, TypeError) as error:
            raise InputError(f"its quantization config is of an unknown form ({error})") from None

    def format_of(self, names: Sequence[str], *, is_usual: bool) -> Format | None:
        """None for a plain weight. Heads and routers are not usual: a method leaves them alone."""
        applying = (
            found
            for patterns, found in self._rules
            if (patterns.match(names) if patterns else is_usual)
        )
        if stated := next(applying, None):
            stated = next((new for own, new in self._overrides if own.match(names)), stated)
        for name in map(_without_wrappers, names):
            if weight := self._stored.get(f"{name}.weight") or self._stored.get(name):
                if weight.dtype in FLOATS:
                    return None
                kind = _STORED.get(weight.dtype, weight.dtype)
                if stated:
                    return replace(stated, weights=kind) if kind == "fp8_fnuz" else stated
                scaling = kind.startswith("fp8") and self._stored_scaling(name, weight)
                return Format(kind, scaling) if scaling else Format(f"{kind} by an unnamed method")
            if any(f"{name}.{packed}" in self._stored for packed in ("qweight", "weight_packed")):
                return stated or Format("an unnamed method")
        return stated

    def _stored_scaling(self, name: str, weight: Stored) -> str | None:
        scale = self._stored.get(f"{name}.weight_scale")
        scale = scale or self._stored.get(f"{name}.weight_scale_inv")
        if scale is None:
            return "tensor"
        stack, matrix = weight.shape[:-2], weight.shape[-2:]
        blocks = math.prod(ceil_div(side, SCALE_BLOCK) for side in matrix)
        by_count = {math.prod(matrix[:1]): "row", blocks: "block", 1: "tensor"}
        return by_count.get(scale.elements // (math.prod(stack) or 1) or 1)


def _overrides(scheme: dict[str, Any]) -> Iterator[tuple[Patterns, Format | None]]:
    """GPTQ's own bits and groups for some of the layers that it quantizes."""
    for key, changes in section(scheme, "dynamic").items():
        if not key.startswith("-:"):
            pattern = Patterns(f"re:{key.removeprefix('+:')}")
            yield pattern, of_method(_method(scheme), scheme | changes)


def _rules(scheme: dict[str, Any]) -> Iterator[_Rule]:
    """The first that applies to a layer decides."""
    method, groups = _method(scheme), section(scheme, "config_groups")
    torchao = section(section(scheme, "quant_type"), "default")
    for key in _IGNORE_LISTS:
        yield Patterns(scheme.get(key), parents="compressed" not in method), None
    spared = [key[2:] for key in section(scheme, "dynamic") if key.startswith("-:")]  # GPTQ's
    yield Patterns([f"re:{pattern}" for pattern in spared]), None
    if "4" in str(scheme.get("expert_dtype")):
        yield Patterns("experts"), MXFP4

    by_format: dict[Format | None, list[str]] = {}
    for name, layer in section(scheme, "quantized_layers").items():  # ModelOpt's
        by_format.setdefault(named(layer.get("quant_algo")), []).append(name)
    for name, layer in section(scheme, "layer_quant_config").items():  # Quark's
        by_format.setdefault(described(layer), []).append(name)
    yield from ((Patterns(names), found) for found, names in by_format.items())

    presets = {name: targets for name, targets in groups.items() if isinstance(targets, list)}
    yield from ((Patterns(each, parents=False), named(name)) for name, each in presets.items())
    tables = (group for name, group in groups.items() if name not in presets)
    # A name or a pattern comes before a class.
    for group in sorted(tables, key=lambda group: LINEAR in group.get("targets", [LINEAR])):
        targets = group.get("targets")
        yield Patterns(targets, parents=False) if targets else None, described(group)
    if groups and "compressed" in method:
        return
    if "global_quant_config" in scheme:
        yield None, described(section(scheme, "global_quant_config"))
    elif method.startswith("modelopt") or "quant_algo" in scheme:
        if not (groups or by_format):
            algorithm = str(scheme.get("quant_algo") or "").lower()
            yield None, of_method(algorithm, scheme)
    elif by_name := section(section(torchao, "_data"), "fqn_to_config", "module_fqn_to_config"):
        for name, config in by_name.items():
            if name != "_default":
                yield Patterns(name.removesuffix(".weight")), of_torchao(config, {})
        yield None, of_torchao(by_name.get("_default"), {})
    elif not groups and "compressed" not in method:
        found = of_method(method, scheme)
        if blocks := scheme.get("modules_in_block_to_quantize"):
            yield Patterns([name for block in blocks for name in block]), found
        else:
            yield Patterns("experts") if method == "mxfp4" else None, found
        if scheme.get("lm_head"):
            yield Patterns("lm_head"), found
