"""A convolution, with everything about it that can change which kernel wins."""

import reprlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from math import gcd, prod
from operator import attrgetter
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Requirements
from cubek.core.cached import cached_property
from cubek.core.codec import SPARSE
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.fields import (
    EPILOGUES,
    MAX_EXTENT,
    about_half,
    parse_choice,
    parse_extent,
    parse_precision,
)
from cubek.core.operand import Operand
from cubek.core.problem import BATCH_WEIGHT, K_WEIGHT, GemmProblem
from cubek.core.tiling import ceil_div
from cubek.ops.conv.fields import (
    CHANNELS_LAST,
    CONTIGUOUS,
    CONV_PRECISIONS,
    DATA_GRAD,
    FORMATS,
    FORWARD,
    MAX_SIZE,
    MAX_TAPS,
    PASSES,
    WEIGHT_GRAD,
    PerAxis,
    check_channels,
    parse_conv_dtype,
    parse_layouts,
    parse_shape,
    parse_spelt,
    parse_window,
    shown,
)
from cubek.ops.conv.window import Axis, ConvTensor
from cubek.ops.matmul.problem import PACKED, MatmulProblem

_EVERY_BATCH_UP_TO = 256  # the most images in a TMA box, whose shape follows the batch
_COLD_WEIGHTS = 2**15  # in one layer; smaller ones take no time to read


@dataclass(frozen=True, order=True, init=False)
class ConvProblem(GemmProblem):
    """One pass of `torch.nn.functional.conv1d`, `conv2d` or `conv3d`, in torch's axis order.

    `input` and `weight` are the forward call's shapes, whichever `pass_` this is. `padding` may be
    "same" or "valid"; where "same" needs an odd total, the rest becomes `extra_padding`.

    `layout` is the input's memory format, and the weight's unless `weight_layout` differs. What a
    pass writes is channels-last if either is, as in torch, unless `out_layout` says otherwise.
    The `epilogue`, a bias per output channel and an activation, belongs to the forward pass.

    So does a `weight_format` of "packed", for a constant weight that is laid out ahead of the call.
    Such a problem is channels-last, and may add a `residual` like its output before the activation.

    Descriptions of the same call compare equal: a field that cannot matter is reset.
    """

    op: ClassVar[str] = "conv"
    LENGTH: ClassVar[str] = "batch"

    input: tuple[int, ...]
    weight: tuple[int, ...]
    dtype: str = "fp32"
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    extra_padding: tuple[int, ...] = (0,)
    layout: str = CONTIGUOUS
    weight_layout: str = "same"
    out_layout: str = "auto"
    pass_: str = FORWARD
    precision: str = "ieee"
    epilogue: str = "none"
    weight_format: str = field(default="", metadata=SPARSE)
    residual: bool = field(default=False, metadata=SPARSE)

    def __init__(
        self,
        input: Sequence[int],
        weight: Sequence[int],
        dtype: object = "fp32",
        *,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        extra_padding: PerAxis = 0,
        layout: object = CONTIGUOUS,
        weight_layout: object = "same",
        out_layout: object = "auto",
        pass_: str = FORWARD,
        precision: str = "ieee",
        epilogue: str = "none",
        weight_format: str = "",
        residual: bool = False,
    ) -> None:
        self._settle(
            input=parse_shape("input", input, "the batch and the channels"),
            weight=parse_shape(
                "weight", weight, "the output channels and each group's input channels"
            ),
            groups=parse_extent("groups", groups),
            dtype=parse_conv_dtype(dtype),
            pass_=parse_spelt("pass", pass_, PASSES),
        )
        epilogue = parse_choice("epilogue", epilogue, EPILOGUES)
        held = parse_choice("weight_format", weight_format or "none", ("none", PACKED))
        if not isinstance(residual, bool):
            raise InputError(f"residual is {reprlib.repr(residual)}; give true or false")
        self._settle(
            precision=parse_precision(precision, self.dtype, CONV_PRECISIONS),
            epilogue=epilogue if self.pass_ == FORWARD else "none",
            weight_format=PACKED if held == PACKED and self.pass_ == FORWARD else "",
            residual=residual and self.pass_ == FORWARD,
        )
        check_channels(self.input, self.weight, self.groups)
        self._settle(**parse_window(self.weight[2:], stride, padding, dilation, extra_padding))
        self._check_sizes()
        layouts = layout, "same" if self.weight_format else weight_layout, out_layout
        self._settle(**parse_layouts(self.input, self.weight, self.pass_, *layouts))
        self._settle(field_values=_field_values(self))  # as a MatmulProblem's

    def _settle(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _check_sizes(self) -> None:
        if any(axis.out_size < 1 for axis in self.axes):
            raise InputError(
                "the output is empty: with its dilation, weight spans "
                f"{shown([axis.span for axis in self.axes])}, but with its padding, input is "
                f"{shown([axis.padded_size for axis in self.axes])}"
            )
        for what, count, most in (
            (
                "input, with its padding, has an axis of",
                max(a.padded_size for a in self.axes),
                MAX_SIZE,
            ),
            ("weight has a window of", self.taps, MAX_TAPS),
            ("each filter of weight has", prod(self.weight[1:]), MAX_EXTENT),
            ("each input channel of weight has", self.weight[0] * self.taps, MAX_EXTENT),
            ("each channel of input has", self.input[0] * prod(self.input[2:]), MAX_EXTENT),
            ("each channel of the output has", self.positions, MAX_EXTENT),
            ("groups and stride together cut input into sets of", self.gemm_batch, MAX_EXTENT),
        ):
            if count > most:
                raise InputError(f"{what} {count:,} elements; the limit is {most:,}")

    @property
    def rank(self) -> int:
        return len(self.input) - 2

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        sizes = (self.input[2:], self.weight[2:])
        window = (self.stride, self.dilation, self.padding, self.extra_padding)
        return tuple(Axis(*values) for values in zip(*sizes, *window, strict=True))

    @property
    def output(self) -> tuple[int, ...]:
        """The shape of the forward call's result."""
        return self.input[0], self.weight[0], *(axis.out_size for axis in self.axes)

    @property
    def taps(self) -> int:
        return prod(self.weight[2:])

    @property
    def positions(self) -> int:
        """The output's pixels, over the whole batch."""
        return self.input[0] * prod(self.output[2:])

    @property
    def group_inputs(self) -> int:
        return self.weight[1]

    @property
    def group_outputs(self) -> int:
        return self.weight[0] // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.group_inputs == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel reads the input pixel at its own place, and no other."""
        return all(a.taps == a.stride == 1 and a.padded_size == a.size for a in self.axes)

    @cached_property
    def tensors(self) -> tuple[ConvTensor, ConvTensor, ConvTensor]:
        """The forward call's input, weight and output. A gradient lies as its tensor does."""
        x = self.layout == CHANNELS_LAST
        w = x if self.weight_layout == "same" else self.weight_layout == CHANNELS_LAST
        y = x or w if self.out_layout == "auto" else self.out_layout == CHANNELS_LAST
        return ConvTensor(self.input, x), ConvTensor(self.weight, w), ConvTensor(self.output, y)

    @property
    def layouts(self) -> str:
        """The memory formats of `tensors`, as one value."""
        return "/".join(FORMATS[tensor.channels_last] for tensor in self.tensors)

    @property
    def pass_tensors(self) -> tuple[ConvTensor, ConvTensor, ConvTensor]:
        """The two tensors that this pass reads, and the one that it writes."""
        x, w, y = self.tensors
        return {FORWARD: (x, w, y), DATA_GRAD: (y, w, x), WEIGHT_GRAD: (y, x, w)}[self.pass_]

    @property
    def gemm_batch(self) -> int:
        phases = (min(axis.stride, axis.size) for axis in self.axes)
        return self.groups * (prod(phases) if self.pass_ == DATA_GRAD else 1)

    @cached_property
    def gemm(self) -> MatmulProblem:
        """The implicit product, with channels varying fastest, and a matrix for each group.

        In a data gradient, input positions that are equal modulo the stride form a phase. Only
        some taps reach each phase, so each is a matrix of its own; these are the largest's sizes.
        """
        filters, window = self.group_outputs, self.taps * self.group_inputs
        sizes, layouts = (self.positions, filters, window), ("row", "col")
        if self.pass_ == WEIGHT_GRAD:
            sizes, layouts = (filters, window, self.positions), ("col", "row")
        elif self.pass_ == DATA_GRAD:
            pixels = prod(ceil_div(axis.size, axis.stride) for axis in self.axes)
            taps = prod(ceil_div(a.taps * gcd(a.stride, a.dilation), a.stride) for a in self.axes)
            sizes = (self.input[0] * pixels, self.group_inputs, taps * filters)
            layouts = ("row", "row")
        return MatmulProblem(
            *sizes, self.dtype, batch=self.gemm_batch, a_layout=layouts[0], b_layout=layouts[1],
            precision=self.precision, epilogue=self.epilogue, weight_format=self.weight_format,
        )  # fmt: skip

    @property
    def out_dtype(self) -> str:
        return self.dtype

    @property
    def operations(self) -> int:
        return 2 * self.positions * prod(self.weight)

    @cached_property
    def operands(self) -> tuple[Operand | None, ...]:
        a, b = (Operand(self.in_type, each.shape, each.strides) for each in self.pass_tensors[:2])
        bias = Operand(self.in_type, self.weight[:1]) if self.has_bias else None
        if self.weight_format:
            return a, b, bias, self.result if self.residual else None
        return (a, b, bias) if bias else (a, b)

    @cached_property
    def result(self) -> Operand:
        written = self.pass_tensors[2]
        return Operand(self.in_type, written.shape, written.strides)

    @property
    def is_fused(self) -> bool:
        return self.epilogue != "none" or self.residual

    @property
    def is_laid_out(self) -> bool:
        return bool(self.weight_format)

    @property
    def has_cold_weight(self) -> bool:
        return self.is_laid_out and prod(self.weight) >= _COLD_WEIGHTS

    @property
    def caption(self) -> str:
        return super().caption + ", packed weights" * self.is_laid_out

    @property
    def filter_size(self) -> tuple[int, ...]:
        return self.weight[2:]

    @property
    def is_grouped(self) -> bool:
        return self.groups > 1

    @property
    def family(self) -> Hashable:
        types, grouping = (
            (self.dtype, self.precision, self.epilogue),
            (self.is_grouped, self.is_depthwise),
        )
        window = (self.filter_size, self.stride, self.dilation)
        constant = (self.weight_format, self.residual) if self.weight_format else ()
        return self.op, *types, self.pass_, self.layouts, window, grouping, *constant

    @property
    def extents(self) -> tuple[int, ...]:
        return *self.input, self.weight[0]

    def with_extents(self, extents: tuple[int, ...]) -> Self:
        input, channels, filters = extents[:-1], extents[1], extents[-1]
        groups = channels if self.is_depthwise else gcd(self.groups, channels, filters)
        weight = (filters, channels // groups, *self.filter_size)
        return replace(self, input=input, weight=weight, groups=groups)

    def telling_lengths(self, longest: Iterable[int]) -> Iterable[int]:
        longer = (length - odd for length in longest for odd in (0, 1))
        return sorted({*range(1, _EVERY_BATCH_UP_TO + 1), *longer})

    def cuts(self) -> Iterator[tuple[int, dict[str, Any]]]:
        def input_with(axis: int, size: int) -> dict[str, Any]:
            return {"input": (*x[:axis], size, *x[axis + 1 :])}

        x, groups, inputs, outputs = self.input, self.groups, self.group_inputs, self.group_outputs
        for axis in (0, *range(2, len(x))):
            yield (
                x[axis] * (K_WEIGHT if axis else BATCH_WEIGHT),
                input_with(axis, about_half(x[axis])),
            )
        for size, (count, taken, made) in (
            (groups, (about_half(groups), inputs, outputs)),
            (inputs, (groups, about_half(inputs), outputs)),
            (outputs, (groups, inputs, about_half(outputs))),
        ):
            weight = (count * made, taken, *self.filter_size)
            yield size, input_with(1, count * taken) | {"weight": weight, "groups": count}

    def grown(self, more: int) -> Iterator[Self]:
        """It gains channels, since its pixels may select its code."""
        (images, _, *pixels), (filters, channels, *taps) = self.input, self.weight
        yield replace(self, weight=(filters + more * self.groups, channels, *taps))
        input = (images, (channels + more) * self.groups, *pixels)
        yield replace(self, input=input, weight=(filters, channels + more, *taps))

    def impossibility(self) -> Refusal | None:
        if self.residual and not self.weight_format:
            return Refusal(Cause.CALL, "a residual takes a weight_format of packed")
        if self.weight_format and not all(tensor.channels_last for tensor in self.tensors):
            return Refusal(Cause.LAYOUT, "a weight_format takes a layout of channels_last")
        return None

    def boxed_output_refusal(self) -> Refusal | None:
        scattered = self.pass_ == DATA_GRAD and max(self.stride) > 1
        if scattered or self.pass_ == WEIGHT_GRAD or self.groups > 1:
            return Refusal(Cause.CALL, "writes whole boxes of pixels, in one group")
        if not self.pass_tensors[2].channels_last:
            return Refusal(Cause.LAYOUT, "needs an output with channels last")
        return self.gemm.boxed_output_refusal()

    def unmet(self, requires: Requirements) -> Refusal | None:
        if requires.conv_pass not in (None, self.pass_):
            return Refusal(Cause.CALL, f"runs the {requires.conv_pass} pass, not {self.pass_}")
        if requires.conv_layouts not in (None, self.layouts):
            return Refusal(
                Cause.LAYOUT, f"needs layouts {requires.conv_layouts}, not {self.layouts}"
            )
        if requires.max_pixels and requires.max_pixels < self.input[0] * prod(
            axis.padded_size for axis in self.axes
        ):
            return Refusal(
                Cause.GRID, f"serves padded inputs of up to {requires.max_pixels:,} pixels"
            )
        if self.group_inputs < requires.min_channels:
            return Refusal(Cause.CALL, f"needs at least {requires.min_channels} input channels")
        if requires.depthwise and not self.is_depthwise:
            return Refusal(Cause.CALL, "needs one input channel in each group")
        if requires.pointwise and not self.is_pointwise:
            return Refusal(Cause.CALL, "needs a filter of one tap, with no stride or padding")
        return self.gemm.unmet(requires)

    def __str__(self) -> str:
        words = [f"{shown(self.input)}*{shown(self.weight)}", self.dtype]
        for name, usual in (("stride", 1), ("padding", 0), ("extra_padding", 0), ("dilation", 1)):
            values = getattr(self, name)
            if set(values) != {usual}:
                words.append(f"{name}={shown(values if len(set(values)) > 1 else values[:1])}")
        details = {
            f"groups={self.groups}": self.groups > 1,
            self.layout: self.layout != CONTIGUOUS,
            f"weight={self.weight_layout}": self.weight_layout != "same",
            f"out={self.out_layout}": self.out_layout != "auto",
            self.pass_: self.pass_ != FORWARD,
            self.precision: self.precision != "ieee",
            f"weight={self.weight_format}": self.is_laid_out,
            self.epilogue: self.epilogue != "none",
            "residual": self.residual,
        }
        return " ".join(words + [detail for detail, applies in details.items() if applies])


_field_values = attrgetter(*(each.name for each in fields(ConvProblem)))
PROBLEM = ConvProblem
