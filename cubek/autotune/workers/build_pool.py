"""Compiling in parallel, in worker processes that open no device."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import LifoQueue
from typing import Any

from cubek.autotune.interfaces import StoppedError
from cubek.autotune.workers.worker import (
    START_TIMEOUT_S,
    Worker,
    WorkerCrashError,
    WorkerError,
    WorkerTimeoutError,
)
from cubek.core.blueprint import Blueprint
from cubek.core.errors import CubekError, Refusal
from cubek.core.problem import GemmProblem, Problem
from cubek.core.trial import State
from cubek.kernels import plugins, selection
from cubek.kernels.device import Device
from cubek.kernels.launch import Built, Compiled

COMPILE_TIMEOUT_S = 60.0
_MAX_WORKERS = 32

Failure = tuple[State, str]


def failure(error: Refusal | WorkerError, raised: State) -> Failure:
    """The state of a trial that ended in `error`; `raised` is the one for a plain exception."""
    states = {
        Refusal: State.REFUSED,
        WorkerTimeoutError: State.TIMEOUT,
        WorkerCrashError: State.CRASH,
    }
    return states.get(type(error), raised), str(error)


class Builder:
    """The object that a compile worker hosts."""

    def warm(self, device: Device, problem: Problem) -> None:
        device.compiler()
        if not problem.product:
            selection.own_code(device, problem).warm(device)

    def build(self, device: Device, problem: Problem, blueprint: Blueprint) -> Built:
        built = selection.build(device, problem, blueprint)
        if not built.identity:
            return built
        return replace(built, fingerprint=self.fingerprint(device, problem, blueprint))

    def fingerprint(self, device: Device, problem: Problem, blueprint: Blueprint) -> str:
        return selection.fingerprint(device, problem, blueprint)

    def inspect(self, device: Device, problem: GemmProblem, blueprint: Blueprint) -> Compiled:
        if blueprint.strategy in plugins.installed():
            return Compiled("", ".txt")
        return device.inspect(problem, blueprint)


def _warm(worker: Worker, device: Device, problem: Problem) -> None:
    worker.uses_triton = device.hardware.kind == "gpu"
    try:
        worker.call("warm", device, problem, timeout_s=START_TIMEOUT_S)
    except WorkerError as error:
        raise CubekError(f"a worker process could not load the compiler: {error}") from None


class BuildPool:
    """Shared by all devices of a sweep. What was built once is not built again."""

    def __init__(self, timeout_s: float = COMPILE_TIMEOUT_S, sharers: int = 1) -> None:
        """`sharers` is how many pools divide this machine's cores."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.size = size = max(1, min(cores or 1, _MAX_WORKERS) // sharers)
        self._timeout_s = timeout_s
        self._workers = [Worker(__name__, "Builder") for _ in range(size)]
        self._idle: LifoQueue[Worker] = LifoQueue()  # last in first, so few need ever start
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="cubek-build")
        self._built: dict[object, Future[Failure | Built]] = {}
        self._lock = threading.Lock()

    def build(
        self, device: Device, problem: Problem, blueprint: Blueprint
    ) -> Future[Failure | Built]:
        key = (device.hardware.id, selection.build_key(device, problem, blueprint))
        with self._lock:
            if key not in self._built or self._built[key].cancelled():
                self._built[key] = self._submit("build", device, problem, blueprint)
            return self._built[key]

    def inspect(
        self, device: Device, problem: Problem, blueprint: Blueprint
    ) -> Future[Failure | Compiled]:
        return self._submit("inspect", device, problem, blueprint)

    def fingerprint(
        self, device: Device, problem: Problem, blueprint: Blueprint
    ) -> Future[Failure | str]:
        return self._submit("fingerprint", device, problem, blueprint)

    def _submit(self, method: str, device: Device, problem: Problem, *rest: object) -> Future[Any]:
        try:
            return self._threads.submit(self._call, method, device, problem, *rest)
        except RuntimeError:  # shut down
            raise StoppedError from None

    def _call(self, method: str, device: Device, problem: Problem, *arguments: object) -> Any:
        worker = self._idle.get()
        try:
            # Importing the compiler, or a problem's own code, is in no candidate's deadline.
            if not (worker.alive and problem.product):
                _warm(worker, device, problem)
            return worker.call(method, device, problem, *arguments, timeout_s=self._timeout_s)
        except (Refusal, WorkerError) as error:
            state, detail = failure(error, State.COMPILE_ERROR)
            return state, f"while compiling: {detail}"
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
