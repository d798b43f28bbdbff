"""The `cubek-run` command."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from cubek.cli import app, display
from cubek.cli.problem_options import field_options, problem_of
from cubek.cli.results import StalePolicy, open_results
from cubek.core.blueprint import Blueprint
from cubek.core.errors import CubekError, InputError
from cubek.core.hardware import Origin
from cubek.core.problem import GemmProblem
from cubek.kernels.discovery import find_device
from cubek.kernels.selection import FORCED_SUFFIX, check_name, forced_name, strategy_names
from cubek.lookup.table import Table
from cubek.workloads.spelling import Spelling, Values, typed_spellings

cli = app.new_app("Run one problem as it would be served, check it, and time it beside torch.")


def _read_blueprint(path: Path) -> Blueprint:
    """A blueprint on its own, or in an object under "blueprint" as `--json` prints it."""
    try:
        data = json.loads(path.read_bytes())
        return Blueprint.from_json(data.get("blueprint", data) if isinstance(data, dict) else data)
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"cannot read a blueprint from {path} ({cause}); save one from "
            "`cubek-tune candidates --json`"
        ) from None


def _choice(strategy: str | None, blueprint: Path | None) -> Blueprint | str | None:
    if strategy is not None and blueprint:
        raise InputError("give --strategy or --blueprint, not both: a blueprint names its strategy")
    if strategy is not None and strategy.endswith(FORCED_SUFFIX):
        named = (name for name in strategy_names() if forced_name(name) == strategy)
        inferred = next(named, strategy.removesuffix(FORCED_SUFFIX))
        check_name(inferred)
        raise InputError(
            f"{strategy} runs a blueprint that it is handed: save one from `cubek-tune candidates "
            f"--strategy {inferred} --json` and give it with --blueprint FILE, or give "
            f"--strategy {inferred} to let it pick"
        )
    return _read_blueprint(blueprint) if blueprint else strategy


def _winners(table: str | None, db: str | None) -> Table:
    from cubek.runtime.sources.store import default_table, read_table

    if table:
        return read_table(table)
    if db:
        return open_results(None, db)[0]
    return default_table()


def _run(
    problem: GemmProblem,
    device: str,
    choice: Blueprint | str | None,
    winners: Table,
    stale: str,
    as_json: bool,
) -> None:
    from cubek.runtime.dispatch.staleness import parse_stale
    from cubek.runtime.single_run import rehearse

    target = find_device(device, display.note)
    run = rehearse(target, problem, winners, choice, display.note, parse_stale(stale))
    served = run.plan.blueprint
    forced = isinstance(choice, Blueprint) and not served.is_vendor
    name = forced_name(served.strategy) if forced else served.strategy
    if as_json:
        display.print_json(
            {
                "problem": problem.to_json(),
                "device": target.hardware.id,
                "strategy": name,
                "blueprint": served.to_json(),
                "match": run.plan.match,
                "source": run.plan.source and run.plan.source.to_json(),
                "sources": [source.to_json() for source in run.plan.sources],
                "time_us": run.timing.time_us,
                "spread_us": run.timing.spread_us,
                "host_us": run.timing.host_us,
                "vendor_us": run.vendor.time_us,
                "error": run.verdict.error,
            }
        )
    else:
        borrowed = f", from {run.plan.source}" if run.plan.match == "nearest" else ""
        rate_unit = "TFLOP/s" if problem.in_type.is_float else "TOP/s"
        lines = {
            "problem": f"{problem} on {target.hardware.id}",
            "match": f"{run.plan.match}{borrowed}",
            "sources": f"\n{'':9}".join(map(str, run.plan.sources)),
            "strategy": f"{name} {served.summary}".strip(),
            "time": f"{display.microseconds(run.timing.time_us)} us, "
            f"{problem.operations / run.timing.time_us / 1e6:.3g} {rate_unit}",
            "vendor": f"{display.microseconds(run.vendor.time_us)} us, "
            f"{run.vendor.time_us / run.timing.time_us:.2f}x our time",
            "error": f"{run.verdict.error} against float64",
        }
        if not borrowed:
            del lines["sources"]
        if served.is_vendor:
            del lines["vendor"]
        print("\n".join(f"{label:9}{text}" for label, text in lines.items()))
    if target.hardware.origin == Origin.SIMULATED:
        display.note(f"{target.name} proves results; its times say nothing about a card")
    if run.verdict.fault and not served.is_vendor:
        raise CubekError(f"{served} gave a wrong result: {run.verdict.fault}")


def _command(spelling: Spelling) -> Callable[..., None]:
    @app.with_groups(options=field_options(spelling))
    def command(
        text: Annotated[str, typer.Argument(metavar=spelling.metavar, help=spelling.syntax)],
        options: Values,
        device: app.DeviceName = "auto",
        strategy: Annotated[
            str | None, typer.Option(metavar="NAME", help="Let this strategy pick its blueprint.")
        ] = None,
        blueprint: Annotated[
            Path | None, typer.Option(metavar="FILE", help="Force the blueprint in this JSON file.")
        ] = None,
        table: Annotated[
            str | None,
            typer.Option(metavar="PATH", help="Serve from this table or bundle, not the store."),
        ] = None,
        stale: StalePolicy = "vendor",
        db: app.Db = None,
        as_json: app.Json = False,
    ) -> None:
        problem, choice = problem_of(spelling.op, text, options), _choice(strategy, blueprint)
        _run(problem, device, choice, _winners(table, db), stale, as_json)

    return command


for op, spelling in typed_spellings().items():
    cli.command(op, help=spelling.run_help)(_command(spelling))


def main() -> None:
    app.run(cli)


if __name__ == "__main__":
    main()
