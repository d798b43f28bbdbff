"""For a worker to host. The fork server imports it, and torch with it."""

import psutil
import torch

from cubek.core.tiling import Size
from cubek.kernels.cpu.device import CpuDevice
from cubek.ops.matmul.problem import MatmulProblem


class Probe:
    def threads_started_by_a_kernel(self):
        from tests.cpu.gemm_cases import HOST_ISAS, blueprint_of, first_tile

        torch.set_num_threads(2)
        problem = MatmulProblem(24, 8, 8)
        blueprint = blueprint_of(first_tile(HOST_ISAS[0]), shares=Size(2, 1, 1))
        launch = CpuDevice().prepare(problem, blueprint, problem.geometry)
        before = psutil.Process().num_threads()
        launch(torch.ones(24, 8), torch.ones(8, 8))
        return psutil.Process().num_threads() - before
