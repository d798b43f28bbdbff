"""`cubek.experts` on the CPU, beside the fastest of transformers' own implementations.

    python -m benchmarks.cpu.experts [LAYER...]

A layer is EXPERTSxTOP_KxHIDDENxINTERMEDIATE. It is tuned with the sweep's own routings, and our
kernels are then timed afresh, with the sides alternating. Every side takes the same inputs in turn,
which a router of normal logits has routed. `batched_mm` copies a weight for each choice of each
token, and is left out where that takes more than 1 GiB. A speed is the median of the rounds' own
ratios, since a shared machine's pace drifts between rounds.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle
from operator import truediv
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import cubek
from benchmarks.cpu.race import PAUSE_S, Side, Tuned, argument_parser, summary, take_turns, tune
from cubek import ExpertsProblem
from cubek.cli.display import print_table
from cubek.kernels.dtypes import TORCH_DTYPES

TOKENS = (1, 16, 128, 1024)
_PEERS = ("eager", "grouped_mm", "batched_mm")
_MOST_COPIED = 2**30
_OURS = "ours"


def module_for(problem: ExpertsProblem) -> Any:
    config = transformers.Qwen3MoeConfig(
        hidden_size=problem.hidden,
        moe_intermediate_size=problem.intermediate,
        num_experts=problem.experts,
        num_experts_per_tok=problem.top_k,
    )
    module = Qwen3MoeExperts(config)
    for weight in module.parameters():
        weight.data.normal_(0, weight.shape[-1] ** -0.5)
    return module.to(TORCH_DTYPES[problem.dtype])


def inputs_for(problem: ExpertsProblem) -> tuple[Tensor, Tensor, Tensor]:
    dtype = TORCH_DTYPES[problem.dtype]
    logits, index = torch.randn(problem.tokens, problem.experts).topk(problem.top_k)
    return torch.randn(problem.tokens, problem.hidden).to(dtype), index, logits.softmax(1).to(dtype)


def compare(
    problem: ExpertsProblem, tuned: Tuned, rounds: int, routings: int
) -> dict[str, list[float]]:
    module, inputs = module_for(problem), [inputs_for(problem) for _ in range(routings)]

    def theirs(name: str, *given: Tensor) -> Any:
        module.config._experts_implementation = name
        return module(*given)

    def ours(hidden: Tensor, *routing: Any) -> Tensor:
        return cubek.experts(hidden, module.gate_up_proj, module.down_proj, *routing)

    def in_turn(call: Callable[..., Any]) -> Side:
        turns = cycle(inputs)
        return Side(tuned.ours, lambda: call(*next(turns)), ())

    copied = problem.operations // 2 * problem.element_bytes
    peers = _PEERS if copied <= _MOST_COPIED else _PEERS[:-1]
    calls = {name: partial(theirs, name) for name in peers}
    tuned.use_ours(problem)
    got = ours(*inputs[0]).float()
    for name, call in calls.items():
        if not (call(*inputs[0]) - got).norm() < (4 * problem.in_type.roundoff + 1e-5) * got.norm():
            raise SystemExit(f"{problem}: our result differs from that of {name}")
    time.sleep(PAUSE_S)
    sides = {name: in_turn(call) for name, call in (calls | {_OURS: ours}).items()}
    return take_turns(sides, rounds, 0)


def main() -> None:
    parser = argument_parser(__doc__, ["32x4x1024x512"])
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--dtypes", nargs="+", default=("fp32", "bf16"))
    parser.add_argument("--routings", type=int, default=16, help="1 repeats a single call")
    given = parser.parse_args()
    problems = [
        ExpertsProblem(tokens, size, width, experts, top_k, dtype)
        for experts, top_k, size, width in (map(int, each.split("x")) for each in given.sources)
        for dtype in given.dtypes
        for tokens in given.tokens
    ]
    names = ("tokens", "hidden", "intermediate", "experts", "top_k", "dtype")
    specs = (",".join(f"{name}={getattr(each, name)}" for name in names) for each in problems)
    tuned = tune([[f"--experts={spec}" for spec in specs]], given.db, given.trials)
    ratios: dict[str, dict[ExpertsProblem, float]] = defaultdict(dict)
    lines = []
    torch.manual_seed(0)
    with torch.inference_mode():
        for problem in problems:
            times = compare(problem, tuned, given.rounds, given.routings)
            ours = times.pop(_OURS)
            ratio, best = min((median(map(truediv, times[name], ours)), name) for name in times)
            ratios[problem.dtype][problem] = ratio
            shown = (f"{median(each):,.0f}" for each in (times[best], ours))
            lines.append([problem, best, *shown, f"{ratio:.2f}x"])
    print(tuned.heading(f"transformers {transformers.__version__}"), end="\n\n")
    print_table(("problem", "fastest peer", ">peer us", ">ours us", ">speed"), lines)
    print()
    for dtype, by_problem in ratios.items():
        print(f"{dtype}: {summary(by_problem)}")


if __name__ == "__main__":
    main()
