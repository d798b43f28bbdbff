"""Sweeping one call of a user's kernel from inside the program, where the user asks for that."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from cubek.autotune.measure.capacity import require_runnable
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor
from cubek.core.errors import CubekError
from cubek.core.result import Result
from cubek.db.store import Store
from cubek.kernels.device import Device
from cubek.ops.user.problem import KernelProblem


def tune_now(device: Device, problem: KernelProblem, save: Callable[[Path], object]) -> Result:
    """`save` writes the call into a folder. The result is also kept in the default store."""
    with tempfile.TemporaryDirectory(prefix="cubek-") as folder:
        (place := Path(folder, "calls")).mkdir()
        save(place)
        device = device.with_recordings([place])
        require_runnable(device, [problem])
        store = Store()
        report = sweep([problem], [LocalExecutor(device, BuildPool())], store, Options())
    if report.interrupted:
        raise KeyboardInterrupt
    if report.errors:
        raise CubekError(report.errors[0])
    return report.outcomes[0].result
