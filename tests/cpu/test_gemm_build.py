"""What the C compiler is asked for, what it makes, and the cache that keeps it."""

import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import cubek
from cubek.core.errors import Cause, Refusal
from cubek.core.tiling import Size
from cubek.kernels import selection
from cubek.kernels.cpu import compiler
from cubek.kernels.cpu.compiler import ISAS, CompileError, find_compiler
from cubek.kernels.cpu.device import CpuDevice
from cubek.kernels.cpu.microkernel import RegisterTile
from cubek.ops.matmul.cpu import CpuGemm
from cubek.ops.matmul.problem import MatmulProblem
from tests.cpu.gemm_cases import (
    FLOAT_ISAS,
    HOST_ISAS,
    blueprint_of,
    both_forms,
    needs_vectors,
    tile_name,
)
from tests.cpu.gemm_driver import compiler_for

pytestmark = [pytest.mark.torch, needs_vectors]

VECTOR_FMA = {
    "avx512": r"vfmadd\d+ps\s.*%zmm",
    "avx2": r"vfmadd\d+ps\s.*%ymm",
    "neon": r"fmla(\s+v\d+)?\.4s",
}


@pytest.fixture
def tile():
    """The quickest to build."""
    return RegisterTile(ISAS[HOST_ISAS[-1]], 1, 1, along_k=True)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def built(tile, request):
    """The one library in `cache`, copied from the shared one."""
    shared = find_compiler().library(library(tile))
    (folder := request.getfixturevalue("cache")).mkdir(0o700)
    return Path(shutil.copy(shared, folder))


def library(tile):
    return compiler.Library(CpuGemm.template, tile)


def launch_of(tile):
    problem, blueprint = MatmulProblem(2, 2, 2), blueprint_of(tile, shares=Size(2, 1, 1))
    return selection.prepare(CpuDevice(), problem, blueprint, problem.geometry)


def assert_multiplies(launch):
    a = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert launch(a, a).tolist() == [[7, 10], [15, 22]]


@pytest.mark.parametrize("tile", both_forms(FLOAT_ISAS), ids=tile_name)
def test_every_sum_of_a_tile_is_a_vector_fma(tile):
    assembly = compiler_for(tile.isa.name).assembly(library(tile))
    assert len(re.findall(VECTOR_FMA[tile.isa.name], assembly)) >= tile.rows * tile.vectors_across
    assert ("%zmm" in assembly) == (tile.isa.name == "avx512")


@pytest.mark.parametrize("isa", FLOAT_ISAS)
def test_a_tile_has_one_loop_that_prefetches_b_and_one_that_does_not(isa):
    tile = RegisterTile(ISAS[isa], 6, 2 * ISAS[isa].lanes, along_k=False)
    runs = re.split(r"(?m)^\.?L\w+:", compiler_for(isa).assembly(library(tile)))
    whole = [run for run in runs if len(re.findall(VECTOR_FMA[isa], run)) >= 2 * 12]  # unrolled
    assert {bool(re.search(r"prefetcht0|pldl1keep", run, re.I)) for run in whole} == {False, True}


@pytest.mark.parametrize("tile", both_forms(FLOAT_ISAS), ids=tile_name)
def test_no_flag_loosens_arithmetic_or_ties_a_build_to_its_host(tile):
    flags = " ".join(compiler.Compiler(("cc",), "", openmp=True).arguments(library(tile)))
    assert not re.search("-math|-Ofast|no-signed-zeros|native", flags)


def test_a_library_is_built_once(tile, cache, monkeypatch):
    built = find_compiler().library(library(tile))
    monkeypatch.setattr(compiler, "_run", lambda *_: pytest.fail("it compiled again"))
    assert find_compiler().library(library(tile)) == built
    assert list(cache.iterdir()) == [built]


def test_threads_that_build_together_leave_one_whole_library(tile, cache):
    with ThreadPoolExecutor(3) as pool:
        for launch in pool.map(launch_of, [tile] * 3):
            assert_multiplies(launch)
    assert len([each for each in cache.iterdir() if not each.name.startswith("native-")]) == 1


def test_an_edited_template_is_built_afresh_and_its_failure_leaves_nothing(
    tile, built, tmp_path, monkeypatch
):
    edited = tmp_path / "gemm.c"
    edited.write_text("#error planted\n")
    monkeypatch.setattr(CpuGemm, "template", edited)
    with pytest.raises(CompileError, match="planted"):
        find_compiler().library(library(tile))
    assert list(built.parent.iterdir()) == [built]


def test_an_edited_header_is_another_library(tile, built, tmp_path, monkeypatch):
    headers = shutil.copytree(compiler.HEADERS, tmp_path / "headers")
    monkeypatch.setattr(compiler, "HEADERS", headers)
    assert find_compiler().library(library(tile)) == built
    (headers / "pack.h").write_text((headers / "pack.h").read_text() + "\n")
    assert find_compiler().library(library(tile)) != built


@pytest.mark.parametrize("kept", [0, 5000], ids=["empty", "truncated"])
def test_a_corrupt_library_is_built_again(tile, built, kept):
    built.write_bytes(built.read_bytes()[:kept])
    assert_multiplies(launch_of(tile))
    assert list(built.parent.iterdir()) == [built]


def test_a_library_that_others_could_have_changed_is_built_again(tile, built):
    built.write_bytes(b"planted")
    compiler._seal(built)
    built.chmod(0o666)
    assert_multiplies(launch_of(tile))
    assert built.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("spelling", [".", "~"])
def test_the_cache_may_be_named_relative_to_here_or_home(tile, spelling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUBEK_CACHE", spelling)
    assert_multiplies(launch_of(tile))
    assert len(list(tmp_path.glob("*.so"))) == 1


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "true", "gcc 'unclosed"])
def test_without_a_working_compiler_a_named_strategy_is_refused(command, monkeypatch):
    monkeypatch.setenv("CC", command)
    with pytest.raises(Refusal, match="install gcc, or set CC") as raised:
        cubek.matmul(torch.ones(2, 1013), torch.ones(1013, 2), "cpu_gemm")
    assert raised.value.cause == Cause.TOOLCHAIN


def test_without_openmp_the_kernels_run_and_a_note_says_so(tile, cache, tmp_path, monkeypatch):
    wrapper = tmp_path / "cc.sh"
    real = shlex.join(find_compiler().command)
    wrapper.write_text(f'case "$*" in *-fopenmp*) exit 1;; esac\nexec {real} "$@"\n')
    monkeypatch.setenv("CC", shlex.join(["sh", str(wrapper)]))
    assert_multiplies(launch_of(tile))
    assert "one thread" in CpuDevice().notes()[0]
    assert "no OpenMP" in CpuDevice().toolchain().compiler
