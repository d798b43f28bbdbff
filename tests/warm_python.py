"""A `python` that starts in milliseconds, as a fork of one that has imported torch and cubek.

The program gets the streams, folder, variables and signals of the process that stands for it, and
dies with that. Its own `sys.executable` is warm too. Other flags or settings get a new interpreter.
A test of what is imported, or of how processes are related, must not use it.
"""

import marshal
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import cache

_LOADED = """
    alembic.command cubek.cli.sweep cubek.cli.export cubek.autotune.measure.bench
    cubek.kernels.gpu.simulation cubek.kernels.gpu.gluon.stand_in cubek.ops.matmul.call
    cubek.ops.conv.call cubek.ops.matmul.gpu cubek.ops.conv.gpu cubek.ops.conv.cpu
    cubek.db.store cubek.kernels.gpu.jit.kernel cubek.kernels.gpu.gluon.kernel
"""
_READ_AT_LOAD = ("OMP_", "GOMP_", "MKL_", "ATEN_", "LD_", "TRITON_INTERPRET", "CUDA_", "PYTHONHASH")
_SCRIPT = """#!{} -IS
import sys
sys.path.append({!r})
from warm_python import stand_for
stand_for({!r}, {} + sys.argv[1:])
"""
WARM_UNDER = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def _settings():
    variables = sorted(each for each in os.environ.items() if each[0].startswith(_READ_AT_LOAD))
    return repr((variables, sorted(os.sched_getaffinity(0))))


@cache
def warm_folder():
    """It has `python`, `cubek-tune` and `cubek-run`, which are warm under `WARM_UNDER`."""
    import atexit
    import shutil
    import subprocess
    import tempfile
    from pathlib import Path

    folder = Path(tempfile.mkdtemp(prefix="warm", dir="/tmp"))  # a socket's path is short
    for name, module in {"python": "", "cubek-tune": "tune", "cubek-run": "run"}.items():
        first = ["-P", "-m", f"cubek.cli.{module}"] if module else []
        script = _SCRIPT.format(sys.executable, str(Path(__file__).parent), str(folder), first)
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, folder, str(listener.fileno())],
            stdin=subprocess.PIPE,
            env=os.environ | WARM_UNDER,
            pass_fds=[listener.fileno()],
        )
    atexit.register(lambda: (server.kill(), server.communicate(), shutil.rmtree(folder)))
    return folder


def run_warm(program, *arguments, cwd=None, **variables):
    import subprocess

    command = [warm_folder() / program, *map(str, arguments)]
    environment = os.environ | WARM_UNDER | variables
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def stand_for(folder, arguments):
    server = socket.socket(socket.AF_UNIX)
    server.connect(f"{folder}/socket")
    socket.send_fds(server, [b"f"], [0, 1, 2])
    answers = server.makefile("rwb")
    marshal.dump((arguments, dict(os.environ), os.getcwd(), _settings()), answers)  # noqa: PTH109
    answers.flush()
    if not (pid := marshal.load(answers)):
        os.execv(sys.executable, [sys.executable, *arguments])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    if (code := marshal.load(answers)) < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _serve(listener):
    """Returns, in a fork, what that is to run."""
    import select
    import threading
    from pathlib import Path

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([listener, 0], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            streams, answers = socket.recv_fds(client, 1, 3)[1], client.makefile("rwb", 0)
            arguments, variables, folder, settings = marshal.load(client.makefile("rb"))
            path = [each for each in variables.get("PYTHONPATH", "").split(os.pathsep) if each]
            start = next(each for each in (*arguments, "-") if each not in ("-P", "-u"))
            hooked = any(Path(each, "sitecustomize.py").exists() for each in path)
            fits = settings == _settings() and (start in ("-m", "-c") or start[0] != "-")
            if (pid := os.fork() if fits and not hooked else None) == 0:
                answers.close()
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                    os.close(stream)
                os.chdir(folder)
                os.environ.clear()
                os.environ.update(variables)
                return arguments, path
            for stream in streams:
                os.close(stream)
            marshal.dump(pid, answers)
            if pid:
                threading.Thread(target=_end_with, args=(client, pid)).start()
                with suppress(OSError):  # nobody is left to tell
                    marshal.dump(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), answers)
            os._exit(0)
    os._exit(0)


def _end_with(client, pid):
    with suppress(OSError):  # it has ended by itself
        client.recv(1)
        os.kill(pid, signal.SIGKILL)


def _run(arguments, path):
    import runpy
    from pathlib import Path

    flags = []
    while arguments[0] in ("-P", "-u"):
        flags.append(arguments.pop(0))
    # The server's own objects remember what kind of file they had.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", 1 if "-u" in flags else -1, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    how = arguments.pop(0) if arguments[0] in ("-m", "-c") else None
    first = Path.cwd() if how else Path(arguments[0]).resolve().parent
    is_safe = "-P" in flags or "PYTHONSAFEPATH" in os.environ
    sys.path[:0], sys.argv = path if is_safe else [str(first), *path], arguments
    if how == "-c":
        exec(arguments[0], {"__name__": "__main__"})
    elif how:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")


def _main(folder, descriptor):
    import atexit
    import gc
    import weakref
    from importlib import import_module

    def leave():
        """Taking torch apart would take longer than most programs do."""
        sys.stdout.flush()
        os._exit(status)

    gc.disable()
    atexit.register(leave)  # so it is the last
    for name in _LOADED.split():
        import_module(name)
    import_module("triton.runtime.cache").triton_key()
    for finalizer in list(weakref.finalize._registry):  # torch's, which undo its operators
        finalizer.atexit = False
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    status, sys.executable = 1, f"{folder}/python"
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    del sys.path[: len(set(filter(None, inherited)))]
    program = _serve(socket.socket(fileno=int(descriptor)))
    import_module("torch").default_generator.seed()
    try:
        _run(*program)
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise


if __name__ == "__main__":
    _main(*sys.argv[1:])
