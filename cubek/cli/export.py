"""`cubek-tune export`."""

from pathlib import Path
from typing import Annotated

import typer

from cubek.cli import app, display
from cubek.cli.results import heeding_output, open_results, require_results, say_caveats
from cubek.core.codec import Json, encode
from cubek.core.errors import InputError
from cubek.db.location import locate
from cubek.kernels.binaries import package
from cubek.lookup.borrowing import Loss
from cubek.lookup.bundle import check_place, write_bundle
from cubek.lookup.exporter import check_export, export
from cubek.lookup.loader import is_database
from cubek.lookup.pruner import prune
from cubek.lookup.table import Table


def export_command(
    file: Annotated[
        Path, typer.Argument(help="A .json table, a .py module, a .csv report or a bundle.")
    ],
    compiled: Annotated[
        bool,
        typer.Option(
            "--compiled",
            help="Write a folder with the binaries too, so that serving compiles none.",
        ),
    ] = False,
    max_kernels: Annotated[
        int | None,
        typer.Option(metavar="N", help="Keep the N blueprints that lose least, for each device."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="TABLE", help="Export this table or bundle, not the store."),
    ] = None,
    db: app.Db = None,
    as_json: app.Json = False,
) -> None:
    """Write the store's winners, with their evidence, to one file or a bundle."""
    if is_database(file) and file.resolve() == Path(str(locate(source or db))).resolve():
        raise InputError(f"{file} is the store itself; export to another file")
    (check_place if compiled else check_export)(file)
    table, store = open_results(source, db)
    if store:
        require_results(table, store.location)
    table = heeding_output(table, file)
    pruned = None if max_kernels is None else prune(table, max_kernels)
    table = pruned.table if pruned else table
    bundle = None
    if compiled:
        bundle = _export_bundle(table, file)
    else:
        export(table, file)
    ours = sum(not entry.winner().blueprint.is_vendor for entry in table.entries)
    if as_json:
        barred = sum(entry.no_vendor for entry in table.entries)
        counts = {"entries": len(table), "own_winners": ours, "no_vendor": barred}
        cut = pruned and {key: getattr(pruned, key) for key in ("geomean", "worst", "dropped")}
        losses = {"loss": encode(table.loss), "pruning": cut, "bundle": bundle}
        display.print_json({"file": str(file), "devices": list(table.devices), **counts, **losses})
    display.say(f"wrote {file}: {len(table)} entries, {ours} won by our kernels")
    if bundle:
        size = f"{bundle['bytes'] / 1e3:,.0f} kB of binaries"
        display.say(f"it is a folder, with {size}; copy all of it")
    if pruned:
        borrowing = f"; {pruned.dropped} more kept no kernel, and borrow one at an unmeasured loss"
        display.say(
            f"with --max-kernels {max_kernels}, {len(table)} tuned shapes take "
            f"{pruned.geomean:.3f}x their best time (worst {pruned.worst:.2f}x)"
            f"{borrowing * bool(pruned.dropped)}"
        )
    for device, loss in table.loss.items():
        if loss.measured:
            display.say(f"on {device}, {_in_words(loss)}")
    say_caveats(table)


def _export_bundle(table: Table, folder: Path) -> Json:
    left_out: list[str] = []

    def leave_out(what: str) -> None:
        left_out.append(what)
        display.say(f"warning: the bundle goes without {what}")

    display.say("compiling the winners for every shape that may borrow them")
    packages = package(table, leave_out)
    write_bundle(table, packages, folder)
    binaries = {
        tuple(files.values()) for each in packages.values() for files in each.contents.values()
    }
    size = sum(len(content) for files in binaries for content in files)
    return {"binaries": len(binaries), "bytes": size, "left_out": left_out}


def _in_words(loss: Loss) -> str:
    return (
        f"a shape left out takes {loss.geomean:.3f}x its best time (worst {loss.worst:.2f}x), "
        f"measured on {loss.measured} of {loss.measured + loss.unmeasured + loss.isolated}"
    )
