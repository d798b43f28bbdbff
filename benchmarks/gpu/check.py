"""First contact with a card: does everything work on it, and how fast is it beside torch?

    python -m benchmarks.gpu.check [--report gpu_check.json]
    python -m benchmarks.gpu.check --device stand-in      # a rehearsal, on tiny shapes

Each step runs in a process of its own, so that a crash or a hang costs that step alone. The report
is saved after every step, and the whole run ends within --minutes.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import (
    LIKELIEST,
    LIKELIEST_CONV,
    LLAMA,
    RESNET,
    SHARINGS,
    TINY,
    TINY_CONV,
    Cases,
    arranged_cases,
    first_choice,
    format_cases,
    grouped_cases,
    is_real,
    ragged_convolutions,
    ragged_problems,
    remaining_cases,
    swept_problems,
)
from cubek.autotune.workers.build_pool import BuildPool
from cubek.autotune.workers.local_executor import LocalExecutor, share_imports
from cubek.core.codec import Json, encode
from cubek.core.errors import Refusal
from cubek.core.files import INTERNAL, replacing
from cubek.core.trial import State
from cubek.kernels import selection
from cubek.kernels.device import Device
from cubek.kernels.discovery import find_device
from cubek.ops.matmul.problem import MatmulProblem

ROW_KEYS = ("strategy", "time_us", "own_us", "vendor_us", "own_host_us", "vendor_host_us")


class StepFailedError(Exception):
    pass


def expect(holds: bool, claim: str) -> None:
    if not holds:
        raise StepFailedError(f"expected {claim}")


def probe(device: Device, found: Json, run: argparse.Namespace) -> None:
    found.update(hardware=encode(device.hardware), toolchain=encode(device.toolchain()))
    found["driver"] = device.driver
    expect(device.card is not None and device.hardware.kind == "gpu", "a GPU")
    expect(not isinstance(device.compiler(), Refusal), "Triton to be installed")
    expect(device.hardware.l2_bytes > 0 and device.hardware.shared_bytes >= 49152, "cache sizes")


def timer(device: Device, found: Json, run: argparse.Namespace) -> None:
    """Identical work must tie, double work must take twice as long, and a slow host not count."""
    from torch import Tensor

    from cubek.autotune.measure.timers import timer_for
    from cubek.kernels.launch import Launch
    from cubek.ops.matmul.vendor import vendor_launch

    def twice(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        vendor_launch(a, b, out=out)
        return vendor_launch(a, b, out=out)

    def slow_host(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        time.sleep(1e-3)
        return vendor_launch(a, b, out=out)

    device.activate()
    problem = MatmulProblem(2048, 2048, 2048, "fp16") if is_real(device) else TINY[1]
    launches: list[Launch] = [vendor_launch, vendor_launch, twice, slow_host]
    first, again, double, slow = timer_for(device, problem).race(launches)
    found.update(
        first=encode(first), again=encode(again), twice=encode(double), slow_host=encode(slow)
    )
    expect(slow.host_us > 1000, "the host's cost to be seen")
    if is_real(device):
        expect(abs(again.time_us / first.time_us - 1) < 0.05, "identical launches to tie")
        expect(1.5 < double.time_us / first.time_us < 2.3, "twice the work to take twice as long")
        expect(abs(slow.time_us / first.time_us - 1) < 0.1, "a slow host to change no device time")


def launch(device: Device, found: Json, run: argparse.Namespace) -> None:
    """`cubek.matmul` as a program calls it: eagerly, and captured in a graph."""
    import cubek
    from cubek.autotune.measure.operands import random_calls

    device.activate()
    cubek.use(cubek.Table(), device=None if is_real(device) else device.name)
    problem = MatmulProblem(*((200, 264, 520) if is_real(device) else (20, 24, 40)), "fp16")
    (a, b, *_), out = random_calls(problem, device.torch_device)[0]
    expected = a.double() @ b.double()
    eager = cubek.matmul(a, b, strategy="matmul_pipelined")
    assert device.card is not None
    out.zero_()
    device.card.capture(lambda: out.copy_(cubek.matmul(a, b, strategy="matmul_pipelined")))()
    for name, result in (("eager", eager), ("captured", out)):
        found[f"{name}_error"] = error = float((result - expected).norm() / expected.norm())
        expect(error < 1e-3, f"the {name} result to be right")


def families(device: Device, found: Json, run: argparse.Namespace) -> None:
    """The likeliest winners, in every dtype and layout and with every way to share out K."""
    cases: Cases = {
        problem: [each for name in LIKELIEST for each in first_choice(device, problem, name)]
        for problem in ragged_problems(device)
    }
    first = next(iter(cases.values()))
    first += [
        replace(whole, **change)
        for whole in first[: 3 if is_real(device) else 1]
        for change in SHARINGS
    ]
    check_cases(device, cases, found, run)


def convolutions(device: Device, found: Json, run: argparse.Namespace) -> None:
    """The likeliest winners, on every pass and in both formats; then with K shared out."""
    cases: Cases = {
        problem: [each for name in LIKELIEST_CONV for each in first_choice(device, problem, name)]
        for problem in ragged_convolutions(device)
    }
    first = next(iter(cases.values()))
    first += [replace(first[0], **change) for change in SHARINGS if is_real(device)]
    check_cases(device, cases, found, run)


def arrangements(device: Device, found: Json, run: argparse.Namespace) -> None:
    """Teams, clusters, cubes that stay, swapped operands, TMA stores and the other knobs."""
    if not is_real(device):  # so that a cube takes several stages of a small problem
        device.hardware = replace(device.hardware, workers=2)
    cases = arranged_cases(device)
    if not is_real(device):
        cases = {problem: blueprints[:2] for problem, blueprints in cases.items()}
    check_cases(device, cases, found, run)


def formats(device: Device, found: Json, run: argparse.Namespace) -> None:
    """Quantized weights and block scales."""
    check_cases(device, format_cases(device), found, run)


def groups(device: Device, found: Json, run: argparse.Namespace) -> None:
    """Grouped products and layers of experts."""
    check_cases(device, grouped_cases(device), found, run)


def other_strategies(device: Device, found: Json, run: argparse.Namespace) -> None:
    """All the rest, likeliest winners first."""
    cases = remaining_cases(device)
    if not is_real(device):  # a rehearsal takes the last of each: they are all one to this script
        cases = {problem: blueprints[-1:] for problem, blueprints in cases.items()}
    check_cases(device, cases, found, run)


def check_cases(device: Device, cases: Cases, found: Json, run: argparse.Namespace) -> None:

    builds = BuildPool()
    trials = found.setdefault("trials", [])
    done = {(trial["problem"], trial["blueprint"]) for trial in trials}
    cases = {p: [b for b in each if (str(p), str(b)) not in done] for p, each in cases.items()}
    with closing(LocalExecutor(device, builds, run_timeout_s=10)) as executor:
        for problem, blueprints in cases.items():
            for blueprint in blueprints:
                builds.build(device, problem, blueprint)
        for problem, blueprints in cases.items():
            for trial in executor.trials(problem, blueprints, lambda: None):
                about = {"problem": str(problem), "blueprint": str(trial.blueprint)}
                trials.append(about | {"state": trial.state, "detail": trial.detail})
                save(run.step_file, found)
    failed = [trial for trial in trials if trial["state"] != State.OK]
    expect(not failed, f"every kernel to pass, but {len(failed)} of {len(trials)} did not")


def wide_offsets(device: Device, found: Json, run: argparse.Namespace) -> None:
    """Rows that lie more than 2^31 elements into a buffer."""
    import torch

    device.activate()
    problem, lead = MatmulProblem(40, 32, 64, "fp16"), 2**26
    rows = torch.empty(problem.m * lead, dtype=torch.float16, device=device.torch_device)
    a = rows.view(problem.m, lead)[:, : problem.k].normal_()
    b = a.new_empty(problem.k, problem.n).normal_()
    expected, geometry = a.double() @ b.double(), replace(problem.geometry, a_lead=lead)
    for name in LIKELIEST:
        for blueprint in first_choice(device, problem, name):
            result = selection.prepare(device, problem, blueprint, geometry)(a, b)
            found[name] = error = float((result - expected).norm() / expected.norm())
            expect(error < 1e-3, f"{name} to be right past 2^31 elements")


def sweep(device: Device, found: Json, run: argparse.Namespace) -> None:
    from cubek.autotune.sweep.run import sweep
    from cubek.autotune.sweep.tuner import Observer, Options, Outcome
    from cubek.db.store import Store
    from cubek.lookup.exporter import export, summarize

    found["results"] = rows = []
    for earlier in (".db", ".table.json"):  # a resumed sweep would report old times as new
        run.report.with_suffix(earlier).unlink(missing_ok=True)
    store, start = Store(run.report.with_suffix(".db")), time.monotonic()

    class Recorder(Observer):
        def finished(self, outcome: Outcome) -> None:
            result = outcome.result
            figures, own = summarize(result), result.own(captured=True)
            row = {"problem": str(result.problem), **{key: figures[key] for key in ROW_KEYS}}
            row["own_blueprint"] = own and str(own.blueprint)
            row["own_over_vendor"] = own and float(
                f"{result.vendor.time_us / own.timing.time_us:.4g}"
            )
            row["failures"] = [f"{t.blueprint}: {t.state}: {t.detail}" for t in outcome.failures]
            rows.append(row | {"at_s": round(time.monotonic() - start, 1)})
            save(run.step_file, found)
            export(store.table(), run.report.with_suffix(".table.json"))

    problems = swept_problems(device)
    options = Options(trials=run.trials if is_real(device) else 2, budget_s=0.7 * run.seconds)
    report = sweep(problems, [LocalExecutor(device, BuildPool())], store, options, Recorder())
    expect(not report.errors, f"every problem to run: {report.errors}")
    expect(all(row["own_us"] for row in rows), "one of our kernels to pass on every problem")
    found["geomean"] = round(statistics.geometric_mean(row["own_over_vendor"] for row in rows), 3)


def serve(device: Device, found: Json, run: argparse.Namespace) -> None:
    """The sweep's table, as a program uses it: eagerly, captured, and for a nearby shape."""
    import torch

    import cubek
    from cubek.autotune.measure.operands import random_calls, random_operands
    from cubek.ops.matmul.plans import plan_product
    from cubek.runtime.dispatch.planner import Planner

    warnings.simplefilter("error", cubek.CubekWarning)  # each means that torch served instead
    device.activate()
    swept = cubek.load(run.report.with_suffix(".table.json"))
    ours = (replace(entry, no_vendor=True) for entry in swept.entries)
    table = cubek.Table(swept.devices.values(), ours)
    cubek.use(table, device=None if is_real(device) else device.name)
    planner = Planner(lambda: table, None if is_real(device) else device)
    tuned = (LLAMA if is_real(device) else TINY)[0]
    assert device.card is not None
    for match, problem in (("exact", tuned), ("nearest", replace(tuned, m=tuned.m + 3))):
        (a, b, *_), out = random_calls(problem, device.torch_device)[0]
        plan, expected = plan_product(planner, a, b), a.double() @ b.double()
        expect(plan.match == match and not plan.blueprint.is_vendor, f"ours to serve as {match}")
        eager = cubek.matmul(a, b)
        device.card.capture(lambda: out.copy_(cubek.matmul(a, b)))()  # noqa: B023
        bias = torch.ones_like(eager[0])
        fused = cubek.linear(a, b.T, bias, "relu", strategy="matmul_pipelined")
        pairs = ((eager, expected), (out, expected), (fused, (expected + 1).relu()))
        found[match] = errors = [float((got - want).norm() / want.norm()) for got, want in pairs]
        expect(all(error < 4e-3 for error in errors), f"the {match} results to be right")

    layer = RESNET[0] if is_real(device) else TINY_CONV
    expect(not table.lookup(layer).blueprint.is_vendor, "ours to serve a convolution")
    x, w = (t.requires_grad_() for t in random_operands(layer, device.torch_device)[:2])
    y = cubek.conv2d(x, w, padding=layer.padding)
    exact = torch.nn.functional.conv2d(x.double(), w.double(), padding=layer.padding)
    dy = torch.randn_like(y)
    got, want = ((each, *torch.autograd.grad(each, (x, w), dy.to(each))) for each in (y, exact))
    gaps = (
        (mine - right).double().norm() / right.double().norm()
        for mine, right in zip(got, want, strict=True)
    )
    found["conv"] = errors = [gap.item() for gap in gaps]
    expect(all(error < 4e-3 for error in errors), "a convolution and its gradients to be right")


# With the most seconds that each may take. The last has whatever is left.
STEPS: dict[str, tuple[Callable[[Device, Json, argparse.Namespace], None], float]] = {
    "probe": (probe, 60),
    "timer": (timer, 40),
    "launch": (launch, 60),
    "families": (families, 90),
    "arrangements": (arrangements, 120),
    "convolutions": (convolutions, 70),
    "formats": (formats, 70),
    "groups": (groups, 90),
    "wide_offsets": (wide_offsets, 40),
    "sweep": (sweep, 220),
    "serve": (serve, 40),
    "other_strategies": (other_strategies, math.inf),
}


def save(path: Path, document: Json) -> None:
    with replacing(path, INTERNAL) as draft:
        draft.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def found_so_far(run: argparse.Namespace) -> Json:
    path = run.step_file
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}


def run_step(name: str, run: argparse.Namespace, seconds: float) -> Json:
    """Run one step in a child, and keep what it found even if it dies."""
    if not run.resume:
        run.step_file.unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmarks.gpu.check", *sys.argv[1:]]
    command += ["--step", name, "--seconds", str(seconds)]
    start, fault, late = time.monotonic(), None, False
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False)
        if done.returncode:
            fault = f"exit {done.returncode}: {done.stderr.strip()[-1500:]}"
    except subprocess.TimeoutExpired:
        fault, late = f"not done in {seconds:.0f} s", True
    found = found_so_far(run)
    if not (run.resume and late):
        run.step_file.unlink(missing_ok=True)
    return {
        "ok": fault is None,
        "fault": fault,
        "late": late,
        "seconds": round(time.monotonic() - start, 1),
    } | found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--report", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--trials", type=int, default=48, help="for each problem of the sweep")
    parser.add_argument("--only", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--resume", action="store_true", help="a lone step that was cut short")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=float, help=argparse.SUPPRESS)
    run = parser.parse_args()
    run.step_file = run.report.with_suffix(".step.json")
    if run.step:
        share_imports()
        found = found_so_far(run)
        try:
            STEPS[run.step][0](find_device(run.device), found, run)
        finally:
            save(run.step_file, found)
        return 0

    run.report.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * run.minutes
    steps: dict[str, Any] = {}
    for name in run.only:
        left = max(0.0, deadline - time.monotonic())
        steps[name] = step = run_step(name, run, min(STEPS[name][1], left))
        save(run.report, {"device": run.device, "cores": os.cpu_count(), "steps": steps})
        print(f"{name}: {'ok' if step['ok'] else step['fault']} ({step['seconds']} s)", flush=True)
        for trial in step.get("trials", ()):
            if trial["state"] != State.OK:
                print("  ", *trial.values())
        for row in step.get("results", ()):
            print(f"   {row['problem']}: {row['own_over_vendor']}x torch, {row['own_blueprint']}")
    if run.device == "stand-in":
        print("This was a rehearsal: its times say nothing about a card.")
    return 0 if all(step["ok"] for step in steps.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
