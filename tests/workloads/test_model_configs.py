import json
import sys

import pytest

from cubek.core.errors import InputError
from cubek.workloads.models.problems import parse_tokens
from cubek.workloads.ranges import Span
from cubek.workloads.sources import read_source
from cubek.workloads.work import ranges_of

pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

SMALL = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "vocab_size": 1001,
}
W8A8 = {
    "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "input_activations": {"num_bits": 8},
}


@pytest.fixture
def derive(read_any):
    """Gives each label's problem and calls, as text, with the remarks under "notes"."""

    def derive(config, tokens=(5,), **options):
        works, reading = read_any(json.dumps(config, indent=2), tokens, **options)
        shown = {label: f"{w.problem} *{w.calls}" for w in works for label in w.labels}
        return shown | {"notes": "\n".join(reading.remarks())}

    return derive


def test_llama_3s_sizes_give_its_suite(read_any):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    suite = {work.problem: work.calls for work in read_source("llama3-8b")}
    tokens = sorted({problem.m for problem in suite})
    works, reading = read_any(json.dumps(SMALL | sizes | {"head_dim": None}), tokens)
    assert ({work.problem: work.calls for work in works}, reading.remarks()) == (suite, [])


def test_more_ranks_than_kv_heads(derive):
    assert derive(SMALL | {"attention_bias": True}, tp=4) == {
        "q_proj": "5x24x64 bf16 b=col bias *3",
        **dict.fromkeys(("k_proj", "v_proj"), "5x12x64 bf16 b=col bias *6"),
        "qkv_proj": "5x48x64 bf16 b=col bias *3",
        "o_proj": "5x64x24 bf16 b=col *3",
        **dict.fromkeys(("gate_proj", "up_proj"), "5x44x64 bf16 b=col *6"),
        "gate_up_proj": "5x88x64 bf16 b=col *3",
        "down_proj": "5x64x44 bf16 b=col *3",
        "lm_head": "5x256x64 bf16 b=col *1",
        "notes": "",
    }


def test_gpt2_has_row_major_layers_with_biases(derive):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": None, "vocab_size": 99}
    assert derive({"model_type": "gpt2", **sizes}) == {
        "qkv_proj": "5x96x32 fp32 bias *2",
        "o_proj": "5x32x32 fp32 bias *2",
        "up_proj": "5x128x32 fp32 bias *2",
        "down_proj": "5x32x128 fp32 bias *2",
        "lm_head": "5x99x32 fp32 b=col *1",
        "notes": "the config states no dtype, so fp32 is assumed; --dtype gives another",
    }


def test_distilbert_has_names_of_its_own(derive):
    sizes = {"dim": 32, "hidden_dim": 80, "n_layers": 2, "n_heads": 4, "vocab_size": 99}
    found = derive({"model_type": "distilbert", **sizes}, dtype="half")
    assert found["q_proj"] == found["head_transform"] == "5x32x32 fp16 b=col bias *9"
    assert (found["up_proj"], found["notes"]) == ("5x80x32 fp16 b=col bias *2", "")
    assert "gate_proj" not in found


def test_experts_and_latent_attention(derive):
    config = SMALL | {"model_type": "deepseek_v3", "first_k_dense_replace": 1}
    config |= {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_shared_experts": 2}
    config |= {"moe_intermediate_size": 20, "q_lora_rank": 28, "kv_lora_rank": 14}
    config |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 9}
    config |= {"num_key_value_heads": 8, "head_dim": 4}
    found = derive(config, tokens=[64], tp=2)
    assert found["experts"] == "64x64x10 top 2 of 16 bf16 *2"
    assert not any(label.startswith("expert.") for label in found)
    assert found["shared_expert.down_proj"] == "64x64x20 bf16 b=col *2"
    assert found["down_proj"] == "64x64x88 bf16 b=col *1"
    assert found["router"] == "64x16x64 fp32 b=col *2"
    assert found["qkv_a_proj"] == "64x46x64 bf16 b=col *3"
    assert found["q_b_proj"] == "64x40x28 bf16 b=col *3"
    assert found["kv_b_proj"] == "64x60x14 bf16 b=col *3"
    assert found["o_proj"] == "64x64x36 bf16 b=col *3"


def test_a_layer_of_experts_is_one_range_of_tokens(read_any):
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = SMALL | {"model_type": "mixtral", "hidden_size": 256, "quantization_config": scheme}
    works, reading = read_any(json.dumps(config), tp=2, skew="0")
    (shapes,) = ranges_of(work for work in works if work.problem.op != "matmul")
    assert str(shapes) == "1..8192x256x88 top 2 of 8 bf16 weight=fp8 group=128 skew=0"
    assert "unrounded inputs" in reading.remarks()[0]


def test_a_nested_config_takes_the_outer_dtype_and_its_own_defaults(derive):
    inner = {"model_type": "gemma3_text", "hidden_size": 48, "num_hidden_layers": 2}
    found = derive({"model_type": "gemma3", "dtype": "float16", "text_config": inner})
    assert found["qkv_proj"] == "5x4096x48 fp16 b=col *2"
    assert "without model.multi_modal_projector, model.vision_tower" in found["notes"]


@pytest.mark.parametrize(
    ("more", "o_proj"),
    [
        ({"quant_method": "fp8"}, "fp8 out=bf16 b=col scaling=tensor"),
        ({"config_groups": {"group_0": W8A8}}, "int8 out=bf16 b=col scaling=row"),
    ],
)
def test_quantization_leaves_the_head_alone(derive, more, o_proj):
    found = derive(SMALL | {"quantization_config": more})
    assert (found["o_proj"], found["lm_head"]) == (
        f"5x64x96 {o_proj} *3",
        "5x1001x64 bf16 b=col *1",
    )
    assert not found["notes"]


@pytest.mark.parametrize(
    ("more", "label", "shown"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "score", "5x2x64 bf16 b=col *1"),
        ({"attn_implementation": "someone/kernel"}, "o_proj", "5x64x96 bf16 b=col *3"),
        ({"model_type": "phi3"}, "gate_up_proj", "5x352x64 bf16 b=col *3"),
        ({"model_type": "albert"}, "o_proj", "5x64x64 bf16 b=col bias *12"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "pooler.dense", "1x64x64"),
        ({"model_type": "mamba", "time_step_rank": 6}, "mixer.dt_proj", "5x176x6 bf16 b=col"),
        ({"rms_norm_eps": {"__float__": "Infinity"}}, "o_proj", "5x64x96 bf16 b=col *3"),
        (
            {"model_type": "gpt_oss"},
            "experts",
            "5x64x176 top 4 of 128 bf16 b=row bias_swigluoai interleaved *3",
        ),
        (
            {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
            "experts",
            "5x64x176 top 4 of 128 bf16 weight=mxfp4 group=32 bias_swigluoai",
        ),
        (
            {"model_type": "gpt_oss", "swiglu_limit": 5.0},
            "expert.down_proj",
            "20x64x176 in 128 groups bf16 *3",
        ),
        (
            {"model_type": "mixtral", "hidden_act": "gelu_new"},
            "expert.gate_up_proj",
            "10x352x64 in 8 groups bf16 b=col *3",
        ),
        ({"model_type": "llama4_text"}, "expert.gate_up_proj", "1x352x64 bf16 *15"),
        ({"model_type": "mimo_v2_flash", "v_head_dim": 10}, "o_proj", "5x64x80 bf16 b=col *3"),
        ({"model_type": "t5", "d_ff": 72}, "down_proj", "5x64x72 bf16 b=col"),
        (
            {"model_type": "deepseek_v4", "head_dim": 64, "o_groups": 2, "o_lora_rank": 20},
            "self_attn.o_a_proj",
            "5x20x256 bf16 batch=2 b=col *3",
        ),
        (
            {"model_type": "deepseek_v32", "q_lora_rank": 20, "index_n_heads": 3},
            "self_attn.indexer.wq_b",
            "5x384x20 bf16 b=col *3",
        ),
    ],
)
def test_layers_are_those_that_the_model_runs(derive, more, label, shown):
    assert derive(SMALL | more)[label].startswith(shown)


def test_layers_may_differ_by_depth(read_any):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    config = SMALL | {"model_type": "gemma4_text", "global_head_dim": 20, "layer_types": kinds}
    works, _ = read_any(json.dumps(config), [5])
    assert {w.problem.k: w.calls for w in works if "o_proj" in w.labels} == {96: 2, 160: 1}


def test_a_fused_projection_keeps_a_copy_of_its_one_kv_head(derive):
    config = {"model_type": "falcon", "hidden_size": 64, "num_attention_heads": 8}
    assert derive(config | {"num_hidden_layers": 1}, tp=4)["qkv_proj"].startswith("5x32x64 ")


@pytest.mark.parametrize(
    ("config", "noted"),
    [
        ({"model_type": "novel", "llm_config": SMALL}, "does not know model_type 'novel'"),
        (SMALL | {"auto_map": {"AutoModel": "evil.Model"}}, "auto_map names is not run"),
        (SMALL | {"model_type": "mamba"}, "convolutions of backbone.layers.*.mixer.conv1d"),
        (SMALL | {"model_type": "mamba"}, "no rule says how ranks share"),
        (SMALL | {"model_type": "xmod"}, "a pass without weights stopped"),
    ],
)
def test_what_is_assumed_or_left_out_is_said(derive, config, noted):
    assert noted in derive(config, tp=2)["notes"]


def test_a_pass_that_stops_still_gives_routers_and_experts(derive):
    found = derive(SMALL | {"model_type": "deepseek_v3", "first_k_dense_replace": 0})
    assert "stopped" in found["notes"]
    assert found["router"].startswith("5x256x64 ")
    assert "experts" in found


@pytest.mark.parametrize(
    ("config", "tp", "message"),
    [
        (SMALL, 3, "--tp 3 does not divide num_attention_heads = 8"),
        (SMALL | {"num_attention_heads": 6, "hidden_size": 48}, 3, "num_key_value_heads = 2"),
        (SMALL | {"intermediate_size": 7}, 2, "does not divide the MLP's intermediate size = 7"),
        (SMALL | {"hidden_size": "wide"}, 1, "hidden_size.*'wide'"),
        (SMALL | {"num_hidden_layers": 10**6}, 1, "too large"),
        ({"model_type": "llava", "vision_config": {"depths": [1, 10**9]}}, 1, "too large"),
        (SMALL | {"num_hidden_layers": -1}, 1, "check its depth"),
        (SMALL | {"num_labels": 10**9}, 1, "too large"),
        (SMALL | {"torch_dtype": "float64"}, 1, "'float64'.*--dtype"),
        (SMALL | {"model_type": "novel"}, 1, "'novel'.*upgrade transformers.*capture"),
        ({"model_type": "resnet"}, 1, "takes no text.*capture"),
        ({"entries": []}, 1, "not a model's config.json"),
    ],
)
def test_what_cannot_be_derived(derive, config, tp, message):
    with pytest.raises(InputError, match=message):
        derive(config, tp=tp)


@pytest.mark.parametrize("limit", ["meta_model._MAX_MODULES", "layers._MODULE_STEPS"])
def test_a_count_under_any_name_meets_a_limit(derive, monkeypatch, limit):
    monkeypatch.setattr(f"cubek.workloads.models.{limit}", 2)
    with pytest.raises(InputError, match="too large"):
        derive(SMALL)


def test_without_transformers_the_extra_is_named(derive, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"cubek-tune\[models\]"):
        derive(SMALL)


def test_token_counts():
    assert parse_tokens(["1,16", "64..512", "16"]) == [1, 16, Span(64, 512)]
    for text in ("8,192", "1..8,192", "0", "many"):
        with pytest.raises(InputError, match="--tokens"):
            parse_tokens([text])
