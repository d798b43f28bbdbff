"""Transposed convolutions: the serving calls, and from a capture through a sweep to `optimize`."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import cubek
from cubek import ConvProblem, InputError
from cubek.runtime.compile.operators import ops
from tests.cli.commands import call
from tests.runtime.models import seeded, table_winning

pytestmark = pytest.mark.torch


def drawn(seed):
    """Small integers, whose sums are exact, and a window that torch takes."""
    draw = random.Random(seed)
    rank, groups = draw.randint(1, 3), draw.choice([1, 1, 2])

    def each_axis(least, most):
        return [draw.randint(least, most) for _ in range(rank)]

    stride, taps = each_axis(1, 3), each_axis(1, 4)
    shapes = [(2, 2 * groups, *each_axis(3, 5)), (2 * groups, 3, *taps), (3 * groups,)]
    x, w, bias = (torch.randint(-3, 4, shape).float() for shape in shapes)
    if rank > 1 and draw.random() < 0.5:
        channels_last = (torch.channels_last, torch.channels_last_3d)[rank - 2]
        x = x.contiguous(memory_format=channels_last)
        w = w.contiguous(memory_format=channels_last) if draw.random() < 0.5 else w
    window = stride, each_axis(0, 1), [draw.randrange(s) for s in stride], groups, each_axis(1, 3)
    return f"conv_transpose{rank}d", [each.requires_grad_() for each in (x, w, bias)], window


def with_gradients(function, tensors, *window):
    y = function(*tensors, *window)
    dy = torch.arange(y.numel()).view(y.shape) % 5 - 2.0
    return [y, *torch.autograd.grad(y, tensors, dy)]


@pytest.mark.parametrize("seed", range(30))
def test_what_is_captured_is_served_with_torchs_values_and_strides(seed, runs):
    name, tensors, window = drawn(seed)
    with cubek.capture() as seen:
        expected = with_gradients(getattr(functional, name), tensors, *window)
    assert sorted(each.pass_ for each in seen.calls) == ["data_grad", "forward", "weight_grad"]
    cubek.use(table_winning(seen.calls))
    got = with_gradients(getattr(cubek, name), tensors, *window)
    assert_close(got, expected, rtol=0, atol=0)
    assert got[0].stride() == expected[0].stride() or 1 in got[0].shape
    assert [run.problem.pass_ for run in runs] == ["data_grad", "forward"]
    assert not cubek.stats().misses


@pytest.mark.triton
@pytest.mark.parametrize("seed", [1, 5])
def test_the_gpu_kernels_run_all_three_passes(seed, runs):
    name, tensors, window = drawn(seed)
    cubek.use(cubek.Table(), device="interpreter")
    got = with_gradients(getattr(cubek, name), tensors, *window, "conv_pipelined")
    assert_close(got, with_gradients(getattr(functional, name), tensors, *window))
    assert [run.problem.pass_ for run in runs] == ["data_grad", "forward", "weight_grad"]


def test_an_infinity_reaches_only_the_outputs_that_it_does_in_torch():
    x, w = torch.ones(1, 2, 5), torch.ones(2, 2, 3)
    x[0, 0, 2] = torch.inf
    got = cubek.conv_transpose1d(x, w, stride=2, strategy="cpu_conv_phases")
    assert got[0, 0].isinf().nonzero().flatten().tolist() == [4, 5, 6] and not got.isnan().any()


@pytest.mark.parametrize(
    ("shape", "options"),
    [((4, 5, 5), {}), ((0, 4, 5, 5), {}), ((1, 4, 5, 5), {"output_padding": 1, "dilation": 2})],
)
def test_unbatched_empty_and_oddly_padded_calls_are_torchs(shape, options):
    x, w = torch.randn(shape), torch.randn(4, 3, 3, 3)
    assert_close(
        cubek.conv_transpose2d(x, w, **options), functional.conv_transpose2d(x, w, **options)
    )


@pytest.mark.parametrize(
    ("channels", "options", "words"),
    [
        (5, {}, "takes 4 input channels"),
        (4, {"output_padding": 1}, "output_padding"),
        (4, {"padding": "same"}, "padding"),
        (4, {"stride": 0}, "stride"),
        (4, {"bias": torch.ones(4)}, "3 output channels"),
    ],
)
def test_an_impossible_one_names_its_argument(channels, options, words):
    with pytest.raises(InputError, match=words):
        cubek.conv_transpose2d(torch.ones(1, channels, 5, 5), torch.ones(4, 3, 3, 3), **options)


def decoder():
    return nn.Sequential(nn.ConvTranspose2d(8, 6, 3, 2, 1, output_padding=1), nn.ReLU())


def test_from_a_capture_through_a_sweep_to_an_optimized_model(tmp_path, monkeypatch, runs):
    monkeypatch.chdir(tmp_path)
    x = torch.randn(2, 8, 5, 5)
    with cubek.capture() as seen:
        expected = seeded(decoder)(x)
    reversed_ = ConvProblem((2, 6, 10, 10), (8, 6, 3, 3), stride=2, padding=1, pass_="data_grad")
    assert seen.calls == {reversed_: 1}
    seen.write("shapes.toml")
    assert call("cubek-tune sweep shapes.toml --device cpu --no-vendor --trials 2").status == 0
    cubek.use()
    model = cubek.optimize(seeded(decoder))
    for run in (model, model[0], torch.compile(model, backend="aot_eager", fullgraph=True)):
        runs.clear()
        assert_close(run(x).relu(), expected)
        assert [each.blueprint.strategy for each in runs] == ["cpu_conv_phases"]


def test_its_operator_passes_opcheck():
    x, w, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 4, 5), (4, 3, 3), (3,)))
    arguments = (x, w, bias, [2], [1], [1], 1, [1], "none", "cpu_conv_phases")
    assert set(torch.library.opcheck(ops.transposed_convolution.default, arguments).values()) == {
        "SUCCESS"
    }
