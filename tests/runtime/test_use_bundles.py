"""A bundle serves the CPU with no compiler, and says what is wrong where it cannot."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import cubek
from cubek import ConvProblem, MatmulProblem, Table
from cubek.kernels import selection
from cubek.kernels.cpu import device as cpu_device
from cubek.kernels.cpu.compiler import CompileError, Compiler
from cubek.kernels.discovery import current_toolchain, find_device
from cubek.lookup.bundle import file_name
from tests.cli import commands
from tests.runtime.exported import export_bundle
from tests.runtime.locked_server import serve_locked
from tests.runtime.operand_views import assert_same, integers
from tests.runtime.tables import PROBLEM, cpu_blueprint, result, table_of
from tests.runtime.test_use_serving import call, one_warning

pytestmark = pytest.mark.torch


@pytest.fixture
def bundle(tmp_path):
    folder = tmp_path / "tuned"
    written = export_bundle(table_of("cpu", PROBLEM, cpu_blueprint(), no_vendor=True), folder).json
    assert (written["bundle"]["binaries"], written["bundle"]["left_out"]) == (
        2,
        [],
    )  # with the launcher
    return folder


@pytest.fixture
def remove_compiler(monkeypatch):
    def remove():
        monkeypatch.setenv("CC", "no-such-compiler")
        current_toolchain.cache_clear()

    return remove


def library_of(bundle):
    (library,) = (p for p in (bundle / "binaries").iterdir() if b"note_fork" in p.read_bytes())
    return library


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_a_moved_bundle_serves_with_nothing_writable_and_no_compiler(bundle, tmp_path):
    moved, lengths = bundle.rename(tmp_path / "another name"), [1, 8, 33, 8192]
    products = [(m, 24, 16, "fp32", "row") for m in lengths]
    steps = [{"table": table, "products": products} for table in (moved, moved / "table.json")]
    bundled, plain = serve_locked(tmp_path / "home", steps)
    assert bundled == {"ours": lengths, "right": True, "warnings": [], "refused": []}
    assert (plain["ours"], plain["right"]) == ([], True)
    assert "no working C compiler" in plain["warnings"][0]


def test_fused_products_and_convolutions_are_bundled_too(runs, tmp_path, remove_compiler):
    device, linear = find_device("cpu"), replace(PROBLEM, b_layout="col", epilogue="bias_relu")
    conv = ConvProblem((1, 4, 6, 6), (8, 4, 3, 3))
    winners = {linear: cpu_blueprint(), conv: selection.infer(device, conv, "conv_auto")}
    entries = [result(device.hardware, *winner) for winner in winners.items()]
    assert export_bundle(Table([device.hardware], entries), tmp_path / "tuned").status == 0
    remove_compiler()
    cubek.use(tmp_path / "tuned")
    x, w, bias = integers(9, 16), integers(24, 16), integers(24)
    assert_same(cubek.linear(x, w, bias, "relu"), functional.linear(x, w, bias).relu())
    x, w = integers(2, 4, 7, 7), integers(8, 4, 3, 3)
    assert_same(cubek.conv2d(x, w), functional.conv2d(x, w))
    assert [run.blueprint for run in runs] == list(winners.values())


def test_what_serves_a_laid_out_weight_after_a_disturbed_race_is_bundled(tmp_path, remove_compiler):
    problem = MatmulProblem(1, 32, 128, weight_format="int8")
    blueprint = selection.infer(find_device("cpu"), problem, "matmul_auto")
    export_bundle(table_of("cpu", problem, blueprint, contended=True), tmp_path / "tuned")
    remove_compiler()
    cubek.use(tmp_path / "tuned")
    x, values = integers(1, 128), integers(32, 128)
    weight = cubek.QuantizedWeight(values.char(), torch.ones(32), format="int8")
    assert_same(cubek.linear(x, weight), x @ values.T)
    assert (cubek.stats().exact, cubek.stats().vendor) == (1, 0)


def test_the_run_command_takes_a_bundle_and_needs_no_lock(bundle, remove_compiler, monkeypatch):
    remove_compiler()
    monkeypatch.setenv("CUBEK_LOCKS", str(bundle / "table.json" / "locks"))
    done = commands.call("cubek-run matmul 9x24x16 --json --table", bundle)
    assert (done.json["strategy"], done.json["match"]) == ("cpu_gemm", "nearest")
    assert done.json["sources"] == [PROBLEM.to_json()]
    assert "cannot lock cpu" in done.err


def test_a_bundle_named_by_a_relative_path_outlives_a_change_of_folder(
    runs, bundle, remove_compiler, monkeypatch
):
    remove_compiler()
    monkeypatch.chdir(bundle.parent)
    cubek.use(bundle.name)
    monkeypatch.chdir(bundle)
    call(8)
    assert len(runs) == 1


def truncate(library):
    library.write_bytes(library.read_bytes()[:4096])


def swap_for_text(library):
    """As whole as the manifest can tell, but nothing that this machine loads."""
    other = library.with_name(file_name(b"text", ".so"))
    other.write_bytes(b"text")
    edit(library.parents[1] / "bundle.json", library.name, other.name)


DAMAGE = [
    (truncate, r"\.so is damaged"),
    (lambda library: shutil.rmtree(library.parent), r"cannot read \S+\.so: No such file"),
    (swap_for_text, "does not load here"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE)
def test_a_bad_binary_is_compiled_again_or_left_to_torch(
    runs, bundle, remove_compiler, damage, message
):
    damage(library_of(bundle))
    cubek.use(bundle)
    with one_warning(f"{message}.*so it was compiled here.*export --compiled"):
        call(8, 9)
    assert len(runs) == 2
    remove_compiler()
    cubek.use(bundle)
    with one_warning(f"{message}.*torch serves: no working C compiler"):
        call(8, 9)
    assert len(runs) == 2


def test_binaries_of_other_code_are_never_loaded(runs, bundle, remove_compiler):
    source = current_toolchain(find_device("cpu").hardware).source
    for name in ("bundle.json", "table.json"):
        edit(bundle / name, source, "older")
    digest = cpu_device.library_of(cubek.MatmulProblem(1, 1, 1), cpu_blueprint()).digest()
    edit(bundle / "bundle.json", digest, "other code")
    remove_compiler()
    cubek.use(bundle)
    with one_warning("stale .source older is now .*verify"):
        call(8)
    cubek.use(bundle, stale="serve")
    with one_warning("torch serves.*no working C compiler"):
        call(8)
    assert not runs


def test_a_winner_that_does_not_compile_is_left_out_and_named(runs, tmp_path, monkeypatch):
    def library(*_):
        raise CompileError("planted fault")

    monkeypatch.setattr(Compiler, "library", library)
    done = export_bundle(table_of("cpu", PROBLEM, cpu_blueprint()), tmp_path / "tuned")
    assert done.json["bundle"]["left_out"] == [
        f"{each}: planted fault" for each in ("the launcher", cpu_blueprint())
    ]
    assert "warning: the bundle goes without cpu_gemm" in done.err
    cubek.use(tmp_path / "tuned")
    with one_warning("the bundle has no binary for .*torch serves"):
        call(8, 9)
    assert not runs


def test_another_processors_entries_are_kept_without_binaries(tmp_path):
    other = replace(find_device("cpu").hardware, id="other-cpu", arch="riscv64")
    table = Table([other], [result(other, PROBLEM, cpu_blueprint())])
    done = export_bundle(table, tmp_path / "tuned")
    assert "goes without all of other-cpu: it is riscv64" in done.err
    assert json.loads((tmp_path / "tuned" / "bundle.json").read_text())["builds"] == {}
    assert cubek.load(tmp_path / "tuned").entries == table.entries


def test_exporting_needs_a_compiler(tmp_path, remove_compiler):
    table = table_of("cpu", PROBLEM, cpu_blueprint())
    remove_compiler()
    done = export_bundle(table, tmp_path / "tuned")
    assert done.status == 2
    assert "no working C compiler" in done.err
    assert not (tmp_path / "tuned").exists()


def test_a_plain_export_does_not_replace_a_bundle(bundle):
    done = commands.call("cubek-tune export", bundle)
    assert done.status == 2
    assert "is a bundle; add --compiled" in done.err
