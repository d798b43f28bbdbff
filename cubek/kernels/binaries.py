"""Compiling ahead of time all that a table may serve, to tuned shapes and to their neighbours."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

from cubek.core.errors import InputError, Refusal
from cubek.core.fields import WIDEST_VECTOR
from cubek.core.problem import GemmProblem
from cubek.core.result import Result
from cubek.kernels import plugins, selection
from cubek.kernels.device import Case, Device, Tell
from cubek.kernels.discovery import device_for
from cubek.lookup.borrowing import BORROW_RATIO
from cubek.lookup.bundle import Package
from cubek.lookup.table import Table


def package(table: Table, left_out: Tell) -> dict[str, Package]:
    """Each device's binaries. No device need be present. `left_out` hears what did not compile."""
    packages = {}
    for hardware in table.devices.values():
        device = device_for(hardware)
        if obstacle := device.packaging_obstacle():
            left_out(f"all of {hardware.id}: {obstacle}")
            continue
        entries = [entry for entry in table.entries if entry.device == hardware.id]
        # Triton's JIT compiles a user's kernel, in the program that defines it.
        entries = [entry for entry in entries if entry.problem.product]
        contents = {}
        if any(entry.served() for entry in entries):
            if isinstance(missing := device.compiler(), Refusal):
                raise Refusal(missing.cause, f"cannot compile for {hardware.id}: {missing}")
            contents = device.package(_cases(device, entries, left_out), left_out)
        toolchain = device.toolchain()
        packages[hardware.id] = Package(toolchain.source, toolchain.compiler, contents)
    return packages


def _cases(device: Device, entries: Sequence[Result], left_out: Tell) -> Iterator[Case]:
    """Every winner of a family, on every problem of it that the winner can run."""
    families: dict[Hashable, list[Result]] = defaultdict(list)
    for entry in entries:
        families[entry.problem.family].append(entry)
    for key, members in families.items():
        blueprints = {blueprint for entry in members for blueprint in entry.served()}
        blueprints = {each for each in blueprints if not each.strategy.startswith(plugins.PREFIX)}
        problems = [problem for entry in members if (problem := entry.problem.product)]
        if blueprints and device.specializes_on_sizes:
            problems += [each for each in _resized(problems) if each.family == key]
        for blueprint in sorted(blueprints, key=lambda blueprint: blueprint.key):
            runs, reason = False, ""
            for problem in problems:
                try:
                    checked = selection.force(device, problem, blueprint)
                except (Refusal, InputError) as error:
                    reason = str(error)
                    continue
                runs = True
                yield problem, checked
                if not device.specializes_on_sizes:
                    break
            if not runs:
                left_out(f"{blueprint}: {reason}")


def _resized(problems: Sequence[GemmProblem]) -> Iterator[GemmProblem]:
    """One family's problems, at each M or batch that may need other code than the rest."""
    longest = {BORROW_RATIO * each.extents[0] for each in problems}
    layers = set()
    for each in problems:
        with suppress(InputError):  # a length of 1 would forget the layout of a matrix's rows
            layers.add(each.with_length(WIDEST_VECTOR))
    for layer in sorted(layers, key=str):
        for length in layer.telling_lengths(longest):
            with suppress(InputError):  # past a problem's limits
                yield layer.with_length(length)
