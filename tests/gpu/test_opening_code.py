"""The checks of `benchmarks/gpu_code.py`: what a sweep opens with passes, and bad code fails."""

from pathlib import Path

import pytest

from cubek import MatmulProblem
from cubek.kernels.gpu import compiler

pytestmark = [pytest.mark.torch, pytest.mark.triton]


@pytest.fixture
def code(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return __import__("gpu_code")


@pytest.mark.parametrize(("m", "k"), [(1, 4096), (64, 1000), (4096, 4096)])
def test_the_first_candidates_have_no_spills_whole_loads_and_full_pipelines(code, m, k):
    problem = MatmulProblem(m, 6144, k, "bf16", b_layout="col")
    first = code.opening(problem)[:3]
    assert [code.faults_of(code.launches_of(problem, each)) for each in first] == [{}] * 3


def test_narrow_loads_and_a_missing_pipeline_are_found(code):
    def pipelined(problem):
        blueprint = code.selection.infer(code.H100, problem, "matmul_pipelined")
        launches = code.launches_of(problem, blueprint)
        compiled = compiler.compile_variant(code.H100.hardware, launches.multiply.variant)
        return launches.kernel, compiled.asm

    kernel, asm = pipelined(MatmulProblem(2048, 2048, 2048, "bf16"))
    assert code.load_fault(asm["ptx"]) is code.pipeline_fault(kernel, asm["ttgir"]) is None
    assert code.load_fault(asm["ptx"] + "ld.global.v2.b32 {%r1, %r2}") == "loads of 8 bytes"
    synchronous = asm["ttgir"].replace("async_copy_global_to_local", "load")
    assert "0 stages asked for ahead" in code.pipeline_fault(kernel, synchronous)
