"""Putting our launches in Inductor's graph, wherever the table says that they win."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from cubek.core.blueprint import VENDORS
from cubek.core.errors import InputError, Refusal
from cubek.core.operand import Geometry
from cubek.core.operation import parts
from cubek.core.problem import GemmProblem
from cubek.kernels import inductor_private
from cubek.kernels.device import Device
from cubek.kernels.inductor_private import hint, is_open
from cubek.runtime.compile import sites
from cubek.runtime.compile.nodes import (
    Context,
    Lowering,
    Reading,
    operator_of,
    strides_in_order,
    value,
)
from cubek.runtime.dispatch import serving
from cubek.runtime.dispatch.coverage import Sketch, may_win
from cubek.runtime.dispatch.planner import Planner, is_disabled
from cubek.runtime.dispatch.tally import Outcome
from cubek.runtime.intercept import recorder

_LOWERINGS: list[Lowering] = parts("lowering")
_READERS = {target: read for each in _LOWERINGS for target, read in each.READERS.items()}


class _Question(NamedTuple):
    """Whether a node is to be ours."""

    place: torch.device
    problem: GemmProblem  # of the call that is being compiled
    geometry: Geometry
    sketch: Sketch | None  # of all its calls, where their sizes vary

    def loss(self, planner: Planner) -> Outcome | None:
        """None if it is. This builds and checks its kernel, which a CUDA graph's capture cannot."""
        device = planner.device(torch.empty(0, device=self.place))
        assert isinstance(device, Device)
        plan = planner.choose(device, self.problem, self.geometry, None, guesses=False)
        if plan.is_next_best:
            plan = replace(plan, blueprint=VENDORS[self.problem.op])
        is_won = plan.is_ours
        if not (is_won or plan.stale or plan.obstacle):
            if self.sketch:
                is_won = may_win(planner, self.sketch, self.place.type)
            elif device.hardware.kind == "gpu":
                in_a_graph = planner.table.lookup(self.problem, device.hardware.id, captured=True)
                is_won = not in_a_graph.blueprint.is_vendor
        return None if is_won else plan.outcome


@dataclass
class Decisions:
    """What the graphs of one frame, forward and backward, have taken from the table."""

    is_captured: bool = field(default_factory=recorder.is_capturing)
    losses: dict[_Question, Outcome | None] = field(default_factory=dict)
    planner: Any = field(default_factory=lambda: ref(serving.current.planner))

    def wins(self, question: _Question) -> bool:
        """A capture must see every call, so all are ours while it lasts."""
        if question not in self.losses:
            planner = serving.current.planner
            self.losses[question] = None if self.is_captured else question.loss(planner)
        return not self.losses[question]

    def hold(self) -> bool:
        """Whether compiling again would give the same graphs. Each call of the frame asks."""
        if bool(recorder.writers) != self.is_captured:
            return not self.losses
        if (planner := serving.current.planner) is not self.planner() and not self.is_captured:
            with inductor_private.on_real_tensors():
                losses = {each: each.loss(planner) for each in list(self.losses)}
            if any(bool(loss) != bool(self.losses[each]) for each, loss in losses.items()):
                return False
            self.losses, self.planner = losses, ref(planner)
        return True

    def counter(self, lost: Sequence[_Question]) -> Callable[[], None]:
        """It counts all of a graph's nodes that stay Inductor's, with one addition."""

        def count() -> None:
            state = serving.current
            if not (tally := state.launches.get(count)):
                outcomes = filter(None, map(self.losses.get, lost))
                tally = state.remember(count, state.planner.ledger.tally(*outcomes))
            tally.calls += 1

        return count


def _example(fake: Any, strides: Any, growth: int) -> Tensor:
    """With no memory, and each open size `growth` times what it is in this call."""
    sizes: Any = [hint(size) for size in fake.shape]
    strides = [hint(each) for each in (fake.stride() if strides is None else strides)]
    if None in (*sizes, *strides):
        raise InputError("a size depends on the data")
    if growth > 1:
        sizes = [
            each * growth ** is_open(size) for each, size in zip(sizes, fake.shape, strict=True)
        ]
        strides = strides_in_order(sizes, sorted(range(len(sizes)), key=lambda at: -strides[at]))
    return torch.empty_strided(sizes, strides, dtype=fake.dtype, device="meta")


def _values(operands: Sequence[Node | None]) -> list[Any]:
    return [each and value(each) for each in operands]


def _question(reading: Reading, device: Device) -> _Question:
    call, fakes = reading.call, _values(reading.operands)
    result = value(reading.like or reading.nodes[0])

    def described(growth: int) -> tuple[GemmProblem, Geometry]:
        out, *operands = (
            None if each is None else _example(each, call.strides(place, each.shape), growth)
            for place, each in enumerate((result, *fakes), -1)
        )
        assert out is not None
        return sites.describe(call, device, operands, out)

    (problem, geometry), (grown, _) = described(1), described(2)
    extents = (a * (a == b) for a, b in zip(problem.extents, grown.extents, strict=True))
    sketch = Sketch.of(problem.op, *extents, family=problem.family)
    return _Question(fakes[0].device, problem, geometry, None if all(sketch.extents) else sketch)


def _replace(module: GraphModule, reading: Reading, on_gpu: bool, moved: dict[Any, Node]) -> None:
    graph, last = module.graph, reading.nodes[-1]
    operands = [moved.get(each, each) for each in reading.operands]
    name = sites.name_of(reading.call, _values(operands), on_gpu)
    with inductor_private.on_real_tensors():
        constants = reading.constants()
    with graph.inserting_before(last):
        for place, tensor in constants.items():
            held = f"cubek_{last.name}_{place}"
            module.register_buffer(held, inductor_private.as_frozen(tensor))
            operands[place] = graph.get_attr(held)
        site = graph.call_function(
            sites.SITE, (operands, moved.get(reading.like, reading.like), name)
        )
        results = reading.results(site) if reading.results else {last: site}
    for old, new in results.items():
        new.meta.update(old.meta)
        old.replace_all_uses_with(new)
    moved.update(results)


def _readings(module: GraphModule, context: Context) -> Iterator[tuple[Reading, Device, _Question]]:
    for node in module.graph.nodes:
        read = _READERS.get(operator_of(node))
        for reading in read(node, context) if read and node not in context.claimed else ():
            context.claimed.update(reading.nodes)
            device = serving.current.planner.device(value(reading.operands[0]))
            if isinstance(device, Device):
                with suppress(InputError, Refusal):
                    yield reading, device, _question(reading, device)


def _remove_what_is_unread(module: GraphModule) -> None:
    constants = {node.target for node in module.graph.find_nodes(op="get_attr")}
    module.graph.eliminate_dead_code()
    for unread in constants - {node.target for node in module.graph.find_nodes(op="get_attr")}:
        delattr(module, unread)
    module.recompile()


def rewrite(
    decisions: Decisions, module: GraphModule, is_channels_last: bool
) -> Callable[[], None] | None:
    """Returns what counts the nodes that are left."""
    if is_disabled():
        return None
    context = Context(serving.current.planner.host is None, is_channels_last, set())
    with inductor_private.on_real_tensors():
        found = list(_readings(module, context))
        won = [(reading, device) for reading, device, asked in found if decisions.wins(asked)]
    if won:
        inductor_private.keep_strides_that_are_read(module)
        moved: dict[Any, Node] = {}
        for reading, device in won:
            _replace(module, reading, device.hardware.kind == "gpu", moved)
        _remove_what_is_unread(module)
    lost = [asked for *_, asked in found if not decisions.wins(asked)]
    return decisions.counter(lost) if lost else None
