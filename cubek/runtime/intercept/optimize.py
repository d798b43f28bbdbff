"""`cubek.optimize`: a model whose own calls of torch the hooks serve.

No module's code is replaced. Some get a door, which has the hooks on or off while they run.
"""

import reprlib
from typing import TypeVar

import torch
from torch import nn
from torch.nn import Module

from cubek.core.errors import InputError
from cubek.kernels import torch_private
from cubek.runtime.dispatch.planner import is_disabled
from cubek.runtime.intercept.doors import attach, detach

ModelT = TypeVar("ModelT", bound=Module)


def optimize(model: ModelT, *, freeze: bool = False) -> ModelT:
    """Serve `model`'s products and convolutions from the table of `cubek.use`. Returns it.

    The change is made in place, and `cubek.restore` undoes it. With `freeze`, a linear layer's
    weight is packed for its kernels and its own memory is let go, until torch next needs it. A
    convolution layer's channels-last calls read a packed copy of its weight.
    """
    if not isinstance(freeze, bool):
        raise InputError(f"freeze is {reprlib.repr(freeze)}; give True or False")
    root = _unwrapped(model, "optimize")
    if not is_disabled():
        restore(root)
        _realign(root)
        attach(root, is_root=True, freezes=freeze).review(root)
    return model


def restore(model: ModelT) -> ModelT:
    """Undo `optimize`, in place. Returns `model`."""
    for module in _unwrapped(model, "restore").modules():
        detach(module)
    return model


def _unwrapped(model: Module, verb: str) -> Module:
    if not isinstance(model, Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"{verb} takes a torch.nn.Module in Python, not a {type(model).__name__}")
    return torch_private.uncompiled(model)


def _realign(model: Module) -> None:
    """A weight mapped from a safetensors file may start at any byte, where no kernel reads it."""
    for weight in model.parameters():
        is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
        if is_dense and weight.is_cpu and weight.data_ptr() % weight.element_size():
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()
