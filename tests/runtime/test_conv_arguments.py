"""The arguments that a convolution takes, those that it refuses, and the calls left to torch."""

import inspect

import numpy
import pytest
import torch
from torch.nn import functional

import cubek
from tests.runtime.conv_operands import LAYER, all_passes, serve, tensors_of
from tests.runtime.test_matmul_guards import SCENARIOS

pytestmark = [
    pytest.mark.torch,
    pytest.mark.usefixtures("raw_kernels"),
    pytest.mark.filterwarnings("ignore:.*(torch.jit|beta state|deprecated|padding='same')"),
]

X, W, _ = tensors_of(LAYER)


@pytest.fixture(autouse=True)
def served(fresh_runtime):
    serve(all_passes(LAYER))


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d"])
def test_the_arguments_have_torchs_names_and_order(name):
    theirs = [each.name for each in getattr(torch.ops.aten, name).default._schema.arguments]
    assert [*inspect.signature(getattr(cubek, name)).parameters][:-2] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": "valid", "stride": [2, 1]},
        {"padding": "same", "dilation": (2,)},
        {"padding": numpy.int64(2), "stride": (numpy.int32(2), 3), "groups": numpy.int64(1)},
    ],
    ids=str,
)
@pytest.mark.parametrize("x", [X, X[0], X[0].permute(1, 2, 0).contiguous().permute(2, 0, 1)])
def test_it_takes_what_torch_takes(runs, x, options):
    got = cubek.conv2d(x, W, **options, strategy="conv_auto")
    torch.testing.assert_close(got, functional.conv2d(x, W, **options), check_stride=True)
    assert len(runs) == 1


@pytest.mark.parametrize("strategy", [None, "conv_auto"])
def test_an_empty_batch_has_an_empty_result_and_a_zero_gradient(runs, strategy):
    w = W.clone().requires_grad_()
    y = cubek.conv2d(X[:0], w, padding=1, strategy=strategy, activation="relu")
    y.sum().backward()
    assert (y.shape, w.grad.count_nonzero(), runs) == ((0, 8, 6, 5), 0, [])


def test_torch_serves_what_is_possible_but_beyond_our_limits():
    expected = functional.conv2d(X, W, stride=2**16)
    torch.testing.assert_close(cubek.conv2d(X, W, stride=2**16), expected)
    with pytest.raises(cubek.InputError, match="stride"):
        cubek.conv2d(X, W, stride=2**16, strategy="conv_auto")


@pytest.mark.parametrize("strategy", [None, "vendor", "conv_auto"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight": W[:, :3]}, "weight 8x3x3x3 takes 3 input channels"),
        ({"input": X[:0, :3]}, "takes 4 input channels"),
        ({"input": X.double(), "weight": W[:, :3].double()}, "takes 3 input channels"),
        ({"groups": 3}, "groups = 3 does not divide"),
        ({"groups": 0}, "groups = 0"),
        ({"groups": 1.0}, "groups is 1.0"),
        ({"dilation": 4}, "the output is empty"),
        ({"dilation": 0}, "dilation = 0"),
        ({"stride": 0}, "stride = 0"),
        ({"stride": (1, 1, 1)}, "stride has 3 values"),
        ({"stride": "1"}, "stride is '1'"),
        ({"padding": -1}, "padding = -1"),
        ({"padding": "SAME"}, "unknown padding"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"bias": torch.ones(7)}, r"bias has shape \(7,\)"),
        ({"bias": torch.ones(8).half()}, "bias is torch.float16"),
        ({"weight": W.double()}, "weight is torch.float64, but input is torch.float32"),
        ({"weight": W[:0].to("meta")}, "weight is on meta, but input is on cpu"),
        ({"input": X[0, 0]}, "input has shape"),
        ({"weight": W[0]}, "weight has shape"),
        ({"activation": "tanh"}, "unknown activation"),
        ({"strategy": "conv_atuo"}, "unknown strategy"),
        ({"strategy": []}, "strategy must be"),
    ],
)
def test_an_impossible_convolution_names_the_argument(changes, words, strategy):
    possible = {"input": X, "weight": W, "bias": torch.ones(8), "strategy": strategy}
    cubek.conv2d(**possible)
    if "input" in changes:
        possible["bias"] = None
    with pytest.raises(cubek.InputError, match=words):
        cubek.conv2d(**possible | changes)


_NOT_FOR_CONVOLUTIONS = ("autocast", "sparse COO", "sparse CSR", "nested", "bfloat16")


@pytest.mark.parametrize("name", sorted(SCENARIOS.keys() - _NOT_FOR_CONVOLUTIONS))
def test_calls_that_torch_must_see_go_to_torch_or_are_refused(runs, name):
    def run(convolve, **options):
        return SCENARIOS[name](lambda x, w: convolve(x, w, padding=1, **options), X, W)

    cubek.conv2d(X, W, padding=1)
    got, expected = run(cubek.conv2d), run(functional.conv2d)
    torch.testing.assert_close(got, expected)
    assert len(runs) == 1
    with pytest.raises(cubek.Refusal):
        run(cubek.conv2d, strategy="conv_auto")


def test_under_autocast_ours_runs_in_autocasts_dtype(runs):
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = cubek.conv2d(X, W, strategy="conv_auto"), functional.conv2d(X, W)
    torch.testing.assert_close(got, expected)
    assert [run.problem.dtype for run in runs] == ["bf16"]


def test_a_default_device_does_not_stop_ours(runs):
    with torch.device("meta"):
        got = cubek.conv2d(X, W, padding=1)
    torch.testing.assert_close(got, functional.conv2d(X, W, padding=1))
    assert len(runs) == 1


def test_torch_compile_makes_one_graph_of_it(runs):
    compiled = torch.compile(
        lambda x: cubek.conv2d(x, W, padding=1, activation="relu"), fullgraph=True, backend="eager"
    )
    torch.testing.assert_close(compiled(X), functional.conv2d(X, W, padding=1).relu())
    torch.compiler.reset()
    assert not runs
