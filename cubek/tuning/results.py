"""Sweeping a model's problems into the default store, and taking back winners that did not pay."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

from cubek.autotune.measure.capacity import require_runnable
from cubek.autotune.sweep.budget import roofline_us
from cubek.autotune.sweep.tuner import Options
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.cli import display
from cubek.cli.sweep import run_sweep
from cubek.cli.sweep_devices import SweepDevices
from cubek.core.errors import InputError
from cubek.core.hardware import Origin
from cubek.core.problem import GemmProblem
from cubek.core.result import Result
from cubek.core.usage import Usage
from cubek.db.store import Store
from cubek.kernels import cuda
from cubek.kernels.device import Device
from cubek.lookup.table import Table
from cubek.runtime.dispatch import serving
from cubek.tuning.layers import Calls
from cubek.workloads.lengths import fold, line_of, unmet_lengths
from cubek.workloads.work import Work, ranges_of

_CALL_US = 5.0  # about what the smallest call costs
_VISIT_S = 1.2  # and a problem's first trial and race, at the least
_SHORTEST_S = 15.0  # in which the workers start, and a few problems are visited
_FEWEST_PROBLEMS = 3


def _fits(device: Device, work: Work) -> bool:
    try:
        require_runnable(device, [work.problem])
    except InputError as error:
        display.note(str(error))
        return False
    return True


def sweep_within(device: Device, calls: Calls, seconds: float) -> bool:
    """The problems with the most of the model's time go first. Returns whether most were quiet."""

    def time_us(work: Work) -> float:
        return work.calls * (_CALL_US + roofline_us(device.hardware, work.problem))

    Store()  # which is then there to serve from, however little is swept
    works = [work for work in fold(calls) if _fits(device, work)]
    works.sort(key=time_us, reverse=True)
    if not (works := works[: max(_FEWEST_PROBLEMS, int(seconds / _VISIT_S))]):
        return True
    kept = {work.problem for work in works}
    whole = {each for each in ranges_of(works) if kept.issuperset(each.first_problems())}
    works = [each if whole.issuperset(each.ranges) else replace(each, ranges=()) for each in works]
    executor = LocalExecutor(device, BuildPool(), tell=display.note)

    # A sweep's own budget lets every problem have its first race, however late that is.
    cutoff = threading.Timer(max(seconds, _SHORTEST_S), executor.close)
    options = Options(budget_s=max(seconds - 2 * _VISIT_S, 1.0))
    if card := device.card:
        card.synchronize()
    is_a_card = card and device.hardware.origin == Origin.PROBED
    cutoff.start()
    try:
        with cuda.waiting() if is_a_card else nullcontext():
            chosen = SweepDevices([device], works, lambda tell: [executor])
            report = run_sweep(chosen, options, None, unmet_lengths(works))
    finally:
        cutoff.cancel()
    if report.interrupted:
        raise KeyboardInterrupt
    for error in report.errors:
        display.note(error)
    results = [outcome.result for outcome in report.outcomes]
    if contended := sum(result.contended for result in results):
        display.note(
            f"another process disturbed {contended} of {len(results)} races, so they name no "
            "winner; tune again with a larger budget when the device is quiet"
        )
    return 2 * contended < len(results)


def keep_calls(model: object, calls: Calls) -> None:
    """For the report, under the name that it was loaded by, or else its class's."""
    name = str(getattr(model, "name_or_path", "") or type(model).__name__)
    Store().put_usage(Usage.of(name, {work.problem: work.calls for work in fold(calls)}))


def serve(device: Device, table: Table | None = None) -> Table:
    """From the default store, unless given a table."""
    serving.use(table, device=device.name if device.hardware.origin == Origin.SIMULATED else None)
    return serving.current.planner.table


def undo(table: Table, device: Device, problems: Iterable[GemmProblem]) -> bool:
    """Leave them to torch in every process, until they are raced again. False if it had them."""
    entries = {
        entry.problem: entry
        for problem in problems
        for entry in table.lookup(problem, device.hardware.id).sources
        if line_of(entry.problem) == line_of(problem)
    }
    store, ours = Store(), list(filter(Result.served, entries.values()))
    for entry in ours:
        store.put_result(replace(entry, undone=True))
    return bool(ours)
