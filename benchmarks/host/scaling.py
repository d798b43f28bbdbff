"""How a sweep's own time and memory grow with its problems, and with what the store holds.

    python -m benchmarks.host.scaling

The planning, search and store are real. Trials are answered from the estimate and run no kernel,
since their cost is the job itself, and would hide the rest. Each case has a process of its own.
"""

import random
import resource
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from cubek.autotune.interfaces import Race
from cubek.autotune.search.methods import Method
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Options
from cubek.cli.display import print_table
from cubek.core.blueprint import Blueprint
from cubek.core.problem import Problem
from cubek.core.result import Finalist, Timing
from cubek.core.trial import State, Trial
from cubek.db.store import Store, write_result, write_trial
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.launch import Built
from cubek.ops.matmul.problem import MatmulProblem

TRIALS = 16
VENDOR_US = 1e4


class Estimating:
    compilers = 0

    def __init__(self, name: str) -> None:
        self.device = find_device(name)

    def turn(self) -> AbstractContextManager[object]:
        return nullcontext()

    def trials(
        self,
        problem: Problem,
        blueprints: Sequence[Blueprint],
        leader: Callable[[], float | None],
        screen: Callable[[Blueprint, Built], Trial | None] = lambda *_: None,
    ) -> Generator[Trial]:
        for each in blueprints:
            leader()
            time_us = selection.appraise(self.device, problem, each).estimate_us
            yield screen(each, Built()) or Trial(each, State.OK, "", (time_us,), (VENDOR_US,))

    def identities(self, problem: Problem, blueprints: Sequence[Blueprint]) -> list[str]:
        return [""] * len(blueprints)

    def fingerprints(self, problem: Problem, blueprints: Sequence[Blueprint]) -> list[str]:
        return self.identities(problem, blueprints)

    def race(self, problem: Problem, entrants: Sequence[Trial]) -> Race:
        finalists = (Finalist(each.blueprint, Timing(each.samples_us[0], 0)) for each in entrants)
        return Race(tuple(finalists), Timing(VENDOR_US, 0), contended=False)

    def close(self) -> None:
        pass


def shapes(count: int, seed: int) -> list[Problem]:
    size = partial(random.Random(seed).randrange, 64, 2048)
    return [MatmulProblem(size(), size(), size()) for _ in range(count)]


def stock(path: Path, trials: int) -> None:
    """With one real search's trials and result, under other problems' names."""
    store, executor, (first,) = Store(path), Estimating("cpu"), shapes(1, seed=1)
    (outcome,) = sweep([first], [executor], store, Options(trials=TRIALS)).outcomes
    result = outcome.result
    stored = store.trials(result.device, first, result.toolchain)
    with store.database.transaction(write=True) as connection:
        for problem in shapes(trials // TRIALS, seed=2):
            write_result(connection, replace(result, problem=problem))
            for trial in stored:
                write_trial(connection, result.device, problem, result.toolchain, trial)


def cost(path: Path, device: str, problems: list[Problem], options: Options) -> tuple[float, float]:
    """Processor seconds, and the peak memory in MiB."""
    import sklearn.gaussian_process  # noqa: F401  (loaded first, as torch is, and not counted)

    executor, store = Estimating(device), Store(path)
    executor.device.toolchain()
    start = time.process_time()
    sweep(problems, [executor], store, options)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str, size: int) -> tuple[float, float]:
    usual, context = Options(trials=TRIALS), get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh,
    ):
        path = Path(folder, "tuning.db")
        if name == "problems":
            return fresh.submit(cost, path, "cpu", shapes(size, seed=0), usual).result()
        if name == "other problems' stored trials":
            fresh.submit(stock, path, size).result()
            return fresh.submit(cost, path, "cpu", shapes(10, seed=0), usual).result()
        large: list[Problem] = [MatmulProblem(4096, 4096, 4096, "bf16")]
        options = Options(trials=size, method=Method.EXHAUSTIVE)
        return fresh.submit(cost, path, "h100", large, options).result()


def main() -> None:
    sizes = {"problems": 20, "other problems' stored trials": 4000, "one problem's trials": 500}
    rows = []
    for name, size in sizes.items():
        (few_s, few_mib), (many_s, many_mib) = measure(name, size), measure(name, 10 * size)
        rows.append(
            (
                *(name, f"{size:,} to {10 * size:,}"),
                *(f"{few_s:.1f} to {many_s:.1f}", f"{many_s / few_s:.1f}x"),
                *(f"{few_mib:.0f} to {many_mib:.0f}", f"{many_mib / few_mib:.2f}x"),
            )
        )
    print_table(("ten times the", "count", ">seconds", ">growth", ">MiB", ">growth"), rows)


if __name__ == "__main__":
    main()
