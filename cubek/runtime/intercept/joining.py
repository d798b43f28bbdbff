"""What a child process does once it has imported torch."""

from cubek.runtime.dispatch import serving
from cubek.runtime.dispatch.planner import is_disabled
from cubek.runtime.intercept import environment, hooks, recorder


def join() -> None:
    if recorder.is_capturing():
        hooks.watch(True)
    if (table := environment.inherited_table()) and not is_disabled():
        serving.use(**table)
        hooks.serve(serving.current.planner.table)
