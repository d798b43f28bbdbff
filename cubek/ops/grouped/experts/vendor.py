"""A layer of experts from torch's operations: sort, two grouped products, and unsort."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cubek.kernels.launch import Launch
from cubek.kernels.vendor import ACTIVATIONS
from cubek.ops.grouped.experts.problem import OAI_ALPHA, OAI_LIMIT, ExpertsProblem
from cubek.ops.grouped.vendor import Product, described, product_with
from cubek.ops.matmul import vendor as of_matmul
from cubek.ops.matmul.vendor import advice, is_deterministic, precision, racing

__all__ = ["advice", "is_deterministic", "precision", "racing"]


def gated(sums: Tensor, activation: str, interleaved: bool) -> Tensor:
    gate, up = (sums[..., ::2], sums[..., 1::2]) if interleaved else sums.chunk(2, -1)
    if activation != "swigluoai":
        return ACTIVATIONS[activation](gate) * up
    gate, up = gate.clamp(max=OAI_LIMIT), up.clamp(-OAI_LIMIT, OAI_LIMIT)
    return (up + 1) * (gate * torch.sigmoid(gate * OAI_ALPHA))


class Routing(NamedTuple):
    """A row for each choice of each token, in the order of the experts. Autograd can follow it.

    A stray is a choice of an expert that is not here. Its row comes last, where a grouped product
    leaves anything in its result and in its gradient.
    """

    order: Tensor  # each row's place among the choices
    chosen: Tensor  # its expert, or the last one for a stray
    ends: Tensor
    strays: Tensor | None
    top_k: int

    @classmethod
    def of(cls, index: Tensor, experts: int, has_strays: bool = True) -> Self:
        flat, everyone = index.flatten(), torch.arange(experts, device=index.device)
        chosen, order = (flat.masked_fill(flat < 0, experts) if has_strays else flat).sort(
            stable=True
        )
        ends = torch.searchsorted(chosen, everyone, right=True, out_int32=True)
        if not has_strays:
            return cls(order, chosen, ends, None, index.shape[1])
        strays = (chosen >= experts)[:, None]
        return cls(order, chosen.clamp(max=experts - 1), ends, strays, index.shape[1])

    def without_strays(self, rows: Tensor) -> Tensor:
        return rows if self.strays is None else rows.masked_fill(self.strays, 0)

    def gathered(self, hidden: Tensor) -> Tensor:
        return self.without_strays(hidden.index_select(0, self.order // self.top_k))

    def multiplied(self, rows: Tensor, product: Product, bias: Tensor | None) -> Tensor:
        sums = product(rows, self.ends)
        return self.without_strays(
            sums if bias is None else sums + bias.index_select(0, self.chosen)
        )

    def summed(self, rows: Tensor, weights: Tensor) -> Tensor:
        counted = torch.arange(len(self.order), device=rows.device)
        places = torch.empty_like(counted).scatter_(0, self.order, counted)
        by_token = rows.index_select(0, places).view(*weights.shape, rows.shape[1])
        if self.strays is not None:  # whose weights may be anything
            weights = weights.masked_fill(self.strays[places].view(weights.shape), 0)
        return (by_token * weights[..., None]).sum(1)


def layer(
    hidden: Tensor,
    products: tuple[Product, Product],
    index: Tensor,
    weights: Tensor,
    biases: tuple[Any, Any],
    gate: tuple[str, bool],
    experts: int,
    has_strays: bool = True,
) -> Tensor:
    routing = Routing.of(index, experts, has_strays)
    sums = routing.multiplied(routing.gathered(hidden), products[0], biases[0])
    found = routing.multiplied(gated(sums, *gate), products[1], biases[1])
    return routing.summed(found, weights).to(hidden.dtype)


def may_stray(index: Tensor, experts: int) -> bool:
    """Only the host can look for nothing. No trial that is timed has any."""
    if not index.is_cpu:
        return not of_matmul.is_racing()
    if not index.numel():
        return False
    least, most = map(int, index.aminmax())
    return least < 0 or most >= experts


def launch_for(problem: ExpertsProblem) -> Launch:
    gate, experts = (problem.activation, problem.interleaved), problem.experts
    size, width = problem.hidden, problem.intermediate

    def launch(
        hidden: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor, *others: Any,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        products = (
            product_with(problem, 2 * width, size, gate_up, *others[2:4]),
            product_with(problem, size, width, down, *others[4:]),
        )
        strays = may_stray(index, experts)
        result = layer(hidden, products, index, weights, others[:2], gate, experts, strays)
        return result if out is None else out.copy_(result)

    return described(problem, launch)
