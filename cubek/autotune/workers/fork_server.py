"""The child's side of a worker: it hosts one object and answers calls to its methods."""

import errno
import faulthandler
import gc
import os
import resource
import sys
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from cubek.core.collector import collector_paused
from cubek.core.errors import Refusal

# An assembler or a linker reports these only in words.
_NO_ROOM = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS))


def _is_the_machines(error: Exception) -> bool:
    """Whether the fault is the machine's, and so must not be recorded against a candidate."""
    failed_system_call = isinstance(error, OSError) and error.errno is not None
    return failed_system_call or any(words in str(error) for words in _NO_ROOM)


def _answer(function: Any, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "returned", function(*arguments)
    except Refusal as refusal:
        return "refused", refusal
    except Exception as error:
        words = str(error).strip()[-1000:]
        if _is_the_machines(error):
            return "machine", words
        return "raised", f"{type(error).__name__}: {words}"


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and cores are large
    faulthandler.enable(all_threads=False)
    connection = Connection(int(sys.argv[1]))
    with collector_paused():
        for preloaded in sys.argv[2:]:
            import_module(preloaded)
        gc.freeze()  # or a full collection would walk all of torch in the middle of a timing
    module, name, arguments = connection.recv()
    outcome, hosted = _answer(getattr(import_module(module), name), arguments)
    connection.send((outcome, None if outcome == "returned" else hosted))
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        connection.send(_answer(getattr(hosted, method), arguments))


if __name__ == "__main__":
    main()
