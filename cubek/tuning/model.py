"""`cubek.tune`."""

import copy
import reprlib
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic
from typing import Any

import torch
from torch.nn import Module

from cubek.cli import display
from cubek.cli.app import parse_duration
from cubek.core.cached import cached_property
from cubek.core.errors import InputError
from cubek.core.problem import GemmProblem
from cubek.db.location import store_exists
from cubek.kernels.device import Device
from cubek.kernels.torch_private import uncompiled
from cubek.lookup.table import Table
from cubek.runtime.dispatch import serving
from cubek.runtime.dispatch.planner import is_disabled
from cubek.runtime.intercept.optimize import optimize, restore
from cubek.runtime.stats import stats
from cubek.tuning import layers, outputs, results
from cubek.tuning.outputs import Difference
from cubek.tuning.runs import Examples, Runs
from cubek.tuning.timing import Stopwatch, Times
from cubek.tuning.verdict import Tuned, Verdict, keep, recall, show, verdict_file, winners_in

# What is kept back from the sweep for timing the model: runs, within these shares of the budget.
_TIMED_RUNS, _LEAST_SHARE, _MOST_SHARE = 70, 0.1, 0.3
_TRIMMING_RUNS = 20  # with time for fewer, the model is judged only as a whole
_NOISE_ALLOWANCE = 10  # times what two runs of the plain model differ by
_SAME_TIME = 1.5  # beyond this factor it is another model or machine, though its calls are the same
_RECOMPILES = 24  # torch's 8 for each of three versions: captured, with our kernels, and without


def _ours_served() -> bool:
    return bool((counts := stats()).exact or counts.nearest)


def _too_slow(times: Times, how: str) -> str:
    speed = times.before_us / times.after_us
    return "" if times.pays else f"{how} it ran at {speed:.2f}x, which does not pay"


class _Tuning:
    """Serves the model by `optimize`."""

    is_compiled = False

    def __init__(self, runs: Runs, freeze: bool, budget_s: float) -> None:
        self.runs, self.model, self.freeze, self.budget_s = runs, runs.model, freeze, budget_s
        self.deadline = monotonic() + budget_s
        largest = max(runs.tensors, key=torch.Tensor.numel, default=torch.empty(0))
        device = serving.current.planner.device(largest)
        assert isinstance(device, Device)
        self.device = device
        self.table, self.calls = Table(), layers.Calls()
        self.expected = runs.outputs(self.model)
        if not any(self.expected):
            raise InputError("the examples give no output to compare; have them call the model")
        held = runs.held_elements()
        self.plain_calls, self.owners = layers.watch(runs, self.model)
        if runs.held_elements() != held:
            raise InputError(
                "an example grows with each run, as a cache of keys and values does, and has now "
                "run twice; give a function that makes it anew and calls the model"
            )
        self.timed: dict[Hashable, Times] = {}  # by line

    def plain(self) -> Module:
        return restore(self.model)

    def served(self) -> Any:
        return optimize(self.model, freeze=self.freeze)

    def capture(self) -> layers.Calls:
        if not self.freeze:
            return self.plain_calls
        calls, self.owners = layers.watch(self.runs, self.served())
        return calls

    def difference(self) -> Difference:
        return outputs.difference(self.runs.outputs(self.served()), self.expected)

    def mismatch(self, found: Difference) -> str:
        if found.error <= outputs.tolerance(self.plain_calls):
            return ""
        noise = outputs.difference(self.runs.outputs(self.plain()), self.expected).error
        is_noise = found.error <= _NOISE_ALLOWANCE * noise
        return "" if is_noise else f"its outputs differed by {found.error:.1e}"

    def trim(self) -> None:
        """Undo the winners that lose where the model runs them."""
        with self.stopwatch.by_layer(layers.lone_layers(self.owners)):
            self.timed = self.stopwatch.race(self.plain, self.served, self.share_of_the_rest(0.3))
        lines = layers.by_line(self.calls)
        for line in lines.keys() & self.timed.keys():
            if (times := self.timed[line]).plainly_loses and self.undo(lines[line]):
                self.timed[line] = Times(times.before, times.before)

    def idleness(self) -> str:
        """Why nothing has changed, if nothing has."""
        if _ours_served():
            return ""
        found = (self.table.lookup(each, self.device.hardware.id).entry for each in self.calls)
        if entries := [entry for entry in found if entry]:
            if any(entry.contended for entry in entries):
                return "another process disturbed its races; tune it again when the device is quiet"
            return "none of our kernels won here"
        return "none of its problems was tuned; give a larger budget"

    def objection(self, times: Times) -> str:
        if idle := self.idleness():
            return idle
        if times.plainly_loses:
            self.undo(self.calls)
        return _too_slow(times, "with our kernels")

    def share_of_the_rest(self, share: float) -> float:
        return (now := monotonic()) + share * (self.deadline - now)

    def undo(self, problems: Iterable[GemmProblem]) -> bool:
        if is_changed := results.undo(self.table, self.device, problems):
            self.table = results.serve(self.device)
        return is_changed

    def run(self) -> Tuned:
        self.stopwatch = Stopwatch(self.runs, self.device)
        if is_disabled() or not self.plain_calls:
            why = "it makes no product or convolution that we tune"
            time_us = self.stopwatch.run_us
            why = "CUBEK_DISABLE is set" if is_disabled() else why
            return Tuned(self.model, time_us, time_us, 0.0, self.table, (), why)
        settings = self.is_compiled, self.freeze
        file = verdict_file(self.model, self.device, self.plain_calls, *settings)
        verdict = recall(file)
        if verdict and self.stands(verdict):
            display.note("it was tuned and timed before; a larger budget would search further")
        else:
            verdict, is_sound = self.search()
            if is_sound:
                keep(file, verdict)
        found = Difference() if verdict.undone else self.difference()
        if why := self.mismatch(found):  # as it may, with other weights than the last time
            verdict, found = replace(verdict, undone=why), Difference()
        if found.has_forked:
            display.note("rounding tipped a choice, such as a token; outputs are compared up to it")
        model = self.plain() if verdict.undone else self.served()
        after_us = verdict.before_us if verdict.undone else verdict.after_us
        return Tuned(
            model, verdict.before_us, after_us, found.error, self.table, verdict.layers,
            verdict.undone,
        )  # fmt: skip

    def stands(self, verdict: Verdict) -> bool:
        is_as_slow = 1 / _SAME_TIME < self.stopwatch.run_us / verdict.before_us < _SAME_TIME
        if verdict.budget_s < self.budget_s or not (is_as_slow and store_exists()):
            return False
        self.table = results.serve(self.device)
        return verdict.winners == winners_in(self.table, self.device, verdict.problems)

    def search(self) -> tuple[Verdict, bool]:
        """Also whether the device was quiet enough for it to be kept."""
        run_us, part_s = self.stopwatch.run_us, self.stopwatch.part_s
        self.calls = self.capture()
        self.plain()
        share = min(max(_TIMED_RUNS * part_s / self.budget_s, _LEAST_SHARE), _MOST_SHARE)
        comparing_s = run_us / 1e6  # once before the timing, and once after
        seconds = self.deadline - monotonic() - share * self.budget_s - 2 * comparing_s
        is_sound = results.sweep_within(self.device, self.calls, seconds)
        results.keep_calls(self.model, self.calls)
        self.deadline = monotonic() + share * self.budget_s + comparing_s
        self.table = results.serve(self.device)
        times = Times([run_us], [run_us])
        if undone := self.mismatch(self.difference()):
            self.undo(self.calls)
        elif not (undone := self.idleness()):
            if self.deadline - monotonic() > _TRIMMING_RUNS * part_s:
                self.trim()
            times = self.stopwatch.race(self.plain, self.served, self.deadline)[None]
            undone = self.objection(times)
        verdict = Verdict(
            budget_s=self.budget_s,
            problems=tuple(self.calls),
            winners=winners_in(self.table, self.device, self.calls),
            before_us=times.before_us,
            after_us=times.after_us,
            layers=layers.describe(
                self.model,
                self.table,
                self.device,
                self.calls,
                self.owners,
                self.timed,
                self.is_compiled,
            ),
            undone=undone,
        )
        return verdict, is_sound


class _CompiledTuning(_Tuning):
    """Serves it by our back end, whose graphs follow the table."""

    is_compiled = True

    @cached_property
    def compiled(self) -> Any:
        config = torch.compiler.config
        config.recompile_limit = max(config.recompile_limit, _RECOMPILES)
        if not self.runs.is_function:
            return torch.compile(self.model, backend="cubek")
        # The methods of torch's wrapper, such as `generate`, would call the plain model.
        twin = copy.copy(self.model)
        self.runs.modes.append((twin, twin.training))
        twin.forward = torch.compile(twin.forward, backend="cubek")
        return twin

    def served(self) -> Any:
        self.table = results.serve(self.device)
        return self.compiled

    def inductors(self) -> Any:
        results.serve(self.device, Table())
        return self.compiled

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """That is torch's time, and no part of the budget."""
        start = monotonic()
        yield
        self.deadline += monotonic() - start

    def capture(self) -> layers.Calls:
        display.note("compiling, to see which calls the graph makes")
        with self.compiling():
            return layers.watch(self.runs, self.compiled)[0]

    def difference(self) -> Difference:
        with self.compiling():
            # Inductor draws other random numbers than eager torch does.
            expected = self.runs.outputs(self.inductors()) if self.runs.draws else self.expected
            return outputs.difference(self.runs.outputs(self.served()), expected)

    def trim(self) -> None:
        if not _ours_served():
            return
        display.note("compiling without our kernels, to see that they pay")
        with self.compiling():
            self.runs.outputs(self.inductors())
        times = self.stopwatch.race(self.inductors, self.served, self.share_of_the_rest(0.3))[None]
        display.note(f"with them it runs at {times.before_us / times.after_us:.2f}x that")
        if times.plainly_loses:
            self.undo(self.calls)

    def idleness(self) -> str:
        return ""

    def objection(self, times: Times) -> str:
        return _too_slow(times, "compiled,")


def tune(
    model: Module,
    examples: Examples,
    budget: str | float = "2m",
    freeze: bool = False,
    compile: bool = False,
) -> Tuned:
    """Tune `model` for `examples`, serve it, check its outputs, and time it before and after.

    `examples` is a list of tuples of arguments or of dicts of keywords, or a function that is given
    the model and runs it. The results go to the default store, which then serves this process.

    The model is optimized in place, with `freeze` as in `cubek.optimize`. With `compile`, the
    result has a compiled one instead. Where that is no faster, the model is left as it was.
    """
    if not isinstance(model, Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"tune takes a torch.nn.Module in Python, not a {type(model).__name__}")
    if uncompiled(model) is not model:
        raise InputError("give the model as it was before torch.compile, and compile=True")
    for name, value in (("freeze", freeze), ("compile", compile)):
        if not isinstance(value, bool):
            raise InputError(f"{name} is {reprlib.repr(value)}; give True or False")
    budget_s = parse_duration("budget", str(budget))
    runs = Runs(model, examples, freeze)
    try:
        with runs.undisturbed():
            tuned = (_CompiledTuning if compile else _Tuning)(runs, freeze, budget_s).run()
    except BaseException:
        restore(model)
        raise
    stats(reset=True)
    show(tuned)
    return tuned
