"""A child finishes its call, whatever the other threads of its parent were doing."""

import os
import subprocess
import sys

import pytest

from cubek.lookup.exporter import export
from tests.lookup.child_python import HASTY
from tests.runtime.tables import cpu_table_for_any_shape

pytestmark = pytest.mark.torch

_START = """
import os, signal, sys, threading, time, warnings
import torch
torch.set_num_threads(int(sys.argv[2]))
a, b = torch.ones(8, 16), torch.ones(16, 24)

def in_a_child(work=lambda: None):
    if not (pid := os.fork()):
        signal.alarm(60)
        work()
        import cubek
        right = cubek.matmul(a, b).tolist() == [[16] * 24] * 8
        print(right, "ours" if cubek.stats().exact else "torch", flush=True)
        os._exit(0)
    os.waitpid(pid, 0)

def meanwhile(work, has_begun):
    (thread := threading.Thread(target=work, daemon=True)).start()
    while thread.is_alive() and not has_begun():
        time.sleep(0.001)

def use():
    import cubek
    cubek.use(sys.argv[1])
"""

_PROGRAMS = {
    "while cubek loads": """
import cubek, cubek.core.forks
cubek.core.forks.PATIENCE_S = 60
meanwhile(lambda: cubek.matmul, lambda: "cubek.ops.matmul.aten" in sys.modules)
in_a_child(use)
""",
    "while a kernel is prepared": """
import cubek
from cubek.kernels import selection
use()
held, prepare = threading.Lock(), selection.prepare
def slowly(*arguments):
    with held:
        time.sleep(0.3)
    return prepare(*arguments)
selection.prepare, matmul = slowly, cubek.matmul
meanwhile(lambda: matmul(a, b), held.locked)
in_a_child()
""",
    "before cubek is imported, from a parent with threads": """
torch.ones(2**20).add_(1)
in_a_child(use)
""",
}

_STUCK = """
import cubek
from cubek.core import forks
from cubek.kernels import selection
use()
held, matmul, forks.PATIENCE_S = threading.Lock(), cubek.matmul, 0.1
selection.prepare = lambda *_: held.acquire() and time.sleep(600)
meanwhile(lambda: matmul(a, b), held.locked)
in_a_child()
"""

# Each program is a fork of a process that has only imported torch. The last is that process.
_IN_TURN = """
for number, program in enumerate(programs := sys.argv[3:]):
    if number == len(programs) - 1 or not (pid := os.fork()):
        for stream in (1, 2):
            os.dup2(os.open(f"{number}.{stream}", os.O_WRONLY | os.O_CREAT), stream)
        exec(program)
        os._exit(0)
    os.waitpid(pid, 0)
"""


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """The output and the errors of each program."""
    import torch

    folder, programs = tmp_path_factory.mktemp("forks"), [_STUCK, *_PROGRAMS.values()]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    export(cpu_table_for_any_shape(), folder / "table.json")
    torch.set_num_threads(threads)
    command = [sys.executable, "-c", HASTY + _START + _IN_TURN, "table.json", "2", *programs]
    private = {"CUBEK_DB": "default.db", "CUBEK_LOCKS": "locks", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=folder, env=os.environ | private, check=True, timeout=300)
    return {
        program: [(folder / f"{number}.{stream}").read_text() for stream in (1, 2)]
        for number, program in enumerate(programs)
    }


@pytest.mark.parametrize("moment", _PROGRAMS)
def test_the_child_is_served_by_our_kernel(moment, printed):
    out, err = printed[_PROGRAMS[moment]]
    assert out == "True ours\n", err


def test_torch_serves_the_child_of_a_step_that_never_ends(printed):
    out, err = printed[_STUCK]
    assert out == "True torch\n", err
    assert "forked while another thread" in err
