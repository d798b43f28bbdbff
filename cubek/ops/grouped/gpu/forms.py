"""What the kernels over ragged groups are compiled for. No number of rows is among it."""

from dataclasses import dataclass

from cubek.kernels.gpu.constexprs import KernelForm, OperandForm, OutputForm, Piece

JIT = "cubek.ops.grouped.gpu.jit"


@dataclass(frozen=True)
class GatheredForm(OperandForm):
    """A, with its rows in another order."""

    address = Piece(JIT, "address_gathered")


@dataclass(frozen=True)
class PairsForm(OperandForm):
    """B, of which a tile holds some gate columns and then their up columns."""

    address = Piece(JIT, "address_pairs")
    columns = Piece(JIT, "paired_columns")
    corner = Piece(JIT, "pairs_corner")

    @property
    def block(self) -> list[int]:
        return [2, self.lines // 2, self.run]


@dataclass(frozen=True, kw_only=True)
class RaggedForm(KernelForm):
    most_groups: int  # a cube holds the offsets in a vector of this length
    routed: bool  # our own sort made the offsets: they are in order, and no later row is read
    gate: OutputForm | None  # its activation. A's rows are then gathered
    interleaved: bool  # each gate column is followed by its up column
