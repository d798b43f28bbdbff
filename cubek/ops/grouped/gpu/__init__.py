"""A grouped product's strategies on a GPU."""

from cubek.ops.grouped.gpu.routine import ROUTINES as ROUTINES
