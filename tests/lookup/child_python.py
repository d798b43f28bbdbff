"""Running a few lines in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Collections take half the time of a short program that imports torch.
HASTY = "import gc; gc.set_threshold(50_000, 20, 20)\n"


def run_python(code, *arguments, status=0, **environment):
    """What `code` prints. It must end with `status`."""
    done = subprocess.run(
        [sys.executable, "-B", "-c", HASTY + code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stderr
    return done.stdout
