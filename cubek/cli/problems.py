"""`cubek-tune problems`, and the workload that it and `sweep` are given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from cubek.cli import app, display
from cubek.cli.problem_options import (
    Typed,
    field_options,
    flag,
    typed_flags,
    typed_problems,
    typed_works,
)
from cubek.core.errors import InputError
from cubek.core.fields import parse_extent
from cubek.core.usage import Usage
from cubek.workloads.models.problems import parse_tokens
from cubek.workloads.reading import Reading
from cubek.workloads.sources import read_into, suite_files
from cubek.workloads.spelling import Values, check_options_apply
from cubek.workloads.work import Work, merge, ranges_of


@dataclass(frozen=True)
class Workload:
    works: list[Work]
    readings: list[Reading]
    captured_us: int | None  # the time of the programs, if all the work is from captures
    usages: list[Usage]  # of each suite and file


@app.with_groups(typed=typed_problems(many=True), options=field_options())
def read_workload(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE_OR_FILE]...",
            help="Suites; TOML or CSV sweep files; a model's config.json; files of TunableOp, "
            "AITER, MIOpenDriver or hipblaslt-bench.",
        ),
    ] = None,
    *,
    typed: Typed,
    options: Values,
    tokens: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COUNTS",
            help="For a config.json: the tokens in one pass, as 512, 1,16,64 or a range. "
            "Repeatable.",
            show_default="1..8192",
        ),
    ] = None,
    tp: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="For a config.json: tensor-parallel ranks.", show_default="1"
        ),
    ] = None,
) -> Workload:
    counts, ranks = parse_tokens(tokens or ()), 1 if tp is None else parse_extent("--tp", tp)
    readings = [Reading(source, options, counts, ranks) for source in sources or ()]
    works: list[Work] = []
    usages = []
    for reading in readings:
        works += (own := read_into(reading))
        # Many folders have a `shapes.toml` or a `config.json`.
        is_suite = reading.name.lower() in suite_files()
        name = reading.name.lower() if is_suite else str(Path(reading.name).absolute())
        usages.append(Usage.of(name, {x.problem: x.calls for x in own}, reading.captured_us))
        for remark in reading.remarks():
            display.note(f"{reading.name}: {remark}")
    if (tokens or tp) and not any(each.is_model for each in readings):
        raise InputError(
            "--tokens and --tp apply to a model's config.json, and none is named; remove them"
        )
    works += (work for each in typed for work in typed_works(*each, options))
    if not works:
        raise InputError(
            f"no problems given; name a suite ({', '.join(suite_files())}), a sweep file, "
            f"{typed_flags()}"
        )
    check_options_apply(options, works, flag)
    for product in filter(None, (work.problem.product for work in works)):
        product.require_possible()
    times = [each.captured_us for each in readings]
    captured_us = sum(times) if all(times) and not typed else None
    return Workload(merge(works), readings, captured_us, usages)


@app.with_groups(workload=read_workload)
def problems_command(workload: Workload, as_json: app.Json = False) -> None:
    """Show what suites and files are read as. Tunes nothing."""
    works = workload.works
    if as_json:
        display.print_json(
            {
                "problems": [work.problem.to_json() for work in works],
                "calls": [work.calls for work in works],
                "labels": [work.labels for work in works],
                "ranges": [str(each) for each in ranges_of(works)],
                "skipped": [
                    {"file": reading.name, "reason": reason, "lines": sorted(set(lines))}
                    for reading in workload.readings
                    for reason, lines in reading.skipped.items()
                ],
            }
        )
    else:
        rows = (
            (x.problem, x.calls, f"{x.problem.operations / 1e9:,.3f}", ", ".join(x.labels))
            for x in works
        )
        display.print_table(("problem", ">calls", ">GFLOP", "labels"), rows)
    for each in ranges_of(works):
        display.note(
            f"a sweep starts {each} at these points, and adds more where the winner changes"
        )
