"""A convolution's tensors as the kernel takes them: loaders, descriptors, sizes and copies."""

from dataclasses import replace
from math import gcd, prod

from cubek.core.fields import FULL_ALIGN_BYTES
from cubek.core.tiling import Size, ceil_div, next_power_of_two, round_up
from cubek.kernels.gpu.binding import Binding, matrix_input, matrix_output, size_divisors
from cubek.kernels.gpu.conv_sizes import (
    AxisSizes,
    ConvSizes,
    Divisor,
    TensorSizes,
    filled,
    tensor_divisors,
)
from cubek.kernels.gpu.forming import operand_forms
from cubek.kernels.gpu.forms import AxisForm, OperandForm, OutputForm, RepackForm, WindowForm
from cubek.kernels.gpu.planning.kernel import GpuKernel
from cubek.kernels.gpu.planning.lowering import (
    DepthwiseLowering,
    Lowering,
    Source,
    runs_along_channels,
)
from cubek.kernels.gpu.steps import TRITON_TYPES, Box, Input, Parameter, Repack, Step, Variant
from cubek.ops.conv.problem import DATA_GRAD, FORWARD, WEIGHT_GRAD

_REPACK_TILE = 4096  # elements
_REPACK_CHANNELS = 64
_NO_WINDOW = WindowForm()


def bind_conv(kernel: GpuKernel, lowering: Lowering, out: OutputForm) -> Binding:
    conv, block, written = lowering.conv, kernel.part, lowering.conv.pass_tensors[2]
    window, direct = _window(lowering, block), isinstance(lowering, DepthwiseLowering)
    channels_last, vector = runs_along_channels(written), kernel.widths.width("out")
    gemm, scattered = lowering.gemm(block), lowering.is_boxed or lowering.is_phased
    out = replace(
        out,
        kind="filters" if conv.pass_ == WEIGHT_GRAD else "pixels",
        window=window if scattered and conv.pass_ != WEIGHT_GRAD else _NO_WINDOW,
        vector=vector,
        channels_last=channels_last,
        wide=written.elements >= 2**31,
    )
    if out.box and lowering.is_boxed:
        boxes = replace(window, axes=tuple(AxisForm(box=axis.box) for axis in window.axes))
        out = replace(out, box=replace(out.box, kind="windows", window=boxes))
        out_box: Box | None = _dense_box([written.shape[0], *written.shape[2:], written.shape[1]])
    else:
        out, out_box = matrix_output(out, (1, gemm.m, written.shape[1]))
    forms = operand_forms(kernel, wide=False)
    if direct:
        a, b = (_in_place(lowering, index, forms[index], window) for index in (0, 1))
        widest = FULL_ALIGN_BYTES // conv.element_bytes
        divisors = (gcd(gemm.m, widest), 1, 1) if lowering.windowed else (1, gcd(gemm.n, widest), 1)
    else:
        a = _activations(lowering, 0, forms[0], window, block)
        read = _activations if lowering.windowed else _weights
        b = read(lowering, 1, forms[1], window, block)
        divisors = size_divisors(kernel, vector if channels_last else 1)

    groups, box = 1 if direct else conv.groups, lowering.box(block)
    source = lowering.sources[lowering.windowed]
    extents = zip(
        map(ceil_div, lowering.grid[1:], box[1:]),
        source.tensor.shape[2:],
        written.shape[2:],
        strict=True,
    )
    sizes = ConvSizes(
        tuple(AxisSizes(Divisor.of(grid), *rest) for grid, *rest in extents)[::-1],
        TensorSizes.of(written, 1 if lowering.windowed else groups),
        Divisor.of(lowering.tap_channels(block)),
        conv.weight[0] // groups,
        round_up(conv.input[0], box[0]),
    )
    size_multiples = filled(sizes, 1)._replace(
        out=tensor_divisors(channels_last, vector),
        channels=Divisor(1 if direct else source.vector, 1, 1),
    )
    return Binding(
        *(gemm, divisors, (a, b), out, (written.pixels, written.shape[1], written.shape[0])),
        phases=window if lowering.is_phased else _NO_WINDOW,
        conv=sizes,
        conv_divisors=size_multiples,
        out_box=out_box,
    )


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


def _in_place(lowering: Lowering, index: int, form: OperandForm, window: WindowForm) -> Input:
    """An operand of the depthwise kernel."""
    tensor = lowering.sources[index].tensor
    form = replace(
        form,
        kind="windows" if index == lowering.windowed else "matrix",
        window=window,
        channels_last=runs_along_channels(tensor),
        wide=tensor.elements >= 2**31,
    )
    if index > lowering.windowed:  # the weight, with a row for each channel that is written
        return Input(form, 0, lowering.gemm(Size(1, 1, 1)).k)
    _, channels, *_ = tensor.shape
    return Input(form, channels * tensor.pixels, channels if form.channels_last else tensor.pixels)


def _activations(
    lowering: Lowering, index: int, form: OperandForm, window: WindowForm, block: Size
) -> Input:
    """The input, or the output's gradient."""
    source, conv = lowering.sources[index], lowering.conv
    images, _, *extents = source.tensor.shape
    if index != lowering.windowed:  # each pixel is read once, where it lies
        window = replace(window, axes=tuple(AxisForm(box=axis.box) for axis in window.axes))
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
    planes, pixels, channels = (
        source.groups * dealing.planes,
        images * prod(extents),
        source.channels,
    )
    repack, group_stride, lead = None, channels, source.groups * channels
    if source.is_repacked:
        repack = _repack(source, conv.dtype, [images, *extents], dealing)
        group_stride, lead = pixels * channels, channels
    form = replace(form, wide=max(planes * pixels * channels, lead * form.lines) >= 2**31)
    if conv.is_pointwise or (index != lowering.windowed and not lowering.is_boxed):
        shape = (pixels, channels) if form.layout == "row" else (channels, pixels)
        return replace(matrix_input(form, (planes, *shape), group_stride, lead), repack=repack)
    form = _gathering(
        form, "windows", window, source.vector, lowering.tap_channels(block), form.run
    )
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
        form = _gathering(form, "filters", window, 1, lowering.tap_channels(block), block.k)
        shape = [conv.groups, filters, conv.taps, source.channels]
        matrix = Input(form, filters * lead, lead, _dense_box(shape) if lowering.is_boxed else None)
    return replace(matrix, repack=repack)


def _gathering(
    form: OperandForm, kind: str, window: WindowForm, vector: int, channels: int, tile: int
) -> OperandForm:
    """These loaders always mask, so a ragged K is no variant of theirs."""
    form = replace(form, ragged_rows=True, ragged_cols=True)
    return replace(form, kind=kind, window=window, vector=vector, one_tap=channels % tile == 0)


def _dense_box(shape: list[int]) -> Box:
    return Box(shape, [prod(shape[axis + 1 :]) for axis in range(len(shape))])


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
    parameters = (
        Parameter("source", f"*{TRITON_TYPES[dtype]}", FULL_ALIGN_BYTES),
        Parameter("packed", f"*{TRITON_TYPES[dtype]}", FULL_ALIGN_BYTES),
        Parameter("pixels", "i32"),
        Parameter("channels", "i32", source.vector),
        Parameter("tensor", "i32", tensor_divisors(channels_last, vector)),
        Parameter("axes", "i32", filled(axes, 1)),
    )
    cubes = planes * ceil_div(pixels, form.pixels) * ceil_div(channels, across)
    integers = (pixels, channels, TensorSizes.of(tensor, source.groups), axes)
    step = Step(Variant("repack", parameters, (form,), planes=4), (cubes, 1, 1), integers)
    return Repack(step, planes * pixels * channels)
