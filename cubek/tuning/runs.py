"""Running a model on the user's examples, so that every run starts alike and leaves no trace."""

import copy
import random
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from cubek.core.errors import InputError
from cubek.kernels import cuda
from cubek.runtime.intercept.optimize import restore
from cubek.tuning.outputs import Trace, held_in, leaves, tensors_in

Step = Callable[[Any], object]  # it is given the model
Examples = Sequence[Any] | Step


def _steps(examples: Examples) -> list[Step]:
    if callable(examples):
        return [examples]
    # A tuple of tensors could as well be one call's arguments.
    kinds = (tuple, Mapping, Tensor) if isinstance(examples, list) else (tuple, Mapping)
    is_listed = isinstance(examples, list | tuple) and len(examples) > 0
    if not (is_listed and all(isinstance(each, kinds) for each in examples)):
        raise InputError(
            f"examples is {reprlib.repr(examples)}; give a list of tuples of arguments, as in "
            "[(x,)], or of dicts of keywords, or a function that is given the model and runs it"
        )

    def call(example: Any, model: Any) -> object:
        if isinstance(example, Mapping):
            return model(**example)
        return model(*example) if isinstance(example, tuple) else model(example)

    return [partial(call, each) for each in examples]


def _is_plain(tensor: Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return type(tensor) in (Tensor, Parameter) and is_strided


def _is_unchanged(tensor: Tensor, saved: Tensor) -> bool:
    return tensor.equal(saved) or bool(((tensor == saved) | (tensor.isnan() & saved.isnan())).all())


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != saved.shape:  # as a quantizer's observer grows
            tensor.resize_(saved.shape)
        if not _is_unchanged(tensor, saved := saved.to(tensor.device)):
            tensor.copy_(saved)


class Runs:
    """Only a function can compute gradients, and not for a model that is to be frozen."""

    def __init__(self, model: Module, examples: Examples, freeze: bool) -> None:
        self.steps, self.model = _steps(examples), restore(model)
        self.is_function = callable(examples)
        self.draws = False  # random numbers, as `outputs` finds
        self._may_train = self.is_function and not freeze
        self._listed = [] if self.is_function else examples
        inputs = tensors_in(self._listed)
        self.tensors: list[Tensor] = [*model.parameters(), *model.buffers(), *inputs]
        if any(map(torch.nn.parameter.is_lazy, self.tensors)):
            raise InputError("the model has lazy parameters; call it once before you tune it")
        if others := {each.device.type for each in self.tensors} - {"cpu", "cuda"}:
            raise InputError(f"our kernels do not run on {min(others)}; move it to a CPU or a GPU")
        self._cards = sorted({each.device.index for each in self.tensors if each.is_cuda})
        self.modes = [(module, module.training) for module in model.modules()]
        # A buffer that is no part of the state is a cache, which the module may replace.
        state, buffers = model.state_dict(keep_vars=True), model.named_buffers()
        self._buffers = {name: buffer for name, buffer in buffers if name in state}
        self._values = self._copies([*model.buffers(), *held_in(self._listed)])
        self._weights = self._copies(list(model.parameters()) * self._may_train)
        self._optimizers: WeakKeyDictionary[Optimizer, Any] = WeakKeyDictionary()

    @staticmethod
    def _copies(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [(each, each.detach().to("cpu", copy=True)) for each in filter(_is_plain, tensors)]

    def held_elements(self) -> int:
        return sum(each.numel() for each in held_in(self._listed))

    def _before_a_step(self, optimizer: Optimizer, *_: object) -> None:
        """It may train weights beyond the model, or those that a first run left as they were."""
        if optimizer not in self._optimizers:
            kept = {id(tensor) for tensor, _ in self._weights}
            trained = (each for group in optimizer.param_groups for each in group["params"])
            others = self._copies([each for each in trained if id(each) not in kept])
            self._optimizers[optimizer] = copy.deepcopy(optimizer.state_dict()), others

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._reset)
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            undo.enter_context(torch.random.fork_rng(self._cards))
            undo.enter_context(register_optimizer_step_pre_hook(self._before_a_step))
            for weight in self.model.parameters() if self._may_train else ():
                undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            yield

    def _reset(self) -> None:
        for module, is_training in self.modes:
            if module.training != is_training:
                module.training = is_training
        for name, buffer in self.model.named_buffers():
            if (found := self._buffers.get(name, buffer)) is not buffer:
                path, _, own = name.rpartition(".")
                setattr(self.model.get_submodule(path), own, found)
        for tensor, saved in (*self._values, *self._weights):
            _put_back(tensor, saved)
        for optimizer, (state, weights) in self._optimizers.items():
            optimizer.load_state_dict(copy.deepcopy(state))
            for tensor, saved in weights:
                _put_back(tensor, saved)

    def _generators(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(cuda.generator_state, self._cards)]

    def _gradient_mode(self) -> Any:
        return torch.set_grad_enabled(self._may_train and torch.is_grad_enabled())

    def run(self, model: Any, steps: list[Step]) -> None:
        """Its caller leaves the model `undisturbed`."""
        with self._gradient_mode():
            for step in steps:
                step(model)

    def outputs(self, model: Any) -> list[Trace]:
        """For a function, the model's own outputs come first, and any gradients last."""
        traces: list[Trace] = []

        def note(_: Module, arguments: object, keywords: object, out: object) -> None:
            given = tensors_in((arguments, keywords))
            # Generated tokens, after which two runs may rightly differ.
            if traces[-1]:
                traces[-1] += leaves([each for each in given if not each.is_floating_point()])
            traces[-1] += leaves(out, depth=1)  # not a cache's layers, which grow with each call

        with self.undisturbed(), self._gradient_mode(), ExitStack() as hooks:
            if self.is_function:
                hooks.enter_context(model.register_forward_hook(note, with_kwargs=True))
            before = self._generators()
            for step in self.steps:
                traces.append(trace := [])
                out = step(model)
                trace += leaves(out)
            self.draws = not all(map(torch.equal, before, self._generators()))
            weights = self.model.parameters() if self._may_train else ()
            gradients = leaves([each.grad for each in weights if each.grad is not None])
            if gradients:  # together, since one that should be 0 is all rounding
                traces[-1].append(torch.cat([each.flatten() for each in gradients]))
            elif not self._optimizers and all(_is_unchanged(a.cpu(), b) for a, b in self._weights):
                self._weights = []  # it does not train, so their copies' memory is let go
        return traces
