import json
import pickle
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubek import ConvProblem, InputError, MatmulProblem
from cubek.core.codec import digest
from cubek.core.problem import problem_from_json
from cubek.ops.conv.fields import FORMATS, MAX_SIZE, MAX_STRIDE, PASSES

SHAPES = {"input": (2, 6, 9, 8), "weight": (4, 6, 3, 3)}


def conv(**fields):
    return ConvProblem(**SHAPES | fields)


@st.composite
def calls(draw):
    """The input's and the weight's shapes, and torch's other arguments. Some have no output."""
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    batch, inputs, outputs = (draw(st.integers(1, 3)) for _ in range(3))

    def per_axis(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * rank))

    options = {"dilation": per_axis(1, 2), "groups": groups}
    if draw(st.booleans()):
        options |= {"stride": per_axis(1, 3), "padding": per_axis(0, 3)}
    else:
        options["padding"] = draw(st.sampled_from(["same", "valid"]))
    x, w = (batch, inputs * groups, *per_axis(1, 7)), (outputs * groups, inputs, *per_axis(1, 4))
    return x, w, options


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(calls())
def test_the_output_is_torchs_or_both_refuse(call):
    import torch

    x, w, options = call
    convolve = getattr(torch.nn.functional, f"conv{len(x) - 2}d")
    try:
        expected = convolve(torch.zeros(x), torch.zeros(w), **options).shape
    except RuntimeError:
        with pytest.raises(InputError, match="the output is empty"):
            ConvProblem(x, w, **options)
    else:
        assert ConvProblem(torch.Size(x), torch.Size(w), **options).output == expected


@pytest.mark.torch
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 4, 5, 6)])
@pytest.mark.parametrize("layout", FORMATS)
def test_strides_are_those_of_a_new_tensor(shape, layout):
    import torch

    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    memory_format = last if layout == "channels_last" else torch.contiguous_format
    for tensor in ConvProblem(shape, (4, 3, 2, 2, 2)[: len(shape)], layout=layout).tensors:
        assert tensor.strides == torch.empty(tensor.shape, memory_format=memory_format).stride()


def test_same_puts_the_odd_element_of_padding_last():
    problem = conv(weight=(4, 6, 4, 3), dilation=(1, 2), padding="same")
    assert (problem.padding, problem.extra_padding) == ((1, 2), (1, 0))
    assert problem.output == (2, 4, 9, 8)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"input": [2, 6, 9, 8], "stride": [2]}, {"stride": (2, 2)}),
        ({"padding": " Same "}, {"padding": 1}),
        ({"padding": "valid"}, {}),
        ({"weight": (4, 6, 1, 3), "dilation": (5, 2)}, {"weight": (4, 6, 1, 3), "dilation": 2}),
        ({"dtype": "torch.float16", "precision": "tf32"}, {"dtype": "fp16"}),
        ({"layout": "NHWC"}, {"layout": "channels_last"}),
        ({"layout": "torch.contiguous_format", "weight_layout": "nchw"}, {}),
        ({"layout": "nhwc", "out_layout": "Channels-Last"}, {"layout": "channels_last"}),
        ({"pass_": "dgrad", "epilogue": "bias"}, {"pass_": "data_grad"}),
        (
            {"weight": (4, 6, 1, 1), "layout": "nhwc", "weight_layout": "nchw"},
            {"weight": (4, 6, 1, 1), "layout": "nhwc"},
        ),
        (
            {"pass_": "data_grad", "weight_layout": "nhwc"},
            {"pass_": "data_grad", "layout": "nhwc"},
        ),
    ],
    ids=str,
)
def test_descriptions_of_one_call_are_one_problem(written, meant):
    assert {conv(**written)} == {conv(**meant)}
    assert digest(conv(**written)) == digest(conv(**meant))


def test_calls_that_differ_are_different_problems():
    changes = [
        *({}, {"stride": (2, 1)}, {"stride": (1, 2)}, {"padding": 1}, {"extra_padding": 1}),
        *({"dilation": 2}, {"groups": 2, "weight": (4, 3, 3, 3)}, {"dtype": "bf16"}),
        *({name: "channels_last"} for name in ("layout", "weight_layout", "out_layout")),
        *({"pass_": "data_grad"}, {"pass_": "weight_grad"}),
        *({"precision": "tf32"}, {"epilogue": "relu"}),
    ]
    problems = [conv(**change) for change in changes]
    assert len(set(map(digest, problems))) == len(set(map(str, problems))) == len(changes)


@given(calls(), st.tuples(*[st.sampled_from(FORMATS)] * 3), st.sampled_from(PASSES))
def test_a_problem_survives_json_pickling_and_copying(call, layouts, pass_):
    x, w, options = call
    roomy = (
        *x[:2],
        *(size + 6 * (size > 1 or taps > 1) for size, taps in zip(x[2:], w[2:], strict=True)),
    )
    named = dict(zip(("layout", "weight_layout", "out_layout"), layouts, strict=True))
    problem = ConvProblem(roomy, w, pass_=pass_, **options, **named)
    assert problem_from_json(json.loads(json.dumps(problem.to_json()))) == problem
    assert pickle.loads(pickle.dumps(problem)) == replace(problem) == problem


def test_json_says_op_and_pass_and_may_leave_defaults_out():
    data = {"op": "conv", "input": [2, 6, 9, 8], "weight": [4, 6, 3, 3], "pass": "weight_grad"}
    assert problem_from_json(data) == conv(pass_="weight_grad")
    assert data.items() <= conv(pass_="weight_grad").to_json().items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": "2x6x9x8"}, "input: expected list"),
        ({"stride": [1.5]}, "stride: expected int"),
        ({"m": 4}, "unknown field 'm'"),
        ({"op": "pool"}, "expected op 'matmul' or 'conv'"),
        ({"groups": 4}, "groups = 4 does not divide"),
    ],
)
def test_bad_json_names_the_field(change, message):
    with pytest.raises(InputError, match=message):
        problem_from_json(conv().to_json() | change)


@pytest.mark.parametrize(
    ("pass_", "sizes", "layouts"),
    [
        ("forward", (2 * 4 * 3, 2, 9 * 3), {"b_layout": "col", "batch": 2}),
        ("weight_grad", (2, 9 * 3, 2 * 4 * 3), {"a_layout": "col", "batch": 2}),
        ("data_grad", (2 * 5 * 4, 3, 4 * 2), {"batch": 2 * 4}),
    ],
)
def test_each_pass_has_its_own_product_and_the_same_arithmetic(pass_, sizes, layouts):
    problem = conv(weight=(4, 3, 3, 3), groups=2, stride=2, pass_=pass_)
    assert problem.gemm == MatmulProblem(*sizes, **layouts)
    assert problem.operations == 2 * (2 * 4 * 4 * 3) * (3 * 3 * 3)
    assert problem.operand_bytes == 4 * (2 * 6 * 9 * 8 + 4 * 3 * 3 * 3 + 2 * 4 * 4 * 3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"weight": (4, 5, 3, 3)},
            "weight 4x5x3x3 takes 5 input channels, but input 2x6x9x8 has 6",
        ),
        ({"groups": 2}, "takes 6 input channels.*has 3 in each of its 2 groups"),
        ({"groups": 4}, "groups = 4 does not divide the input's channels, 6"),
        ({"groups": 3}, "groups = 3 does not divide the weight's output channels, 4"),
        ({"groups": 0}, "groups = 0 is too small"),
        ({"groups": True}, "groups is True"),
        ({"weight": (4, 6, 10, 3)}, "output is empty.*weight spans 10x3.*input is 9x8"),
        ({"dilation": 5, "padding": 1}, "output is empty.*weight spans 11x11.*input is 11x10"),
        ({"weight": (4, 6, 3)}, "weight has 3 axes and input has 4"),
        ({"input": (2, 6)}, r"input is \(2, 6\); give the batch"),
        ({"weight": (4, 6, 1, 1, 1, 1)}, "weight is .*1 to 3 spatial sizes"),
        ({"input": (0, 6, 9, 8)}, "a size of input = 0 is too small"),
        ({"weight": (4, 6, 3.0, 3)}, "a size of weight is 3.0"),
        ({"stride": 0}, "stride = 0 is too small"),
        ({"stride": (1, 1, 1)}, "stride has 3 values"),
        ({"stride": ()}, "stride has 0 values"),
        ({"stride": None}, "stride is None"),
        ({"dilation": (1, 0)}, "dilation = 0 is too small"),
        ({"padding": -1}, "padding = -1 is too small"),
        ({"padding": "full"}, "unknown padding 'full'; use same or valid"),
        ({"padding": "same", "stride": (1, 2)}, 'padding "same" needs a stride of 1'),
        ({"extra_padding": 2}, "extra_padding = 2 is too large"),
        ({"dtype": "fp8"}, "dtype 'fp8'; use fp16, bf16 or fp32 for a convolution"),
        ({"layout": "col"}, "unknown layout 'col'"),
        ({"weight_layout": "auto"}, "unknown weight_layout"),
        ({"out_layout": "same"}, "unknown out_layout"),
        ({"pass_": "backward"}, "unknown pass 'backward'; use forward or data_grad or weight_grad"),
        ({"precision": "fast"}, "unknown precision"),
        ({"epilogue": "tanh"}, "unknown epilogue"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_impossible_convolution_names_the_argument(fields, message):
    with pytest.raises(InputError, match=message):
        conv(**fields)


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((1, 1, MAX_SIZE + 1), (1, 1, 1), {}, "a size of input"),
        ((1, 1, 9), (1, 1, 1), {"stride": MAX_STRIDE + 1}, "stride = 32769 is too large"),
        ((1, 1, MAX_SIZE), (1, 1, 1), {"padding": 1}, "input, with its padding"),
        ((1, 1, 2048, 2048), (1, 1, 1025, 1024), {}, "weight has a window"),
        ((1, 2**30, 2), (1, 2**30, 2), {}, "each filter of weight"),
        ((1, 1, 2), (2**30, 1, 2), {}, "each input channel of weight"),
        ((2, 1, 2**30), (1, 1, 1), {"stride": 2}, "each channel of input"),
        ((1, 1, 1, 1), (1, 1, 1, 1), {"padding": 2**15}, "each channel of the output"),
        (
            (1, 2**30, 2),
            (2**30, 1, 1),
            {"groups": 2**30, "stride": 2, "pass_": "data_grad"},
            "groups and stride",
        ),
    ],
)
def test_what_kernels_cannot_count_is_refused(x, w, options, message):
    with pytest.raises(InputError, match=message):
        ConvProblem(x, w, **options)


@pytest.mark.parametrize("pass_", PASSES)
def test_tensors_may_hold_more_elements_than_32_bits_count(pass_):
    problem = ConvProblem((64, 1024, 4096, 4096), (1024, 1024, 1, 1), pass_=pass_)
    assert problem.gemm.operations == problem.operations == 2**51
