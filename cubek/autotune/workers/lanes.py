"""Several problems at once on one card, so that it times one while the others' kernels compile."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from cubek.autotune.interfaces import Executor, Race, no_screen
from cubek.core.blueprint import Blueprint
from cubek.core.hardware import Origin
from cubek.core.problem import Problem
from cubek.core.trial import Trial
from cubek.kernels.launch import Built

_MOST_LANES = 4  # each change of problem makes its operands and its reference again
_COMPILERS_PER_LANE = 4  # about half of a batch is in the compiler's cache already


class SharedCard:
    """An executor that several threads use. Each has the card for a compiled batch, or a race."""

    def __init__(self, executor: Executor) -> None:
        self.device, self.compilers, self._executor = executor.device, executor.compilers, executor
        self.identities, self.fingerprints = executor.identities, executor.fingerprints
        self.close = executor.close
        self._timing, self._joining = threading.Lock(), threading.Lock()
        self._turn, self._in_turn = ExitStack(), 0

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._joining:
            if not self._in_turn:
                self._turn.enter_context(self._executor.turn())
            self._in_turn += 1
        try:
            yield
        finally:
            with self._joining:
                self._in_turn -= 1
                if not self._in_turn:
                    self._turn.close()

    def trials(
        self,
        problem: Problem,
        blueprints: Sequence[Blueprint],
        leader: Callable[[], float | None],
        screen: Callable[[Blueprint, Built], Trial | None] = no_screen,
    ) -> Generator[Trial]:
        self.identities(problem, blueprints)  # which waits for their builds
        with self._timing:
            yield from self._executor.trials(problem, blueprints, leader, screen)

    def race(self, problem: Problem, entrants: Sequence[Trial]) -> Race | list[Trial]:
        with self._timing:
            return self._executor.race(problem, entrants)


def in_lanes(executors: Sequence[Executor]) -> Sequence[Executor]:
    """Each card as many times as keeps its compilers busy. Other devices time on their cores."""
    kinds = {(each.device.hardware.kind, each.device.hardware.origin) for each in executors}
    if kinds != {("gpu", Origin.PROBED)}:
        return executors
    lanes = min(_MOST_LANES, executors[0].compilers // (_COMPILERS_PER_LANE * len(executors)))
    return [SharedCard(each) for each in executors] * lanes if lanes > 1 else executors
