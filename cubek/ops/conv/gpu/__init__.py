"""A convolution's strategies on a GPU."""

from cubek.ops.conv.gpu.routine import ROUTINES as ROUTINES
