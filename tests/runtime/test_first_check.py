"""Machine code that no sweep checked here runs once on private operands before it serves."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cubek
from cubek import ConvProblem, MatmulProblem
from cubek.core.errors import Refusal
from cubek.kernels import selection
from cubek.kernels.cpu import compiler
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.ops.matmul.cpu import CpuGemm
from cubek.runtime.dispatch import first_check, guards, miniature
from tests.gpu.blueprints import sized
from tests.runtime.exported import export_bundle
from tests.runtime.operand_views import assert_is_product, pair
from tests.runtime.tables import PROBLEM, cpu_blueprint, gpu_blueprint, table_of
from tests.runtime.test_built_in_tables import card, folder  # noqa: F401
from tests.runtime.test_use_serving import call, one_warning

pytestmark = pytest.mark.torch

COLUMNS = MatmulProblem(16, 32, 32, "fp16", a_layout="col")


@pytest.fixture
def checked(monkeypatch):
    """The problem of each check."""
    problems, checker = [], first_check.Checker
    monkeypatch.setattr(
        first_check, "Checker", lambda *given: problems.append(given[0]) or checker(*given)
    )
    return problems


@pytest.fixture
def wrong_library(monkeypatch, tmp_path):
    """As a compiler's fault would: the source is right, and the binary loses a term."""
    planted = tmp_path / "gemm.c"
    planted.write_text(
        f'#define launch right_launch\n#include "{CpuGemm.template}"\n#undef launch\n'
        "int launch(const struct plan *plan, const struct call *call) {\n"
        "    struct plan shorter = *plan;\n"
        "    shorter.k--;\n"
        "    return right_launch(&shorter, call);\n"
        "}\n"
    )
    library = compiler.Compiler.library

    def build(self, right):
        return library(self, replace(right, template=planted))

    monkeypatch.setattr(compiler.Compiler, "library", build)


def cpu_table(**fields):
    return table_of("cpu", PROBLEM, cpu_blueprint(), **fields)


def test_what_a_local_sweep_checked_is_not_checked_again(checked):
    cubek.use(cpu_table())
    call(9, 8)
    assert (checked, cubek.stats().vendor) == ([], 0)


@pytest.mark.filterwarnings("ignore:tuned with driver")
@pytest.mark.parametrize("source", ["built in", "bundle", "stale", "driver"])
def test_a_wrong_library_from_elsewhere_never_serves(
    request, wrong_library, checked, tmp_path, source
):
    if source == "built in":
        request.getfixturevalue("card").ships(PROBLEM)
    elif source == "bundle":
        export_bundle(cpu_table(), tmp_path / "tuned")
        cubek.use(tmp_path / "tuned")
    elif source == "stale":
        old = replace(cpu_table().entries[0].toolchain, compiler="older")
        cubek.use(cpu_table(toolchain=old), stale="serve")
    else:
        cubek.use(cpu_table(driver="another"))
    with pytest.warns(cubek.CubekWarning) as caught:
        call(8, 9, 8)
    assert sum("torch serves 8x24x16" in str(each.message) for each in caught) == 1
    assert len(caught) == 1 + (source == "driver")
    assert (checked, cubek.stats().vendor) == ([PROBLEM], 3)
    assert "sums of small integers are wrong" in cubek.explain(PROBLEM, "cpu").reason


def test_a_named_blueprint_that_is_wrong_is_refused(wrong_library, checked):
    for m in (8, 9):
        with pytest.raises(Refusal, match="failed its check on 8x24x16"):
            cubek.matmul(*pair(m), strategy=cpu_blueprint())
    assert checked == [PROBLEM]


def test_a_pass_lasts_for_the_process(checked):
    for m in (8, 9):
        cubek.use(cubek.Table())
        assert_is_product(cubek.matmul(*(operands := pair(m)), strategy=cpu_blueprint()), *operands)
        assert cubek.stats().named == 1
    assert checked == [PROBLEM]


def test_a_check_that_cannot_run_is_no_verdict(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("planted")

    with monkeypatch.context() as context, one_warning("could not be checked .planted"):
        context.setattr(first_check, "Checker", no_room)
        for m in (8, 9):
            cubek.matmul(*pair(m), strategy=cpu_blueprint())
    for m in (10, 8):
        cubek.matmul(*pair(m), strategy=cpu_blueprint())
    assert (cubek.stats().vendor, cubek.stats().named) == (2, 2)


def test_the_program_sees_nothing_of_a_check(checked, card):  # noqa: F811
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            raise AssertionError(f"a mode saw {function}")

    a, b = (each.requires_grad_() for each in pair(8))
    state = torch.get_rng_state()
    with cubek.capture() as seen:
        product = cubek.matmul(a, b, strategy=cpu_blueprint())
    assert (checked, seen.calls, seen.skipped) == ([PROBLEM], {PROBLEM: 1}, {})
    assert product.grad_fn and torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)

    first_check._verdicts.clear()
    card.ships(PROBLEM)
    with torch.autocast("cpu"), torch.device("meta"), Watching():
        assert cubek.explain(PROBLEM, "cpu").served == "exact"
    assert checked == [PROBLEM] * 2


def test_a_convolution_is_checked_on_a_small_one(checked):
    x, w = torch.randn(8, 32, 40, 40), torch.randn(32, 32, 3, 3)
    y = cubek.conv2d(x, w, strategy="conv_auto")
    torch.testing.assert_close(y, torch.conv2d(x, w), atol=1e-3, rtol=1e-3)
    assert [each.operations <= 2**25 for each in checked] == [True]


def columns(m):
    a, b = pair(m, 32, 32, torch.float16)
    a = a.t().contiguous().t()
    assert_is_product(cubek.matmul(a, b), a, b)


@pytest.fixture
def tuned_columns():
    """An odd M narrows the loads of a column-major A, which takes code that was never tuned."""
    table = table_of("interpreter", COLUMNS, gpu_blueprint(COLUMNS), no_vendor=True)
    cubek.use(table, device="interpreter")


@pytest.mark.triton
def test_a_borrowed_shapes_wrong_variant_goes_to_torch(tuned_columns, checked, monkeypatch):
    columns(16)
    monkeypatch.setattr(InterpreterDevice, "load", lambda *_: lambda *arguments: None)
    with one_warning("torch serves 15x32x32.*outputs are unwritten"):
        columns(15)
        columns(13)
    assert [each.m for each in checked] == [15]
    assert (cubek.stats().exact, cubek.stats().vendor) == (1, 2)


@pytest.mark.triton
def test_no_check_runs_in_a_capture_and_a_later_one_gets_the_kernel(
    tuned_columns, checked, monkeypatch
):
    capturing = True
    monkeypatch.setattr(guards, "is_capturing", lambda on_card: capturing)
    with one_warning("cannot be while a CUDA graph is captured"):
        columns(15)
        columns(16)
    assert (checked, cubek.stats().vendor, cubek.stats(reset=True).exact) == ([], 1, 1)
    for capturing in (False, True):  # noqa: B007
        columns(15)
    assert (len(checked), cubek.stats().nearest) == (1, 2)


@pytest.mark.triton
def test_code_that_only_long_strides_select_is_checked_with_them(checked, monkeypatch):
    def code_key(self, problem, blueprint, geometry):
        return blueprint, geometry.a_lead > 100

    def prepare(self, problem, blueprint, geometry):
        leads.append(geometry.a_lead)
        return real_prepare(self, problem, blueprint, geometry)

    problem, leads = MatmulProblem(8, 16, 32, "fp16", batch=2), []
    real_prepare = InterpreterDevice.prepare
    monkeypatch.setattr(InterpreterDevice, "code_key", code_key)
    monkeypatch.setattr(InterpreterDevice, "prepare", prepare)
    cubek.use(table_of("interpreter", problem, gpu_blueprint(problem)), device="interpreter")
    a, b = torch.ones(2, 8, 128).half()[..., :32], torch.ones(2, 32, 16).half()
    assert_is_product(cubek.matmul(a, b), a, b)
    assert (checked, leads, cubek.stats().exact) == ([problem], [128, 128], 1)


@pytest.mark.parametrize(
    "problem",
    [
        MatmulProblem(65537, 14336, 8200, "bf16", b_layout="col"),
        MatmulProblem(1, 128256, 4096, "bf16"),
        MatmulProblem(1023, 1024, 128, "fp16", batch=4096, a_layout="col"),
        ConvProblem((256, 256, 56, 56), (256, 256, 3, 3), "fp16", padding=1, layout="nhwc"),
        ConvProblem((256, 64, 56, 56), (64, 64, 3, 3), "fp16", layout="nhwc", pass_="wgrad"),
        ConvProblem((128, 960, 112, 112), (960, 1, 3, 3), "fp16", groups=960, layout="nhwc"),
    ],
    ids=str,
)
def test_a_huge_call_is_checked_on_a_small_one_with_the_same_code(problem):
    device = find_device("h100")
    device.torch_device = "cuda:0"
    blueprint = selection.infer(device, problem, f"{problem.op}_auto")
    small = miniature.miniature(device, problem, blueprint, dense := problem.geometry)
    assert 2**22 < small.problem.operand_bytes <= 2**25 and small.problem.operations <= 2**34
    code = device.code_key(small.problem, blueprint, small.geometry)
    assert code == device.code_key(problem, blueprint, dense)


def test_64_bit_offsets_are_checked_on_a_few_rows_or_not_at_all():
    device, problem = find_device("h100"), MatmulProblem(4096, 64, 64, "fp16")
    blueprint, dense = sized(device, problem, "matmul_pipelined"), problem.geometry
    wide = miniature.miniature(device, problem, blueprint, replace(dense, a_lead=2**25))
    assert wide.geometry.a_lead == 2**25 and sum(wide.spans()) < 2**26
    device.code_key = lambda problem, *_: problem
    huge = replace(problem, m=2**24)
    assert miniature.miniature(device, huge, blueprint, huge.geometry) is None
