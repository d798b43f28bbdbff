"""The product that a quantized layer runs, from each way in which a config describes one."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from cubek.core.types import WEIGHT_TYPES
from cubek.ops.matmul.problem import PACKED, SCALE_BLOCK
from cubek.ops.matmul.spelling import MX_GROUP, parse_group_size
from cubek.workloads.models.folder import section

_USUAL_GROUP = 128  # of every method that has groups and may leave their size unsaid
_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]


@dataclass(frozen=True)
class Format:
    weights: str  # a dtype or a weight format of ours; any other text names one that we lack
    scaling: str = ""  # where the inputs are quantized too, to the same type
    group_size: int = 0
    zero_points: bool = False

    def fields(self, dtype: str) -> dict[str, Any] | None:
        """Of its problem, in a model of `dtype`. None where no problem describes it."""
        if self.scaling and self.weights in ("fp8", "fp8_fnuz", "int8"):
            return {"dtype": self.weights, "scaling": self.scaling, "out_dtype": dtype}
        if self.scaling or self.weights not in (PACKED, *WEIGHT_TYPES):
            return None
        groups = {"group_size": self.group_size, "zero_points": self.zero_points}
        return {"weight_format": self.weights} | groups

    def of_the_weights(self) -> "Format":
        """Of a layer that has a `scaling`, were its inputs left as they are."""
        weights = "fp8" if self.weights == "fp8_fnuz" else self.weights  # as many bytes to decode
        return Format(weights, group_size=SCALE_BLOCK * (self.scaling == "block"))


MXFP4 = Format("mxfp4", group_size=MX_GROUP)
_BY_NAME = {
    "fp8": Format("fp8", "tensor"),
    **dict.fromkeys(
        ("fbgemm_fp8", "w8a8_fp8", "ptpc_fp8", "fp8_per_channel_per_token", "fp8_dynamic"),
        Format("fp8", "row"),
    ),
    **dict.fromkeys(("fp8_pb_wo", "fp8_block_scales", "fp8_block"), Format("fp8", "block")),
    **dict.fromkeys(("w8a8_int8", "w8a8_sq_per_channel", "int8_sq", "w8a8"), Format("int8", "row")),
    **dict.fromkeys(("w8a16", "eetq"), Format("int8")),
    **dict.fromkeys(("mxfp4", "mxfp4a16"), MXFP4),
    "w4a16": Format("int4", group_size=_USUAL_GROUP),
    "w4a16_asym": Format("int4", group_size=_USUAL_GROUP, zero_points=True),
}


def named(name: object) -> Format | None:
    plain = str(name).lower()
    return _BY_NAME.get(plain, Format(repr(plain))) if name else None


def of_method(method: str, scheme: dict[str, Any]) -> Format | None:
    if re.fullmatch(r"(gptq|awq)\w*|(w4a16|int4)_awq", method):  # the last two are ModelOpt's
        is_awq = "awq" in method
        stated = scheme.get("zero_point", scheme.get("has_zero_point", method.startswith("awq")))
        return Format(
            f"int{reprlib.repr(scheme.get('bits', scheme.get('w_bit', 4)))}",
            group_size=_group(scheme.get("group_size", scheme.get("q_group_size", _USUAL_GROUP))),
            zero_points=bool(stated) if is_awq else not scheme.get("sym", True),
        )
    if method == "torchao":
        return of_torchao(scheme.get("quant_type"), section(scheme, "quant_type_kwargs"))
    if method == "quanto" and scheme.get("weights") in ("int8", "float8"):
        kind, inputs = scheme["weights"].replace("float", "fp"), scheme.get("activations")
        if inputs in (None, scheme["weights"]):
            return Format(kind, "row" if inputs else "")
    found = named("fp8_e5m2" if scheme.get("fmt") == "e5m2" else method)
    if found and found.scaling and (block := scheme.get("weight_block_size")):
        return _in_blocks(found.weights, block)
    return found


def _group(size: object) -> int:
    return 0 if size is None else parse_group_size("group_size", size)


def _in_blocks(kind: str, block: object) -> Format:
    if kind == "fp8" and block == _BLOCK:
        return Format(kind, "block")
    return Format(f"{kind} in blocks of {reprlib.repr(block)}")


def of_torchao(config: Any, arguments: dict[str, Any]) -> Format | None:
    """From one of its configs as it saves them, or from an older name and its `arguments`."""
    if not isinstance(config, dict):
        config = {"_type": config, "_data": arguments}
    config = section(config, "default") or config
    if not (name := config.get("_type")):
        return None
    data, plain = section(config, "_data"), str(name).lower().replace("_", "")
    extent = str(data.get("granularity"))
    if both := re.match(r"(float8|int8)dynamicactivation\1weight", plain):
        by_row = both[1] == "int8" or "PerRow" in extent
        scaling = "block" if "PerBlock" in extent else "row" if by_row else "tensor"
        return Format(both[1].replace("float", "fp"), scaling)
    if not (only := re.match("(int[48x]|float8)weightonly", plain)):
        return named(name)
    usual = {"intx": "int8", "float8": "fp8"}.get(only[1], only[1])
    kind = str(section(data, "weight_dtype").get("_data", usual)).replace("float8_e4m3fn", "fp8")
    grouped = section(section(data, "granularity"), "_data")
    usual_group = _USUAL_GROUP if only[1] == "int4" else None
    group = data.get("group_size") or grouped.get("group_size", usual_group)
    zero_points = only[1] == "int4" or "ASYMMETRIC" in str(data.get("mapping_type"))
    return Format(kind, group_size=_group(group), zero_points=zero_points)


def described(group: dict[str, Any]) -> Format | None:
    """From a table for the weights and one for the inputs, as compressed-tensors and Quark have."""
    weights = section(group, "weights", "weight")
    inputs = section(group, "input_activations", "input_tensors")
    if not weights:
        return Format("stages of quantizers") if group.get("weight") else None
    kind, size = _type(weights), _group(weights.get("group_size"))
    block = weights.get("block_structure") or weights.get("block_size")
    if isinstance(block, str):  # as earlier releases wrote it
        block = [int(side) for side in re.findall("[0-9]{1,9}", block)]
    if kind == "fp4":
        kind = "mxfp4" if size == MX_GROUP else "nvfp4"
    if not inputs:
        has_zeros = kind.startswith("int") and weights.get("symmetric") is False
        return Format(kind, "", _group(block[-1]) if block else size, has_zeros)
    if _type(inputs) != kind or kind not in ("fp8", "int8"):
        return Format(f"{kind} with {_type(inputs)} inputs")
    extents = {_extent(weights), _extent(inputs)}
    if "block" in extents:
        return _in_blocks(kind, block or [1, size])
    return Format(kind, "row" if "row" in extents else "tensor")


def _type(table: dict[str, Any]) -> str:
    if "dtype" in table:
        return re.sub("^fp8_e4m3$", "fp8", str(table["dtype"])).replace("uint", "int")
    bits = reprlib.repr(table.get("num_bits", 8))
    return f"fp{bits}" if table.get("type") == "float" else f"int{bits}"


def _extent(table: dict[str, Any]) -> str:
    usual = "group" if table.get("group_size") else "tensor"
    name = str(table.get("strategy") or table.get("qscheme") or usual).removeprefix("per_")
    return {"tensor": "tensor", "channel": "row", "token": "row"}.get(name, "block")
