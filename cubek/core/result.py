"""The outcome of a problem's final race, and the rule that picks its winner."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from cubek.core.blueprint import VENDORS, Blueprint
from cubek.core.cached import cached_property
from cubek.core.codec import SPARSE, canonical_key
from cubek.core.errors import InputError
from cubek.core.problem import Problem
from cubek.core.toolchain import Toolchain
from cubek.core.trial import Trial

NOISE_FLOOR = 0.02  # what two runs of one kernel differ by even when each looks steady
TIE_BAND = 0.01
# A race times a bare launch. An eager call must first find it, which torch's own need not.
CALL_US = 3.0


@dataclass(frozen=True, slots=True)
class Timing:
    time_us: float  # the median
    spread_us: float  # a robust standard deviation of the samples
    host_us: float = 0.0  # the CPU's time to launch, where `time_us` leaves it out
    error: float | None = None  # norm of the difference over norm of the reference

    def __post_init__(self) -> None:
        if self.time_us <= 0 or self.spread_us < 0 or self.host_us < 0:
            raise InputError("times must be positive")
        if not math.isfinite(self.time_us + self.spread_us + self.host_us):
            raise InputError("times must be finite")

    def cost_us(self, captured: bool) -> float:
        """What a call costs. A captured graph replays without the host."""
        return self.time_us if captured else self.time_us + self.host_us

    def beats(self, other: "Timing", captured: bool, burden_us: float = 0.0) -> bool:
        """Whether this is faster than `other` by more than the noise, with `burden_us` added."""
        cost, rival = self.cost_us(captured) + burden_us, other.cost_us(captured)
        return rival - cost > max(NOISE_FLOOR * rival, math.hypot(self.spread_us, other.spread_us))


@dataclass(frozen=True, slots=True)
class Finalist:
    blueprint: Blueprint
    timing: Timing
    # A digest of what the blueprint compiled from and launched, for this problem. Empty: not known.
    fingerprint: str = ""


@dataclass(frozen=True, slots=True)
class Finding:
    """Code that was wrong on one device model and problem. Passing elsewhere does not clear it."""

    blueprint: Blueprint
    source: str
    compiler: str
    fingerprint: str = ""

    @classmethod
    def of(cls, trial: Trial, toolchain: Toolchain) -> "Finding":
        return cls(trial.blueprint, toolchain.source, toolchain.compiler, trial.fingerprint)

    def covers(self, run: Finalist | Trial, toolchain: Toolchain) -> bool:
        """Whether `run` is of this very code. Torch and the timing method have no part in that."""
        same_text = self.source == toolchain.source or "" != self.fingerprint == run.fingerprint
        return same_text and self.compiler == toolchain.compiler and self.blueprint == run.blueprint


def fastest(finalists: Sequence[Finalist], captured: bool) -> Finalist | None:
    """The cheapest finalist. Near ties go to the same one whatever the order or the jitter."""
    least = min((finalist.timing.cost_us(captured) for finalist in finalists), default=0.0)
    tied = [f for f in finalists if f.timing.cost_us(captured) <= least * (1 + TIE_BAND)]
    if len(tied) == 1:
        return tied[0]
    return min(tied, key=lambda f: (f.blueprint.atomic, f.blueprint.key), default=None)


@dataclass(frozen=True, kw_only=True)
class Result:
    """The evidence for one problem on one device model and toolchain."""

    device: str
    problem: Problem
    toolchain: Toolchain
    finalists: tuple[Finalist, ...]
    vendor: Timing
    trials: int  # the size of the search that chose the finalists
    driver: str = ""
    no_vendor: bool = False  # the vendor is barred from winning
    allow_atomics: bool = False
    contended: bool = False  # something else used the device in the race, or in the search
    unpruned_us: float | None = None  # the cost of a winner that `--max-kernels` left out
    renewals: int = 0  # by `verify`, since the search
    contended_trials: int = field(default=0, metadata=SPARSE)  # no race alone makes up for these
    findings: tuple[Finding, ...] = field(default=(), metadata=SPARSE)  # under any toolchain
    undone: bool = field(default=False, metadata=SPARSE)  # its winner made a model slower

    def __post_init__(self) -> None:
        if self.unpruned_us is not None and self.unpruned_us <= 0:
            raise InputError("times must be positive")

    def heeding(self, findings: Iterable[Finding]) -> "Result":
        """With these findings too, and without the finalists that any of them covers."""
        if not (known := {*self.findings, *findings}):
            return self
        sound = (f for f in self.finalists if not any(k.covers(f, self.toolchain) for k in known))
        return replace(self.keeping(sound), findings=tuple(sorted(known, key=canonical_key)))

    def keeping(self, finalists: Iterable[Finalist]) -> "Result":
        """With nothing left of its search, a sweep repeats that."""
        kept = tuple(finalists)
        return replace(
            self, finalists=kept, trials=self.trials if kept or not self.finalists else 0
        )

    def own(self, *, captured: bool = False, deterministic: bool = False) -> Finalist | None:
        """Our best kernel, whether or not it beats the vendor."""
        atomics, known = self.allow_atomics and not deterministic, self._known_bests
        if (kind := (atomics, captured)) not in known:
            allowed = [f for f in self.finalists if atomics or not f.blueprint.atomic]
            known[kind] = fastest(allowed, captured)
        return known[kind]

    @cached_property
    def _known_bests(self) -> dict[tuple[bool, bool], Finalist | None]:
        """Listing an entry asks for its winner a dozen times."""
        return {}

    def winner(self, *, captured: bool = False, deterministic: bool = False) -> Finalist:
        """What serves: the vendor, unless ours won an undisturbed race by more than the noise.

        Outside a CUDA graph, it must also win back what our own call costs.
        """
        own = self.own(captured=captured, deterministic=deterministic)
        if own and self.serves_alone(own, captured):
            return own
        return Finalist(VENDORS[self.problem.op], self.vendor)

    @property
    def set_aside(self) -> str:
        """Why torch serves whatever the race found, if it does."""
        return "undone by tune" if self.undone else "a disturbed race" * self.contended

    @property
    def vendor_plainly_won(self) -> bool:
        own = self.own(deterministic=True)
        return own is None or self.undone or self.vendor.beats(own.timing, False)

    @property
    def keeps_our_layout(self) -> bool:
        """Torch needs a laid-out weight in another order, so short of a plain win ours serves."""
        product = self.problem.product
        return bool(product and product.is_laid_out and not self.vendor_plainly_won)

    def serves_alone(self, finalist: Finalist, captured: bool) -> bool:
        """Whether it would be the winner if no other finalist had raced."""
        if finalist.blueprint.atomic and not self.allow_atomics:
            return False
        # A user's kernel pays for our call whichever config serves.
        call_us = CALL_US if self.problem.product and not captured else 0.0
        return self.no_vendor or (
            not (self.contended or self.undone)
            and finalist.timing.beats(self.vendor, captured, call_us)
        )

    @property
    def saved_us(self) -> float:
        """By an eager call of the winner. There is no price for a vendor that is barred."""
        saved_us = self.vendor.cost_us(False) - self.winner().timing.cost_us(False)
        return math.inf if self.no_vendor else saved_us

    def timing_of(self, blueprint: Blueprint) -> Timing | None:
        """None, if it did not run in this race."""
        if blueprint.is_vendor:
            return self.vendor
        return next((f.timing for f in self.finalists if f.blueprint == blueprint), None)

    def bests(self) -> set[Finalist]:
        """Our best for each kind of call, whether or not it beats the vendor."""
        bests = (
            self.own(captured=captured, deterministic=deterministic)
            for captured in (False, True)
            for deterministic in (False, True)
        )
        return set(filter(None, bests))

    def fingerprint_of(self, blueprint: Blueprint) -> str:
        return next((f.fingerprint for f in self.finalists if f.blueprint == blueprint), "")

    def expected(self, current: Toolchain, fingerprint: Callable[[Blueprint], str]) -> Toolchain:
        """`current`, less any change of source that leaves our best kernels as they were.

        The result is fresh if that is its own toolchain. `fingerprint` answers for `current`, and
        is asked only where the sources differ. Another compiler reads the same source otherwise.
        """
        own = self.toolchain
        if own.source == current.source or own.compiler != current.compiler:
            return current
        if all(f.fingerprint and f.fingerprint == fingerprint(f.blueprint) for f in self.bests()):
            return replace(current, source=own.source)
        return current

    def toolchain_in(self, later: "Result") -> Toolchain:
        """As `expected`, by the evidence of another race of the same problem."""
        if self.problem.product:
            return self.expected(later.toolchain, later.fingerprint_of)
        return later.toolchain

    def served(self) -> set[Blueprint]:
        """Those of our blueprints that serve some kind of call."""
        winners = (
            self.winner(captured=captured, deterministic=deterministic).blueprint
            for captured in (False, True)
            for deterministic in (False, True)
        )
        if ours := {blueprint for blueprint in winners if not blueprint.is_vendor}:
            return ours
        kept = self.own(deterministic=True) if self.keeps_our_layout else None
        return {kept.blueprint} if kept else set()

    @property
    def best_us(self) -> float:
        """What an eager call costs with the winner that tuning found."""
        return self.unpruned_us or self.winner().timing.cost_us(False)
