"""Which problems a convolution is read as, and what serves them. The kernel is a stand-in."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import cubek
from cubek import ConvProblem, CubekWarning
from cubek.ops.conv import eager, plans
from cubek.ops.conv.fields import FORMATS, PASSES
from cubek.ops.conv.vendor import racing
from cubek.runtime.dispatch import serving
from tests.autotune.conv_cases import conv_problems
from tests.runtime.conv_operands import (
    LAYER,
    RAW,
    all_passes,
    assert_is_torchs,
    ours,
    serve,
    tensors_of,
    torchs,
)

pytestmark = [
    pytest.mark.torch,
    pytest.mark.usefixtures("raw_kernels"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]

ALL = (True, True, True)
BIASED = replace(LAYER, epilogue="bias")


def passes(runs):
    return [run.problem.pass_ for run in runs]


@settings(max_examples=150)
# Torch makes a 1-D input contiguous, which leaves the strides of this one as they are.
@example(problem=ConvProblem((2, 1, 5), (2, 1, 1), layout="channels_last"), needs=ALL)
@example(
    problem=ConvProblem((2, 2, 1), (4, 1, 1), padding=1, groups=2, layout="channels_last"),
    needs=ALL,
)
@given(
    problem=conv_problems(["fp32"], ["forward"]),
    needs=st.sampled_from([ALL, *product([True, False], repeat=3)]),
)
def test_results_and_gradients_are_torchs_in_values_and_format(runs, problem, needs):
    runs.clear()
    assert_is_torchs(problem, tensors_of(problem, needs), "conv_auto")
    assert passes(runs) == [p for p, run in zip(PASSES, (True, *needs), strict=False) if run]


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize(
    "problem",
    [
        LAYER,
        replace(LAYER, weight=(8, 4, 1, 1), padding=0, epilogue="bias_relu"),
        replace(LAYER, weight=(4, 1, 3, 3), groups=4, stride=2),
        replace(LAYER, input=(1, 1, 6, 5), weight=(8, 1, 3, 3)),
        replace(LAYER, weight=(8, 4, 6, 5), padding=0),
        replace(LAYER, weight=(8, 4, 2, 2), padding="same"),
        ConvProblem((2, 4, 3, 4, 5), (8, 4, 2, 2, 2)),
        ConvProblem((2, 4, 9), (8, 4, 3)),
        ConvProblem((2, 4, 3), (4, 1, 3), groups=4),
    ],
    ids=str,
)
def test_a_plain_call_is_read_as_the_plain_problem(runs, problem, layout):
    problem = replace(problem, layout=layout)
    serve(all_passes(problem))
    needs = ALL if problem.rank > 1 else (False,) * 3
    assert_is_torchs(problem, tensors_of(problem, needs))
    assert [run.problem for run in runs] == all_passes(problem)[: 1 + 2 * any(needs)]


@pytest.mark.parametrize("won", PASSES)
def test_torch_runs_the_passes_that_none_of_ours_won(runs, won):
    problem = replace(LAYER, weight=(8, 4, 2, 3), padding="same", epilogue="bias_relu")
    serve([replace(problem, pass_=won)])
    assert_is_torchs(problem, tensors_of(problem, ALL))
    assert passes(runs) == [won]


def test_a_call_that_none_of_ours_won_has_torchs_own_graph():
    serve([replace(LAYER, pass_="data_grad")])
    y = ours(LAYER, *tensors_of(LAYER, (False, True, False)))
    assert type(y.grad_fn).__name__ == "ConvolutionBackward0"


@pytest.mark.parametrize(("activation", "fused"), [("relu", "bias_relu"), ("gelu", "bias")])
def test_under_autograd_only_an_activation_that_can_be_undone_is_fused(runs, activation, fused):
    problem = replace(LAYER, epilogue=f"bias_{activation}")
    tensors = tensors_of(problem, ALL)
    ours(problem, *tensors, "conv_auto")
    with torch.no_grad():
        ours(problem, *tensors, "conv_auto")
    assert [run.problem.epilogue for run in runs] == [fused, problem.epilogue]


def test_an_output_gradient_of_any_strides_is_made_dense(runs):
    dy = torch.ones(()).expand(LAYER.output)
    assert_is_torchs(BIASED, tensors_of(BIASED, ALL), "conv_auto", dy)
    assert passes(runs) == list(PASSES)


def test_torch_computes_a_second_derivative(runs):
    problem = replace(LAYER, weight=(8, 4, 2, 3), padding="same", epilogue="bias_relu")

    def penalty(y, tensors):
        first = torch.autograd.grad(y.square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), tensors)

    tensors = tensors_of(problem, ALL)
    got = penalty(ours(problem, *tensors, "conv_auto"), tensors)
    torch.testing.assert_close(got, penalty(torchs(problem, *tensors), tensors))


def in_place(convolve, x, w):
    return torch.autograd.grad(convolve(x, w).mul_(2).sum(), (x, w))


def checkpointed(convolve, x, w):
    return torch.autograd.grad(checkpoint(convolve, x, w, use_reentrant=False).sum(), (x, w))


def saved_in_another_format(convolve, x, w):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
        return torch.autograd.grad(convolve(x, w).square().sum(), (x, w))


def batched_gradients(convolve, x, w):
    y = convolve(x, w)
    return torch.autograd.grad(y, (x, w), torch.stack([y, -y]).detach(), is_grads_batched=True)


def unbatched(convolve, x, w):
    y = convolve(x[0], w)
    return y.stride(), y, torch.autograd.grad(y.relu_().sum(), (x, w))


@pytest.mark.parametrize("won", [PASSES, PASSES[1:]], ids=["ours", "torch"])
@pytest.mark.parametrize(
    "use", [in_place, checkpointed, saved_in_another_format, batched_gradients, unbatched]
)
def test_it_behaves_under_autograd_as_torchs_does(runs, use, won):
    problem = ConvProblem((1, 4, 9), (8, 4, 3))
    serve([replace(problem, pass_=pass_) for pass_ in won])
    x, w, _ = tensors_of(problem, ALL)
    torch.testing.assert_close(use(cubek.conv1d, x, w), use(functional.conv1d, x, w))
    assert set(passes(runs)) == set(won) - set(
        PASSES[1:] if use in (batched_gradients, saved_in_another_format) else ()
    )


def test_a_saved_tensor_that_comes_back_smaller_is_not_read_past_its_end(runs):
    x, w, _ = tensors_of(LAYER, (False, True, False))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t[:1].clone(), lambda t: t):
        y = ours(LAYER, x, w, None, "conv_auto")
    with pytest.raises(RuntimeError, match=r"[Ee]xpected|could not|inconsistent"):
        y.sum().backward()
    assert passes(runs) == ["forward"]


def spaced(tensor):
    return torch.stack([tensor, tensor + 1], -1)[..., 0]


def misaligned(tensor):
    return torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view_as(tensor)


@pytest.mark.parametrize(
    ("device", "view", "at", "in_place"),
    [
        *(("cpu", spaced, at, False) for at in range(3)),
        *(("cpu", misaligned, at, True) for at in range(2)),
        *(("interpreter", misaligned, at, False) for at in range(2)),
    ],
)
def test_views_go_to_torch_unless_a_strategy_is_named(runs, device, view, at, in_place):
    problem = replace(BIASED, dtype="fp32" if device == "cpu" else "fp16")
    serve(all_passes(problem), device)
    tensors = tensors_of(problem, ALL)
    assert_is_torchs(problem, tensors)
    tensors[at] = view(tensors[at])
    for strategy in (None, "conv_auto"):
        runs.clear()
        assert_is_torchs(problem, tensors, strategy)
        assert passes(runs) == (list(PASSES) if strategy or in_place else [])


def test_a_repeated_call_is_not_planned_again_and_keys_are_bounded(runs, monkeypatch):
    planned = []
    monkeypatch.setattr(eager, "plan_conv", lambda *a: planned.append(a) or plans.plan_conv(*a))
    monkeypatch.setattr(serving, "REMEMBERED_CALLS", 4)
    serve([LAYER])
    for padding in ((1, 1), [1, 1], torch.Size([1, 1])):
        cubek.conv2d(*tensors_of(LAYER), padding=padding)
    assert (len(planned), len(runs)) == (1, 3)
    for padding in range(2, 9):
        cubek.conv2d(*tensors_of(LAYER), padding=padding)
        assert 0 < len(serving.current.launches) <= 4


def test_a_gpus_precision_is_cudnns_setting_at_the_time_of_each_pass(runs):
    serve([*all_passes(LAYER), *all_passes(replace(LAYER, precision="tf32"))], "interpreter")
    for forward, backward in product(("tf32", "ieee"), repeat=2):
        runs.clear()
        with racing(forward):
            y = ours(LAYER, *tensors_of(LAYER, ALL))
        with racing(backward):
            y.sum().backward()
        assert [run.problem.precision for run in runs] == [forward, backward, backward]


def test_cudnns_deterministic_switch_bars_atomics(monkeypatch):
    cubek.use(cubek.Table(), device="interpreter")
    atomic = replace(RAW, split_k=2, atomic=True)
    ours(LAYER, *tensors_of(LAYER), atomic)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with pytest.raises(cubek.Refusal, match="deterministic"):
        ours(LAYER, *tensors_of(LAYER), atomic)


@pytest.mark.parametrize(("tuned", "serving"), [("ieee", "tf32"), ("tf32", "ieee")])
def test_it_warns_once_where_only_the_other_precision_was_tuned(runs, tuned, serving):
    serve(all_passes(replace(LAYER, precision=tuned)), "interpreter")
    with racing(serving):
        untuned = replace(LAYER, stride=2)
        ours(untuned, *tensors_of(untuned))
        with pytest.warns(CubekWarning, match=f"--precision {serving}") as caught:
            assert_is_torchs(LAYER, tensors_of(LAYER, ALL))
    (warning,) = caught
    assert warning.filename.endswith("conv_operands.py")
    assert not runs


def test_it_warns_once_where_the_vendor_serves_without_benchmark_mode():
    problem = replace(LAYER, dtype="fp16")
    tensors = tensors_of(problem, ALL)
    for device, blueprints in (("cpu", ()), ("interpreter", (RAW,))):
        serve(all_passes(problem), device, blueprints)
        ours(problem, *tensors)
    serve(all_passes(problem), "interpreter", blueprints=())
    with racing("tf32"):
        ours(problem, *tensors)
    with pytest.warns(CubekWarning, match="cudnn.benchmark = True") as caught:
        ours(problem, *tensors).sum().backward()
    assert len(caught) == 1
