"""Nothing wins unchecked: small integers must come out exact, and random inputs within a bound."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cubek.autotune.measure.operands import CHUNK, allocate
from cubek.autotune.measure.reference import EXACT, Bound, check_of
from cubek.core.problem import GemmProblem
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import arranged, layout_of

_GUARD = -12288  # exact in every dtype; not NaN, which an overrun that adds would leave as it is
# Integers have no NaN. These stand in for it: around an input, and in an output not yet written.
_INT8_POISON = 85
_INT32_POISON = -0x7A5A5A5B


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None
    error: float | None = None  # on random inputs: the difference's norm over the reference's


@dataclass(frozen=True)
class _Case:
    buffers: tuple[Tensor, ...]  # of every input, guard bands included
    expected: Tensor
    bound: Bound


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32))


def _misses(got: Tensor, wanted: Tensor, bound: Bound) -> int:
    """How many elements are beyond `bound`, or NaN."""
    if bound == EXACT:
        return 0 if torch.equal(got, wanted) else int((got != wanted).sum())
    allowed = wanted.abs().mul_(bound.relative).add_(bound.absolute)
    return len(got) - int(((got.float() - wanted).abs_() <= allowed).sum())


class Checker:
    """One problem's inputs and references, made once and held against every candidate."""

    def __init__(self, problem: GemmProblem, device: str) -> None:
        self._problem = problem
        a, b, *_ = slots = [allocate(each, device) if each else None for each in problem.operands]
        assert a and b
        self._operands = [each.view() if each else None for each in slots]
        self._inputs = [each.buffer for each in slots if each]
        self._out = allocate(problem.result, device)
        # A read past an operand that reaches the result spoils it.
        for buffer in self._inputs:
            buffer.fill_(math.nan if buffer.is_floating_point() else _INT8_POISON)
        operands: Any = (torch.Generator(device).manual_seed(1), a, b, *self._operands[2:])
        inputs = check_of(problem).inputs_for(problem)
        self._integers = self._snapshot(inputs.write_integers(problem, *operands))
        self._random = self._snapshot(inputs.write_random(problem, *operands))

    def _snapshot(self, bound: Bound) -> _Case:
        dtype = self._out.buffer.dtype if bound == EXACT else torch.float32
        expected = check_of(self._problem).reference(self._problem, dtype, *self._operands)
        as_stored = expected.as_strided((expected.numel(),), (1,))
        return _Case(tuple(buffer.clone() for buffer in self._inputs), as_stored, bound)

    def _run(self, launch: Launch, case: _Case) -> str | None:
        """Launch on fresh inputs into a poisoned output, and say what else it touched."""
        inputs = list(zip(self._inputs, case.buffers, strict=True))
        for buffer, original in inputs:
            buffer.copy_(original)
        self._out.buffer.fill_(_GUARD)
        self._out.flat().fill_(math.nan if self._out.buffer.is_floating_point() else _INT32_POISON)
        operands = arranged(layout_of(launch), tuple(self._operands), self._problem.WEIGHT_PLACES)
        launch(*operands, out=self._out.view())
        if not all(bool((guard == _GUARD).all()) for guard in self._out.guards()):
            return "it wrote outside the output"
        if not all(torch.equal(_bits(buffer), _bits(original)) for buffer, original in inputs):
            return "it changed an input"
        return None

    def _chunks(self, case: _Case) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self._out.flat().split(CHUNK), case.expected.split(CHUNK), strict=True))

    def _integer_fault(self, launch: Launch) -> str | None:
        case = self._integers
        if fault := self._run(launch, case):
            return fault
        wrong = sum(_misses(got, wanted, case.bound) for got, wanted in self._chunks(case))
        if not wrong:
            return None
        got = self._out.flat()
        poisoned = got.isnan() if got.is_floating_point() else got == _INT32_POISON
        if unwritten := int(poisoned.sum()):
            return f"{unwritten:,} of {len(got):,} outputs are unwritten or NaN"
        return f"{wrong:,} of {len(got):,} sums of small integers are wrong"

    def measure_error(self, launch: Launch) -> Verdict:
        """The check on random inputs alone."""
        case = self._random
        fault = self._run(launch, case)
        squared_error = squared_norm = 0.0
        for got, wanted in self._chunks(case):
            if _misses(got, wanted, case.bound):
                fault = fault or "its error on random inputs is beyond the bound"
            wide = wanted if wanted.is_floating_point() else wanted.double()
            squared_error += float((got.to(wide.dtype) - wide).square_().sum())
            squared_norm += float(wide.square().sum())
        # A ReLU, or a filter that meets only padding, can leave a reference of zeros.
        unbounded = math.inf if squared_error else 0.0
        error = math.sqrt(squared_error / squared_norm) if squared_norm else unbounded
        return Verdict(fault, float(f"{error:.3g}") if math.isfinite(error) else None)

    def check(self, launch: Launch) -> Verdict:
        if fault := self._integer_fault(launch):
            return Verdict(fault)
        return self.measure_error(launch)
