"""Whole models on the CPU under `cubek.tune`, beside eager torch, Inductor and ONNX Runtime.

    pip install transformers onnx onnxruntime
    python -m benchmarks.models.whole [JOB]... [--sides SIDE...] [--budget 3m] [--work FOLDER]

All sides take turns in one process, on other requests than those tuned on, and must give eager's
outputs. FOLDER keeps the ONNX files, a store for each job and the times, so a later run tunes only
for a larger budget, and its targets count the jobs of earlier runs.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._inductor import config as inductor_config

import cubek
from benchmarks.models.jobs import JOBS, Job, Request
from cubek.autotune.measure import sampling
from cubek.cli.display import print_table, say
from cubek.runtime.intercept import everywhere
from cubek.runtime.sources.store import default_table
from cubek.tuning.outputs import difference, leaves

# Besides eager. `both` is an optimized model under torch's default back end, with freezing.
SIDES = ("inductor", "onnx", "tuned", "both", "optimize", "exec")
UNCOMPILED = ("optimize", "exec")
MOST_ERROR = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # as `cubek.tune` measures it

Figures = dict[str, Any]  # of one job: each side's `times` by round, and the `stated` speed-ups


class Side(NamedTuple):
    answer: Callable[[Request], Any]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext


@contextmanager
def as_under_exec(table: cubek.Table) -> Iterator[None]:
    everywhere.serve(table)
    try:
        yield
    finally:
        everywhere.serve(cubek.Table())


def onnx_side(job: Job, folder: Path) -> Side:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its threads would spin on into the next side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(job.exported(folder), options)
    return Side(lambda request: session.run(None, {k: v.numpy() for k, v in request.items()})[0])


def inductor_side(job: Job, model: Any, requests: list[Request]) -> Side:
    frozen = partial(inductor_config.patch, freezing=True)
    side = Side(partial(job.answer, torch.compile(model)), frozen)
    with frozen():
        for request in requests:
            side.answer(request)
    return side


def make_sides(
    job: Job, tuned_on: list[Request], given: argparse.Namespace
) -> tuple[dict[str, Side], dict[str, float]]:
    """Each has a model of its own, as it loads. Also the speed-ups that `tune` stated."""
    wanted = [side for side in given.sides if side in UNCOMPILED or not job.generates]
    sides = {"eager": Side(partial(job.answer, job.load()))}
    stated: dict[str, float] = {}
    if "inductor" in wanted:
        sides["inductor"] = inductor_side(job, job.load(), tuned_on)
    if "onnx" in wanted:
        sides["onnx"] = onnx_side(job, given.work)
    if set(wanted) & set(UNCOMPILED):
        tuned = cubek.tune(job.load(), job.examples(tuned_on), given.plain_budget or given.budget)
        if "optimize" in wanted:  # whether or not `tune` would keep it
            sides["optimize"] = Side(partial(job.answer, cubek.optimize(tuned.model)))
            stated |= {} if tuned.undone else {"optimize": tuned.speedup}
    if {"tuned", "both"} & set(wanted):
        tuned = cubek.tune(job.load(), tuned_on, given.budget, freeze=True, compile=True)
        sides["tuned"], stated["tuned"] = Side(partial(job.answer, tuned.model)), tuned.speedup
    if "both" in wanted:
        sides["both"] = inductor_side(job, cubek.optimize(job.load()), tuned_on)
    if "exec" in wanted:
        sides["exec"] = Side(
            partial(job.answer, job.load()), partial(as_under_exec, default_table())
        )
    return sides, stated


def sample_us(side: Side, bursts: Iterator[list[Request]]) -> float:
    """The second of two runs: switching `exec` on makes every side plan its calls again."""
    requests = next(bursts)
    with side.setting():
        for _ in range(2):
            start = time.perf_counter()
            for request in requests:
                side.answer(request)
        return (time.perf_counter() - start) * 1e6 / len(requests)


@torch.no_grad()
def measure(name: str, given: argparse.Namespace) -> Figures:
    job, start = JOBS[name], time.perf_counter()
    os.environ["CUBEK_DB"] = str(given.work / f"{name}.db")
    torch.compiler.reset()
    tuned_on, requests = job.requests()
    sides, stated = make_sides(job, tuned_on, given)
    answers = {}
    for label, side in sides.items():
        cubek.stats(reset=True)
        with side.setting():
            answers[label] = [leaves(side.answer(request)) for request in requests]
        error = difference(answers[label], answers["eager"]).error
        say(f"{name}, {label}: outputs differ by {error:.1e}; {cubek.stats().summary}")
        if not error <= MOST_ERROR[torch.bfloat16 if job.generates else torch.float32]:
            raise SystemExit(f"{name}: {label} gives other outputs than eager")
    bursts = [requests[at : at + job.burst] for at in range(0, len(requests), job.burst)]
    rows, deadline = [], time.perf_counter() + given.seconds
    for row in sampling.rounds(
        [partial(sample_us, each, cycle(bursts)) for each in sides.values()]
    ):
        rows.append(row)
        if time.perf_counter() > deadline:
            break
    times = zip(*rows, strict=True)
    say(f"{name} took {time.perf_counter() - start:.0f} s, with {len(rows)} rounds")
    return {"times": dict(zip(sides, times, strict=True)), "stated": stated}


def speed(figures: Figures, side: str, *rivals: str) -> float | None:
    """Over the fastest of `rivals`, paired by round. None where one of them did not run."""
    times = figures["times"]
    if not times.keys() >= {side, *rivals}:
        return None
    rounds = (zip(times[rival], times[side], strict=True) for rival in rivals)
    return float(min(statistics.median(a / b for a, b in pairs) for pairs in rounds))


def targets(jobs: dict[str, Figures]) -> Iterator[list[str]]:
    def speeds(names: Any, side: str, *rivals: str) -> dict[str, float]:
        found = {name: speed(jobs[name], side, *rivals) for name in names if name in jobs}
        return {name: each for name, each in found.items() if each}

    def row(what: str, ratios: dict[str, float], figure: Any, target: float) -> list[str]:
        value, each = figure(ratios.values()), (f"{k} {v:.2f}" for k, v in ratios.items())
        verdict = "met" if value >= target else "MISSED"
        return [what, f"{value:.2f}x", f"{target:.2f}x", verdict, ", ".join(each)]

    if ratios := speeds(JOBS, "tuned", "eager", "inductor"):
        yield row("tuned over eager and Inductor, geomean", ratios, statistics.geometric_mean, 1.1)
        yield row("tuned over eager and Inductor, worst", ratios, min, 1.0)
    if ratios := speeds(("resnet", "vit", "mixed"), "tuned", "onnx"):
        yield row("tuned over ONNX Runtime, geomean", ratios, statistics.geometric_mean, 1.0)
    if ratios := speeds(JOBS, "both", "inductor"):
        yield row("both over Inductor, worst", ratios, min, 0.98)
    for side in UNCOMPILED:
        if ratios := speeds(JOBS, side, "eager"):
            yield row(f"{side} over eager, worst", ratios, min, 0.98)
    if offs := {
        f"{name} {side}": stated / speeds([name], side, "eager")[name] - 1
        for name, figures in jobs.items()
        for side, stated in figures["stated"].items()
    }:
        worst, each = max(map(abs, offs.values())), (f"{k} {v:+.0%}" for k, v in offs.items())
        verdict = "met" if worst <= 0.1 else "MISSED"
        yield ["stated speed-up off by, worst", f"{worst:.0%}", "10%", verdict, ", ".join(each)]


def report(jobs: dict[str, Figures]) -> None:
    def row(name: str, figures: Figures) -> list[object]:
        speeds = (speed(figures, side, "eager") for side in SIDES)
        eager_ms = statistics.median(figures["times"]["eager"]) / 1e3
        return [name, f"{eager_ms:.1f}", *(each and f"{each:.2f}x" for each in speeds)]

    title = f"\nspeed over eager; {torch.get_num_threads()} threads; torch {torch.__version__}"
    headers = ("job", ">eager ms", *(f">{side}" for side in SIDES))
    print_table(headers, (row(*job) for job in jobs.items()), title)
    print()
    print_table(("figure", ">found", ">target", "verdict", "by job"), targets(jobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--budget", default="2m", help="for each call of cubek.tune")
    parser.add_argument("--plain-budget", help="another for the one that optimize and exec share")
    parser.add_argument("--seconds", type=float, default=90, help="of timing, for each job")
    parser.add_argument("--work", type=Path, metavar="FOLDER", help="in place of a scratch one")
    given = parser.parse_args()
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}; choose from {', '.join(JOBS)}")
    with tempfile.TemporaryDirectory() as scratch:
        given.work = (given.work or Path(scratch)).absolute()
        given.work.mkdir(parents=True, exist_ok=True)
        files = {name: given.work / f"{name}.json" for name in JOBS}
        for name in given.jobs:
            files[name].write_text(json.dumps(measure(name, given)))
            report({k: json.loads(file.read_text()) for k, file in files.items() if file.exists()})


if __name__ == "__main__":
    main()
