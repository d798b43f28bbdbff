"""What `exec` and `optimize` do so that a call which cannot gain pays next to nothing."""

import os
import pickle
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cubek
from cubek import MatmulProblem
from cubek.core.result import Timing
from cubek.kernels.discovery import find_device
from cubek.runtime.intercept import everywhere
from tests.runtime.models import applied
from tests.runtime.tables import PROBLEM, cpu_blueprint, result

pytestmark = pytest.mark.torch

LAYER = MatmulProblem(8, 24, 16, b_layout="col", epilogue="bias")
A, B, FAR = torch.ones(8, 16), torch.ones(16, 24), torch.ones(1, 16)
ENOUGH = 400  # calls that gain nothing, to use up a hook's credit


def table(*won, vendor_us=100.0, lost=()):
    """Ours take 10 us."""
    hardware, ours = find_device("cpu").hardware, cpu_blueprint()
    times = dict.fromkeys(won, vendor_us) | dict.fromkeys(lost, 1.0)
    entries = (result(hardware, each, ours, vendor=Timing(us, 0.0)) for each, us in times.items())
    return cubek.Table([hardware], entries)


def is_hooked(name):
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "BackendSelect")


def pass_on(calls=ENOUGH):
    for _ in range(calls):
        assert torch.mm(FAR, B)[0, 0] == 16


def test_a_hook_stays_while_it_pays_and_is_then_taken_off(runs):
    with applied(table(PROBLEM)):
        for _ in range(ENOUGH):
            torch.mm(A, B), pass_on(1)
        assert is_hooked("mm") and len(runs) == ENOUGH
        pass_on(2 * ENOUGH)
        assert not is_hooked("mm") and is_hooked("bmm")
        with cubek.capture() as seen:
            torch.mm(A, B)
        assert seen.calls == {PROBLEM: 1} and not is_hooked("mm") and len(runs) == ENOUGH


def test_a_hook_stays_while_threads_take_turns_in_it():
    with applied(table(PROBLEM)):
        for _ in range(ENOUGH // 20):
            pass_on(10)
            (other := threading.Thread(target=pass_on, args=(10,))).start()
            other.join()
        assert is_hooked("mm")


def test_a_hook_stays_once_a_call_that_it_served_must_round_alike_again():
    with applied(table(PROBLEM)):
        checkpoint(torch.mm, A.clone().requires_grad_(), B, use_reentrant=False)
        pass_on()
        assert is_hooked("mm")
    with applied(table(PROBLEM)):
        torch.use_deterministic_algorithms(True)
        try:
            torch.mm(A, B), pass_on()
        finally:
            torch.use_deterministic_algorithms(False)
        assert is_hooked("mm")


@torch.no_grad()
def test_a_win_too_small_for_a_hook_is_served_only_at_a_layer(runs):
    layer = nn.Linear(16, 24)
    saved = pickle.dumps(layer)
    with applied(table(PROBLEM, LAYER, vendor_us=20.0)):
        assert not (is_hooked("mm") or is_hooked("addmm") or "__call__" in vars(nn.Conv2d))
        torch.testing.assert_close(layer(A), A @ layer.weight.T + layer.bias)
        assert len(pickle.dumps(layer)) == len(saved)
    assert [run.problem for run in runs] == [LAYER] and "__call__" not in vars(nn.Linear)


@pytest.mark.parametrize("first", [None, "served", "compiled"])
@torch.no_grad()
def test_a_class_of_layers_is_left_if_only_torch_has_served_it(first, monkeypatch):
    monkeypatch.setattr(everywhere, "_PATIENCE", 5)
    layer = nn.Linear(16, 24)
    with applied(table(LAYER)):
        if first == "served":
            layer(A)
        elif first == "compiled":
            torch.compile(nn.Sequential(layer), backend="eager", fullgraph=True)(FAR)
        for _ in range(9):
            torch.testing.assert_close(layer(FAR), FAR @ layer.weight.T + layer.bias)
        assert ("__call__" in vars(nn.Linear)) == bool(first)


def test_leaving_a_class_keeps_the_programs_own_patch(monkeypatch):
    monkeypatch.setattr(everywhere, "_PATIENCE", 5)
    layer = nn.Linear(16, 24)
    with applied(table(LAYER)), monkeypatch.context() as patch:
        found = nn.Linear.__call__
        patch.setattr(nn.Linear, "__call__", lambda *given: found(*given).sum())
        assert [layer(FAR).dim() for _ in range(9)] == [0] * 9


def test_a_layer_is_served_in_training_after_its_hook_was_taken_off(runs):
    layer = nn.Linear(16, 24)
    with applied(table(LAYER)):
        with torch.no_grad():
            for _ in range(ENOUGH):
                layer(FAR)
        assert not is_hooked("addmm")
        layer(A).sum().backward()
    assert [run.problem for run in runs] == [LAYER]
    assert torch.equal(layer.bias.grad, torch.full((24,), 8.0))


@pytest.mark.parametrize("optimizes", [False, True])
@torch.no_grad()
def test_an_input_that_torch_won_goes_straight_to_it_until_the_next_table(
    optimizes, runs, monkeypatch
):
    def weight_and_bias(layer):
        looked_up.append(len(fed[-1]))
        return layer.weight, layer.bias

    def feed(*inputs):
        for x in inputs:
            fed.append(x)
            model(x)

    looked_up, fed, model = [], [], nn.Sequential(nn.Linear(16, 24))
    monkeypatch.setattr("cubek.ops.matmul.eager.weight_and_bias", weight_and_bias)
    partly_won = table(LAYER, vendor_us=20.0, lost=[short := replace(LAYER, m=1)])
    with applied(cubek.Table() if optimizes else partly_won):
        cubek.use(partly_won)
        model = cubek.optimize(model) if optimizes else model
        for _ in range(3):
            feed(FAR, A)
        assert looked_up == [1, 8, 8, 8] and len(runs) == 3
        assert cubek.stats().reasons == {"torch won": 3 if optimizes else 1}
        cubek.use(table(short))
        model(FAR)
    assert runs[-1].problem == short


@torch.no_grad()
def test_a_layer_that_only_torch_serves_loses_its_door_until_a_new_kind_of_call(runs):
    cubek.use(table(LAYER, lost=[replace(LAYER, m=1)]))
    model = cubek.optimize(nn.Sequential(nn.Linear(16, 24)))
    for has_door in (False, True):
        for _ in range(40):
            model(FAR)
        assert ("_call_impl" in vars(model[0])) == has_door
        model(A), model(A)
    assert len(runs) == 4


class Products(nn.Module):
    def forward(self, x, others):
        pass_on(others)
        return x @ B


@pytest.mark.parametrize(("others", "is_served"), [(1, True), (5, False)])
def test_a_model_keeps_its_hooks_only_if_they_save_more_than_they_cost(others, is_served, runs):
    cubek.use(table(PROBLEM))
    model = cubek.optimize(Products())
    model(A, others)
    runs.clear()
    model(A, others)
    assert bool(runs) == is_served


def test_the_last_line_says_who_served(capsys):
    def said(is_first, pid=os.getpid()):  # noqa: B008
        everywhere._say_who_served(pid, is_first)
        return capsys.readouterr().err

    with applied(table(PROBLEM)):
        assert said(False) == "" and "torch served every call" in said(True)
        torch.mm(A, B), pass_on(2)
        line = "our kernels served 1 of 3 calls, and torch 2 (too far from any entry: 2)"
        assert said(True) == f"cubek-tune: {line}\n" and said(True, pid=1) == ""
        pass_on()
        assert "once hooking mm had not paid" in said(True)
