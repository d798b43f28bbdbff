"""Running a benchmark in a process of its own."""

from tests.lookup.child_python import ROOT
from tests.warm_python import run_warm


def run_script(module, *arguments):
    return run_warm("python", "-m", f"benchmarks.{module}", *arguments, cwd=ROOT)
