"""Tuning many problems on many devices. Each model and toolchain tunes every problem once."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field

from cubek.autotune.interfaces import Executor, OutOfMemoryError, Sink, StoppedError
from cubek.autotune.sweep.campaign import Campaign
from cubek.autotune.sweep.tuner import Observer, Options, Outcome
from cubek.autotune.workers.lanes import in_lanes
from cubek.core.problem import GemmProblem, Problem
from cubek.core.toolchain import Toolchain
from cubek.workloads.ranges import Gap, ShapeRange

RESUMES = "what was measured is stored, and the same command resumes"


@dataclass
class Report:
    outcomes: list[Outcome] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # of problems, and of stranded models
    out_of_memory: bool = False  # some of those did not fit
    interrupted: bool = False


def sweep(
    problems: Sequence[Problem],
    executors: Sequence[Executor],
    sink: Sink,
    options: Options,
    observer: Observer | None = None,
    calls: Mapping[Problem, int] | None = None,
    ranges: Iterable[ShapeRange] = (),
    skipped: Mapping[str, Collection[Problem]] | None = None,
    spare: Sequence[GemmProblem] = (),
) -> Report:
    """Run to the end or to Ctrl-C, and close the executors. The sink has all that was measured.

    `calls` steers a budget. `problems` holds the first problems of each of `ranges`.
    `skipped` gives the problems that a device id goes without. `spare` ones are raced last
    and briefly, so that a lookup has something to go by there.
    """
    observer, report, executors = observer or Observer(), Report(), in_lanes(executors)
    counts = {problem: (calls or {}).get(problem, 1) for problem in problems}
    gaps = [gap for each in ranges for gap in each.gaps()]
    models: dict[tuple[str, Toolchain], list[Executor]] = defaultdict(list)
    campaigns, running = [], []
    with ThreadPoolExecutor(2 * len(executors), thread_name_prefix="cubek-device") as threads:
        try:
            for executor in executors:
                sink.add_device(executor.device.hardware)
                for note in executor.device.notes():
                    observer.note(note)
                models[executor.device.hardware.id, executor.device.toolchain()].append(executor)
            for (model, _), cards in models.items():
                without = (skipped or {}).get(model, ())
                own = {problem: n for problem, n in counts.items() if problem not in without}
                campaigns.append(Campaign(cards, sink, options, observer, threads))
                running.append(threads.submit(campaigns[-1].run, own, gaps, spare))
            wait(running, return_when=FIRST_EXCEPTION)
        except KeyboardInterrupt:
            report.interrupted = True
        finally:
            for campaign in campaigns:
                campaign.stopped.set()
            for executor in executors:
                executor.close()
            wait(running)  # the pool must stay open for the rounds that they may yet start
    for future in running:
        with suppress(StoppedError):
            future.result()
    for campaign in campaigns:
        report.outcomes += campaign.outcomes.values()
        report.errors += map(str, errors := campaign.errors.values())
        report.out_of_memory |= any(isinstance(error, OutOfMemoryError) for error in errors)
    stranded = dict.fromkeys(str(each.stranded) for each in campaigns if each.stranded)
    report.errors += (f"{cause}; {RESUMES}" for cause in stranded)
    place = _places(problems, gaps)

    def order(done: Outcome) -> tuple[object, ...]:
        result, software = done.result, done.result.toolchain
        return result.device, software.compiler, software.torch, place[result.problem]

    report.outcomes.sort(key=order)
    return report


def _places(problems: Sequence[Problem], gaps: list[Gap]) -> dict[Problem, float]:
    """The order given, with each point that a range may add between its neighbours."""
    place: dict[Problem, float] = {problem: index for index, problem in enumerate(problems)}
    waiting = list(gaps)
    while waiting:
        gap = waiting.pop()
        if halves := gap.halves():
            place.setdefault(halves[0].ends()[1], sum(place[end] for end in gap.ends()) / 2)
            waiting += halves
    return place
