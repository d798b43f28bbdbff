"""What the back ends share when they compile for a bundle."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cubek.core.blueprint import Blueprint
from cubek.core.problem import GemmProblem

Case = tuple[GemmProblem, Blueprint]
Tell = Callable[[str], None]

Key = TypeVar("Key")
Made = TypeVar("Made")

_MOST_THREADS = 8  # each compile may take a gigabyte


def build_all(
    jobs: Mapping[Key, tuple[str, Callable[[], Made]]], left_out: Tell
) -> dict[Key, Made]:
    """What each named job made. One that fails costs only itself, unless the disk is at fault."""
    made = {}
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        futures = {key: (name, pool.submit(job)) for key, (name, job) in jobs.items()}
        for key, (name, future) in futures.items():
            try:
                made[key] = future.result()
            except OSError:
                raise
            except Exception as error:  # compilers raise anything
                left_out(f"{name}: {error}")
    finally:
        pool.shutdown(cancel_futures=True)
    return made
