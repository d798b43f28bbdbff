"""`cubek.tunable`, which takes the place of `triton.autotune`."""

import json
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic_ns
from typing import Any

import triton

from cubek.core.cached import cached_property
from cubek.core.errors import InputError
from cubek.core.routine import Candidate
from cubek.kernels import cuda
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.simulation import simulate
from cubek.kernels.gpu.triton_private import (
    UNSUITABLE,
    Autotuner,
    Heuristics,
    InterpretedFunction,
    is_jitted,
)
from cubek.ops.user.plans import Answer, config_for
from cubek.ops.user.problem import KernelProblem
from cubek.ops.user.save import Code, Setting, save_call
from cubek.ops.user.source import blueprint_of, digest_of, name_of, problem_of, traits_of
from cubek.ops.user.traced import UNKNOWN, pruner
from cubek.runtime.dispatch import serving
from cubek.runtime.dispatch.planner import is_disabled
from cubek.runtime.dispatch.tally import STALE, Kind, Outcome, Tally
from cubek.runtime.intercept import recorder

Arguments = dict[str, Any]

_SCALARS = frozenset({int, float, bool, str, type(None)})
# The tunables of each file and kernel name. Only its tag is kept of one that has been compared.
_namesakes: dict[tuple[str, str], set["Tunable | str"]] = defaultdict(set)


@dataclass(slots=True)
class _Choice:
    problem: KernelProblem
    configs: list[Any]  # the one that runs, then those to fall back on
    keywords: Arguments
    tally: Tally
    host: Device | None  # a simulated device, which takes the launch from Triton
    saved_in: Path | None = None
    counted_as: str = ""  # in that capture


class Tunable(Autotuner):  # type: ignore[misc]
    """An Autotuner, so that torch.compile and `warmup` take it. It looks configs up."""

    def __init__(
        self, fn: Any, configs: Any, key: Sequence[str], own: Arguments, tritons: Arguments
    ) -> None:
        self._heuristics: Arguments = {}
        self._kernel = fn
        while isinstance(self._kernel, Heuristics):
            self._heuristics |= self._kernel.values
            self._kernel = self._kernel.fn
        if not is_jitted(self._kernel):
            raise InputError(
                f"@cubek.tunable goes above @triton.jit or @triton.heuristics, not {fn!r}"
            )
        self._name, self._own = name_of(self._kernel.fn), own
        lists = {"key": key} | {each: tritons[each] for each in ("reset_to_zero", "restore_value")}
        lists["tolerance"] = own["tolerance"] if isinstance(own["tolerance"], Mapping) else ()
        for option, names in lists.items():
            if unknown := [name for name in names or () if name not in fn.arg_names]:
                raise InputError(
                    f"{option} names {unknown[0]!r}, which is no argument of {self._name}; "
                    f"remove it, or use one of {', '.join(fn.arg_names)}"
                )
        super().__init__(fn, fn.arg_names, list(configs or ()), key, **tritons)
        values = self.base_fn.__defaults__ or ()
        self._defaults = dict(zip(reversed(self.arg_names), reversed(values), strict=False))
        self._key_places = [(name, self.arg_names.index(name)) for name in key]
        self._derived_keys = [name for name in key if name in self._heuristics]
        self._namesakes = _namesakes[self.base_fn.__code__.co_filename, self._name]
        self._namesakes.add(self)
        self._serving: serving.Serving | None = None
        self._choices: dict[object, _Choice] = {}
        self._several_cards = False
        # torch.compile never calls `run`. It would race whatever these two leave, unchecked.
        self._prune, self._perf_model = self.early_config_prune, self.perf_model  # type: ignore[has-type]
        self.early_config_prune, self.perf_model = pruner(self._prune, self._winner), None

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if self._serving is not serving.current:
            self._serving, self._choices = serving.current, {}
            self._several_cards = cuda.count() > 1
        count, given = len(args), kwargs
        if self._derived_keys:
            given = kwargs | self._derived(self._named(args, kwargs))
        key = (
            self._several_cards and cuda.current_index(),
            *[
                value
                if type(value := args[at] if at < count else given.get(name)) is int
                else traits_of(name, value, True)
                for name, at in self._key_places
            ],
            *[
                type(value) in _SCALARS or getattr(value, "dtype", None) or traits_of("", value)
                for value in (*args, *kwargs.values())
            ],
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

    def _keywords(self, config: Any, named: Arguments) -> Arguments:
        keywords: Arguments = config.all_kwargs()
        for name, heuristic in self._heuristics.items():
            keywords[name] = heuristic(named | keywords)
        return keywords

    def _derived(self, named: Arguments) -> Arguments:
        """The keys that heuristics work out. One that reads the config has a value for each."""
        known: Arguments = {}
        for name, heuristic in self._heuristics.items():
            with suppress(KeyError, TypeError):
                known[name] = heuristic(named | known)
        return {
            name: known[name]
            if name in known
            else [self._keywords(config, named)[name] for config in self.configs]
            for name in self._derived_keys
        }

    @cached_property
    def _digest(self) -> str:
        own, hooks = self._own, (config.pre_hook for config in self.configs)
        functions = [own["reference"], own["compare"], *self._heuristics.values(), *hooks]
        checks = (own["tolerance"], self.reset_to_zero, self.restore_value)
        return digest_of(self._kernel, self.configs, functions, *checks)

    @cached_property
    def _tag(self) -> str:
        """What tells it from a kernel of the same name, as when one function is wrapped twice."""
        return digest_of(self._kernel, (), [self._prune], self._digest)[:6]

    def _has_namesakes(self) -> bool:
        for each in list(self._namesakes):
            if isinstance(each, Tunable):
                self._namesakes.add(each._tag)
                self._namesakes.discard(each)
        return len(self._namesakes) > 1

    def _tagged(self, problem: KernelProblem) -> KernelProblem:
        return replace(problem, name=f"{self._name}#{self._tag}")

    def _allowed(self, args: Sequence[Any], kwargs: Arguments, grid: Any) -> list[Any]:
        """A call and a sweep both take the first of these that fits the card as the default."""
        configs, given = self.configs, kwargs | {"grid": grid, "warmup": False}
        if self._prune and len(configs) > 1:  # Triton prunes no lone config either
            configs = list(self._prune(configs, self._named(args, {}), **given))
        if not configs:
            raise InputError(f"early_config_prune left {self._name} no config; keep at least one")
        first, *rivals = configs
        if self._perf_model:
            named = self._named(args, given)
            rivals.sort(key=lambda config: self._perf_model(**named, **config.all_kwargs()))
        return [first, *rivals]

    def _look_up(self, device: Device, problem: KernelProblem) -> Answer:
        """Under both names, as the program that was captured may have had other namesakes."""
        names, planner = (problem, self._tagged(problem)), serving.current.planner
        return config_for(planner, device, names, self._digest, self._own["borrow"])

    def _winner(self, arguments: Arguments) -> Any:
        """The config that the table has for a call in a graph, or None."""
        planner = serving.current.planner
        device = planner.host or (cuda.count() and find_device(f"cuda:{cuda.current_index()}"))
        values = self._defaults | arguments
        keys = [values.get(name, UNKNOWN) for name in self.keys]
        if not device or is_disabled() or self._derived_keys or any(k is UNKNOWN for k in keys):
            return None
        blueprint, _, complaint = self._look_up(device, self._problem(arguments))
        if complaint:
            planner.warn_once((self._name, self._tag, "graph"), complaint)
        return next((each for each in self.configs if blueprint_of(each) == blueprint), None)

    def _problem(self, named: Arguments) -> KernelProblem:
        chosen = {*self.configs[0].kwargs, *self._heuristics}
        values = {name: value for name, value in self._defaults.items() if name not in chosen}
        values |= named | (self._derived(named) if self._derived_keys else {})
        ordered = {name: values[name] for name in self.arg_names if name in values}
        return problem_of(self._name, self.keys, ordered)

    def _choose(self, key: object, args: Sequence[Any], kwargs: Arguments, grid: Any) -> _Choice:
        named, planner = self._named(args, kwargs), serving.current.planner
        plain = self._problem(named)
        problem = self._tagged(plain) if self._has_namesakes() else plain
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
            blueprint, kind, complaint = self._look_up(device, plain)
            tunes = kind != "exact" and self._own["tune_on_first_call"]
            # Tuning would end the capture of a CUDA graph, so it waits for a later call.
            settled = not (tunes and device.torch_device != "cpu" and cuda.is_capturing())
            if tunes and settled:
                from cubek.ops.user.first_call import tune_now

                result = tune_now(device, problem, partial(self._save, problem, args, kwargs, grid))
                blueprint, kind, complaint = result.winner().blueprint, "exact", ""
            if complaint and not recorder.is_capturing():
                planner.warn_once((self._name, self._tag, kind), complaint)
            won = [c for c in configs if not blueprint.is_vendor and blueprint_of(c) == blueprint]
            configs, kind = won[:1] + configs, kind if won or kind == "stale" else "vendor"
        reason = {"stale": STALE, "vendor": "a kernel's first config"}.get(kind, "")
        tally = planner.ledger.tally(Outcome(kind, reason=reason))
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
            problem = choice.problem
            try:
                if not self._save(problem, args, kwargs, grid, place):  # a namesake came first
                    self._save(problem := self._tagged(problem), args, kwargs, grid, place)
                choice.counted_as = recorder.text_of(problem)
            except Exception as error:  # the user's functions and pickle raise anything
                why = str(error) if isinstance(error, InputError) else repr(error)
                message = f"{problem} is left out of the capture: {why}"
                serving.current.planner.warn_once((self._name, "capture"), message)
                choice.counted_as = json.dumps(f"{self._name}: {why}")
            choice.saved_in = place
        recorder.count(choice.counted_as, monotonic_ns())

    def _setting(self, config: Any, args: Any, kwargs: Arguments, grid: Any) -> Setting:
        """The grid and the heuristics are worked out here, as they may close over anything."""
        named = self._named(args, kwargs)
        keywords = self._keywords(config, named)
        if callable(grid):
            grid = grid(self._defaults | named | keywords)
        return Setting(keywords, tuple(grid), config.pre_hook)

    def _save(
        self, problem: KernelProblem, args: Sequence[Any], kwargs: Arguments, grid: Any, place: Path
    ) -> bool:
        named, (first, *rivals) = self._named(args, kwargs), self._allowed(args, kwargs, grid)
        if self._perf_model:
            top_k = self.configs_top_k
            del rivals[int(top_k * len(self.configs)) if isinstance(top_k, float) else top_k :]
        settings = {}
        for config in (first, *rivals):
            if (blueprint := blueprint_of(config)) not in settings:
                settings[blueprint] = self._setting(config, args, kwargs, grid)
        # Only a model's order is used, since its unit is unknown.
        step = 1 / len(settings) if self._perf_model else 0.0
        candidates = [Candidate(each, 1 + rank * step) for rank, each in enumerate(settings)]
        code = Code(
            kernel=self._kernel,
            settings=settings,
            accumulated=tuple(self.reset_to_zero),
            updated=tuple(self.restore_value),
            pre_hook=self.pre_hook if self.user_defined_pre_hook else None,
            post_hook=self.post_hook if self.user_defined_post_hook else None,
            **{
                name: self._own[name]
                for name in ("reference", "compare", "make_inputs", "tolerance")
            },
        )
        return save_call(place, problem, self._digest, candidates, code, named)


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
    compare: Callable[[Arguments], Arguments] | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    borrow: bool = False,
    tune_on_first_call: bool = False,
) -> Callable[[Any], Tunable]:
    """As `triton.autotune`, but configs are tuned ahead, checked, and served from the table.

    `reference`, `make_inputs` and `compare` take the call's arguments by name, and return tensors
    by name. `borrow` says that every config is right at any size, so winners may serve unchecked.
    The arguments from `warmup` to `cache_results` have no effect: a sweep times and stores.
    """
    lists = {"key": key, "reset_to_zero": reset_to_zero, "restore_value": restore_value}
    for name, names in lists.items():
        if isinstance(names, str):
            raise InputError(
                f"{name} is {names!r}; give a list of argument names, as in [{names!r}]"
            )
    if strays := [each for each in configs or () if not isinstance(each, triton.Config)]:
        raise InputError(f"configs holds {reprlib.repr(strays[0])}; give triton.Config values")
    for each in tolerance.values() if isinstance(tolerance, Mapping) else [tolerance]:
        if each is not None and not (isinstance(each, int | float) and 0 <= each < 1):
            raise InputError(f"tolerance is {each!r}; give a number from 0 to below 1")
    own: Arguments = {"reference": reference, "make_inputs": make_inputs, "compare": compare}
    for name, function in own.items():
        if not (function is None or callable(function)):
            raise InputError(f"{name} is {reprlib.repr(function)}; give a function")
    own |= {"tolerance": tolerance, "borrow": borrow, "tune_on_first_call": tune_on_first_call}
    tritons = {
        "reset_to_zero": reset_to_zero,
        "restore_value": restore_value,
        "pre_hook": pre_hook,
        "post_hook": post_hook,
        "prune_configs_by": prune_configs_by,
    }
    return lambda fn: Tunable(fn, configs, list(key or ()), own, tritons)
