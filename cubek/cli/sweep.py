"""`cubek-tune sweep`."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from cubek.autotune.search.methods import Method, parse_method
from cubek.autotune.sweep.run import RESUMES, Report, sweep
from cubek.autotune.sweep.tuner import DEFAULT_TRIALS, Options, Outcome
from cubek.autotune.workers.local_executor import share_imports
from cubek.cli import app, display
from cubek.cli.problems import Workload, read_workload
from cubek.cli.progress import SweepProgress
from cubek.cli.sweep_devices import (
    SweepDevices,
    Timeouts,
    cluster_devices,
    local_devices,
    read_timeouts,
)
from cubek.core.codec import Json, encode
from cubek.core.errors import InputError
from cubek.core.hardware import Origin
from cubek.core.problem import GemmProblem
from cubek.core.usage import Usage
from cubek.kernels.discovery import find_devices
from cubek.ops.user.seal import require_own
from cubek.report.savings import Saving, savings
from cubek.workloads.lengths import unmet_lengths
from cubek.workloads.shards import parse_shard, shard
from cubek.workloads.toml_file import attachments_of
from cubek.workloads.work import Work, ranges_of


def read_search(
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
) -> Options:
    method = parse_method(search)
    if trials is None:
        trials = sys.maxsize if method == Method.EXHAUSTIVE else DEFAULT_TRIALS
    if trials < 1:
        raise InputError(f"--trials is {trials}; give 1 or more")
    return Options(
        trials=trials,
        budget_s=app.parse_duration("--budget", budget),
        no_vendor=no_vendor,
        allow_atomics=allow_atomics,
        all_strategies=all_strategies,
        retry_failed=retry_failed,
        method=method,
        seed=seed,
    )


@dataclass(frozen=True)
class Site:
    """Where a sweep runs, which share of the work it takes, and where it keeps the results."""

    device: str
    part: tuple[int, int] | None
    ray: str | None
    ray_wait_s: float
    timeouts: Timeouts
    db: str | None

    def share(self, works: list[Work]) -> list[Work]:
        if self.part and not (works := shard(works, *self.part)):
            part = "/".join(map(str, self.part))
            display.note(
                f"shard {part} is empty, as there are more shards than problems and ranges"
            )
        return works

    def devices(
        self, works: list[Work], folders: list[Path]
    ) -> AbstractContextManager[SweepDevices]:
        if self.ray is not None:
            return cluster_devices(
                self.ray, self.ray_wait_s, self.device, works, folders, self.timeouts
            )
        share_imports()
        found = find_devices(self.device, display.note)
        return nullcontext(local_devices(found, works, folders, self.timeouts))


@app.with_groups(timeouts=read_timeouts)
def read_site(
    *,
    device: app.DeviceName = "auto",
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
    timeouts: Timeouts,
    db: app.Db = None,
) -> Site:
    if ray_wait is not None and ray is None:
        raise InputError("--ray-wait applies to a cluster; name one with --ray, or remove it")
    wait_s = app.parse_duration("--ray-wait", ray_wait or "2m")
    return Site(device, None if part is None else parse_shard(part), ray, wait_s, timeouts, db)


def run_sweep(
    chosen: SweepDevices,
    options: Options,
    db: str | None,
    spare: Sequence[GemmProblem] = (),
    usages: Sequence[Usage] = (),
) -> Report:
    from cubek.db.store import Store

    calls = {work.problem: work.calls for work in chosen.works}
    store, problems, first = Store(db), list(calls), chosen.devices[0]
    for usage in usages:
        store.put_usage(usage)
    with SweepProgress(chosen.devices, problems, options.budget_s) as progress:
        if first.hardware.origin == Origin.SIMULATED:
            progress.note(f"{first.name} proves results; its times say nothing about a card")
        executors, ranges = chosen.executors(progress.note), ranges_of(chosen.works)
        report = sweep(
            problems, executors, store, options, progress, calls, ranges, chosen.skipped, spare
        )
        if not report.interrupted:
            progress.complete()
    return report


def finish(report: Report) -> None:
    """Ends the command with the status that the sweep has earned."""
    if report.interrupted:
        display.say(f"interrupted: {RESUMES}")
        raise typer.Exit(app.INTERRUPTED)
    if report.errors:
        raise typer.Exit(app.BAD_INPUT if report.out_of_memory else app.FAILED)


@app.with_groups(workload=read_workload, options=read_search, site=read_site)
def sweep_command(
    *,
    workload: Workload,
    options: Options,
    site: Site,
    trust_code: Annotated[
        bool,
        typer.Option("--trust-code", help="Run the kernels of a capture that is not your own."),
    ] = False,
    as_json: app.Json = False,
) -> None:
    """Tune problems and store the winners. Run it again to resume."""
    works = site.share(workload.works)
    files = [Path(each.name) for each in workload.readings]
    folders = [attachments_of(file) for file in files if file.suffix.lower() == ".toml"]
    if not trust_code:
        require_own(folders, [work.problem for work in works])
    with site.devices(works, folders) as chosen:
        # With the vendor barred, a winner is lent to any length.
        follows = workload.captured_us and not options.no_vendor
        spare = unmet_lengths(works) if follows else []
        report = run_sweep(chosen, options, site.db, spare, workload.usages)
    # A model with two toolchains has two results for a problem, and saves its time only once.
    results = {(done.result.device, done.result.problem): done.result for done in report.outcomes}
    _show(report, savings(results.values(), works, workload.captured_us), as_json)
    finish(report)


def _software(outcome: Outcome) -> str:
    return f"{outcome.result.toolchain.compiler}, torch {outcome.result.toolchain.torch}"


def report_document(report: Report) -> Json:
    results = [
        display.result_document(outcome.result)
        | {"new_trials": outcome.new_trials, "toolchain": encode(outcome.result.toolchain)}
        for outcome in report.outcomes
    ]
    return {"results": results, "errors": report.errors, "interrupted": report.interrupted}


def _show(report: Report, saved: list[Saving], as_json: bool) -> None:
    if as_json:
        display.print_json(report_document(report) | {"savings": [x.to_json() for x in saved]})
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
