"""The kernel borrows torch's threads, and has none of its own."""

import ctypes
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import cubek
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import find_compiler
from cubek.kernels.cpu.device import CpuDevice
from cubek.ops.matmul.problem import MatmulProblem
from tests.cpu.gemm_cases import HOST_ISAS, blueprint_of, first_tile, needs_openmp, needs_vectors
from tests.lookup.child_python import HASTY
from tests.warm_python import run_warm

pytestmark = [pytest.mark.torch, needs_vectors, needs_openmp]

# Every busy thread allocates its blocks, so that is where to see which threads took part.
_THREAD_SPY = """
#include <omp.h>
#include <stdlib.h>
int took_part[64];
#define aligned_alloc(...) (took_part[omp_get_thread_num()] = 1, aligned_alloc(__VA_ARGS__))
"""


@pytest.fixture(scope="module")
def threads_used(tmp_path_factory):
    """A function that makes one launch of twelve shares, and counts the threads that ran it."""
    folder = tmp_path_factory.mktemp("spy")
    (folder / "spy.h").write_text(_THREAD_SPY)
    problem = MatmulProblem(2, 3, 4, batch=12)
    blueprint = blueprint_of(first_tile(HOST_ISAS[-1], along_k=True))
    command = [*find_compiler().command, "-include", str(folder / "spy.h")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", shlex.join(command))
        patch.setenv("CUBEK_CACHE", str(folder))
        launch = selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)
    (library,) = folder.glob("*.so")
    took_part = (ctypes.c_int * 64).in_dll(ctypes.CDLL(str(library)), "took_part")

    def count():
        took_part[:] = [0] * 64
        assert (launch(torch.ones(12, 2, 4), torch.ones(12, 4, 3)) == 4).all()
        return sum(took_part)

    return count


def test_each_call_obeys_torchs_thread_count(threads_used):
    for threads in (3, 1, 4, 2):
        torch.set_num_threads(threads)
        assert threads_used() == threads


@pytest.mark.parametrize("threads", [1, 3])
def test_a_second_python_thread_obeys_it_too(threads_used, threads):
    torch.set_num_threads(threads)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads_used).result() == threads


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_torchs_openmp_runtime_is_the_only_one():
    blueprint = blueprint_of(first_tile(HOST_ISAS[0]), shares=Size(2, 1, 1))
    cubek.matmul(torch.ones(24, 8), torch.ones(8, 8), blueprint)
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    assert any(path.name.startswith("cpu-") for path in mapped)
    runtimes = [path for path in mapped if path.name.startswith(("libgomp", "libomp", "libiomp"))]
    # Another test may have imported scikit-learn, which keeps a private copy.
    assert len([path for path in runtimes if "scikit" not in str(path)]) == 1, runtimes


_FORKING_PROGRAM = (
    HASTY
    + """
import json, os, signal, sys
import torch
from cubek import Blueprint, matmul

first, second = (Blueprint.from_json(json.loads(text)) for text in sys.argv[1:])
a, b = torch.ones(24, 8), torch.ones(8, 8)

def child_status(blueprint):
    if not (pid := os.fork()):
        signal.alarm(20)
        os._exit(matmul(a, b, blueprint).tolist() != [[8] * 8] * 24)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

torch.set_num_threads(2)
torch.ones(2**20).add_(1)  # starts OpenMP's threads
print("before any kernel", child_status(first))
matmul(a, b, first)
print("the parent's kernel", child_status(first))
print("another kernel", child_status(second))
"""
)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_does_not_wait_for_its_parents_threads(pytestconfig):
    blueprints = [
        blueprint_of(first_tile(HOST_ISAS[0], along_k=along_k), shares=Size(2, 1, 1))
        for along_k in (False, True)
    ]
    done = subprocess.run(
        [sys.executable, "-c", _FORKING_PROGRAM, *(json.dumps(b.to_json()) for b in blueprints)],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.stdout.splitlines() == [
        "before any kernel 0",
        "the parent's kernel 0",
        "another kernel 0",
    ], done.stderr


_VOUCHING_PROGRAM = """
import json, os, signal, sys
import torch
from cubek import Blueprint, MatmulProblem
from cubek.kernels.cpu.device import CpuDevice
from cubek.kernels.cpu.launcher import keep_threads

def threads_started():
    signal.alarm(60)
    torch.set_num_threads(2)
    problem, blueprint = MatmulProblem(24, 8, 8), Blueprint.from_json(json.loads(sys.argv[1]))
    launch = CpuDevice().prepare(problem, blueprint, problem.geometry)
    before = len(os.listdir("/proc/self/task"))
    launch(torch.ones(24, 8), torch.ones(8, 8))
    return len(os.listdir("/proc/self/task")) - before

def in_a_fork(work):
    if not (pid := os.fork()):
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

keep_threads()  # this process is itself a fork
print(in_a_fork(threads_started))
print(in_a_fork(lambda: keep_threads() or threads_started()))
print(in_a_fork(lambda: keep_threads() or in_a_fork(threads_started)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_fork_that_is_vouched_for_keeps_its_threads_and_its_own_forks_do_not():
    blueprint = blueprint_of(first_tile(HOST_ISAS[0]), shares=Size(2, 1, 1))
    done = run_warm("python", "-c", _VOUCHING_PROGRAM, json.dumps(blueprint.to_json()))
    assert done.stdout.split() == ["0", "1", "0"], done.stderr
