"""One matplotlib chart as inline SVG that takes its font and colours from the page.

Only our own words and numbers go through matplotlib, which would read `$` as mathematics and warn
of glyphs that it lacks. Users' text goes in captions, keys and tooltips.
"""

import io
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from cubek.core.wording import clipped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, SOFT, LINE, CARD = "#1b2230", "#5b6577", "#e2e5eb", "#ffffff"
OURS, VENDOR, LOSS, BAD = "#1f6feb", "#7d8696", "#d9730d", "#cf222e"
_VARIABLES = {
    INK: "ink",
    SOFT: "soft",
    LINE: "line",
    CARD: "card",
    OURS: "ours",
    VENDOR: "vendor",
    LOSS: "loss",
    BAD: "bad",
}
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "font.family": "DejaVu Sans",
    "font.size": 8.5,
    "text.parse_math": False,
    "axes.edgecolor": LINE,
    "axes.labelcolor": SOFT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": LINE,
    "grid.linewidth": 0.6,
    "xtick.color": SOFT,
    "ytick.color": SOFT,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_MARKERS = {
    "circle": "o",
    "ring": "o",
    "square": "s",
    "triangle": "^",
    "diamond": "D",
    "cross": "X",
}
WIDTH_PT = 330  # its labels can then be read both on a phone and at half of a desktop's page
_PT_PER_INCH = 72

# Matplotlib's settings and font caches belong to the process, and a server renders on threads.
_MATPLOTLIB = threading.Lock()


@dataclass(frozen=True)
class Symbol:
    colour: str
    shape: str = "circle"

    @property
    def css_colour(self) -> str:
        return _themed(self.colour)


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tip: str = ""


@dataclass(frozen=True)
class Chart:
    svg: str
    caption: str = ""
    note: str = ""
    key: Sequence[tuple[Symbol, str]] = ()


def _themed(style: str) -> str:
    for colour, name in _VARIABLES.items():
        style = style.replace(colour, f"var(--{name})")
    return style


def short(value: float) -> str:
    """A tick's label."""
    return f"{value:,.0f}" if 1000 <= value < 1e6 else f"{value:.3g}"


def log_axis(
    values: Iterable[float], base: int, label: Callable[[float], str] = short
) -> tuple[tuple[float, float], dict[float, str]]:
    """Limits and ticks for `values`, which are logarithms already.

    Matplotlib's own logarithmic axes take several times as long, and overflow on odd tables.
    """
    values = list(values)
    low, high = min(values), max(values)
    margin = max(0.06 * (high - low), math.log(1.6, base))  # wide enough to hold a tick
    low, high = low - margin, high + margin
    powers = range(math.floor(low), math.ceil(high) + 1)
    factors = (1, 2, 5) if base == 10 and high - low < 2.5 else (1,)
    ticks = [(power + math.log(f, base), f * base**power) for power in powers for f in factors]
    inside = [(at, value) for at, value in ticks if low <= at <= high]
    return (low, high), {at: label(value) for at, value in inside[:: len(inside) // 9 + 1]}


class Canvas:
    def __init__(self, axes: "Axes") -> None:
        self.axes = axes
        self._tips: list[str] = []

    def x_axis(self, label: str, limits: tuple[float, float], ticks: dict[float, str]) -> None:
        self.axes.set_xticks(list(ticks), list(ticks.values()))
        self.axes.set(xlabel=label, xlim=limits)

    def y_axis(self, label: str, limits: tuple[float, float], ticks: dict[float, str]) -> None:
        self.axes.set_yticks(list(ticks), list(ticks.values()))
        self.axes.set(ylabel=label, ylim=limits)

    def dots(self, points: Sequence[Point], symbol: Symbol, size: float) -> None:
        """`size` is an area in square points."""
        if not points:
            return
        hollow = symbol.shape == "ring"
        drawn = self.axes.scatter(
            [point.x for point in points],
            [point.y for point in points],
            size * (0.75 if symbol.shape == "diamond" else 1),
            marker=_MARKERS[symbol.shape],
            facecolors="none" if hollow else symbol.colour,
            edgecolors=symbol.colour if hollow else "none",
            linewidths=0.9,
            clip_on=False,
            zorder=3,
        )
        if points[0].tip:
            # A link is the one thing that matplotlib will put around each point.
            drawn.set_urls([str(len(self._tips) + index) for index in range(len(points))])
            self._tips += [point.tip for point in points]

    def svg(self, description: str) -> str:
        written = io.StringIO()
        self.axes.figure.savefig(written, format="svg", transparent=True)  # type: ignore[union-attr]
        root = ElementTree.fromstring(written.getvalue())
        for element in list(root.iter()):
            self._tidy(element)
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description}
        return ElementTree.tostring(root, encoding="unicode", method="html")

    def _tidy(self, element: ElementTree.Element) -> None:
        """HTML needs no namespaces, and has one set of ids and styles for all its charts."""
        element.tag, element.tail = _local(element.tag), None
        element.attrib = {_local(name): value for name, value in element.attrib.items()}
        element[:] = [child for child in element if _local(child.tag) not in ("metadata", "style")]
        if element.tag != "text":
            element.text = None
        if style := element.get("style"):
            element.set("style", _themed(style))
        if element.tag == "g":
            element.attrib.pop("id", None)
        if element.tag == "a":
            title = ElementTree.Element("title")
            title.text = clipped(self._tips[int(element.attrib["href"])], 400)
            element.tag, element.attrib = "g", {}
            element.insert(0, title)


def _local(name: str) -> str:
    return name.rpartition("}")[2]


@contextmanager
def canvas(name: str, width_pt: float, height_pt: float, left_pt: float = 44) -> Iterator[Canvas]:
    """`name` must be the only one in its page: the SVG's ids are made from it."""
    with _MATPLOTLIB:
        import matplotlib
        from matplotlib.figure import Figure

        # A user's matplotlibrc must not change the page, or start LaTeX.
        settings = {**matplotlib.rcParamsDefault, **_SETTINGS, "svg.hashsalt": name}
        del settings["backend"]
        with matplotlib.rc_context(settings):
            figure = Figure((width_pt / _PT_PER_INCH, height_pt / _PT_PER_INCH))
            left, bottom = left_pt / width_pt, 32 / height_pt
            box = (left, bottom, 1 - left - 12 / width_pt, 1 - bottom - 8 / height_pt)
            yield Canvas(figure.add_axes(box))
