"""A GPU kernel's counts as a time: roofline, occupancy, and whole waves of cubes."""

from dataclasses import dataclass

from cubek.core.hardware import Hardware
from cubek.core.matmul import MatmulProblem
from cubek.core.microkernel import KernelEstimate
from cubek.core.tiling import ceil_div
from cubek.kernels.gpu.planning.product import GROUP_INSTRUCTIONS, group_instruction

_REGISTERS_PER_SM = 65536  # in lanes of 32; AMD's wider planes have twice as many
_THREADS_PER_SM = 2048
_CUBES_PER_SM = 32
_MAX_REGISTERS = 255
_SCHEDULERS = 4  # each with its own tensor core, so fewer planes leave some idle
_ATTAINABLE = 0.9  # of a datasheet's rate
_OLD_INSTRUCTION_SHARE = 0.65  # of the peak, for mma.sync where a group instruction exists
_GROUP_SHARED_RATE = 230e3  # bytes a microsecond: 128 a cycle, with no registers in the way
_CUBE_START_US = 0.08  # an SM is handed its cubes one at a time
_ATOMICS_PER_US = 2000  # from one SM


@dataclass(frozen=True)
class Constants:
    """Fitted by `benchmarks/estimate.py`. Rates are one SM's, in bytes a microsecond."""

    launch_us: float = 1.86
    latency_us: float = 0.308  # of a load
    barrier_us: float = 0.0117
    load_us: float = 0.0123  # to issue one plane's load, with its address
    shared_rate: float = 84800.0
    l2_rate: float = 77400.0
    store_rate: float = 76800.0
    run_overhead_bytes: float = 5.92  # what starting a contiguous run costs, as bytes of it
    overlap: float = 2.65  # the norm by which overlapping times add: 1 is a sum, infinity a max
    plane_load_us: float = 0.0123  # for which a load holds its own plane up
    plane_fetch_rate: float = 299000.0  # from shared memory, by one plane


FITTED = Constants()


def most_registers(threads: int) -> int:
    """For each thread of a cube that has an NVIDIA SM to itself."""
    return min(_MAX_REGISTERS, _REGISTERS_PER_SM // threads)


def register_limit(hardware: Hardware, counts: KernelEstimate) -> int:
    """For a thread that multiplies. Those that only load hand their spare registers over."""
    loaders = (counts.threads - counts.multiplying_threads) * counts.loader_registers
    spare = _REGISTERS_PER_SM * hardware.plane_width // 32 - loaders
    return min(_MAX_REGISTERS, spare // counts.multiplying_threads)


def spills(hardware: Hardware, counts: KernelEstimate) -> bool:
    """Kernels that spill are slow, and take most of a sweep's compile time."""
    return counts.registers > register_limit(hardware, counts)


def resident_cubes(hardware: Hardware, counts: KernelEstimate) -> int:
    """How many cubes one SM holds at once."""
    registers = min(counts.registers, _MAX_REGISTERS) * counts.threads * 32 // hardware.plane_width
    if counts.loader_registers:  # handing registers over needs the whole file
        return 1
    limits = (
        hardware.shared_bytes // counts.shared_bytes,
        _REGISTERS_PER_SM // registers,
        _THREADS_PER_SM // counts.threads,
    )
    return max(1, min(_CUBES_PER_SM, *limits))


def _operations_per_us(hardware: Hardware, problem: MatmulProblem, instruction: str) -> float:
    tflops = hardware.matrix_tflops * 2 / problem.element_bytes
    if instruction == "unit":
        tflops = hardware.vector_tflops
    elif instruction == "mma" and group_instruction(hardware):
        tflops *= _OLD_INSTRUCTION_SHARE
    return tflops * 1e6 * _ATTAINABLE / hardware.workers


def time_us(
    hardware: Hardware, problem: MatmulProblem, counts: KernelEstimate, fit: Constants = FITTED
) -> float:
    def blend(*times: float) -> float:
        total = 0.0
        for time in times:  # a listing runs this 40,000 times, and a generator is twice as slow
            total += time**fit.overlap
        return float(total ** (1 / fit.overlap))

    per_sm: float = counts.cubes / hardware.workers
    if not counts.balanced:
        per_sm = ceil_div(counts.cubes, hardware.workers)
    resident = resident_cubes(hardware, counts)
    if counts.resident_cubes:
        resident = min(resident, counts.resident_cubes // hardware.workers)
    planes = counts.multiplying_threads // hardware.plane_width

    # What one cube takes of each of an SM's units. A pipeline fills even past the last step.
    loads = (counts.steps + counts.steps_ahead) * counts.loads_per_step
    multiply = counts.operations / _operations_per_us(hardware, problem, counts.instruction)
    issue = loads * planes * fit.load_us / _SCHEDULERS
    shared = (counts.fetched_bytes + counts.loaded_bytes + counts.packed_bytes) / fit.shared_rate
    if counts.instruction in GROUP_INSTRUCTIONS:
        shared *= fit.shared_rate / _GROUP_SHARED_RATE
    waste = 1 + fit.run_overhead_bytes / counts.run_bytes
    load = counts.loaded_bytes * waste / fit.l2_rate
    store = counts.stored_bytes / fit.store_rate + counts.atomics / _ATOMICS_PER_US
    units = blend(multiply, issue, shared, load + store)

    # How long one cube takes with the SM to itself: a plane runs its instructions in order.
    own = (
        multiply * max(1, _SCHEDULERS / planes)
        + counts.steps * counts.barriers_per_step * fit.barrier_us
    )
    if counts.instruction not in GROUP_INSTRUCTIONS:
        own += counts.fetched_bytes / planes / fit.plane_fetch_rate
    if not counts.loader_registers:
        own += loads * fit.plane_load_us
    waits = counts.steps * fit.latency_us + load
    walk = blend(own, waits / (0.5 + counts.steps_ahead)) if counts.steps_ahead else own + waits
    # A cube that stays starts its next loads early.
    alone = walk + store + fit.latency_us * (0.5 if counts.resident_cubes else 1)

    def wave_us(together: float) -> float:
        """Cubes that share an SM take turns at its units, and fill each other's waits."""
        return units + blend(units * (together - 1), max(0, alone - units))

    if counts.balanced:
        busy = per_sm / resident * wave_us(resident)
    else:
        waves, rest = divmod(per_sm, resident)
        busy = (waves and waves * wave_us(resident)) + (rest and wave_us(rest))
    busy *= max(1, counts.registers / register_limit(hardware, counts)) ** 2  # if forced to spill
    memory = counts.minimum_bytes * waste / (hardware.memory_gb_per_s * 1e3 * _ATTAINABLE)
    # Partial sums are written and read back through L2, which is about twice as fast as memory.
    reduce = counts.reduced_bytes / (hardware.memory_gb_per_s * 1e3)
    starts = _CUBE_START_US * (resident if counts.resident_cubes else per_sm)
    first_wave = min(starts, _CUBE_START_US * resident)  # later starts hide behind running cubes
    return counts.launches * fit.launch_us + first_wave + blend(busy, memory, starts) + reduce
