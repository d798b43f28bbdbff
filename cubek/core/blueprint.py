"""All that a launch needs, and what it needs of the device and the call."""

import math
import reprlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, ClassVar

from cubek.core.cached import cached_property
from cubek.core.codec import SPARSE, Coded, canonical_key
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.hardware import Hardware
from cubek.core.mapping import CountPlan, CubeMapping, CubeOrder, PlanKind, map_cubes
from cubek.core.operation import OPS
from cubek.core.problem import GemmProblem, Problem
from cubek.core.tiling import GlobalPartition, Level, TilingScheme, ceil_div

if TYPE_CHECKING:
    from cubek.ops.matmul.problem import MatmulProblem

MAX_CUBES = 2**30  # kernels number their cubes, idle ones included, in 32 bits


class Schedule(StrEnum):
    TILED = "tiled"  # a cube for each global partition and split of K
    PERSISTENT = "persistent"  # a few cubes on each SM, which take the stages in turn
    STREAM_K = "stream_k"  # a few cubes on each SM, with an equal run of all the stages' K steps


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What a blueprint needs, as data, so that a lookup can check it without any kernel."""

    device_kind: str | None = None
    features: tuple[str, ...] = ()
    dtype: str | None = None
    precision: str | None = None
    a_layout: str | None = None
    b_layout: str | None = None
    align_bytes: int = 1
    shared_bytes: int = 0
    threads: int = 1
    max_m: int | None = None
    max_n: int | None = None
    max_outputs: int | None = None  # elements, over the whole batch
    boxed_output: bool = False  # TMA writes it
    # These two must equal the problem's: no kernel reads a packed weight or block scales by chance.
    weight_format: str = field(default="", metadata=SPARSE)
    block_scales: bool = field(default=False, metadata=SPARSE)
    # A convolution's sizes and layouts are those of its `gemm`. It has these as well:
    max_k: int | None = None
    min_channels: int = field(default=0, metadata=SPARSE)  # of each group's input
    max_pixels: int | None = None  # of the padded input, over the whole batch
    conv_pass: str | None = None
    conv_layouts: str | None = None  # as `ConvProblem.layouts` gives them
    depthwise: bool = False
    pointwise: bool = False

    def refusal(self, problem: GemmProblem, hardware: Hardware) -> Refusal | None:
        return self.device_refusal(hardware) or self.call_refusal(problem)

    def call_refusal(self, problem: GemmProblem) -> Refusal | None:
        return problem.unmet(self) or (
            problem.boxed_output_refusal() if self.boxed_output else None
        )

    def device_refusal(self, hardware: Hardware) -> Refusal | None:
        if self.device_kind not in (None, hardware.kind):
            return Refusal(Cause.FEATURE, f"needs a {self.device_kind}, not a {hardware.kind}")
        if lacking := [name for name in self.features if name not in hardware.features]:
            return Refusal(
                Cause.FEATURE, f"needs {' and '.join(lacking)}, which {hardware.name} lacks"
            )
        if self.shared_bytes > hardware.shared_bytes:
            return Refusal(
                Cause.SHARED_MEMORY,
                f"needs {self.shared_bytes:,} bytes of shared memory; "
                f"{hardware.name} allows {hardware.shared_bytes:,}",
            )
        if self.threads > hardware.max_threads_per_cube:
            return Refusal(
                Cause.THREADS,
                f"needs {self.threads} threads; "
                f"{hardware.name} allows {hardware.max_threads_per_cube}",
            )
        return None


@dataclass(frozen=True, kw_only=True)
class Blueprint(Coded):
    """One way to run an operation. `knobs` holds the choices that only its strategy has."""

    recurs: ClassVar[bool] = True  # for the codec

    op: str = "matmul"
    strategy: str
    tiling: TilingScheme | None = None
    order: CubeOrder = CubeOrder()
    count_plan: CountPlan = CountPlan()
    pipeline_depth: int = 1
    split_k: int = 1
    atomic: bool = False  # the K splits add into one buffer, in an order that varies
    schedule: Schedule = Schedule.TILED
    cubes_per_sm: int = 1  # for a schedule that is not tiled
    compiler_picks: tuple[str, ...] = ()  # what is recorded here, but is not the tuner's to set
    knobs: dict[str, int | str | bool] = field(default_factory=dict)
    requires: Requirements = Requirements()

    def __post_init__(self) -> None:
        if self.op not in OPS:
            raise InputError(f"unknown op {reprlib.repr(self.op)}; use {' or '.join(OPS)}")
        if min(self.pipeline_depth, self.split_k) < 1:
            raise InputError("pipeline_depth and split_k must be at least 1")
        if self.atomic and self.split_k == 1:
            raise InputError("atomic has no meaning unless split_k is above 1")
        if not 1 <= self.cubes_per_sm <= (1 if self.schedule == Schedule.TILED else 32):
            raise InputError(f"a {self.schedule} schedule cannot have that many cubes_per_sm")

    @cached_property
    def key(self) -> str:
        """Text that equal blueprints share, and that orders any two."""
        return canonical_key(self)

    @cached_property
    def _numbers_hash(self) -> int:
        """Kept, as lookups hash a lot. A pickle carries it, so it holds no text's hash."""
        # One built in Python may hold anything here, and is refused only after it is hashed.
        values = self.knobs.values() if isinstance(self.knobs, dict) else ()
        knobs = sorted(value for value in values if isinstance(value, int))
        counts = (self.pipeline_depth, self.split_k, self.cubes_per_sm)
        return hash((self.tiling or 0, *counts, *knobs))

    def __hash__(self) -> int:
        return hash((self.strategy, self.schedule, self._numbers_hash))

    @property
    def is_vendor(self) -> bool:
        return self.strategy == "vendor"

    def mapping(self, problem: "MatmulProblem", hardware: Hardware) -> CubeMapping | Refusal:
        """The launch grid for `problem`. The K splits of a batch lie side by side along z."""
        if self.tiling is None:
            return Refusal(Cause.BLUEPRINT, f"{self.strategy} needs a tiling")
        x, y, z = self.tiling.cubes(problem.m, problem.n, problem.batch)
        counts = (x, y, z * self.split_k)
        if math.prod(counts) > MAX_CUBES:
            return Refusal(Cause.GRID, f"needs more than {MAX_CUBES:,} cubes")
        if self.schedule == Schedule.STREAM_K:
            steps = ceil_div(problem.k, self.tiling.elements(Level.STAGE).k)
            if math.prod(counts) * steps > MAX_CUBES:
                return Refusal(Cause.GRID, f"stream-K shares out at most {MAX_CUBES:,} steps")
        return map_cubes(counts, self.order, self.count_plan, hardware.workers, hardware.max_grid)

    def refusal(self, problem: Problem, hardware: Hardware) -> Refusal | None:
        """Why this blueprint cannot run `problem` on `hardware`; None where it can."""
        if self.is_vendor:
            return None
        if self.op != problem.op:
            return Refusal(Cause.CALL, f"it is a blueprint for {self.op}, not for {problem.op}")
        return self.requires.device_refusal(hardware) or problem.refusal(self, hardware)

    @property
    def summary(self) -> str:
        """The settings in a few words, without the strategy's name."""
        knobs = [f"{name}={value}" for name, value in sorted(self.knobs.items())]
        if self.tiling is None:
            return " ".join(knobs)
        tiling = self.tiling
        if self.requires.device_kind == "cpu":
            words = [
                f"tile={tiling.tile}",
                f"block={tiling.elements(Level.PARTITION)}",
                f"threads={tiling.stage.m}x{tiling.stage.n}",
            ]
        else:
            words = [
                f"block={tiling.elements(Level.STAGE)}",
                f"threads={self.requires.threads}",
                f"depth={self.pipeline_depth}",
            ]
        if self.order != CubeOrder():
            words.append(str(self.order))
        if self.count_plan.kind not in (PlanKind.FROM_PROBLEM, PlanKind.FLATTENED):
            words.append(self.count_plan.kind)
        if (stages := tiling.global_partition) != GlobalPartition():
            words.append(f"stages={stages.m}x{stages.n}x{stages.batches}")
        if self.split_k > 1:
            words.append(f"split_k={self.split_k}{' atomic' * self.atomic}")
        if self.schedule != Schedule.TILED:
            words.append(f"{self.schedule}({self.cubes_per_sm})")
        return " ".join(words + knobs)

    def __str__(self) -> str:
        return f"{self.strategy} {self.summary}".strip()


VENDORS = {op: Blueprint(op=op, strategy="vendor") for op in OPS}
VENDOR = VENDORS["matmul"]
