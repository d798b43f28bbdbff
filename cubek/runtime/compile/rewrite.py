"""Putting our launches in Inductor's graph, wherever the table says that they win."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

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
from cubek.runtime.intercept import recorder

_LOWERINGS: list[Lowering] = parts("lowering")
_READERS = {target: read for each in _LOWERINGS for target, read in each.READERS.items()}


class _Question(NamedTuple):
    """Whether a node is to be ours."""

    place: torch.device
    problem: GemmProblem  # of the call that is being compiled
    geometry: Geometry
    sketch: Sketch | None  # of all its calls, where their sizes vary

    def is_won(self, planner: Planner) -> bool:
        """It also builds and checks the kernel, which a CUDA graph's capture could not."""
        device = planner.device(torch.empty(0, device=self.place))
        if isinstance(device, Refusal) or planner.is_idle(None):
            return False
        plan = planner.choose(device, self.problem, self.geometry, None, guesses=False)
        if plan.is_ours and not plan.is_next_best:
            return True
        if self.sketch:
            return not plan.stale and may_win(planner, self.sketch, self.place.type)
        if device.hardware.kind != "gpu" or plan.stale or plan.obstacle:
            return False
        in_a_graph = planner.table.lookup(self.problem, device.hardware.id, captured=True)
        return not in_a_graph.blueprint.is_vendor


@dataclass
class Decisions:
    """What the graphs of one frame, forward and backward, have taken from the table."""

    is_captured: bool = field(default_factory=recorder.is_capturing)
    answers: dict[_Question, bool] = field(default_factory=dict)
    planner: Any = field(default_factory=lambda: ref(serving.current.planner))

    def ask(self, question: _Question) -> bool:
        """A capture must see every call, so all are ours while it lasts."""
        if question not in self.answers:
            self.answers[question] = self.is_captured or question.is_won(serving.current.planner)
        return self.answers[question]

    def hold(self) -> bool:
        """Whether compiling again would give the same graphs. Each call of the frame asks."""
        if bool(recorder.writers) != self.is_captured:
            return not self.answers
        if (planner := serving.current.planner) is not self.planner() and not self.is_captured:
            with inductor_private.on_real_tensors():
                if any(each.is_won(planner) != was for each, was in list(self.answers.items())):
                    return False
            self.planner = ref(planner)
        return True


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


def _question(reading: Reading, device: Device) -> _Question:
    call, fakes = reading.call, [each and value(each) for each in reading.operands]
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
    name = sites.name_of(reading.call, [each and value(each) for each in operands], on_gpu)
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


def rewrite(decisions: Decisions, module: GraphModule, is_channels_last: bool) -> None:
    if is_disabled():
        return
    planner = serving.current.planner
    context = Context(planner.host is None, is_channels_last, set())
    won = []
    for node in module.graph.nodes:
        read = _READERS.get(operator_of(node))
        with inductor_private.on_real_tensors():
            readings = read(node, context) if read and node not in context.claimed else ()
        for reading in readings:
            context.claimed.update(reading.nodes)
            with suppress(InputError, Refusal), inductor_private.on_real_tensors():
                if isinstance(device := planner.device(value(reading.operands[0])), Refusal):
                    raise device
                if decisions.ask(_question(reading, device)):
                    won.append((reading, device.hardware.kind == "gpu"))
    if not won:
        return
    inductor_private.keep_strides_that_are_read(module)
    moved: dict[Any, Node] = {}
    for reading, on_gpu in won:
        _replace(module, reading, on_gpu, moved)
    before = {node.target for node in module.graph.find_nodes(op="get_attr")}
    module.graph.eliminate_dead_code()
    for unread in before - {node.target for node in module.graph.find_nodes(op="get_attr")}:
        delattr(module, unread)
    module.recompile()
