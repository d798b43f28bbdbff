"""Compiling ahead of time all that a table may serve, to tuned shapes and to their neighbours."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from cubek.core.conv import ConvProblem
from cubek.core.errors import InputError, Refusal
from cubek.core.kernel import KernelProblem
from cubek.core.matmul import MatmulProblem
from cubek.core.problem import GemmProblem
from cubek.core.result import Result
from cubek.core.tiling import round_up
from cubek.kernels import plugins, selection
from cubek.kernels.device import Device
from cubek.kernels.discovery import device_for
from cubek.kernels.packaging import Case, Tell
from cubek.lookup.borrowing import BORROW_RATIO
from cubek.lookup.bundle_writing import Package
from cubek.lookup.nearness import family
from cubek.lookup.table import Table

_LONG_M = 8192
_WIDEST_VECTOR = 16  # elements
_SHORT_M = (1, 2, 3, 4, 8, _WIDEST_VECTOR)
_EVERY_BATCH_UP_TO = 256  # the most images in a TMA box, whose shape follows the batch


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
        entries = [entry for entry in entries if not isinstance(entry.problem, KernelProblem)]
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
        families[family(entry.problem)].append(entry)
    for key, members in families.items():
        blueprints = {blueprint for entry in members for blueprint in entry.served()}
        blueprints = {each for each in blueprints if not each.strategy.startswith(plugins.PREFIX)}
        problems = [e.problem for e in members if isinstance(e.problem, GemmProblem)]
        if blueprints and device.specializes_on_sizes:
            problems += [each for each in _resized(problems) if family(each) == key]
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
    products = [each for each in problems if isinstance(each, MatmulProblem)]
    longest = max([_LONG_M, *(BORROW_RATIO * each.m for each in products)])
    longest = round_up(longest, _WIDEST_VECTOR)
    # Alignment follows M where A is column-major, and a long M may outgrow the usual grid.
    for product in dict.fromkeys(replace(each, m=_WIDEST_VECTOR) for each in products):
        for m in (*_SHORT_M, longest - 4, longest - 1, longest):
            with suppress(InputError):  # past a problem's limits
                yield replace(product, m=m)

    convs = [each for each in problems if isinstance(each, ConvProblem)]
    batches = set(range(1, _EVERY_BATCH_UP_TO + 1))
    batches |= {BORROW_RATIO * each.input[0] - odd for each in convs for odd in (0, 1)}
    for conv in dict.fromkeys(replace(each, input=(1, *each.input[1:])) for each in convs):
        for batch in sorted(batches):
            with suppress(InputError):
                yield replace(conv, input=(batch, *conv.input[1:]))
