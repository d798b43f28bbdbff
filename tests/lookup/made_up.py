"""Invented devices, blueprints and results. No time here was measured."""

from dataclasses import replace

from cubek.core.blueprint import Blueprint, Requirements
from cubek.core.hardware import GIB, Hardware, Origin
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind
from cubek.core.result import Finalist, Result, Timing
from cubek.core.tiling import Size, TilingScheme
from cubek.core.toolchain import Toolchain
from cubek.lookup.table import Table
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.matmul.problem import MatmulProblem

GPU = Hardware(
    id="stand-in",
    name="a made-up GPU",
    kind="gpu",
    arch="sm_90",
    origin=Origin.SIMULATED,
    features=("mma", "tma"),
    workers=12,
    memory_bytes=8 * GIB,
    l2_bytes=2**22,
    memory_gb_per_s=100.0,
    vector_tflops=1.0,
    matrix_tflops=10.0,
    plane_width=32,
    max_threads_per_cube=1024,
    shared_bytes=100_000,
)
CPU = Hardware(
    id="made-up-cpu",
    name="a made-up CPU",
    kind="cpu",
    arch="x86_64",
    origin=Origin.SIMULATED,
    features=("avx2",),
    workers=4,
    memory_bytes=8 * GIB,
    l2_bytes=2**20,
    l1_bytes=2**15,
    memory_gb_per_s=10.0,
    vector_tflops=0.1,
)
TOOLCHAIN = Toolchain(source="made-up", compiler="cc 1", torch="2.11", timing="made-up")
PROBLEM = MatmulProblem(256, 512, 1024, "bf16")
CONV = ConvProblem((8, 64, 56, 40), (128, 64, 3, 3), "fp16", padding=1, layout="channels_last")
VENDOR_US = 100.0


def blueprint(depth=3, **fields):
    """A 64x64x32 block. Its depth tells one from another."""
    usual = Blueprint(
        strategy="matmul_pipelined",
        tiling=TilingScheme(Size(16, 8, 16), Size(2, 4, 2), Size(2, 2, 1)),
        order=CubeOrder(OrderKind.SWIZZLE_ROW, 8),
        count_plan=CountPlan(PlanKind.FLATTENED),
        pipeline_depth=depth,
        requires=Requirements(device_kind="gpu", shared_bytes=32768, threads=128),
    )
    return replace(usual, **fields)


ATOMIC = blueprint(split_k=4, atomic=True)
CPU_BLUEPRINT = Blueprint(
    strategy="cpu_gemm",
    tiling=TilingScheme(Size(6, 16, 1), Size(11, 8, 256), Size(2, 2, 1)),
    knobs={"isa": "avx2", "pack": "b"},
    requires=Requirements(device_kind="cpu", features=("avx2",), dtype="fp32", a_layout="row"),
)


def finalist(blueprint, time_us=50.0, spread_us=0.0, host_us=0.0):
    return Finalist(blueprint, Timing(time_us, spread_us, host_us))


def result(problem=PROBLEM, *finalists, **fields):
    """Unless told otherwise, a race that `blueprint()` won by far."""
    usual = Result(
        device=GPU.id,
        problem=problem,
        toolchain=TOOLCHAIN,
        finalists=finalists or (finalist(blueprint()),),
        vendor=Timing(VENDOR_US, 0.0),
        trials=20,
    )
    return replace(usual, **fields)


def conv_result(problem=CONV, time_us=50.0, **needs):
    ours = blueprint(op="conv", strategy="conv_pipelined", requires=Requirements(**needs))
    return result(problem, finalist(ours, time_us))


def mixed_table():
    """Both operations on one device, with every field of a convolution in use."""
    problems = [
        ConvProblem((2, 6, 9), (4, 3, 2), groups=2, padding="same", epilogue="bias_relu"),
        ConvProblem((1, 4, 9, 8), (4, 4, 1, 3), stride=(2, 1), padding=(0, 3), precision="tf32"),
        ConvProblem((1, 4, 5, 6, 7), (8, 4, 2, 2, 2), "bf16", dilation=2, pass_="data_grad"),
        replace(CONV, weight_layout="contiguous", out_layout="contiguous"),
    ]
    entries = [conv_result(conv_layouts=CONV.layouts), *(conv_result(p, 130.0) for p in problems)]
    return Table([GPU, CPU], [*entries, *varied_table().entries])


def varied_table():
    """Two devices, wins and losses, and every field of a result in use."""
    by_sm = blueprint(5, count_plan=CountPlan(PlanKind.SM_FIRST, 0.25))
    strided = MatmulProblem(48, 64, 80, "fp32", batch=3, b_layout="col", align_bytes=4)
    entries = [
        result(PROBLEM, finalist(blueprint(), 50.0, 0.5, 4.0), finalist(by_sm, 50.2, 0.5, 4.0)),
        result(replace(PROBLEM, m=16), finalist(ATOMIC, 20.0), finalist(by_sm), allow_atomics=True),
        result(replace(PROBLEM, m=8192), finalist(blueprint(), 130.0), driver="1.2"),
        result(replace(strided, precision="tf32"), contended=True, vendor=Timing(90, 1, 2, 1e-4)),
        result(strided, finalist(CPU_BLUEPRINT, 120.0), device=CPU.id, no_vendor=True),
    ]
    return Table([GPU, CPU], entries)
