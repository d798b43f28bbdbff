"""Private tensors for a problem, laid out as it says and fenced with guard bands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cubek.autotune.measure.reference import check_of
from cubek.core.operand import Operand
from cubek.core.problem import GemmProblem
from cubek.core.tiling import ceil_div, round_up
from cubek.kernels.layouts import Layout, arranged

CHUNK = 2**22  # elements worked on at a time, so that scratch tensors add little memory

_GUARD_ELEMENTS = 16384
_SLOT_BYTES = 256  # copies start this far apart or more, as a GPU's allocator would put them
_COLD_BYTES = (2**26, 2**28)  # at least and at most; a virtual machine names a cache that it shares
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


@dataclass(frozen=True)
class Slots:
    """Copies of one operand in one buffer, with a guard band at each end."""

    buffer: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    pitch: int

    def flat(self, copy: int = 0) -> Tensor:
        """The elements of one copy, in the order that they are stored."""
        return self.buffer.narrow(0, self.start + copy * self.pitch, prod(self.shape))

    def view(self, copy: int = 0) -> Tensor:
        return self.flat(copy).as_strided(self.shape, self.strides)

    def guards(self) -> tuple[Tensor, Tensor]:
        """What lies before and after the first copy."""
        return self.buffer[: self.start], self.buffer[self.start + prod(self.shape) :]


def allocate(operand: Operand, device: str, copies: int = 1) -> Slots:
    """Not yet filled."""
    unit = _SLOT_BYTES // min(2, operand.type.size_bytes)
    pitch = round_up(operand.elements, unit)
    size, dtype = copies * pitch + 2 * _GUARD_ELEMENTS, getattr(torch, operand.type.torch_name)
    buffer = torch.empty(size, dtype=dtype, device=device)
    return Slots(buffer, operand.shape, operand.strides, _GUARD_ELEMENTS + operand.offset, pitch)


def fill(flat: Tensor, draw: Callable[[Tensor], Tensor]) -> None:
    """`draw` fills fp32 scratch, since torch can neither draw nor compute in fp8."""
    for part in flat.split(CHUNK):
        part.copy_(draw(torch.empty_like(part, dtype=torch.float32)))


def random_calls(
    problem: GemmProblem, device: str, copies: int = 1
) -> list[tuple[tuple[Any, ...], Tensor]]:
    """`copies` of the operands and an output, in a call for each of those or of its routings.

    They are random, since zeros would run faster.
    """
    generator = torch.Generator(device).manual_seed(0)
    unit = 1.0 if problem.in_type.is_float else 2.0**-7

    def drawn(place: int, operand: Operand) -> Slots:
        slots = allocate(operand, device, copies)
        if place > 2 and operand.type.is_float:
            slots.buffer.uniform_(unit / 2, unit, generator=generator)
        elif operand.type.bits == 4:
            slots.buffer.random_(0, 16, generator=generator)
        elif operand.type.is_float:
            fill(slots.buffer, lambda scratch: scratch.normal_(generator=generator))
        else:
            slots.buffer.random_(-128, 128, generator=generator)
        return slots

    inputs = [each and drawn(place, each) for place, each in enumerate(problem.operands)]
    out = allocate(problem.result, device, copies)
    calls = [tuple(slots and slots.view(copy) for slots in inputs) for copy in range(copies)]
    routings = check_of(problem).routings(problem, calls[0])
    turns = range(max(copies, len(routings)))
    return [
        (_with(calls[turn % copies], routings[turn % len(routings)]), out.view(turn % copies))
        for turn in turns
    ]


def _with(operands: tuple[Any, ...], others: Mapping[int, Tensor]) -> tuple[Any, ...]:
    return tuple(others.get(place, each) for place, each in enumerate(operands))


def random_operands(problem: GemmProblem, device: str) -> tuple[Any, ...]:
    return random_calls(problem, device)[0][0]


def cold_bytes(caches: int = 4) -> int:
    """So many times the last cache. A loop over only two runs 10% faster on a Zen 3."""
    sizes = (int(file.read_text().strip("K\n")) for file in _CACHES.glob("index*/size"))
    last_cache = 1024 * max(sizes, default=0)
    return min(max(caches * last_cache, _COLD_BYTES[0]), _COLD_BYTES[1])


def arranged_calls(
    problem: GemmProblem, layout: Layout | None, calls: list[tuple[Any, ...]], is_cold: bool = False
) -> list[tuple[Any, ...]]:
    """As a launch that reads `layout` takes them. Calls that share a weight go on doing so.

    Cold ones have enough copies of it that each has left a CPU's caches by its turn.
    """
    places = [place for weight in problem.WEIGHT_PLACES for place in weight]
    held: dict[int, dict[int, Tensor]] = {}
    for call in calls:
        if id(call[1]) not in held:
            ready = enumerate(arranged(layout, call, problem.WEIGHT_PLACES))
            held[id(call[1])] = {at: each for at, each in ready if at in places}
    weights = [held[id(call[1])] for call in calls]
    if is_cold:
        first = {at: each for at, each in weights[0].items() if each is not None}
        # MKL's order has megabytes that are never touched, and must stay at its address.
        repacks = first[1].is_mkldnn
        size = calls[0][1].nbytes if repacks else sum(each.nbytes for each in first.values())
        clones = (
            {1: arranged(layout, calls[0], problem.WEIGHT_PLACES)[1]}
            if repacks
            else {at: each.clone() for at, each in first.items()}
            for _ in range(ceil_div(cold_bytes(), size) - 1)
        )
        weights = [weights[0], *(weights[0] | each for each in clones)]
    turns = range(max(len(calls), len(weights)))
    return [_with(calls[turn % len(calls)], weights[turn % len(weights)]) for turn in turns]
