"""Every K loop whose tiles pass through registers decodes each operand once, in one function."""

import pytest
import torch

from cubek import ConvProblem, MatmulProblem
from cubek.kernels import selection
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.kernels.gpu.jit.loaders import decode
from tests.gpu.test_gluon_stand_in import plant

pytestmark = [pytest.mark.torch, pytest.mark.triton]

PRODUCT = MatmulProblem(32, 32, 64, "fp16")
VECTOR = MatmulProblem(1, 8, 64, "fp16", b_layout="col")
DEPTHWISE = {"input": (1, 4, 6), "weight": (4, 1, 3), "dtype": "fp16", "groups": 4}


@pytest.mark.parametrize(
    ("problem", "strategy"),
    [
        (PRODUCT, "matmul_pipelined"),
        (PRODUCT, "matmul_double_unit"),
        (PRODUCT, "matmul_simple_cyclic_cmma"),
        (PRODUCT, "matmul_double_cyclic_mma"),
        (PRODUCT, "matmul_specialized_tma_mma"),
        (VECTOR, "vecmat_plane_parallel"),
        (VECTOR, "matmul_naive"),
        (ConvProblem(**DEPTHWISE), "conv_depthwise"),
        (ConvProblem(**DEPTHWISE, pass_="weight_grad"), "conv_depthwise"),
    ],
    ids=str,
)
def test_doubling_what_is_decoded_makes_the_result_four_times_as_large(
    monkeypatch, problem, strategy
):
    device = InterpreterDevice()
    blueprint = selection.infer(device, problem, strategy)
    launch = selection.prepare(device, problem, blueprint, problem.geometry)
    ones = [
        torch.ones(each.elements).half().as_strided(each.shape, each.strides)
        for each in problem.operands
    ]
    plain = launch(*ones)
    plant(monkeypatch, decode, "return tile", "return tile + tile")
    assert plain.all()
    assert torch.equal(launch(*ones), 4 * plain)
