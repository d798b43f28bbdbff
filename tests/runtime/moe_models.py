"""Tiny mixture-of-experts models, as transformers builds them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

_SIZES = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 0,
        "n_group": 1, "topk_group": 1, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 8,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
}  # fmt: skip
IDS = torch.arange(6)[None] * 7


def tiny(family="qwen3_moe", implementation=None, **changes):
    """Its experts' weights are large enough to matter, and to reach gpt-oss's limits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    for name, weight in model.named_parameters():
        if ".experts." in name or name.endswith(("gate.weight", "router.weight")):
            torch.nn.init.normal_(weight, std=0.2 if "down" in name else 0.6)
    return model.eval()


def experts_of(model):
    return model.model.layers[0].mlp.experts


def inputs(tokens=5, size=32):
    generator = torch.Generator().manual_seed(tokens)
    weights, index = torch.rand(tokens, 4, generator=generator).topk(2)
    return torch.randn(tokens, size, generator=generator), index, weights


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids).logits


def step(model):
    """The logits, and the gradient of every parameter."""
    out = model(IDS).logits
    return out, torch.autograd.grad(out.sin().sum(), list(model.parameters()))
