"""The names under which the engines look for their config files."""

import re
from dataclasses import dataclass

from cubek.core.hardware import Hardware, Origin
from cubek.ops.engine.problem import QUANTIZATIONS, EngineProblem

SIMULATED = "SIMULATED_"  # opens the name of a device that is no card, so that no card reads it
_SIMULATED_CARD = "NVIDIA H100 80GB HBM3"

NAME = re.compile(
    r"(?:E=(?P<experts>\d{1,9}),N=(?P<n>\d{1,9})|N=(?P<dense_n>\d{1,9}),K=(?P<k>\d{1,9}))"
    r",device_name=(?P<device>[^,/\s]+?)"
    rf"(?:,dtype=(?P<dtype>float32|{'|'.join(QUANTIZATIONS[1:])}))?"
    r"(?:,block_shape=\[(?P<block_n>\d{1,9}), ?(?P<block_k>\d{1,9})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?(?P<down>_down)?\.json",
    re.ASCII,
)


@dataclass(frozen=True)
class Name:
    """What a file's name says. That of an MoE file has neither `k` nor the top-k."""

    device: str
    n: int
    k: int = 0
    experts: int = 0
    dtype: str = ""
    block_n: int = 0
    block_k: int = 0
    per_channel: bool = False

    @classmethod
    def read(cls, found: re.Match[str]) -> "Name":
        """From a match of `NAME`."""
        sizes = {x: int(found[x] or 0) for x in ("k", "experts", "block_n", "block_k")}
        return cls(
            device=found["device"],
            n=int(found["n"] or found["dense_n"]),
            dtype=found["dtype"] or "",
            per_channel=bool(found["per_channel"]),
            **sizes,
        )

    @classmethod
    def of(cls, problem: EngineProblem, card: str) -> "Name":
        """`card` is the name that torch gives it."""
        is_vllm, dtype = problem.engine == "vllm", problem.quantization
        device = re.sub(r"[\s/]+", "_", card) if is_vllm else card.replace(" ", "_")
        if is_vllm and device.startswith("AMD"):  # it goes by the chip, virtual or not
            device = device.removesuffix("_VF")
        if is_vllm and problem.is_moe and "H200" in device.split("_"):
            device = "NVIDIA_H200"
        if dtype == "none" or (is_vllm and dtype == "int8_w8a8"):
            dtype = "float32" * (problem.dtype == "fp32")
        return cls(
            device,
            problem.n // values_per_size(problem.engine, dtype),
            0 if problem.is_moe else problem.k,
            problem.experts,
            dtype,
            *((problem.block_n, problem.block_k) if problem.block_n else (0, 0)),
            per_channel=problem.per_channel and not is_vllm,
        )

    def spelt(self, engine: str) -> str:
        sizes = f"E={self.experts},N={self.n}" if self.experts else f"N={self.n},K={self.k}"
        block = f"block_shape=[{self.block_n},{' ' * (engine == 'sglang')}{self.block_k}]"
        parts = [sizes, f"device_name={self.device}", *[f"dtype={self.dtype}"] * bool(self.dtype)]
        parts += [block] * bool(self.block_n) + ["per_channel_quant=True"] * self.per_channel
        return ",".join(parts) + ".json"


def values_per_size(engine: str, dtype: str) -> int:
    """SGLang names a packed weight by its bytes."""
    return 2 if (engine, dtype) == ("sglang", "int4_w4a16") else 1


def card_names(hardware: Hardware) -> list[str]:
    """The one that results are written for, and then any whose files are read too."""
    if hardware.origin == Origin.SIMULATED:
        return [SIMULATED + hardware.id, _SIMULATED_CARD]
    return [hardware.name]


def file_names(problem: EngineProblem, hardware: Hardware) -> list[str]:
    """For each of `card_names`."""
    return [Name.of(problem, card).spelt(problem.engine) for card in card_names(hardware)]


def down_name(name: str) -> str:
    """Of the file that may configure the second matmul apart."""
    return f"{name.removesuffix('.json')}_down.json"
