"""Blueprints as the search sees them: knobs, and a guess at each one's time."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cubek.autotune.search.knobs import Floats, Knobs, KnobSpace
from cubek.core.blueprint import Blueprint
from cubek.core.errors import Refusal
from cubek.core.problem import Problem
from cubek.core.routine import Candidate, routines_of
from cubek.core.tiling import Level
from cubek.core.trial import State, Trial
from cubek.kernels import selection
from cubek.kernels.device import Device

_MOST_SURPRISE = 1.0  # log; also what a failure counts as
_TRIALS_EACH = 48  # of a nearby problem's, so that the model's fit stays quick
_LEAST_EVIDENCE = 8


@dataclass(frozen=True)
class Surprise:
    """The log of a trial's time over its estimate, less what is usual on its problem."""

    blueprint: Blueprint
    log_ratio: float


def knobs_of(blueprint: Blueprint) -> Knobs:
    """Only what can change alone, so that a blueprint has neighbours one knob away."""
    tiling = blueprint.tiling
    if tiling is None:  # a config of a user's kernel
        return blueprint.knobs
    routine = routines_of("gpu").get(blueprint.strategy)
    knobs: dict[str, object] = {
        **(routine.axes if routine else {"strategy": blueprint.strategy}),
        "depth": blueprint.pipeline_depth,
        "split": (blueprint.split_k, blueprint.atomic),
        "schedule": blueprint.schedule,
        "cubes_per_sm": blueprint.cubes_per_sm,
        **blueprint.knobs,
    }
    if blueprint.requires.device_kind == "gpu":
        block = tiling.elements(Level.STAGE)
        knobs["threads"] = blueprint.requires.threads
        knobs.pop("swizzle_bytes", None)  # a sweep's is always the widest that the block allows
        # A plan that ignores the order takes its place.
        knobs["grid"] = f"{blueprint.count_plan.kind} {blueprint.order}"
        knobs["stages"] = tiling.global_partition
        knobs["planes_n"] = 1 if "partition" in blueprint.compiler_picks else tiling.stage.n
    else:
        block = tiling.elements(Level.PARTITION)
        knobs["tile"] = (tiling.tile.m, tiling.tile.n)
        knobs["threads"] = (tiling.stage.m, tiling.stage.n)
    # A CPU's blocks are whole tiles, so another tile moves them a little.
    return knobs | {axis: 2 ** round(math.log2(getattr(block, axis))) for axis in "mnk"}


def surprises(device: Device, problem: Problem, trials: Sequence[Trial]) -> list[Surprise]:
    """`trials` are of one problem and toolchain, so their times can be compared."""
    ratios: dict[Blueprint, float] = {}
    for trial in trials[-_TRIALS_EACH:]:
        if trial.state == State.OK and not trial.contended:
            with suppress(Refusal):
                estimate_us = selection.appraise(device, problem, trial.blueprint).estimate_us
                ratios[trial.blueprint] = math.log(trial.relative_time / estimate_us)
        elif trial.state not in (State.OK, State.DUPLICATE):
            ratios[trial.blueprint] = math.inf
    if not (timed := [ratio for ratio in ratios.values() if ratio < math.inf]):
        return []
    usual = float(np.median(timed))
    return [
        Surprise(blueprint, float(np.clip(ratio - usual, -_MOST_SURPRISE, _MOST_SURPRISE)))
        for blueprint, ratio in ratios.items()
        if blueprint.tiling or not problem.product
    ]


def corrected_estimates(candidates: Sequence[Candidate], evidence: Sequence[Surprise]) -> Floats:
    """Each estimate, corrected by how far off it was for similar blueprints on nearby problems."""
    estimates = np.array([candidate.estimate_us for candidate in candidates])
    if len(evidence) < _LEAST_EVIDENCE or not candidates:
        return estimates
    from cubek.autotune.search.surrogate import Surrogate

    space = KnobSpace(
        [knobs_of(each.blueprint) for each in evidence]
        + [knobs_of(each.blueprint) for each in candidates]
    )
    if not space.knob_count:
        return estimates
    points = space.points(np.arange(len(evidence) + len(candidates)))
    model = Surrogate(space.scales)
    model.fit(points[: len(evidence)], np.array([each.log_ratio for each in evidence]), 0)
    return np.asarray(estimates * np.exp(model.predict(points[len(evidence) :])[0]))
