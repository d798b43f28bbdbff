"""Tables and documents go to stdout; progress and messages go to stderr."""

import json
from collections.abc import Iterable, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from cubek.core.codec import Json
from cubek.core.result import Result
from cubek.lookup.writing import summarize

_UNWRAPPED = 1000  # columns, for a pipe or a file

messages = Console(stderr=True, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    messages.print(message, soft_wrap=True)


def note(message: str) -> None:
    say(f"note: {message}")


def print_json(document: Json) -> None:
    print(json.dumps(document, indent=2))


def _fit(columns: Sequence[Sequence[str]], room: int) -> list[int]:
    """Widths that total `room` if they can. Headers wrap first, then cells, but never a word."""

    def longest(texts: Iterable[str]) -> int:
        return max(map(cell_len, texts), default=0)

    widths = [longest(" ".join(column).split()) for column in columns]
    for wanted in ([longest(column[1:]) for column in columns], list(map(longest, columns))):
        while sum(widths) < room:
            short = [index for index, width in enumerate(widths) if width < wanted[index]]
            if not short:
                break
            widths[min(short, key=lambda index: wanted[index] - widths[index])] += 1
    return widths


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """A header that starts with ">" is of a column of numbers."""
    console = Console(markup=False, emoji=False, highlight=False)
    names = [header.removeprefix(">") for header in headers]
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    columns, gaps = list(zip(names, *cells, strict=True)), len(headers) - 1
    room = console.width if console.is_terminal else _UNWRAPPED
    for gap in (2, 1):
        widths = _fit(columns, room - gap * gaps)
        if sum(widths) + gap * gaps <= room:
            break
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    for name, header, width in zip(names, headers, widths, strict=True):
        table.add_column(name, justify="left" if name == header else "right", width=width)
    for row in cells:
        table.add_row(*row)
    if title:
        console.print(title, style="bold", soft_wrap=True)
    # A line that the terminal wraps reads better than a shape or a time cut in two.
    console.size = (_UNWRAPPED + room, console.height)
    console.print(table)


def microseconds(time_us: float | None) -> str | None:
    return None if time_us is None else f"{time_us:,.{1 if time_us < 1000 else 0}f}"


RESULT_HEADERS = ("problem", "winner", ">time us", ">vendor us", ">ratio", ">TFLOP/s", ">ours us")


def result_row(result: Result, *remarks: str) -> list[object]:
    """The ratio is the vendor's time over the winner's: above 1 is a gain."""
    figures = summarize(result)
    marks = ", ".join(filter(None, (*remarks, "contended" * result.contended)))
    return [
        result.problem,
        f"{figures['strategy']} ({marks})" if marks else figures["strategy"],
        microseconds(figures["time_us"]),
        microseconds(figures["vendor_us"]),
        f"{figures['vendor_us'] / figures['time_us']:.2f}x",
        figures["tflops"] and f"{figures['tflops']:.3g}",
        microseconds(figures["own_us"]),
    ]


def result_document(result: Result) -> Json:
    own = result.own()
    return {
        "problem": result.problem.to_json(),
        **summarize(result),
        "blueprint": result.winner().blueprint.to_json(),
        "own_blueprint": own and own.blueprint.to_json(),
    }


def caveats(results: Sequence[Result]) -> list[str]:
    """What a reader of these results could be misled by."""
    lost = (r for r in results if r.winner().blueprint.is_vendor and not r.contended)
    users = [not result.problem.product for result in lost]
    counts = {
        "won by the vendor: torch's own call serves there": users.count(False),
        "won by the vendor, which for your own kernel is its first config": users.count(True),
        "tuned with --no-vendor: ours serves even where torch is faster, until a sweep without "
        "the flag": sum(result.no_vendor and bool(result.finalists) for result in results),
        "contended: another process used the device, so the race does not count; sweep again "
        "when it is quiet": sum(result.contended for result in results),
        "won by ours only inside a CUDA graph: outside one, launching it costs more than it "
        "saves": sum(
            result.winner().blueprint.is_vendor
            and not result.winner(captured=True).blueprint.is_vendor
            for result in results
        ),
    }
    return [f"{count} of {len(results)} {what}" for what, count in counts.items() if count]
