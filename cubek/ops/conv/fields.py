"""A convolution's fields as users write them, checked and brought to one spelling."""

import reprlib
from collections.abc import Sequence
from typing import Any

from cubek.core.errors import InputError
from cubek.core.fields import parse_choice, parse_extent
from cubek.core.types import parse_dtype
from cubek.ops.conv.window import ConvTensor

CONV_DTYPES = ("fp16", "bf16", "fp32")
CONV_PRECISIONS = ("ieee", "tf32")
CONTIGUOUS, CHANNELS_LAST = FORMATS = ("contiguous", "channels_last")
FORWARD, DATA_GRAD, WEIGHT_GRAD = PASSES = ("forward", "data_grad", "weight_grad")
GRADIENTS = PASSES[1:]

# Kernels work out coordinates in 32 bits.
MAX_SIZE = 2**30
MAX_STRIDE = 2**15
MAX_TAPS = 2**20

_SPELLINGS = {
    **dict.fromkeys(
        ("ncw", "ncl", "nchw", "ncdhw", "channels_first", "contiguous_format"), CONTIGUOUS
    ),
    **dict.fromkeys(("nwc", "nlc", "nhwc", "ndhwc", "channels_last_3d"), CHANNELS_LAST),
    **dict.fromkeys(("fwd", "fprop"), FORWARD),
    **dict.fromkeys(("dgrad", "data", "backward_data", "bwd_data", "input_grad"), DATA_GRAD),
    **dict.fromkeys(("wgrad", "weight", "backward_weight", "bwd_weight"), WEIGHT_GRAD),
}

PerAxis = int | Sequence[int]
Shape = tuple[int, ...]


def parse_spelt(name: str, value: object, choices: tuple[str, ...]) -> str:
    word = str(value).strip().lower().removeprefix("torch.").replace("-", "_").replace(" ", "_")
    word = _SPELLINGS.get(word, word)
    return word if word in choices else parse_choice(name, value, choices)


def parse_conv_dtype(spelling: object) -> str:
    try:
        return parse_dtype(spelling, CONV_DTYPES)
    except InputError as error:  # it may be a dtype that matmul knows
        raise InputError(f"{error} for a convolution") from None


def parse_shape(name: str, value: Any, example: str) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or not 3 <= len(value) <= 5:
        raise InputError(
            f"{name} is {reprlib.repr(value)}; give {example}, then 1 to 3 spatial sizes"
        )
    return tuple(parse_extent(f"a size of {name}", size, most=MAX_SIZE) for size in value)


def per_axis(name: str, value: Any, rank: int, least: int, most: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(values) not in (1, rank):
        raise InputError(
            f"{name} has {len(values)} values; give one, or one for each of the {rank} spatial axes"
        )
    return tuple(parse_extent(name, each, least, most) for each in values) * (rank // len(values))


def shown(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def check_channels(input: Shape, weight: Shape, groups: int) -> None:
    if len(weight) != len(input):
        raise InputError(
            f"weight has {len(weight)} axes and input has {len(input)}; give both the same number"
        )
    for channels, whose in ((input[1], "input's"), (weight[0], "weight's output")):
        if channels % groups:
            raise InputError(f"groups = {groups} does not divide the {whose} channels, {channels}")
    if weight[1] * groups != input[1]:
        each = f" in each of its {groups} groups" * (groups > 1)
        raise InputError(
            f"weight {shown(weight)} takes {weight[1]} input channels, but input "
            f"{shown(input)} has {input[1] // groups}{each}"
        )


def parse_window(
    taps: Shape, stride: Any, padding: Any, dilation: Any, extra: Any
) -> dict[str, Shape]:
    rank = len(taps)
    stride = per_axis("stride", stride, rank, 1, MAX_STRIDE)
    dilation = per_axis("dilation", dilation, rank, 1, MAX_SIZE)
    if isinstance(padding, str):
        same = parse_choice("padding", padding, ("same", "valid")) == "same"
        if same and max(stride) > 1:
            raise InputError('padding "same" needs a stride of 1')
        totals = [same * (count - 1) * gap for count, gap in zip(taps, dilation, strict=True)]
        padding, extra = [total // 2 for total in totals], [total % 2 for total in totals]
    return {
        "stride": stride,
        "dilation": tuple(
            gap if count > 1 else 1 for count, gap in zip(taps, dilation, strict=True)
        ),
        "padding": per_axis("padding", padding, rank, 0, MAX_SIZE),
        "extra_padding": per_axis("extra_padding", extra, rank, 0, 1),
    }


def parse_layouts(
    input: Shape, weight: Shape, pass_: str, of_input: object, of_weight: object, of_out: object
) -> dict[str, str]:
    def by_torch(of_input: str, of_weight: str) -> str:
        return CHANNELS_LAST if CHANNELS_LAST in (of_input, of_weight) else CONTIGUOUS

    x = parse_spelt("layout", of_input, FORMATS)
    w = parse_spelt("weight_layout", of_weight, (*FORMATS, "same")).replace("same", x)
    out = parse_spelt("out_layout", of_out, (*FORMATS, "auto")).replace("auto", by_torch(x, w))
    if pass_ == DATA_GRAD or ConvTensor(input, False).has_one_layout:
        x = out
    if pass_ == WEIGHT_GRAD or ConvTensor(weight, False).has_one_layout:
        w = out
    return {
        "layout": x,
        "weight_layout": "same" if w == x else w,
        "out_layout": "auto" if out == by_torch(x, w) else out,
    }
