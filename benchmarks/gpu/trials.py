"""A card's trials as one small file, so that the estimate can be scored on them without it."""

import gzip
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from cubek.core.blueprint import Blueprint
from cubek.core.codec import Json, decode, encode
from cubek.core.files import INTERNAL, replacing
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem, problem_from_json
from cubek.core.trial import State, Trial
from cubek.db.store import Store
from cubek.kernels.device import Device


@dataclass(frozen=True)
class Timed:
    """`time_us` is None where it failed. It is steadied by the vendor's samples beside it."""

    blueprint: Blueprint
    state: State
    time_us: float | None


@dataclass(frozen=True)
class Replay:
    hardware: Hardware
    trials: dict[Problem, list[Timed]]  # in the order that they were tried


def stored_trials(store: Store, device: Device) -> dict[Problem, list[Trial]]:
    toolchain = device.toolchain()
    return {problem: store.trials(id_, problem, toolchain) for id_, problem in store.trial_states()}


def _problem(problem: Problem, trials: list[Trial]) -> Json:
    kept = [each for each in trials if each.state != State.DUPLICATE and not each.contended]
    samples = [us for each in kept for us in each.vendor_samples_us]
    vendor_us = statistics.median(samples) if samples else None

    def time_us(trial: Trial) -> float | None:
        if vendor_us is None or trial.state != State.OK:
            return None
        return round(trial.relative_time * vendor_us, 3)

    timed = [encode(Timed(each.blueprint, each.state, time_us(each))) for each in kept]
    return {"problem": problem.to_json(), "vendor_us": vendor_us, "trials": timed}


def write(path: Path, device: Device, trials: dict[Problem, list[Trial]]) -> None:
    document = {
        "hardware": encode(device.hardware),
        "toolchain": encode(device.toolchain()),
        "problems": [_problem(*each) for each in trials.items()],
    }
    with replacing(path, INTERNAL) as draft:
        draft.write_bytes(gzip.compress(json.dumps(document).encode()))


def read(path: Path) -> Replay:
    document = json.loads(gzip.decompress(path.read_bytes()))
    trials = {
        problem_from_json(each["problem"]): [decode(Timed, trial) for trial in each["trials"]]
        for each in document["problems"]
    }
    return Replay(decode(Hardware, document["hardware"]), trials)
