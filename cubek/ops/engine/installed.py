"""Finding an installed engine without importing it, which takes many seconds."""

import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from cubek.core.codec import text_digest
from cubek.core.errors import InputError
from cubek.ops.engine.problem import ENGINES

# Neither engine keeps its launchers stable, so each release series must be tried before it is here.
SERIES = {"vllm": "0.36", "sglang": "1.0"}

# The modules that hold each kernel's code. The first has the `configs` folder beside it.
MODULES = {
    ("vllm", "moe"): ("vllm.model_executor.layers.fused_moe.fused_moe",),
    ("vllm", "dense"): ("vllm.model_executor.layers.quantization.utils.fp8_utils",),
    ("sglang", "moe"): (
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe",
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config",
        "sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size",
        "sglang.kernels.ops.moe.fused_moe_triton_kernels",
    ),
    ("sglang", "dense"): ("sglang.kernels.ops.gemm.fp8_kernel",),
}


@dataclass(frozen=True)
class Installed:
    engine: str
    version: str
    site: Path  # the folder that holds the package

    def files(self, kernel: str) -> list[Path]:
        names = MODULES[self.engine, kernel]
        return [self.site.joinpath(*name.split(".")).with_suffix(".py") for name in names]

    def shipped(self, kernel: str) -> Path:
        """The `configs` folder that comes with "moe" or "dense"."""
        return self.files(kernel)[0].with_name("configs")

    def source(self, kernel: str) -> str:
        """Changes with that kernel's code, so that its stored results then read as stale."""
        return _digest(*self.files(kernel))

    def __str__(self) -> str:
        return f"{ENGINES[self.engine]} {self.version}"


@cache
def _digest(*files: Path) -> str:
    return text_digest("".join(file.read_text(encoding="utf-8") for file in files))[:12]


def installed(engine: str) -> Installed:
    """Raises an InputError where it is absent, or is a version that we cannot drive."""
    name, spec = ENGINES[engine], find_spec(engine)
    release = next(iter(metadata.distributions(name=engine)), None)
    if not (spec and spec.origin and release):
        raise InputError(
            f"{name} is not installed for {sys.executable}; its own kernels are what is tuned, "
            f"so install cubek-tune in the environment that runs {name}, and run it there"
        )
    found = Installed(engine, release.version, Path(spec.origin).parents[1])
    remedy = f"install '{engine}=={SERIES[engine]}.*', or a cubek-tune that knows {found}"
    if not f"{found.version}.".startswith(f"{SERIES[engine]}."):
        raise InputError(f"this cubek-tune cannot drive {found}; {remedy}")
    for kernel in ("moe", "dense"):
        if absent := [file for file in found.files(kernel) if not file.is_file()]:
            raise InputError(f"this cubek-tune cannot drive {found}: no {absent[0]}; {remedy}")
    return found
