import pytest

from cubek import ConvProblem, InputError
from cubek.cli.problem_options import typed_works
from cubek.workloads.work import merge, with_tf32

SHAPES = "input=8x64x56x40,weight=128x64x3x5"


def read(spec, **defaults):
    return [work.problem for work in typed_works("conv", spec, defaults)]


def conv(**fields):
    return ConvProblem((8, 64, 56, 40), (128, 64, 3, 5), **fields)


@pytest.mark.parametrize(
    "spec",
    [
        f"{SHAPES},stride=2x1,padding=1",
        " Padding = 1 , STRIDE=2 X 1, Input=8X64X56X40 ,weight= 128 x 64 x 3 x 5, ",
        "input=8x64x56x40 weight=128x64x3x5 stride=2\N{MULTIPLICATION SIGN}1;padding=1x1",
        "input=[8, 64, 56, 40], weight=(128,64,3,5), stride=(2, 1) padding=(1,)",
        "input=Nx64x56x40,batch=8,weight=128x64x3x5,stride=2x1,padding=1",
    ],
)
def test_a_spec_as_typed(spec):
    assert read(spec) == [conv(stride=(2, 1), padding=1)]


def test_every_key_is_read():
    spec = (
        "input=2x8x9,weight=4x4x2,groups=2,dilation=3,padding=SAME,layout=channels last,"
        "Weight-Layout=contiguous,out_layout=contiguous,precision=tf32,epilogue=bias,dtype=float"
    )
    layouts = {"layout": "channels_last", "weight_layout": "contiguous", "out_layout": "contiguous"}
    window = {"groups": 2, "dilation": 3, "padding": 1, "extra_padding": 1}
    assert read(spec) == [
        ConvProblem((2, 8, 9), (4, 4, 2), precision="tf32", epilogue="bias", **layouts, **window)
    ]
    assert read(f"{SHAPES},pass=data_grad") == [conv(pass_="data_grad")]
    assert [p.pass_ for p in read(f"{SHAPES},pass=All")] == ["forward", "data_grad", "weight_grad"]


def test_defaults_fill_only_what_a_spec_leaves_open():
    defaults = {"dtype": "bf16", "layout": "nhwc", "batch": 3, "b_layout": "col"}
    assert read(f"{SHAPES},dtype=fp16", **defaults) == [conv(dtype="fp16", layout="nhwc")]
    assert read(SHAPES.replace("=8x", "=nx"), **defaults)[0].input == (3, 64, 56, 40)


def test_only_an_fp32_convolution_with_no_stated_precision_gains_a_tf32_twin():
    def precisions(*extras, **defaults):
        works = [work for extra in extras for work in typed_works("conv", SHAPES + extra, defaults)]
        return [work.problem.precision for work in with_tf32(merge(works))]

    assert precisions("") == precisions("", ",precision=tf32") == ["ieee", "tf32"]
    assert precisions(",precision=ieee", "") == ["ieee", "tf32"]
    assert precisions(",precision=ieee") == precisions("", precision="ieee") == ["ieee"]
    assert not typed_works("conv", SHAPES, {"dtype": "fp16"})[0].open_precision


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "no value for input, weight"),
        ("input=8x64x56x56", "no value for weight"),
        ("8x64x56x56", "'8x64x56x56' is not key=value"),
        (f"{SHAPES},strides=2", "unknown key 'strides'; the keys are input, weight, stride"),
        (f"{SHAPES},stride=2,Stride=2", "stride is given twice"),
        (f"{SHAPES},stride=", "'stride=' is not key=value"),
        (f"{SHAPES},padding=1,0", "'0' is not key=value.*stride=2x1"),
        (f"{SHAPES},channels_last", "'channels_last' is not key=value"),
        (f"{SHAPES},stride=1.5", "stride is '1.5'; give whole numbers"),
        (f"{SHAPES},stride=2x", "stride is '2x'"),
        (f"{SHAPES},stride=2 1", "stride is '2 1'"),
        (f"{SHAPES},stride={'9' * 5000}", "stride is '99"),
        (f"{SHAPES},padding=-1", "padding = -1 is too small"),
        (f"{SHAPES},padding=full", "padding is 'full'.*same or valid"),
        (f"{SHAPES},groups=two", "groups is 'two'"),
        (f"{SHAPES},batch=4", "input and batch give different batches"),
        ("input=8xNx56x56,weight=1x1x1x1", "input is '8xNx56x56'"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_spec_names_the_key(spec, message):
    with pytest.raises(InputError, match=message):
        read(spec)
