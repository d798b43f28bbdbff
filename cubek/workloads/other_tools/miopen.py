"""The problems in a call of MIOpenDriver."""

import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from cubek.core.errors import InputError
from cubek.core.fields import parse_choice, parse_extent
from cubek.ops.conv.fields import DATA_GRAD, FORWARD, PASSES, WEIGHT_GRAD
from cubek.ops.conv.spelling import ALL_PASSES, SPELLING
from cubek.workloads.other_tools.records import number, parse_flags
from cubek.workloads.reading import Reading, UnsupportedError
from cubek.workloads.work import Work

DTYPES = {"conv": "fp32", "convfp32": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}

# By the prefix of a flag that is per axis: its short forms for d, h and w, and its default.
_PER_AXIS = {
    "in": ("!HW", 32),
    "fil": ("@yx", 3),
    "pad": ("$pq", 0),
    "conv_stride": ("#uv", 1),
    "dilation": ("^lj", 1),
    "trans_output_pad": ("%YX", 0),
}
_NAMES = {
    **{
        short: f"{prefix}_{axis}"
        for prefix, (shorts, _) in _PER_AXIS.items()
        for short, axis in zip(shorts, "dhw", strict=True)
    },
    "n": "batchsize",
    "c": "in_channels",
    "k": "out_channels",
    "g": "group_count",
    "F": "forw",
    "m": "mode",
    "z": "pad_mode",
    "b": "bias",
    "_": "spatial_dim",
    "I": "in_layout",
    "f": "fil_layout",
    "O": "out_layout",
}
_PASS_BITS = {FORWARD: 1, DATA_GRAD: 2, WEIGHT_GRAD: 4}
_TRANSPOSED_PASS = {FORWARD: DATA_GRAD, DATA_GRAD: FORWARD, WEIGHT_GRAD: WEIGHT_GRAD}


def parse_command(text: str, reading: Reading, *, logged: bool = False) -> list[Work]:
    """`text` starts at the verb. A flag that is left out has the driver's default."""
    verb, *arguments = text.split(maxsplit=1)
    if verb not in DTYPES:
        raise UnsupportedError(
            f"MIOpenDriver {reprlib.repr(verb)} is not tuned, only conv, convfp16 and convbfp16"
        )
    flags = parse_flags("".join(arguments), _NAMES)
    if logged and "forw" not in flags:
        raise InputError("the command is cut off before its -F")
    mode = parse_choice("mode", flags.get("mode", "conv"), ("conv", "trans"))
    is_transposed = mode == "trans"
    fields = _geometry(flags, is_transposed, logged) | {"dtype": DTYPES[verb]}
    works: list[Work] = []
    for pass_ in _passes(flags, reading.defaults):
        pass_ = _TRANSPOSED_PASS.get(pass_, pass_) if is_transposed else pass_
        rest = _layouts(flags, pass_, is_transposed) | {"pass": pass_}
        if "bias" in flags:
            rest["epilogue"] = "bias" if number(flags, "bias", 0) and not is_transposed else "none"
        works += SPELLING.grid(fields | rest, reading.defaults)
    return works


parse_logged_command = partial(parse_command, logged=True)


def _geometry(flags: Mapping[str, str], is_transposed: bool, logged: bool) -> dict[str, Any]:
    """A transposed convolution is given as the plain one whose data gradient it is."""
    rank = parse_extent("spatial_dim", number(flags, "spatial_dim", 2), 2, 3)
    sizes, taps, padding, stride, dilation, output_padding = (
        [number(flags, f"{prefix}_{axis}", default) for axis in "dhw"[-rank:]]
        for prefix, (_, default) in _PER_AXIS.items()
    )
    groups = parse_extent("group_count", number(flags, "group_count", 1))
    inputs, outputs = number(flags, "in_channels", 3), number(flags, "out_channels", 32)
    mode = parse_choice("pad_mode", flags.get("pad_mode", "default"), ("default", "same", "valid"))
    extra = [0] * rank
    spans = [(count - 1) * gap + 1 for count, gap in zip(taps, dilation, strict=True)]
    if is_transposed:
        # MIOpen logs the weight's second size, which is one group's share.
        inputs, outputs = outputs * (groups if logged else 1), inputs
        axes = zip(sizes, stride, padding, spans, output_padding, strict=True)
        sizes = [(size - 1) * step - 2 * pad + span + more for size, step, pad, span, more in axes]
    elif mode == "valid":
        padding = [0] * rank
    elif mode == "same":
        totals = [
            max(span - (size % parse_extent("stride", step) or step), 0)
            for size, step, span in zip(sizes, stride, spans, strict=True)
        ]
        padding, extra = [total // 2 for total in totals], [total % 2 for total in totals]
    if inputs % groups:
        raise InputError(f"group_count = {groups} does not divide {inputs} channels")
    return {
        "input": (number(flags, "batchsize", 100), inputs, *sizes),
        "weight": (outputs, inputs // groups, *taps),
        "stride": tuple(stride),
        "padding": tuple(padding),
        "extra_padding": tuple(extra),
        "dilation": tuple(dilation),
        "groups": groups,
    }


def _passes(flags: Mapping[str, str], defaults: Mapping[str, Any]) -> list[str]:
    if "forw" not in flags and defaults.get("pass", ALL_PASSES) != ALL_PASSES:
        return [defaults["pass"]]
    bits = parse_extent("forw", number(flags, "forw", 0), 0, 7)
    return [name for name in PASSES if not bits or bits & _PASS_BITS[name]]


def _layouts(flags: Mapping[str, str], pass_: str, is_transposed: bool) -> dict[str, str]:
    """Torch gives MIOpen one format for all three tensors, so one that is given stands for all."""
    x, w, y = (flags.get(f"{tensor}_layout") for tensor in ("in", "fil", "out"))
    if not (usual := x or y or w):
        return {}
    x, y = (y, x) if is_transposed else (x, y)
    written = {FORWARD: y, DATA_GRAD: x, WEIGHT_GRAD: w}.get(pass_)
    return {"layout": x or usual, "weight_layout": w or usual, "out_layout": written or "auto"}
