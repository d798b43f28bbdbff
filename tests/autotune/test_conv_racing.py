"""The terms on which torch's convolution races, and the memory that a race needs."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cubek.autotune.measure.bench import Bench
from cubek.autotune.measure.capacity import needed_bytes, require_runnable
from cubek.autotune.measure.timers import timer_for
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.core.errors import InputError
from cubek.core.hardware import GIB
from cubek.kernels.discovery import find_device
from cubek.kernels.vendor import vendor_for
from cubek.ops.conv import vendor
from cubek.ops.conv.fields import PASSES
from cubek.ops.conv.problem import ConvProblem
from tests.autotune.planted import PlantedDevice
from tests.autotune.scripted import MemorySink, Notes, ScriptedExecutor
from tests.autotune.test_graph_timing import AsynchronousCard, CardedDevice

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("one_torch_thread")]

LAYER = ConvProblem((2, 4, 6, 5), (8, 4, 3, 3), padding=1, layout="channels_last")


class Watch(TorchDispatchMode):
    """Calls `see` with the name and the result of each of torch's operations."""

    def __init__(self, see):
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        self._see(function.overloadpacket.__name__, out)
        return out


@pytest.mark.parametrize("pass_", PASSES)
def test_a_graph_holds_torchs_convolution_alone_and_a_call_comes_before_it(pass_):
    problem, card, eager, captured = replace(LAYER, pass_=pass_), AsynchronousCard(), [], []
    timer = timer_for(CardedDevice(card), problem)
    with Watch(lambda name, out: (eager if card.graph is None else captured).append(name)):
        timer.sampler(vendor_for(problem))
    operation = "convolution" if pass_ == "forward" else "convolution_backward"
    assert (eager[-1], set(captured)) == (operation, {operation})


def test_torchs_results_rotate_over_as_many_blocks_as_the_operands_do():
    alive, most = weakref.WeakSet(), []
    device = CardedDevice(AsynchronousCard(), l2_bytes=3 * LAYER.operand_bytes // 2)
    timer = timer_for(device, LAYER)
    with Watch(lambda name, out: (alive.add(out), most.append(len(alive)))):
        timer.sampler(vendor_for(LAYER))
    assert (max(most), len(most)) == (3, 1 + 9)


@pytest.mark.parametrize(("precision", "ambient"), [("ieee", "tf32"), ("tf32", "ieee")])
def test_every_call_of_the_vendor_searches_at_the_problems_precision(
    monkeypatch, precision, ambient
):
    cudnn, seen = torch.backends.cudnn, set()

    def see(name, out):
        if name == "convolution":
            seen.add((cudnn.benchmark, cudnn.conv.fp32_precision))

    card = AsynchronousCard()
    monkeypatch.setattr(card, "capture", lambda work: lambda: 1.0)
    hosted = Bench(CardedDevice(card))
    with vendor.racing(ambient), Watch(see):
        cudnn.benchmark = False
        hosted.load(replace(LAYER, precision=precision))
        hosted.race([])
        hosted._held.close()
        assert (cudnn.benchmark, vendor.precision()) == (False, ambient)
    assert seen == {(True, precision)}


@pytest.mark.parametrize(("allowed", "precision"), [(False, "ieee"), (True, "tf32")])
def test_the_older_tf32_switch_is_honoured_and_outlasts_a_race(monkeypatch, allowed, precision):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    for raced in ("ieee", "tf32"):
        with pytest.raises(KeyError), vendor.racing(raced):
            assert vendor.precision() == raced
            raise KeyError
        assert (vendor.precision(), torch.backends.cudnn.allow_tf32) == (precision, allowed)


def test_a_weight_gradient_on_the_cpu_is_left_to_the_vendor_with_the_reason():
    executor, notes = ScriptedExecutor({}), Notes()
    executor.device = find_device("cpu")
    problem = replace(LAYER, pass_="weight_grad")
    (outcome,) = sweep([problem], [executor], MemorySink(), Options(), notes).outcomes
    assert (outcome.result.winner().blueprint.is_vendor, executor.races) == (True, [[]])
    assert "Only the vendor is timed" in notes.said[-1]


@pytest.mark.parametrize("pass_", PASSES)
def test_a_large_layer_fits_a_card_and_a_vast_one_is_refused(pass_):
    card = PlantedDevice(kind="gpu", memory_bytes=24 * GIB)
    card.torch_device = "cuda:0"
    layer = ConvProblem((256, 256, 56, 56), (64, 256, 1, 1), pass_=pass_)
    require_runnable(card, [layer])
    assert needed_bytes(layer) > 5 * layer.operand_bytes
    with pytest.raises(InputError, match="too large for memory"):
        require_runnable(card, [replace(layer, input=(2048, 256, 56, 56))])
