"""A call of a serving engine's own kernel, with everything about it that can change the winner."""

import math
from collections.abc import Hashable
from dataclasses import astuple, dataclass, replace
from typing import ClassVar

from cubek.core.errors import InputError
from cubek.core.fields import parse_choice, parse_extent
from cubek.core.problem import Point, Problem
from cubek.core.types import parse_dtype

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
KERNELS = ("moe", "dense")
DTYPES = ("bf16", "fp16", "fp32")
# As the engines' file names have them: the bits of a weight, then those of an input.
QUANTIZATIONS = ("none", "fp8_w8a8", "int8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16")


@dataclass(frozen=True, order=True, slots=True)
class EngineProblem(Problem):
    """Sizes are those on one card, and count values, however they are packed.

    "dense" is [tokens, k] by a weight [n, k]. "moe" is a whole layer of hidden size k and
    intermediate size n: weights [experts, 2n, k] and [experts, k, n], which share one config.
    A weight has a scale for each `block_n` x `block_k` values; for each `block_k` of a row, where
    `block_n` is 0; for each row, with `per_channel`; or else one in all.
    """

    op: ClassVar[str] = "engine"

    engine: str
    kernel: str
    tokens: int
    n: int
    k: int
    experts: int = 0
    top_k: int = 0
    dtype: str = "bf16"  # of the layer's input and output
    quantization: str = "none"
    block_n: int = 0
    block_k: int = 0
    per_channel: bool = False

    def __post_init__(self) -> None:
        least = int(parse_choice("kernel", self.kernel, KERNELS) == "moe")
        for name, value in {
            "engine": parse_choice("engine", self.engine, tuple(ENGINES)),
            "kernel": parse_choice("kernel", self.kernel, KERNELS),
            "dtype": parse_dtype(self.dtype, DTYPES),
            "quantization": parse_choice("quantization", self.quantization, QUANTIZATIONS),
            **{name: parse_extent(name, getattr(self, name)) for name in ("tokens", "n", "k")},
            **{x: parse_extent(x, getattr(self, x), least) for x in ("experts", "top_k")},
            **{x: parse_extent(x, getattr(self, x), 0) for x in ("block_n", "block_k")},
        }.items():
            object.__setattr__(self, name, value)
        if fault := self._fault():
            raise InputError(fault)

    def _fault(self) -> str:
        if self.top_k > self.experts:
            return f"top_k = {self.top_k} is more than the {self.experts} experts; give fewer"
        if not self.is_moe and (self.experts or self.quantization != "fp8_w8a8"):
            return "the dense kernel has no experts, and its quantization is fp8_w8a8"
        if (self.block_n or not self.is_moe) and not (self.block_n and self.block_k):
            return "a block of scales has two sides; give block_n and block_k"
        if self.block_k and self.per_channel:
            return "scales are by block or by channel; give only one of them"
        if (self.block_k or self.per_channel) and self.quantization == "none":
            return "only a quantized weight has scales; give its quantization"
        if self.quantization == "int4_w4a16" and not self.block_k:
            return "int4 weights have their scales in groups; give the group's size as block_k"
        return ""

    @property
    def is_moe(self) -> bool:
        return self.kernel == "moe"

    @property
    def weight_bits(self) -> int:
        return int(self.quantization.partition("_w")[2][:1] or self.input_bits)

    @property
    def input_bits(self) -> int:
        """As the kernel reads it, after any quantizing."""
        return 8 if self.quantization.endswith("a8") else 32 if self.dtype == "fp32" else 16

    @property
    def rows(self) -> float:
        """Those that one weight meets, on average."""
        return self.tokens * self.top_k / self.experts if self.is_moe else self.tokens

    @property
    def operations(self) -> int:
        return 2 * self.tokens * self.n * self.k * (3 * self.top_k if self.is_moe else 1)

    @property
    def family(self) -> Hashable:
        return self.op, *astuple(replace(self, tokens=1))

    @property
    def extents(self) -> tuple[int, ...]:
        return (self.tokens,)

    def point(self, device_kind: str) -> Point:
        return (math.log2(self.tokens),)

    @property
    def caption(self) -> str:
        words = [self.engine, self.kernel, f"n={self.n}", f"k={self.k}"]
        words += [f"experts={self.experts}", f"top_k={self.top_k}"] * self.is_moe
        words += [self.dtype, *[self.quantization] * (self.quantization != "none")]
        words += [f"block={self.block_n or 1}x{self.block_k}"] * bool(self.block_k)
        return " ".join(words + ["per_channel"] * self.per_channel)

    def __str__(self) -> str:
        return f"{self.caption} tokens={self.tokens}"


PROBLEM = EngineProblem
