"""Holding each config of a user's kernel to its reference, or else to its first config."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cubek.autotune.checking import Verdict
from cubek.core.blueprint import Blueprint
from cubek.core.errors import InputError, Refusal
from cubek.kernels.user import recording
from cubek.kernels.user.replaying import GUARD, GUARD_BYTES, Replay, as_dtype

# Configs sum in different orders, and round what they keep between steps.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_EIGHT_BIT_TOLERANCE = 0.25

_State = list[Tensor]  # the bytes of every storage


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _poison(tensor: Tensor) -> None:
    """Whole numbers may be indices or locks, which only zero is safe for."""
    tensor.fill_(math.nan if tensor.is_floating_point() else 0)


class KernelChecker:
    """Runs on the call's own inputs, and again with what it only writes poisoned."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._code, self._views = replay, replay.code, replay.manifest.views
        self._operands = replay.allocate(replay.device.torch_device)
        self._fill()
        self.inputs = self._snapshot()
        self.default, after = self._first_that_runs()
        self._named = self._reference()
        self._cases = [(self.inputs, self._expected(after))]
        read = {*self._code.accumulated, *self._code.updated}
        outputs = [
            index
            for index, view in enumerate(self._views)
            if view.name not in read and self._is_only_written(index, after)
        ]
        if outputs:
            poisoned = self._poisoned(outputs)
            self._cases.append((poisoned, self._expected(self._run(self.default, poisoned))))
        # Timing launches again and again, so these are put back in between.
        self.drifting = [
            index
            for index, (then, now) in enumerate(zip(self.inputs, after, strict=True))
            if not torch.equal(then, now) and all(self._views[i].storage != index for i in outputs)
        ]
        if (verdict := self.check(self.default)).fault and self._named:
            raise InputError(
                f"the first config, which runs untuned, fails the check: {verdict.fault}; mend it, "
                "or raise `tolerance`"
            )
        if verdict.fault:
            raise InputError(f"the first config cannot be the standard: {verdict.fault}")

    def _fill(self) -> None:
        operands, code = self._operands, self._code
        for index, storage in enumerate(() if code.make_inputs else operands.storages):
            raw = bytearray(self._replay.read(recording.contents_name(index)))
            if len(raw) != len(storage):
                raise InputError("its captured tensors are damaged; capture it again")
            if raw:
                storage.copy_(torch.frombuffer(raw, dtype=torch.uint8))
        if code.make_inputs:
            torch.manual_seed(0)
            made = code.make_inputs(dict(operands.arguments))
            for index, tensor in self._by_view("make_inputs", made or {}).items():
                operands.tensors[index].copy_(tensor)
        for view, tensor in zip(self._views, operands.tensors, strict=True):
            if view.name in code.accumulated:
                tensor.zero_()

    def _by_view(self, function: str, tensors: Any) -> dict[int, Tensor]:
        places = {view.name: index for index, view in enumerate(self._views)}
        if not isinstance(tensors, Mapping) or tensors.keys() - places.keys():
            raise InputError(f"{function} must return a dict with keys among {', '.join(places)}")
        for name, tensor in tensors.items():
            if getattr(tensor, "shape", None) != (shape := self._views[places[name]].shape):
                raise InputError(f"{function} must give {name} as a tensor of shape {shape}")
        return {places[name]: tensor.clone() for name, tensor in tensors.items()}

    def _reference(self) -> dict[int, Tensor]:
        if not self._code.reference:
            return {}
        self._restore(self.inputs)
        if (named := self._code.reference(dict(self._operands.arguments))) is None:
            named = ()
        if not (tensors := self._by_view("reference", named)):
            raise InputError("reference returned no tensor, so it would check nothing")
        return tensors

    def _snapshot(self) -> _State:
        return [storage.clone() for storage in self._operands.storages]

    def _restore(self, state: _State) -> None:
        for buffer, storage, saved in zip(*self._operands[:2], state, strict=True):
            buffer.fill_(GUARD)
            storage.copy_(saved)

    def _run(self, blueprint: Blueprint, state: _State) -> _State:
        self._restore(state)
        self._replay.launch(blueprint, self._operands, tuning=True)
        after = self._snapshot()
        if self._code.post_hook:  # it may undo what the kernel did, so it comes last
            keywords = self._code.settings[blueprint].keywords
            self._code.post_hook(self._operands.arguments | keywords, exception=None)
        return after

    def _first_that_runs(self) -> tuple[Blueprint, _State]:
        *others, last = (each.blueprint for each in self._replay.manifest.configs)
        for blueprint in others:
            with suppress(Refusal):
                return blueprint, self._run(blueprint, self.inputs)
        try:
            return last, self._run(last, self.inputs)
        except Refusal as refusal:
            raise InputError(f"no config suits this device: {refusal}") from None

    def _poisoned(self, indices: list[int]) -> _State:
        self._restore(self.inputs)
        for index in indices:
            _poison(self._operands.tensors[index])
        return self._snapshot()

    def _flat(self, state: _State, index: int) -> Tensor:
        return as_dtype(state[self._views[index].storage], self._operands.tensors[index].dtype)

    def _view(self, state: _State, index: int) -> Tensor:
        view = self._views[index]
        return self._flat(state, index).as_strided(view.shape, view.strides, view.offset)

    def _is_only_written(self, index: int, after: _State) -> bool:
        """Whether the default, given poison there, still writes what it wrote before."""
        if 0 in self._views[index].strides:
            return False
        probed = self._run(self.default, self._poisoned([index]))
        for other, view in enumerate(self._views):
            now, then = self._view(probed, other), self._view(after, other)
            if view.storage != self._views[index].storage and self._misses(now, then, then).any():
                return False  # it was read before it was overwritten
        got = self._view(probed, index)
        written = ~_wide(got).isnan() if got.is_floating_point() else got != 0
        wanted = self._view(after, index)
        return bool(written.any()) and not (self._misses(got, wanted, wanted) & written).any()

    def _expected(self, after: _State) -> _State:
        expected = [storage.clone() for storage in after]
        for index, tensor in self._named.items():
            self._view(expected, index).copy_(tensor)
        return expected

    def _misses(self, got: Tensor, wanted: Tensor, typical: Tensor) -> Tensor:
        if not got.is_floating_point():
            return got != wanted
        tolerance = self._code.tolerance
        if tolerance is None:
            tolerance = _TOLERANCES.get(got.dtype, _EIGHT_BIT_TOLERANCE)
        # A median, as what a kernel leaves unwritten may hold anything.
        sizes = _wide(typical).abs()
        sizes = sizes[sizes.isfinite() & (sizes > 0)]
        absolute = tolerance * float(sizes.median()) if sizes.numel() else 0.0
        return ~torch.isclose(_wide(got), _wide(wanted), tolerance, absolute, equal_nan=True)

    def _overran(self) -> bool:
        return any(
            bool((band != GUARD).any())
            for buffer, storage in zip(*self._operands[:2], strict=True)
            for band in (buffer[: int(storage.storage_offset())], buffer[-GUARD_BYTES:])
        )

    def check(self, blueprint: Blueprint) -> Verdict:
        standard = "the reference" if self._named else "the first config's"
        declared = {*self._code.accumulated, *self._code.updated}
        for before, expected in self._cases:
            after = self._run(blueprint, before)
            if self._overran():
                return Verdict("it wrote outside its tensors", None)
            for index, view in enumerate(self._views):
                got, wanted = self._flat(after, index), self._flat(expected, index)
                if torch.equal(after[view.storage], expected[view.storage]):
                    continue
                untouched = torch.equal(before[view.storage], expected[view.storage])
                is_scratch = view.name in declared or not untouched
                if self._named and index not in self._named and is_scratch:
                    continue
                shared = {each.dtype for each in self._views if each.storage == view.storage}
                if len(shared) > 1:
                    got, wanted = self._view(after, index), self._view(expected, index)
                if wrong := int(self._misses(got, wanted, self._view(expected, index)).sum()):
                    fault = f"{wrong:,} elements of {view.name} are unwritten or differ from"
                    return Verdict(f"{fault} {standard}", None)
        return Verdict(None, None)
