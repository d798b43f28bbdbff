"""A Ray cluster's devices: starting an actor for each, lending them out, replacing the lost."""

import math
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubek.autotune.interfaces import (
    DeviceLostError,
    NoDeviceError,
    ProblemFailedError,
    StoppedError,
)
from cubek.autotune.workers.worker import START_TIMEOUT_S
from cubek.cluster.link import Node, RayLink
from cubek.cluster.station import GPU, RemoteDevice, Setup
from cubek.core.errors import CubekError, InputError
from cubek.core.problem import Problem
from cubek.core.toolchain import Toolchain

_ON_THE_HOST = ("cpu", "interpreter", "stand-in")
_CHOICES = ("auto", GPU, "cuda", *_ON_THE_HOST)
_PLACING_TIMEOUT_S = 60.0  # an actor that has not begun by then waits for what another job holds
_CLOSING_TIMEOUT_S = 5.0
_LOOK_S = 1.0  # between looks for new nodes, while a device is wanted
_RETRY_S = 30.0  # before a device that could not start is tried again
_SAME_RELEASE = "install the same cubek-tune and plugins on every node"

Kind = tuple[str, Toolchain]  # times from one model and toolchain may be ranked together


class Slot(NamedTuple):
    """A place for one actor."""

    node: Node
    device: str
    number: int = 0

    def __str__(self) -> str:
        what = f"GPU {self.number + 1} of {self.node.gpus}" if self.device == GPU else self.device
        return f"{what} on {self.node.name} ({self.node.id[:6]})"


def parse_device(name: str) -> str:
    if (name := name.strip().lower()) not in _CHOICES:
        raise InputError(f"with --ray, --device is one of auto, gpu, {', '.join(_ON_THE_HOST)}")
    return GPU if name == "cuda" else name


def slots_of(node: Node, device: str) -> list[Slot]:
    if device == GPU or (device == "auto" and node.gpus):
        return [Slot(node, GPU, number) for number in range(node.gpus)]
    return [Slot(node, "cpu" if device == "auto" else device)] if node.cpus else []


@dataclass(eq=False)
class Member:
    """A live actor."""

    slot: Slot
    actor: str
    device: RemoteDevice = field(init=False)

    @property
    def kind(self) -> Kind:
        return self.device.hardware.id, self.device.toolchain()


class Pool:
    def __init__(self, link: RayLink, device: str, setup: Setup, wait_s: float) -> None:
        """`wait_s` is the time allowed for a model's last device to be replaced."""
        self._link, self._device, self._setup, self._wait_s = link, device, setup, wait_s
        self.tell: Callable[[str], None] = lambda note: None
        self._changed = threading.Condition()
        self._members: dict[Slot, Member] = {}
        self._idle: list[Member] = []
        self._starting: dict[Slot, float] = {}  # since when
        self._barred: dict[Slot, float] = {}  # until when
        self._emptied: dict[Kind, float] = {}  # when it last lost a member
        self._kinds: set[Kind] | None = None  # fixed once the sweep has begun
        self._next_look = 0.0
        self._closed = False

    def start(self) -> list[Member]:
        """Every device that could be started. Each of the others gets a note."""
        if not self._recruit():
            raise InputError(
                f"the Ray cluster has no node with {'a GPU' if self._device == GPU else 'a CPU'} "
                "to offer; see `ray status`"
            )
        with self._changed:
            self._changed.wait_for(lambda: not self._starting)
            members = [self._members[slot] for slot in sorted(self._members)]
            self._kinds = {member.kind for member in members}
        if not members:
            raise CubekError("none of the cluster's devices could be used, for the reasons above")
        return members

    def objections(self, problems: Sequence[Problem]) -> dict[str, dict[Problem, str]]:
        """For each device id, the problems that it cannot run, and why."""
        found: dict[str, dict[Problem, str]] = defaultdict(dict)
        for member in list(self._members.values()):
            with suppress(DeviceLostError):  # its next borrower will replace it
                found[member.kind[0]] |= self.call(member, "objections", problems)
        return found

    def call(
        self, member: Member, method: str, *arguments: object, timeout_s: float | None = None
    ) -> Any:
        """The station keeps its own deadlines, and Ray notices a node that has gone silent."""
        try:
            request = pickle.dumps((method, arguments))
            answer = pickle.loads(self._link.call(member.actor, request, timeout_s))
            if isinstance(answer, CubekError):
                raise answer
            return answer
        except (CubekError, DeviceLostError) as error:
            if self._closed:
                raise StoppedError from None
            if isinstance(error, DeviceLostError):
                self._drop(member)
                raise DeviceLostError(f"{member.slot} was lost ({error})") from None
            if isinstance(error, NoDeviceError | ProblemFailedError):
                raise
            raise CubekError(f"{member.slot}: {error}") from None

    def borrow(self, kind: Kind) -> Member:
        """Waits for as long as one of that kind is alive, and then for `wait_s`."""
        while True:
            with self._changed:
                if self._closed:
                    raise StoppedError
                # The latest to be returned, whose worker may still hold the problem.
                if member := next((m for m in reversed(self._idle) if m.kind == kind), None):
                    self._idle.remove(member)
                    return member
                if not (look := time.monotonic() >= self._next_look):
                    self._require_hope(kind)
                    self._changed.wait(_LOOK_S)
            if look:
                self._recruit()

    def give_back(self, member: Member) -> None:
        with self._changed:
            if self._members.get(member.slot) is member:
                self._idle.append(member)
                self._changed.notify_all()

    def _require_hope(self, kind: Kind) -> None:
        if any(member.kind == kind for member in self._members.values()):
            return
        deadline = self._emptied[kind] + self._wait_s
        if time.monotonic() < deadline:
            self.tell(f"no {kind[0]} is left; waiting up to {self._wait_s:g} s for one to join")
        elif not any(since <= deadline for since in self._starting.values()):
            raise NoDeviceError(
                f"the cluster lost its last {kind[0]}, and none joined within {self._wait_s:g} s"
            )

    def _drop(self, member: Member) -> None:
        self._link.kill(member.actor)  # it may be only out of reach
        with self._changed:
            if self._members.get(member.slot) is member:
                del self._members[member.slot]
                self._idle = [each for each in self._idle if each is not member]
                self._emptied[member.kind] = time.monotonic()
                self._next_look = 0.0
                self._changed.notify_all()

    def _recruit(self) -> bool:
        """Begin starting an actor in every empty slot. Returns whether there is any slot."""
        now = time.monotonic()
        self._next_look = now + _LOOK_S
        try:
            slots = [slot for node in self._link.nodes() for slot in slots_of(node, self._device)]
        except NoDeviceError:
            if self._closed:
                raise StoppedError from None
            raise
        with self._changed:
            for slot in slots:
                taken = slot in self._members or slot in self._starting
                if not taken and self._barred.get(slot, now) <= now:
                    self._starting[slot] = now
                    threading.Thread(target=self._enlist, args=(slot,), daemon=True).start()
        return bool(slots)

    def _enlist(self, slot: Slot) -> None:
        member = None
        try:
            member = self._launch(slot)
        except (CubekError, DeviceLostError, StoppedError) as error:
            self._barred[slot] = max(self._barred.get(slot, 0.0), time.monotonic() + _RETRY_S)
            if not self._closed:
                named = str(error) if str(error).startswith(str(slot)) else f"{slot}: {error}"
                self.tell(f"left out: {named}")
        finally:
            with self._changed:
                del self._starting[slot]
                if member:
                    self._members[slot] = member
                    self._idle.append(member)
                self._changed.notify_all()

    def _launch(self, slot: Slot) -> Member:
        # A CPU is timed with all its cores, so Ray must give none of them to other work.
        cpus, gpus = (0, 1) if slot.device == GPU else (slot.node.cpus, 0)
        member = Member(slot, self._link.launch(slot.node, cpus, gpus))
        late = f"Ray could not place it within {_PLACING_TIMEOUT_S:g} s; another job may hold it"
        try:
            self.call(member, "ping", timeout_s=_PLACING_TIMEOUT_S)
            late = f"it did not start within {START_TIMEOUT_S} s"
            opening = slot.device, slot.node.gpus if gpus else 1, self._setup
            member.device = self.call(member, "open", *opening, timeout_s=START_TIMEOUT_S)
            if misfit := self._misfit(member):
                self._barred[slot] = math.inf
                self._dismiss(member)
                raise CubekError(misfit)
        except Exception as error:
            self._link.kill(member.actor)
            if isinstance(error, TimeoutError):
                raise CubekError(late) from None
            if isinstance(error, CubekError | DeviceLostError | StoppedError):
                raise
            raise CubekError(f"its answer cannot be read ({error}); {_SAME_RELEASE}") from None
        return member

    def _misfit(self, member: Member) -> str | None:
        if not member.device.has_our_kernels():
            return f"its kernels are not this machine's; {_SAME_RELEASE}"
        if self._kinds is not None and member.kind not in self._kinds:
            return "the sweep began with no device of that model and toolchain"
        return None

    def _dismiss(self, member: Member) -> None:
        with suppress(CubekError, DeviceLostError, StoppedError, TimeoutError):
            self.call(member, "close", timeout_s=_CLOSING_TIMEOUT_S)

    def close(self) -> None:
        """Stop every actor. Safe from any thread, and more than once."""
        with self._changed:
            if self._closed:
                return
            self._closed, members = True, list(self._members.values())
            self._changed.notify_all()
        with closing(self._link), ThreadPoolExecutor(len(members) or 1) as threads:
            threads.map(self._dismiss, members)
