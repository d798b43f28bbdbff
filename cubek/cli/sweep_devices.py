"""The devices that a sweep runs on, this machine's or a cluster's, and what each is to tune."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from cubek.autotune.interfaces import Executor
from cubek.autotune.measure.capacity import require_runnable
from cubek.autotune.workers.build_pool import COMPILE_TIMEOUT_S, BuildPool
from cubek.autotune.workers.local_executor import RUN_TIMEOUT_S, LocalExecutor
from cubek.cli import app, display
from cubek.core.errors import InputError
from cubek.core.hardware import Origin
from cubek.core.problem import Problem
from cubek.kernels.device import Device
from cubek.workloads.work import Work, with_tf32

Tell = Callable[[str], None]


class Timeouts(NamedTuple):
    compile_s: float
    run_s: float

    def executors(self, devices: Sequence[Device], tell: Tell) -> list[LocalExecutor]:
        builds = BuildPool(self.compile_s)
        return [LocalExecutor(each, builds, self.run_s, tell) for each in devices]


def read_timeouts(
    compile_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="For one candidate.")
    ] = f"{COMPILE_TIMEOUT_S:.0f}s",
    run_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="For one candidate; large problems get more.")
    ] = f"{RUN_TIMEOUT_S:.0f}s",
) -> Timeouts:
    compile_s = app.parse_duration("--compile-timeout", compile_timeout)
    return Timeouts(compile_s, app.parse_duration("--run-timeout", run_timeout))


@dataclass(frozen=True)
class SweepDevices:
    devices: Sequence[Device]
    works: list[Work]
    executors: Callable[[Tell], Sequence[Executor]]
    skipped: dict[str, set[Problem]] = field(default_factory=dict)  # by device id


def _as_torch_runs(devices: Sequence[Device], works: list[Work]) -> list[Work]:
    """On a card, torch's default for a convolution is TF32, which an ieee result cannot serve."""
    left_open = sum(work.open_precision for work in works)
    if left_open and ("gpu", Origin.PROBED) in {
        (x.hardware.kind, x.hardware.origin) for x in devices
    }:
        display.note(
            f"torch allows TF32 in convolutions by default, so the {left_open} in fp32 with no "
            "precision stated will be swept at both ieee and tf32; --precision picks one"
        )
        return with_tf32(works)
    return works


def local_devices(
    found: list[Device], works: list[Work], recordings: list[Path], timeouts: Timeouts
) -> SweepDevices:
    devices = [each.with_recordings(recordings) for each in found]
    if len(devices) > 1 and any(each.torch_device == "cpu" for each in devices):
        raise InputError("only GPUs can be swept together; sweep the other devices one at a time")
    works = _as_torch_runs(devices, works)
    for each in devices:
        require_runnable(each, [work.problem for work in works])
    return SweepDevices(devices, works, partial(timeouts.executors, devices))


@contextmanager
def cluster_devices(
    address: str,
    wait_s: float,
    name: str,
    works: list[Work],
    recordings: list[Path],
    timeouts: Timeouts,
) -> Iterator[SweepDevices]:
    from cubek.cluster.executor import RemoteExecutor
    from cubek.cluster.link import RayLink
    from cubek.cluster.pool import Pool, parse_device
    from cubek.cluster.station import Setup, read_recordings

    name, setup = parse_device(name), Setup(*timeouts, read_recordings(recordings))
    with closing(Pool(RayLink(address), name, setup, wait_s)) as pool:
        pool.tell = display.note
        members = pool.start()
        devices = [member.device for member in members]
        _introduce(devices)
        swept = _as_torch_runs(devices, works)
        skipped = _skipped(pool.objections([work.problem for work in swept]), works)

        def executors(tell: Tell) -> list[Executor]:
            pool.tell = tell
            return [RemoteExecutor(pool, member, recordings) for member in members]

        yield SweepDevices(devices, swept, executors, skipped)


def _introduce(devices: Sequence[Device]) -> None:
    kinds = Counter((device.hardware.id, device.toolchain()) for device in devices)
    for (model, toolchain), count in kinds.items():
        display.note(f"tuning on {count} x {model} ({toolchain.compiler}, torch {toolchain.torch})")
    for model, count in Counter(model for model, _ in kinds).items():
        if count > 1:
            display.note(
                f"{model} has {count} toolchains, whose times cannot be ranked together, so each "
                "tunes every problem; give the nodes the same software to share the work"
            )


def _skipped(
    objections: dict[str, dict[Problem, str]], works: list[Work]
) -> dict[str, set[Problem]]:
    """A model goes without what it cannot run. What none can run is the user's mistake."""
    for work in works:
        reasons = [each.get(work.problem) for each in objections.values()]
        if reasons and all(reasons):
            raise InputError(str(reasons[0]))
    for model, found in objections.items():
        if asked := [found[work.problem] for work in works if work.problem in found]:
            display.note(f"{model} goes without {len(asked)} of the problems, such as {asked[0]}")
    return {model: set(found) for model, found in objections.items()}
