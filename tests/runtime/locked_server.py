"""Run as a script: serves products in a process that can write no file and start no program.

Permissions do not bind root. So the kernel is told to allow files of no size, and Python to refuse
every change to the file system. Each refusal is reported with the step that met it.
"""

import errno
import gc
import json
import os
import resource
import subprocess
import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[2]

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.link", "os.symlink", "sqlite3.connect"}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}


def serve_locked(home, steps, **environment):
    """For each step, what `_serve` reports. `home` is made empty, and must stay so."""
    home.mkdir()
    places = ("HOME", "TMPDIR", "PATH", "CUBEK_CACHE", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")
    fixed = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-B", __file__, json.dumps(steps, default=str)],
        env=dict.fromkeys(places, str(home)) | fixed | environment,
        cwd=home,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert not list(home.iterdir())
    return json.loads(done.stdout)


def _lock_down(refused):
    def refuse(event, arguments):
        if event in _PROGRAMS:
            refused.append(f"run {arguments[0]}")
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if event in _CHANGES or (event == "open" and arguments[2] & _WRITES):
            refused.append(f"write {arguments[0]}")
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    sys.addaudithook(refuse)


def _launch_as_a_card(libcuda):
    """From now on the stand-in launches through Triton's C modules, on a driver that counts."""
    import ctypes

    import triton
    from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

    from cubek.kernels.gpu import device
    from cubek.kernels.gpu.simulation import StandInDriver
    from cubek.runtime.dispatch import first_check

    class Driver(StandInDriver):
        launcher_cls = CudaLauncher

        def get_current_device(self):  # a card's driver, too, starts when it is first asked this
            self.utils = self.utils or CudaUtils()
            return 0

    driver = Driver(device.StandInDevice().hardware)
    driver.utils = None
    triton.runtime.driver.set_active(driver)
    device.StandInDevice.load = device.CardDevice.load
    device._unpacked.cache_clear()
    first_check._check = lambda *_: None  # this driver computes nothing
    return ctypes.c_int.in_dll(ctypes.CDLL(libcuda), "launch_count")


def _serve(table, products, device=None, libcuda=None):
    """Each product is (M, N, K, dtype, A's layout). The report has the M of those that we ran."""
    from unittest.mock import patch

    import torch

    import cubek
    from cubek.kernels import selection
    from cubek.kernels.dtypes import TORCH_DTYPES
    from tests.runtime.operand_views import pair

    ours, right, prepare = [], [], selection.prepare
    launches = libcuda and _launch_as_a_card(libcuda)

    def recording_prepare(device, problem, *rest):
        launch = prepare(device, problem, *rest)

        def recording_launch(*operands, **out):
            if not out:  # a check brings its own output
                ours.append(problem.m)
            return launch(*operands, **out)

        return recording_launch

    with (
        patch.object(selection, "prepare", recording_prepare),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", cubek.CubekWarning)
        cubek.use(table, device=device)
        for m, n, k, dtype, a_layout in products:
            a, b = pair(m, n, k, TORCH_DTYPES[dtype])
            a = a if a_layout == "row" else a.t().contiguous().t()
            right.append(torch.equal(cubek.matmul(a, b).double(), a.double() @ b.double()))
    told = [str(each.message) for each in caught if each.category is cubek.CubekWarning]
    outcome = {"launches": launches.value} if libcuda else {"right": all(right)}
    return {"ours": ours, "warnings": told, **outcome}


def main():
    refused, reports = [], []
    gc.disable()  # it would take half the time
    _lock_down(refused)
    import torch  # noqa: F401  (what its import tries is not held against a step)

    for step in json.loads(sys.argv[1]):
        refused.clear()
        reports.append(_serve(**step) | {"refused": list(refused)})
    print(json.dumps(reports))


if __name__ == "__main__":
    main()
