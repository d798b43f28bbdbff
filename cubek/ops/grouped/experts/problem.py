"""A layer of experts, with everything about it that can change which kernels win."""

from collections.abc import Hashable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Requirements
from cubek.core.codec import SPARSE
from cubek.core.errors import InputError, Refusal
from cubek.core.fields import MAX_EXTENT, parse_choice, parse_extent
from cubek.core.operand import Operand
from cubek.core.problem import BATCH_WEIGHT
from cubek.core.types import TYPES, DType
from cubek.ops.grouped.problem import COLD_WEIGHTS, USUAL_SKEW, Ragged, dense
from cubek.ops.matmul.problem import MatmulProblem

GATES = ("relu", "gelu", "silu", "swigluoai")
EPILOGUES = (*GATES, *(f"bias_{gate}" for gate in GATES))
# gpt-oss's gate: (clamp(up, -LIMIT, LIMIT) + 1) * g * sigmoid(ALPHA * g), for g = min(gate, LIMIT).
OAI_ALPHA, OAI_LIMIT = 1.702, 7.0

_SIZES = ("tokens", "hidden", "intermediate", "experts", "top_k")
_INDEX = DType("int64", 64, "int64", ())


@dataclass(frozen=True, order=True, slots=True)
class ExpertsProblem(Ragged):
    """Each of `tokens` goes to `top_k` of the `experts`, whose results are weighted and summed.

    `epilogue` names the gate's activation, after "bias_" if both products have a bias. The gate's
    columns are the first half of the first product's, or every other one if `interleaved`.
    `b_layout` is "col" for weights that lie as nn.Linear's do. The rest are as in a GroupedProblem.
    """

    op: ClassVar[str] = "experts"
    LENGTH: ClassVar[str] = "tokens"
    WEIGHT_PLACES: ClassVar = ((1, 7, 8), (2, 9, 10))

    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    dtype: str = "fp32"
    _: KW_ONLY
    epilogue: str = "silu"
    b_layout: str = "col"
    interleaved: bool = field(default=False, metadata=SPARSE)
    skew: float = USUAL_SKEW
    precision: str = "ieee"
    weight_format: str = field(default="", metadata=SPARSE)
    group_size: int = field(default=0, metadata=SPARSE)
    zero_points: bool = field(default=False, metadata=SPARSE)

    def __post_init__(self) -> None:
        depths = (parse_extent(name, getattr(self, name)) for name in _SIZES[1:3])
        self._settle(_SIZES, max(depths))
        object.__setattr__(self, "epilogue", parse_choice("epilogue", self.epilogue, EPILOGUES))
        if not isinstance(self.interleaved, bool):
            raise InputError(f"interleaved is {self.interleaved!r}; give true or false")
        if self.top_k > self.experts:
            raise InputError(f"top_k is {self.top_k}, but there are only {self.experts} experts")
        if max(self.tokens * self.top_k, 2 * self.intermediate) > MAX_EXTENT:
            raise InputError(f"each of its products may have up to {MAX_EXTENT:,} rows or columns")
        self._key()

    @property
    def rows_of(self) -> tuple[int, int, int]:
        return self.tokens, self.top_k, self.experts

    @property
    def gemm(self) -> MatmulProblem:
        """The first product, which is the larger."""
        return self.one_group(2 * self.intermediate, self.hidden)

    @property
    def down_gemm(self) -> MatmulProblem:
        return self.one_group(self.hidden, self.intermediate)

    def unmet(self, requires: Requirements) -> Refusal | None:
        return Ragged.unmet(self, requires) or self.down_gemm.unmet(requires)

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """The input, two weights, the index and its weights, two biases, and the weights' scales.

        Each weight's scales are followed by its zero points.
        """
        widths = (2 * self.intermediate, self.hidden)
        first, down = map(self.stack, widths, (self.hidden, self.intermediate))
        routing = (dense(each, self.tokens, self.top_k) for each in (_INDEX, TYPES["fp32"]))
        biases = (dense(self.in_type, self.experts, n) if self.has_bias else None for n in widths)
        scales = (first.scales, first.zero_points, down.scales, down.zero_points)
        return self.result, first, down, *routing, *biases, *scales

    @property
    def result(self) -> Operand:
        return dense(self.in_type, self.tokens, self.hidden)

    @property
    def _weights_each(self) -> int:
        return 3 * self.hidden * self.intermediate

    @property
    def operand_bytes(self) -> int:
        weights = self.experts * self._weights_each * self.b_type.bits // 8
        return weights + 2 * self.tokens * self.hidden * self.element_bytes

    @property
    def operations(self) -> int:
        return 2 * self.tokens * self.top_k * self._weights_each

    @property
    def has_cold_weight(self) -> bool:
        return self.experts * self._weights_each >= COLD_WEIGHTS

    @property
    def family(self) -> Hashable:
        return *self._types, self.epilogue, self.interleaved

    @property
    def extents(self) -> tuple[int, ...]:
        return self.tokens, self.hidden, self.intermediate, self.experts, self.top_k

    def with_extents(self, extents: tuple[int, ...]) -> Self:
        sizes: dict[str, Any] = dict(zip(_SIZES, extents, strict=True))
        return replace(self, **sizes)

    def cuts(self) -> Iterator[tuple[int, dict[str, Any]]]:
        weights = {"tokens": 2, "hidden": 1, "intermediate": 1, "experts": BATCH_WEIGHT // 8}
        if self.top_k > 2:
            weights["top_k"] = BATCH_WEIGHT // 8
        return self._cuts(weights, _SIZES[1:3])

    def __str__(self) -> str:
        sizes = f"{self.tokens}x{self.hidden}x{self.intermediate}"
        gate = [self.epilogue] * (self.epilogue != "silu") + ["interleaved"] * self.interleaved
        return " ".join(
            [sizes, f"top {self.top_k} of {self.experts}", *self._details("col"), *gate]
        )


PROBLEM = ExpertsProblem
