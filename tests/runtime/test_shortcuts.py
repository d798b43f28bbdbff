"""A repeated call skips the making of its key, and no call that differs from it does."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import cubek
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.runtime.dispatch import guards, serving, shortcuts
from tests.runtime.models import HAS_TORCHSCRIPT
from tests.runtime.operand_views import assert_same, integers
from tests.runtime.tables import PROBLEM, cpu_blueprint, cpu_table_for_any_shape

pytestmark = pytest.mark.torch

CALLS = {
    "matmul": (cubek.matmul, torch.matmul, [(8, 16), (16, 16)]),
    "linear": (cubek.linear, functional.linear, [(8, 16), (16, 16), (16,)]),
    "conv2d": (cubek.conv2d, functional.conv2d, [(2, 4, 4, 4), (4, 4, 2, 2), (4,)]),
}


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


class Subclass(torch.Tensor):
    pass


# Each keeps the tensor's size in bytes.
TENSOR_CHANGES = {
    "strides": lambda t: torch.stack([t, t], -1)[..., 0],
    "shape": lambda t: t[None],
    "dtype": lambda t: t.int(),
    "device": lambda t: t.to("meta"),
    "gradient": lambda t: t.requires_grad_(),
    "negation": torch._neg_view,
    "subclass": lambda t: t.as_subclass(Subclass),
    "sparse": lambda t: t.to_sparse(),
    "no memory": freed,
}


class Stopped(Exception):
    pass


@pytest.fixture(autouse=True, params=["guard", "signature"])
def recognition(request, monkeypatch):
    """Every test runs as before a CPU kernel has been loaded, and as after."""
    device = find_device("cpu")
    selection.prepare(device, PROBLEM, cpu_blueprint(), PROBLEM.geometry)
    if request.param == "guard":
        monkeypatch.setattr(shortcuts, "native", SimpleNamespace(is_loaded=lambda: False))
    return request.param


@pytest.fixture
def by_shortcut(monkeypatch):
    """Whether a call is served with no key made. One that is not, is not served at all."""

    def stop(*_):
        raise Stopped

    def attempt(function, *arguments, **options):
        with monkeypatch.context() as patched:
            patched.setattr(guards, "obstacle", stop)
            try:
                function(*arguments, **options)
            except Stopped:
                return False
        return True

    return attempt


@pytest.fixture(params=CALLS)
def served(request, by_shortcut, recognition):
    """A function that has been called, and a maker of new tensors like that call's."""
    ours, theirs, shapes = CALLS[request.param]

    def tensors():
        return [integers(*shape) for shape in shapes]

    cubek.use(cubek.Table())
    first = tensors()
    assert not by_shortcut(ours, *first)
    assert_same(ours(*first), theirs(*first))
    assert by_shortcut(ours, *tensors())
    assert bool(serving.current.shortcuts.by_signature) == (recognition == "signature")
    return ours, tensors


@pytest.mark.parametrize("change", TENSOR_CHANGES.values(), ids=TENSOR_CHANGES)
def test_a_change_to_any_tensor_is_seen(served, change, by_shortcut):
    function, tensors = served
    for index in range(len(tensors())):
        changed = tensors()
        changed[index] = change(changed[index])
        assert not by_shortcut(function, *changed)


def test_alignment_is_seen(served, by_shortcut):
    function, tensors = served
    a, b, *bias = tensors()
    assert not by_shortcut(function, shifted(a), b, *bias)
    assert not by_shortcut(function, a, shifted(b), *bias)


def test_threads_gradient_mode_autocast_and_strategy_are_seen(served, by_shortcut):
    function, tensors = served
    operands = tensors()
    modes = torch.device("cpu"), FlopCounterMode(display=False), forward_ad.dual_level()
    for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), *modes):
        with context:
            assert not by_shortcut(function, *operands)
    assert not by_shortcut(function, *operands, strategy="vendor")
    torch.set_num_threads(2)
    assert not by_shortcut(function, *operands)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_and_transforms_are_seen_though_the_tensors_are_plain(served, by_shortcut):
    function, tensors = served
    operands, taken = tensors(), []

    def body(x):
        taken.append(by_shortcut(function, *operands))
        return x.sum()

    torch.vmap(body)(torch.ones(2)), torch.func.grad(body)(torch.ones(2))
    if HAS_TORCHSCRIPT:
        torch.jit.trace(body, torch.ones(2), check_trace=False)
    assert taken == [False] * (2 + HAS_TORCHSCRIPT)


def test_another_threads_modes_are_its_own(served, by_shortcut):
    function, tensors = served
    operands = tensors()

    def elsewhere():
        torch.set_num_threads(1)
        with torch.autocast("cpu"):
            inside = by_shortcut(function, *operands)
        return inside, by_shortcut(function, *operands)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(elsewhere).result() == (False, True)


def test_a_form_that_cannot_be_hashed_is_no_shortcut(served):
    function, tensors = served
    with pytest.raises(cubek.InputError, match="strategy"):
        function(*tensors(), strategy=["cpu_gemm"])


def test_a_tensor_of_many_axes_is_recognised_too(by_shortcut):
    cubek.use(cubek.Table())
    a, b = integers(2, 1, 2, 1, 2, 3, 4), integers(4, 5)
    assert_same(cubek.matmul(a, b), a @ b)
    assert by_shortcut(cubek.matmul, a, b)


def test_a_shortcut_is_counted_and_keeps_no_tensor(served):
    function, tensors = served
    assert cubek.stats().vendor == 2
    serving.current.forget()
    operands = tensors()
    function(*operands)
    alive = list(map(weakref.ref, operands))
    del operands
    assert not any(each() is not None for each in alive)


def test_a_window_is_known_by_its_values_and_their_types(by_shortcut):
    x, w = integers(2, 4, 4, 4), integers(4, 4, 2, 2)
    cubek.use(cubek.Table())
    stride = [1, 1]
    for each in (1, stride, np.int64(1)):
        cubek.conv2d(x, w, stride=each)
    assert by_shortcut(cubek.conv2d, x, w, stride=[1, 1])
    stride[1] = 2
    for each in (stride, 1.0, [1, 1.0], np.array([1, 0], np.int32)):
        assert not by_shortcut(cubek.conv2d, x, w, stride=each)
    assert not by_shortcut(cubek.conv2d, x, w, activation="relu")
    assert not by_shortcut(cubek.conv1d, x, w)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert not by_shortcut(cubek.conv2d, x, w)


def test_calls_that_look_alike_are_all_right_and_only_so_many_are_tried(runs, recognition):
    cubek.use(cpu_table_for_any_shape())
    a, b = integers(256), integers(256)
    for k in [1, 2, 4, 8, 16, 32, 64, 128] * 2:
        assert_same(cubek.matmul(a.view(-1, k), b.view(k, -1)), a.view(-1, k) @ b.view(k, -1))
    assert len(runs) == 16
    tried = list(map(len, serving.current.shortcuts.guarded.values()))
    assert tried == [shortcuts._MOST_ALIKE] * (recognition == "guard")


def test_shortcuts_are_bounded_with_the_launches(monkeypatch):
    monkeypatch.setattr(serving, "REMEMBERED_CALLS", 4)
    cubek.use(cubek.Table())
    for m in range(1, 12):
        cubek.matmul(integers(m, 2), integers(2, 2))
        known = serving.current.shortcuts
        assert 0 < len(known.guarded) + len(known.by_signature) <= 4


def test_a_torch_without_the_guard_still_serves(monkeypatch, runs):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    cubek.use(cpu_table_for_any_shape())
    a, b = integers(8, 16), integers(16, 24)
    for _ in range(2):
        assert_same(cubek.matmul(a, b), a @ b)
    assert len(runs) == 2


@pytest.mark.parametrize("bias", [None, integers(24)], ids=["plain", "bias"])
def test_our_linear_layer_is_right_with_no_transposed_view(bias, monkeypatch):
    x, w = integers(3, 8, 16), integers(24, 16)
    expected = functional.linear(x, w, bias)
    cubek.linear(x, w, bias, strategy="cpu_gemm")
    monkeypatch.setattr(torch.Tensor, "t", None)
    assert_same(cubek.linear(x, w, bias, strategy="cpu_gemm"), expected)
