"""The page that a run ends with: each figure beside its target, command, card and versions."""

import platform
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.cases import is_real
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.reports import Figure, figures_of, read
from benchmarks.gpu.stages import Benchmark, Ending, FurtherRound, Stage
from cubek.core.codec import Json
from cubek.kernels.device import Device

REHEARSAL = "**This was a rehearsal on tiny shapes, with no card. Its times mean nothing.**"

_MOST_LISTED = 20


@dataclass(frozen=True)
class Findings:
    """What the store adds to the stages' reports."""

    wrong_trials: list[str]
    entries: int
    contended: int
    table: Path
    trials: Path


def wrong_results(stages: Sequence[Stage], findings: Findings) -> list[str]:
    found = [line for stage in stages for line in stage.wrong_results()]
    return list(dict.fromkeys(found + findings.wrong_trials))


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (headers, ["---"] * len(headers), *rows)
    cells = ((_one_line(cell).replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _bullets(lines: Sequence[str]) -> str:
    more = [f"And {len(lines) - _MOST_LISTED} more."] * (len(lines) > _MOST_LISTED)
    return "\n".join(f"- {_one_line(line)}" for line in (*lines[:_MOST_LISTED], *more))


def _command(stage: Stage) -> str:
    return f"`python -m {shlex.join(stage.command)}`"


def _versions(device: Device, cores: int) -> str:
    import torch

    hardware, toolchain = device.hardware, device.toolchain()
    platform_name = (
        f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    )
    return (
        f"The card is {hardware.name} (`{hardware.id}`), with driver {device.driver or 'unknown'} "
        f"and {cores} cores. The software is torch {toolchain.torch} for {platform_name}, "
        f"{toolchain.compiler}, Python {platform.python_version()} and our kernels "
        f"`{toolchain.source}`."
    )


def _verdict(figure: Figure, report: Json) -> str:
    if figure.target is None:
        return ""
    if report["rehearsal"]:
        return "meaningless"
    return ("**missed**" if figure.missed else "met") + " so far" * (not report["complete"])


def _figures(stages: Sequence[Benchmark]) -> str:
    rows: list[Sequence[object]] = []
    for stage in stages:
        report = read(stage.report)
        rows += [
            (
                f"{stage.title}: {figure.name}",
                figure.shown(figure.value),
                figure.shown(figure.target),
                _verdict(figure, report),
                figure.rows,
                figure.worst_row,
                _command(stage),
            )
            for figure in figures_of(report)
        ] or [(stage.title, "not measured", "", "", 0, "", _command(stage))]
    return _table(("Figure", "Value", "Target", "Verdict", "Rows", "Worst row", "Command"), rows)


def _races(stage: Benchmark) -> list[str]:
    """Row by row, for the benchmarks that race single problems."""
    report = read(stage.report)
    rows = {name: row for name, row in report.get("rows", {}).items() if "own" in row}
    if not rows:
        return []
    sides = list(next(iter(rows.values()))["us"])
    lines = (
        (name, row["trials"], *(f"{row['us'][side]:,.1f}" for side in sides), row["own"])
        for name, row in sorted(rows.items(), key=lambda e: e[1]["us"]["torch"] / e[1]["us"]["own"])
    )
    headers = ("Problem", "Trials", *(f"{side}, us" for side in sides), "Our best kernel")
    return [f"## {stage.title}", _table(headers, lines)]


def _shipping(device: Device, findings: Findings, is_sound: bool) -> list[str]:
    if not findings.entries:
        return ["Nothing is tuned yet."]
    text = f"`{findings.table.name}` has {findings.entries} entries. "
    if findings.contended:
        text += f"Another process used the card in {findings.contended} of their races. "
    if not is_real(device):
        text += "It is a rehearsal's, so do not ship it."
    elif is_sound:
        text += "To ship it, copy it to `cubek/tables/`."
    else:
        text += "**Do not ship it** until the check has passed and no result is wrong."
    return [
        text,
        f"`python -m benchmarks.replay.estimate --trials {findings.trials}` replays the trials.",
    ]


def page(
    device: Device, cores: int, stages: Sequence[Stage], journal: Journal, findings: Findings
) -> str:
    benchmarks = [s for s in stages if isinstance(s, Benchmark) and not isinstance(s, FurtherRound)]
    checked = all(journal.ending(s) == Ending.DONE for s in stages if not isinstance(s, Benchmark))
    parts = [f"# GPU figures: {device.hardware.name}", *[REHEARSAL] * (not is_real(device))]
    if wrong := wrong_results(stages, findings):
        parts += ["## WRONG RESULTS", _bullets(wrong)]
    parts += [
        _versions(device, cores),
        "## Figures",
        'A speed is a geomean over rows, and above 1x ours is faster. "Own" is our best kernel, '
        'and "served" is what a program gets, which may be torch.',
        _figures(benchmarks),
        "## The card's table",
        *_shipping(device, findings, checked and not wrong),
        "## Stages",
    ]
    entries = {stage.name: journal.entries.get(stage.name) for stage in stages}
    rows = (
        (name, each.ending, f"{each.seconds:.0f}", each.reason)
        if each
        else (name, "not run", "", "")
        for name, each in entries.items()
    )
    parts.append(_table(("Stage", "Ending", "Seconds", "Reason"), rows))
    for stage in stages:
        if journal.ending(stage) == Ending.FAILED:
            parts += [f"### {stage.name} failed", f"Its log is `{journal.log(stage)}`."]
            parts += [_bullets(faults)] if (faults := stage.faults()) else []
    parts += [part for stage in benchmarks for part in _races(stage)]
    return "\n\n".join(parts) + "\n"
