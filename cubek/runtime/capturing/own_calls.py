"""Keeping the program's own calls of `cubek.matmul` and the like apart from torch's.

Our kernels pass no hook in torch, and torch runs a fused call as several. So while there are
hooks, launches are wrapped as they are planned, and a program with none pays nothing.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from time import monotonic_ns
from typing import Any

from cubek.core.problem import Problem
from cubek.runtime import serving
from cubek.runtime.capturing import recorder
from cubek.runtime.planner import Plan, Planner
from cubek.runtime.tally import Tally


class _Thread(threading.local):
    """What is already settled for the call that this thread is inside."""

    planned = False
    counted = False


thread = _Thread()

_choose, _remember = Planner.choose, serving.Serving.remember


def _marked(launch: Callable[..., Any], problem: Problem | None) -> Callable[..., Any]:
    """With no `problem`, whatever the launch runs is counted in its place."""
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


def _choose_marked(planner: Planner, *arguments: Any, **options: Any) -> Plan:
    plan = _choose(planner, *arguments, **options)
    return plan if thread.counted else replace(plan, launch=_marked(plan.launch, plan.problem))


def _remember_marked(
    state: serving.Serving, key: object, launch: Callable[..., Any], tally: Tally
) -> serving.Remembered:
    if not thread.counted:
        # Any later outcomes are gradients, which are counted if they run.
        launch = _marked(launch, tally.outcomes[0].missed if tally.outcomes else None)
    return _remember(state, key, launch, tally)


def mark(marking: bool) -> None:
    Planner.choose = _choose_marked if marking else _choose  # type: ignore[method-assign,assignment]
    serving.Serving.remember = _remember_marked if marking else _remember  # type: ignore[method-assign,assignment]
    serving.current.launches.clear()
