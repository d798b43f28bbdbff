"""Keeping the program's own calls of `cubek.matmul` and the like apart from torch's.

Our kernels pass no hook in torch, and torch runs a fused call as several. So while there are
hooks, launches are wrapped as they are planned, and a program with none pays nothing.
"""

import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from cubek.core.problem import Problem
from cubek.runtime import planner, serving
from cubek.runtime.capturing import recorder


class _Thread(threading.local):
    """What is already settled for the call that this thread is inside."""

    planned = False
    counted = False


thread = _Thread()


def _marked(launch: Callable[..., Any], problem: Problem | None) -> Callable[..., Any]:
    """With no `problem`, whatever the launch runs is counted in its place."""
    if thread.counted:
        return launch
    text = problem and recorder.text_of(problem)

    def marked(*arguments: Any) -> Any:
        if thread.counted:
            return launch(*arguments)
        planned, started_ns = thread.planned, monotonic_ns()
        thread.planned, thread.counted = True, bool(text)
        try:
            result = launch(*arguments)
        finally:
            thread.planned, thread.counted = planned, False
        if text:
            recorder.count(text, started_ns)
        return result

    return marked


def mark(marking: bool) -> None:
    planner.watch = _marked if marking else planner.unwatched
    serving.current.forget()
