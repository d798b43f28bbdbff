"""Turning a candidate away once it is compiled, where timing it would teach nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from cubek.core.blueprint import Blueprint
from cubek.core.trial import State, Trial
from cubek.kernels.launch import Built

MAX_SPILL_BYTES = 256  # a thread's; less may be values that the main loop never touches

_SPILLS = "it spills "
_SERIALIZED = "the assembler serializes its wgmma instructions"


def was_screened(trial: Trial) -> bool:
    """Whether it was turned away for being slow, and so might yet run."""
    return trial.state == State.REFUSED and trial.detail.startswith((_SPILLS, _SERIALIZED))


class Screen:
    """For one problem. `trials` is the search's own record, read as it grows."""

    def __init__(
        self,
        trials: Mapping[Blueprint, Trial],
        identify: Callable[[Sequence[Blueprint]], Iterable[str]],
    ) -> None:
        self._trials, self._identify = trials, identify
        self._sharing: dict[str, dict[Blueprint, None]] = defaultdict(dict)  # by identity
        # An earlier sweep timed these, and left them in the compiler's cache.
        self._earlier = [each for each, trial in trials.items() if trial.state == State.OK]
        self.reprieved: set[Blueprint] = set()

    def __call__(self, blueprint: Blueprint, built: Built) -> Trial | None:
        """The trial that stands in for timing `blueprint`; None where it should be timed."""
        self._sharing[built.identity][blueprint] = None
        if blueprint in self._trials and self._trials[blueprint].contended:
            return None  # it has been let through once, and is no duplicate of itself
        if built.identity and (twin := self._timed_twin(built.identity)):
            return Trial(blueprint, State.DUPLICATE, f"the same machine code as {twin}")
        if built.spill_bytes > MAX_SPILL_BYTES and blueprint not in self.reprieved:
            reason = f"{built.spill_bytes:,} bytes of registers; the limit is {MAX_SPILL_BYTES}"
            return Trial(blueprint, State.REFUSED, _SPILLS + reason)
        if built.serialized and blueprint not in self.reprieved:
            return Trial(blueprint, State.REFUSED, _SERIALIZED)
        return None

    def _timed_twin(self, identity: str) -> Blueprint | None:
        if earlier := self._earlier:
            for blueprint, its in zip(earlier, self._identify(earlier), strict=True):
                self._sharing[its][blueprint] = None
            self._earlier = []
        tried = (self._trials.get(each) for each in self._sharing[identity])
        return next((t.blueprint for t in tried if t and t.state == State.OK), None)
