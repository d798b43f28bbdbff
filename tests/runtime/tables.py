"""Tables made by hand, in which the given blueprint has won."""

from dataclasses import replace
from itertools import product

from cubek import Blueprint, MatmulProblem, Table
from cubek.core.result import Finalist, Result, Timing
from cubek.core.tiling import Size, TilingScheme
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import ISAS
from cubek.kernels.discovery import current_toolchain, find_device

PROBLEM = MatmulProblem(8, 24, 16)


def cpu_blueprint(partition=(2, 2, 16)) -> Blueprint:
    """It packs both operands, so it runs any fp32 problem."""
    device = find_device("cpu")
    isa = ISAS[device.hardware.features[-1]]
    tiling = TilingScheme(Size(2, isa.lanes, 1), Size(*partition), Size(2, 1, 1))
    sketch = Blueprint(strategy="cpu_gemm", tiling=tiling, knobs={"isa": isa.name, "pack": "ab"})
    return selection.force(device, PROBLEM, sketch)


def gpu_blueprint(problem, strategy="matmul_pipelined", **fields) -> Blueprint:
    inferred = selection.infer(find_device("interpreter"), problem, strategy)
    return replace(inferred, **{"split_k": 1} | fields)


def result(hardware, problem, *blueprints, **fields) -> Result:
    """Earlier blueprints were faster, and all beat the vendor."""
    finalists = (Finalist(each, Timing(10.0 + rank, 0.0)) for rank, each in enumerate(blueprints))
    evidence = Result(
        device=hardware.id,
        problem=problem,
        toolchain=current_toolchain(hardware),
        finalists=tuple(finalists),
        vendor=Timing(100.0, 0.0),
        trials=len(blueprints),
    )
    return replace(evidence, **fields)


def table_of(device, problem, *blueprints, **fields) -> Table:
    hardware = find_device(device).hardware
    return Table([hardware], [result(hardware, problem, *blueprints, **fields)])


def table_for_any_shape(device, problem, blueprint) -> Table:
    """Entries that bar the vendor are borrowed however far away they are."""
    hardware = find_device(device).hardware
    problems = (
        replace(problem, a_layout=a_layout, b_layout=b_layout)
        for a_layout, b_layout in product(("row", "col"), repeat=2)
    )
    entries = (result(hardware, each, blueprint, no_vendor=True) for each in problems)
    return Table([hardware], entries)


def cpu_table_for_any_shape() -> Table:
    return table_for_any_shape("cpu", PROBLEM, cpu_blueprint())
