"""What `tune` found: how it is shown, and kept for the next process."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.nn import Module

from cubek.cli import display
from cubek.core.codec import decode, digest, encode, text_digest
from cubek.core.files import INTERNAL, write_output
from cubek.core.folders import cache_folder
from cubek.core.problem import Problem
from cubek.core.wording import with_its_like
from cubek.kernels.device import Device
from cubek.lookup.table import Table
from cubek.tuning.layers import Calls, Layer

_SHOWN_LAYERS, _NAME_WIDTH = 30, 32


def _ms(time_us: float) -> str:
    return f"{time_us / 1e3:,.{1 if time_us >= 1e4 else 3}f}"


@dataclass(frozen=True)
class Tuned:
    """Times are for one run of all the examples. They and `error` are those of `model`."""

    model: Any = field(repr=False)
    before_us: float
    after_us: float
    error: float
    table: Table
    layers: tuple[Layer, ...] = field(default=(), repr=False)
    undone: str = ""  # why the model is left as it was, if it is

    @property
    def speedup(self) -> float:
        return self.before_us / self.after_us

    def __str__(self) -> str:
        if self.undone:
            return f"the model is left as it was, at {_ms(self.before_us)} ms: {self.undone}"
        return (
            f"{self.speedup:.2f}x as fast: {_ms(self.before_us)} ms before and "
            f"{_ms(self.after_us)} ms after; outputs differ by {self.error:.1e}"
        )


def _row(layer: Layer) -> list[object]:
    first, *others = layer.names or ["-"]
    if len(first) > _NAME_WIDTH:
        first = "..." + first[-_NAME_WIDTH:].split(".", 1)[-1]
    times = (layer.before_us, layer.after_us)
    return [
        with_its_like(first, len(others)),
        layer.problem,
        f"{layer.calls:,}",
        layer.served_by,
        *("~" * layer.is_estimate + _ms(each) if each else None for each in times),
        f"{layer.before_us / layer.after_us:.2f}x" if layer.after_us else None,
    ]


def show(tuned: Tuned) -> None:
    if shown := tuned.layers[:_SHOWN_LAYERS]:
        headers = ("layer", "problem", ">calls", "served by", ">before ms", ">after ms", ">speed")
        display.print_table(headers, map(_row, shown))
    if more := len(tuned.layers) - len(shown):
        print(f"{more} smaller layers are in the result's `layers`")
    if any(layer.is_estimate and layer.before_us for layer in shown):
        print("~ is from the layer's races, and was not timed inside the model")
    print(tuned, flush=True)


@dataclass(frozen=True)
class Verdict:
    """It holds for as long as the table has the same `winners` for its `problems`."""

    budget_s: float
    problems: tuple[Problem, ...]
    winners: str
    before_us: float
    after_us: float
    layers: tuple[Layer, ...]
    undone: str


def winners_in(table: Table, device: Device, problems: Iterable[Problem]) -> str:
    hits = (table.lookup(problem, device.hardware.id) for problem in problems)
    return text_digest(" ".join(f"{hit.match} {hit.blueprint.key}" for hit in hits))


def verdict_file(model: Module, device: Device, calls: Calls, *settings: object) -> Path:
    kinds = [(name, type(each).__qualname__, each.training) for name, each in model.named_modules()]
    seen = [(digest(problem), count) for problem, count in calls.items()]
    subject = kinds, seen, device.hardware.id, digest(device.toolchain()), settings
    return cache_folder() / "models" / f"{text_digest(json.dumps(subject))}.json"


def recall(file: Path) -> Verdict | None:
    with suppress(OSError, ValueError, RecursionError):  # the model is then tuned again
        found = decode(Verdict, json.loads(file.read_bytes()))
        return found if min(found.before_us, found.after_us) > 0 else None
    return None


def keep(file: Path, verdict: Verdict) -> None:
    file.parent.mkdir(exist_ok=True)
    write_output(file, INTERNAL, json.dumps(encode(verdict)))
