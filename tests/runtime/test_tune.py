"""`cubek.tune`. Most tests plant the sweep's results, and time by a clock that kernels move."""

import copy
import math
import random
import threading
from collections import deque
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import cubek
from cubek.autotune.sweep.run import Report
from cubek.db.store import Store
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.layouts import layout_of
from cubek.runtime.dispatch import serving
from cubek.tuning import outputs, results, timing, verdict
from cubek.tuning.results import sweep_within
from cubek.tuning.runs import Runs
from tests.runtime.tables import cpu_blueprint, result
from tests.runtime.test_backend import fresh_dynamo, graphs  # noqa: F401

pytestmark = pytest.mark.torch

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(1))


def mlp(*between):
    return nn.Sequential(nn.Linear(16, 24), *between, nn.Linear(24, 32))


@pytest.fixture(autouse=True)
def own_verdicts(monkeypatch, tmp_path):
    monkeypatch.setattr(verdict, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(timing, "_ENOUGH_ROUNDS", 5)
    with torch.compiler.config.patch(recompile_limit=8):  # which `tune` raises
        yield


@pytest.fixture
def lab(monkeypatch, no_first_checks):
    """Reading the clock takes 10 ms. A kernel adds `extra_ms` by its layer's width, or -2."""
    lab = SimpleNamespace(now_s=0.0, extra_ms={}, scale=1, sweeps=[])
    prepare = selection.prepare

    def read():
        lab.now_s += 0.01
        return lab.now_s

    def costing(device, problem, blueprint, geometry):
        def launch(*operands, **out):
            lab.now_s += lab.extra_ms.get(problem.gemm.n, -2) / 1e3
            return real(*operands, **out).mul_(lab.scale)

        real = prepare(device, problem, blueprint, geometry)
        launch.layout = layout_of(real)
        return real if blueprint.is_vendor else launch

    def planted(device, calls, seconds):
        lab.sweeps.append(calls)
        (store := Store()).add_device(device.hardware)
        for problem in calls.keys() - set(store.problems(device.hardware.id)):
            is_plain = device.name == "cpu" and not problem.is_laid_out
            won = cpu_blueprint() if is_plain else selection.infer(device, problem, "matmul_auto")
            store.put_result(result(device.hardware, problem, won))
        return True

    monkeypatch.setattr(timing, "perf_counter", read)
    monkeypatch.setattr(timing, "_SAMPLE_S", 0)
    monkeypatch.setattr(selection, "prepare", costing)
    monkeypatch.setattr(results, "sweep_within", planted)
    return lab


def served(model):
    cubek.stats(reset=True)
    with torch.no_grad():
        model(X)
    return cubek.stats().exact


def in_a_new_process():
    serving.current = serving.Serving(serving.DefaultPlanner(serving.default_table), {})


@pytest.mark.parametrize("freeze", [False, True])
def test_a_model_that_gains_is_served_timed_and_shown(lab, capsys, freeze):
    model = mlp(nn.ReLU())
    expected = model(X).detach()
    tuned = cubek.tune(model, [(X,)], freeze=freeze)
    assert tuned.model is model and served(model) == 2 and len(tuned.table) == 2
    assert (tuned.before_us, tuned.after_us, tuned.speedup) == pytest.approx((2e4, 1.6e4, 1.25))
    with torch.no_grad():
        error = float((model(X) - expected).norm() / expected.norm())
    assert tuned.error == pytest.approx(error, 0.01)
    assert {each.is_laid_out for each in lab.sweeps[0]} == {freeze}
    rows = {each.names: (each.calls, each.after_us, each.is_estimate) for each in tuned.layers}
    assert rows == dict.fromkeys([("0",), ("2",)], (1, pytest.approx(8e3), False))
    assert [(each.name, each.calls) for each in Store().usages()] == [("Sequential", (1, 1))]
    shown = capsys.readouterr().out
    assert "8x32x24" in shown and "1.25x as fast: 20.0 ms before and 16.0 ms after" in shown


def test_many_examples_are_timed_in_parts_and_stated_as_a_whole(lab, monkeypatch):
    model, rows = nn.Linear(16, 24), []

    def take_a_while(module, x):
        rows.append(len(x[0]))
        lab.now_s += len(x[0])

    model.register_forward_pre_hook(take_a_while)
    runs = Runs(model, [(X[:count],) for count in (1, 2, 3, 4)], freeze=False)
    monkeypatch.setattr(timing, "_PART_US", 6e6)
    watch = timing.Stopwatch(runs, find_device("cpu"))
    times = watch.race(lambda: model, lambda: model, deadline=0)[None]
    assert rows[4:] == [4, 1] * 4 + [3, 2] * 4 + [4, 1] * 4
    assert (times.before_us, times.after_us) == pytest.approx((1e7, 1e7), 0.01)


def test_the_next_process_sweeps_only_for_a_larger_budget_or_another_store(lab, monkeypatch):
    first = cubek.tune(mlp(), [(X,)], "1m")
    in_a_new_process()
    again = cubek.tune(mlp(), [(X,)], 60)
    assert (len(lab.sweeps), again.speedup, again.layers) == (1, first.speedup, first.layers)
    assert served(again.model) == 2
    cubek.tune(mlp(), [(X,)], "2m")
    monkeypatch.setenv("CUBEK_DB", f"{Store().path}.other")
    cubek.tune(mlp(), [(X,)], "2m")
    assert len(lab.sweeps) == 3


@pytest.mark.parametrize("text", ["", "[]", '{"budget_s": 1e9}', "[" * 9999])
def test_a_damaged_verdict_is_found_again(lab, tmp_path, text):
    cubek.tune(mlp(), [(X,)])
    next(tmp_path.glob("models/*.json")).write_text(text)
    assert cubek.tune(mlp(), [(X,)]).speedup > 1 and len(lab.sweeps) == 2


@pytest.mark.parametrize("freeze", [False, True])
def test_a_layer_that_loses_in_the_model_is_undone_for_every_process(lab, freeze):
    lab.extra_ms[24] = 5
    tuned = cubek.tune(mlp(), [(X,)], freeze=freeze)
    assert tuned.speedup == pytest.approx(20 / 18) and served(tuned.model) == 1
    (lost,) = (each for each in tuned.layers if each.served_by == "torch: undone by tune")
    assert lost.names == ("0",) and "did not pay" in cubek.explain(lost.problem).reason
    in_a_new_process()
    assert served(cubek.optimize(mlp(), freeze=freeze)) == 1
    exported = cubek.Table.from_json(tuned.table.to_json())
    assert exported.lookup(lost.problem).blueprint.is_vendor


class Product(nn.Module):
    """Its time is not that of one problem, so only the whole model can judge it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.ones(16, 24))

    def forward(self, x):
        return x @ self.w @ self.w.t()


@pytest.mark.parametrize(
    ("extra_ms", "scale", "why", "stays_in_the_store"),
    [(3, 1, "0.77x, which does not pay", 0), (0, 1, "1.00x", 2), (-2, 1.01, "by 2.0e-02", 0)],
)
def test_a_model_that_does_not_gain_or_differs_is_left_as_it_was(
    lab, extra_ms, scale, why, stays_in_the_store
):
    lab.extra_ms, lab.scale = dict.fromkeys((16, 24), extra_ms), scale
    for _ in range(2):
        tuned = cubek.tune(model := Product(), [{"x": X}])
        assert why in str(tuned) and (tuned.speedup, tuned.error, served(model)) == (1, 0, 0)
        assert vars(model).keys() == vars(Product()).keys()
        in_a_new_process()
        lab.extra_ms, lab.scale = {}, 1
    assert (len(lab.sweeps), served(cubek.optimize(Product()))) == (1, stays_in_the_store)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.calls + random.random() + np.random.rand()


def test_a_training_step_leaves_no_trace(lab):
    model = mlp(nn.BatchNorm1d(24), nn.Dropout(), Counting()).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(model):
        model.train()(X).square().mean().backward()
        optimizer.step()

    def state():
        gradients = [each.grad for each in model.parameters()]
        return model.state_dict(), gradients, optimizer.state_dict()["state"], torch.get_rng_state()

    step(model)
    before, others = copy.deepcopy(state()), (random.getstate(), str(np.random.get_state()))
    tuned = cubek.tune(model.eval(), step)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert others == (random.getstate(), str(np.random.get_state()))
    assert not any(each.training for each in model.modules())
    assert len(lab.sweeps[0]) == 5 and not tuned.undone and tuned.error < 1e-5


def test_weights_are_put_back_after_a_warm_up_from_zero_and_beyond_the_model(lab):
    model, head = mlp(), nn.Linear(32, 2)
    lab.extra_ms = dict.fromkeys((16, 24, 32, 2), 0)
    weights = [*model.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(weights, 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step, 1))

    def step(model):
        for _ in range(min(schedule.last_epoch + 1, 2)):
            head(model(X)).square().mean().backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()

    before = copy.deepcopy(weights)
    cubek.tune(model, step)
    torch.testing.assert_close(weights, before, rtol=0, atol=0)


def test_an_input_that_the_model_writes_to_is_put_back(lab):
    model, x = nn.Sequential(nn.SiLU(inplace=True), mlp()), X.clone()
    assert cubek.tune(model, [x]).error < 1e-5 and x.equal(X)


class Remembering(nn.Linear):
    def forward(self, x, cache):
        cache.layers[0].keys = torch.cat([cache.layers[0].keys, x])
        return super().forward(x)


def test_an_input_that_cannot_be_written_to_may_hold_nan(lab):
    row = X[0].clone()
    row[3] = math.nan
    assert cubek.tune(mlp(), [row.expand(8, 16)]).speedup > 1


def test_a_model_with_the_same_calls_and_other_work_is_timed_for_itself(lab):
    def dawdle(*_):
        lab.now_s += 0.1

    quick, slow = cubek.tune(mlp(), [(X,)]), mlp()
    slow.register_forward_hook(dawdle)
    assert cubek.tune(slow, [(X,)]).before_us == pytest.approx(quick.before_us + 1e5)


def test_an_example_that_grows_is_refused(lab):
    cache = SimpleNamespace(layers=[SimpleNamespace(keys=X)])
    with pytest.raises(cubek.InputError, match="makes it anew"):
        cubek.tune(Remembering(16, 24), [{"x": X, "cache": cache}])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_input_may_be_nested(lab):
    tuned = cubek.tune(nn.Linear(16, 24), [torch.nested.nested_tensor([X, X[:3]])])
    assert tuned.error < 1e-5


def test_an_error_in_the_examples_leaves_the_model_plain(lab):
    def run(model):
        model(X)
        assert not cubek.stats().exact

    with pytest.raises(AssertionError):
        cubek.tune(model := mlp(), run)
    assert served(model) == 0


def test_a_model_on_a_gpu_is_served_by_that_cards_kernels(lab):
    cubek.use(cubek.Table(), device="stand-in")
    tuned = cubek.tune(nn.Linear(16, 24), [(X,)])
    assert list(tuned.table.devices) == ["stand-in"] and served(tuned.model) == 1
    assert tuned.layers[0].served_by.startswith("matmul_") and tuned.error < 1e-5


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return self.layer(x)

    def generate(self, x):
        return self(self(x))


@pytest.mark.usefixtures("fresh_dynamo", "graphs")
@pytest.mark.parametrize(("extra_ms", "calls"), [(-2, 2), (3, 0)])
def test_a_compiled_model_keeps_our_kernels_where_they_beat_inductors(lab, extra_ms, calls):
    lab.extra_ms[16], model = extra_ms, Generator()
    tuned = cubek.tune(model, lambda model: model.generate(X), freeze=True, compile=True)
    with torch.no_grad():
        torch.testing.assert_close(tuned.model.generate(X), model.generate(X))
    assert (cubek.stats().exact, tuned.model is model) == (calls, not calls)
    (layer,) = tuned.layers
    assert layer.problem.is_laid_out and (layer.names, layer.calls) == (("layer",), 2)
    assert (layer.served_by == "torch: undone by tune") == (not calls)


@pytest.mark.usefixtures("fresh_dynamo", "graphs")
def test_a_compiled_model_keeps_the_mode_that_a_function_changed(lab):
    model = Generator().eval()
    tuned = cubek.tune(model, lambda model: model.train()(X), freeze=True, compile=True)
    assert tuned.model is not model and not any(each.training for each in tuned.model.modules())


def test_a_real_sweep_fills_the_store():
    model = nn.Linear(16, 24)
    expected = model(X)
    tuned = cubek.tune(model, [(X,)], budget="1s")
    assert [entry.problem for entry in tuned.table.entries] == [tuned.layers[0].problem]
    assert tuned.table.entries[0].finalists and tuned.speedup >= 1
    torch.testing.assert_close(tuned.model(X), expected)


def test_a_sweep_takes_the_heaviest_problems_and_is_cut_off(monkeypatch):
    swept = []

    def run_sweep(chosen, options, db, spare):
        swept.extend((work.problem.extents[:2], work.ranges) for work in chosen.works)
        assert is_closed.wait(60)
        return Report()

    is_closed = threading.Event()
    monkeypatch.setattr(results, "run_sweep", run_sweep)
    monkeypatch.setattr(results, "_SHORTEST_S", 0)
    monkeypatch.setattr(results.LocalExecutor, "close", lambda self: is_closed.set())
    layer = cubek.MatmulProblem(512, 1, 512)
    calls = {replace(layer, n=n): count for n, count in ((64, 1), (128, 99), (256, 1), (512, 1))}
    calls |= {replace(layer, m=m, n=768): 1 for m in (1, 2, 3, 4, 512)}  # a part of a range
    sweep_within(find_device("cpu"), calls, 0.01)
    assert swept == [((512, n), ()) for n in (128, 768, 512)]


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held


@dataclass
class Out:
    logits: object
    rest: object = None


ONES, MASK = torch.ones(4), torch.tensor([1, -math.inf, math.nan])


@pytest.mark.parametrize(
    ("found", "expected", "difference"),
    [
        (Out(ONES, {"a": [(ONES * 1.5,)]}), Out(ONES, {"a": [(ONES,)]}), (0.5, False)),
        (SimpleNamespace(a=np.ones(4) * 3), SimpleNamespace(a=np.ones(4)), (2, False)),
        ((ONES, SimpleNamespace(a=ONES * 3)), (ONES, SimpleNamespace(a=ONES)), (2, False)),
        ((ONES, Slotted([Slotted(ONES * 3)])), (ONES, Slotted([Slotted(ONES)])), (2, False)),
        (deque([ONES * 3]), deque([ONES]), (2, False)),
        (np.full(4, 3, np.longdouble), np.ones(4, np.longdouble), (2, False)),
        (MASK * 2, MASK, (1, False)),
        (MASK[:1] * math.nan, MASK[:1], (math.inf, False)),
        (ONES[:3], ONES, (math.inf, False)),
        ([ONES], [ONES, ONES], (math.inf, False)),
        (torch.tensor([1, 2]), torch.tensor([1, 3]), (0.5, False)),
        ([ONES * 1.25, "cat", ONES * 9], [ONES, "a dog", ONES], (0.25, True)),
    ],
)
def test_outputs_are_compared_in_any_nest(found, expected, difference):
    assert outputs.difference([outputs.leaves(found)], [outputs.leaves(expected)]) == difference


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"model": len}, "torch.nn.Module"),
        ({"model": nn.LazyLinear(2)}, "call it once"),
        ({"model": nn.Linear(16, 2, device="meta")}, "move it"),
        *(({"examples": each}, r"as in \[\(x,\)\]") for each in (X, (X,), [], {"x": X}, [[X]])),
        ({"examples": lambda model: None}, "have them call the model"),
        *(({"budget": each}, "write it as 90s") for each in ("soon", 0, -1, None, math.inf)),
        ({"freeze": "yes"}, "True or False"),
    ],
)
def test_bad_arguments_are_refused(given, remedy):
    with pytest.raises(cubek.InputError, match=remedy):
        cubek.tune(**{"model": mlp(), "examples": [(X,)]} | given)


def test_a_sweep_that_found_nothing_says_so_and_is_not_remembered(lab, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(results, "run_sweep", lambda *_: Report())
        patch.setattr(results, "sweep_within", sweep_within)
        assert "give a larger budget" in cubek.tune(mlp(), [(X,)]).undone
    assert cubek.tune(mlp(), [(X,)]).speedup > 1


def test_with_nothing_to_tune_the_model_is_only_timed(lab, monkeypatch):
    assert "no product" in cubek.tune(nn.ReLU(), [(X,)]).undone
    monkeypatch.setenv("CUBEK_DISABLE", "1")
    assert "CUBEK_DISABLE" in cubek.tune(mlp(), [(X,)]).undone and not lab.sweeps


def test_disturbed_races_are_not_taken_for_lost_ones(lab, monkeypatch):
    def disturbed(device, calls, seconds):
        (store := Store()).add_device(device.hardware)
        for problem in calls:
            store.put_result(result(device.hardware, problem, cpu_blueprint(), contended=True))
        return False

    monkeypatch.setattr(results, "sweep_within", disturbed)
    tuned = cubek.tune(mlp(), [(X,)])
    assert tuned.undone.startswith("another process disturbed its races")
    tuned.model(X)
    assert "goes straight to torch" in cubek.stats().summary
