"""How long listing a problem's candidates takes, and what looking at fewer blocks costs.

    python -m benchmarks.gpu.planning [--card h100]

It needs no card. Each of Llama-3-8B's and ResNet-50's problems is listed once as a sweep does it,
and once with every block of every strategy.
"""

import argparse
import statistics
import time

from benchmarks.gpu.cases import llama_matmuls, resnet_layers
from cubek.cli.display import print_table
from cubek.core.routine import gather
from cubek.kernels import selection
from cubek.kernels.discovery import find_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="h100")
    device, rows = find_device(parser.parse_args().card), []
    for name, problems in (("llama", llama_matmuls()), ("resnet", resnet_layers())):
        listed_s, shares, losses = [], [], []
        for problem in problems:
            start = time.perf_counter()
            best_us = selection.offer(device, problem).candidates[0].estimate_us
            listed_s.append((middle := time.perf_counter()) - start)
            routines = (each for each in device.routines() if each.op == problem.op)
            whole = [gather([each], device.hardware, problem).candidates[:1] for each in routines]
            shares.append(listed_s[-1] / (time.perf_counter() - middle))
            losses.append(best_us / min(each.estimate_us for first in whole for each in first))
        figures = (
            *(statistics.median(listed_s), max(listed_s), statistics.median(shares)),
            *(statistics.geometric_mean(losses), max(losses)),
        )
        rows.append((name, len(problems), *(f"{each:.3f}" for each in figures)))
    headers = ("problems", "median s", "most s", "of a whole listing", "best estimate", "at worst")
    print_table(("shapes", *(f">{each}" for each in headers)), rows)


if __name__ == "__main__":
    main()
