"""How a capture or a table reaches child processes."""

import json
import os
from pathlib import Path

from cubek.runtime.intercept import recorder

_TABLE, _FIRST = "CUBEK_EXEC", "CUBEK_EXEC_PID"
_BOOT = str(Path(__file__).with_name("boot"))


def _python_path() -> dict[str, str]:
    given = os.environ.get("PYTHONPATH", "")
    others = [each for each in given.split(os.pathsep) if each != _BOOT] if given else []
    return {"PYTHONPATH": os.pathsep.join([_BOOT, *others])}


def for_capture(folders: list[Path]) -> dict[str, str]:
    return _python_path() | {recorder.VARIABLE: os.pathsep.join(map(str, folders))}


def for_table(source: str, stale: str, **options: object) -> dict[str, str]:
    """For the program that is about to take this process's place."""
    settings = json.dumps({"source": source, "stale": stale} | options)
    return _python_path() | {_TABLE: settings, _FIRST: str(os.getpid())}


def join() -> None:
    """What a child does once it has imported torch."""
    from cubek.runtime.dispatch import planner, serving
    from cubek.runtime.intercept import everywhere, hooks

    if recorder.is_capturing():
        hooks.watch(True)
    if os.environ.get(_TABLE) and not planner.is_disabled():
        serving.use(**json.loads(os.environ[_TABLE]))
        everywhere.serve(serving.current.planner.table)
        everywhere.say_at_exit(os.environ.get(_FIRST) == str(os.getpid()))
