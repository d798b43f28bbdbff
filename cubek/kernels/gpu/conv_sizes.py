"""A convolution's sizes as its kernels take them at run time, so that one compile serves all."""

from typing import Any, NamedTuple

from cubek.ops.conv.window import ConvTensor

_INDEX_BITS = 30  # of what is divided; `Requirements` keep every index below that


class Divisor(NamedTuple):
    """A GPU has no integer division, so `index // size` is `index * magic >> shift`."""

    size: int
    magic: int
    shift: int

    @classmethod
    def of(cls, size: int) -> "Divisor":
        shift = _INDEX_BITS + (size - 1).bit_length()
        return cls(size, -(-(1 << shift) // size), shift)


class AxisSizes(NamedTuple):
    grid: Divisor  # the positions, or the boxes of them, that the product's pixels run through
    source: int  # of the tensor that windows are read from
    target: int  # of the tensor whose pixels are written


class TensorSizes(NamedTuple):
    images: int
    channels: int
    group_channels: int
    pixels: Divisor  # of one image

    @classmethod
    def of(cls, tensor: ConvTensor, groups: int) -> "TensorSizes":
        images, channels = tensor.shape[:2]
        return cls(images, channels, channels // groups, Divisor.of(tensor.pixels))


class ConvSizes(NamedTuple):
    axes: tuple[AxisSizes, ...]  # innermost first
    out: TensorSizes
    channels: Divisor  # of one tap, with their padding
    filters: int  # of one group
    images: int  # of one plane of a repacked tensor


Path = tuple[int, ...]


def leaves(sizes: Any, path: Path = ()) -> dict[Path, Any]:
    """Each member of nested tuples, under the positions that lead to it."""
    if not isinstance(sizes, tuple):
        return {path: sizes}
    return {
        place: leaf
        for index, member in enumerate(sizes)
        for place, leaf in leaves(member, (*path, index)).items()
    }


def filled(sizes: Any, leaf: object) -> Any:
    """The same tuples, with `leaf` for every integer."""
    if not isinstance(sizes, tuple):
        return leaf
    members = [filled(member, leaf) for member in sizes]
    return type(sizes)(*members) if hasattr(sizes, "_fields") else tuple(members)


def tensor_divisors(channels_last: bool, vector: int) -> TensorSizes:
    """What divides the sizes of a tensor whose contiguous axis holds whole vectors."""
    channels, pixels = (vector, 1) if channels_last else (1, vector)
    return TensorSizes(1, channels, channels, Divisor(pixels, 1, 1))
