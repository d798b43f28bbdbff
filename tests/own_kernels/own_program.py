"""A user's program. Its second argument is the device, if Triton is not interpreting."""

import json
import sys

import torch
import triton
import triton.language as tl

import cubek

SCALE = tl.constexpr(2.0)


def configs(*halves):
    return [triton.Config({"BLOCK": 16 << i, "HALF": half}) for i, half in enumerate(halves)]


@triton.jit
def scaled(x):
    return x * SCALE


@cubek.tunable(configs=configs(0, 0, 1), key=["n"], borrow=True)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def gather(x, index, out, n, BLOCK: tl.constexpr, HALF: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + tl.load(index + at, at < n, 0))
    tl.store(out + at, scaled(value), at < (n // 2 if HALF else n))


@cubek.tunable(configs=configs(0, 0), key=["n"], restore_value=["x"], tune_on_first_call=False)
@triton.jit
def double(x, n, BLOCK: tl.constexpr, HALF: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, scaled(tl.load(x + at, at < n)), at < n)


@cubek.tunable(
    configs=configs(0, 0, 1),
    key=["n"],
    reset_to_zero=["out"],
    reference=lambda args: {"out": args["x"].sum(0, keepdim=True)},
    make_inputs=lambda args: {"x": torch.rand_like(args["x"])},
)
@triton.jit
def total(x, out, n, BLOCK: tl.constexpr, HALF: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.load(x + at, at < (n // 2 if HALF else n), 0.0).sum())


def main(n):
    def grid(meta):
        return (triton.cdiv(n, meta["BLOCK"]),)

    x, index, summed = torch.arange(1.0, n + 1), torch.randperm(n), torch.ones(1)
    out = 2 * x[index]  # already right, which would hide a config that writes half of it
    gather[grid](x, index, out, n)
    double[grid](x, n=n)
    total[grid](x, summed, n)
    assert torch.equal(x, 2 * torch.arange(1.0, n + 1))
    assert summed.item() == 1 + n * (n + 1)
    print(json.dumps([each.best_config.kwargs["BLOCK"] for each in (gather, double, total)]))


if __name__ == "__main__":
    if sys.argv[2:]:
        cubek.use(device=sys.argv[2])
    main(int(sys.argv[1]))
