"""From a model's config to the calls of an engine's kernels, as that engine would shape them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cubek.core.errors import InputError
from cubek.ops.engine.problem import ENGINES, EngineProblem
from cubek.ops.matmul.problem import SCALE_BLOCK
from cubek.workloads.models.folder import parse_json
from cubek.workloads.models.formats import Format
from cubek.workloads.models.problems import model_layers
from cubek.workloads.reading import Reading

if TYPE_CHECKING:
    from cubek.workloads.models.layers import Layer

_LEAST_BLOCK = 32  # to which vLLM refines a block of scales, and both engines a group
# SGLang runs these models' one shared expert as a further routed one. A count is the only one
# of routed experts for which it does.
_FUSE_SHARED = {
    **dict.fromkeys(("DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM"), 256),
    **dict.fromkeys(("Glm4MoeForCausalLM", "Glm4MoeLiteForCausalLM", "Qwen3NextForCausalLM")),
    "Glm4vMoeForConditionalGeneration": None,
}
_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "qkv_a_proj": ("q_a_proj", "kv_a_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
_BLOCK_FP8 = Format("fp8", "block")


@dataclass(frozen=True)
class Model:
    layers: Sequence["Layer"]  # on one rank
    architecture: str
    reading: Reading

    @classmethod
    def read(cls, text: str, folder: Path, reading: Reading) -> "Model":
        layers = model_layers(text, folder, reading)
        names = parse_json(text).get("architectures")
        return cls(layers, str(names[0]) if isinstance(names, list) and names else "", reading)

    def experts(self) -> list["Layer"]:
        """The second weight of each distinct kind of routed experts."""
        found = (x for x in self.layers if x.label == "expert.down_proj")
        return list({replace(each, path=""): None for each in found})

    def problems(self, engine: str) -> list[EngineProblem]:
        """At one token."""
        found, is_fused = [], False
        for layer in self.experts():
            fields = self._quantization(layer, engine)
            shared = engine == "sglang" and self._fuses_shared(layer)
            is_fused |= shared
            if fields is not None:
                sizes = (layer.k, layer.n, layer.experts + shared, top_k_of(layer) + shared)
                found.append(EngineProblem(engine, "moe", 1, *sizes, layer.dtype, **fields))
        if is_fused:
            self.reading.note("SGLang runs the shared expert as one more routed expert")
        block = {"quantization": "fp8_w8a8", "block_n": SCALE_BLOCK, "block_k": SCALE_BLOCK}
        for layer in self._dense():
            if not (is_fused and layer.label.startswith("shared_expert.")):
                problem = (engine, "dense", 1, layer.n, layer.k, 0, 0, layer.dtype)
                found.append(EngineProblem(*problem, **block))  # type: ignore[arg-type]
        return list(dict.fromkeys(found))

    def _dense(self) -> Iterator["Layer"]:
        """Those in block-fp8, less the parts of any that the engines fuse."""
        layers = [x for x in self.layers if x.format == _BLOCK_FP8 and not x.experts]
        parts = {
            (layer.module.rpartition(".")[0], part)
            for layer in layers
            for part in _PARTS.get(layer.label.rpartition(".")[2], ())
        }
        for layer in layers:
            if (layer.module.rpartition(".")[0], layer.label.rpartition(".")[2]) not in parts:
                yield layer

    def _fuses_shared(self, routed: "Layer") -> bool:
        if _FUSE_SHARED.get(self.architecture, 0) not in (None, routed.experts):
            return False
        shared = (x for x in self.layers if x.label == "shared_expert.down_proj")
        is_int4 = routed.format and routed.format.weights == "int4"
        return not is_int4 and any((x.k, x.format) == (routed.k, routed.format) for x in shared)

    def _quantization(self, layer: "Layer", engine: str) -> dict[str, Any] | None:
        """Its problem's fields. None where this kernel does not run it."""
        if (found := layer.format) is None:
            return {}
        if found.scaling and found.weights in ("fp8", "fp8_fnuz", "int8"):
            fields = {"quantization": f"{found.weights.removesuffix('_fnuz')}_w8a8"}
            if found.scaling != "block":
                return fields | {"per_channel": found.scaling == "row"}
            side = self._side(layer, SCALE_BLOCK, engine, refines=engine == "vllm")
            return fields | {"block_n": side, "block_k": side}
        if found.weights in ("int4", "int8") and found.group_size:
            group = self._side(layer, found.group_size, engine, refines=True)
            return {"quantization": f"{found.weights}_w{found.weights[-1]}a16", "block_k": group}
        if found.weights == "int8":
            return {"quantization": "int8_w8a16"}
        self.reading.note(
            f"its experts in {found.weights[:80]} are left out; if {ENGINES[engine]} logs that it "
            "is using a default MoE config for them, give that log too"
        )
        return None

    def _side(self, layer: "Layer", stated: int, engine: str, *, refines: bool) -> int:
        """Of the block that one scale covers. An engine may split it to fit a rank's share."""
        side = math.gcd(stated, layer.k, layer.n)
        if side == stated or (refines and side >= _LEAST_BLOCK):
            return side
        raise InputError(
            f"{ENGINES[engine]} cannot give a rank {layer.k} of each expert's columns, as {stated} "
            "share a scale; give the --tp that it runs with, or its log for expert parallelism"
        )


def top_k_of(layer: "Layer") -> int:
    return int(layer.experts * (layer.rows or 1))
