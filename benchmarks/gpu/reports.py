"""What a GPU benchmark leaves for `all.py` to read: a folder, figures and an exit code."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cubek.core.codec import Json, decode, digest
from cubek.kernels.device import Device

UNFINISHED = 75  # the exit code when time ran out: sysexits' "try again"

Rows = Mapping[str, Json]


def work_folder(results: Path, device: Device) -> Path:
    """Another card or toolchain has another, so it starts afresh and overwrites nothing."""
    return results.resolve() / "work" / f"{device.hardware.id}-{digest(device.toolchain())[:8]}"


def read(path: Path) -> Json:
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}


@dataclass(frozen=True, kw_only=True)
class Figure:
    """A speed over a peer's, where more is better; or seconds, where fewer are."""

    name: str
    value: float
    rows: int
    target: float | None = None
    in_seconds: bool = False
    worst: tuple[str, ...] = ()  # the rows that miss the target, or else the worst; worst first
    worst_value: float | None = None

    @classmethod
    def geomean(
        cls, name: str, values: Mapping[str, float], target: float | None, in_seconds: bool = False
    ) -> "Figure":
        ranked = sorted(values, key=values.__getitem__, reverse=in_seconds)
        short = [row for row in ranked if _misses(values[row], target, in_seconds)]
        return cls(
            name=name,
            value=statistics.geometric_mean(values.values()),
            rows=len(values),
            target=target,
            in_seconds=in_seconds,
            worst=tuple(short or ranked[:1]),
            worst_value=values[ranked[0]],
        )

    @property
    def missed(self) -> bool:
        return _misses(self.value, self.target, self.in_seconds)

    def shown(self, value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:,.1f} s" if self.in_seconds else f"{value:.3f}x"

    @property
    def worst_row(self) -> str:
        return f"{self.shown(self.worst_value)} at {self.worst[0]}" if self.worst else ""

    def __str__(self) -> str:
        target = f" (target: {self.shown(self.target)})" if self.target else ""
        worst = f"; worst {self.worst_row}" if self.worst else ""
        return f"{self.name}: {self.shown(self.value)}{target}{worst}"


def _misses(value: float, target: float | None, in_seconds: bool) -> bool:
    return target is not None and (value > target if in_seconds else value < target)


def speeds(targets: Mapping[tuple[str, str], float | None], rows: Rows) -> list[Figure]:
    """For each pair of our side and the peer's that has a row. Above 1x, ours is faster."""
    figures = []
    for (ours, peer), target in targets.items():
        times = {name: row["us"] for name, row in rows.items() if ours in row["us"]}
        if found := {name: us[peer] / us[ours] for name, us in times.items()}:
            figures.append(Figure.geomean(f"{ours} over {peer}", found, target))
    return figures


def figures_of(report: Json) -> list[Figure]:
    return [decode(Figure, each) for each in report.get("figures", ())]


def short_rows(report: Json) -> list[str]:
    """The rows that hold a figure under its target. None, once every target is met."""
    missed = (figure for figure in figures_of(report) if figure.missed)
    return list(dict.fromkeys(row for figure in missed for row in figure.worst))
