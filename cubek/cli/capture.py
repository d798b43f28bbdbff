"""`cubek-tune capture`."""

import os
import resource
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from cubek.cli import app, display
from cubek.cli.execute import Command, cannot_run
from cubek.core.errors import InputError
from cubek.core.wording import counted
from cubek.runtime.intercept.captures import Capture, capture_children
from cubek.workloads.toml_file import check_sweep_path

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_RELAYED = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def capture_command(
    command: Command,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The sweep file, as .toml.")
    ],
) -> None:
    """Run a program, and write the products and convolutions that it ran as a sweep file."""
    check_sweep_path(output)
    with _relaying() as relay:
        with capture_children() as (seen, variables):
            status = relay.run(command, os.environ | variables)
        written = _write(seen, output, status)
    if status < 0:
        del seen  # its folder goes with it, and there will be no exit hooks
        _die_of(-status)
    raise typer.Exit(status or (0 if written else app.FAILED))


class _Relay:
    """Signals meant for the program reach it, and leave this process to write the file."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []

    def __call__(self, number: int, frame: object) -> None:
        if self._child is None:
            self._early.append(number)
        elif not (number in _FROM_THE_KEYBOARD and _is_in_the_foreground()):
            self._child.send_signal(number)

    def run(self, command: list[str], variables: dict[str, str]) -> int:
        try:
            self._child = subprocess.Popen(command, env=variables, close_fds=False)
        except (OSError, ValueError) as error:
            raise cannot_run(command, error) from None
        for number in self._early:
            self._child.send_signal(number)
        return self._child.wait()


@contextmanager
def _relaying() -> Iterator[_Relay]:
    relay = _Relay()
    # One that is ignored, as under nohup, stays so for the program too.
    heeded = (each for each in _RELAYED if signal.getsignal(each) != signal.SIG_IGN)
    before = {each: signal.signal(each, relay) for each in heeded}
    try:
        yield relay
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def _is_in_the_foreground() -> bool:
    """Then the terminal has sent the key's signal to the program as well."""
    with suppress(OSError), Path(os.ctermid()).open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _write(seen: Capture, path: Path, status: int) -> bool:
    """False if there were calls, and they are not in `path`."""
    calls, written = seen.calls, True
    notes = [f"left out {counted(count, 'call')}: {why}" for why, count in seen.skipped.items()]
    if calls:
        try:
            saved = seen.write(path)
        except InputError as error:
            notes.append(str(error))
            path, written = Path(tempfile.mkdtemp(prefix="cubek-")) / path.name, False
            saved = seen.write(path)
        problems, total = counted(len(calls), "problem"), counted(sum(calls.values()), "call")
        notes.append(f"wrote {problems} and {total} to {path}")
        if saved:
            notes.append(
                f"saved your kernels' code and their tensors in {saved}, which only you can read"
            )
    else:
        unreached = "capture needs a Python that has cubek and heeds PYTHONPATH"
        cause = "the program failed" if status else unreached
        notes.append(f"saw no product or convolution, so {path} was not written; {cause}")
    with suppress(OSError):  # the terminal may have hung up
        for note in notes:
            display.say(f"capture: {note}")
    return written


def _die_of(number: int) -> None:
    """End as the program did, so that a shell or a scheduler sees the same."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the program's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise typer.Exit(128 + number)  # a container's first process is immune
