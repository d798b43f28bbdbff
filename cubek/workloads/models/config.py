"""A Hugging Face config's values, under whichever names its family gives them."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from cubek.core.errors import InputError
from cubek.core.fields import parse_extent

USE_CAPTURE = "record its shapes with `cubek-tune capture`"

_NAMES = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "moe_k", "moe_topk"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "layer_types": ("layers_block_type",),
    "dtype": ("torch_dtype",),
}
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED = ("dtype", "quantization_config", "vocab_size", "architectures")
# A nested config is saved without the values that equal its class's defaults.
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OMITTED = {
    family: dict(zip((*_SIZES, "num_key_value_heads", "vocab_size"), sizes, strict=True))
    for family, sizes in {
        "llama": (4096, 11008, 32, 32, None, 32000),
        "mistral": (4096, 14336, 32, 32, 8, 32000),
        "gemma2": (2304, 9216, 26, 8, 4, 256000),
        "gemma3": (2304, 9216, 26, 8, 4, 262208),
    }.items()
}
_MAX_LAYERS = 10_000


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    is_nested: bool = False  # it is the language model of a larger one

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            values = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
        except (ValueError, RecursionError):
            raise InputError("a value is too long or too deeply nested; remove it") from None
        config = cls(values if isinstance(values, dict) else {})
        for nest in _NESTS:
            if inner := config.section(nest).values:
                missing = (name for name in _INHERITED if cls(inner).get(name) is None)
                outer = {name: config.get(name) for name in missing if config.get(name)}
                config = cls({**_OMITTED.get(cls(inner).family, {}), **inner, **outer}, True)
        if config.get("model_type") is None and config.get("hidden_size") is None:
            raise InputError(
                "JSON with no model_type or hidden_size, so not a model's config.json; "
                "list shapes in a TOML or CSV file"
            )
        return config

    def get(self, name: str) -> Any:
        found = (self.values.get(key) for key in (name, *_NAMES.get(name, ())))
        return next((value for value in found if value is not None), None)

    def section(self, name: str) -> "Config":
        inner = self.get(name)
        return Config(inner if isinstance(inner, dict) else {})

    def items(self, name: str) -> list[Any] | None:
        value = self.get(name)
        return value if isinstance(value, list) else None

    def size(self, name: str, default: int | None = None) -> int:
        """With a `default`, 0 counts as not given."""
        value = self.get(name)
        if not value and default is not None:
            return default
        if value is None:
            raise InputError(
                f"no {name}, which the matmuls of {reprlib.repr(self.family or 'a model')} "
                f"depend on; add it if this is a transformer, or {USE_CAPTURE}"
            )
        if isinstance(value, list):
            if value and value.count(value[0]) == len(value):
                return parse_extent(name, value[0])
            raise InputError(f"{name} varies by layer, which is not derived; {USE_CAPTURE}")
        return parse_extent(name, value)

    def switch(self, *names: str, default: bool) -> bool:
        """The first of `names` that is given."""
        return next((bool(self.get(name)) for name in names if self.get(name) is not None), default)

    @property
    def family(self) -> str:
        return str(self.get("model_type") or "").lower().replace("-", "_").removesuffix("_text")

    @property
    def layers(self) -> int:
        return parse_extent("num_hidden_layers", self.size("num_hidden_layers"), most=_MAX_LAYERS)
