"""Making a graph's weights constants, and noticing when one of them changes afterwards."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from cubek.core.errors import CubekWarning
from cubek.kernels import inductor_private, torch_private
from cubek.kernels.inductor_private import Held
from cubek.runtime.intercept.hollow import Seal, exclusively

_MOST_FREEZES = 2  # of one model. Each costs a compile, and Dynamo allows only a few.
_SPARE_COMPILES = 3  # of those that it allows a frame, which several models may reach


def _checksum(tensor: Tensor) -> int:
    with exclusively(tensor):
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return zlib.crc32(copy.view(-1).view(torch.uint8).numpy().data)


class Watched:
    """A seal also breaks where torch only gives out the address, so then the values decide."""

    def __init__(self, tensor: Tensor, seal: Seal) -> None:
        self.tensor, self._checksum = tensor, _checksum(tensor)
        self._seal: Seal | None = seal

    def is_unchanged(self) -> bool:
        if self._seal and not self._seal.is_whole():
            self._seal = None  # or it would count as another user of the memory
            if torch_private.has_storage(self.tensor) and _checksum(self.tensor) == self._checksum:
                self._seal = Seal.on(self.tensor)
        return self._seal is not None


def all_unchanged(weights: Sequence[Watched]) -> Callable[[], bool]:
    """Every call of a model asks, so each weight is asked only once the seals look different."""
    tensors, seen = [each.tensor for each in weights], None

    def holds() -> bool:
        nonlocal seen
        if Seal.summary(tensors) != seen:
            seen = Seal.summary(tensors) if all(map(Watched.is_unchanged, weights)) else None
        return seen is not None

    return holds


@dataclass
class _History:
    """Of one model's weights, by the way that frames reach them."""

    watched: WeakValueDictionary[str, Watched] = field(default_factory=WeakValueDictionary)
    restless: set[str] = field(default_factory=set)  # buffers that change by themselves
    freezes: int = 1

    def review(self, weights: Sequence[Held]) -> None:
        changed = [
            each
            for each in weights
            if (known := self.watched.get(each.name))
            and not (known.tensor is each.tensor and known.is_unchanged())
        ]
        is_another_model = all(self.watched[e.name].tensor is not e.tensor for e in changed)
        for each in changed:
            self.watched.pop(each.name, None)
        if not any(isinstance(each.tensor, nn.Parameter) for each in changed):
            self.restless.update(each.name for each in changed)
            return
        left = torch.compiler.config.recompile_limit - inductor_private.earlier_compiles()
        self.freezes += not is_another_model or left <= _SPARE_COMPILES
        if self.freezes > _MOST_FREEZES:
            self.watched.clear()
            warnings.warn(
                "this model's weights have changed again since it was compiled, so they are no "
                'longer frozen; give options={"freezing": False} to spare those compiles',
                CubekWarning,
                stacklevel=1,
            )

    def keeps_changing(self, weight: Held) -> bool:
        return self.freezes > _MOST_FREEZES or weight.name in self.restless

    def watch(self, weight: Held) -> Watched | None:
        """None for one that is to stay an input."""
        if self.keeps_changing(weight):
            return None
        tensor, watched = weight.tensor, self.watched.get(weight.name)
        has_memory = tensor.layout is torch.strided and not tensor.is_meta
        if not watched and has_memory and (seal := Seal.on(tensor)):
            watched = self.watched[weight.name] = Watched(tensor, seal)
        return watched


_histories = WeakIdKeyDictionary()  # by `owner_of`


def _is_looked_up(weight: Held) -> bool:
    """An embedding is only read where it lies, and freezing it would keep it twice."""
    users = weight.node.users
    return weight.node.op != "get_attr" and all(u.target is functional.embedding for u in users)


def freeze(module: GraphModule, inputs: Sequence[Any]) -> list[Watched]:
    """Takes the weights from the graph's inputs. With none, Inductor must not freeze it."""
    owned = defaultdict(list)
    for weight in filterfalse(_is_looked_up, inductor_private.held_tensors(module, inputs)):
        owned[inductor_private.owner_of(weight)].append(weight)
    chosen = []
    for owner, weights in owned.items():
        if not (inductor_private.earlier_compiles() or isinstance(owner, nn.Module)):
            _histories.pop(owner, None)
        history = _histories.setdefault(owner, _History())
        with inductor_private.on_real_tensors():
            history.review(weights)
            chosen += [(weight, history.watch(weight)) for weight in weights]
        # Torch's own setting has made these constants, which Inductor freezes, watched or not.
        if any(each.node.op == "get_attr" and history.keeps_changing(each) for each in weights):
            return []
    for weight in (weight for weight, watched in chosen if watched):
        inductor_private.make_constant(module, weight)
    module.recompile()
    return [watched for _, watched in chosen if watched]


def part_from(weights: Sequence[Watched], module: GraphModule) -> None:
    """Gives a frozen graph constants of its own, since its kernels would break a weight's seal."""
    storages = {each.tensor.untyped_storage() for each in weights}
    for name, tensor in list(module.named_buffers()) + list(module.named_parameters()):
        if tensor.layout is torch.strided and tensor.untyped_storage() in storages:
            with inductor_private.on_real_tensors(), exclusively(tensor):
                own = torch_private.snapshot(tensor)
            delattr(module, name)
            module.register_buffer(name, inductor_private.as_frozen(own))
