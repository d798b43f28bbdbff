"""What a process that has opted in tells the service."""

import multiprocessing
import os
import warnings
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import cubek
from cubek import CubekWarning, MatmulProblem, Table
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.kernels.discovery import find_device
from cubek.runtime.dispatch import coverage, serving
from cubek.runtime.sources.service import subscription
from tests.autotune.watching import PATIENCE_S, wait_until
from tests.runtime.fused_operands import INT4_LAYER, assert_rounds, int4_layer
from tests.runtime.models import Net, images, seeded
from tests.runtime.tables import PROBLEM, cpu_blueprint, gpu_blueprint, table_of
from tests.service.clients.watched import report_now
from tests.service.running import POLICY, working

pytestmark = pytest.mark.torch


def multiply(times=1, m=8):
    for _ in range(times):
        cubek.matmul(torch.ones(m, 16), torch.ones(16, 24))


def here(problem=PROBLEM):
    return find_device("cpu").hardware.id, problem


def test_a_quantized_weights_miss_is_tuned_by_a_worker_and_comes_back(request, monkeypatch):
    monkeypatch.setitem(POLICY, "miss_trials", 2)
    service = request.getfixturevalue("service")
    (x, weight), device = int4_layer(), find_device("cpu")
    cubek.use(service.url, report_misses=True)
    cubek.linear(x, weight)
    report_now()
    assert service.misses == {here(INT4_LAYER): 1}
    with (
        closing(BuildPool()) as builds,
        working(service.client, lambda: LocalExecutor(device, builds)),
    ):
        wait_until(service.client.state.records.store.table, "the miss was tuned")
    service.client.state.table.update()
    cubek.refresh(wait_s=PATIENCE_S)
    entry = serving.current.planner.table.lookup(INT4_LAYER, device.hardware.id).entry
    assert (entry.problem, entry.own().blueprint.strategy) == (INT4_LAYER, "cpu_packed")
    exact = x.double() @ weight.dequantize(torch.float64).t()
    assert_rounds(cubek.linear(x, weight), exact, x.dtype)


def test_nothing_is_sent_unless_asked_for(service):
    cubek.use(service.url)
    multiply()
    cubek.refresh(wait_s=PATIENCE_S)
    cubek.use(Table())
    assert not service.statuses("POST")


def test_each_call_is_reported_once_across_resets_and_refreshes(service):
    cubek.use(service.url, report_misses=True)
    multiply(3)
    assert cubek.stats(reset=True).misses == {PROBLEM: 3}
    multiply(2)
    report_now()
    report_now()
    assert service.misses == {here(): 5} and len(service.batches) == 1
    assert cubek.stats().misses == {PROBLEM: 2}
    multiply()
    service.publish(table_of("cpu", PROBLEM, cpu_blueprint()))
    cubek.refresh(wait_s=PATIENCE_S)
    multiply(4)
    multiply(m=9)
    cubek.use(Table())
    assert service.misses == {here(): 6, here(replace(PROBLEM, m=9)): 1}


@pytest.mark.parametrize("fault", ["stale", "contended"])
def test_an_entry_that_cannot_serve_is_reported(service, fault):
    table = table_of("cpu", PROBLEM, cpu_blueprint())
    (entry,) = table.entries
    older = replace(entry.toolchain, torch="1")
    spoilt = replace(entry, toolchain=older) if fault == "stale" else replace(entry, contended=True)
    service.publish(Table(table.devices.values(), [spoilt]))
    cubek.use(service.url, report_misses=True)
    with warnings.catch_warnings(action="ignore"):  # that it is stale
        multiply(3)
    report_now()
    assert service.misses == {here(): 3}


def test_a_device_that_the_table_lacks_is_reported_with_no_warning(service):
    problem = MatmulProblem(64, 64, 64, "fp16")
    service.publish(table_of("interpreter", problem, gpu_blueprint(problem)))
    cubek.use(service.url, report_misses=True)
    multiply()
    with torch.autocast("cpu"):
        multiply()
    report_now()
    assert service.misses == {here(): 1, here(replace(PROBLEM, dtype="bf16", out_dtype="bf16")): 1}


@pytest.mark.parametrize("reports", [True, False])
def test_only_a_reporting_process_counts_the_layers_that_torch_serves(service, reports):
    cubek.use(service.url, report_misses=reports)
    model = cubek.optimize(seeded())
    with torch.no_grad():
        for _ in range(3):
            model(images())
    assert cubek.stats().vendor == Net.PRODUCTS * (3 if reports else 1)
    planner, layer = serving.current.planner, coverage.Sketch.of("matmul", 8, 24, 16, 1)
    assert coverage.may_win(planner, layer, "cpu") == reports
    assert not coverage.may_win(planner, layer._replace(traits=(("dtype", "other"),)), "cpu")
    cubek.use(Table())
    assert service.misses.total() == Net.PRODUCTS * 3 * reports
    assert {problem.op for _, problem in service.misses} == (
        {"matmul", "conv"} if reports else set()
    )


def test_reports_are_cut_to_size_with_the_most_called_first(service, monkeypatch):
    monkeypatch.setattr(subscription, "_MOST_IN_A_REPORT", 2)
    cubek.use(service.url, report_misses=True)
    for m in (2, 3, 4):
        multiply(m, m)
    report_now()
    assert [[miss["calls"] for miss in batch] for batch in service.batches] == [[4, 3], [2]]


@pytest.mark.parametrize(
    ("status", "message", "delivered"),
    [
        (503, "wait", 3),
        (429, "wait", 3),
        (404, "wait", 3),
        (401, "wait", 3),
        (422, "dropped", 1),
        (403, "longer", 0),
    ],
)
def test_a_report_that_fails(service, status, message, delivered):
    cubek.use(service.url, report_misses=True)
    service.faults["POST"] = status
    with pytest.warns(CubekWarning, match=message) as warned:
        for _ in range(2):
            multiply()
            report_now()
    service.faults.clear()
    multiply()
    cubek.use(Table())
    assert len(warned) == 1 and service.misses.total() == delivered


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_polls_and_reports_its_own_calls_as_it_exits(service):
    def child():
        multiply(10)
        assert cubek.refresh(wait_s=PATIENCE_S) == 2
        multiply(100)

    cubek.use(service.url, report_misses=True)
    multiply()
    service.publish()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(PATIENCE_S)
    process.kill()
    assert process.exitcode == os.EX_OK and service.misses == {here(): 110}
    report_now()
    assert service.misses == {here(): 111}
