"""`cubek-tune sweep` and `cubek-tune problems`."""

import sys
from collections import Counter
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from cubek.autotune.search.methods import Method, parse_method
from cubek.autotune.sweep.run import RESUMES, Report, sweep
from cubek.autotune.sweep.tuner import DEFAULT_TRIALS, Options, Outcome
from cubek.autotune.workers.build_pool import COMPILE_TIMEOUT_S
from cubek.autotune.workers.local_executor import RUN_TIMEOUT_S, share_imports
from cubek.cli import app, display
from cubek.cli.problem_options import (
    SYNTAX,
    Fields,
    check_options_apply,
    takes_problem_options,
    typed_works,
)
from cubek.cli.progress import SweepProgress
from cubek.cli.savings import Saving, captured_us, savings
from cubek.cli.sweep_devices import cluster_devices, local_devices
from cubek.core.codec import encode
from cubek.core.errors import InputError
from cubek.core.fields import parse_extent
from cubek.core.hardware import Origin
from cubek.kernels.discovery import find_devices
from cubek.ops.user.seal import require_own
from cubek.workloads.models.deriving import parse_tokens
from cubek.workloads.ranges import ShapeRange
from cubek.workloads.reading import Deployment, Reading
from cubek.workloads.shards import parse_shard, shard
from cubek.workloads.sources import read_into, suite_names
from cubek.workloads.work import Work, merge
from cubek.workloads.writing import attachments_of

_NO_MODEL = "--tokens and --tp apply to a model's config.json, and none is named; remove them"

Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SUITE_OR_FILE]...",
        help="Suites; TOML or CSV sweep files; a model's config.json; files of TunableOp, AITER, "
        "MIOpenDriver or hipblaslt-bench.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MxNxK", help=f"{SYNTAX['matmul']} A size may be a range: 1..8192. Repeatable."
    ),
]
Specs = Annotated[
    list[str] | None, typer.Option(metavar="SPEC", help=f"{SYNTAX['conv']} Repeatable.")
]
Tokens = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COUNTS",
        help="For a config.json: the tokens in one pass, as 512, 1,16,64 or a range. Repeatable.",
        show_default="1..8192",
    ),
]
Ranks = Annotated[
    int | None,
    typer.Option(metavar="N", help="For a config.json: tensor-parallel ranks.", show_default="1"),
]


def _readings(sources: Sources, fields: Fields, tokens: Tokens, tp: Ranks) -> list[Reading]:
    deployment = Deployment(
        parse_tokens(tokens) if tokens else None, None if tp is None else parse_extent("--tp", tp)
    )
    readings = [Reading(fields, deployment, source) for source in sources or ()]
    if not readings and deployment != Deployment():
        raise InputError(_NO_MODEL)
    return readings


def _read(readings: list[Reading], shapes: Shapes, specs: Specs, fields: Fields) -> list[Work]:
    if not (readings or shapes or specs):
        raise InputError(
            f"no problems given; name a suite ({', '.join(suite_names())}), a sweep file, "
            "--matmul MxNxK or --conv SPEC"
        )
    works: list[Work] = []
    for reading in readings:
        works += read_into(reading)
        for remark in reading.remarks():
            display.note(f"{reading.name}: {remark}")
    if readings and all(each.deployment != Deployment() and not each.is_model for each in readings):
        raise InputError(_NO_MODEL)
    for op, texts in (("matmul", shapes), ("conv", specs)):
        works += (work for text in texts or () for work in typed_works(op, text, fields))
    check_options_apply(fields, works)
    return merge(works)


def _ranges(works: list[Work]) -> list[ShapeRange]:
    return list(dict.fromkeys(each for work in works for each in work.ranges))


@takes_problem_options()
def problems_command(
    sources: Sources = None,
    matmul: Shapes = None,
    conv: Specs = None,
    *,
    fields: Fields,
    tokens: Tokens = None,
    tp: Ranks = None,
    as_json: app.Json = False,
) -> None:
    """Show what suites and files are read as. Tunes nothing."""
    readings = _readings(sources, fields, tokens, tp)
    works = _read(readings, matmul, conv, fields)
    if as_json:
        display.print_json(
            {
                "problems": [work.problem.to_json() for work in works],
                "calls": [work.calls for work in works],
                "labels": [work.labels for work in works],
                "ranges": [str(each) for each in _ranges(works)],
                "skipped": [
                    {"file": reading.name, "reason": reason, "lines": sorted(set(lines))}
                    for reading in readings
                    for reason, lines in reading.skipped.items()
                ],
            }
        )
    else:
        rows = (
            (
                work.problem,
                work.calls,
                f"{work.problem.operations / 1e9:,.3f}",
                ", ".join(work.labels),
            )
            for work in works
        )
        display.print_table(("problem", ">calls", ">GFLOP", "labels"), rows)
    for each in _ranges(works):
        display.note(
            f"a sweep starts {each} at these points, and adds more where the winner changes"
        )


@takes_problem_options()
def sweep_command(
    sources: Sources = None,
    matmul: Shapes = None,
    conv: Specs = None,
    *,
    fields: Fields,
    tokens: Tokens = None,
    tp: Ranks = None,
    device: app.DeviceName = "auto",
    trials: Annotated[
        int | None,
        typer.Option(
            help="In all for each problem, stored and failed ones included.",
            show_default=f"{DEFAULT_TRIALS}, or all if the search is exhaustive",
        ),
    ] = None,
    search: Annotated[
        str, typer.Option(metavar="METHOD", help="model, random or exhaustive.")
    ] = Method.MODEL.value,
    seed: Annotated[int, typer.Option(help="For the search's choices.")] = 0,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="End in about this, as in 10m, and spend it where most is to gain."
        ),
    ] = None,
    part: Annotated[
        str | None,
        typer.Option("--shard", metavar="I/N", help="Tune only share I of N, to merge later."),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Use every device of this Ray cluster: HOST:PORT or auto."
        ),
    ] = None,
    ray_wait: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="For a cluster's lost node to come back.", show_default="2m"
        ),
    ] = None,
    no_vendor: Annotated[
        bool, typer.Option("--no-vendor", help="Time torch, but bar it from winning.")
    ] = False,
    allow_atomics: app.Atomics = False,
    all_strategies: Annotated[
        bool,
        typer.Option("--all-strategies", help="Also try each strategy's best, beyond --trials."),
    ] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try timeouts, crashes and compile errors again.")
    ] = False,
    trust_code: Annotated[
        bool,
        typer.Option("--trust-code", help="Run the kernels of a capture that is not your own."),
    ] = False,
    compile_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="For one candidate.")
    ] = f"{COMPILE_TIMEOUT_S:.0f}s",
    run_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="For one candidate; large problems get more.")
    ] = f"{RUN_TIMEOUT_S:.0f}s",
    db: app.Db = None,
    as_json: app.Json = False,
) -> None:
    """Tune problems and store the winners. Run it again to resume."""
    from cubek.db.store import Store

    works = _read(_readings(sources, fields, tokens, tp), matmul, conv, fields)
    method = parse_method(search)
    if trials is None:
        trials = sys.maxsize if method == Method.EXHAUSTIVE else DEFAULT_TRIALS
    if trials < 1:
        raise InputError(f"--trials is {trials}; give 1 or more")
    options = Options(
        trials=trials,
        budget_s=app.parse_duration("--budget", budget),
        no_vendor=no_vendor,
        allow_atomics=allow_atomics,
        all_strategies=all_strategies,
        retry_failed=retry_failed,
        method=method,
        seed=seed,
    )
    compile_s = app.parse_duration("--compile-timeout", compile_timeout)
    run_s = app.parse_duration("--run-timeout", run_timeout)
    if ray_wait is not None and ray is None:
        raise InputError("--ray-wait applies to a cluster; name one with --ray, or remove it")
    wait_s = app.parse_duration("--ray-wait", ray_wait or "2m")
    if part is not None and not (works := shard(works, *parse_shard(part))):
        display.note(f"shard {part} is empty, as there are more shards than problems and ranges")
    files = [Path(source) for source in sources or () if source.lower().endswith(".toml")]
    folders = [attachments_of(file) for file in files]
    if not trust_code:
        require_own(folders, [work.problem for work in works])
    with ExitStack() as stack:
        if ray is None:
            share_imports()
            chosen = local_devices(
                find_devices(device, display.note), works, folders, compile_s, run_s
            )
        else:
            chosen = stack.enter_context(
                cluster_devices(ray, wait_s, device, works, folders, compile_s, run_s)
            )
        store, problems, first = Store(db), list(chosen.calls), chosen.devices[0]
        with SweepProgress(chosen.devices, problems, options.budget_s) as progress:
            if first.hardware.origin == Origin.SIMULATED:
                progress.note(f"{first.name} proves results; its times say nothing about a card")
            executors, ranges = chosen.executors(progress.note), _ranges(works)
            report = sweep(
                problems, executors, store, options, progress, chosen.calls, ranges, chosen.skipped
            )
            if not report.interrupted:
                progress.complete()
    program_us = None if matmul or conv else captured_us(sources or ())
    # A model with two toolchains has two results for a problem, and saves its time only once.
    results = {(done.result.device, done.result.problem): done.result for done in report.outcomes}
    saved = savings(results.values(), works, program_us)
    _show(report, saved, as_json)
    if report.interrupted:
        display.say(f"interrupted: {RESUMES}")
        raise typer.Exit(app.INTERRUPTED)
    if report.errors:
        raise typer.Exit(app.BAD_INPUT if report.out_of_memory else app.FAILED)


def _software(outcome: Outcome) -> str:
    return f"{outcome.result.toolchain.compiler}, torch {outcome.result.toolchain.torch}"


def _show(report: Report, saved: list[Saving], as_json: bool) -> None:
    if as_json:
        results = [
            display.result_document(outcome.result)
            | {"new_trials": outcome.new_trials, "toolchain": encode(outcome.result.toolchain)}
            for outcome in report.outcomes
        ]
        display.print_json(
            {
                "results": results,
                "savings": [saving.to_json() for saving in saved],
                "errors": report.errors,
                "interrupted": report.interrupted,
            }
        )
    else:
        kinds = {(done.result.device, _software(done)) for done in report.outcomes}
        models = Counter(device for device, _ in kinds)
        for (device, software), outcomes in groupby(
            report.outcomes, lambda done: (done.result.device, _software(done))
        ):
            title = f"{device} ({software})" if models[device] > 1 else device
            rows = ([*display.result_row(done.result), done.new_trials] for done in outcomes)
            display.print_table((*display.RESULT_HEADERS, ">new"), rows, title=title)
    for caveat in display.caveats([outcome.result for outcome in report.outcomes]):
        display.note(caveat)
    for saving in saved:
        if saving.is_of_a_program:
            display.say(str(saving))
    for error in report.errors:
        display.say(f"error: {error}")
