"""`cpu_packed` on every format and instruction set, at ragged sizes and against unmapped pages."""

import random
from dataclasses import replace

import pytest
import torch

from cubek import Blueprint, MatmulProblem, Refusal
from cubek.autotune.measure.checker import Checker
from cubek.core.tiling import Size, TilingScheme
from cubek.kernels import selection
from cubek.kernels.cpu.compiler import ISAS
from cubek.kernels.cpu.device import CpuDevice
from cubek.kernels.cpu.panels import Panels
from cubek.kernels.layouts import Rows, Weight, reading
from tests.cpu.gemm_cases import HOST_ISAS, needs_vectors
from tests.cpu.packed_driver import built, fenced_launch

pytestmark = [pytest.mark.torch, needs_vectors, pytest.mark.usefixtures("one_torch_thread")]

# The format, zero points, the input's type, the epilogue and where it is decoded.
KINDS = [
    ("packed", False, "fp32", "bias_gelu", "registers"),
    ("packed", False, "bf16", "none", "registers"),
    ("packed", False, "fp16", "bias", "cache"),
    ("int8", True, "bf16", "bias_relu", "registers"),
    ("int4", True, "fp32", "none", "cache"),
    ("int4", False, "fp16", "silu", "registers"),
    ("fp8", False, "fp32", "none", "registers"),
    ("mxfp4", False, "bf16", "bias", "cache"),
    ("mxfp4", False, "fp32", "none", "registers"),
]
BUILDS = [(isa, kind) for isa in ("avx512", "avx2", "neon") for kind in KINDS]
BUILDS.append(("avx512bf16", KINDS[1]))
BUILDS += [
    ("avx2words", (format, zero_points, "bf16", "bias", "registers"))
    for format, zero_points in (("mxfp4", False), ("int4", True), ("int4", False))
]


def sketch(isa, decode="registers", partition=(2, 2, 4), shares=(1, 2), panel=16):
    tiling = TilingScheme(Size(3, 2 * ISAS[isa].lanes, 8), Size(*partition), Size(*shares, 1))
    knobs = {"isa": isa, "decode": decode, "fetch": 1, "panel": panel}
    return Blueprint(strategy="cpu_packed", tiling=tiling, knobs=knobs)


@pytest.mark.parametrize(
    ("isa", "kind"),
    BUILDS,
    ids=lambda each: "-".join(map(str, each)) if isinstance(each, tuple) else each,
)
def test_any_sizes_and_blocks_pass_the_check_and_stay_inside_their_tensors(isa, kind, tmp_path):
    format, zero_points, dtype, epilogue, decode = kind
    fields = {"weight_format": format, "zero_points": zero_points, "epilogue": epilogue}
    smallest = MatmulProblem(1, 1, 1, dtype, **fields)
    command, draws = built(smallest, sketch(isa, decode), tmp_path), random.Random(isa + format)
    for m, n, k in [(1, 1, 1), (4, 64, 64), (1, 33, 203), (14, 150, 77), (7, 17, 300)]:
        group = 0 if format == "packed" else draws.choice((0, 8, 24, 64))
        problem = replace(smallest, m=m, n=n, k=k, group_size=group)
        partition = (draws.randint(1, 3), draws.randint(1, 3), draws.randint(1, 9))
        shares = (draws.randint(1, 2), draws.randint(1, 3))
        blueprint = sketch(isa, decode, partition, shares, draws.choice((16, 32, 64)))
        layout = Panels(format, blueprint.knobs["panel"])
        launch = reading(layout, fenced_launch(command, problem, blueprint))
        assert Checker(problem, "cpu").check(launch).fault is None, (problem, blueprint)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "avx2words", "neon"])
def test_each_mxfp4_code_has_its_value_at_every_place_in_a_chunk(isa, tmp_path):
    problem = MatmulProblem(33, 16, 32, "bf16", weight_format="mxfp4", group_size=32)
    codes = (torch.arange(16)[:, None] + torch.arange(32)) % 16
    scales = torch.exp2(torch.arange(-8.0, 8) * 12)[:, None]
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    weight = torch.cat([sizes, -sizes])[codes] * scales
    x = torch.eye(33, 32, dtype=torch.bfloat16)
    x[32, 9], x[32, 11] = 2.0**-20, 1  # as words, the first is left over
    weight[:, 11], codes[:, 11] = 0, 8
    panels = Panels("mxfp4", 16).pack(Weight(codes.to(torch.uint8), scales)).values
    launch = fenced_launch(built(problem, sketch(isa), tmp_path), problem, sketch(isa))
    got = launch(x, panels, None, None, out=x.new_empty(33, 16))
    assert torch.equal(got.float(), x.float() @ weight.T)
    x[:, 0] = 2.0**127  # whose product with 1 is as large as a float's exponent goes
    assert launch(x, panels, None, None, out=got)[0, 2] == 2.0**127 * scales[2]


@pytest.mark.parametrize(
    "layout", [Rows, lambda name: Panels(name, 16), lambda name: Panels(name, 64)]
)
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("int4", torch.uint8),
        ("mxfp4", torch.uint8),
        ("int8", torch.int8),
        ("fp8", torch.float8_e4m3fn),
    ]
    + [("packed", dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)],
)
def test_a_layout_gives_back_any_rows_and_leaves_the_weight_as_it_was(layout, format, dtype):
    for n, k in [(1, 1), (128, 16), (150, 37)]:
        whole = torch.randint(16, (n * k + 1,)).to(dtype)
        weight = Weight(whole[1:].view(n, k), torch.rand(n, 3), torch.rand(n, 3))
        expected = weight.each(lambda tensor: tensor.double())
        packed = layout(format).pack(weight)
        for start in range(0, n, 64):
            found = layout(format).unpack(packed, start, n, k)
            assert all(
                torch.equal(x.double(), y[start:]) for x, y in zip(found, expected, strict=True)
            )
        assert torch.equal(weight.values.double(), expected.values)


def test_threads_that_help_each_other_give_the_same_bits():
    device = CpuDevice()
    problem = MatmulProblem(40, 1200, 520, "bf16", weight_format="int4", group_size=32)
    blueprint = sketch(HOST_ISAS[-1], shares=(1, 3))
    launch, results = selection.prepare(device, problem, blueprint, problem.geometry), []

    def recorded(*operands, out):
        results.append(launch(*operands, out=out).clone())
        return out

    checker = Checker(problem, "cpu")
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        assert checker.measure_error(reading(launch.layout, recorded)).fault is None
    assert all(torch.equal(results[0], each) for each in results)


@pytest.mark.parametrize(
    ("fields", "change", "reason"),
    [
        ({}, {}, "laid out ahead"),
        ({"weight_format": "int4", "group_size": 12}, {}, "multiples of 8"),
        ({"weight_format": "packed"}, {"decode": "cache"}, "nothing to decode"),
        ({"weight_format": "int8"}, {"panel": 48}, "these knobs"),
        ({"weight_format": "int8"}, {"extra": 1}, "no use for"),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(fields, change, reason):
    blueprint = sketch(HOST_ISAS[-1])
    with pytest.raises(Refusal, match=reason):
        changed = replace(blueprint, knobs=blueprint.knobs | change)
        selection.force(CpuDevice(), MatmulProblem(4, 32, 48, **fields), changed)
