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
    """Those of attention's output, of the experts' last weight, and of the head."""

    def type_of(problem):
        return (problem.op != "matmul" and problem.weight_format) or problem.dtype

    def read(config, **options):
        works, _ = read_any(json.dumps(config), [4], **options)
        return " ".join(
            "+".join(sorted({type_of(work.problem) for work in works if labels & {*work.labels}}))
            for labels in ({"o_proj"}, {"experts", "expert.down_proj"}, {"lm_head"})
        )

    return read


@pytest.fixture
def save_header(tmp_path):
    def save(tensors, shapes=None):
        entries = {
            name: {"dtype": dtype, "shape": (shapes or {}).get(name, [8, 8])}
            for name, dtype in tensors.items()
        }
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
        ({"quant_method": "fp8", "fmt": "e5m2"}, "  bf16"),
        ({"quant_method": "quanto", "weights": "int8", "activations": "int8"}, "int8 int8 bf16"),
        ({"quant_method": "quanto", "weights": "int8"}, "bf16 int8 bf16"),
        (
            {
                "quant_method": "torchao",
                "quant_type": {"default": {"_type": "Float8DynamicActivationFloat8WeightConfig"}},
            },
            "fp8 fp8 bf16",
        ),
        (compressed() | {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}, "fp8 fp8 bf16"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8 mxfp4 bf16"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*attn*"]}, "bf16 fp8 bf16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "  bf16"),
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


@pytest.fixture
def kinds(read_any):
    """Each label's problems, without their sizes; and the notes."""
    sizes = {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 1}

    def read(scheme, **options):
        config = BF16 | sizes | {"quantization_config": scheme}
        works, reading = read_any(json.dumps(config), [4], **options)
        found = {label: str(w.problem).partition(" ")[2] for w in works for label in w.labels}
        return found | {"notes": " ".join(reading.remarks())}

    return read


def group(weights, inputs=None):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return compressed() | {"config_groups": {"group_0": scheme}}


def torchao(name, **data):
    config = {"_type": name, "_version": 2, "_data": data}
    return {"quant_method": "torchao", "quant_type": {"default": config}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
FP4 = INT4 | {"type": "float"}
BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}
BY_32 = {"_type": "PerGroup", "_data": {"group_size": 32}}
INT8_ONLY = torchao("Int8WeightOnlyConfig")["quant_type"]["default"]
BLOCK_SCALED = "fp8 out=bf16 b=col scaling=block"


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (GPTQ, "bf16 weight=int4 group=64"),
        (GPTQ | {"bits": 8, "group_size": -1, "sym": False}, "bf16 weight=int8 zero_points"),
        (GPTQ | {"dynamic": {"+:.*(o_proj|head)": {"bits": 8}}}, "bf16 weight=int8 group=64"),
        ({"quant_method": "awq"}, "bf16 weight=int4 group=128 zero_points"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "bf16 weight=int4 group=128"),
        (group(INT4), "bf16 weight=int4 group=32"),
        (group(INT4 | {"symmetric": False}), "bf16 weight=int4 group=32 zero_points"),
        (group(FP4), "bf16 weight=mxfp4 group=32"),
        (group(BLOCKS), "bf16 weight=fp8 group=128"),
        (group(BLOCKS, FP8 | {"strategy": "group", "group_size": 128}), BLOCK_SCALED),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, BLOCK_SCALED),
        (torchao("Int4WeightOnlyConfig", group_size=64), "bf16 weight=int4 group=64 zero_points"),
        (torchao("Int8WeightOnlyConfig", granularity=BY_32), "bf16 weight=int8 group=32"),
        (torchao("Float8WeightOnlyConfig"), "bf16 weight=fp8"),
        (
            torchao("IntxWeightOnlyConfig", weight_dtype={"_data": "int4"}, granularity=BY_32),
            "bf16 weight=int4 group=32",
        ),
        (torchao("FqnToConfig", fqn_to_config={"re:.*o_proj": INT8_ONLY}), "bf16 weight=int8"),
        (
            {"quant_method": "torchao", "quant_type": "int4_weight_only"},
            "bf16 weight=int4 group=128 zero_points",
        ),
    ],
)
def test_a_quantized_layer_is_the_problem_that_it_runs(kinds, scheme, expected):
    found = kinds(scheme)
    assert (found["o_proj"], found["lm_head"], found["notes"]) == (expected, "bf16 b=col", "")


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        (GPTQ | {"bits": 3}, "int3"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}, "'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'nvfp4_awq'"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "fp8 in blocks of [1, 32]"),
        (group(FP4 | {"group_size": 16}), "nvfp4"),
        (group(INT4, INT8), "int4 with int8 inputs"),
        (torchao("IntxWeightOnlyConfig", weight_dtype={"_data": "int2"}), "int2"),
    ],
)
def test_a_format_that_no_problem_describes_is_left_out(kinds, scheme, named):
    found = kinds(scheme)
    assert found.keys() == {"lm_head", "notes"}
    assert f"layers in {named} are left out" in found["notes"]


@pytest.mark.parametrize(
    ("options", "o_proj", "head"),
    [
        ({"weight_format": "int8"}, "bf16 weight=int8", "bf16 b=col"),
        ({"weight_format": "mxfp4", "dtype": "fp16"}, "fp16 weight=mxfp4 group=32", "fp16 b=col"),
        ({"weight_format": "none"}, "bf16 b=col", "bf16 b=col"),
        ({"weight_format": "packed"}, "bf16 weight=int4 group=64", "bf16 weight=packed"),
        (
            {"group_size": 32, "zero_points": 1},
            "bf16 weight=int4 group=32 zero_points",
            "bf16 b=col",
        ),
    ],
)
def test_a_weights_options_win_over_the_config(kinds, options, o_proj, head):
    found = kinds(GPTQ, **options)
    assert (found["o_proj"], found["lm_head"]) == (o_proj, head)


def test_a_tied_head_is_not_packed_since_freezing_leaves_it_alone(read_any):
    config = BF16 | {"model_type": "llama", "num_hidden_layers": 1, "tie_word_embeddings": True}
    works, _ = read_any(json.dumps(config), [4], weight_format="packed")
    formats = {label: work.problem.weight_format for work in works for label in work.labels}
    assert (formats["o_proj"], formats["lm_head"]) == ("packed", "")


@pytest.mark.parametrize(
    ("shape", "scaling"), [([256, 1], "row"), ([2, 2], "block"), ([256, 8], "")]
)
def test_the_shape_of_stored_scales_tells_their_kind(kinds, save_header, shape, scaling):
    weight = "model.layers.0.self_attn.o_proj.weight"
    scale = f"{weight}_scale"
    save_header({weight: "F8_E4M3", scale: "F32"}, {weight: [256, 256], scale: shape})
    assert kinds({}).get("o_proj", "").rpartition("=")[2] == scaling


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
        ("quantize_config", {"bits": 4}, "fp16 int4 fp16"),
        ("quant_config", {"w_bit": 4}, "fp16 int4 fp16"),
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
        (GPTQ | {"dynamic": {"+:.*": 8}}, "unknown form"),
        (GPTQ | {"group_size": "large"}, "group_size is 'large'"),
    ],
)
def test_a_damaged_scheme_is_refused(dtypes, scheme, message):
    with pytest.raises(InputError, match=message):
        dtypes(BF16 | {"quantization_config": scheme})
