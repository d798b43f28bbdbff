"""A layer of experts' strategies on a GPU."""

from cubek.ops.grouped.experts.gpu.routine import ROUTINES as ROUTINES
