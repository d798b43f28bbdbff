"""The weights of transformers' FP8Experts as QuantizedWeights. The inputs are not rounded."""

from operator import is_
from typing import Any

import torch
from torch import Tensor

from cubek.core.errors import InputError
from cubek.ops.grouped.experts.modules import weight_names
from cubek.ops.matmul.weights import QuantizedWeight
from cubek.runtime.intercept import hollow


def is_quantized(module: Any) -> bool:
    return bool(module.down_proj.dtype.itemsize == 1)


def _block_of(module: Any, name: str) -> tuple[int, int] | None:
    """What one scale covers in that weight. None where it is not fp8."""
    values, scales = getattr(module, name), getattr(module, f"{name}_scale_inv", None)
    if values.dtype != torch.float8_e4m3fn or scales is None:
        return None
    if module.block_size:
        return module.block_size[0], module.block_size[1]
    return values.shape[1] // (scales.shape[1] if scales.dim() == 3 else 1), values.shape[2]


def _read(module: Any, name: str) -> QuantizedWeight:
    values = getattr(module, name)
    if not (block := _block_of(module, name)):
        raise InputError(
            f"cubek does not read experts of {values.dtype}; give another experts_implementation"
        )
    with hollow.exclusively(values):
        return QuantizedWeight(values, getattr(module, f"{name}_scale_inv"), None, "fp8", block)


class Copies:
    """They stand for a module's weights for as long as the seals on those are whole."""

    def __init__(self, module: Any) -> None:
        self.stacks = [_read(module, name) for name in weight_names(module)]
        self._state = self._state_of(module)
        self._seals = [hollow.Seal.on(each) for each in self._state]

    @staticmethod
    def _state_of(module: Any) -> list[Tensor]:
        names = weight_names(module)
        return [getattr(module, name + end) for end in ("", "_scale_inv") for name in names]

    def stand_for(self, module: Any) -> bool:
        is_same = all(map(is_, self._state, self._state_of(module)))
        return is_same and all(seal and seal.is_whole() for seal in self._seals)
