"""`cubek-tune engine`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from cubek.autotune.sweep.run import Report
from cubek.autotune.sweep.tuner import DEFAULT_TRIALS, Options
from cubek.cli import app, display
from cubek.cli.sweep import Site, finish, read_search, read_site, report_document, run_sweep
from cubek.core.errors import InputError
from cubek.core.fields import parse_choice, parse_extent
from cubek.core.hardware import Origin
from cubek.core.problem import Problem
from cubek.core.result import Result
from cubek.core.types import parse_dtype
from cubek.kernels.device import Device
from cubek.ops.engine import files, recording
from cubek.ops.engine.installed import installed
from cubek.ops.engine.logs import Given
from cubek.ops.engine.names import Name, file_names
from cubek.ops.engine.output import Output, Written
from cubek.ops.engine.problem import DTYPES, ENGINES, KERNELS, EngineProblem
from cubek.ops.engine.sources import Layers, read_layers
from cubek.ops.engine.space import Config
from cubek.workloads.models.problems import parse_tokens
from cubek.workloads.ranges import Span
from cubek.workloads.work import Work

_FILE_BUDGET_S = 15 * 60

_Defaults = dict[str, files.Entries]  # by file name


def _read_given(
    hidden: Annotated[
        int | None, typer.Option(metavar="N", help="For a log with no model: the hidden size.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="N", help="For a log with no model: a token's experts.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="That the engine runs the model in.", show_default="the model's"),
    ] = None,
) -> Given:
    return Given(
        hidden if hidden is None else parse_extent("--hidden", hidden),
        top_k if top_k is None else parse_extent("--top-k", top_k),
        dtype and parse_dtype(dtype, DTYPES),
    )


def _token_counts(texts: Sequence[str]) -> list[int]:
    counts = set()
    for each in parse_tokens(texts) or files.TOKENS:
        ends = (each.low, each.high) if isinstance(each, Span) else (each, each)
        counts |= {*ends, *(count for count in files.TOKENS if ends[0] < count < ends[1])}
    return sorted(counts)


@app.with_groups(given=_read_given, options=read_search, site=read_site)
def engine_command(
    *,
    engine: Annotated[str, typer.Argument(metavar="vllm|sglang")],
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL_OR_LOG...",
            help="A config.json, its folder or a downloaded model's id; or the engine's log.",
        ),
    ],
    folder: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="For the files. Those in it are raced."),
    ],
    tp: Annotated[
        int | None,
        typer.Option(metavar="N", help="For a model: tensor-parallel ranks.", show_default="1"),
    ] = None,
    tokens: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COUNTS", help="As 512, 1,16,64 or 1..256.", show_default="the engines' 18"
        ),
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="moe or dense.", show_default="both")] = None,
    given: Given,
    options: Options,
    site: Site,
    as_json: app.Json = False,
) -> None:
    """Tune vLLM's or SGLang's own kernels, and write the files that it reads."""
    engine, counts = parse_choice("engine", engine, tuple(ENGINES)), _token_counts(tokens or ())
    kernels = KERNELS if kernel is None else [parse_choice("--kernel", kernel, KERNELS)]
    output = Output(folder, installed(engine), display.note)
    output.check()
    tp = tp if tp is None else parse_extent("--tp", tp)
    read = read_layers(engine, sources, tp, given, display.note)
    if not (layers := [each for each in read.problems if each.kernel in kernels]):
        raise InputError(f"nothing here runs on the {kernel} kernel; remove --kernel")
    # A budget goes by calls times time, and a layer's time grows about as the root of its tokens.
    works = site.share(
        [
            Work(replace(layer, tokens=count), math.isqrt(counts[-1] // count))
            for layer in layers
            for count in counts
        ]
    )
    if math.isinf(options.budget_s) and options.trials == DEFAULT_TRIALS:
        options = replace(options, budget_s=_FILE_BUDGET_S * len(layers))
    with TemporaryDirectory(prefix="cubek-") as scratch, site.devices(works, [Path(scratch)]) as on:
        cards = list({each.hardware.name: each for each in on.devices}.values())
        _check_cards(cards, layers, read, output)
        layers = _writable(cards, layers, output)
        on = replace(on, works=[x for x in on.works if _layer_of(x.problem) in layers])
        defaults = _defaults(cards, layers, counts)
        compiler = str(cards[0].compiler())
        users = (each for x in KERNELS for each in output.users_listings(x, compiler))
        files.stage(Path(scratch), users, defaults)
        report = run_sweep(on, options, site.db)
    written = _write(output, report, cards, layers, defaults)
    _show(report, written, output.commands(written), as_json)
    finish(report)


def _check_cards(
    cards: Sequence[Device], layers: Sequence[EngineProblem], read: Layers, output: Output
) -> None:
    for card in cards:
        output.check_against_live(str(card.compiler()))
        for layer in layers:  # a damaged file is better found now
            output.existing(layer, card.hardware, str(card.compiler()))
        if card.hardware.origin == Origin.SIMULATED:
            display.note(f"the files are named for {card.name}, so that no engine reads them")
    here = {Name.of(layer, card.hardware.name).device for layer in layers for card in cards}
    for device in sorted({name.device for name in read.logged} - here):
        display.note(f"a log is of {device}, which will not read the files that are tuned here")


def _layer_of(problem: Any) -> EngineProblem:
    layer: EngineProblem = replace(problem, tokens=1)
    return layer


def _writable(
    cards: Sequence[Device], layers: Sequence[EngineProblem], output: Output
) -> list[EngineProblem]:
    kept = dict.fromkeys(layers)
    for card, layer in ((card, layer) for card in cards for layer in layers):
        if output.has_untimed_half(layer, card.hardware, str(card.compiler())):
            name = file_names(layer, card.hardware)[0]
            display.note(f"{name} is left as it is, since its _down file cannot be raced")
            kept.pop(layer, None)
    if not kept:
        raise InputError("no file is left to tune; the engine already has its own for these layers")
    return list(kept)


def _defaults(
    cards: Sequence[Device], layers: Sequence[EngineProblem], counts: Sequence[int]
) -> _Defaults:
    found: _Defaults = defaultdict(dict)
    problems = [
        replace(x, tokens=count) for x in layers for count in sorted({*counts, *files.TOKENS})
    ]
    for card in cards:
        for problem, config in recording.defaults(card, problems).items():
            found[file_names(problem, card.hardware)[0]][problem.tokens] = config
    return found


def _write(
    output: Output,
    report: Report,
    cards: Sequence[Device],
    layers: Sequence[EngineProblem],
    defaults: _Defaults,
) -> list[Written]:
    results: dict[tuple[str, Problem], Result] = {
        (done.result.device, done.result.problem): done.result for done in report.outcomes
    }
    written = []
    for card, layer in ((card, layer) for card in cards for layer in layers):
        name = file_names(layer, card.hardware)[0]
        keys = {x: (card.hardware.id, replace(layer, tokens=x)) for x in defaults[name]}
        own = {tokens: results[key] for tokens, key in keys.items() if key in results}
        if own:
            written.append(output.write(layer, card.hardware, own, defaults[name]))
    return written


def _show(report: Report, written: Sequence[Written], commands: list[str], as_json: bool) -> None:
    if as_json:
        paths = [str(path) for each in written for path in each.paths]
        display.print_json(report_document(report) | {"files": paths, "commands": commands})
    for each in written:
        rows = []
        for tokens, choice in sorted(each.choices.items()):
            now = choice.timing.time_us
            was = choice.before_timing.time_us if choice.before_timing else None
            entry = "as before" if choice.config == choice.before else _summary(choice.config)
            times = map(display.microseconds, (now, was))
            rows.append([tokens, entry, *times, was and f"{was / now:.2f}x"])
        if not as_json:
            headers = (">tokens", "entry", ">time us", ">before us", ">ratio")
            display.print_table(headers, rows, title=str(each.paths[0]))
        if failed := [str(x) for x, choice in each.choices.items() if not choice.before_timing]:
            display.note(
                f"{each.paths[0].name}: the earlier entries for {', '.join(failed)} tokens did "
                "not pass the check, and are replaced wherever the file had them"
            )
    if contended := sum(done.result.contended for done in report.outcomes):
        display.note(
            f"another process used the device in {contended} of the races, so those entries are "
            "as before; run this again when it is quiet"
        )
    for error in report.errors:
        display.say(f"error: {error}")
    if commands and not as_json:
        display.say("To use them, run this where the engine starts:")
        print(*commands, sep="\n")


def _summary(config: Config) -> str:
    words = (
        f"{name.replace('BLOCK_SIZE_', '').removeprefix('num_')}={config[name]}" for name in config
    )
    return " ".join(sorted(words))
