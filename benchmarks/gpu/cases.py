"""What the GPU benchmarks run: real sizes on a card, and tiny ones in a rehearsal."""

import random
from dataclasses import replace
from math import prod

from cubek.core.blueprint import Blueprint, Schedule
from cubek.core.codec import Json
from cubek.core.hardware import Origin
from cubek.core.problem import GemmProblem
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.gpu.planning.placement import Placement
from cubek.ops.conv.fields import PASSES
from cubek.ops.conv.problem import ConvProblem
from cubek.ops.grouped.experts.problem import ExpertsProblem
from cubek.ops.grouped.problem import GroupedProblem
from cubek.ops.matmul.problem import MatmulProblem
from cubek.workloads.sources import read_source

RESNET_BATCH = 64
LLAMA = [
    MatmulProblem(m, n, k, "bf16", b_layout="col")
    for m, n, k in (
        (16, 6144, 4096),
        (4096, 4096, 4096),
        (1, 4096, 14336),
        (256, 28672, 4096),
        (64, 4096, 4096),
        (2048, 4096, 14336),
    )
]
DEEPBENCH = [
    MatmulProblem(700, 5120, 2048, "fp16"),
    MatmulProblem(1500, 176, 1408, "fp16"),
    MatmulProblem(700, 35, 2048),
]
# The stand-in interprets each cube, and a vector product has one for every few outputs.
TINY = [MatmulProblem(2, 8, 64, "bf16", b_layout="col"), MatmulProblem(5, 4, 24)]
RESNET = [
    ConvProblem(x, w, "fp16", stride=stride, padding=w[2] // 2, layout="channels_last")
    for x, w, stride in (
        ((64, 128, 28, 28), (128, 128, 3, 3), 1),
        ((64, 256, 14, 14), (1024, 256, 1, 1), 1),
        ((64, 3, 224, 224), (64, 3, 7, 7), 2),
    )
]
TINY_CONV = ConvProblem((1, 8, 4, 4), (8, 8, 2, 2), "fp16", layout="channels_last")
LIKELIEST_CONV = ("conv_pipelined", "conv_double_tma_cmma", "conv_unit", "conv_depthwise")
LIKELIEST = (
    "matmul_double_tma_cmma",
    "matmul_pipelined",
    "matmul_specialized_tma_cmma",
    "matmul_simple_unit",
)
SHARINGS: tuple[Json, ...] = (
    {"split_k": 3},
    {"split_k": 3, "atomic": True},
    {"schedule": Schedule.STREAM_K},
)
ARRANGED = (*LIKELIEST[:3], *LIKELIEST_CONV[:1], "specialized_tma_cmma")
_PLAIN = (Placement(), Placement(dependent_launch=True))
Cases = dict[GemmProblem, list[Blueprint]]


def llama_matmuls() -> list[MatmulProblem]:
    """Shuffled, so that a run that is cut short has still seen all kinds of shape."""
    problems = [work.problem for work in read_source("llama3-8b")]
    random.Random(0).shuffle(problems)
    return [each for each in problems if isinstance(each, MatmulProblem)]


def int4_matmuls() -> list[MatmulProblem]:
    decoding = (each for each in llama_matmuls() if each.m <= 16)
    return [replace(each, weight_format="int4", group_size=128) for each in decoding]


def block_fp8_matmuls() -> list[MatmulProblem]:
    """cuBLASLt takes A's scales four rows at a time."""
    whole = (each for each in llama_matmuls() if not each.m % 4)
    return [replace(each, dtype="fp8", scaling="block") for each in whole]


def resnet_layers() -> list[ConvProblem]:
    fields = {"dtype": "fp16", "batch": RESNET_BATCH, "layout": "channels_last"}
    problems = [work.problem for work in read_source("resnet50", fields)]
    return [each for each in problems if isinstance(each, ConvProblem)]


def experts_layers() -> list[ExpertsProblem]:
    """Qwen3-30B-A3B's many small experts, and Mixtral 8x7B's few large ones."""
    return [
        ExpertsProblem(tokens, *model, dtype)
        for model in ((2048, 768, 128, 8), (4096, 14336, 8, 2))
        for tokens in (16, 4096, 1, 512)
        for dtype in ("bf16", "fp16")
    ]


def is_real(device: Device) -> bool:
    return device.hardware.origin == Origin.PROBED


def first_choice(device: Device, problem: GemmProblem, strategy: str) -> list[Blueprint]:
    """The strategy's best blueprint with a cube to each stage, if it admits the problem."""
    offered = (each.blueprint for each in selection.offer(device, problem, strategy).candidates)
    alone = (each for each in offered if "cluster" not in each.knobs)
    return [each for each in alone if Placement.of(each) in _PLAIN][:1]


def arrangement(blueprint: Blueprint) -> set[object]:
    """How its planes and cubes take their work, and each of its finer choices."""
    placement, knobs = Placement.of(blueprint), blueprint.knobs
    teams = (*map(knobs.get, ("consumers", "cluster", "swapped")), blueprint.schedule)
    finer = (placement.count_plan, placement.global_partition, *knobs.items())
    return {(blueprint.strategy, each) for each in (teams, *finer)}


def arranged_problems(device: Device) -> list[GemmProblem]:
    """Ragged, and so large that a cube that stays takes several stages of any size."""
    m, n, k = (4360, 4232, 1008) if is_real(device) else (264, 264, 48)
    large = MatmulProblem(m, n, k, "bf16", b_layout="col", epilogue="bias_relu")
    decode = replace(large, m=5, k=4 * k + 8, n=n if is_real(device) else 40)
    if not is_real(device):
        return [large, decode]
    scaled = MatmulProblem(m, n, k, "fp8", b_layout="col", scaling="row")
    layer = ConvProblem(
        (96, 72, 29, 31), (264, 72, 3, 3), "fp16", padding=1, layout="channels_last"
    )
    return [
        *(large, decode, scaled, layer, replace(scaled, m=24, k=4 * k)),
        *(replace(scaled, precision="fast"), replace(scaled, dtype="int8")),
        *(replace(scaled, dtype="fp8_fnuz"), replace(layer, pass_="weight_grad")),
    ]


def _stays_for_one(device: Device, problem: GemmProblem, blueprint: Blueprint) -> bool:
    """Whether a persistent cube could end after one stage, which would show nothing of its loop."""
    assert blueprint.tiling is not None
    gemm, cubes = problem.gemm, device.hardware.workers * blueprint.cubes_per_sm
    stages = prod(blueprint.tiling.cubes(gemm.m, gemm.n, gemm.batch))
    return blueprint.schedule == Schedule.PERSISTENT and stages < 2 * cubes


def arranged_cases(device: Device) -> Cases:
    """Of what a sweep would be offered, the best blueprint of each arrangement."""
    cases: Cases = {}
    for problem in arranged_problems(device):
        seen: set[object] = set()
        cases[problem] = chosen = []
        for candidate in selection.offer(device, problem).candidates:
            blueprint = candidate.blueprint
            if blueprint.strategy not in ARRANGED or _stays_for_one(device, problem, blueprint):
                continue
            if not (shown := arrangement(blueprint)) <= seen:
                seen |= shown
                chosen.append(blueprint)
    return cases


def ragged_problems(device: Device) -> list[MatmulProblem]:
    m, n, k = (328, 264, 520) if is_real(device) else (12, 24, 40)
    problems = [
        MatmulProblem(m, n, k, "bf16", b_layout="col"),
        MatmulProblem(m, n, k, "fp16", batch=2, a_layout="col", epilogue="bias_gelu"),
        MatmulProblem(m, n, 2 * k, "fp8", b_layout="col", scaling="row"),
        MatmulProblem(m - 1, n - 1, k - 1, "fp32"),
        MatmulProblem(m, n, 2 * k, "int8", b_layout="col"),
        MatmulProblem(m - 1, n - 1, k - 1, "fp16", a_layout="col", b_layout="col"),
        MatmulProblem(m, n, k, "fp32", precision="tf32"),
        MatmulProblem(4096, 4096, 1000, "bf16"),
    ]
    return problems if is_real(device) else problems[:4]


def format_cases(device: Device) -> Cases:
    """Each format in each form that decodes or scales, for few rows and for many."""
    m, n, k = (328, 264, 2112) if is_real(device) else (5, 40, 192)
    int4 = MatmulProblem(m, n, k, "bf16", weight_format="int4", group_size=128, zero_points=True)
    plain = replace(int4, zero_points=False)
    blocks = MatmulProblem(m, n, k, "fp8", b_layout="col", scaling="block", epilogue="bias")
    problems = [
        *(int4, blocks, replace(blocks, dtype="fp8_fnuz"), replace(plain, dtype="fp16")),
        replace(plain, weight_format="int8", group_size=0, epilogue="bias_silu"),
        replace(plain, weight_format="fp8"),
        replace(plain, weight_format="mxfp4", group_size=32),
        replace(int4, weight_format="int8", dtype="fp32", k=k - 1),
    ]
    problems = [replace(each, out_dtype="") for each in problems]
    if not is_real(device):
        return {each: first_choice(device, each, LIKELIEST[2]) for each in problems[:2]}
    names = (*LIKELIEST, "vecmat_plane_parallel")
    large = replace(blocks, m=4360, n=4232, k=1008)  # so that cubes stay, and go by halves
    return {
        problem: [
            each.blueprint
            for name in names
            for each in selection.offer(device, problem, name).candidates[:1]
        ]
        for problem in (*(replace(each, m=rows) for each in problems for rows in (1, m)), large)
    }


def grouped_cases(device: Device) -> Cases:
    """The best of each transport and schedule. A large one's cubes stay for several stages."""
    sizes = (1100, 1032, 520, 24, 4) if is_real(device) else (3, 24, 16, 3, 2)
    layer = ExpertsProblem(*sizes, "bf16", epilogue="bias_silu")
    product = GroupedProblem(sizes[0] * sizes[4], *sizes[1:4], "fp16")
    gradient = replace(product, pass_="weight_grad")
    oss = replace(layer, epilogue="bias_swigluoai", interleaved=True)
    problems: list[GemmProblem] = [
        *(layer, product, gradient, replace(layer, tokens=3), replace(oss, b_layout="row")),
        replace(product, dtype="fp32", b_layout="col", precision="tf32"),
        replace(layer, dtype="fp32", hidden=sizes[1] - 1, epilogue="gelu", b_layout="row"),
        replace(layer, tokens=40, weight_format="int4", group_size=128, zero_points=True),
        replace(layer, dtype="fp16", weight_format="int8"),
        replace(product, weight_format="fp8", group_size=128),
        replace(oss, weight_format="mxfp4", group_size=32),
    ]
    cases: Cases = {}
    for problem in problems if is_real(device) else (layer, gradient):
        best: dict[object, Blueprint] = {}
        for candidate in selection.offer(device, problem).candidates:
            blueprint = candidate.blueprint
            best.setdefault((blueprint.strategy, blueprint.schedule), blueprint)
        cases[problem] = list(best.values())[: None if is_real(device) else 1]
    return cases


def ragged_convolutions(device: Device) -> list[ConvProblem]:
    """The first is the one that every strategy is tried on."""
    if not is_real(device):
        depthwise = ConvProblem((1, 4, 5), (4, 1, 3), groups=4, pass_="data_grad")
        return [TINY_CONV, depthwise]
    layer = ConvProblem((3, 72, 29, 31), (136, 72, 3, 3), "fp16", padding=1, layout="channels_last")
    strided = replace(layer, dtype="bf16", stride=(2, 2), layout="contiguous")
    depthwise = ConvProblem((3, 40, 29, 31), (40, 1, 3, 3), "fp16", padding=1, groups=40)
    return [
        replace(layer, epilogue="bias_relu"),
        *(replace(layer, pass_=pass_) for pass_ in PASSES[1:]),
        *(replace(each, pass_=pass_) for each in (strided, depthwise) for pass_ in PASSES),
        ConvProblem((2, 3, 61, 59), (40, 3, 7, 7), stride=2, padding=3, precision="tf32"),
        ConvProblem((2, 24, 5, 9, 11), (36, 12, 3, 3, 3), groups=2, dilation=(1, 2, 1)),
    ]


def remaining_cases(device: Device) -> Cases:
    """Each strategy that is not among the likeliest."""
    cases: Cases = {}
    for matrices in ragged_problems(device)[: 2 if is_real(device) else 1]:
        vector = replace(matrices, m=1)
        cases |= {matrices: [], vector: []}
        for routine in device.routines():
            if routine.op == "matmul" and routine.name not in LIKELIEST:
                problem = vector if "vecmat" in routine.name else matrices
                cases[problem] += first_choice(device, problem, routine.name)
    layer = ragged_convolutions(device)[0]
    names = [each.name for each in device.routines() if each.op == "conv"]
    rest = [name for name in names if name not in LIKELIEST_CONV]
    cases[layer] = [each for name in rest for each in first_choice(device, layer, name)]
    return cases


def swept_problems(device: Device) -> list[GemmProblem]:
    if not is_real(device):
        return [*TINY, TINY_CONV]
    return [*LLAMA, *DEEPBENCH, *RESNET, *(replace(RESNET[0], pass_=each) for each in PASSES[1:])]
