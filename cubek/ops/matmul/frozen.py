"""A dense layer under `freeze`: its weight is packed once, and is hollow until it is wanted."""

from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.nn import functional

from cubek.core.fields import epilogue_name
from cubek.kernels import torch_private
from cubek.kernels.torch_private import own_parameters, runs_its_class
from cubek.ops.matmul.packed import INPUTS, offer
from cubek.ops.matmul.problem import PACKED, MatmulProblem
from cubek.ops.matmul.reading import weight_problem
from cubek.ops.matmul.weights import PackedWeight
from cubek.runtime.dispatch import guards, serving
from cubek.runtime.intercept import hollow
from cubek.runtime.intercept.keepers import Keeper

ABSENT: Any = ...  # a bias that is computed, or is otherwise no parameter of its layer
_LINEAR = nn.Linear.__module__


def is_named(kind: type, package: str, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.partition(".")[0] == package


def is_conv1d(layer: Any) -> bool:
    """The linear layer of GPT-2 and its kin, whose weight is [K, N]."""
    return is_named(type(layer), "transformers", "Conv1D")


def is_unpatched(kind: Any, home: str) -> bool:
    """Whether its `forward` is from the module `home`. A library may patch that at any time."""
    return bool(getattr(kind.forward, "__globals__", {}).get("__name__") == home)


def runs_linear(layer: Any) -> bool:
    return functional.linear is torch_private.linear and is_unpatched(type(layer), _LINEAR)


def layer_problem(
    x: Tensor, w: Tensor, shape: tuple[int, ...], bias: Any, **fields: Any
) -> MatmulProblem | None:
    """For a constant weight `w` of `shape` (N, K). None where only the layer can make the call."""
    n, k = shape
    if guards.obstacle(x, x, bias) or guards.gradients_wanted(x, bias) or x.device != w.device:
        return None
    if x.dtype not in INPUTS or x.shape[-1:] != (k,) or not x.numel() * n:
        return None
    if bias is not None and (bias.shape, bias.dtype, bias.device) != ((n,), x.dtype, x.device):
        return None
    on_gpu = not x.is_cpu or serving.current.planner.host is not None
    return weight_problem(x, n, on_gpu, epilogue=epilogue_name(bias is not None), **fields)


class FrozenLayer(Keeper):
    def __init__(self, layer: Any) -> None:
        super().__init__(freezes=True)
        self._is_conv1d = is_conv1d(layer)

    def is_stock(self, layer: Any) -> bool:
        kind = type(layer)
        is_plain = is_unpatched(kind, kind.__module__) if self._is_conv1d else runs_linear(layer)
        return is_plain and runs_its_class(layer)

    def problem(self, layer: Any, x: Tensor) -> MatmulProblem | None:
        w = (held := own_parameters(layer)).get("weight")
        if not isinstance(w, nn.Parameter) or guards.obstacle(x, x) or guards.gradients_wanted(w):
            return None
        if w.dim() != 2 or not w.is_cpu or serving.current.planner.host or x.dtype != w.dtype:
            return None
        shape = w.shape[::-1] if self._is_conv1d else w.shape
        problem = layer_problem(x, w, shape, held.get("bias", ABSENT), weight_format=PACKED)
        return problem if problem and (hollow.is_hollow(w) or hollow.can_empty(w)) else None

    def serve(self, layer: Any, x: Tensor) -> Tensor | None:
        held = own_parameters(layer)
        w, bias = held.get("weight"), held.get("bias", ABSENT)
        if (packed := self.husk.contents) is None or w is not self.emptied:
            return self._freeze(layer, x, w, bias)
        is_trained = is_grad_enabled() and w is not None and w.requires_grad
        if is_trained or (out := offer(x, packed, bias)) is None:
            self.is_resting = self.problem(layer, x) is not None
            self.release()
            return None
        return out

    def _freeze(self, layer: Any, x: Tensor, w: Any, bias: Any) -> Tensor | None:
        with hollow.one_at_a_time():
            if self.husk.contents is not None and w is self.emptied:  # another thread was first
                return self.serve(layer, x)
            self.release()
            if not (self.may_pack() and self.may_empty() and self.problem(layer, x)):
                return None
            if hollow.fill(w) is not w:
                return None
            turned = Tensor.t if self._is_conv1d else Tensor.detach
            packed = PackedWeight.of(turned(w.detach()))
            if (out := offer(x, packed, bias)) is None:
                self.is_resting = True
                return None
            self.packs += 1
            self.husk = hollow.empty(
                w, packed, lambda each: turned(each.unpacked()), own_parameters(layer)
            )
            self.emptied = w
            return out
