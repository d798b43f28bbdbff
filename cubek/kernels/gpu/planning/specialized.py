"""The microkernel whose planes have jobs of their own: to load, to multiply and to write."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, ClassVar, Self

from cubek.core.blueprint import Blueprint
from cubek.core.errors import Cause, Refusal
from cubek.core.hardware import Hardware
from cubek.core.microkernel import CubePlanes, KernelEstimate
from cubek.core.routine import accepted, refuse
from cubek.core.tiling import Size, ceil_div, round_up
from cubek.kernels.gpu.planning import triton_release
from cubek.kernels.gpu.planning.cost import OTHER_REGISTERS, most_registers
from cubek.kernels.gpu.planning.division import LANES
from cubek.kernels.gpu.planning.explicit import SWIZZLES, ExplicitMatmul
from cubek.kernels.gpu.planning.instructions import GROUP_INSTRUCTIONS, GROUP_PLANES
from cubek.kernels.gpu.planning.kernel import MAX_DEPTH, BlockSettings, Task
from cubek.kernels.gpu.planning.placement import Knobs, Placement
from cubek.kernels.gpu.planning.product import StageProduct
from cubek.kernels.gpu.planning.strategy import Arithmetic, Transport

_MAX_LOADER_LOADS = 32  # by one loader thread in a step; each holds an address and a mask
_MAX_LOADER_REGISTERS = 168
_RESIDENTS = (1, 2, 3, 4)
_LEAST_SHARED_DEPTH = 3
_LEAST_TEAM_REGISTERS = 80
_BESIDE_SUMS = 26  # registers, which ptxas asks for around a wgmma
_TEAM_SCRATCH_BYTES = 16384  # two of these fit beside four stages of 128x256x64
_CROWDING_SUMS = 128  # in each thread
_LEAST_STRIP_COLS = 16
_TENSOR_MEMORY_ROWS = 128
_MOST_CLUSTER_ROWS = 256  # the largest TMA box
_LEAST_CLUSTER_COLS = 128  # each cube's half of B must fill a swizzled line
_STAGES_AHEAD = 4  # worth holding even where K is short, since the next stage's follow


class Consumers(StrEnum):
    """How the planes that multiply share the work. A team has its own signals and barriers."""

    LOCKSTEP = "lockstep"  # one team
    COOPERATIVE = "cooperative"  # two teams, each with half of every stage
    PING_PONG = "ping_pong"  # two teams with alternate stages: one writes as the other multiplies


@dataclass(frozen=True)
class SpecializedMatmul(ExplicitMatmul):
    KNOBS: ClassVar[dict[str, str]] = ExplicitMatmul.KNOBS | {
        "consumers": "cooperative or ping_pong",
        "cluster": "2",
        "resident": "2, 3 or 4",
    }

    consumers: Consumers = Consumers.LOCKSTEP
    # Cubes that share an SM. They fill each other's waits, and one starts while another ends.
    resident: int = 1

    @classmethod
    def arranged(cls, knobs: Knobs) -> dict[str, Any]:
        named = (each for each in Consumers if each == knobs.get("consumers"))
        return {
            "consumers": next(named, Consumers.LOCKSTEP),
            "cubes": 2 if knobs.get("cluster") == 2 else 1,
            "resident": next((each for each in _RESIDENTS if each == knobs.get("resident")), 1),
        }

    @classmethod
    def read(cls, hardware: Hardware, item: Task, blueprint: Blueprint) -> Self:
        kernel = super().read(hardware, item, blueprint)
        since = triton_release.HAS_CLUSTERS if kernel.cubes > 1 else ()
        return accepted(triton_release.refusal("a cluster", since) or kernel)

    def checked(self) -> Self | Refusal:
        fault = self._consumers_fault() or (self.cubes > 1 and self._cluster_fault())
        fault = fault or (self.resident > 1 and self._resident_fault())
        return refuse(fault) if fault else super().checked()

    def _consumers_fault(self) -> str | None:
        product, planes = self.product, self.planes.count
        if planes not in (GROUP_PLANES, 2 * GROUP_PLANES):
            return "specialized kernels multiply on 4 or 8 planes"
        if self.instruction == "tcgen05" and (
            (product.block.m, product.owners, product.tile_n)
            != (_TENSOR_MEMORY_ROWS, (GROUP_PLANES, 1), product.block.n)
        ):
            return f"tensor memory takes one instruction of {_TENSOR_MEMORY_ROWS} rows, on 4 planes"
        if self.teams > 1 and self.instruction == "tcgen05":
            return "one plane issues all of tcgen05's instructions, so it has no teams"
        if self.teams > 1 and (planes == GROUP_PLANES) != (self.consumers == Consumers.PING_PONG):
            return "cooperative consumers share a stage of 8 planes, and ping_pong ones each take 4"
        return None

    def _cluster_fault(self) -> str | None:
        if self.task.strategy.transport != Transport.TMA or self.instruction == "mma":
            return "a cluster needs TMA and a cmma instruction"
        if self.product.swapped:
            return "a cluster's cubes lie along M, so its operands cannot be swapped"
        if self.span.m > _MOST_CLUSTER_ROWS or self.block.n < _LEAST_CLUSTER_COLS:
            return "a cluster's stages have at most 128 rows each, and at least 128 columns"
        return None

    def _resident_fault(self) -> str | None:
        if self.instruction == "tcgen05" or self.cubes > 1:
            return "a cluster, or a cube that uses tensor memory, has its SM to itself"
        if self.task.strategy.transport != Transport.TMA:  # its loaders' registers vary by call
            return "only cubes that load by TMA can share an SM"
        sums = self.block.m * self.block.n // self.planes.threads
        is_short = self.team_registers < max(_LEAST_TEAM_REGISTERS, sums + _BESIDE_SUMS)
        # ptxas holds each wgmma to the cube's limit, whatever its team is handed later.
        one_product = self.product.tile_n // 2 + _BESIDE_SUMS
        if is_short or one_product > most_registers(self.resident * self.threads):
            return f"{self.resident} resident cubes leave their teams too few registers"
        return None

    def placement_fault(self, placement: Placement) -> str | None:
        if self.consumers == Consumers.PING_PONG and not placement.several_stages:
            return "ping_pong consumers need a cube of several stages"
        if self.cubes > 1 and placement.cuts_k:
            return "a cluster cannot split K"
        if self.team_parts > 1 and placement.in_launch:
            return "a team that multiplies by halves cannot add up splits in the launch"
        if not placement.tma_store:
            return None
        if self.task.strategy.transport != Transport.TMA or not self._has_strips:
            return "a TMA store needs TMA loads, and teams of 4 planes with operands unswapped"
        if self.part.n * self.task.problem.out_type.size_bytes < SWIZZLES[0]:
            return f"a TMA store needs each team's rows to hold {SWIZZLES[0]} bytes or more"
        return "a TMA store cannot write partial sums" if placement.cuts_k else None

    @property
    def knobs(self) -> Knobs:
        knobs = super().knobs
        if self.teams > 1:
            knobs["consumers"] = self.consumers.value
        if self.cubes > 1:
            knobs["cluster"] = self.cubes
        if self.resident > 1:
            knobs["resident"] = self.resident
        return knobs

    @property
    def teams(self) -> int:
        return 1 if self.consumers == Consumers.LOCKSTEP else 2

    @property
    def parts(self) -> tuple[int, int]:
        if self.consumers != Consumers.COOPERATIVE:
            return 1, 1
        is_tall = (self.product.owners[1] == 1) != self.product.swapped
        return (2 * self.team_parts, 1) if is_tall else (1, 2)

    @property
    def team_parts(self) -> int:
        """Promoted sums need as many registers again, so many are multiplied by halves."""
        product, block = self.product, self.block
        is_crowded = block.m * block.n >= _CROWDING_SUMS * self.planes.threads
        is_tall = block.m > 16 * self.planes.count and not product.swapped
        halved = is_crowded and is_tall and self.instruction == "wgmma"
        shares = self.consumers == Consumers.COOPERATIVE
        return 2 if halved and shares and product.promotes(self.task) else 1

    @property
    def team_owners(self) -> tuple[int, int]:
        down, across = self.product.owners
        if self.consumers != Consumers.COOPERATIVE:
            return down, across
        return (down // 2, 1) if across == 1 else (down, across // 2)

    @property
    def loading_planes(self) -> int:
        """One is enough to drive TMA."""
        return 1 if self.task.strategy.transport == Transport.TMA else GROUP_PLANES

    @property
    def multiplying_threads(self) -> int:
        return self.team_planes * self.teams * LANES

    @property
    def threads(self) -> int:
        """Planes come in fours. One more issues tcgen05's instructions."""
        others = self.loading_planes + (self.instruction == "tcgen05")
        return self.multiplying_threads + round_up(others, GROUP_PLANES) * LANES

    @property
    def loader_registers(self) -> int:
        loads = self.loads_per_step(self.loading_planes * LANES)
        least = 64 if self.instruction == "tcgen05" else 40  # one team leaves more to spare
        if self.task.problem.scaling == "block":  # each row's scale is a load of its own
            least = max(least, OTHER_REGISTERS + 4 * self.block.m // LANES)
        return min(_MAX_LOADER_REGISTERS, round_up(least + round(4 * loads), 8))

    @property
    def shared_registers(self) -> int | None:
        return most_registers(self.resident * self.threads) if self.resident > 1 else None

    @property
    def team_registers(self) -> int:
        """What the loaders leave, in the steps that are allowed."""
        groups = self.threads // (GROUP_PLANES * LANES)
        spare = groups * most_registers(self.resident * self.threads) - self.loader_registers
        return spare // (groups - 1) // 8 * 8

    @property
    def splits_b(self) -> bool:
        """Whether a cluster's cubes hold half of B each. Otherwise both are sent all of it."""
        return self.cubes > 1 and self.instruction == "tcgen05"

    @property
    def stage_bytes(self) -> int:
        block, scales = self.block, self.task.scales
        tiles = self.lines_bytes(block.m, block.n // (1 + self.splits_b), block.k)
        return tiles + (
            4 * scales.kinds * (block.m if scales.in_blocks else block.n) if scales else 0
        )

    @property
    def _has_strips(self) -> bool:
        """Whether each thread holds a share of every column of its team's sums."""
        grouped = self.instruction in GROUP_INSTRUCTIONS and self.team_planes == GROUP_PLANES
        return grouped and not self.product.swapped

    @property
    def _strip_bytes(self) -> int:
        """Half as many make room for the scales of four stages of 256x128x128."""
        return _TEAM_SCRATCH_BYTES // (self.team_parts if self.task.scales else 1)

    def strip_cols(self, placement: Placement) -> int:
        part = self.part
        if not self._has_strips:
            return part.n
        size = self.written_bytes(placement)
        # Two strips are under way at once where TMA writes them, or tensor memory is read.
        room = self._strip_bytes // (1 + (placement.tma_store or self.instruction == "tcgen05"))
        return min(part.n, max(_LEAST_STRIP_COLS, room // (part.m // self.cubes * size)))

    @property
    def scratch_bytes(self) -> int:
        rows = self.part.m // self.cubes
        most = super().scratch_bytes
        if self._has_strips:
            most = max(self._strip_bytes, 2 * rows * _LEAST_STRIP_COLS * 4)
        return self.teams * min(rows * self.part.n * 4, most)

    def shared_bytes(self, several_stages: bool) -> int:
        """The loaders may be at work for as long as the cube lives."""
        return self.buffer_bytes + self.scratch_bytes

    @classmethod
    def admits(cls, item: Task) -> Refusal | None:
        is_cmma, codes = item.strategy.product == Arithmetic.CMMA, item.codes
        if codes and is_cmma and item.strategy.transport == Transport.TMA:
            if item.problem.group_size % (least := 2 * codes.per_chunk):  # the shortest line
                return Refusal(Cause.CALL, f"its {codes.format} groups are multiples of {least}")
            if item.type.reads_across_k:
                return None
            return Refusal(Cause.DTYPE, "its tiles are laid out for 16 bits")
        if not (item.problem.in_type.is_quantized and is_cmma):
            return super().admits(item)
        if not item.is_along_k:
            return Refusal(Cause.LAYOUT, "8-bit tiles must run along K: A by rows, B by columns")
        return None

    @classmethod
    def candidates(cls, hardware: Hardware, item: Task, settings: BlockSettings) -> Iterator[Self]:
        most = min(MAX_DEPTH, max(_STAGES_AHEAD, ceil_div(item.problem.k, settings.block.k)))
        for product in cls.products(hardware, item, settings):
            for knobs in _arrangements(item, product):
                kernel = cls.around(item, product, 2, None, knobs)
                if isinstance(kernel, Refusal):
                    continue
                if kernel.loads_per_step(kernel.loading_planes * LANES) > _MAX_LOADER_LOADS:
                    continue
                yield from kernel._rings(hardware, most)

    def _rings(self, hardware: Hardware, most: int) -> Iterator[Self]:
        """As deep as fits, for each number of resident cubes. Alone, also half as deep."""
        for resident in _RESIDENTS:
            spare = hardware.shared_bytes // resident - self.shared_bytes(True)
            deepest = min(most, self.depth + spare // self.stage_bytes)
            if resident == 1:
                for depth in dict.fromkeys((max(2, deepest), (max(2, deepest) + 3) // 2)):
                    yield replace(self, depth=depth)
                continue
            kernel = replace(self, depth=deepest, resident=resident)
            if deepest < _LEAST_SHARED_DEPTH or kernel._resident_fault():
                return
            yield kernel

    def estimate(
        self, item: Task, cube_space: Size, planes: CubePlanes, estimate: KernelEstimate
    ) -> None:
        self.count_staging(cube_space, estimate)
        # A buffer is kept until the product after its own has begun.
        estimate.steps_ahead = self.depth - 1.5
        estimate.loader_registers, estimate.register_shares = self.loader_registers, self.resident
        estimate.barriers_per_step = self.team_planes // GROUP_PLANES - 1
        self.count_product(cube_space, planes, estimate)
        if self.product.promotes(item) or item.codes:
            estimate.exposed_sums //= self.teams**2  # the other team multiplies meanwhile
        if self.team_parts > 1:
            estimate.registers -= self.part.m * self.part.n // (GROUP_PLANES * LANES)
        if self.instruction == "tcgen05":
            estimate.registers += self.strip_cols(Placement()) if self._has_strips else self.block.m
        estimate.writes_overlap = (
            self.consumers == Consumers.PING_PONG or self.instruction == "tcgen05"
        )
        if self.cubes > 1:
            b_bytes = cube_space.n * cube_space.k * item.problem.element_bytes
            estimate.multicast_bytes = b_bytes // 2
            if self.splits_b:
                estimate.fetched_bytes -= b_bytes // 2

    def walk_fields(self, placement: Placement) -> dict[str, Any]:
        return super().walk_fields(placement) | {
            "loader_planes": self.loading_planes,
            "loader_registers": self.loader_registers,
            "teams": self.teams,
            "team_parts": self.team_parts,
            "team_registers": self.team_registers,
            "takes_turns": self.consumers == Consumers.PING_PONG,
            "cubes": self.cubes,
            "sum_buffers": (self.instruction == "tcgen05") * (1 + placement.several_stages),
        }


def _arrangements(item: Task, product: StageProduct) -> Iterator[Knobs]:
    """The ways worth trying to put teams and cubes on a product, the plainest first."""
    block, consumers = product.block, [Consumers.LOCKSTEP]
    is_large = block.m * block.n >= 64 * 128 and not product.swapped
    if product.planes.count > GROUP_PLANES:
        consumers = [Consumers.COOPERATIVE]
    elif product.instruction == "wgmma" and is_large and not product.promotes(item):
        consumers.append(Consumers.PING_PONG)
    paired = is_large and item.problem.m > block.m
    paired &= triton_release.is_at_least(triton_release.HAS_CLUSTERS)
    for cluster in (1, 2)[: 1 + (paired and item.strategy.transport == Transport.TMA)]:
        for each in consumers:
            yield {"consumers": each, "cluster": cluster}
