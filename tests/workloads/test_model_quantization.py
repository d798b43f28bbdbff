import json

import pytest

from cubek.core.errors import InputError

pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

MODEL = {"model_type": "mixtral", "hidden_size": 32, "intermediate_size": 40, "vocab_size": 50}
MODEL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
BF16 = MODEL | {"dtype": "bfloat16"}
FP8, INT8 = ({"num_bits": 8, "type": kind} for kind in ("float", "int"))
QUARK = {"dtype": "fp8_e4m3", "qscheme": "per_channel"}


def compressed(ignore=(), **targets):
    groups = {
        name: {"targets": listed, "weights": kind, "input_activations": kind}
        for (name, listed), kind in zip(targets.items(), (FP8, INT8), strict=False)
    }
    ignore = ["lm_head", *ignore]
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}


@pytest.fixture
def dtypes(read_any):
    """Those of attention's output, the experts and the head."""

    def read(config, **options):
        works, _ = read_any(json.dumps(config), [4], **options)
        return " ".join(
            "+".join(sorted({work.problem.dtype for work in works if label in work.labels}))
            for label in ("o_proj", "expert.down_proj", "lm_head")
        )

    return read


@pytest.fixture
def save_header(tmp_path):
    def save(tensors):
        entries = {name: {"dtype": dtype, "shape": [8, 8]} for name, dtype in tensors.items()}
        header = json.dumps(entries | {"__metadata__": {}}).encode()
        (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)

    return save


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (compressed(a=["Linear"]), "fp8 fp8 bf16"),
        (compressed(["re:.*self_attn"], a=["Linear"]), "bf16 fp8 bf16"),
        (compressed(["model.layers.1.self_attn.o_proj"], a=["Linear"]), "bf16+fp8 fp8 bf16"),
        (compressed([r"re:.*block_sparse_moe\.experts.*w2"], a=["Linear"]), "fp8 bf16 bf16"),
        (compressed(a=[r"re:.*experts\.\d+\.down_proj$"]), "bf16 fp8 bf16"),
        (compressed(["re:(?!.*experts)"], a=["Linear"]), "bf16 fp8 bf16"),
        (compressed(a=["Linear"], b=["re:.*o_proj"]), "int8 fp8 bf16"),
        (compressed(a=["Linear"]) | {"ignore": []}, "fp8 fp8 fp8"),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.0"]}, "bf16+fp8 bf16+fp8 bf16"),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]}, "bf16 fp8 bf16"),
        ({"quant_method": "fp8", "modules_to_not_convert": ["proj", "w"]}, "fp8 fp8 bf16"),
        ({"quant_method": "fp8", "ignored_layers": ["qkv_proj", "o_proj"]}, "bf16 fp8 bf16"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "bf16 bf16 bf16"),
        ({"quant_method": "quanto", "weights": "int8", "activations": "int8"}, "int8 int8 bf16"),
        ({"quant_method": "quanto", "weights": "int8"}, "bf16 bf16 bf16"),
        (
            {
                "quant_method": "torchao",
                "quant_type": {"default": {"_type": "Float8DynamicActivationFloat8WeightConfig"}},
            },
            "fp8 fp8 bf16",
        ),
        (compressed() | {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}, "fp8 fp8 bf16"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8 bf16 bf16"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*attn*"]}, "bf16 fp8 bf16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "bf16 bf16 bf16"),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": QUARK, "input_tensors": QUARK},
                "exclude": ["*.o_proj"],
            },
            "bf16 fp8 bf16",
        ),
    ],
)
def test_each_layer_has_the_format_that_the_config_gives_it(dtypes, scheme, expected):
    assert dtypes(BF16 | {"quantization_config": scheme}) == expected


def test_projections_of_two_formats_are_not_fused(read_any):
    scheme = {"quant_method": "fp8", "ignored_layers": ["q_proj"]}
    works, _ = read_any(json.dumps(BF16 | {"quantization_config": scheme}), [4])
    assert not any("qkv_proj" in work.labels for work in works)


def test_an_option_replaces_the_quantization(dtypes):
    config = BF16 | {"quantization_config": compressed(["re:.*attn"], a=["Linear"])}
    assert dtypes(config, dtype="fp16") == "fp16 fp16 fp16"
    assert dtypes(config, dtype="int8") == "int8 int8 bf16"


MIXED = {"model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("hf_quant_config", {"quantization": {"quant_algo": "FP8"}}, "fp8 fp8 bf16"),
        ("hf_quant_config", {"quantization": {"quant_algo": None}}, "bf16 bf16 bf16"),
        (
            "hf_quant_config",
            {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}},
            "bf16+fp8 bf16 bf16",
        ),
        ("quantize_config", {"bits": 4}, "fp16 fp16 fp16"),
        ("quant_config", {"w_bit": 4}, "fp16 fp16 fp16"),
    ],
)
def test_a_file_beside_the_config_is_read(dtypes, tmp_path, name, values, expected):
    (tmp_path / f"{name}.json").write_text(json.dumps(values), encoding="utf-8-sig")
    assert dtypes(MODEL) == expected


def test_the_checkpoint_fills_in_and_corrects_the_config(dtypes, save_header):
    layer = "model.layers.0.self_attn.o_proj"
    save_header({"lm_head.weight": "F16", f"{layer}.weight": "F8_E4M3", "a_scale": "F32"})
    assert dtypes(MODEL) == "fp16+fp8 fp16 fp16"
    save_header({f"model.layers.{i}.block_sparse_moe.experts.0.w2.weight": "BF16" for i in (0, 1)})
    assert dtypes(MODEL | {"quantization_config": {"quant_method": "fp8"}}) == "fp8 bf16 bf16"


def test_a_checkpoint_that_was_never_downloaded_is_noted(read_any, tmp_path):
    (tmp_path / "model.safetensors").write_text("version 1 of a pointer")
    assert "no header" in read_any(json.dumps(BF16))[1].remarks()[0]


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (compressed(["re:("], a=["Linear"]), "no valid pattern"),
        (compressed(["re:(a{9999}){9999}"], a=["Linear"]), "too large"),
        ({"config_groups": {"a": 3}}, "unknown form"),
    ],
)
def test_a_damaged_scheme_is_refused(dtypes, scheme, message):
    with pytest.raises(InputError, match=message):
        dtypes(BF16 | {"quantization_config": scheme})
