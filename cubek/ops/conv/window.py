"""How a filter slides along one spatial axis, and how a convolution's tensors lie in memory."""

from dataclasses import dataclass
from math import prod


@dataclass(frozen=True)
class Axis:
    """Tap t of output position p reads input position p * stride + t * dilation - padding."""

    size: int  # of the input
    taps: int
    stride: int
    dilation: int
    padding: int
    extra_padding: int = 0  # more of it, after the last position

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.size + 2 * self.padding + self.extra_padding

    @property
    def out_size(self) -> int:
        return (self.padded_size - self.span) // self.stride + 1


@dataclass(frozen=True)
class ConvTensor:
    """A dense tensor, with torch's axes: images or filters, channels, then the spatial ones."""

    shape: tuple[int, ...]
    channels_last: bool

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def pixels(self) -> int:
        return prod(self.shape[2:])

    @property
    def has_one_layout(self) -> bool:
        """Whether both memory formats store it in the same order."""
        return 1 in (self.shape[1], self.pixels)

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of a new torch tensor in its memory format."""
        _, channels, *spatial = self.shape
        pixel, channel = (channels, 1) if self.channels_last else (1, self.pixels)
        along = (pixel * prod(spatial[axis + 1 :]) for axis in range(len(spatial)))
        return channels * self.pixels, channel, *along
