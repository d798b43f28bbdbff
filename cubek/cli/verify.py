"""`cubek-tune verify`."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import Progress

from cubek.autotune.measure.capacity import require_runnable
from cubek.autotune.verify.renewal import Verdict, Verified
from cubek.autotune.verify.run import DEFAULT_TOLERANCE, Verification, verify
from cubek.autotune.verify.slowdown import leading
from cubek.autotune.workers.local_executor import share_imports
from cubek.cli import app, display
from cubek.cli.results import (
    TableFile,
    check_table_output,
    heeding_output,
    open_results,
    require_results,
)
from cubek.cli.sweep_devices import Timeouts, read_timeouts
from cubek.core.codec import Json
from cubek.core.errors import InputError
from cubek.core.hardware import Origin
from cubek.kernels.device import Device
from cubek.kernels.discovery import current_toolchain, find_devices
from cubek.lookup.bundle import binaries_of
from cubek.lookup.exporter import export
from cubek.lookup.table import Table

if TYPE_CHECKING:
    from cubek.db.store import Store

_HEADERS = (
    *("problem", "winner", ">best was", ">best now", ">now/was"),
    *(">vendor was", ">vendor now", "verdict"),
)
_NOTES = {
    Verdict.INCOMPARABLE: "not compared with their old times, which are simulated or were taken "
    "by another timing method",
    Verdict.NOISY: "too noisy to tell whether they are slower; verify again when the device is "
    "quiet",
}


@app.with_groups(timeouts=read_timeouts)
def verify_command(
    file: TableFile = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Write the renewed table here."),
    ] = None,
    fail_slower: Annotated[
        str | None,
        typer.Option(metavar="PERCENT", help="Exit 1 if an entry is this much slower: 5%."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Else every device here that the entries are for."),
    ] = None,
    *,
    timeouts: Timeouts,
    db: app.Db = None,
    as_json: app.Json = False,
) -> None:
    """Check and time the winners and finalists again, and renew what is stale."""
    tolerance = DEFAULT_TOLERANCE if fail_slower is None else _parse_percent(fail_slower)
    if output:
        check_table_output(output)
    table, store = open_results(file, db)
    require_results(table, store.location if store else file)
    share_imports()
    devices = _devices(table, device)
    # Devices that run on the host would disturb each other.
    cards = [each for each in devices if each.torch_device != "cpu"]
    teams = filter(None, [cards, *([each] for each in devices if each not in cards)])
    executors = (timeouts.executors(team, display.note) for team in teams)
    models = {each.hardware.id for each in devices}
    quiet = not display.messages.is_terminal
    # Drawing takes a core from whatever is being timed, so the bar moves only between entries.
    with Progress(
        console=display.messages, auto_refresh=False, transient=True, disable=quiet
    ) as bar:
        task = bar.add_task("verifying", total=sum(e.device in models for e in table.entries))

        def finished(verified: Verified) -> None:
            if store:
                _keep(store, table, verified)
            _say_finished(verified, quiet)
            bar.update(task, advance=1, refresh=True)

        verification = verify(table, executors, tolerance, finished)

    errors = _errors(verification, fail_slower)
    _show(verification, errors, as_json)
    if output:
        export(heeding_output(verification.renewed(), output), output)
        display.say(f"wrote {output}")
    elif not store and any(_changes(each) or each.failures for each in verification.verified):
        display.note(f"{file} is unchanged; -o FILE writes the renewed table")
    for error in errors:
        display.say(f"error: {error}")
    if verification.interrupted:
        display.say("interrupted: the entries that were not reached stay as they were")
        raise typer.Exit(app.INTERRUPTED)
    if errors:
        raise typer.Exit(app.FAILED)


def _parse_percent(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) *(%?)", text.strip())
    # A bare 0.05 could mean either a share or a percentage.
    if not match or (not match[2] and 0 < float(match[1]) < 1):
        raise InputError(f"--fail-slower {text!r} is not a percentage; write it as 5%")
    return float(match[1]) / 100


def _devices(table: Table, names: str | None) -> list[Device]:
    tuned = {entry.device for entry in table.entries}
    if names is None:
        wanted = ["cpu"]
        for hardware in map(table.devices.__getitem__, sorted(tuned)):
            if hardware.origin != Origin.SIMULATED and hardware.kind == "gpu":
                wanted.append("auto")
            elif hardware.id in ("interpreter", "stand-in"):
                wanted.append(hardware.id)
        present = find_devices(",".join(dict.fromkeys(wanted)), display.note)
    else:
        present = find_devices(names, display.note)
        for each in present:
            require_runnable(each, [])
    devices = [each for each in present if each.hardware.id in tuned]
    if not devices:
        here = ", ".join(dict.fromkeys(each.hardware.id for each in present))
        mismatch = f"the entries are for {', '.join(sorted(tuned))}, and none is for {here}"
        if names is not None:
            raise InputError(f"{mismatch}; name another --device")
        display.note(mismatch)
    for each in devices:
        for note in each.notes():
            display.note(note)
    return devices


def _keep(store: "Store", table: Table, verified: Verified) -> None:
    old = verified.old
    toolchain = current_toolchain(table.devices[old.device])
    # Or a later sweep would race them again on the strength of their old trials.
    for trial in verified.failures:
        store.add_trial(old.device, old.problem, toolchain, trial)
    # Under its own toolchain, an entry that could not be renewed is as good as it ever was.
    raced = verified.raced or old.toolchain == toolchain
    if (kept := verified.kept if raced else old.heeding(verified.kept.findings)) != old:
        store.put_result(kept)


def _say_finished(verified: Verified, to_a_log: bool) -> None:
    problem = verified.old.problem
    for trial in verified.failures:
        display.say(f"{problem}: {trial.state}: {trial.blueprint}: {trial.detail}")
    if to_a_log:
        display.say(f"{problem}: {verified.verdict}")


def _changes(verified: Verified) -> list[str]:
    """How the toolchain that it was renewed under differs from its old one."""
    return verified.old.toolchain.changes(verified.old.toolchain_in(verified.kept))


def _ratio(verified: Verified) -> float | None:
    old, raced = verified.old, verified.raced
    if raced is None or verified.verdict == Verdict.INCOMPARABLE:
        return None
    if old.toolchain.timing != raced.toolchain.timing:
        return None
    return round(leading(raced).time_us / leading(old).time_us, 4)


def _errors(verification: Verification, fail_slower: str | None) -> list[str]:
    table = verification.table
    bundled = filter(None, (binaries_of(table, device) for device in table.devices))
    errors = [f"{fault}; export the bundle again" for each in bundled if (fault := each.damage())]
    for each in verification.verified:
        problem = each.old.problem
        if each.verdict == Verdict.ERROR:
            errors.append(f"not verified: {each.error}")
        elif each.verdict == Verdict.BROKEN:
            successor = each.kept.winner().blueprint
            errors.append(
                f"{problem}: its winner failed; once renewed, it is served by {successor}"
            )
        elif each.verdict == Verdict.SLOWER and fail_slower is not None:
            errors.append(
                f"{problem} is slower: it takes {_ratio(each):.2f}x its stored time, past "
                f"--fail-slower {fail_slower}"
            )
    if fail_slower is not None and not (verification.verified or verification.interrupted):
        errors.append("no entry is for a device here, so --fail-slower had nothing to compare")
    return errors


def _document(verified: Verified) -> Json:
    old, raced = verified.old, verified.raced
    return display.result_document(verified.kept) | {
        "verdict": verified.verdict,
        "renewed": _changes(verified),
        "old_strategy": old.winner().blueprint.strategy,
        "was_us": leading(old).time_us,
        "now_us": raced and leading(raced).time_us,
        "ratio": _ratio(verified),
        "vendor_was_us": old.vendor.time_us,
        "vendor_now_us": raced and raced.vendor.time_us,
        "failures": [
            {"blueprint": trial.blueprint.to_json(), "state": trial.state, "detail": trial.detail}
            for trial in verified.failures
        ],
    }


def _row(verified: Verified) -> list[object]:
    figures = _document(verified)
    was, now, ratio = figures["old_strategy"], figures["strategy"], figures["ratio"]
    return [
        verified.old.problem,
        now if was == now else f"{now} (was {was})",
        *(display.microseconds(figures[key]) for key in ("was_us", "now_us")),
        ratio and f"{ratio:.2f}x",
        *(display.microseconds(figures[key]) for key in ("vendor_was_us", "vendor_now_us")),
        f"{verified.verdict}, renewed" if figures["renewed"] else verified.verdict,
    ]


def _show(verification: Verification, errors: Sequence[str], as_json: bool) -> None:
    verified, left = verification.verified, verification.unverified()
    if as_json:
        display.print_json(
            {
                "results": [_document(each) for each in verified],
                "unverified": [{"device": e.device, "problem": e.problem.to_json()} for e in left],
                "errors": errors,
                "interrupted": verification.interrupted,
            }
        )
    else:
        for device, own in groupby(verified, lambda each: each.old.device):
            display.print_table(_HEADERS, map(_row, own), title=device)
    for caveat in display.caveats([each.kept for each in verified]):
        display.note(caveat)
    for verdict, count in Counter(each.verdict for each in verified).items():
        if verdict in _NOTES:
            display.note(f"{count} of {len(verified)} {_NOTES[verdict]}")
    if spared := sum(bool(e.raced and e.raced.contended > e.kept.contended) for e in verified):
        display.note(f"{spared} of {len(verified)} keep their old times: the device was contended")
    for device, count in Counter(entry.device for entry in left).items():
        display.note(f"not verified, and kept as they were: the {count} entries for {device}")
