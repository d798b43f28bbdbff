"""The weights that a transformer multiplies its tokens by, as one tensor-parallel rank has them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from cubek.core.errors import InputError
from cubek.core.tiling import ceil_div, round_up
from cubek.workloads.models.config import USE_CAPTURE, Config
from cubek.workloads.models.families import Family

_VOCABULARY_STEP = 64  # what vLLM pads a vocabulary to before it splits it
_ANY_BIAS = ("use_bias", "enable_bias", "bias", "add_bias_linear")
_QKV_BIAS = ("qkv_bias", "use_qkv_bias", "add_qkv_bias", "attention_bias", *_ANY_BIAS)


@dataclass(frozen=True)
class Projection:
    name: str
    n: int
    k: int
    calls: int  # in one forward pass; for an expert, of each expert
    bias: bool = False
    b_layout: str = "col"
    quantized: bool = True  # in a quantized model
    experts: int = 1
    share: Fraction = Fraction(1)  # of the tokens, on average


@dataclass(frozen=True)
class Transformer:
    config: Config
    family: Family
    tp: int
    note: Callable[[str], None]

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    def projections(self) -> Iterator[Projection]:
        attention = self._latent_attention if self.config.get("kv_lora_rank") else self._attention
        for projection in (*attention(self._attention_layers()), *self._feed_forward()):
            if projection.calls:
                yield replace(projection, b_layout=self.family.b_layout)
        yield from (replace(projection, quantized=False) for projection in self._head())

    def _split(self, name: str, size: int) -> int:
        if size % self.tp:
            raise InputError(f"--tp {self.tp} does not divide {name} = {size}; give one that does")
        return size // self.tp

    def _summed(self, name: str, k: int, calls: int, bias: bool) -> Projection:
        """The ranks add their products up, and the bias only after that."""
        return Projection(name, self.hidden, k, calls, bias and self.tp == 1)

    def _attention_layers(self) -> int:
        kinds = Counter(map(str, self.config.items("layer_types") or ()))
        if not kinds and (interval := self.config.size("full_attention_interval", 0)):
            kinds["linear_attention"] = self.config.layers - self.config.layers // interval
        others = {
            kind: count
            for kind, count in kinds.items()
            if "linear" in kind or not ("attention" in kind or kind in ("global", "local"))
        }
        if others:
            self.note(
                f"the mixers of {sum(others.values())} layers are not attention, and are left "
                f"out; to have them, {USE_CAPTURE}"
            )
        return max(self.config.layers - sum(others.values()), 0)

    def _kv_heads(self, heads: int) -> int:
        """A rank's share. With fewer than the ranks, each rank has a copy of one."""
        config = self.config
        is_multi_query = config.switch("multi_query", default=False)
        if is_multi_query and not config.get("new_decoder_architecture"):
            return 1
        count = config.size("num_key_value_heads", heads)
        return 1 if self.tp % count == 0 else self._split("num_key_value_heads", count)

    def _attention(self, layers: int) -> Iterator[Projection]:
        config, family, hidden = self.config, self.family, self.hidden
        heads = config.size("num_attention_heads")
        head_dim = config.size("head_dim", family.head_dim or hidden // heads)
        width = self._split("num_attention_heads", heads) * head_dim
        q, kv = width * (1 + family.gated_attention), self._kv_heads(heads) * head_dim
        bias = config.switch(*_QKV_BIAS, default=family.qkv_bias)
        if not family.only_fused:
            yield Projection("q_proj", q, hidden, layers, bias)
            yield Projection("k_proj", kv, hidden, layers, bias)
            yield Projection("v_proj", kv, hidden, layers, bias)
        yield Projection("qkv_proj", q + 2 * kv, hidden, layers, bias)
        yield self._summed(
            "o_proj", width, layers, bias if family.o_bias is None else family.o_bias
        )

    def _latent_attention(self, layers: int) -> Iterator[Projection]:
        """DeepSeek's, where every rank makes the whole of the narrow latents."""
        config, hidden = self.config, self.hidden
        heads = self._split("num_attention_heads", config.size("num_attention_heads"))
        plain, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim", 0)
        value = config.size("v_head_dim", hidden // config.size("num_attention_heads"))
        kv_rank, bias = config.size("kv_lora_rank"), config.switch("attention_bias", default=False)
        if q_rank := config.size("q_lora_rank", 0):
            yield Projection("q_a_proj", q_rank, hidden, layers, bias)
            yield Projection("qkv_a_proj", q_rank + kv_rank + rotary, hidden, layers, bias)
            yield Projection("q_b_proj", heads * (plain + rotary), q_rank, layers)
        else:
            yield Projection("q_proj", heads * (plain + rotary), hidden, layers)
        yield Projection("kv_a_proj", kv_rank + rotary, hidden, layers, bias)
        yield Projection("kv_b_proj", heads * (plain + value), kv_rank, layers)
        yield self._summed("o_proj", heads * value, layers, bias)

    def _mlp(self, prefix: str, size: int, layers: int, bias: bool) -> Iterator[Projection]:
        width = self._split(f"the {prefix.rstrip('.') or 'MLP'}'s intermediate size", size)
        if self.family.gated:
            yield Projection(f"{prefix}gate_up_proj", 2 * width, self.hidden, layers, bias)
        if self.family.gated and not self.family.only_fused:
            yield Projection(f"{prefix}gate_proj", width, self.hidden, layers, bias)
        if not (self.family.gated and self.family.only_fused):
            yield Projection(f"{prefix}up_proj", width, self.hidden, layers, bias)
        yield self._summed(f"{prefix}down_proj", width, layers, bias)

    def _feed_forward(self) -> Iterator[Projection]:
        config, sparse = self.config, self._sparse_layers()
        if dense := config.layers - sparse:
            usual = None if self.family.gated else config.size("expansion_ratio", 4) * self.hidden
            size = config.size("intermediate_size_mlp", 0) or config.size(
                "intermediate_size", usual
            )
            bias = config.switch("mlp_bias", *_ANY_BIAS, default=self.family.mlp_bias)
            yield from self._mlp("", size, dense, bias)
        if sparse:
            yield from self._experts(sparse)

    def _sparse_layers(self) -> int:
        config = self.config
        if config.size("num_experts", 0) < 2:
            return 0
        if (kinds := config.items("mlp_layer_types")) is not None:
            return kinds[: config.layers].count("sparse")
        if (listed := config.items("moe_layers")) is not None:
            return sum(layer in listed for layer in range(config.layers))
        if (flags := config.items("moe_layer_freq")) is not None:
            return sum(map(bool, flags[: config.layers]))
        step, period = config.size("decoder_sparse_step", 1), config.size("moe_layer_freq", 1)
        dense = config.items("mlp_only_layers") or []
        return sum(
            (layer + 1) % step == 0 and layer % period == 0 and layer not in dense
            for layer in range(config.size("first_k_dense_replace", 0), config.layers)
        )

    def _experts(self, layers: int) -> Iterator[Projection]:
        config, bias = self.config, self.family.expert_bias
        experts, chosen = config.size("num_experts"), config.size("num_experts_per_tok")
        size = config.size("moe_intermediate_size", 0) or config.size("intermediate_size")
        self.note(
            f"each expert is a matmul of its own, over an even share of the tokens ({chosen} in "
            f"{experts}); a fused MoE kernel does not make these calls"
        )
        yield Projection("router", experts, self.hidden, layers, bias, quantized=False)
        for projection in self._mlp("expert.", size, layers, bias):
            yield replace(projection, experts=experts, share=Fraction(chosen, experts))
        shared = size * config.size("n_shared_experts", self.family.shared_experts)
        shared = config.size("shared_intermediate_size", shared)
        if gated := config.size("shared_expert_intermediate_size", 0):
            yield Projection("shared_expert_gate", 1, self.hidden, layers, quantized=False)
        if gated or shared:
            yield from self._mlp("shared_expert.", gated or shared, layers, bias)

    def _head(self) -> Iterator[Projection]:
        config, hidden = self.config, self.hidden
        bias = config.switch("lm_head_bias", "decoder_bias", default=self.family.head_bias)
        classes = str(config.get("architectures") or "")
        has_task = any(task in classes for task in ("Classification", "QuestionAnswering"))
        if has_task or (self.family.is_encoder and classes.endswith("Model']")):
            self.note("its architecture has no head over the vocabulary, so no head is listed")
            return
        if self.family.is_encoder:
            dense_bias = config.switch("classifier_bias", default=True)
            yield Projection("head_transform", hidden, hidden, 1, dense_bias)
        if (embedding := config.size("word_embed_proj_dim", hidden)) != hidden:
            yield Projection("project_in", hidden, embedding, 1)
            yield Projection("project_out", embedding, hidden, 1)
        vocabulary = config.size("vocab_size")
        if vocabulary % self.tp:
            vocabulary = round_up(vocabulary, _VOCABULARY_STEP)
        yield Projection("lm_head", ceil_div(vocabulary, self.tp), embedding, 1, bias)
