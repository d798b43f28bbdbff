"""The arithmetic that a quantized model's layers run in."""

import reprlib
from collections.abc import Callable

from cubek.workloads.models.config import Config


def quantized_fields(config: Config, dtype: str, note: Callable[[str], None]) -> dict[str, str]:
    """The dtype and scaling of 8-bit layers. Nothing where the layers are tuned in `dtype`."""
    scheme = config.section("quantization_config")
    if not scheme.values:
        return {}
    method = str(scheme.get("quant_method") or "an unnamed method")
    if not (found := _eight_bit(method, scheme)):
        note(
            f"products on weights quantized by {reprlib.repr(method)} are not tuned, so the "
            f"shapes are listed in {dtype}, as they run once the weights are expanded"
        )
        return {}
    narrow, granularity = found
    if granularity not in ("tensor", "channel"):
        note("block scales are not tuned, so scaling is read as row")
    return {"dtype": narrow, "scaling": "tensor" if granularity == "tensor" else "row"}


def _eight_bit(method: str, scheme: Config) -> tuple[str, object] | None:
    """The dtype and the extent of a scale, if both weights and activations have 8 bits."""
    if method == "fp8":
        return "fp8", "block" if scheme.get("weight_block_size") else "tensor"
    if method == "fbgemm_fp8":
        return "fp8", "channel"
    if method == "modelopt" and scheme.get("quant_algo") == "FP8":
        return "fp8", "tensor"
    groups = scheme.section("config_groups")
    if len(groups.values) != 1:
        return None
    group = groups.section(next(iter(groups.values)))
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.get("num_bits") == inputs.get("num_bits") == 8:
        return None
    granularity = weights.get("strategy") or "tensor"
    if granularity == "tensor" and inputs.get("strategy") == "token":
        granularity = "channel"
    return "fp8" if weights.get("type") == "float" else "int8", granularity
