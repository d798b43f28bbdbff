"""Torch's own call, which each operation's `vendor` module makes, and what those share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from cubek.core.operation import part
from cubek.core.problem import GemmProblem
from cubek.kernels import torch_private
from cubek.kernels.launch import Launch
from cubek.lookup.table import Hit, Table

_Activation = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, _Activation] = {
    "none": lambda values: values,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}
IN_PLACE: dict[str, _Activation] = {
    "none": ACTIVATIONS["none"],
    "relu": torch.relu_,
    "gelu": torch_private.gelu_,
    "silu": torch_private.silu_,
}


class Vendor(Protocol):
    def launch_for(self, problem: Any) -> Launch:
        """Torch at its best."""

    def racing(self, precision: str) -> AbstractContextManager[None]:
        """Torch's settings while it is checked and timed."""

    def precision(self) -> str:
        """What torch's own setting now allows fp32 on a GPU."""

    def is_deterministic(self) -> bool:
        """Whether torch's own settings now bar sums that vary from run to run."""

    def advice(self, problem: Any, hit: Hit, table: Table, device: str) -> tuple[str, str] | None:
        """A topic and a warning, where torch is now set otherwise than in a GPU's race."""


def vendor_of(op: str) -> Vendor:
    vendor: Vendor = part(op, "vendor")
    return vendor


def vendor_for(problem: GemmProblem) -> Launch:
    return vendor_of(problem.op).launch_for(problem)


def race_settings(problem: GemmProblem) -> AbstractContextManager[None]:
    return vendor_of(problem.op).racing(problem.precision)
