"""The tensors that an engine's kernel is tried on, in the layouts that both engines read."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cubek.core.hardware import Hardware
from cubek.core.tiling import ceil_div
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.recording import fp8_of

_SCALE_STEPS = 3  # scales are this many powers of two, so that applying one rounds nothing
_ALWAYS = 100.0  # a router's logit that no noise outweighs


@dataclass(frozen=True)
class Scaled:
    """Matrices [..., rows, k], with a scale for each `block` of one. 0 stands for a whole side.

    Unsigned values are offset by half of their range, and `packed` ones lie two to a byte.
    """

    values: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (0, 0)
    packed: bool = False

    def __getitem__(self, index: int) -> Self:
        scales = None if self.scales is None else self.scales[index]
        return replace(self, values=self.values[index], scales=scales)

    def clone(self) -> Self:
        return replace(self, values=self.values.clone())

    def exact(self) -> Tensor:
        """One matrix, in float64."""
        codes = self.values
        if self.packed:
            codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
        wide = codes.double()
        if codes.dtype == torch.uint8:
            wide -= 8 if self.packed else 128
        if self.scales is None:
            return wide
        rows, k = wide.shape
        tall, long = self.block[0] or rows, self.block[1] or k
        scales = self.scales.reshape(ceil_div(rows, tall), -1).repeat_interleave(tall, 0)[:rows]
        return wide.mul_(scales.repeat_interleave(long, 1)[:, :k] if long < k else scales[:, :1])

    def fill(self, size: float, generator: torch.Generator) -> None:
        """One matrix, with values of about `size`. Scales that follow each other along K differ."""
        values, spread = self.values, 1.0
        if values.is_floating_point():
            drawn = torch.randn(values.shape, generator=generator, device=values.device)
            values.copy_(drawn * size if self.scales is None else drawn)
        else:
            values.view(torch.uint8).random_(generator=generator)
            spread = 4.0 if self.packed else 64.0
        if self.scales is not None:
            steps = torch.empty_like(torch.atleast_1d(self.scales), dtype=torch.int64)
            powers = steps.random_(1, _SCALE_STEPS, generator=generator).cumsum(-1) % _SCALE_STEPS
            least = round(math.log2(size / spread)) - 1
            self.scales.copy_(torch.exp2(powers + least).reshape(self.scales.shape))


class Routing(NamedTuple):
    ids: Tensor  # int32 [tokens, top_k]; a token names no expert twice
    weights: Tensor


class Operands(NamedTuple):
    """A layer has two weights. The dense kernel has a stack of one, and ignores its routing."""

    inputs: Scaled
    weights: tuple[Scaled, ...]
    routing: Routing


def narrow_type(problem: EngineProblem, hardware: Hardware) -> torch.dtype:
    """That of quantized weights, and of the inputs where those are quantized too."""
    return TORCH_DTYPES[fp8_of(hardware) if problem.quantization.startswith("fp8") else "int8"]


def _weight(problem: EngineProblem, hardware: Hardware, place: str, n: int, k: int) -> Scaled:
    count, dtype = problem.experts or 1, TORCH_DTYPES[problem.dtype]
    if problem.quantization == "none":
        return Scaled(torch.empty(count, n, k, dtype=dtype, device=place))
    weight_only, packed = problem.input_bits > 8, problem.weight_bits == 4
    grouped = weight_only and problem.block_k > 0
    block = (problem.block_n or int(problem.per_channel or weight_only), problem.block_k)
    sides = [ceil_div(side, step) for side, step in zip((n, k), block, strict=True) if step]
    codes = torch.uint8 if grouped else narrow_type(problem, hardware)
    return Scaled(
        torch.empty(count, n, k // 2 if packed else k, dtype=codes, device=place),
        torch.empty(count, *sides, dtype=dtype if grouped else torch.float32, device=place),
        block,
        packed,
    )


def allocate(problem: EngineProblem, hardware: Hardware, place: str) -> Operands:
    tokens, n, k = problem.tokens, problem.n, problem.k
    if problem.is_moe:
        inputs = Scaled(torch.empty(tokens, k, dtype=TORCH_DTYPES[problem.dtype], device=place))
    else:
        values = torch.empty(tokens, k, dtype=narrow_type(problem, hardware), device=place)
        scales = torch.empty(tokens, ceil_div(k, problem.block_k), device=place)
        inputs = Scaled(values, scales, (1, problem.block_k))
    shapes = [(2 * n, k), (k, n)] if problem.is_moe else [(n, k)]
    weights = tuple(_weight(problem, hardware, place, *shape) for shape in shapes)
    ids = torch.zeros(tokens, problem.top_k, dtype=torch.int32, device=place)
    return Operands(inputs, weights, Routing(ids, torch.ones(ids.shape, device=place)))


def fill(operands: Operands, generator: torch.Generator) -> None:
    """Each product then has about the size of its input."""
    operands.inputs.fill(1.0, generator)
    for stack in operands.weights:
        for index in range(len(stack.values)):
            stack[index].fill(stack.values.shape[-1] ** -0.5, generator)


def _routed(problem: EngineProblem, favour: Tensor, generator: torch.Generator) -> Routing:
    shape, place = (problem.tokens, problem.experts), generator.device
    logits = torch.randn(shape, generator=generator, device=place) + favour
    ids = logits.topk(problem.top_k).indices.int()
    weights = torch.rand(ids.shape, generator=generator, device=place) + 0.5
    return Routing(ids, weights / max(problem.top_k, 1))


def skewed_routing(problem: EngineProblem, skew: float, generator: torch.Generator) -> Routing:
    """`skew` is how much experts differ in favour, beside how much tokens do. 0 is even."""
    favour = torch.randn(problem.experts, generator=generator, device=generator.device)
    return _routed(problem, skew * favour, generator)


def lopsided_routing(problem: EngineProblem, generator: torch.Generator) -> Routing:
    """Every third expert is empty, and three tokens in four go to the last, where weights end."""
    favour = torch.zeros(problem.tokens, problem.experts, device=generator.device)
    favour[:, 1::3] = -_ALWAYS
    favour[:, -1:] = _ALWAYS
    favour[3::4, -1:] = 0
    return _routed(problem, favour, generator)
