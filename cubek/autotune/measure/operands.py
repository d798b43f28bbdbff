"""Private tensors for a problem, laid out as it says and fenced with guard bands."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cubek.core.operand import Operand
from cubek.core.problem import GemmProblem
from cubek.core.tiling import ceil_div, round_up

CHUNK = 2**22  # elements worked on at a time, so that scratch tensors add little memory

_GUARD_ELEMENTS = 16384
_SLOT_BYTES = 256  # copies start this far apart or more, as a GPU's allocator would put them
_COLD_BYTES = (2**26, 2**28)  # at least and at most; a virtual machine names a cache that it shares
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_OF_THE_WEIGHT = (1, 4, 5)  # places among the operands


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
    """`copies` of the operands and an output. Random, since zeros would run faster."""
    generator = torch.Generator(device).manual_seed(0)
    unit = 1.0 if problem.in_type.is_float else 2.0**-7

    def drawn(place: int, operand: Operand) -> Slots:
        slots = allocate(operand, device, copies)
        if place > 2:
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
    return [
        (tuple(slots and slots.view(copy) for slots in inputs), out.view(copy))
        for copy in range(copies)
    ]


def random_operands(problem: GemmProblem, device: str) -> tuple[Any, ...]:
    return random_calls(problem, device)[0][0]


def cold_bytes() -> int:
    """Reading this much leaves nothing of what a CPU's caches held."""
    sizes = (int(file.read_text().strip("K\n")) for file in _CACHES.glob("index*/size"))
    last_cache = 1024 * max(sizes, default=0)
    return min(max(2 * last_cache, _COLD_BYTES[0]), _COLD_BYTES[1])


def cold_copies(operands: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """With enough copies of B, and of its scales, that each has left the caches by its turn."""
    weight = {at: t for at, t in enumerate(operands) if at in _OF_THE_WEIGHT and t is not None}
    copies = ceil_div(cold_bytes(), sum(tensor.nbytes for tensor in weight.values()))
    return [operands] + [
        tuple(each.clone() if at in weight else each for at, each in enumerate(operands))
        for _ in range(copies - 1)
    ]
