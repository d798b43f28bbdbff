"""Holding each config of a user's kernel to its reference, or else to its first config."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubek.autotune.measure.checker import Verdict
from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, InputError, Refusal
from cubek.ops.user.manifest import contents_name
from cubek.ops.user.replay import GUARD, GUARD_BYTES, Replay, as_dtype

# Configs sum in different orders, and round what they keep between steps.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_EIGHT_BIT_TOLERANCE = 0.25

# What `triton.reinterpret` makes a tensor of, by Triton's name for it.
_REINTERPRETED = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e5": torch.float8_e5m2,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
}

_State = list[Tensor]  # the bytes of every storage


class _Case(NamedTuple):
    before: _State
    expected: _State
    reduced: dict[str, Tensor | None]  # what `compare` should give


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
        self._compared = set(self._reduced(self.default, after))
        self._named = self._reference()
        self._cases = [self._case(self.inputs, after)]
        # The caller may add up the slots that a config leaves alone, so those keep their values.
        read = {*self._code.accumulated, *self._code.updated, *self._compared}
        tables = {address.storage for address in replay.manifest.addresses}
        outputs = [
            index
            for index, view in enumerate(self._views)
            if view.name not in read
            and view.storage not in tables
            and self._is_only_written(index, after)
        ]
        if outputs:
            poisoned = self._poisoned(outputs)
            self._cases.append(self._case(poisoned, self._run(self.default, poisoned)))
        # Timing launches again and again, so these are put back in between.
        self.drifting = [
            index
            for index, (then, now) in enumerate(zip(self.inputs, after, strict=True))
            if not torch.equal(then, now) and all(self._views[i].storage != index for i in outputs)
        ]
        if fault := self.check(self.default).fault:
            what, remedy = " cannot be the standard", "raise `tolerance`"
            if self._named:
                what, remedy = ", which runs untuned, fails the check", f"mend it, {remedy}"
            raise InputError(
                f"the first config{what}: {fault}; {remedy}, or say with `compare` what matters"
            )

    def _fill(self) -> None:
        operands, code = self._operands, self._code
        for index, storage in enumerate(() if code.make_inputs else operands.storages):
            raw = bytearray(self._replay.read(contents_name(index)))
            if len(raw) != len(storage):
                raise InputError("its captured tensors are damaged; capture it again")
            if raw:
                storage.copy_(torch.frombuffer(raw, dtype=torch.uint8))
        if code.make_inputs:
            torch.manual_seed(0)
            made = code.make_inputs(dict(operands.arguments))
            for name, tensor in self._by_name("make_inputs", made or {}).items():
                operands.tensors[self._place("make_inputs", name, tensor)].copy_(tensor)
        for view, tensor in zip(self._views, operands.tensors, strict=True):
            if view.name in code.accumulated:
                tensor.zero_()
        self._replay.relocate(operands)

    def _by_name(self, function: str, values: Any) -> dict[str, Any]:
        names = dict.fromkeys(view.name for view in self._views)
        if not isinstance(values, Mapping) or values.keys() - names.keys():
            raise InputError(f"{function} must return a dict with keys among {', '.join(names)}")
        return {
            name: None if value is None else torch.as_tensor(value).clone()
            for name, value in values.items()
        }

    def _place(self, function: str, name: str, tensor: Tensor | None) -> int:
        index = {view.name: index for index, view in enumerate(self._views)}[name]
        if getattr(tensor, "shape", None) != (shape := self._views[index].shape):
            raise InputError(f"{function} must give {name} as a tensor of shape {shape}")
        return index

    def _reference(self) -> dict[str, Tensor]:
        if not self._code.reference:
            return {}
        self._restore(self.inputs)
        named = self._code.reference(dict(self._operands.arguments))
        if not (tensors := self._by_name("reference", named)):
            raise InputError("reference returned no tensor, so it would check nothing")
        return tensors

    def _reduced(self, blueprint: Blueprint, after: _State) -> dict[str, Tensor | None]:
        if not self._code.compare:
            return {}
        self._restore(after)
        arguments = self._operands.arguments | self._code.settings[blueprint].keywords
        return self._by_name("compare", self._code.compare(arguments))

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
            is_apart = view.storage != self._views[index].storage
            if is_apart and self._misses(view.name, now, then).any():
                return False  # it was read before it was overwritten
        got = self._view(probed, index)
        written = ~_wide(got).isnan() if got.is_floating_point() else got != 0
        misses = self._misses(self._views[index].name, got, self._view(after, index))
        return bool(written.any()) and not (misses & written).any()

    def _case(self, before: _State, after: _State) -> _Case:
        expected, reduced = [each.clone() for each in after], self._reduced(self.default, after)
        for name, tensor in self._named.items():
            if (like := reduced.get(name)) is None:
                self._view(expected, self._place("reference", name, tensor)).copy_(tensor)
            elif tensor.numel() == like.numel():
                reduced[name] = tensor.reshape(like.shape).to(like)
            else:
                shape = tuple(like.shape)
                raise InputError(f"reference must give {name} as compare does, in shape {shape}")
        return _Case(before, expected, reduced)

    def _tolerance(self, name: str, dtype: torch.dtype) -> float:
        given = self._code.tolerance
        given = given.get(name) if isinstance(given, Mapping) else given
        if given is not None:
            return given
        # A sum is no more exact than its parts.
        parts = (getattr(torch, view.dtype) for view in self._views if view.name == name)
        floats = [each for each in (dtype, *parts) if each.is_floating_point]
        return max((_TOLERANCES.get(each, _EIGHT_BIT_TOLERANCE) for each in floats), default=0.0)

    def _misses(
        self, name: str, got: Tensor, wanted: Tensor, typical: Tensor | None = None
    ) -> Tensor:
        typical = wanted if typical is None else typical
        seen_as = _REINTERPRETED.get(str(getattr(self._operands.arguments.get(name), "dtype", "")))
        if seen_as and seen_as.itemsize == got.itemsize and name not in self._compared:
            got, wanted, typical = (each.view(seen_as) for each in (got, wanted, typical))
        if not got.is_floating_point():
            return got != wanted
        tolerance = self._tolerance(name, got.dtype)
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

    def _follows_config(self, blueprint: Blueprint, index: int, case: _Case, after: _State) -> bool:
        """Whether a tensor that differs looks like the same result, shared out in another way."""
        name, dtype = self._views[index].name, self._operands.tensors[index].dtype
        before, *ends = (self._view(s, index).double() for s in (case.before, after, case.expected))
        written = [(end != before) & (end != 0) & end.isfinite() for end in ends]
        counts = [int(each.sum()) for each in written]
        programs = [math.prod(self._code.settings[b].grid) for b in (blueprint, self.default)]
        by_program = counts[0] != counts[1] and counts[0] * programs[1] == counts[1] * programs[0]
        misses = self._misses(name, self._view(after, index), self._view(case.expected, index))
        if not (misses & written[0] & written[1]).any():  # as when it only skips some elements
            return by_program and counts == programs
        moved = ends[0].where(written[0], 0) - ends[1].where(written[1], 0)
        return by_program or bool(moved.sum().abs() <= self._tolerance(name, dtype) * moved.norm())

    def _wrong_elements(self, index: int, after: _State, expected: _State) -> int:
        view = self._views[index]
        if view.name in self._compared or torch.equal(after[view.storage], expected[view.storage]):
            return 0
        sharers = [each for each in self._views if each.storage == view.storage]
        # The whole storage shows a write between a view's elements too.
        whole = all(
            each.dtype == view.dtype and each.name not in self._compared for each in sharers
        )
        got, wanted = ((self._flat if whole else self._view)(s, index) for s in (after, expected))
        return int(self._misses(view.name, got, wanted, self._view(expected, index)).sum())

    def _fault(self, name: str, count: int) -> Verdict:
        standard = "the reference" if name in self._named else "the first config's"
        return Verdict(f"{count:,} elements of {name} are unwritten or differ from {standard}")

    def check(self, blueprint: Blueprint) -> Verdict:
        """Raises a Refusal where only `compare` could tell whether the config is right."""
        rearranged: set[str] = set()
        for case in self._cases:
            after = self._run(blueprint, case.before)
            if self._overran():
                return Verdict("it wrote outside its tensors")
            for index, view in enumerate(self._views):
                if (name := view.name) in rearranged:
                    continue
                if not (wrong := self._wrong_elements(index, after, case.expected)):
                    continue
                if name in self._named or not self._follows_config(blueprint, index, case, after):
                    return self._fault(name, wrong)
                rearranged.add(name)
            reduced = self._reduced(blueprint, after)
            for name, wanted in case.reduced.items():
                if wanted is None:
                    continue
                if (got := reduced.get(name)) is None or got.shape != wanted.shape:
                    reason = f"compare must give {name} in one shape for every config"
                    raise Refusal(Cause.DECLINED, reason)
                if wrong := int(self._misses(name, got, wanted).sum()):
                    return self._fault(name, wrong)
        if rearranged:
            name = min(rearranged)
            raise Refusal(
                Cause.DECLINED,
                f"the layout of {name} follows the config, so it cannot be checked element by "
                f"element; say what the caller makes of it, as in compare=lambda args: "
                f"{{{name!r}: args[{name!r}].sum()}}",
            )
        return Verdict()
