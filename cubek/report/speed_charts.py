"""How fast the results are: against the vendor, and against the device's peaks."""

import math
from collections import Counter
from collections.abc import Sequence

from cubek.autotune.sweep.budget import peak_tflops
from cubek.core.hardware import Hardware
from cubek.core.problem import GemmProblem
from cubek.core.wording import counted, number, ratio, share
from cubek.report.canvas import (
    INK,
    LOSS,
    OURS,
    SOFT,
    VENDOR,
    WIDTH_PT,
    Chart,
    Point,
    Symbol,
    canvas,
    log_axis,
)
from cubek.report.standings import Standing, bounded, largest_groups, spread

MAX_ROOFLINES = 4
MAX_ROOFLINE_PROBLEMS = 150

_BINS_PER_DOUBLING = 12
_WIDEST_DOUBLINGS = 3  # each way; the end bins take what lies beyond


def histogram(name: str, standings: Sequence[Standing]) -> Chart | None:
    """Every problem is in it, however many there are."""
    edge = _BINS_PER_DOUBLING * _WIDEST_DOUBLINGS
    counts = {"ours": Counter[int](), "vendor": Counter[int]()}
    for each in standings:
        if each.own_speedup:
            step = math.floor(math.log2(each.own_speedup) * _BINS_PER_DOUBLING)
            counts["ours" if each.serves else "vendor"][min(max(step, -edge), edge - 1)] += 1
    if not (totals := counts["ours"] + counts["vendor"]):
        return None
    steps = range(min(*totals, -4), max(*totals, 3) + 1)
    edges = [step / _BINS_PER_DOUBLING for step in (*steps, steps.stop)]
    usual = (0.125, 0.25, 0.5, 1, 2, 4, 8) if len(steps) > 40 else (0.25, 0.5, 0.8, 1, 1.25, 2, 4)
    with canvas(name, WIDTH_PT, 150, 50) as chart:
        chart.axes.stairs([totals[step] for step in steps], edges, fill=True, color=OURS)
        chart.axes.stairs([counts["vendor"][step] for step in steps], edges, fill=True, color=LOSS)
        chart.axes.axvline(0, color=INK, linewidth=0.8)
        ticks = {math.log2(at): f"{at:g}\N{MULTIPLICATION SIGN}" for at in usual}
        chart.x_axis("our best kernel's speed-up", (edges[0] - 0.05, edges[-1] + 0.05), ticks)
        chart.axes.set_ylabel("problems")
        chart.axes.locator_params("y", integer=True, nbins=4)
        svg = chart.svg("A histogram of speed-ups over the vendor")
    key = [(Symbol(OURS, "square"), "ours serves"), (Symbol(LOSS, "square"), "the vendor serves")]
    return Chart(svg, f"All {counted(totals.total(), 'race')}", key=key)


def _arithmetic(problem: GemmProblem) -> str:
    named = {"ieee": problem.dtype, "fast": f"{problem.dtype} fast"}
    return named.get(problem.precision, problem.precision)


def rooflines(name: str, hardware: Hardware, standings: Sequence[Standing]) -> list[Chart]:
    """One for each of the commonest dtypes, as each has its own peak."""
    known = [(product, each) for each in standings if (product := each.result.problem.product)]
    groups = largest_groups(known, lambda pair: _arithmetic(pair[0]), MAX_ROOFLINES)
    return [_roofline(f"{name}-{dtype}", dtype, hardware, group) for dtype, group in groups.items()]


def _roofline(
    name: str, dtype: str, hardware: Hardware, group: Sequence[tuple[GemmProblem, Standing]]
) -> Chart:
    shown = spread(group, MAX_ROOFLINE_PROBLEMS)
    ours: list[Point] = []
    vendors: list[Point] = []
    for problem, each in shown:
        x = math.log10(bounded(problem.operations / problem.operand_bytes))
        theirs = bounded(problem.operations / each.result.vendor.time_us / 1e6)
        tip = f"{problem}\nvendor: {number(theirs)} TFLOP/s"
        if each.own_speedup:
            tflops = theirs * each.own_speedup
            tip += f"\nour best: {number(tflops)} TFLOP/s, {ratio(each.own_speedup)}"
            ours.append(Point(x, math.log10(tflops), tip))
        vendors.append(Point(x, math.log10(theirs), tip))
    peak, gb_per_s = peak_tflops(hardware, problem), hardware.memory_gb_per_s
    top, slope = math.log10(bounded(peak)), math.log10(bounded(gb_per_s / 1e3))
    ridge, points = top - slope, ours + vendors
    (left, right), ticks = log_axis([ridge, *(point.x for point in points)], 10)
    size = 34 if len(shown) < 40 else 14
    with canvas(name, WIDTH_PT, 215, 54) as chart:
        chart.axes.plot([left, ridge, right], [left + slope, top, top], color=SOFT, linewidth=1.2)
        chart.dots(vendors, Symbol(VENDOR, "ring"), size)
        chart.dots(ours, Symbol(OURS), size)
        chart.x_axis("operations per byte of operands", (left, right), ticks)
        chart.y_axis("TFLOP/s", *log_axis([top, *(point.y for point in points)], 10))
        svg = chart.svg(f"The roofline for {dtype}")
    key = [
        (Symbol(OURS), "our best"),
        (Symbol(VENDOR, "ring"), "vendor"),
        (Symbol(SOFT, "stroke"), f"rough peaks: {peak:,.4g} TFLOP/s, {gb_per_s:,.0f} GB/s"),
    ]
    return Chart(svg, dtype, share(len(shown), len(group)), key)
