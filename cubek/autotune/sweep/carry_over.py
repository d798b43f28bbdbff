"""Bringing a problem's evidence across an edit to the source that did not touch its kernels."""

from dataclasses import replace

from cubek.autotune.interfaces import Executor, Sink
from cubek.core.blueprint import Blueprint
from cubek.core.problem import Problem
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial


def carry_over(executor: Executor, sink: Sink, problem: Problem, toolchain: Toolchain) -> bool:
    """Store under `toolchain` the trials and the result that hold for it too.

    Returns whether the result came without some finalists, whose new code has yet to race.
    """
    device = executor.device.hardware.id
    results = sink.results(device, problem)
    if any(result.toolchain == toolchain for result in results):
        return False
    older = [
        each
        for each in sink.toolchains(device, problem)
        if each.changed_parts(toolchain) == ["source"]
    ]
    tried = {trial.blueprint for trial in sink.trials(device, problem, toolchain)} if older else ()
    trials = [
        trial
        for each in older
        for trial in sink.trials(device, problem, each)
        if trial.fingerprint and trial.blueprint not in tried
    ]
    results = [each for each in results if each.toolchain.changed_parts(toolchain) == ["source"]]
    finalists = [each for result in results for each in result.finalists if each.fingerprint]
    known = [*(each.blueprint for each in trials), *(each.blueprint for each in finalists)]
    if not (blueprints := list(dict.fromkeys(known))):
        return False
    with executor.turn():
        now = dict(zip(blueprints, executor.fingerprints(problem, blueprints), strict=True))

    unchanged: dict[Blueprint, Trial] = {}
    # A wrong one holds first, then a quiet one, and then the newest.
    for trial in sorted(trials, key=lambda t: (t.state != State.WRONG_RESULT, t.contended)):
        if trial.fingerprint == now[trial.blueprint]:
            unchanged.setdefault(trial.blueprint, trial)
    for trial in unchanged.values():
        sink.add_trial(device, problem, toolchain, trial)

    failed = {each for each, trial in unchanged.items() if trial.state != State.OK}
    for result in sorted(results, key=lambda each: each.contended):
        if result.expected(toolchain, lambda each: now.get(each, "")) == result.toolchain:
            same = (f for f in result.finalists if f.fingerprint == now.get(f.blueprint))
            kept = tuple(f for f in same if f.fingerprint and f.blueprint not in failed)
            if kept:  # where nothing of ours ran, new code deserves a search
                sink.put_result(replace(result, toolchain=toolchain, finalists=kept))
            return kept != result.finalists
    return False
