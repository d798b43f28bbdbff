"""Torch's own calls served from a table, as they are in each process under `cubek-tune exec`."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import cubek
from cubek import MatmulProblem, Table
from cubek.core.result import Timing
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.conv.vendor import VendorConv
from cubek.runtime.intercept import hooks
from tests.runtime.conv_operands import RAW
from tests.runtime.models import applied, shifted, table_winning
from tests.runtime.tables import (
    PROBLEM,
    cpu_blueprint,
    cpu_table_for_any_shape,
    result,
    table_of,
)

pytestmark = pytest.mark.torch


def test_each_captured_call_of_a_training_step_is_an_exact_hit(monkeypatch):
    def prepare(device, problem, blueprint, geometry):  # our CPU kernels have no gradients
        return lambda *operands: ran.append(problem) or VendorConv(problem)(*operands)

    ran = []
    monkeypatch.setattr(selection, "prepare", prepare)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, stride=2), nn.Flatten(2)
    )
    x = torch.randn(2, 3, 9, 9)

    def step():
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))

    with cubek.capture() as seen:
        expected = step()
    hardware = find_device("cpu").hardware
    with applied(Table([hardware], [result(hardware, each, RAW) for each in seen.calls])):
        torch.testing.assert_close(step(), expected, atol=1e-4, rtol=1e-4)
    assert sorted(ran) == sorted(seen.calls)
    assert cubek.stats() == cubek.Stats(exact=5)


def test_products_and_their_gradients_are_served(runs):
    a, b = torch.randn(8, 16, requires_grad=True), torch.randn(16, 24, requires_grad=True)

    def step():
        y = (a @ b).relu_()
        return y, torch.autograd.grad(y.sum() + (a @ b).sum(), (a, b))

    expected = step()
    with applied(cpu_table_for_any_shape()), cubek.capture() as seen:
        torch.testing.assert_close(step(), expected, atol=1e-4, rtol=1e-4)
    assert len(runs) == sum(seen.calls.values()) == 6


def test_a_bias_is_fused_and_any_other_addend_is_left_to_torch(runs):
    a, b, bias = torch.randn(8, 16), torch.randn(16, 24), torch.randn(24)
    biased = replace(PROBLEM, epilogue="bias")
    hardware = find_device("cpu").hardware
    entries = [result(hardware, each, cpu_blueprint()) for each in (PROBLEM, biased)]

    def calls():
        return [
            torch.addmm(bias, a, b),
            torch.addmm(bias[None], a, b, out=torch.empty(8, 24)),
            torch.addmm(bias, a, b, alpha=2),
            torch.addmm(bias, a, b, beta=0),
            torch.addmm(bias[:8, None], a, b),
            torch.addmm(bias[0], a, b),
            torch.ones(8, 24).addmm_(a, b),
        ]

    expected = calls()
    with applied(Table([hardware], entries)):
        torch.testing.assert_close(calls(), expected)
    assert [run.problem for run in runs] == [biased, biased]


def test_torch_keeps_its_errors_and_its_ways_with_out(runs):
    a, b = torch.randn(8, 16), torch.randn(16, 24)
    expected, outs = a @ b, [torch.empty(0), torch.empty(24, 8).t(), torch.empty(8, 24)]
    with applied(cpu_table_for_any_shape()):
        for out in outs:
            assert torch.mm(a, b, out=out) is out
        for bad in (lambda: torch.mm(a[None], b), lambda: a @ a, lambda: a @ b.double()):
            with pytest.raises(RuntimeError):
                bad()
        with pytest.raises(RuntimeError, match="dtype"):
            torch.mm(a, b, out=torch.empty(8, 24, dtype=torch.int8))
        cubek.matmul(a, b, strategy="vendor")
    torch.testing.assert_close(outs, [expected] * 3)
    assert len(runs) == 1


def test_only_operators_that_the_table_can_win_get_a_hook():
    lost = table_of("cpu", PROBLEM, cpu_blueprint(), vendor=Timing(1.0, 0.0))

    def hooked(table):
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        with applied(table):
            return {name for name in hooks.READERS if has_kernel(f"aten::{name}", "BackendSelect")}

    assert not hooked(lost)
    won = hooked(table_of("cpu", MatmulProblem(8, 24, 16), cpu_blueprint()))
    assert "mm" in won and not {"addmm", "_convolution", "_scaled_mm"} & won


@pytest.mark.parametrize(
    "fields, is_met",
    [({}, False), ({"weight_format": "packed"}, False), ({"weight_format": "int8"}, True)],
)
def test_linear_layers_are_met_only_where_a_keeper_could_serve_one(fields, is_met):
    with applied(table_of("cpu", MatmulProblem(8, 24, 16, **fields), cpu_blueprint())):
        assert ("_call_impl" in vars(nn.Linear)) == is_met
    assert "_call_impl" not in vars(nn.Linear)


@pytest.mark.parametrize("offset", [1, 2])
@torch.no_grad()
def test_weights_that_start_in_the_middle_of_an_element_are_served_where_they_lie(offset):
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3), nn.Conv2d(20, 20, 3, groups=20), nn.Flatten(), nn.Linear(100, 37)
    )
    x = torch.randn(2, 3, 5, 9)
    with cubek.capture() as seen:
        expected = model(x)
    for each in model.parameters():
        each.data = shifted(each, offset)
    addresses = [each.data_ptr() for each in model.parameters()]
    assert all(address % 4 for address in addresses)
    with applied(table_winning(seen.calls)):
        torch.testing.assert_close(model(x), expected)
        by_hook = nn.functional.conv2d(x, model[0].weight, model[0].bias)
        torch.testing.assert_close(by_hook, model[0](x))
    assert cubek.stats() == cubek.Stats(exact=5)
    assert addresses == [each.data_ptr() for each in model.parameters()]
