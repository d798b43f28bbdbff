"""Verifying many stored results on many devices. Each entry goes to one device of its model."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field

from cubek.autotune.interfaces import Executor, StoppedError, forced_now, take
from cubek.autotune.measure.capacity import require_runnable
from cubek.autotune.verify.renewal import Renewal, Verdict, Verified, shortlist, winners
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.core.blueprint import Blueprint
from cubek.core.errors import InputError, Refusal
from cubek.core.result import Result
from cubek.kernels.device import Device
from cubek.lookup.table import Table, table_order

DEFAULT_TOLERANCE = 0.05

_Job = tuple[Result, list[Blueprint]]  # an entry, and its shortlist


@dataclass
class Verification:
    table: Table  # as it was
    verified: list[Verified] = field(default_factory=list)
    interrupted: bool = False

    def unverified(self) -> list[Result]:
        done = {(each.old.device, each.old.problem) for each in self.verified}
        return [entry for entry in self.table.entries if (entry.device, entry.problem) not in done]

    def renewed(self) -> Table:
        entries = [*self.unverified(), *(each.kept for each in self.verified)]
        return Table(self.table.devices.values(), entries)


def verify(
    table: Table,
    teams: Iterable[Sequence[Executor]],
    tolerance: float = DEFAULT_TOLERANCE,
    finished: Callable[[Verified], None] = lambda verified: None,
) -> Verification:
    """Run to the end or to Ctrl-C, and close the executors.

    A team's executors work side by side, and teams one after another. `finished` hears of each
    entry as it ends, from any thread.
    """
    verification = Verification(table)
    for team in teams:
        _run_team(verification, team, tolerance, finished)
        if verification.interrupted:
            break
    verification.verified.sort(key=lambda each: table_order(each.old.device, each.old.problem))
    return verification


def _jobs(table: Table, model: str) -> deque[_Job]:
    entries = [entry for entry in table.entries if entry.device == model]
    # A table holds no code of a user's kernel. A sweep of its capture renews it.
    entries = [entry for entry in entries if entry.problem.product]
    serving = {blueprint for entry in entries for blueprint in winners(entry)}
    return deque((entry, shortlist(entry, serving)) for entry in entries)


def _obstacle(device: Device, entry: Result) -> str:
    """What this machine lacks. It is no fault of the entry's finalists."""
    if entry.finalists and isinstance(missing := device.compiler(), Refusal):
        return f"{entry.problem}: {missing}"
    try:
        require_runnable(device, [entry.problem])
    except InputError as error:
        return str(error)
    return ""


def _compile_ahead(executor: Executor, jobs: Sequence[_Job]) -> None:
    """One problem's few finalists would leave most of this machine's compilers idle."""
    if not isinstance(executor, LocalExecutor):
        return
    wanted = [
        (entry.problem, forced)
        for entry, first in jobs
        if not _obstacle(executor.device, entry)
        for stored in first
        if isinstance(forced := forced_now(executor.device, entry.problem, stored), Blueprint)
    ]
    with executor.turn():
        executor.compile_ahead(wanted)


def _run_team(
    verification: Verification,
    team: Sequence[Executor],
    tolerance: float,
    finished: Callable[[Verified], None],
) -> None:
    models = {executor.device.hardware.id for executor in team}
    queues = {model: _jobs(verification.table, model) for model in models}

    def drain(executor: Executor) -> None:
        device, queue = executor.device, queues[executor.device.hardware.id]
        toolchain = device.toolchain()
        with suppress(StoppedError):
            _compile_ahead(executor, queue.copy())
            while job := take(queue):
                entry, first = job
                if obstacle := _obstacle(device, entry):
                    verified = Verified(entry, entry, Verdict.ERROR, error=obstacle)
                else:
                    with executor.turn():
                        verified = Renewal(executor, toolchain, entry).run(first, tolerance)
                verification.verified.append(verified)
                finished(verified)

    running = []
    with ThreadPoolExecutor(len(team), thread_name_prefix="cubek-device") as threads:
        try:
            running += [threads.submit(drain, executor) for executor in team]
            wait(running, return_when=FIRST_EXCEPTION)
        except KeyboardInterrupt:
            verification.interrupted = True
        finally:
            for queue in queues.values():
                queue.clear()
            for executor in team:
                executor.close()
    for future in running:
        future.result()
