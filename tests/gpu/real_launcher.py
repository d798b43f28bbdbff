"""Run as a script: launches through Triton's own C launcher, and prints what libcuda was asked."""

import ctypes
import json
import sys

import triton
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from cubek import ConvProblem, MatmulProblem
from cubek.autotune.operands import random_operands
from cubek.kernels import selection
from cubek.kernels.gpu.device import CardDevice, GpuDevice, StandInDevice
from cubek.kernels.gpu.simulation import StandInDriver
from cubek.kernels.launch import Geometry
from tests.gpu import conv_cases
from tests.gpu.blueprints import sized


class LoadsAsACard(GpuDevice):
    load = CardDevice.load


def main():
    libcuda = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    device = LoadsAsACard("stub", StandInDevice().hardware)
    driver = StandInDriver(device.hardware)
    driver.utils, driver.launcher_cls = CudaUtils(), CudaLauncher
    triton.runtime.driver.set_active(driver)
    matmul = MatmulProblem(72, 40, 136, "bf16", batch=2, b_layout="col"), sized
    conv = ConvProblem((1, 8, 6, 6), (40, 8, 3, 3), "fp16"), conv_cases.sized
    for strategy, split_k in json.loads(sys.argv[2]):
        problem, planned = conv if strategy.startswith("conv") else matmul
        blueprint = planned(device, problem, strategy, split_k=split_k)
        launch = selection.prepare(device, problem, blueprint, Geometry.dense(problem))
        launch(*random_operands(problem, "cpu")[0])
    count, maps = (
        ctypes.c_int.in_dll(libcuda, name).value for name in ("launch_count", "tensor_maps")
    )
    launches = (ctypes.c_uint * 7 * 16).in_dll(libcuda, "launches")
    print(
        json.dumps({"launches": [launch[:4] for launch in launches[:count]], "tensor_maps": maps})
    )


if __name__ == "__main__":
    main()
