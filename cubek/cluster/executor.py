"""The executor for a device of a cluster."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cubek.autotune.interfaces import DeviceLostError, NoDeviceError, Race, StoppedError
from cubek.cluster.pool import Member, Pool
from cubek.core.blueprint import Blueprint
from cubek.core.errors import CubekError
from cubek.core.problem import Problem
from cubek.core.trial import State, Trial
from cubek.kernels.device import Device
from cubek.kernels.launch import Built

# A node that is killed may lose a worker or a compiler a moment before it loses the actor.
_LAST_GASP_S = 1.0
_LIKE_A_KILLING = (State.CRASH, State.COMPILE_ERROR)


class RemoteExecutor:
    """Each turn is taken on whichever device of `member`'s model and toolchain is free."""

    compilers = 0  # its node has them

    def __init__(self, pool: Pool, member: Member, recordings: Sequence[Path] = ()) -> None:
        self.device: Device = member.device.with_recordings(recordings)
        self._pool, self._kind, self._member = pool, member.kind, member

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._take_turn()
        self.device.driver = self._member.device.driver
        try:
            yield
        finally:
            self._tidy("end_turn")
            self._pool.give_back(self._member)

    def _take_turn(self) -> None:
        while True:
            self._member, taken = self._pool.borrow(self._kind), False
            try:
                while not taken:
                    taken, notes = self._pool.call(self._member, "take_turn")
                    for note in notes:
                        self._pool.tell(f"{self._member.slot}: {note}")
                return
            except DeviceLostError as lost:  # while idle, so not through this problem
                self._pool.tell(str(lost))

    def trials(
        self,
        problem: Problem,
        blueprints: Sequence[Blueprint],
        leader: Callable[[], float | None],
        screen: Callable[[Blueprint, Built], Trial | None] = lambda blueprint, built: None,
    ) -> Generator[Trial]:
        self._call("start_batch", problem, blueprints)
        try:
            for blueprint in blueprints:
                built = self._call("next_build")
                if isinstance(built, Trial):
                    yield built
                else:
                    screened = screen(blueprint, built)
                    yield screened or self._call("trial", problem, blueprint, leader())
        finally:
            self._tidy("end_batch")

    def identities(self, problem: Problem, blueprints: Sequence[Blueprint]) -> list[str]:
        return list(self._call("identities", problem, blueprints))

    def fingerprints(self, problem: Problem, blueprints: Sequence[Blueprint]) -> list[str]:
        return list(self._call("fingerprints", problem, blueprints))

    def race(self, problem: Problem, entrants: Sequence[Trial]) -> Race | list[Trial]:
        outcome: Race | list[Trial] = self._call("race", problem, entrants)
        return outcome

    def _call(self, method: str, *arguments: object) -> Any:
        """A failure is believed only from an actor that outlives it."""
        try:
            answer = self._pool.call(self._member, method, *arguments)
        except NoDeviceError:
            raise
        except CubekError:
            self._require_survival()
            raise
        ends = answer if isinstance(answer, list) else [answer]
        if any(isinstance(end, Trial) and end.state in _LIKE_A_KILLING for end in ends):
            self._require_survival()
        return answer

    def _require_survival(self) -> None:
        time.sleep(_LAST_GASP_S)
        self._pool.call(self._member, "ping")

    def _tidy(self, method: str) -> None:
        with suppress(DeviceLostError, NoDeviceError, StoppedError):
            self._pool.call(self._member, method)

    def close(self) -> None:
        self._pool.close()
