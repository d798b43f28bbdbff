"""A stand-in for Gluon, which Triton's interpreter does not run.

A kernel's own Python runs with `gl` and `hw` swapped for the models here; arithmetic and global
memory stay with the interpreter. Layouts are ignored. Ordering is not: nothing asynchronous
happens until it is waited for, and each buffer knows which barrier or fence it is still owed.
"""

import threading
import types
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.runtime import JITFunction

from cubek.kernels.gpu.gluon import primitives


class HazardError(RuntimeError):
    """What would be a race, or a hang, on a card."""


def _forbid(found: object, hazard: str) -> None:
    if found:
        raise HazardError(hazard)


@dataclass(eq=False)
class _Buffer:
    shape: Sequence[int]
    value: Any = None
    arriving: bool = False  # an asynchronous copy is on its way
    multiplying: int = 0  # running group instructions that read it
    # Since the last barrier, or fence:
    written: bool = False
    read: bool = False
    written_unfenced: bool = False
    read_unfenced: bool = False

    def begin_write(self) -> None:
        _forbid(self.arriving, "missing wait: a buffer is refilled before its last copy arrived")
        _forbid(self.multiplying, "missing wait: a buffer is refilled under a running wgmma")
        _forbid(self.read, "missing barrier: a buffer is refilled while others may be reading it")

    def begin_read(self) -> Any:
        _forbid(self.arriving, "missing wait: a buffer is read before its copy arrived")
        _forbid(self.value is None, "missing wait: a buffer is read before anything was put in it")
        _forbid(self.written, "missing barrier: a buffer is read while others may be writing it")
        return self.value


@dataclass(frozen=True)
class _View:
    buffer: _Buffer
    shape: Sequence[int]
    transposed: bool = False

    def reshape(self, shape: Sequence[int]) -> "_View":
        return _View(self.buffer, shape)

    def permute(self, order: Sequence[int]) -> "_View":
        return _View(self.buffer, self.shape[::-1], not self.transposed)

    def contents(self) -> Any:
        stored = self.shape[::-1] if self.transposed else self.shape
        tile = tl.reshape(self.buffer.begin_read(), tuple(stored))
        return tl.trans(tile) if self.transposed else tile

    def load(self, layout: object) -> Any:
        self.buffer.read = self.buffer.read_unfenced = True
        return self.contents()

    def store(self, value: Any) -> None:
        self.buffer.begin_write()
        self.buffer.value = value
        self.buffer.written = self.buffer.written_unfenced = True


@dataclass
class _Signal:
    """An mbarrier. Its phase ends when all have arrived and the bytes expected have come."""

    arrivals: int = 0
    arrived: int = 0
    owed_bytes: int = 0
    phase: int = 0
    on_the_way: list[Callable[[], None]] = field(default_factory=list)

    def count(self, arrivals: int = 0, owed_bytes: int = 0) -> None:
        self.arrived += arrivals
        self.owed_bytes += owed_bytes
        _forbid(self.arrived > self.arrivals, "more arrivals than a signal was set up for")
        if self.arrived == self.arrivals and self.owed_bytes == 0:
            self.arrived, self.phase = 0, self.phase + 1


@dataclass(frozen=True)
class _Slots:
    shape: Sequence[int]
    slots: Sequence[Any]

    def index(self, slot: Any) -> Any:
        return self.slots[slot]


@dataclass
class _Partition:
    """Planes that run one function, and what they have in flight."""

    planes: int
    copies: list[tuple[_Buffer, Any]] = field(default_factory=list)
    groups: deque[list[tuple[_Buffer, Any]]] = field(default_factory=deque)
    products: deque[tuple[_Buffer, ...]] = field(default_factory=deque)
    multiplies: bool = True
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class Cube:
    """The shared memory and partitions of the cube that is running. Its methods are `hw`'s."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._buffers: list[_Buffer] = []
        self._partitions = deque([_Partition(planes=0)])  # the first one is running
        self._idle_turns = 0

    def finish(self) -> None:
        _forbid(
            any(buffer.arriving or buffer.multiplying for buffer in self._buffers),
            "missing wait: a cube ends with work in flight",
        )

    def allocate_shared_memory(self, dtype: Any, shape: Sequence[int], layout: object) -> _Slots:
        if dtype == gl.int64:
            return _Slots(shape, [_Signal() for _ in range(shape[0])])
        buffers = [_Buffer(shape[1:]) for _ in range(shape[0])]
        self._buffers += buffers
        return _Slots(shape, [_View(buffer, shape[1:]) for buffer in buffers])

    def barrier(self) -> None:
        if self._partitions[0].multiplies:
            for buffer in self._buffers:
                buffer.written = buffer.read = False

    def fence(self) -> None:
        for buffer in self._buffers:
            buffer.written_unfenced = buffer.read_unfenced = False

    def copy(self, view: _View, pointers: Any, mask: Any) -> None:
        view.buffer.begin_write()
        view.buffer.arriving = True
        self._partitions[0].copies.append((view.buffer, tl.load(pointers, mask, 0.0)))

    def _take_copies(self) -> list[tuple[_Buffer, Any]]:
        partition = self._partitions[0]
        copies, partition.copies = partition.copies, []
        return copies

    def commit_copies(self) -> None:
        self._partitions[0].groups.append(self._take_copies())

    def wait_for_copies(self, in_flight: int) -> None:
        groups = self._partitions[0].groups
        while len(groups) > in_flight:
            for buffer, value in groups.popleft():
                # A thread has waited for its own copies only.
                buffer.value, buffer.arriving = value, False
                buffer.written = buffer.written_unfenced = True

    def arrive_after_copies(self, signal: _Signal, increment_count: bool) -> None:
        copies, threads = self._take_copies(), 32 * self._partitions[0].planes

        def land() -> None:
            for buffer, value in copies:
                buffer.value, buffer.arriving, buffer.written_unfenced = value, False, True
            signal.count(arrivals=0 if increment_count else threads)

        signal.on_the_way.append(land)

    def copy_box(
        self, descriptor: Any, corner: list[Any], signal: _Signal, view: _View, pred: Any
    ) -> None:
        if not pred:
            return
        buffer, value = view.buffer, descriptor.load(corner)
        buffer.begin_write()
        _forbid(buffer.read_unfenced, "missing fence: TMA refills a buffer that threads have read")
        buffer.arriving = True

        def land() -> None:
            buffer.value, buffer.arriving = value, False
            signal.count(owed_bytes=-prod(buffer.shape) * value.dtype.primitive_bitwidth // 8)

        signal.on_the_way.append(land)

    def init_signal(self, signal: _Signal, arrivals: int) -> None:
        signal.arrivals = arrivals

    def retire_signal(self, signal: _Signal) -> None:
        _forbid(signal.on_the_way, "missing wait: a signal is retired with a copy on its way")

    def expect(self, signal: _Signal, size: int, pred: Any) -> None:
        if pred:
            signal.count(arrivals=1, owed_bytes=size)

    def arrive(self, signal: _Signal, pred: Any) -> None:
        if pred:
            signal.count(arrivals=1)

    def wait(self, signal: _Signal, phase: Any) -> None:
        """Return once the phase of this parity is over."""
        while signal.phase % 2 == int(phase):
            if signal.on_the_way:
                signal.on_the_way.pop(0)()
                continue
            self._idle_turns += 1
            _forbid(
                self._idle_turns > len(self._partitions), "deadlock: every partition is waiting"
            )
            waiting = self._partitions[0]
            self._partitions.rotate(-1)
            self._partitions[0].turn.release()
            waiting.turn.acquire()
        self._idle_turns = 0

    def opaque_zero(self) -> int:
        return 0

    def opaque_sum(self, first: Any, second: Any) -> Any:
        return first + second

    def mma(self, lhs: Any, rhs: Any, sums: Any) -> Any:
        return tl.dot(lhs, rhs, sums)

    def start_group_mma(self, lhs: _View, rhs: _View, sums: Any, is_async: bool) -> list[Any]:
        """The result is boxed, so that it cannot be used before it has been waited for."""
        for view in (lhs, rhs):
            view.buffer.begin_read()
            _forbid(view.buffer.written_unfenced, "missing fence: wgmma reads what threads wrote")
            view.buffer.multiplying += 1
        self._partitions[0].products.append((lhs.buffer, rhs.buffer))
        return [tl.dot(lhs.contents(), rhs.contents(), sums)]

    def wait_for_group_mma(self, in_flight: int, deps: list[Any]) -> Any:
        products = self._partitions[0].products
        while len(products) > in_flight:
            for buffer in products.popleft():
                buffer.multiplying -= 1
                buffer.read = True  # another group of planes may still be at it
        return deps[0][0] if isinstance(deps[0], list) else deps[0]

    def convert_layout(self, value: Any, layout: object) -> Any:
        _forbid(self._partitions[0].products, "missing wait: sums are written while wgmma runs")
        return value

    def warp_specialize(self, calls: list[Any], planes: list[int], registers: list[int]) -> None:
        """Partitions are threads that run one at a time, each until it has to wait."""
        home, errors = self._partitions[0], []
        partitions = [_Partition(0), *(_Partition(count, multiplies=False) for count in planes)]

        def run(partition: _Partition, function: Any, arguments: Any) -> None:
            partition.turn.acquire()
            try:
                function(*arguments)
            except Exception as error:
                errors.append(error)
            self._partitions.popleft()
            (self._partitions[0] if self._partitions else home).turn.release()

        self._partitions = deque(partitions)
        for partition, call in zip(partitions, calls, strict=True):
            threading.Thread(target=run, args=(partition, *call), daemon=True).start()
        partitions[0].turn.release()
        home.turn.acquire()
        self._partitions = deque([home])
        if errors:
            raise errors[0]

    SignalLayout = object


class _Language:
    """`gl`: tensors are the interpreter's, shared memory is the cube's, and the rest is real."""

    static_range = range

    def __init__(self, cube: Cube) -> None:
        self.allocate_shared_memory = cube.allocate_shared_memory
        self.warp_specialize = cube.warp_specialize
        self.convert_layout = cube.convert_layout

    def arange(self, start: int, end: int, layout: object) -> Any:
        return tl.arange(start, end)

    def zeros(self, shape: list[int], dtype: Any, layout: object) -> Any:
        return tl.full(shape, 0, dtype)

    def load(self, pointers: Any, mask: Any, other: float) -> Any:
        return tl.load(pointers, mask, other)

    def __getattr__(self, name: str) -> Any:
        return getattr(gl, name)


def rebind(kernel: Any, cube: Cube) -> Callable[..., None]:
    """The kernel's own code, and that of the Gluon functions that it calls, running on `cube`."""
    swaps = {id(gl): _Language(cube), id(primitives): cube}
    scopes: dict[str, dict[str, Any]] = {}

    def bound(function: Any) -> Callable[..., None]:
        if function.__module__ not in scopes:
            scope = scopes[function.__module__] = {}
            for name, value in function.__globals__.items():
                is_gluon = isinstance(value, JITFunction) and value.is_gluon()
                scope[name] = bound(value.fn) if is_gluon else swaps.get(id(value), value)
        return types.FunctionType(function.__code__, scopes[function.__module__])

    return bound(kernel.fn)
