"""Tuning the service's tasks on this machine's devices."""

import math
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from cubek.autotune.interfaces import Executor, ProblemFailedError, StoppedError
from cubek.autotune.measure.capacity import require_runnable
from cubek.autotune.sweep.tuner import Observer, Options, Tuner
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.core.errors import InputError, Refusal
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import Trial
from cubek.core.wording import counted
from cubek.kernels.device import Device
from cubek.runtime.sources.service.client import RejectedError, Service, UnavailableError
from cubek.service.messages import MAX_TEXT, Applicant, Ending, Heartbeat, Lease
from cubek.service.values import UNSTORABLE

Tell = Callable[[str], None]

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 3.0
_BEATS_A_LEASE = 4
_LEASE_ENDED = 409


def _storable(text: str) -> str:
    return UNSTORABLE.sub("?", text)


class _Assignment(Observer):
    """One lease, as a tuner's sink. A trial has reached the service before the next one starts."""

    def __init__(self, lease: Lease, send: Callable[[str, BaseModel], object], tell: Tell) -> None:
        self._lease, self._send, self._tell = lease, send, tell
        self._trials: dict[tuple[Problem, Toolchain], list[Trial]] = {
            (e.problem, e.toolchain): e.trials for e in lease.evidence
        }
        self._results = lease.results
        self._progress, self.heard_at = 0.0, time.monotonic()

    def note(self, message: str) -> None:
        self._tell(message)

    def advanced(self, device: Device, problem: Problem, share: float) -> None:
        self._progress = share

    def beat(self, trial: Trial | None = None) -> None:
        self.heard_at = time.monotonic()
        self._send("heartbeat", Heartbeat(progress=self._progress, trial=trial))

    def add_device(self, hardware: Hardware) -> None:
        """Asking for the lease did that."""

    def add_trial(self, device: str, problem: Problem, toolchain: Toolchain, trial: Trial) -> None:
        self.beat(replace(trial, detail=_storable(trial.detail)))
        others = (
            t for t in self.trials(device, problem, toolchain) if t.blueprint != trial.blueprint
        )
        self._trials[problem, toolchain] = [*others, trial]

    def trials(self, device: str, problem: Problem, toolchain: Toolchain) -> list[Trial]:
        return self._trials.get((problem, toolchain), [])

    def toolchains(self, device: str, problem: Problem) -> list[Toolchain]:
        return [toolchain for tried, toolchain in self._trials if tried == problem]

    def put_result(self, result: Result) -> None:
        """It is sent as the lease ends, so that the two are one transaction."""
        others = (each for each in self._results if each.toolchain != result.toolchain)
        self._results = [result, *others]

    def results(self, device: str, problem: Problem) -> list[Result]:
        return self._results

    def problems(self, device: str) -> list[Problem]:
        return [result.problem for result in self._lease.nearby]


class DeviceWorker:
    """`new_executor` is called again after a task is cut short, as a closed executor stays so."""

    def __init__(self, service: Service, new_executor: Callable[[], Executor], tell: Tell) -> None:
        self._service, self._new_executor, self._tell = service, new_executor, tell
        self._executor, self._stop = new_executor(), threading.Event()
        device = self._executor.device
        self._applicant = Applicant(
            worker=uuid.uuid4().hex,
            name=f"{socket.gethostname()} {device.name}",
            hardware=device.hardware,
            toolchain=device.toolchain(),
        )

    def stop(self) -> None:
        self._stop.set()
        self._executor.close()

    def run(self) -> None:
        pause_s = 0.0
        try:
            while not self._stop.wait(pause_s):
                if granted := self._insist("leases", self._applicant):
                    self._carry_out(Lease.model_validate(granted))
                pause_s = 0.0 if granted else min(pause_s + _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        except StoppedError:
            pass
        finally:
            self._executor.close()

    def _insist(self, path: str, body: BaseModel) -> Any:
        """Each of a worker's requests may be repeated, so it waits out any outage."""
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                return self._service.call("POST", path, body.model_dump())
            except UnavailableError as error:
                if pause_s == _FIRST_PAUSE_S and not self._stop.is_set():
                    self._tell(f"{error}; trying until it answers")
            if self._stop.wait(pause_s):
                raise StoppedError
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _carry_out(self, lease: Lease) -> None:
        executor, over, lost = self._executor, threading.Event(), threading.Event()

        def send(action: str, body: BaseModel) -> None:
            try:
                self._insist(f"leases/{lease.id}/{action}", body)
            except RejectedError as error:
                if error.status != _LEASE_ENDED:
                    raise
                raise StoppedError from None

        def keep_alive() -> None:
            try:
                every_s = lease.seconds / _BEATS_A_LEASE
                while not over.wait(assignment.heard_at + every_s - time.monotonic()):
                    if time.monotonic() >= assignment.heard_at + every_s:  # a trial counts as one
                        assignment.beat()
            except (StoppedError, RejectedError):
                if not over.is_set():
                    lost.set()
                    executor.close()

        assignment, ending = _Assignment(lease, send, self._tell), Ending()
        (heart := threading.Thread(target=keep_alive, daemon=True)).start()
        try:
            ending = Ending(result=self._tune(lease, assignment))
        except StoppedError:
            self._tell(f"{lease.problem}: stopped; its trials so far are stored")
        except Exception as error:
            ending = Ending(error=_storable(str(error))[:MAX_TEXT])
            if not isinstance(error, ProblemFailedError | InputError):
                raise  # the machine's fault, which would fail every task in the queue
            self._tell(str(error))
        finally:
            with suppress(StoppedError):
                send("end", ending)
            over.set()
            heart.join()
        if lost.is_set():
            self._executor = self._new_executor()

    def _tune(self, lease: Lease, assignment: _Assignment) -> Result:
        require_runnable(self._executor.device, [lease.problem])
        toolchain, options = self._applicant.toolchain, Options(trials=lease.trials)
        tuner = Tuner(lease.problem, self._executor, assignment, toolchain, options, assignment)
        outcome = tuner.tune(lambda: math.inf, lambda: lease.nearby)
        winner = outcome.result.winner().blueprint
        busy = "; the race was contended" * outcome.result.contended
        self._tell(f"{lease.problem}: {counted(outcome.new_trials, 'trial')}, {winner}{busy}")
        return outcome.result


class _SharedBuilds(BuildPool):
    def close(self) -> None:
        """One device's task is cancelled while the others' go on."""

    def shut(self) -> None:
        super().close()


def work(service: Service, devices: Sequence[Device], tell: Tell) -> None:
    """Until Ctrl-C, or an error that is not one task's. Tasks in hand go back to the queue."""
    for device in devices:
        require_runnable(device, [])
        # Its results would hold the vendor alone, and stand for the whole fleet.
        if isinstance(missing := device.compiler(), Refusal):
            raise missing
    builds = _SharedBuilds()

    def worker_for(device: Device) -> DeviceWorker:
        tell(f"{device.name} takes jobs for {device.hardware.id} from {service.url}")
        return DeviceWorker(service, lambda: LocalExecutor(device, builds, tell=tell), tell)

    workers = [worker_for(device) for device in devices]
    with ThreadPoolExecutor(len(workers), thread_name_prefix="cubek-device") as threads:
        try:
            running = [threads.submit(worker.run) for worker in workers]
            for future in wait(running, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            for worker in workers:
                worker.stop()
            builds.shut()
