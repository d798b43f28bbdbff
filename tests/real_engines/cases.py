"""These tests run in an environment that has one engine, which `make test-engines` builds."""

from dataclasses import replace
from importlib.util import find_spec

from cubek.ops.engine.problem import EngineProblem

ENGINE = "vllm" if find_spec("vllm") else "sglang"

LAYER = EngineProblem(ENGINE, "moe", 9, 128, 256, 4, 2)
FP8 = replace(LAYER, quantization="fp8_w8a8")
BLOCK_FP8 = replace(FP8, block_n=128, block_k=128)
DENSE = EngineProblem(ENGINE, "dense", 5, 192, 384, 0, 0, "bf16", "fp8_w8a8", 128, 128)

SMALL = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 128,
    "GROUP_SIZE_M": 1,
    "num_warps": 4,
    "num_stages": 2,
}
LONG_K = SMALL | {"BLOCK_SIZE_K": 256}
