"""Our CPU kernels, through `cubek.conv2d`, beside torch's conv2d, in each memory format.

    python -m benchmarks.cpu.conv SUITE_OR_FILE...

It tunes into a scratch store, then takes fresh timings: the same threads and operands for every
side, sides alternating, call overhead and allocation included. A channels-last input comes with a
channels-last weight. Whatever is not a forward convolution is left out.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import cubek
from benchmarks.cpu.race import Side, Tuned, argument_parser, race, slowest_served, summary, tune
from cubek.autotune.measure.operands import random_operands
from cubek.cli.display import print_table
from cubek.ops.conv.fields import FORMATS, FORWARD
from cubek.ops.conv.problem import ConvProblem
from cubek.workloads.sources import read_source
from cubek.workloads.work import merge


def settle_allocator() -> None:
    """Free one large block, after which glibc keeps freed memory, as under a running model.

    Until then, torch can spend most of a call on page faults in its copies, which flatters us.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)  # glibc learns from blocks of up to 32 MiB


def forward_calls(sources: list[str], layout: str) -> dict[ConvProblem, int]:
    """How often each is called. `layout` is for those whose source names none."""
    works = merge(work for source in sources for work in read_source(source, {"layout": layout}))
    return {
        work.problem: work.calls
        for work in works
        if isinstance(work.problem, ConvProblem) and work.problem.pass_ == FORWARD
    }


def compare(problem: ConvProblem, tuned: Tuned, rounds: int) -> dict[str, float]:
    x, weight, *extras = random_operands(problem, "cpu")
    padding = "same" if any(problem.extra_padding) else problem.padding
    window = (problem.stride, padding, problem.dilation, problem.groups)
    arguments = (x, weight, extras[0] if extras else None, *window)
    ours, theirs = (getattr(module, f"conv{problem.rank}d") for module in (cubek, functional))
    if problem.activation != "none":
        ours, plain = partial(ours, activation=problem.activation), theirs
        activate = getattr(functional, problem.activation)

        def theirs(*arguments: object) -> Tensor:
            activated: Tensor = activate(plain(*arguments))
            return activated

    tuned.use_ours(problem)
    allowed = 1e-4 * problem.gemm.k**0.5
    torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=1e-4, atol=allowed)
    sides = {
        "ours": Side(tuned.ours, ours, arguments),
        "torch": Side(tuned.ours, theirs, arguments),
        "served": Side(tuned.served, ours, arguments),
    }
    return race(sides, rounds)


def report(layout: str, calls: dict[ConvProblem, int], tuned: Tuned, rounds: int) -> None:
    times = {problem: compare(problem, tuned, rounds) for problem in calls}
    print()
    print_table(
        ("problem", ">ours us", ">torch us", ">served us", ">/torch", ">served"),
        (
            [problem, *(f"{us:,.1f}" for us in t.values())]
            + [f"{t['torch'] / t[side]:.2f}x" for side in ("ours", "served")]
            for problem, t in times.items()
        ),
    )
    print()

    def total_us(side: str) -> float:
        return sum(count * times[problem][side] for problem, count in calls.items())

    for name, side in (("own kernels", "ours"), ("as served", "served")):
        ratios = {problem: t["torch"] / t[side] for problem, t in times.items()}
        together = f"all calls together {total_us('torch') / total_us(side):.2f}x"
        print(f"{layout}, {name}, over torch: {together}; {summary(ratios)}")
    print(f"{layout}, {slowest_served(times)}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--layout", choices=FORMATS, help="one memory format, in place of both")
    arguments = parser.parse_args()
    layouts = [arguments.layout] if arguments.layout else FORMATS
    calls = {layout: forward_calls(arguments.sources, layout) for layout in layouts}
    if not all(calls.values()):
        raise SystemExit("no forward convolution to time")
    sweeps = [[*arguments.sources, "--layout", layout] for layout in layouts]
    tuned = tune(sweeps, arguments.db, arguments.trials)
    print(tuned.heading())
    settle_allocator()
    for layout in layouts:
        report(layout, calls[layout], tuned, arguments.rounds)


if __name__ == "__main__":
    main()
