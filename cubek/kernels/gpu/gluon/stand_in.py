"""A stand-in for Gluon, which Triton's interpreter does not run.

A kernel's own Python runs with `gl` and `hw` swapped for the models here; arithmetic and global
memory stay with the interpreter. Layouts are ignored, apart from which cube of a cluster holds
what. Ordering is not: nothing asynchronous happens until it is waited for.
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

from cubek.kernels.gpu.gluon import primitives
from cubek.kernels.gpu.hazards import Buffer, Knowledge, Signal, Stamp, forbid, learn
from cubek.kernels.gpu.jit.epilogue import column_halves
from cubek.kernels.gpu.triton_private import JITFunction

_JUNK = 12345  # what tensor memory holds before it is written


@dataclass(eq=False)
class _Partition:
    """Planes that run one function, and what they have in flight."""

    planes: int
    known: Knowledge = field(default_factory=dict)
    barriers: int = 0
    copies: list[tuple[Buffer, Any]] = field(default_factory=list)
    groups: deque[list[tuple[Buffer, Any]]] = field(default_factory=deque)
    products: deque[tuple[Buffer, ...]] = field(default_factory=deque)
    stores: deque[tuple[Buffer, Callable[[], None]]] = field(default_factory=deque)
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    @property
    def stamp(self) -> Stamp:
        """Even its own threads know of an access only after the next barrier."""
        return self, self.barriers + 1

    def barrier(self) -> None:
        self.barriers += 1
        self.known[self, False] = self.barriers

    def has_read(self, buffer: Buffer) -> None:
        buffer.reads[self] = self.barriers + 1


@dataclass(frozen=True)
class _View:
    cube: "Cube"
    buffer: Buffer
    shape: Sequence[int]
    transposed: bool = False
    start: int = 0  # of a strip of columns

    def reshape(self, shape: Sequence[int]) -> "_View":
        return _View(self.cube, self.buffer, shape)

    def permute(self, order: Sequence[int]) -> "_View":
        return _View(self.cube, self.buffer, self.shape[::-1], not self.transposed)

    def slice(self, start: int, length: int) -> "_View":
        return _View(self.cube, self.buffer, (self.shape[0], length), start=start)

    def contents(self, far: bool = False) -> Any:
        self.buffer.begin_read(self.cube.running.known, far)
        tile, stored = self.buffer.value, self.shape[::-1] if self.transposed else self.shape
        start = self.start
        while prod(tile.shape) > prod(stored):
            half, (left, right) = tile.shape[1] // 2, column_halves(tile)
            tile, start = (left, start) if start < half else (right, start - half)
        tile = tl.reshape(tile, tuple(stored))
        return tl.trans(tile) if self.transposed else tile

    def load(self, layout: object) -> Any:
        self.cube.running.has_read(self.buffer)
        self.buffer.read_unfenced = True
        return self.contents()

    def store(self, value: Any) -> None:
        self.buffer.begin_write(self.cube.running.known)
        self.buffer.value, self.buffer.written = value, self.cube.running.stamp
        self.buffer.written_unfenced = True


def _buffers_of(*tiles: Any) -> tuple[Buffer, ...]:
    """One in registers has none."""
    return tuple(tile.buffer for tile in tiles if isinstance(tile, _View))


@dataclass(frozen=True)
class _Slots:
    shape: Sequence[int]
    slots: Sequence[Any]

    def index(self, slot: Any) -> Any:
        return self.slots[slot]


class Cube:
    """The memory and partitions of the running cube or cluster. Its methods are `hw`'s."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._buffers: list[Buffer] = []
        self._partitions = deque([_Partition(planes=0)])  # the first one is running
        self._idle_turns = 0
        self._events = 0  # asynchronous ones, which stamp what they touch
        self._issued: deque[tuple[Buffer, ...]] = deque()  # to tensor memory: sums, then factors
        self._commits: deque[tuple[Signal, Callable[[], None]]] = deque()
        self._is_set_up = True  # in the other cube too
        self._reaches_far = False  # since the last barrier of the cluster

    def finish(self) -> None:
        forbid(
            any(buffer.arriving or buffer.in_use for buffer in self._buffers),
            "missing wait: a cube ends with work in flight",
        )

    @property
    def running(self) -> _Partition:
        return self._partitions[0]

    def _event(self, unit: object) -> tuple[Stamp, Knowledge]:
        self._events += 1
        return (unit, self._events), {(unit, False): self._events}

    def _reach(self, far: bool) -> None:
        forbid(far and not self._is_set_up, "missing barrier: the other cube may not be set up yet")
        self._reaches_far |= far

    def _allocate(self, shape: Sequence[int], is_halved: bool, value: Any = None) -> _Slots:
        buffers = [Buffer(shape[1:], is_halved, value) for _ in range(shape[0])]
        self._buffers += buffers
        return _Slots(shape, [_View(self, buffer, shape[1:]) for buffer in buffers])

    def allocate_shared_memory(self, dtype: Any, shape: Sequence[int], layout: Any) -> _Slots:
        is_split = any(map(any, layout.cga_layout))
        if dtype != gl.int64:
            return self._allocate(shape, is_split)
        is_joint = bool(layout.cga_layout) and not is_split
        return _Slots(shape, [Signal(is_joint) for _ in range(shape[0])])

    def allocate_tensor_memory(self, dtype: Any, shape: Sequence[int], layout: Any) -> _Slots:
        return self._allocate(shape, layout.two_ctas, tl.full(tuple(shape[1:]), _JUNK, dtype))

    def barrier(self) -> None:
        self.running.barrier()

    def cluster_barrier(self) -> None:
        self._is_set_up, self._reaches_far = True, False

    def fence(self) -> None:
        for buffer in self._buffers:
            buffer.written_unfenced = buffer.read_unfenced = False

    def copy(self, view: _View, pointers: Any, mask: Any) -> None:
        view.buffer.begin_write(self.running.known)
        view.buffer.arriving += 1
        self.running.copies.append((view.buffer, tl.load(pointers, mask, 0.0)))

    def _take_copies(self) -> list[tuple[Buffer, Any]]:
        copies, self.running.copies = self.running.copies, []
        return copies

    def _land(self, copies: list[tuple[Buffer, Any]], stamp: Stamp) -> None:
        for buffer, value in copies:
            buffer.value, buffer.written, buffer.written_unfenced = value, stamp, True
            buffer.arriving -= 1

    def commit_copies(self) -> None:
        self.running.groups.append(self._take_copies())

    def wait_for_copies(self, in_flight: int) -> None:
        while len(self.running.groups) > in_flight:
            self._land(self.running.groups.popleft(), self.running.stamp)

    def arrive_after_copies(self, signal: Signal, increment_count: bool) -> None:
        copies, threads = self._take_copies(), 32 * self.running.planes

        def land() -> None:
            stamp, news = self._event(signal)
            self._land(copies, stamp)
            signal.count(news, arrivals=0 if increment_count else threads)

        signal.on_the_way.append(land)

    def copy_box(
        self,
        descriptor: Any,
        corner: list[Any],
        signal: Signal,
        view: _View,
        pred: Any,
        multicast: bool = False,
    ) -> None:
        if not pred:
            return
        buffer, value = view.buffer, descriptor.load(corner)
        self._reach(multicast or signal.is_joint)
        buffer.begin_write(self.running.known, far=multicast)
        forbid(buffer.read_unfenced, "missing fence: TMA refills a buffer that threads have read")
        buffer.arriving += 1
        size = prod(buffer.shape) * value.dtype.primitive_bitwidth // 8 // (1 + buffer.is_halved)

        def land() -> None:
            buffer.value, (buffer.written, news) = value, self._event(buffer)
            buffer.arriving -= 1
            signal.count(news, owed_bytes=-size)

        signal.on_the_way.append(land)

    def store_box(self, descriptor: Any, corner: list[Any], view: _View) -> None:
        value = view.contents()
        forbid(view.buffer.written_unfenced, "missing fence: TMA reads what threads wrote")
        view.buffer.in_use += 1
        self.running.stores.append((view.buffer, lambda: descriptor.store(corner, value)))

    def wait_for_stores(self, in_flight: int) -> None:
        while len(self.running.stores) > in_flight:
            buffer, store = self.running.stores.popleft()
            store()
            buffer.in_use -= 1
            self.running.has_read(buffer)

    def init_signal(self, signal: Signal, arrivals: int) -> None:
        signal.arrivals, self._is_set_up = arrivals, False

    def retire_signal(self, signal: Signal) -> None:
        forbid(signal.on_the_way, "missing wait: a signal is retired with a copy on its way")
        forbid(self._reaches_far, "missing barrier: the other cube may still use a retired signal")

    def expect(self, signal: Signal, size: int, pred: Any) -> None:
        if pred:
            signal.count({}, arrivals=1, owed_bytes=size)

    def arrive(self, signal: Signal, pred: Any) -> None:
        self.barrier()
        if pred:
            self._reach(signal.is_joint)
            signal.count(self.running.known, arrivals=1)

    def wait(self, signal: Signal, phase: Any) -> None:
        """Return once the phase of this parity is over."""
        while signal.phase % 2 == int(phase):
            if signal.on_the_way:
                signal.on_the_way.popleft()()
                continue
            self._idle_turns += 1
            forbid(self._idle_turns > len(self._partitions), "deadlock: every partition is waiting")
            waiting = self.running
            self._partitions.rotate(-1)
            self.running.turn.release()
            waiting.turn.acquire()
        self._idle_turns = 0
        learn(self.running.known, signal.told)

    def opaque_zero(self) -> int:
        return 0

    def opaque_sum(self, first: Any, second: Any) -> Any:
        return first + second

    def index_vectors(self, rows: int, cols: int, layout: object = None) -> tuple[Any, Any]:
        return tl.arange(0, rows)[:, None], tl.arange(0, cols)[None, :]

    def own_indices(self, values: Any) -> tuple[Any, Any]:
        return self.index_vectors(*values.shape)

    def mma(self, lhs: Any, rhs: Any, sums: Any) -> Any:
        return tl.dot(lhs, rhs, sums, out_dtype=sums.dtype)

    def _start_mma(self, lhs: Any, rhs: _View, sums: Any, use_acc: Any, far: bool) -> Any:
        tiles = lhs.contents(far) if isinstance(lhs, _View) else lhs, rhs.contents(far)
        for buffer in _buffers_of(lhs, rhs):
            forbid(buffer.written_unfenced, "missing fence: wgmma reads what threads wrote")
            buffer.in_use += 1
        return self.mma(*tiles, sums if use_acc else tl.full(sums.shape, 0, sums.dtype))

    def start_group_mma(
        self, lhs: Any, rhs: _View, sums: Any, use_acc: bool, is_async: bool
    ) -> list[Any]:
        """The result is boxed, so that it cannot be used before it has been waited for."""
        self.running.products.append(_buffers_of(lhs, rhs))
        return [self._start_mma(lhs, rhs, sums, use_acc, far=False)]

    def wait_for_group_mma(self, in_flight: int, deps: list[Any]) -> Any:
        while len(self.running.products) > in_flight:
            for buffer in self.running.products.popleft():
                buffer.in_use -= 1
                self.running.has_read(buffer)
        return deps[0][0] if isinstance(deps[0], list) else deps[0]

    def start_tensor_mma(
        self, lhs: _View, rhs: _View, into: _View, use_acc: Any, mbarriers: list[Signal]
    ) -> None:
        sums = into.buffer
        if not sums.arriving:  # those of one thread run in order
            sums.begin_write(self.running.known, far=sums.is_halved)
        sums.value = self._start_mma(lhs, rhs, sums.value, use_acc, far=sums.is_halved)
        sums.arriving += 1
        self._issued.append((sums, lhs.buffer, rhs.buffer))
        for signal in mbarriers:
            self.arrive_after_mma(signal)

    def arrive_after_mma(self, signal: Signal) -> None:
        issued, self._issued = self._issued, deque()

        def land() -> None:
            while (earlier := self._commits.popleft())[1] is not land:  # they end in order
                self._commits.appendleft(earlier)
                earlier[0].on_the_way.popleft()()
            stamp, news = self._event(self)
            for sums, *tiles in issued:
                sums.arriving, sums.written = sums.arriving - 1, stamp
                for tile in tiles:
                    tile.in_use, tile.reads[self] = tile.in_use - 1, stamp[1]
            signal.count(news, arrivals=1)

        self._commits.append((signal, land))
        signal.on_the_way.append(land)

    def convert_layout(self, value: Any, layout: object) -> Any:
        forbid(self.running.products, "missing wait: sums are written while wgmma runs")
        return value

    def warp_specialize(self, calls: list[Any], planes: list[int], registers: list[int]) -> None:
        """Partitions are threads that run one at a time, each until it has to wait."""
        home, errors = self.running, []
        partitions = [_Partition(count, dict(home.known)) for count in (0, *planes)]

        def run(partition: _Partition, function: Any, arguments: Any) -> None:
            partition.turn.acquire()
            try:
                function(*arguments)
            except Exception as error:
                errors.append(error)
            self._partitions.popleft()
            self._idle_turns = 0
            (self.running if self._partitions else home).turn.release()

        self._partitions = deque(partitions)
        for partition, call in zip(partitions, calls, strict=True):
            threading.Thread(target=run, args=(partition, *call), daemon=True).start()
        partitions[0].turn.release()
        home.turn.acquire()
        self._partitions = deque([home])
        if errors:
            raise errors[0]


class _Language:
    """`gl`: tensors are the interpreter's, shared memory is the cube's, and the rest is real."""

    static_range = range

    def __init__(self, cube: Cube) -> None:
        self.allocate_shared_memory = cube.allocate_shared_memory
        self.warp_specialize = cube.warp_specialize
        self.convert_layout = cube.convert_layout
        self.load, self.permute = tl.load, tl.permute

    def zeros(self, shape: list[int], dtype: Any, layout: object) -> Any:
        return tl.full(shape, 0, dtype)

    def arange(self, start: int, end: int, layout: object) -> Any:
        return tl.arange(start, end)

    def __getattr__(self, name: str) -> Any:
        return getattr(gl, name)


def cube_runner(kernel: Any) -> Callable[..., None]:
    """The kernel's own code, and that of the Gluon functions that it calls, running one cube."""
    cube = Cube()
    swaps = {id(gl): _Language(cube), id(primitives): cube}
    scopes: dict[str, dict[str, Any]] = {}

    def bound(function: Any) -> Callable[..., None]:
        if function.__module__ not in scopes:
            scope = scopes[function.__module__] = {}
            for name, value in function.__globals__.items():
                is_gluon = isinstance(value, JITFunction) and value.is_gluon()
                scope[name] = bound(value.fn) if is_gluon else swaps.get(id(value), value)
        return types.FunctionType(function.__code__, scopes[function.__module__])

    def run(*values: Any) -> None:
        cube.reset()
        body(*values)
        cube.finish()

    body = bound(kernel.fn)
    return run
