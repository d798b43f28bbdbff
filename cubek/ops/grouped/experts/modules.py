"""What one of transformers' experts modules computes. Dynamo can trace this."""

from typing import Any, NamedTuple

from torch.nn import functional

from cubek.kernels.torch_private import constant_while_tracing, runs_its_class
from cubek.ops.grouped.experts.problem import OAI_ALPHA, OAI_LIMIT

_STOCK = "transformers.integrations.moe._default_apply_gate"
_OF_FP8 = "transformers.integrations.finegrained_fp8.FP8Experts._apply_gate"
_OF_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"
_MARKS = ("has_gate", "has_bias", "is_transposed", "config")
_ACTIVATIONS = {
    "transformers.activations.SiLUActivation.forward": "silu",
    "transformers.activations.GELUActivation.forward": "gelu",
    "torch.nn.modules.activation.SiLU.forward": "silu",
    "torch.nn.modules.activation.ReLU.forward": "relu",
}


class Gate(NamedTuple):
    activation: str
    interleaved: bool = False


def is_experts(module: Any) -> bool:
    """Whether `experts_implementation` decides how it runs."""
    return all(name in module.__dict__ for name in _MARKS)


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


@constant_while_tracing
def _home(function: Any) -> str:
    """By its code, since a library that patches a function may copy its names."""
    if not hasattr(function, "__code__"):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"


def gate_of(module: Any) -> Gate | None:
    """None unless `cubek.experts` computes just what the module does."""
    has_norm = getattr(module, "has_post_expert_norm", False)
    if has_norm or not module.has_gate or "_apply_gate" in module.__dict__:
        return None
    home = _home(type(module)._apply_gate)
    if home == _OF_GPT_OSS:
        is_usual = module.alpha == OAI_ALPHA and module.limit == OAI_LIMIT
        return Gate("swigluoai", True) if is_usual else None
    if home == _OF_FP8:
        changes = [
            getattr(module, name, None) for name in ("gate_softcap", "swiglu_alpha", "limit")
        ]
        if any(each is not None for each in changes):
            return None
    elif home != _STOCK:
        return None
    if module.act_fn is functional.silu:
        return Gate("silu")
    activation = _ACTIVATIONS.get(_home(getattr(type(module.act_fn), "forward", None)))
    return Gate(activation) if activation and runs_its_class(module.act_fn) else None
