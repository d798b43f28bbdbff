"""What a child process does once it has imported torch."""

from cubek.runtime import serving
from cubek.runtime.capturing import applying, environment, hooks, recorder
from cubek.runtime.planner import is_disabled


def join() -> None:
    if recorder.is_capturing():
        hooks.watch(True)
    if (table := environment.inherited_table()) and not is_disabled():
        serving.use(**table)
        hooks.serve(applying.operators_won(serving.current.planner.table))
