"""Which entries of a table serve, what the user is told of the others, and what serving costs."""

import shlex
import sqlite3
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import cubek
from cubek.core.result import Timing
from cubek.kernels.cpu.compiler import CompileError, Compiler, find_compiler
from cubek.kernels.discovery import current_toolchain, find_device
from cubek.runtime.dispatch import serving
from tests.runtime.operand_views import assert_is_product, pair
from tests.runtime.tables import PROBLEM, cpu_blueprint, cpu_table_for_any_shape, result, table_of

pytestmark = pytest.mark.torch


def call(*lengths):
    for m in lengths:
        a, b = pair(m)
        assert_is_product(cubek.matmul(a, b), a, b)


@contextmanager
def one_warning(match):
    with pytest.warns(cubek.CubekWarning, match=match) as caught:
        yield
    assert len(caught) == 1


def use_winner(**fields):
    cubek.use(table_of("cpu", PROBLEM, cpu_blueprint(), **fields))


def test_a_win_serves_its_own_shape_and_near_ones(runs):
    use_winner()
    call(8, 11, 800)
    assert [run.problem.m for run in runs] == [8, 11]


@pytest.mark.parametrize("fields", [{"vendor": Timing(10.1, 0.0)}, {"contended": True}])
def test_torch_serves_where_ours_did_not_clearly_win(runs, fields):
    use_winner(**fields)
    call(8)
    assert not runs


@pytest.mark.parametrize("part", ["source", "compiler", "torch", "timing"])
def test_stale_entries_go_to_torch_with_one_warning_and_fresh_ones_serve(runs, part):
    hardware = find_device("cpu").hardware
    old = replace(current_toolchain(hardware), **{part: "older"})
    entries = [
        result(hardware, replace(PROBLEM, m=8), cpu_blueprint(), toolchain=old),
        result(hardware, replace(PROBLEM, m=9), cpu_blueprint(), toolchain=old),
        result(hardware, replace(PROBLEM, m=100), cpu_blueprint()),
    ]
    cubek.use(cubek.Table([hardware], entries))
    with one_warning(f"stale \\({part} older is now .*cubek-tune verify"):
        call(8, 8, 9, 10, 100)
    assert [run.problem.m for run in runs] == [100]


def test_a_driver_change_only_warns(runs):
    use_winner(driver="550.54")
    with one_warning("driver 550.54"):
        call(8, 8, 9)
    assert len(runs) == 3


def test_another_thread_count_goes_to_torch_until_it_is_set_back(runs):
    use_winner()
    call(8)
    torch.set_num_threads(3)
    with one_warning(r"nothing is tuned for \S+-3t \(only for \S+-1t\)"):
        call(8, 9)
    assert len(runs) == 1
    torch.set_num_threads(1)
    call(8)
    assert len(runs) == 2


def test_another_devices_table_goes_to_torch(runs):
    other = replace(find_device("cpu").hardware, id="other-cpu")
    cubek.use(cubek.Table([other], [result(other, PROBLEM, cpu_blueprint())]))
    with one_warning("only for other-cpu"):
        call(8, 9)
    assert not runs


def test_of_several_devices_the_one_at_hand_serves(runs):
    here = find_device("cpu").hardware
    other = replace(here, id="a-cpu")
    entries = [
        result(other, PROBLEM, cpu_blueprint(partition=(1, 1, 1))),
        result(here, PROBLEM, cpu_blueprint()),
    ]
    cubek.use(cubek.Table([other, here], entries))
    call(8)
    assert runs == [(PROBLEM, cpu_blueprint())]


def test_a_blueprint_that_fails_to_compile_is_tried_once(runs, monkeypatch):
    attempts = []

    def library(self, wanted):
        attempts.append(wanted)
        raise CompileError("planted fault")

    use_winner()
    monkeypatch.setattr(Compiler, "library", library)
    with one_warning("failed to compile or load, so torch serves: planted fault"):
        call(8, 8, 9, 10)
    assert (len(attempts), runs) == (1, [])


def test_a_library_that_fails_to_load_goes_to_torch(runs, tmp_path, monkeypatch):
    library = tmp_path / "gemm.so"
    library.write_text("not a library")
    monkeypatch.setattr(Compiler, "library", lambda *_: library)
    use_winner()
    with one_warning(library.name):
        call(8, 9)
    assert not runs


def test_a_cache_that_cannot_be_written_goes_to_torch(runs, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUBEK_CACHE", str(tmp_path / "file" / "cache"))
    use_winner()
    with one_warning("torch serves"):
        call(8, 9)
    assert not runs


@pytest.mark.parametrize(
    "changes", [{"strategy": "from_a_later_release"}, {"knobs": {"isa": "-Ofast", "pack": "ab"}}]
)
def test_an_edited_blueprint_in_a_table_goes_to_torch(runs, changes):
    cubek.use(table_of("cpu", PROBLEM, replace(cpu_blueprint(), **changes)))
    with one_warning("torch serves"):
        call(8, 9)
    assert not runs


def test_with_no_compiler_torch_serves_and_the_warning_names_the_remedy(runs, monkeypatch):
    use_winner()
    monkeypatch.setenv("CC", "no-such-compiler")
    current_toolchain.cache_clear()
    with one_warning("no working C compiler .* install gcc"):
        call(8, 9)
    assert not runs


def test_a_warning_points_at_the_callers_line():
    use_winner(driver="550.54")
    with pytest.warns(cubek.CubekWarning) as caught:
        call(8)
    assert caught[0].filename == __file__


def test_serving_many_lengths_times_nothing_stores_nothing_and_compiles_once(
    runs, tmp_path, monkeypatch
):
    wrapper, log = tmp_path / "cc.sh", tmp_path / "compiles"
    real = shlex.join(find_compiler().command)
    wrapper.write_text(f'echo "$*" >> {shlex.quote(str(log))}\nexec {real} "$@"\n')
    monkeypatch.setenv("CC", shlex.join(["sh", str(wrapper)]))
    monkeypatch.setenv("CUBEK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(serving, "REMEMBERED_CALLS", 100)
    current_toolchain.cache_clear()
    cubek.use(cpu_table_for_any_shape())
    a, b = pair(500)
    expected, remembered = a @ b, []
    with monkeypatch.context() as barred:
        for owner, name in (
            (time, "perf_counter"),
            (time, "perf_counter_ns"),
            (sqlite3, "connect"),
        ):
            barred.setattr(owner, name, None)
        for m in range(1, 501):
            assert torch.equal(cubek.matmul(a[:m], b), expected[:m])
            remembered.append(len(serving.current.launches))
    assert [run.problem.m for run in runs] == list(range(1, 501))
    assert log.read_text().count("cpu.c") == 1
    assert max(remembered) == 100
    assert {path.name for path in tmp_path.iterdir()} == {"cc.sh", "compiles", "cache"}
