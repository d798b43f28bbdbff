"""Tables and documents go to stdout; progress and messages go to stderr."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console

from cubek.core.blueprint import Blueprint
from cubek.core.codec import Json
from cubek.core.result import Result
from cubek.lookup.document import one_item_a_line
from cubek.lookup.exporter import summarize

_UNWRAPPED = 1000  # columns, for a pipe or a file
_LONG = 1000  # items

messages = Console(stderr=True, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    messages.print(message, soft_wrap=True)


def note(message: str) -> None:
    say(f"note: {message}")


def print_json(document: Json) -> None:
    # Indenting takes Python's slow encoder, and nobody reads so long a document unaided.
    is_long = any(isinstance(each, list) and len(each) > _LONG for each in document.values())
    print(one_item_a_line(document, json.dumps) if is_long else json.dumps(document, indent=2))


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _fit(columns: Sequence[Sequence[str]], room: int) -> list[int]:
    """Widths that total `room` if they can. Headers wrap first, then cells, but never a word."""

    def longest(texts: Iterable[str]) -> int:
        return max(map(_width, texts), default=0)

    if sum(whole := list(map(longest, columns))) <= room:
        return whole
    widths = [longest(" ".join(column).split()) for column in columns]
    for wanted in ([longest(column[1:]) for column in columns], whole):
        while sum(widths) < room:
            short = [index for index, width in enumerate(widths) if width < wanted[index]]
            if not short:
                break
            widths[min(short, key=lambda index: wanted[index] - widths[index])] += 1
    return widths


def _wrapped(text: str, width: int) -> list[str]:
    if _width(text) <= width and "\n" not in text:
        return [text]
    lines: list[str] = []
    for word in text.split():
        if lines and _width(longer := f"{lines[-1]} {word}") <= width:
            lines[-1] = longer
        else:
            lines.append(word)
    return lines


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """A header that starts with ">" is of a column of numbers.

    Rich's own tables take a millisecond a row. A line that is still too long is left to the
    terminal, which reads better than a shape or a time cut in two.
    """
    console = Console(markup=False, emoji=False, highlight=False)
    names = [header.removeprefix(">") for header in headers]
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    columns, gaps = list(zip(names, *cells, strict=True)), len(headers) - 1
    room = console.width if console.is_terminal else _UNWRAPPED
    for gap in (2, 1):
        widths = _fit(columns, room - gap * gaps)
        if (total := sum(widths) + gap * gaps) <= room:
            break
    pads = [str.rjust if header.startswith(">") else str.ljust for header in headers]

    def text_of(row: Sequence[str]) -> str:
        return "\n".join(
            (" " * gap).join(
                pad(part, width + len(part) - _width(part))
                for pad, part, width in zip(pads, line, widths, strict=True)
            )
            for line in zip_longest(*map(_wrapped, row, widths), fillvalue="")
        )

    console.print(*filter(None, (title, text_of(names))), sep="\n", style="bold", soft_wrap=True)
    rule = "-" if console.options.ascii_only else "\N{BOX DRAWINGS LIGHT HORIZONTAL}"
    print("\n".join([rule * total, *map(text_of, cells)]), file=console.file, flush=True)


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


_blueprint_document = lru_cache(4096)(Blueprint.to_json)  # many entries share each


def result_document(result: Result) -> Json:
    own = result.own()
    return {
        "problem": result.problem.to_json(),
        **summarize(result),
        "blueprint": _blueprint_document(result.winner().blueprint),
        "own_blueprint": own and _blueprint_document(own.blueprint),
    }


def caveats(results: Sequence[Result]) -> list[str]:
    """What a reader of these results could be misled by."""
    unwon = [result for result in results if result.winner().blueprint.is_vendor]
    lost = [result for result in unwon if not result.keeps_our_layout]
    users = [not result.problem.product for result in lost if not result.contended]
    counts = {
        "won by the vendor: torch's own call serves there": users.count(False),
        "won by the vendor, which for your own kernel is its first config": users.count(True),
        "not plainly won by the vendor: ours serves there, so that the weight is held only once": (
            len(unwon) - len(lost)
        ),
        "tuned with --no-vendor: ours serves even where torch is faster, until a sweep without "
        "the flag": sum(result.no_vendor and bool(result.finalists) for result in results),
        "contended: another process used the device, so the race does not count; sweep again "
        "when it is quiet": sum(result.contended for result in results),
        "won by ours by less than its call costs: torch serves there, unless a CUDA graph hides "
        "that cost": sum(not result.winner(captured=True).blueprint.is_vendor for result in lost),
    }
    return [f"{count} of {len(results)} {what}" for what, count in counts.items() if count]
