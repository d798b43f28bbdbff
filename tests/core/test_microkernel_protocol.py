"""The protocol's defaults, and `gather`, through a toy that walks K a few elements at a time."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pytest

from cubek import MatmulProblem, Refusal
from cubek.core.blueprint import Requirements
from cubek.core.errors import Cause
from cubek.core.microkernel import Microkernel
from cubek.core.routine import Candidate, Routine, gather
from tests.lookup.made_up import ATOMIC, GPU, blueprint

PROBLEM = MatmulProblem(64, 64, 12)
NO_HALVES = Refusal(Cause.DTYPE, "fp32 only")
DECLINED = Refusal(Cause.DECLINED, "the step does not divide K")


@dataclass(frozen=True)
class Walk(Microkernel):
    DECLINE: ClassVar[str] = DECLINED.reason

    step: int
    unroll: int

    @classmethod
    def settings(cls, hardware):
        return [2, 5, hardware.workers]

    @classmethod
    def candidates(cls, hardware, item, settings):
        if item.k % settings == 0:
            yield cls(settings, 2)
            yield cls(settings, 1)


class PickyWalk(Walk):
    @classmethod
    def admits(cls, item):
        return None if item.dtype == "fp32" else NO_HALVES


class Toy(Routine):
    op = "matmul"
    name = "toy"

    def __init__(self, microkernel=Walk, template=None):
        self.microkernel, self.template = microkernel, template or blueprint()

    def item(self, problem):
        return problem

    def device_refusal(self, hardware, problem):
        return None

    def place(self, hardware, problem, kernel):
        yield Candidate(replace(self.template, knobs=vars(kernel)), problem.k / kernel.step)

    def _adopt(self, hardware, problem, blueprint):
        return Candidate(replace(blueprint, requires=self.template.requires), 1.0)


def walks(offer):
    return [tuple(candidate.blueprint.knobs.values()) for candidate in offer.candidates]


def test_by_default_everything_is_admitted_and_best_is_the_first_candidate():
    assert Walk.admits(PROBLEM) is None
    assert Walk.best(GPU, PROBLEM, 3) == Walk(3, 2)


def test_best_asks_for_one_candidate_only():
    class Endless(Walk):
        @classmethod
        def candidates(cls, hardware, item, settings):
            yield cls(settings, 1)
            pytest.fail("a second candidate was built")

    assert Endless.best(GPU, PROBLEM, 3).step == 3


def test_best_reports_admits_before_decline():
    halves = MatmulProblem(64, 64, 12, "fp16")
    assert PickyWalk.best(GPU, PROBLEM, 5) == DECLINED
    assert PickyWalk.best(GPU, halves, 5) == NO_HALVES
    assert PickyWalk.best(GPU, halves, 2) == NO_HALVES


def test_decline_may_depend_on_the_settings():
    class Exact(Walk):
        @classmethod
        def decline(cls, settings):
            return f"{settings} does not divide K"

    assert Exact.best(GPU, PROBLEM, 5) == Refusal(Cause.DECLINED, "5 does not divide K")


def test_gather_ranks_every_candidate_of_every_setting_and_keeps_ties_in_order():
    offer = gather([Toy()], GPU, PROBLEM)
    assert walks(offer) == [(12, 2), (12, 1), (2, 2), (2, 1)]
    assert [candidate.estimate_us for candidate in offer.candidates] == [1, 1, 6, 6]
    assert offer.refusals == ()


def test_gather_follows_the_devices_settings_and_lists_a_blueprint_once():
    assert walks(gather([Toy()], replace(GPU, workers=2), PROBLEM)) == [(2, 2), (2, 1)]


def test_gather_asks_for_the_candidates_of_each_setting_once():
    asked = []

    class Counted(Walk):
        @classmethod
        def candidates(cls, hardware, item, settings):
            asked.append(settings)
            return super().candidates(hardware, item, settings)

    gather([Toy(Counted)], GPU, PROBLEM)
    assert asked == Walk.settings(GPU)


def test_a_routine_with_no_candidate_gives_its_reason_and_the_others_go_on():
    offer = gather([Toy(PickyWalk), Toy()], GPU, MatmulProblem(64, 64, 5, "fp16"))
    assert walks(offer) == [(5, 2), (5, 1)]
    assert offer.refusals == (("toy", NO_HALVES),)
    assert gather([Toy()], GPU, replace(PROBLEM, k=7)).refusals == (("toy", DECLINED),)


@pytest.mark.parametrize(
    ("routine", "problem", "cause"),
    [
        (Toy(template=blueprint(requires=Requirements(threads=2048))), PROBLEM, Cause.THREADS),
        (Toy(), replace(PROBLEM, scaling="row"), Cause.DTYPE),
        (Toy(), replace(PROBLEM, out_dtype="fp16"), Cause.DTYPE),
    ],
)
def test_what_cannot_run_is_neither_offered_nor_forced(routine, problem, cause):
    offer = gather([routine], GPU, problem)
    assert offer.candidates == ()
    assert [refusal.cause for _, refusal in offer.refusals] == [cause]
    assert routine.force(GPU, problem, blueprint()).cause == cause


def test_atomics_are_offered_only_on_request():
    routine, problem = Toy(template=ATOMIC), replace(PROBLEM, k=60)
    assert len(gather([routine], GPU, problem, atomics=True).candidates) == 6
    offer = gather([routine], GPU, problem)
    assert offer.candidates == ()
    [(_, refusal)] = offer.refusals
    assert "atomics" in refusal.reason


def test_a_microkernel_with_no_settings_for_a_device_declines():
    class Absent(Walk):
        @classmethod
        def settings(cls, hardware):
            return []

    assert gather([Toy(Absent)], GPU, PROBLEM).refusals == (("toy", DECLINED),)
