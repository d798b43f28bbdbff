"""Models and logs, as the names of the files that each engine would look for."""

import json

import pytest

from cubek.core.errors import InputError
from cubek.ops.engine.logs import Given
from cubek.ops.engine.names import NAME, Name
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.sources import read_layers

needs_a_model = pytest.mark.torch

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "quantization_config": BLOCK_FP8,
}
QWEN = {
    "model_type": "qwen3_moe",
    "dtype": "float16",
    "num_hidden_layers": 1,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
VLLM_MOE = (
    "\x1b[1;36m(Worker_TP{rank} pid=41{rank})\x1b[0;0m WARNING 12-30 09:15:02 [fused_moe.py:1492] "
    "Using default MoE config. Performance might be sub-optimal! Config file not found at "
    "/my files/{name}, /env/vllm/model_executor/layers/fused_moe/configs/{name}\x1b[0m\r\n"
)
SGLANG_MOE = (
    "[2026-12-30 09:15:02 TP{rank}] Using default MoE kernel config. Performance might be "
    "sub-optimal! Config file not found at /env/configs/triton_3_8_0/{name}, you can create them "
    "with https://example.org/fused_moe_triton [repeated 7x across cluster]\n"
)
DENSE = (
    "Using default W8A8 Block FP8 kernel config. Performance might be sub-optimal! "
    "Config file not found at /env/configs/{name}\n"
)


def log(line, *names):
    lines = (line.format(rank=rank, name=name) for rank in range(2) for name in names)
    return "INFO loading \udcff weights\n" + "".join(lines)


@pytest.fixture
def read(tmp_path):
    """Each source is a config or a log's text. Gives the problems by file name, and the notes."""

    def read(engine, *sources, tp=None, **given):
        paths, notes = [], []
        for index, source in enumerate(sources):
            (folder := tmp_path / str(index)).mkdir(exist_ok=True)
            if isinstance(source, dict):
                pytest.importorskip("transformers")
                (folder / "config.json").write_text(json.dumps(source))
            else:
                (folder := folder / "out.txt").write_text(source, errors="surrogateescape")
            paths.append(str(folder))
        found = read_layers(engine, paths, tp, Given(**given), notes.append).problems
        return {Name.of(each, "G").spelt(engine): each for each in found}, "\n".join(notes)

    return read


@pytest.mark.parametrize(
    ("engine", "card", "fields", "name"),
    [
        ("vllm", "NVIDIA H200 NVL", {}, "N=512,device_name=NVIDIA_H200"),
        ("sglang", "NVIDIA H200 NVL", {}, "N=512,device_name=NVIDIA_H200_NVL"),
        ("vllm", "NVIDIA GH200 480GB", {}, "N=512,device_name=NVIDIA_GH200_480GB"),
        ("vllm", "AMD Instinct MI300X VF", {}, "N=512,device_name=AMD_Instinct_MI300X"),
        ("vllm", "A 1/2", {"dtype": "fp32"}, "N=512,device_name=A_1_2,dtype=float32"),
        (
            *("vllm", "G", {"quantization": "int4_w4a16", "block_k": 128}),
            "N=512,device_name=G,dtype=int4_w4a16",
        ),
        (
            *("sglang", "G", {"quantization": "int4_w4a16", "block_k": 128}),
            "N=256,device_name=G,dtype=int4_w4a16",
        ),
        ("vllm", "G", {"quantization": "int8_w8a8", "per_channel": True}, "N=512,device_name=G"),
        (
            *("sglang", "G", {"quantization": "int8_w8a8", "per_channel": True}),
            "N=512,device_name=G,dtype=int8_w8a8,per_channel_quant=True",
        ),
    ],
)
def test_a_file_is_named_as_its_engine_names_it(engine, card, fields, name):
    named = Name.of(EngineProblem(engine, "moe", 1, 512, 1024, 8, 2, **fields), card)
    assert named.spelt(engine) == f"E=8,{name}.json"
    assert Name.read(NAME.fullmatch(named.spelt(engine))) == named


@needs_a_model
def test_deepseek_on_eight_ranks(read):
    attention = {(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)}
    mlp, shared = {(4608, 7168), (7168, 2304)}, {(512, 7168), (7168, 256)}

    def dense(found):
        return {(each.n, each.k) for each in found.values() if not each.is_moe}

    found, _ = read("vllm", DEEPSEEK, tp=8)
    layer = found["E=256,N=256,device_name=G,dtype=fp8_w8a8,block_shape=[128,128].json"]
    assert (layer.k, layer.top_k, dense(found)) == (7168, 8, attention | mlp | shared)
    assert "N=2112,K=7168,device_name=G,dtype=fp8_w8a8,block_shape=[128,128].json" in found

    found, _ = read("sglang", DEEPSEEK, tp=8)
    layer = found["E=257,N=256,device_name=G,dtype=fp8_w8a8,block_shape=[128, 128].json"]
    assert (layer.k, layer.top_k, dense(found)) == (7168, 9, attention | mlp)


@needs_a_model
def test_scales_that_a_ranks_share_would_split(read):
    model = QWEN | {"quantization_config": BLOCK_FP8}
    found, _ = read("vllm", model, tp=4)
    assert "E=128,N=192,device_name=G,dtype=fp8_w8a8,block_shape=[64,64].json" in found
    with pytest.raises(InputError, match="SGLang cannot give a rank 192"):
        read("sglang", model, tp=4)
    gptq = QWEN | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
    found, _ = read("sglang", gptq, tp=4)
    assert found["E=128,N=96,device_name=G,dtype=int4_w4a16.json"].block_k == 64


@needs_a_model
def test_a_model_says_what_its_log_does_not(read):
    names = ("E=128,N=192,device_name=G.json", "E=32,N=768,device_name=G.json")
    found, _ = read("vllm", log(VLLM_MOE, *names), QWEN)
    assert found == {
        names[0]: EngineProblem("vllm", "moe", 1, 192, 2048, 128, 8, "fp16"),
        names[1]: EngineProblem("vllm", "moe", 1, 768, 2048, 32, 2, "fp16"),
    }
    found, _ = read("sglang", QWEN, log(SGLANG_MOE, "E=129,N=96,device_name=G.json"))
    assert [each.top_k for each in found.values()] == [9]


@pytest.mark.parametrize(
    ("engine", "line", "name"),
    [
        ("vllm", VLLM_MOE, "E=8,N=384,device_name=G,dtype=fp8_w8a8,block_shape=[128,128].json"),
        ("vllm", VLLM_MOE, "E=8,N=384,device_name=G,block_shape=[128,128].json"),
        ("vllm", VLLM_MOE, "E=8,N=384,device_name=G,dtype=float32.json"),
        ("sglang", SGLANG_MOE, "E=8,N=96,device_name=G,dtype=int4_w4a16.json"),
        ("sglang", SGLANG_MOE, "E=8,N=96,device_name=G,dtype=fp8_w8a8,per_channel_quant=True.json"),
        ("vllm", DENSE, "N=576,K=7168,device_name=G,dtype=fp8_w8a8,block_shape=[128,128].json"),
        ("sglang", DENSE, "N=576,K=512,device_name=G,dtype=fp8_w8a8,block_shape=[32, 32].json"),
    ],
)
def test_a_logged_file_is_the_one_that_is_tuned(read, engine, line, name):
    found, _ = read(engine, log(line, name), hidden=1024, top_k=2)
    assert list(found) == [name]


def test_a_down_file_and_a_cut_line_add_nothing(read):
    text = log(SGLANG_MOE, "E=8,N=96,device_name=G.json", "E=8,N=96,device_name=G_down.json", "E=8")
    found, notes = read("sglang", text, hidden=1024, top_k=2)
    assert list(found) == ["E=8,N=96,device_name=G.json"]
    assert "line 4, line 7 skipped" in notes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (log(VLLM_MOE, "E=8,N=96,device_name=G.json"), {}, "give --hidden and --top-k"),
        (log(VLLM_MOE, "E=8,N=96,device_name=G.json"), {"tp": 2}, "--tp applies to a model"),
        (log(VLLM_MOE, "E=8,N=0,device_name=G.json"), {"hidden": 8, "top_k": 2}, "too small"),
        (log(SGLANG_MOE, "E=8,N=96,device_name=G.json"), {}, "line 2 is SGLang's"),
        ("INFO Using configuration from x.json for MoE layer.\n", {}, "neither a model's"),
    ],
)
def test_what_cannot_be_tuned_is_refused(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read("vllm", text, **options)


@needs_a_model
@pytest.mark.parametrize("sizes", ["E=512,N=96", "E=8,N=0"])
def test_a_model_says_nothing_of_a_line_that_cannot_be_its_own(read, sizes):
    with pytest.raises(InputError, match="name the model that it is of"):
        read("vllm", log(VLLM_MOE, f"{sizes},device_name=G.json"), QWEN)


def test_two_models_cannot_share_one_file(read):
    with pytest.raises(InputError, match="one file for both"):
        read("vllm", QWEN, QWEN | {"hidden_size": 1024})


@needs_a_model
def test_a_downloaded_model_is_found_by_its_id(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--me--mine/snapshots/abc").mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(QWEN))
    (refs := tmp_path / "models--me--mine/refs").mkdir()
    (refs / "main").write_text("abc")
    (layer,) = read_layers("vllm", ["me/mine"], 2, Given(), print).problems
    assert (layer.experts, layer.n) == (128, 384)
    with pytest.raises(InputError, match="hf download me/other"):
        read_layers("vllm", ["me/other"], 2, Given(), print)
