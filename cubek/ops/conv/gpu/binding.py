"""A convolution's tensors as the kernel takes them: loaders, descriptors, sizes and copies."""

from collections.abc import Callable
from dataclasses import replace
from math import gcd, prod
from typing import Any

from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.mapping import Triple
from cubek.core.operand import dense_strides
from cubek.core.tiling import Size, ceil_div, next_power_of_two, round_up
from cubek.kernels.gpu.constexprs import OperandForm, OutputForm, Piece
from cubek.kernels.gpu.launches import (
    Binding,
    Box,
    Input,
    Parameter,
    Repack,
    Step,
    Variant,
    filled,
    matrix_input,
    matrix_output,
    pointer_to,
    size_divisors,
)
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.placement import Placement
from cubek.ops.conv.fields import DATA_GRAD, FORWARD
from cubek.ops.conv.gpu.constexprs import (
    AxisForm,
    AxisSizes,
    ConvSizes,
    Divisor,
    FiltersForm,
    PixelBoxForm,
    RepackForm,
    ScatterForm,
    TensorSizes,
    WindowForm,
    WindowsForm,
    tensor_divisors,
)
from cubek.ops.conv.gpu.lowering import Lowering, Source, lowering_of, runs_along_channels

_REPACK_TILE = 4096  # elements
_REPACK_CHANNELS = 64
_NO_WINDOW = WindowForm()
_REPACK = Piece("cubek.ops.conv.gpu.jit.gather", "repack_kernel")

# A and B as a kernel reads them through a window, and what divides the product's M, N and K.
Reading = tuple[tuple[Input, Input], Triple]


def bind(
    kernel: GpuKernel, placement: Placement, read: Callable[[GpuKernel, WindowForm], Reading]
) -> Binding:
    lowering, block = lowering_of(kernel.task), kernel.part
    conv, written, windowed = lowering.conv, lowering.conv.pass_tensors[2], lowering.windowed
    window, gemm, box = _window(lowering, block), lowering.gemm(block), lowering.box(block)
    channels_last, vector = runs_along_channels(written), kernel.widths["out"]
    scattered = (lowering.is_boxed or lowering.is_phased) and not windowed
    plain = kernel.output_form(placement, lowering.writes_along_pixels)
    out: OutputForm = ScatterForm(
        **vars(replace(plain, bias_per_matrix=not windowed, wide=written.elements >= 2**31)),
        of_filters=bool(windowed),
        window=window if scattered else _NO_WINDOW,
        vector=vector,
        channels_last=channels_last,
    )
    if out.box and lowering.is_boxed:
        out = replace(out, box=PixelBoxForm(**vars(out.box), window=window.boxes))
        out_box: Box | None = _dense_box([written.shape[0], *written.shape[2:], written.shape[1]])
    else:
        out, out_box = matrix_output(out, (1, gemm.m, written.shape[1]))

    grid, source = map(ceil_div, lowering.grid[1:], box[1:]), lowering.sources[windowed]
    extents = zip(grid, source.tensor.shape[2:], written.shape[2:], strict=True)
    sizes = ConvSizes(
        tuple(AxisSizes(Divisor.of(grid), *rest) for grid, *rest in extents)[::-1],
        TensorSizes.of(written, 1 if windowed else lowering.groups),
        Divisor.of(lowering.tap_channels(block)),
        conv.weight[0] // lowering.groups,
        round_up(conv.input[0], box[0]),
    )
    multiples = filled(sizes, 1)._replace(
        out=tensor_divisors(channels_last, vector), channels=Divisor(lowering.tap_vector, 1, 1)
    )
    inputs, divisors = read(kernel, window)
    out_sizes = (written.pixels, written.shape[1], written.shape[0])
    phases = window if lowering.is_phased else None
    return Binding(gemm, divisors, inputs, out, out_box, out_sizes, sizes, multiples, phases)


def gathered(kernel: GpuKernel, window: WindowForm) -> Reading:
    lowering, block, forms = lowering_of(kernel.task), kernel.part, kernel.operand_forms(False)
    a = _activations(lowering, 0, forms[0], window, block)
    b = (_activations if lowering.windowed else _weights)(lowering, 1, forms[1], window, block)
    along_n = runs_along_channels(lowering.conv.pass_tensors[2])
    return (a, b), size_divisors(kernel, kernel.widths["out"] if along_n else 1)


def _window(lowering: Lowering, block: Size) -> WindowForm:
    conv, box = lowering.conv, lowering.box(block)
    backward, axes, outer_planes = conv.pass_ == DATA_GRAD, [], 1
    for index, axis in enumerate(conv.axes):
        form = AxisForm(
            *(axis.taps, axis.stride, axis.dilation, axis.padding, backward),
            is_padded=axis.taps * axis.stride > 1 if backward else axis.padded_size > axis.size,
            inner_taps=prod(conv.weight[3 + index :]),
            box=box[1 + index],
            outer_planes=outer_planes,
        )
        axes.append(form)
        outer_planes *= form.planes
    return WindowForm(tuple(axes[::-1]), box[0] * lowering.is_boxed)


def _activations(
    lowering: Lowering, index: int, form: OperandForm, window: WindowForm, block: Size
) -> Input:
    """The input, or the output's gradient."""
    source, conv = lowering.sources[index], lowering.conv
    images, _, *extents = source.tensor.shape
    if index != lowering.windowed:
        window = window.boxes
    dealing = window if source.dealt and any(a.step > 1 for a in window.axes) else _NO_WINDOW
    if source.dealt:
        # A box that overhangs the last image must find zeros there, not the next plane.
        images = round_up(images, window.box_images)
        extents = [
            positions + (axis.most_taps - 1) * axis.hop if axis.step > 1 else size
            for axis, size, positions in zip(
                window.axes[::-1], extents, lowering.grid[1:], strict=True
            )
        ]
    planes, pixels = source.groups * dealing.planes, images * prod(extents)
    channels = source.channels
    repack, group_stride, lead = None, channels, source.groups * channels
    if source.is_repacked:
        repack = _repack(source, conv.dtype, [images, *extents], dealing)
        group_stride, lead = pixels * channels, channels
    form = replace(form, wide=max(planes * pixels * channels, lead * form.lines) >= 2**31)
    if conv.is_pointwise or (index != lowering.windowed and not lowering.is_boxed):
        shape = (pixels, channels) if form.layout == "row" else (channels, pixels)
        return replace(matrix_input(form, (planes, *shape), group_stride, lead), repack=repack)
    one_tap = lowering.tap_channels(block) % form.run == 0
    form = WindowsForm(**_masked(form), window=window, vector=source.vector, one_tap=one_tap)
    box = _dense_box([planes * images, *extents, channels]) if lowering.is_boxed else None
    return Input(form, group_stride, lead, box, repack)


def _weights(
    lowering: Lowering, index: int, form: OperandForm, window: WindowForm, block: Size
) -> Input:
    source, conv = lowering.sources[index], lowering.conv
    filters, lead = conv.group_outputs, conv.taps * source.channels
    repack = None
    if source.is_repacked:
        repack = _repack(source, conv.dtype, [conv.weight[0], *conv.weight[2:]], _NO_WINDOW)
    form = replace(form, wide=max(filters, form.lines) * lead >= 2**31)
    if conv.pass_ == FORWARD and not lowering.is_boxed:
        matrix = matrix_input(form, (conv.groups, lead, filters), filters * lead, lead)
    elif conv.is_pointwise and (lowering.tma or filters == lowering.tap_channels(block)):
        matrix = matrix_input(form, (conv.groups, filters, lead), filters * lead, lead)
    else:
        one_tap = lowering.tap_channels(block) % block.k == 0
        form = FiltersForm(**_masked(form), window=window, one_tap=one_tap)
        shape = [conv.groups, filters, conv.taps, source.channels]
        matrix = Input(form, filters * lead, lead, _dense_box(shape) if lowering.is_boxed else None)
    return replace(matrix, repack=repack)


def _masked(form: OperandForm) -> dict[str, Any]:
    """Gathering loaders always mask, so a ragged K is no variant of theirs."""
    return vars(form) | {"ragged_rows": True, "ragged_cols": True}


def _dense_box(shape: list[int]) -> Box:
    return Box(shape, list(dense_strides(tuple(shape))))


def _repack(source: Source, dtype: str, extents: list[int], window: WindowForm) -> Repack:
    """`extents` are the images and positions of one plane of the copy."""
    tensor, channels, pixels = source.tensor, source.channels, prod(extents)
    channels_last, planes = runs_along_channels(tensor), source.groups * window.planes
    run = tensor.shape[1] // source.groups if channels_last else tensor.pixels
    vector = 1 if window.rank and not channels_last else gcd(run, 8)
    across = min(_REPACK_CHANNELS, next_power_of_two(channels))
    form = RepackForm(
        *(_REPACK_TILE // across, across, channels_last, 1 if channels_last else vector),
        wide=tensor.elements >= 2**31,
        window=replace(window, axes=tuple(replace(a, box=1) for a in window.axes), box_images=0),
    )
    sizes = zip(extents[1:], tensor.shape[2:], strict=True)
    axes = tuple(AxisSizes(Divisor.of(grid), size, grid) for grid, size in sizes)[::-1]
    pointer = Parameter(pointer_to(dtype), FULL_ALIGN_BYTES)
    divisors = (1, source.vector, tensor_divisors(channels_last, vector), filled(axes, 1))
    parameters = (pointer, pointer, *(Parameter("i32", each) for each in divisors))
    cubes = planes * ceil_div(pixels, form.pixels) * ceil_div(channels, across)
    integers = (pixels, channels, TensorSizes.of(tensor, source.groups), axes)
    step = Step(Variant(_REPACK, parameters, (form,), planes=4), (cubes, 1, 1), integers)
    return Repack(step, planes * pixels * channels)
