"""Choosing among results for one problem by the strength of their evidence, never by time.

Two runs share neither clock nor load, so the lower time would only favour the luckier run. Each
order here is total, which makes a merge idempotent and independent of the order of its inputs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import replace

from cubek.core.blueprint import Blueprint
from cubek.core.codec import canonical_key, digest
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem
from cubek.core.result import Finding, Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.lookup.table import Table

Findings = defaultdict[tuple[str, Problem], set[Finding]]  # by device id and problem


def findings_in(
    results: Iterable[Result], trials: Iterable[tuple[str, Problem, Toolchain, Trial]] = ()
) -> Findings:
    findings: Findings = defaultdict(set)
    for result in results:
        if result.findings:
            findings[result.device, result.problem].update(result.findings)
    # A trial is carried over to each new source, where it says nothing new.
    news = [
        (findings[device, problem], Finding.of(trial, toolchain))
        for device, problem, toolchain, trial in trials
        if trial.state == State.WRONG_RESULT
        and not any(known.covers(trial, toolchain) for known in findings[device, problem])
    ]
    for known, finding in news:
        known.add(finding)
    return findings


def heeding(result: Result, findings: Findings) -> Result:
    return result.heeding(findings.get((result.device, result.problem), ())) if findings else result


def strength(result: Result) -> tuple[object, ...]:
    """Orders the results of one toolchain. The greatest is kept."""
    return (
        not result.contended,
        result.trials,
        result.unpruned_us is None,
        not result.no_vendor,
        not result.allow_atomics,
        result.renewals,  # `verify` strikes finalists out
        len(result.finalists),
        digest(replace(result, findings=())),  # which grow as it meets other results
    )


def _release(version: str) -> list[int]:
    found = re.search(r"[0-9]{1,9}(\.[0-9]{1,9})*", version)
    return [int(number) for number in found[0].split(".")] if found else []


def newness(result: Result) -> tuple[object, ...]:
    """Orders the results of different toolchains, where no date does. The newest is greatest."""
    return _release(result.toolchain.torch), _release(result.toolchain.compiler), *strength(result)


def merge_devices(descriptions: Iterable[Hardware]) -> dict[str, Hardware]:
    """One for each id. Machines of one model differ in memory, and the least holds for all."""
    ranked = sorted(set(descriptions), key=lambda each: (-each.memory_bytes, canonical_key(each)))
    return {hardware.id: hardware for hardware in ranked}


def merge_results(
    descriptions: Iterable[Hardware],
    results: Iterable[Result],
    is_fresh: Callable[[Hardware, Result], bool],
) -> Table:
    """One entry for each device and problem. `is_fresh` is asked only where toolchains differ."""
    devices = merge_devices(descriptions)
    rivals: dict[tuple[str, Problem], list[Result]] = defaultdict(list)
    for result in results:
        rivals[result.device, result.problem].append(result)

    def choose(among: list[Result]) -> Result:
        first = among[0]
        if all(result == first for result in among[1:]):
            return first
        if all(result.toolchain == first.toolchain for result in among):
            return max(among, key=strength)
        return max(among, key=lambda each: (is_fresh(devices[each.device], each), *newness(each)))

    tuned = {device for device, _ in rivals}
    return Table((devices[device] for device in tuned), map(choose, rivals.values()))


def standing(earlier: Result, raced: Result, failed: Container[Blueprint]) -> Result:
    """`raced`, unless it is contended and would hand a sound result over to the vendor.

    Flags and failures owe nothing to the times, so they hold either way.
    """
    kept = without(earlier, failed)
    if not raced.contended or earlier.contended or kept.toolchain != kept.toolchain_in(raced):
        return raced
    if kept.toolchain != raced.toolchain and not kept.finalists:
        return raced  # what failed was other code
    return replace(kept, no_vendor=raced.no_vendor, allow_atomics=raced.allow_atomics)


def without(result: Result, failed: Container[Blueprint]) -> Result:
    kept = result.keeping(each for each in result.finalists if each.blueprint not in failed)
    # A merge prefers the renewed copy.
    return result if kept == result else replace(kept, renewals=result.renewals + 1)
