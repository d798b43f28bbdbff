"""What a config leaves unsaid, because the code of its `model_type` decides it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    gated: bool = True  # the MLP has a gate projection beside the up one
    qkv_bias: bool = False  # each bias holds unless the config has a key for it
    o_bias: bool | None = None  # None: as for Q, K and V
    mlp_bias: bool = False
    head_bias: bool = False
    only_fused: bool = False  # no implementation keeps Q, K and V apart
    b_layout: str = "col"  # of the layers' weights; nn.Linear's are NxK
    is_encoder: bool = False
    gated_attention: bool = False  # Q's projection also makes a gate of the same size
    head_dim: int | None = None  # where it is not hidden_size over the heads
    expert_bias: bool = False
    shared_experts: int = 0


_PLAIN = Family(gated=False, qkv_bias=True, mlp_bias=True)
_PLAIN_FUSED = replace(_PLAIN, only_fused=True)

_MEMBERS = {
    Family(): "llama mistral ministral ministral3 mixtral phi3 phimoe olmo olmo2 olmo3 olmoe "
    "granite granitemoe granitemoeshared cohere cohere2 smollm3 exaone4 internlm2 baichuan "
    "qwen3_moe qwen3_vl_moe deepseek deepseek_v2 deepseek_v3 kimi_k2 minicpm3 ernie4_5 "
    "ernie4_5_moe minimax_m2",
    Family(head_dim=128): "qwen3 qwen3_vl",
    Family(head_dim=256): "gemma gemma2 gemma3",
    Family(o_bias=False): "stablelm glm4_moe",
    Family(qkv_bias=True, o_bias=False): "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen2_5_omni glm "
    "glm4 chatglm seed_oss",
    Family(gated_attention=True): "qwen3_next qwen3_5 qwen3_5_moe",
    Family(shared_experts=1): "llama4",
    Family(qkv_bias=True, expert_bias=True): "gpt_oss",
    Family(gated=False): "nemotron arcee apertus",
    Family(gated=False, only_fused=True): "falcon mpt",
    _PLAIN: "opt starcoder2 biogpt xglm",
    _PLAIN_FUSED: "gpt_neox bloom gpt_bigcode persimmon",
    replace(_PLAIN_FUSED, b_layout="row"): "gpt2 openai_gpt",
    replace(_PLAIN, head_bias=True): "phi",
    replace(_PLAIN, qkv_bias=False, head_bias=True): "gptj",
    replace(_PLAIN_FUSED, qkv_bias=False, head_bias=True): "codegen",
    replace(_PLAIN, qkv_bias=False, o_bias=True): "gpt_neo",
    replace(_PLAIN, is_encoder=True, head_bias=True): "bert distilbert roberta xlm_roberta "
    "camembert mpnet",
    Family(is_encoder=True, only_fused=True, head_bias=True): "modernbert",
}
FAMILIES = {name: family for family, names in _MEMBERS.items() for name in names.split()}
