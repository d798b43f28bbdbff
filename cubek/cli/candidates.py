"""`cubek-tune candidates`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from cubek.autotune.search.blueprints import best_of_each_strategy
from cubek.autotune.workers.build_pool import BuildPool
from cubek.cli import app, display
from cubek.cli.problem_options import Typed, field_options, problem_of, typed_flags, typed_problems
from cubek.core.codec import Json
from cubek.core.errors import InputError, Refusal
from cubek.core.files import Kind, begins, check_ours, write_output
from cubek.core.problem import GemmProblem
from cubek.core.routine import Candidate
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.kernels.launch import Compiled
from cubek.workloads.spelling import Values

# How GCC's or Clang's assembly, PTX and AMDGCN open.
_LISTING = Kind(
    "a compiler's listing",
    begins(rb'.*(\.file\s+"\w+\.c"|\.build_version|by LLVM NVPTX Back-End|\.amdgcn_target)'),
)
_SHOWN = 20
_RESOURCES = {">shared B": "shared_bytes", ">registers": "registers", ">spill B": "spill_bytes"}


def _listing(folder: Path, rank: int, candidate: Candidate, suffix: str) -> Path:
    return folder / f"{rank:03}_{candidate.blueprint.strategy}{suffix}"


def _compile(
    device: Device, problem: GemmProblem, candidates: Sequence[Candidate], dump: Path | None
) -> list[Json]:
    """What the compiler made of each candidate, or why it made nothing."""
    if isinstance(missing := device.compiler(), Refusal):
        display.note(f"{missing}. Nothing is compiled")
        return [{} for _ in candidates]
    if dump:
        try:
            dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {dump}: {error.strerror}; name another folder") from None
        for rank, candidate in enumerate(candidates):
            for suffix in (".s", ".ptx", ".amdgcn"):
                check_ours(_listing(dump, rank, candidate, suffix), _LISTING)
    facts: list[Json] = []
    with closing(BuildPool()) as pool:
        builds = [pool.inspect(device, problem, candidate.blueprint) for candidate in candidates]
        for rank, (candidate, build) in enumerate(zip(candidates, builds, strict=True)):
            made = build.result()
            if not isinstance(made, Compiled):
                facts.append({"error": f"{made[0]}: {made[1]}"})
                continue
            facts.append({name: getattr(made, name) for name in _RESOURCES.values()})
            if dump:
                path = _listing(dump, rank, candidate, made.listing_suffix)
                write_output(path, _LISTING, made.listing)
                facts[-1]["file"] = str(path)
    return facts


def _overview(candidates: Sequence[Candidate], compiling: bool) -> list[Candidate]:
    """Each strategy's best, then the next best of any if there is room."""
    bests = best_of_each_strategy(candidates)
    if compiling and len(bests) > 1:
        return bests
    return list(dict.fromkeys([*bests, *candidates[:_SHOWN]]))[: max(len(bests), _SHOWN)]


@app.with_groups(typed=typed_problems(many=False), options=field_options())
def candidates_command(
    typed: Typed,
    options: Values,
    device: app.DeviceName = "auto",
    strategy: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            help=f"The first this many by estimate. Else each strategy's best, then others up to "
            f"{_SHOWN}; or all for a plain --json."
        ),
    ] = None,
    compile_: Annotated[
        bool, typer.Option("--compile", help="Compile them, and show what they take.")
    ] = False,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Compile them, and write their listings.")
    ] = None,
    allow_atomics: app.Atomics = False,
    as_json: app.Json = False,
) -> None:
    """List a problem's candidates by estimate, and the strategies that refuse it."""
    if len(typed) != 1:
        raise InputError(f"candidates are for one problem; give {typed_flags()}")
    problem = problem_of(*typed[0], options)
    if limit is not None and limit < 1:
        raise InputError(f"--limit is {limit}; give 1 or more")
    target = find_device(device, display.note)
    offer = selection.offer(target, problem, strategy, atomics=allow_atomics)
    compiling = compile_ or dump is not None
    listed: Sequence[Candidate] = offer.candidates[:limit]
    if limit is None and (compiling or not as_json):
        listed = _overview(listed, compiling)
        if as_json:
            listed = sorted(listed, key=lambda candidate: candidate.estimate_us)
    facts = _compile(target, problem, listed, dump) if compiling else [{} for _ in listed]
    documents = [
        {
            "strategy": candidate.blueprint.strategy,
            "blueprint": candidate.blueprint.to_json(),
            "estimate_us": float(f"{candidate.estimate_us:.5g}"),
        }
        | known
        for candidate, known in zip(listed, facts, strict=True)
    ]
    if as_json:
        refusals = [
            {"strategy": name, "cause": refusal.cause, "reason": refusal.reason}
            for name, refusal in offer.refusals
        ]
        about = {"problem": problem.to_json(), "device": target.hardware.id}
        total = {"total": len(offer.candidates)}
        display.print_json(about | total | {"candidates": documents, "refusals": refusals})
        return
    shown = _RESOURCES if compiling else {}
    if compiling and target.hardware.kind == "cpu":  # no shared memory, and no count of spills
        shown = {">registers": "registers"}
    rows = (
        [c.blueprint.strategy, c.blueprint.summary, display.microseconds(c.estimate_us)]
        + [known.get(name) for name in shown.values()]
        for c, known in zip(listed, facts, strict=True)
    )
    title = (
        f"{problem} on {target.hardware.id}\n"
        f"{len(listed)} of {len(offer.candidates):,} candidates (estimated, not measured)"
    )
    display.print_table(("strategy", "blueprint", ">estimate us", *shown), rows, title)
    refused = [(name, refusal.reason) for name, refusal in offer.refusals] + [
        (str(c.blueprint), known["error"])
        for c, known in zip(listed, facts, strict=True)
        if "error" in known
    ]
    if refused:
        print()
        display.print_table(("refused", "reason"), refused)
