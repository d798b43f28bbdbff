"""New tables are made ready in the background, and serve only after `refresh`."""

import threading
import weakref
from dataclasses import replace

import pytest
import torch
from starlette.responses import Response
from torch import nn

import cubek
from cubek import CubekError, CubekWarning, InputError, MatmulProblem, Table
from cubek.core.trial import State, Trial
from cubek.kernels.cpu import compiler
from cubek.kernels.discovery import current_toolchain, find_device
from cubek.runtime.dispatch import coverage, serving
from tests.autotune.watching import PATIENCE_S
from tests.runtime.tables import PROBLEM, cpu_blueprint, gpu_blueprint, table_of
from tests.service.clients.watched import hang, table_of_bytes

pytestmark = pytest.mark.torch


def multiply():
    a, b = torch.randn(8, 16), torch.randn(16, 24)
    torch.testing.assert_close(cubek.matmul(a, b), a @ b)


def tuned(problem=PROBLEM, **fields):
    return table_of("cpu", problem, cpu_blueprint(), **fields)


def poll():
    serving.current.subscription.ask_now(PATIENCE_S)


def test_nothing_changes_until_a_refresh_and_counts_run_across_it(service):
    cubek.use(service.url)
    multiply()
    service.publish(tuned())
    poll()
    multiply()
    assert cubek.stats() == cubek.Stats(vendor=2, misses={PROBLEM: 2})
    old = weakref.ref(serving.current.planner)
    assert cubek.refresh() == 2
    multiply()
    assert cubek.stats() == cubek.Stats(exact=1, vendor=2, misses={PROBLEM: 2})
    state = serving.current
    assert cubek.refresh(wait_s=PATIENCE_S) == 2 and serving.current is state
    assert service.statuses() == [200, 200, 304]
    assert old() is None


def test_the_thread_polls_unasked_and_a_refresh_does_not_wait_for_it(service):
    polled = threading.Event()
    cubek.use(service.url, poll_s=0.01)
    service.faults["GET"] = lambda *request: polled.set() or hang(*request)
    assert polled.wait(PATIENCE_S)
    multiply()
    assert cubek.refresh() == cubek.refresh("latest") == cubek.refresh(wait_s=0.01) == 1


@pytest.mark.usefixtures("no_first_checks")
def test_winners_are_compiled_before_the_switch_even_for_late_calls(service, monkeypatch):
    built, library = [], compiler.Compiler.library

    def watched(self, *build):
        built.append((threading.current_thread().name, build))
        return library(self, *build)

    monkeypatch.setattr(compiler.Compiler, "library", watched)
    cubek.use(service.url)
    service.publish(tuned())
    poll()
    assert not built
    multiply()
    poll()
    cubek.refresh()
    multiply()
    (ahead, compiled), (_, loaded) = built
    assert ahead == "cubek-table" and compiled == loaded


@pytest.mark.triton
@pytest.mark.usefixtures("no_first_checks")
def test_a_gpu_winner_is_compiled_for_the_strides_of_the_call_and_not_loaded(service, monkeypatch):
    from cubek.kernels.gpu.device import StandInDevice

    compiled, loaded = [], []
    monkeypatch.setattr(StandInDevice, "audit", lambda self, launches: compiled.append(launches))
    monkeypatch.setattr(StandInDevice, "load", lambda *_: loaded.append(1) or (lambda *_: None))
    cubek.use(service.url, device="stand-in")
    a, b = torch.ones(64, 80).half()[:, :64], torch.ones(64, 64).half()
    cubek.matmul(a, b)
    problem = MatmulProblem(64, 64, 64, "fp16")
    service.publish(table_of("stand-in", problem, gpu_blueprint(problem)))
    cubek.refresh(wait_s=PATIENCE_S)
    assert len(compiled) == 1 and not loaded
    cubek.matmul(a, b)
    cubek.matmul(a.contiguous(), b)
    ahead, strided, dense = (launches.steps for launches in compiled)
    assert ahead == strided != dense


def test_a_winner_that_does_not_compile_holds_no_table_back(service, monkeypatch):
    def broken(*_):
        raise compiler.CompileError("no")

    monkeypatch.setattr(compiler.Compiler, "library", broken)
    cubek.use(service.url)
    multiply()
    service.publish(tuned())
    assert cubek.refresh(wait_s=PATIENCE_S) == 2
    with pytest.warns(CubekWarning, match="failed to compile"):
        multiply()


def test_a_pin_holds_until_latest_is_named(service):
    service.publish(tuned())
    cubek.use(service.url, version=1)
    service.publish(tuned(trials=3))
    assert cubek.refresh(wait_s=PATIENCE_S) == 1
    assert cubek.refresh(version=2) == cubek.refresh(wait_s=PATIENCE_S) == 2
    assert serving.current.planner.table.entries == tuned().entries
    service.faults["GET"] = hang
    assert cubek.refresh(version=3) == 3  # it was made ready meanwhile
    assert cubek.refresh(version=1, wait_s=0.01) == 1  # from the copy
    with pytest.raises(CubekError, match="cannot switch to version 4"):
        cubek.refresh(version=4, wait_s=0.01)
    service.faults.clear()
    with pytest.raises(InputError, match="no table of version 4"):
        cubek.refresh(version=4)
    assert (cubek.refresh(), cubek.refresh("latest")) == (1, 3)


def test_a_pinned_version_drops_a_kernel_that_is_found_wrong_at_the_next_refresh(service):
    service.publish(table := tuned())
    cubek.use(service.url, version=2)
    multiply()
    (entry,), state = table.entries, service.client.state
    wrong = Trial(cpu_blueprint(), State.WRONG_RESULT)
    state.records.store.add_trial(entry.device, PROBLEM, entry.toolchain, wrong)
    state.table.update(thorough=True)
    poll()
    assert cubek.refresh(2) == 2
    multiply()
    assert (cubek.stats().exact, cubek.stats().vendor) == (1, 1)
    service.faults["GET"] = 503
    with pytest.warns(CubekWarning, match="from the copy"):
        cubek.use(service.url, version=2)
    assert not serving.current.planner.table.entries[0].finalists


def test_a_version_pinned_in_an_outage_is_fetched_after_it(service):
    service.publish(tuned())
    service.faults["GET"] = 502
    with pytest.warns(CubekWarning):
        cubek.use(service.url, version=1)
    service.faults.clear()
    assert cubek.refresh(wait_s=PATIENCE_S) == 1


def test_a_new_version_with_the_same_tag_is_still_a_new_version(service):
    cubek.use(service.url)
    service.publish()

    def unchanged(scope, receive, send):
        service.faults.clear()
        return Response(b"", 304, {"Cubek-Table-Version": "2"})(scope, receive, send)

    service.faults["GET"] = unchanged
    assert cubek.refresh(wait_s=PATIENCE_S) == 2


def test_a_stale_table_is_downloaded_once_and_passed_over(service):
    cubek.use(service.url, stale="error")
    multiply()
    old = replace(current_toolchain(find_device("cpu").hardware), torch="1.0")
    service.publish(tuned(toolchain=old))
    with pytest.warns(CubekWarning, match="is stale"):
        assert cubek.refresh(wait_s=PATIENCE_S) == cubek.refresh(wait_s=PATIENCE_S) == 1
    assert service.statuses() == [200, 200, 304]
    service.publish(tuned())
    assert cubek.refresh(wait_s=PATIENCE_S) == 3


def test_a_table_of_a_newer_format_is_passed_over(service):
    cubek.use(service.url)
    service.faults["GET"] = table_of_bytes(b'{"format": "cubek-table", "version": 99}')
    with pytest.warns(CubekWarning, match="upgrade"):
        assert cubek.refresh(wait_s=PATIENCE_S) == 1


def test_an_optimized_model_and_traced_graphs_follow_with_no_scan_at_the_switch(
    service, monkeypatch
):
    monkeypatch.setattr(coverage, "_left_out", set())
    service.publish(tuned(MatmulProblem(512, 512, 512)))
    cubek.use(service.url)
    model, x = cubek.optimize(nn.Linear(16, 24, bias=False)), torch.randn(8, 16)
    layer = coverage.Sketch.of("matmul", *PROBLEM.extents)
    assert not coverage.for_a_graph(serving.current.planner, [layer], "cpu")
    epoch = coverage.epoch
    service.publish(tuned(replace(PROBLEM, b_layout="col")))
    with torch.no_grad():
        model(x)
        poll()
        monkeypatch.setattr(coverage, "_families", None)
        assert coverage.epoch == epoch
        cubek.refresh()
        model(x), model(x)
    assert cubek.stats().exact == 2 and coverage.epoch != epoch


def test_a_second_use_ends_the_threads_and_a_failed_one_does_not(service):
    before = set(threading.enumerate())
    cubek.use(service.url, report_misses=True)
    started = set(threading.enumerate()) - before
    ours = [thread for thread in started if thread.name in ("cubek-table", "cubek-misses")]
    with pytest.raises(InputError):
        cubek.use("absent.json")
    service.publish(tuned())
    assert cubek.refresh(wait_s=PATIENCE_S) == 2
    cubek.use(Table())
    for thread in ours:
        thread.join(PATIENCE_S)
    assert [thread.is_alive() for thread in ours] == [False, False]
    assert cubek.refresh() is cubek.refresh("latest", wait_s=1) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"version": 1}, "only a service"),
        ({"version": "1"}, "'latest'"),
        ({"version": torch.tensor(1)}, "an int"),
        ({"wait_s": -1}, "wait_s is -1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        cubek.refresh(**arguments)
