"""A GPU kernel's counts as a time: a floor, roofline, occupancy, and whole waves of cubes."""

from dataclasses import dataclass

from cubek.core.hardware import Hardware
from cubek.core.microkernel import KernelEstimate
from cubek.core.tiling import ceil_div
from cubek.kernels.gpu.planning.instructions import GROUP_INSTRUCTIONS, group_instruction
from cubek.ops.matmul.problem import MatmulProblem

OTHER_REGISTERS = 24  # counters, masks and scalars

_REGISTERS_PER_SM = 65536  # in lanes of 32; AMD's wider planes have twice as many
_THREADS_PER_SM = 2048
_CUBES_PER_SM = 32
_MAX_REGISTERS = 255
_SCHEDULERS = 4  # each with its own tensor core, so fewer planes leave some idle
_ATTAINABLE = 0.9  # of a datasheet's rate
_OLD_INSTRUCTION_SHARE = 0.65  # of the peak, for mma.sync where a group instruction exists
_GROUP_SHARED_RATE = 230e3  # bytes a microsecond: 128 a cycle, with no registers in the way
# As `Constants.overlap`, where TMA loads and a group instruction multiplies. Neither takes a
# thread's turns, so the slowest unit all but sets the pace.
_ASYNC_OVERLAP = 8.0
_CUBE_START_US = 0.08  # an SM is handed its cubes one at a time
_ATOMICS_PER_US = 2000  # from one SM
_ADDS_PER_US = 220e3  # of one SM: 128 a cycle
# No recording has these three. They only rank a kernel against its twin without them.
_SERIAL_COST = 1.6
_EARLY_SHARE = 0.7  # of a launch's time, where it overlaps the launch before
_OVERLAPPED_SHARE = 0.25  # of a stage's store, where the next stage is multiplied meanwhile


@dataclass(frozen=True)
class Constants:
    """Fitted by `benchmarks/replay/estimate.py`. Rates are one SM's, in bytes a microsecond."""

    launch_us: float = 1.86
    latency_us: float = 0.308  # of a load
    barrier_us: float = 0.0117
    load_us: float = 0.0123  # to issue one plane's load, with its address
    shared_rate: float = 84800.0
    l2_rate: float = 77400.0
    store_rate: float = 99800.0
    run_overhead_bytes: float = 5.92  # what starting a contiguous run costs, as bytes of it
    overlap: float = 2.65  # the norm by which overlapping times add: 1 is a sum, infinity a max
    plane_load_us: float = 0.0123  # for which a load holds its own plane up
    plane_fetch_rate: float = 299000.0  # from shared memory, by one plane


FITTED = Constants()


@dataclass(frozen=True)
class Memory:
    """How a card streams operands. `benchmarks/replay/estimate_times.py` fits it to real times.

    A launch and `start_us` make the floor. They are also why bandwidth ramps up with size: an H100
    must read 8 MB to spend as long streaming as starting.
    """

    start_us: float  # the first bytes' way from memory, and the last ones' way back
    share: float  # of the datasheet's bandwidth, once under way


MEMORIES = {
    "sm_80": Memory(2.1, 0.76),
    "sm_89": Memory(0.0, 0.79),
    "sm_90": Memory(1.0, 0.86),
    "sm_100": Memory(0.6, 0.86),  # the fit's 0.7 would put its floor too high
}
UNRECORDED_MEMORY = MEMORIES["sm_90"]


def memory_of(hardware: Hardware) -> Memory:
    return MEMORIES.get(hardware.arch, UNRECORDED_MEMORY)


def most_registers(threads: int) -> int:
    """For each of the threads on an NVIDIA SM, which hands them out in eights."""
    return min(_MAX_REGISTERS, _REGISTERS_PER_SM // threads // 8 * 8)


def register_limit(hardware: Hardware, counts: KernelEstimate) -> int:
    """For a thread that multiplies. Those that only load hand their spare registers over."""
    loaders = (counts.threads - counts.multiplying_threads) * counts.loader_registers
    spare = _REGISTERS_PER_SM * hardware.plane_width // 32 // counts.register_shares - loaders
    return min(_MAX_REGISTERS, spare // counts.multiplying_threads)


def spills(hardware: Hardware, counts: KernelEstimate) -> bool:
    """Kernels that spill are slow, and take most of a sweep's compile time."""
    return counts.registers > register_limit(hardware, counts)


def resident_cubes(hardware: Hardware, counts: KernelEstimate) -> int:
    """How many cubes one SM holds at once."""
    if counts.loader_registers:
        return max(1, min(counts.register_shares, hardware.shared_bytes // counts.shared_bytes))
    registers = min(counts.registers, _MAX_REGISTERS) * counts.threads * 32 // hardware.plane_width
    by_registers, by_threads = _REGISTERS_PER_SM // registers, _THREADS_PER_SM // counts.threads
    by_shared = hardware.shared_bytes // counts.shared_bytes
    return min(_CUBES_PER_SM, by_shared, by_registers, by_threads) or 1


def _operations_per_us(hardware: Hardware, problem: MatmulProblem, instruction: str) -> float:
    if instruction == "unit":
        tflops = hardware.vector_tflops
    else:
        tflops = hardware.matrix_tflops * 2 / problem.element_bytes
        if instruction == "mma" and group_instruction(hardware):
            tflops *= _OLD_INSTRUCTION_SHARE
    return tflops * 1e6 * _ATTAINABLE / hardware.workers


def _cube_us(
    hardware: Hardware, problem: MatmulProblem, counts: KernelEstimate, fit: Constants, waste: float
) -> tuple[float, float]:
    """For how long one cube takes an SM's units, and how long it lasts with the SM to itself."""
    steps, ahead = counts.steps, counts.steps_ahead
    planes = counts.multiplying_threads // hardware.plane_width
    by_group = counts.instruction in GROUP_INSTRUCTIONS
    loads = (steps + ahead) * counts.loads_per_step  # a pipeline fills even past the last step
    norm = _ASYNC_OVERLAP if by_group and not loads else fit.overlap

    multiply = counts.operations / _operations_per_us(hardware, problem, counts.instruction)
    multiply += counts.exposed_sums / _ADDS_PER_US
    issue = loads * planes * fit.load_us / _SCHEDULERS
    shared = counts.fetched_bytes + counts.loaded_bytes + counts.packed_bytes
    shared_us = shared / (_GROUP_SHARED_RATE if by_group else fit.shared_rate)
    load = (counts.loaded_bytes - counts.multicast_bytes) * waste / fit.l2_rate
    store = counts.stored_bytes / fit.store_rate + counts.atomics / _ATOMICS_PER_US
    units = (multiply**norm + issue**norm + shared_us**norm + (load + store) ** norm) ** (1 / norm)

    # A plane runs its instructions in order.
    own = multiply if planes >= _SCHEDULERS else multiply * _SCHEDULERS / planes
    own += steps * counts.barriers_per_step * fit.barrier_us
    if not by_group:
        own += counts.fetched_bytes / planes / fit.plane_fetch_rate
    if not counts.loader_registers:
        own += loads * fit.plane_load_us
    waits = steps * fit.latency_us + load
    walk = (own**norm + (waits / (0.5 + ahead)) ** norm) ** (1 / norm) if ahead else own + waits
    # A cube that stays starts its next loads early.
    ends = store + fit.latency_us * (0.5 if counts.resident_cubes else 1)
    if counts.resident_cubes and counts.writes_overlap:
        ends *= _OVERLAPPED_SHARE
    return units, walk + ends


def _wave_us(units: float, alone: float, together: float, norm: float) -> float:
    """Cubes that share an SM take turns at its units, and fill each other's waits."""
    if alone <= units:
        return units * together
    if together == 1:
        return alone
    others: float = ((units * (together - 1)) ** norm + (alone - units) ** norm) ** (1 / norm)
    return units + others


def time_us(
    hardware: Hardware, problem: MatmulProblem, counts: KernelEstimate, fit: Constants = FITTED
) -> float:
    """A listing calls this thousands of times, so its norms are written out."""
    norm, workers, staying = fit.overlap, hardware.workers, counts.resident_cubes
    waste = 1 + fit.run_overhead_bytes / counts.run_bytes
    units, alone = _cube_us(hardware, problem, counts, fit, waste)
    resident = resident_cubes(hardware, counts)
    if staying:
        resident = min(resident, staying // workers)

    if counts.balanced:
        per_sm = counts.cubes / workers
        busy = per_sm / resident * _wave_us(units, alone, resident, norm)
    else:
        per_sm = ceil_div(counts.cubes, workers)
        waves, rest = divmod(per_sm, resident)
        busy = waves and waves * _wave_us(units, alone, resident, norm)
        busy += rest and _wave_us(units, alone, rest, norm)
    if counts.registers > (limit := register_limit(hardware, counts)):  # if forced to spill
        busy *= (counts.registers / limit) ** 2

    memory, peak_rate = memory_of(hardware), hardware.memory_gb_per_s * 1e3
    stream = counts.minimum_bytes * waste / (peak_rate * memory.share)
    # Partial sums are written and read back through L2, which is about twice as fast as memory.
    reduce = counts.reduced_bytes / peak_rate
    if counts.gathered_bytes:  # a ticket's way there and back, then the loads'
        reduce += 2 * fit.latency_us + counts.gathered_bytes / fit.l2_rate
    launches = counts.launches - counts.starts_early * (1 - _EARLY_SHARE)
    starts = _CUBE_START_US * (resident if staying else per_sm)
    first_wave = min(starts, _CUBE_START_US * resident)  # later starts hide behind running cubes
    work: float = (busy**norm + stream**norm + starts**norm) ** (1 / norm)
    total = launches * fit.launch_us + memory.start_us + first_wave + work + reduce
    return total * _SERIAL_COST if counts.may_serialize else total
