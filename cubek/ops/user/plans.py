"""Deciding which config serves a call of a user's kernel."""

from collections.abc import Iterable
from typing import NamedTuple

from cubek.core import forks
from cubek.core.blueprint import VENDORS, Blueprint
from cubek.core.errors import InputError
from cubek.kernels.device import Device
from cubek.ops.user.problem import KernelProblem
from cubek.runtime.dispatch import staleness
from cubek.runtime.dispatch.planner import Planner
from cubek.runtime.dispatch.tally import Kind

_REMEDY = "run `cubek-tune capture`, then `cubek-tune sweep`"


class Answer(NamedTuple):
    blueprint: Blueprint
    kind: Kind
    complaint: str = ""


@forks.uninterrupted()
def config_for(
    planner: Planner, device: Device, names: Iterable[KernelProblem], source: str, borrows: bool
) -> Answer:
    """The best that the table has under any of a call's `names`. `source` digests its kernel."""
    table, model, first = planner.table, device.hardware.id, VENDORS[KernelProblem.op]

    def answer(problem: KernelProblem) -> Answer:
        hit = table.lookup(problem, model)
        if hit.entry is None or not (borrows or hit.match == "exact"):
            return Answer(first, "vendor", f"{problem} is not tuned for {model}")
        edited = hit.entry.toolchain.source != source
        changes = "the kernel was edited" if edited else staleness.changes(table, hit.entry)
        if changes and planner.stale != "serve":
            return Answer(first, "stale", f"the tuning for {problem} is stale ({changes})")
        return Answer(hit.blueprint, "exact" if hit.match == "exact" else "nearest")

    order = ("exact", "nearest", "stale", "vendor")
    best = min(map(answer, names), key=lambda each: order.index(each.kind))
    if best.kind == "stale" and planner.stale == "error":
        raise InputError(f"{best.complaint}; {_REMEDY}")
    if best.complaint:
        return best._replace(complaint=f"{best.complaint}, so its first config runs; {_REMEDY}")
    return best
