"""The weights of transformers' FP8Experts as QuantizedWeights. The inputs are not rounded."""

from operator import is_
from typing import Any

import torch
from torch import Tensor

from cubek.core.errors import InputError
from cubek.kernels.torch_private import own_parameters
from cubek.ops.grouped.experts.modules import weight_names
from cubek.ops.matmul.weights import QuantizedWeight
from cubek.runtime.intercept import hollow


def is_quantized(module: Any) -> bool:
    return bool(module.down_proj.dtype.itemsize == 1)


def block_of(module: Any, name: str) -> tuple[int, int] | None:
    """What one scale covers in that weight. None where it is not fp8."""
    values, scales = getattr(module, name), getattr(module, f"{name}_scale_inv", None)
    if values.dtype != torch.float8_e4m3fn or scales is None:
        return None
    if module.block_size:
        return module.block_size[0], module.block_size[1]
    return values.shape[1] // (scales.shape[1] if scales.dim() == 3 else 1), values.shape[2]


def _read(module: Any, name: str) -> QuantizedWeight:
    values = getattr(module, name)
    if not (block := block_of(module, name)):
        raise InputError(
            f"cubek does not read experts of {values.dtype}; give another experts_implementation"
        )
    with hollow.exclusively(values):
        return QuantizedWeight(values, getattr(module, f"{name}_scale_inv"), None, "fp8", block)


def _refill(stack: QuantizedWeight) -> Tensor:
    return stack.unpacked().view(stack.shape)


class Copies:
    """They stand for a module's weights for as long as those are sealed or hollow."""

    def __init__(self, module: Any, empties: bool) -> None:
        names = weight_names(module)
        self.stacks = [_read(module, name) for name in names]
        self._state = self._state_of(module)
        self._emptied: list[tuple[Tensor, hollow.Husk]] = []
        sealed = self._state[2:]
        for values, stack in zip(self._state, self.stacks, strict=False):
            if empties and hollow.can_empty(values):
                husk = hollow.empty(values, stack, _refill, own_parameters(module))
                self._emptied.append((values, husk))
            else:
                sealed.append(values)
        self._seals = [hollow.Seal.on(each) for each in sealed]

    @staticmethod
    def _state_of(module: Any) -> list[Tensor]:
        names = weight_names(module)
        return [getattr(module, name + end) for end in ("", "_scale_inv") for name in names]

    def stand_for(self, module: Any) -> bool:
        return (
            all(map(is_, self._state, self._state_of(module)))
            and all(seal and seal.is_whole() for seal in self._seals)
            and all(husk.contents for _, husk in self._emptied)
        )

    def release(self) -> None:
        for values, _ in self._emptied:
            hollow.fill(values)
