"""Forms: the compile-time values that a kernel is given, with the jitted pieces that they choose.

These are for strided matrices. An operation that reads, walks or writes otherwise subclasses one,
with fields and pieces of its own.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from cubek.core.types import INT4_ZERO_POINT, TYPES, WEIGHT_TYPES
from cubek.kernels.gpu.planning.division import ThreadLayout

CHUNK_WORDS = 4  # of a quantized weight: the least that can be decoded, and one whole vector

_TICKET_ELEMENTS = 32  # a whole line, so that every slot starts on one


@dataclass(frozen=True)
class Piece:
    """A jitted function by name, so that planning imports no Triton. A form holds it loaded."""

    module: str
    name: str

    def load(self) -> Any:
        return getattr(import_module(self.module), self.name)

    def __get__(self, form: object, owner: type) -> Any:
        return self if form is None else self.load()


@dataclass(frozen=True)
class WorkForm:
    """Which stages a cube works through."""

    block_m: int
    block_n: int
    block_k: int
    stages_m: int
    stages_n: int
    stages_batch: int
    plan: str
    order: str
    order_width: int
    schedule: str
    split: bool
    exact: bool  # no cube is idle, and no stage overhangs the problem
    depths: Any = None  # where matrices differ in K, a form whose piece `depth` gives each one's
    in_launch: bool = False  # each split of each stage has a slot for its sums
    dependent: bool = False  # the launch before this one may still be running

    @property
    def may_idle(self) -> bool:
        """Whether an item may have no steps at all."""
        return self.split or not self.exact or self.depths is not None


def _exponent_bias(bits: int, fraction_bits: int) -> int:
    return (1 << (bits - fraction_bits - 2)) - 1


@dataclass(frozen=True)
class CodesForm:
    """A quantized weight's values, and the numbers that turn them into floats."""

    format: str
    half: str  # the 16-bit type that they are made in

    @property
    def bits(self) -> int:
        return WEIGHT_TYPES[self.format].bits

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def per_chunk(self) -> int:
        return CHUNK_WORDS * self.per_word

    @property
    def _fraction_bits(self) -> tuple[int, int]:
        return WEIGHT_TYPES[self.format].fraction_bits or 0, TYPES[self.half].fraction_bits or 0

    @property
    def units(self) -> int:
        """The bits of the power of two whose last place is worth 1."""
        _, fraction = self._fraction_bits
        return (_exponent_bias(16, fraction) + fraction) << fraction

    @property
    def centre(self) -> float:
        """What an int4 code of no weight becomes once it is put in `units`."""
        return float((1 << self._fraction_bits[1]) + INT4_ZERO_POINT)

    @property
    def minus_ones(self) -> int:
        """The bits of two halves of -1, as an int32."""
        _, fraction = self._fraction_bits
        return (1 << 15 | _exponent_bias(16, fraction) << fraction) * 0x10001 - 2**32

    @property
    def packed_fma(self) -> str:
        """Cards before Hopper have no packed subtraction of bf16."""
        return f"fma.rn.{'bf16' if self.half == 'bf16' else 'f16'}x2 $0, $1, $2, $3;"

    @property
    def shift(self) -> int:
        """That puts a float code's point where the half has its own."""
        own, wider = self._fraction_bits
        return wider - own

    @property
    def gain(self) -> float:
        """That then makes up for the half's larger bias."""
        own, wider = self._fraction_bits
        return 2.0 ** (_exponent_bias(16, wider) - _exponent_bias(self.bits, own))


@dataclass(frozen=True)
class ScalesForm:
    """Scales that are applied inside the K loop."""

    depth: int  # the elements of K that share one
    in_blocks: bool = False  # of A's rows and of B's squares. Otherwise of a weight's columns
    zero_points: bool = False
    taken_off: int = 0  # of each zero point, as its codes were decoded

    @property
    def kinds(self) -> int:
        return 1 + (self.in_blocks or self.zero_points)


@dataclass(frozen=True)
class OperandForm:
    """How one tile of an operand is loaded. Rows and columns are the matrix's, not memory's."""

    address = Piece("cubek.kernels.gpu.jit.loaders", "address_matrix")
    columns = Piece("cubek.kernels.gpu.jit.loaders", "adjacent_columns")
    corner = Piece("cubek.kernels.gpu.jit.loaders", "matrix_corner")

    rows: int
    cols: int
    layout: str
    transport: str
    ragged_rows: bool
    ragged_cols: bool
    wide: bool  # offsets inside a tile need 64 bits
    decoded: str = ""  # the type that it is multiplied in, if it is not stored in that
    batched: bool = False  # a descriptor has a batch axis
    codes: CodesForm | None = None  # its rows are then words of them
    # Gluon only:
    threads: ThreadLayout | None = None
    buffers: int = 0
    swizzle_bytes: int = 0
    element_bytes: int = 2
    parts: int = 1  # tiles of a stage, which the teams share out
    cluster: str = ""  # its two cubes hold half of its "rows" or "cols" each, or "both" hold it all

    @property
    def lines(self) -> int:
        return self.rows if self.layout == "row" else self.cols

    @property
    def run(self) -> int:
        return self.cols if self.layout == "row" else self.rows

    @property
    def cube_bytes(self) -> int:
        """What one cube holds of a stage."""
        halved = self.cluster in ("rows", "cols")
        return self.parts * self.rows * self.cols * self.element_bytes // (1 + halved)

    @property
    def block(self) -> list[int]:
        """A tile as memory holds it, on the axes of its descriptor if it has one."""
        return [1] * self.batched + [self.lines, self.run]


@dataclass(frozen=True)
class OutputForm:
    """Where sums go, and what is done to them on the way."""

    address = Piece("cubek.kernels.gpu.jit.epilogue", "address_output")
    elements = Piece("cubek.kernels.gpu.jit.epilogue", "count_output")

    target: str  # "direct", "workspace", "atomic", "stream_k" or "in_launch"
    scaling: str
    bias: bool
    activation: str
    transposed: bool = False  # memory runs along the rows
    bias_per_matrix: bool = False  # each matrix's follows the last one's
    wide: bool = False
    threads: ThreadLayout | None = None  # Gluon only
    strip_cols: int = 0  # of a stage, those that are written at a time
    slot_rows: int = 0  # of a stage's partial sums, where they have a slot of their own
    slot_cols: int = 0
    splits: int = 1  # that a cube adds in the launch
    box: OperandForm | None = None  # a strip as TMA writes it

    @property
    def slot_elements(self) -> int:
        """Under `in_launch`, the tickets follow the sums."""
        return self.slot_rows * self.slot_cols + _TICKET_ELEMENTS * (self.target == "in_launch")


@dataclass(frozen=True, kw_only=True)
class KernelForm(WorkForm):
    """All of a multiplying kernel's: its work, its tiles, and how K is walked and multiplied."""

    walk = Piece("cubek.kernels.gpu.jit.kernel", "walk")

    lhs: OperandForm
    rhs: OperandForm
    out: OutputForm
    sums: str
    product: str = "dot"
    precision: str | None = None  # of a dot of floats
    prefetch: bool = False  # the next tiles are loaded into registers by hand
    swapped: bool = False  # the instruction makes the transposed product
    promoted: bool = False  # each step's sums are moved out of the tensor cores' short accumulator
    fenced: bool = False  # an asynchronous unit reads or writes the buffers
    in_fours: bool = False  # K is reordered to suit the lanes that decode a weight
    scales: ScalesForm | None = None
    depth: int = 1  # of Gluon's ring, or of the pipeline that scales join
    # Gluon only. Planes are one team's, over the instruction's rows and columns.
    planes_m: int = 1
    planes_n: int = 1
    instruction_n: int = 8
    instruction_k: int = 16
    loader_planes: int = 0
    loader_registers: int = 0
    teams: int = 1
    team_parts: int = 1  # of a stage, that one team multiplies in turn
    team_registers: int = 0
    takes_turns: bool = False  # the teams take alternate stages, not halves of each
    cubes: int = 1  # of a cluster
    sum_buffers: int = 0  # in tensor memory

    @property
    def leaves_running(self) -> bool:
        """Whether a wgmma may outlast its step. One that reads registers may not."""
        return self.product == "wgmma" and not (self.promoted or self.rhs.codes)

    @property
    def scaled_teams(self) -> int:
        """Those that have scales of their own."""
        return self.lhs.parts if self.scales and self.scales.in_blocks else self.rhs.parts

    @property
    def scaled_lines(self) -> int:
        return self.lhs.rows if self.scales and self.scales.in_blocks else self.rhs.cols

    @property
    def lane_terms(self) -> int:
        """The sums along K that lanes keep apart in a step."""
        return self.block_k // (self.rhs.codes.per_chunk if self.rhs.codes else 1)
