"""`cubek.tunable`, which takes the place of `triton.autotune`."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction

from cubek.core.errors import InputError
from cubek.core.routine import Candidate
from cubek.kernels import cuda
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.kernels.user import saving, source
from cubek.kernels.user.launching import UNSUITABLE, simulate
from cubek.ops.user.problem import KernelProblem
from cubek.runtime.dispatch import serving
from cubek.runtime.dispatch.planner import is_disabled
from cubek.runtime.dispatch.tally import Kind, Outcome, Tally
from cubek.runtime.intercept import recorder
from cubek.runtime.own_kernels.describing import blueprint_of, digest_of, name_of, problem_of

Arguments = dict[str, Any]


@dataclass(slots=True)
class _Choice:
    problem: KernelProblem
    configs: list[Any]  # the one that runs, then those to fall back on
    keywords: Arguments
    tally: Tally
    host: Device | None  # a simulated device, which takes the launch from Triton
    saved_in: Path | None = None


class Tunable(Autotuner):  # type: ignore[misc]
    """An Autotuner, so that torch.compile and `warmup` take it as one. It looks configs up."""

    def __init__(
        self, fn: Any, configs: Any, key: Sequence[str], own: Arguments, tritons: Arguments
    ) -> None:
        self._heuristics: Arguments = {}
        self._kernel = fn
        while isinstance(self._kernel, Heuristics):
            self._heuristics |= self._kernel.values
            self._kernel = self._kernel.fn
        if not source.is_jitted(self._kernel):
            raise InputError(
                f"@cubek.tunable goes above @triton.jit or @triton.heuristics, not {fn!r}"
            )
        super().__init__(fn, fn.arg_names, list(configs or ()), key, **tritons)
        self._name, self._own = name_of(self.base_fn), own
        if unknown := {*self.reset_to_zero, *self.restore_value} - set(self.arg_names):
            raise InputError(f"{self._name} has no argument {min(unknown)!r} to reset or restore")
        self._key_places = [(n, self.arg_names.index(n)) for n in key if n in self.arg_names]
        self._serving: serving.Serving | None = None
        self._choices: dict[object, _Choice] = {}
        self._several_cards = False

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if self._serving is not serving.current:
            self._serving, self._choices = serving.current, {}
            self._several_cards = cuda.count() > 1
        count = len(args)
        key = (
            self._several_cards and cuda.current_index(),
            *[args[at] if at < count else kwargs.get(name) for name, at in self._key_places],
            *[getattr(value, "dtype", None) for value in (*args, *kwargs.values())],
            *kwargs,
        )
        choice = self._choices.get(key) or self._choose(key, args, kwargs, grid)
        if recorder.is_capturing() and not warmup:
            self._capture(choice, args, kwargs, grid)
        choice.tally.calls += 1
        while True:
            self.best_config = config = choice.configs[0]
            if config.pre_hook:
                config.pre_hook(self._named(args, kwargs) | choice.keywords)
            try:
                if choice.host and not warmup:
                    setting = self._setting(config, args, kwargs, grid)
                    arguments = self._named(args, kwargs) | setting.keywords
                    return simulate(choice.host, self._kernel, setting.grid, arguments)
                return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs, **choice.keywords)
            except UNSUITABLE:
                if len(choice.configs) == 1:
                    raise
                choice.configs = choice.configs[1:]
                choice.keywords = choice.configs[0].all_kwargs()

    def _named(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        return dict(zip(self.arg_names, args, strict=False)) | kwargs

    @cached_property
    def _digest(self) -> str:
        hooks = (config.pre_hook for config in self.configs)
        functions = [self._own["reference"], *self._heuristics.values(), *hooks]
        checks = (self._own["tolerance"], self.reset_to_zero, self.restore_value)
        return digest_of(self._kernel, self.configs, functions, *checks)

    def _allowed(self, args: Sequence[Any], kwargs: Arguments, grid: Any) -> list[Any]:
        if not self.early_config_prune:
            return list(self.configs)
        given = kwargs | {"grid": grid, "warmup": False}  # as Triton passes them
        if not (
            kept := list(self.early_config_prune(self.configs, self._named(args, {}), **given))
        ):
            raise InputError(f"early_config_prune left {self._name} no config; keep at least one")
        return kept

    def _choose(self, key: object, args: Sequence[Any], kwargs: Arguments, grid: Any) -> _Choice:
        named, planner = self._named(args, kwargs), serving.current.planner
        ordered = {name: named[name] for name in self.arg_names if name in named}
        problem = problem_of(self._name, self.keys, ordered)
        configs, host, device = self._allowed(args, kwargs, grid), None, None
        if isinstance(self._kernel, InterpretedFunction):
            device = planner.host or find_device("interpreter")
        elif planner.host and not any(getattr(v, "is_cuda", False) for v in named.values()):
            device = host = planner.host
        elif cuda.count():
            device = find_device(f"cuda:{cuda.current_index()}")
        kind: Kind = "vendor"
        settled = True
        if device and len(configs) > 1 and not is_disabled():
            blueprint, kind, complaint = planner.config_for(device, problem, self._digest)
            tunes = kind != "exact" and self._own["tune_on_first_call"]
            # Tuning would end the capture of a CUDA graph, so it waits for a later call.
            settled = not (tunes and device.torch_device != "cpu" and cuda.is_capturing())
            if tunes and settled:
                from cubek.runtime.own_kernels.first_call import tune_now

                result = tune_now(device, problem, partial(self._save, problem, args, kwargs, grid))
                blueprint, kind, complaint = result.winner().blueprint, "exact", ""
            if complaint and not recorder.is_capturing():
                planner.warn_once((self._name, kind), complaint)
            won = (
                [] if blueprint.is_vendor else [c for c in configs if blueprint_of(c) == blueprint]
            )
            configs, kind = won[:1] + configs, kind if won or kind == "stale" else "vendor"
        tally = planner.ledger.tally(Outcome(kind))
        choice = _Choice(problem, configs, configs[0].all_kwargs(), tally, host)
        if len(self._choices) >= serving.REMEMBERED_CALLS:
            self._choices.clear()
        if settled:
            self._choices[key] = choice
        return choice

    def _capture(self, choice: _Choice, args: Sequence[Any], kwargs: Arguments, grid: Any) -> None:
        if (place := recorder.attachments()) is None:
            return
        if choice.saved_in != place:
            if cuda.count() and cuda.is_capturing():  # reading a tensor would end a graph's capture
                return
            try:
                self._save(choice.problem, args, kwargs, grid, place)
            except Exception as error:  # the user's functions and pickle raise anything
                message = f"{choice.problem} is left out of the capture: {error!r}"
                serving.current.planner.warn_once((self._name, "capture"), message)
                return
            choice.saved_in = place
        recorder.record(choice.problem)

    def _setting(self, config: Any, args: Any, kwargs: Arguments, grid: Any) -> saving.Setting:
        """The grid and the heuristics are worked out here, as they may close over anything."""
        named, keywords = self._named(args, kwargs), config.all_kwargs()
        for name, heuristic in self._heuristics.items():
            keywords[name] = heuristic(named | keywords)
        if callable(grid):
            values = self.base_fn.__defaults__ or ()
            defaults = dict(zip(reversed(self.arg_names), reversed(values), strict=False))
            grid = grid(defaults | named | keywords)
        return saving.Setting(keywords, tuple(grid), config.pre_hook)

    def _save(
        self, problem: KernelProblem, args: Sequence[Any], kwargs: Arguments, grid: Any, place: Path
    ) -> None:
        named, (first, *rivals) = self._named(args, kwargs), self._allowed(args, kwargs, grid)
        if self.perf_model:
            given, top_k = named | {"grid": grid, "warmup": False}, self.configs_top_k
            rivals.sort(key=lambda config: self.perf_model(**given, **config.all_kwargs()))
            del rivals[int(top_k * len(self.configs)) if isinstance(top_k, float) else top_k :]
        settings = {}
        for config in (first, *rivals):
            if (blueprint := blueprint_of(config)) not in settings:
                settings[blueprint] = self._setting(config, args, kwargs, grid)
        # Only a model's order is used, since its unit is unknown.
        step = 1 / len(settings) if self.perf_model else 0.0
        candidates = [Candidate(each, 1 + rank * step) for rank, each in enumerate(settings)]
        code = saving.Code(
            kernel=self._kernel,
            settings=settings,
            accumulated=tuple(self.reset_to_zero),
            updated=tuple(self.restore_value),
            pre_hook=self.pre_hook if self.user_defined_pre_hook else None,
            post_hook=self.post_hook if self.user_defined_post_hook else None,
            **{name: self._own[name] for name in ("reference", "make_inputs", "tolerance")},
        )
        saving.save(place, problem, self._digest, candidates, code, named)


def tunable(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Arguments | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    reference: Callable[[Arguments], Arguments] | None = None,
    make_inputs: Callable[[Arguments], Arguments | None] | None = None,
    tolerance: float | None = None,
    tune_on_first_call: bool = False,
) -> Callable[[Any], Tunable]:
    """As `triton.autotune`, but configs are tuned ahead, checked, and served from the table.

    `reference` and `make_inputs` take the call's arguments by name, and return tensors by name.
    The arguments from `warmup` to `cache_results` have no effect: a sweep times and stores.
    """
    if isinstance(key, str):
        raise InputError(f"key is {key!r}; give a list of argument names, as in [{key!r}]")
    if strays := [each for each in configs or () if not isinstance(each, triton.Config)]:
        raise InputError(f"configs holds {reprlib.repr(strays[0])}; give triton.Config values")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
        raise InputError(f"tolerance is {tolerance!r}; give a number from 0 to below 1")
    own: Arguments = {"reference": reference, "make_inputs": make_inputs}
    for name, function in own.items():
        if not (function is None or callable(function)):
            raise InputError(f"{name} is {reprlib.repr(function)}; give a function")
    own |= {"tolerance": tolerance, "tune_on_first_call": tune_on_first_call}
    tritons = {
        "reset_to_zero": reset_to_zero,
        "restore_value": restore_value,
        "pre_hook": pre_hook,
        "post_hook": post_hook,
        "prune_configs_by": prune_configs_by,
    }
    return lambda fn: Tunable(fn, configs, key, own, tritons)
