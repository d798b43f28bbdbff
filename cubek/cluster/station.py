"""What runs on a cluster's node, as one Ray actor: a local executor, driven a step at a time."""

import os
import pickle
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import psutil

from cubek.autotune.interfaces import Executor
from cubek.autotune.measure.capacity import require_runnable
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.core.blueprint import Blueprint
from cubek.core.collector import collector_paused
from cubek.core.errors import Cause, CubekError, InputError, Refusal
from cubek.core.problem import Problem
from cubek.core.routine import Routine
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.kernels.launch import Built

GPU = "gpu"  # whichever card Ray has given this actor

_POLL_S = 0.5


@dataclass(frozen=True)
class Setup:
    """What every node is told."""

    compile_timeout_s: float
    run_timeout_s: float
    recordings: Mapping[str, bytes]  # captured calls' files, by relative path


class RemoteDevice(Device):
    """A node's device, for the coordinator to plan with. It holds what only the node can know."""

    def __init__(self, there: Device) -> None:
        self._there, self._toolchain = there, there.toolchain()
        self._compiler, self._notes = there.compiler(), there.notes()
        self.name, self.hardware, self.driver = there.name, there.hardware, there.driver
        self.torch_device, self.timing = there.torch_device, there.timing
        self.specializes_on_sizes = there.specializes_on_sizes

    def routines(self) -> Sequence[Routine[Any, Any]]:
        return self._there.routines()

    def source_files(self) -> Iterable[Path]:
        return self._there.source_files()

    def has_our_kernels(self) -> bool:
        """Candidates are listed here and compiled there, so both must have the same source."""
        return self._source_digest() == self._toolchain.source

    def compiler(self) -> str | Refusal:
        return self._compiler

    def notes(self) -> list[str]:
        return self._notes

    def toolchain(self, built_with: str | None = None) -> Toolchain:
        return self._toolchain

    def build(self, *_: object, **__: object) -> NoReturn:
        raise Refusal(Cause.FEATURE, f"{self.name} is on another machine")

    inspect = prepare = build


def read_recordings(folders: Sequence[Path]) -> dict[str, bytes]:
    """Where two folders hold one call, the last one's files are taken."""
    files = ((folder, file) for folder in folders for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for folder, file in files}


def _use_the_nodes_threads() -> None:
    """Undo the thread count that Ray gives an actor. It is part of a CPU's id, which must be
    the one that a program on this node would look up."""
    with suppress(psutil.Error):
        if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            os.environ.pop("OMP_NUM_THREADS", None)


def _end_with_the_node(raylet: int) -> None:
    """An actor can outlive a killed raylet, and would keep the device from its successor."""
    while os.getppid() == raylet:
        time.sleep(_POLL_S)
    os._exit(1)  # the workers' wardens end them


class Station:
    """One call at a time, but for `close`."""

    def __init__(self) -> None:
        self._notes: list[str] = []
        self._opened = ExitStack()
        self._held = ExitStack()
        self._holder = ThreadPoolExecutor(1)  # it waits for the turn, while calls are answered
        self._taking: Future[Any] | None = None
        self._batch: Generator[Trial] | None = None
        self._built: list[Built] = []

    def answer(self, request: bytes) -> bytes:
        """Errors travel as values, so that one from Ray always means that the actor is lost."""
        try:
            method, arguments = pickle.loads(request)
            # Those of the executor's methods that take one step need nothing of ours.
            owner = self if hasattr(self, method) else self._executor
            return pickle.dumps(getattr(owner, method)(*arguments))
        except CubekError as error:
            return pickle.dumps(error)
        except Exception as error:
            return pickle.dumps(CubekError(f"{type(error).__name__}: {error}"))

    def ping(self) -> None:
        pass

    def open(self, name: str, sharers: int, setup: Setup) -> RemoteDevice:
        """`sharers` is how many actors compile on this node's cores."""
        self._executor = self._make_executor(name, sharers, setup)
        self._opened.callback(self._executor.close)
        return RemoteDevice(self._executor.device)

    def _make_executor(self, name: str, sharers: int, setup: Setup) -> Executor:
        threading.Thread(target=_end_with_the_node, args=(os.getppid(),), daemon=True).start()
        _use_the_nodes_threads()
        try:
            with collector_paused():  # it imports torch
                device = find_device(name)
        except CubekError as error:  # whose remedies are for a local sweep
            raise CubekError(str(error).partition(";")[0]) from None
        device = device.with_recordings(self._unpack(setup.recordings))
        builds = BuildPool(setup.compile_timeout_s, sharers)
        return LocalExecutor(device, builds, setup.run_timeout_s, self._notes.append)

    def _unpack(self, files: Mapping[str, bytes]) -> list[Path]:
        if not files:
            return []
        folder = Path(self._opened.enter_context(tempfile.TemporaryDirectory(prefix="cubek-")))
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return [folder]

    def objections(self, problems: Sequence[Problem]) -> dict[Problem, str]:
        found = {}
        for problem in problems:
            try:
                require_runnable(self._executor.device, [problem])
            except InputError as error:
                found[problem] = str(error)
        return found

    def take_turn(self) -> tuple[bool, list[str]]:
        """Whether the device is ours yet, and what there is to say meanwhile."""
        if self._taking is None:
            self._taking = self._holder.submit(self._held.enter_context, self._executor.turn())
        taken = bool(wait([self._taking], _POLL_S).done)
        if taken:
            taking, self._taking = self._taking, None
            taking.result()
        return taken, [self._notes.pop(0) for _ in list(self._notes)]

    def end_turn(self) -> None:
        self.end_batch()
        self._holder.submit(self._held.close).result()

    def start_batch(self, problem: Problem, blueprints: Sequence[Blueprint]) -> None:
        """The search is on the coordinator, so every candidate is screened out until it says."""

        def hold(blueprint: Blueprint, built: Built) -> Trial:
            self._built.append(built)
            return Trial(blueprint, State.REFUSED)

        self._batch = self._executor.trials(problem, blueprints, lambda: None, hold)

    def next_build(self) -> Built | Trial:
        """A trial, for one that did not compile."""
        assert self._batch
        trial = next(self._batch)
        return self._built.pop() if self._built else trial

    def end_batch(self) -> None:
        if self._batch:
            self._batch.close()

    def trial(self, problem: Problem, blueprint: Blueprint, leader: float | None) -> Trial:
        (trial,) = self._executor.trials(problem, [blueprint], lambda: leader, lambda *_: None)
        return trial

    def close(self) -> None:
        self._opened.close()
