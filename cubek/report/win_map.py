"""Which blueprint wins at which sizes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from cubek.core.blueprint import Blueprint
from cubek.core.problem import Problem
from cubek.core.wording import clipped, ratio, share
from cubek.report.canvas import (
    INK,
    VENDOR,
    WIDTH_PT,
    Chart,
    Point,
    Symbol,
    canvas,
    log_axis,
)
from cubek.report.standings import Standing, largest_groups, spread

MAX_MAPS = 4
MAX_MAPPED_PROBLEMS = 400

_MAX_ROWS = 24  # with more, the second axis is a scale
_NAMED_SHARE = 0.75  # of our wins should have a symbol of their own
_TIMES = "\N{MULTIPLICATION SIGN}"
# Shapes differ too, for those who cannot tell the colours apart.
_SYMBOLS = (
    Symbol("#2f7fe8", "circle"),
    Symbol("#e8890c", "square"),
    Symbol("#1fa06b", "triangle"),
    Symbol("#d6458f", "diamond"),
    Symbol("#8a5cf0", "square"),
    Symbol("#19aec4", "diamond"),
    Symbol("#b08a3c", "circle"),
    Symbol("#e0483d", "triangle"),
)
_OTHERS, _VENDORS = Symbol(INK, "ring"), Symbol(VENDOR, "cross")


def _sizes(problem: Problem) -> tuple[int, ...]:
    gemm = problem.product.gemm if problem.product else None
    return (gemm.m, gemm.n, gemm.k) if gemm else problem.extents


def _with_first_setting(blueprint: Blueprint) -> str:
    """That is the block on a GPU, and the register tile on a CPU."""
    return f"{blueprint.strategy} {blueprint.summary.partition(' ')[0]}".strip()


def _naming(winners: Sequence[Blueprint]) -> Callable[[Blueprint], str]:
    """The finest names for which the symbols suffice. Tuning gives most problems their own."""
    namings: tuple[Callable[[Blueprint], str], ...] = (str, _with_first_setting)
    for naming in namings:
        commonest = Counter(map(naming, winners)).most_common(len(_SYMBOLS))
        if sum(count for _, count in commonest) >= _NAMED_SHARE * len(winners):
            return naming
    if len({blueprint.strategy for blueprint in winners}) == 1:
        return _with_first_setting
    return lambda blueprint: blueprint.strategy


def win_maps(name: str, standings: Sequence[Standing]) -> list[Chart]:
    """One for each of the commonest operations and dtypes, or users' kernels."""
    groups = largest_groups(standings, lambda each: each.result.problem.caption, MAX_MAPS).items()
    return [_map(f"{name}-{index}", *group) for index, group in enumerate(groups)]


def _size_label(size: float) -> str:
    for unit, suffix in ((2**30, "G"), (2**20, "M"), (2**10, "k")):
        if size >= unit:
            return f"{size / unit:.4g}{suffix}"
    return f"{size:.4g}"


def _heights(sizes: Sequence[tuple[int, ...]], rows: Sequence[tuple[int, ...]]) -> list[float]:
    if not rows:
        return [min(sum(map(math.log2, each[1:])), 128) for each in sizes]
    # Problems that differ only in layout, batch or epilogue would hide one another.
    alike, placed = Counter(sizes), Counter[tuple[int, ...]]()
    heights = []
    for each in sizes:
        placed[each] += 1
        heights.append(rows.index(each[1:]) + placed[each] / (alike[each] + 1) - 0.5)
    return heights


def _map(name: str, family: str, group: Sequence[Standing]) -> Chart:
    shown = spread(group, MAX_MAPPED_PROBLEMS)
    sizes = [_sizes(each.result.problem) for each in shown]
    rows = sorted({each[1:] for each in sizes}, key=lambda rest: (math.prod(rest), rest))
    rows = rows if len(rows) <= _MAX_ROWS else []
    heights = _heights(sizes, rows)
    winners = [each.own.blueprint for each in shown if each.own and each.serves]
    naming = _naming(winners)
    commonest = Counter(map(naming, winners)).most_common(len(_SYMBOLS))
    symbols = {label: symbol for (label, _), symbol in zip(commonest, _SYMBOLS, strict=False)}

    points: dict[Symbol, list[Point]] = defaultdict(list)
    for each, (first, *_), height in zip(shown, sizes, heights, strict=True):
        symbol, winner = _VENDORS, "vendor"
        if each.own and each.serves:
            symbol = symbols.get(naming(each.own.blueprint), _OTHERS)
            winner = f"{each.own.blueprint}, {ratio(each.own_speedup)}"
        points[symbol].append(Point(math.log2(first), height, f"{each.result.problem}\n{winner}"))

    is_users = shown[0].is_users
    labels = [clipped(_TIMES.join(map(str, rest)), 18) for rest in rows]
    left_pt = 24 + 5.6 * max(map(len, labels), default=4)
    height_pt = max(90, 48 + 15 * len(rows)) if rows else 240
    with canvas(name, WIDTH_PT, height_pt, left_pt) as chart:
        for symbol, own in points.items():
            chart.dots(own, symbol, 44 if len(shown) < 150 else 20)
        across = log_axis((math.log2(each[0]) for each in sizes), 2, _size_label)
        chart.x_axis("first key" if is_users else "M", *across)
        upward = "other keys" if is_users else f"N {_TIMES} K"
        if rows:
            chart.y_axis(upward * any(labels), (-0.6, len(rows) - 0.4), dict(enumerate(labels)))
        else:
            chart.y_axis(upward, *log_axis(heights, 2, _size_label))
        svg = chart.svg("A map of the winners by size")
    vendor = "its first config" if is_users else "vendor"
    named = {symbol: label for label, symbol in symbols.items()}
    named |= {_OTHERS: "others of ours", _VENDORS: vendor}
    key = [
        (symbol, f"{clipped(label)}\N{NO-BREAK SPACE}({len(points[symbol])})")
        for symbol, label in named.items()
        if symbol in points
    ]
    return Chart(svg, family, share(len(shown), len(group)), key)
