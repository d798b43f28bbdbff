"""A thread that ends early helps the others, and the sums do not show who made them."""

import ctypes
import shlex
from dataclasses import replace

import pytest
import torch

import cubek
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import find_compiler
from cubek.kernels.cpu.device import CpuDevice
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.problem import MatmulProblem
from tests.cpu.gemm_cases import (
    HOST_ISAS,
    Case,
    blueprint_of,
    exact_product,
    first_tile,
    needs_openmp,
    needs_vectors,
)
from tests.cpu.gemm_driver import Driver

pytestmark = [pytest.mark.torch, needs_vectors, needs_openmp]

# The second thread stalls as it allocates, until all of C is written or it has waited 20 s.
_STALL = """
#include <omp.h>
#include <stdlib.h>
#include <unistd.h>
volatile float *watched;
long count, gave_up;
static void stall(void) {
    for (long i = 0, naps = 0; omp_get_thread_num() == 1 && i < count && !gave_up; i++)
        while (!watched[i] && !(gave_up = ++naps > 20000)) usleep(1000);
}
#define aligned_alloc(...) (stall(), aligned_alloc(__VA_ARGS__))
"""


@pytest.mark.parametrize("shares", [Size(2, 1, 1), Size(1, 2, 1), Size(2, 2, 1)], ids=str)
def test_a_stalled_threads_shares_are_done_by_another(shares, tmp_path_factory, monkeypatch):
    (folder := tmp_path_factory.getbasetemp() / "stall").mkdir(exist_ok=True)
    (folder / "stall.h").write_text(_STALL)
    command = [*find_compiler().command, "-include", str(folder / "stall.h")]
    monkeypatch.setenv("CC", shlex.join(command))
    monkeypatch.setenv("CUBEK_CACHE", str(folder))
    torch.set_num_threads(2)
    problem, tile = MatmulProblem(400, 256, 128), first_tile(HOST_ISAS[0])
    blueprint = blueprint_of(tile, partition=Size(64, 1, 32), shares=shares)
    launch = selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)
    library, out = ctypes.CDLL(str(*folder.glob("*.so"))), torch.zeros(400, 256)
    ctypes.c_void_p.in_dll(library, "watched").value = out.data_ptr()
    ctypes.c_long.in_dll(library, "count").value = out.numel()
    launch(torch.ones(400, 128), torch.ones(128, 256), out=out)
    assert not ctypes.c_long.in_dll(library, "gave_up").value
    assert (out == 128).all()


@pytest.mark.parametrize("along_k", [False, True], ids=["along_n", "along_k"])
def test_threads_that_join_stay_inside_their_buffers(along_k, tmp_path):
    tile = first_tile(HOST_ISAS[0], along_k=along_k)
    driver = Driver(tile, tmp_path)
    # One share is far shorter than the others, or empty, so its thread comes to help.
    for m, n, shares in ((701, 17, Size(1, 3, 1)), (613, 150, Size(2, 2, 1))):
        for layout, pack in (("row", "b"), ("row", "ab"), ("col", "ab")):
            problem = MatmulProblem(m, n, 1601, a_layout=layout)
            blueprint = blueprint_of(tile, partition=Size(37, 1, 9), shares=shares, pack=pack)
            case = Case(problem, blueprint, problem.geometry)
            a, b = case.operands()
            for answer in driver.run(case, a, b, threads=3):
                assert answer.status == 0
                assert torch.equal(answer.out.flatten(), exact_product(a, b).flatten())


def assert_same_bits_on_any_threads(call, expected):
    torch.set_num_threads(1)
    alone = call()
    torch.testing.assert_close(alone, expected, rtol=1e-4, atol=1e-3)
    for threads in (2, 3, 5) * 4:
        torch.set_num_threads(threads)
        assert torch.equal(call(), alone)


@pytest.mark.parametrize("shares", [Size(1, 3, 1), Size(3, 1, 1), Size(1, 1, 7)], ids=str)
def test_a_fused_product_has_the_same_bits_whoever_helps(shares):
    x, w, bias = torch.randn(450, 700), torch.randn(141, 700), torch.randn(141)
    blueprint = blueprint_of(first_tile(HOST_ISAS[0]), partition=Size(23, 1, 48), shares=shares)
    expected = torch.relu(x @ w.T + bias)
    assert_same_bits_on_any_threads(lambda: cubek.linear(x, w, bias, "relu", blueprint), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_so_has_a_convolution(layout):
    x, w = (
        torch.randn(shape).to(memory_format=layout) for shape in ((1, 96, 30, 30), (200, 96, 3, 3))
    )
    name = "channels_last" if layout is torch.channels_last else "contiguous"
    problem = ConvProblem(x.shape, w.shape, layout=name)
    best = selection.infer(CpuDevice(), problem, "cpu_conv")
    blueprint = replace(best, tiling=replace(best.tiling, stage=Size(1, 3, 1)), split_k=1)
    torch.set_num_threads(5)
    geometry = problem.geometry
    launch = selection.prepare(CpuDevice(), problem, blueprint, geometry)
    assert_same_bits_on_any_threads(lambda: launch(x, w), torch.conv2d(x, w))
