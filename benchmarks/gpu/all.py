"""Everything that a card should run, which is `make gpu`: the check, then the benchmarks.

    python -m benchmarks.gpu.all [--minutes 9] [--folder gpu_results] [--only matmul conv]
    python -m benchmarks.gpu.all --device stand-in      # a rehearsal, on tiny shapes

It goes on where it stopped, and leaves a page of figures, the card's table and the trials.
"""

import argparse
import math
import re
import signal
import sys
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

CANNOT_START = 2
NO_CARD = (
    "torch sees no GPU here, so there is nothing to measure. "
    "`make gpu DEVICE=stand-in` rehearses every stage on tiny shapes."
)
_MODULES = {"scikit-learn": "sklearn", "nvidia-ml-py": "pynvml", "pyyaml": "yaml"}


def missing_packages() -> list[str]:
    """Found now, and not minutes into a borrowed card's time."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    names = (re.split(r"[^\w-]", line)[0] for line in project["dependencies"])
    return [name for name in names if not find_spec(_MODULES.get(name, name))]


def run(given: argparse.Namespace, deadline: float) -> int | str:
    """The exit code, or why it cannot start."""
    if missing := missing_packages():
        return (
            f"{sys.executable} lacks {' '.join(missing)}. Install them; "
            "CONTRIBUTING.md says how on a machine that is offline."
        )
    from benchmarks.gpu.run import Run
    from cubek.core.errors import CubekError
    from cubek.kernels import cuda
    from cubek.kernels.discovery import find_device

    if given.device.startswith("cuda") and not cuda.count():
        return NO_CARD
    try:
        device = find_device(given.device)
        if device.card is None:
            return f"{device.name} is not a card that is present; use cuda:N or stand-in"
        return Run(device, given.folder, given.rounds, given.moe_times).go_on(given.only, deadline)
    except (CubekError, OSError) as error:
        return str(error)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="stand-in rehearses, on tiny shapes")
    parser.add_argument("--folder", type=Path, default=Path("gpu_results"), help="for the results")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end within these")
    parser.add_argument("--only", nargs="+", default=(), metavar="STAGE")
    parser.add_argument("--rounds", type=int, help="of doubled trials while a target is missed")
    parser.add_argument("--moe-times", type=Path, help="SGLang's recorded times, for `experts`")
    given = parser.parse_args()
    if given.moe_times and not given.moe_times.is_file():
        parser.error(f"{given.moe_times} is not a file; give the path of moe_times.csv.gz")
    if not given.minutes >= 1:
        parser.error("give it a minute or more")
    for ending in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C, so that the page is written
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    outcome = run(given, time.monotonic() + 60 * given.minutes)
    if isinstance(outcome, str):
        print(outcome, file=sys.stderr)
        return CANNOT_START
    return outcome


if __name__ == "__main__":
    sys.exit(main())
