"""A frozen model's convolutions, layer by layer, beside packed oneDNN and ONNX Runtime.

    python -m benchmarks.cpu.frozen_conv [SUITE_OR_FILE...] [--batch N] [--dtype bf16]

With no source it takes ResNet-50 as it is once frozen. A source's forward convolutions that are not
packed are given a packed weight, a bias and a ReLU. It tunes into a scratch store, and then each
side runs every layer in turn, so that weights come from memory as in the model. A layer's inputs
are written just before it, and its result takes its residual's memory. ONNX Runtime's times are its
profiler's, without its changes of layout; it takes part if it is installed and the layers are fp32.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.cpu.conv import forward_calls, settle_allocator
from benchmarks.cpu.race import PAUSE_S, tune
from cubek.autotune.measure.operands import random_operands
from cubek.cli.display import print_table
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.launch import Launch
from cubek.kernels.layouts import arranged, layout_of
from cubek.kernels.vendor import race_settings, vendor_for
from cubek.ops.conv.fields import CHANNELS_LAST
from cubek.ops.conv.problem import ConvProblem
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work, merge

_FROZEN: dict[str, Any] = {"layout": CHANNELS_LAST, "weight_format": "packed"}
_PASSES = 3  # in a round, of which the first only warms up

Layer = tuple[ConvProblem, tuple[Any, ...]]  # with its operands
Side = Callable[[], list[float]]  # one pass: each layer's microseconds


def resnet50() -> Iterator[ConvProblem]:
    def conv(side: int, taken: int, made: int, taps: int = 1, **fields: Any) -> ConvProblem:
        fields = _FROZEN | {"epilogue": "bias_relu"} | fields
        return ConvProblem(
            (1, taken, side, side), (made, taken, taps, taps), padding=taps // 2, **fields
        )

    yield conv(224, 3, 64, 7, stride=2)
    side, channels = 56, 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            yield conv(side, channels, width)
            yield conv(side, width, width, 3, stride=stride)
            if not block:
                yield conv(side, channels, 4 * width, stride=stride, epilogue="bias")
            side, channels = side // stride, 4 * width
            yield conv(side, width, channels, residual=True)


def launches_side(layers: list[Layer], prepare: Callable[[ConvProblem], Launch]) -> Side:
    launches = {problem: prepare(problem) for problem in dict(layers)}
    calls = [(launches[p], arranged(layout_of(launches[p]), given)) for p, given in layers]

    def run() -> list[float]:
        times = []
        for launch, (x, weight, bias, residual, *_) in calls:
            residual, x = None if residual is None else residual.clone(), x.clone()
            out = None if hasattr(launch, "always_allocates") else residual
            start = time.perf_counter()
            launch(x, weight, bias, residual, out=out)
            times.append((time.perf_counter() - start) * 1e6)
        return times

    return run


def onnx_session(layers: list[Layer], folder: str) -> tuple[Any, dict[str, Any]]:
    """It profiles itself. The second is its inputs."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants, fed = [], [], {}

    def node(kind: str, *inputs: str, name: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def given(name: str, tensor: torch.Tensor, problem: ConvProblem) -> str:
        """Through a pool of one pixel, which leaves it in the layout that a layer would."""
        fed[name] = tensor.contiguous().numpy()
        return node("MaxPool", name, name=f"pooled{name}", kernel_shape=[1] * problem.rank)

    outputs = []
    for at, (problem, (x, *held, residual)) in enumerate(layers):
        named = {f"{kind}{at}": t for kind, t in zip("wb", held, strict=True) if t is not None}
        constants += [numpy_helper.from_array(t.contiguous().numpy(), n) for n, t in named.items()]
        ends = [axis.padding + axis.extra_padding for axis in problem.axes]
        out = node(
            "Conv", given(f"x{at}", x, problem), *named, name=f"layer{at}_", group=problem.groups,
            strides=problem.stride, dilations=problem.dilation, pads=[*problem.padding, *ends],
        )  # fmt: skip
        if residual is not None:
            out = node("Add", out, given(f"r{at}", residual, problem), name=f"layer{at}_add")
        if problem.activation == "silu":
            out = node(
                "Mul", out, node("Sigmoid", out, name=f"layer{at}_s"), name=f"layer{at}_silu"
            )
        elif problem.activation != "none":
            out = node(problem.activation.title(), out, name=f"layer{at}_activation")
        outputs.append(node("GlobalMaxPool", out, name=f"y{at}"))
    ins = [helper.make_tensor_value_info(n, TensorProto.FLOAT, t.shape) for n, t in fed.items()]
    outs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in outputs]
    graph = helper.make_graph(nodes, "layers", ins, outs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
    return onnxruntime.InferenceSession(model.SerializeToString(), options), fed


def profiled_passes(session: Any, layers: int) -> list[list[float]]:
    passes, times = [], [0.0] * layers
    for event in json.loads(Path(session.end_profiling()).read_text()):
        name = event["name"]
        if name == "model_run":
            passes.append(times)
            times = [0.0] * layers
        elif name.startswith("layer") and name.endswith("kernel_time"):
            times[int(name.removeprefix("layer").partition("_")[0])] += event["dur"]
    return passes


def race(layers: list[Layer], sides: dict[str, Side], rounds: int) -> dict[str, list[list[float]]]:
    """Each side's passes."""
    passes: dict[str, list[list[float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        session = None
        if find_spec("onnxruntime") and all(problem.dtype == "fp32" for problem, _ in layers):
            session, fed = onnx_session(layers, folder)
            sides = sides | {"onnxruntime": lambda: session.run(None, fed)}
        for _ in range(rounds):
            for name, side in sides.items():
                time.sleep(PAUSE_S)
                passes[name] += [side() for _ in range(_PASSES)]
        if session:
            passes["onnxruntime"] = profiled_passes(session, len(layers))
    return {name: [t for at, t in enumerate(each) if at % _PASSES] for name, each in passes.items()}


def report(
    problems: list[ConvProblem], passes: dict[str, list[list[float]]], ours: dict[ConvProblem, str]
) -> None:
    def row(chosen: list[int]) -> list[str]:
        own, *others = (
            sum(statistics.median(times[at] for times in each) for at in chosen)
            for each in passes.values()
        )
        ratios = (f"{other / own:.2f}x" for other in others)
        return [str(len(chosen)), *(f"{us:,.0f}" for us in (own, *others)), *ratios]

    rows = [
        [
            str(problem).replace(" channels_last weight=packed", ""),
            name,
            *row([at for at, each in enumerate(problems) if each == problem]),
        ]
        for problem, name in ours.items()
    ]
    rivals = (f">/{name}" for name in list(passes)[1:])
    print_table(
        ("problem", "ours", ">calls", *(f">{name} us" for name in passes), *rivals),
        [*rows, ["all together", "", *row(list(range(len(problems))))]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SUITE_OR_FILE")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--trials", type=int, default=8, help="0 takes our best by estimate")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--db", help="a store to tune into and keep, in place of a scratch one")
    arguments = parser.parse_args()
    given = [
        each if each.is_laid_out else replace(each, epilogue="bias_relu", **_FROZEN)
        for each, calls in forward_calls(arguments.sources, CHANNELS_LAST).items()
        for _ in range(calls)
    ]
    problems = [
        replace(each, dtype=arguments.dtype).with_length(arguments.batch)
        for each in (given if arguments.sources else resnet50())
    ]
    if not problems:
        raise SystemExit("no forward convolution to time")
    device = find_device("cpu")
    if arguments.trials:
        with tempfile.TemporaryDirectory() as folder:
            write_sweep_file(file := Path(folder, "all.toml"), merge(Work(p, 1) for p in problems))
            tuned = tune([[str(file)]], arguments.db, arguments.trials)
        print(tuned.heading())
        best = {each: tuned.ours.lookup(each).blueprint for each in problems}
    else:
        best = {
            each: selection.infer(device, each, "conv_auto") for each in dict.fromkeys(problems)
        }
    settle_allocator()
    layers = [(each, random_operands(each, "cpu")) for each in problems]
    with race_settings(problems[0]):
        theirs = launches_side(layers, vendor_for)
    ours = launches_side(layers, lambda p: selection.prepare(device, p, best[p], p.geometry))
    sides = {"ours": ours, "onednn": theirs}
    names = {each: str(found.knobs.get("sums", "depthwise")) for each, found in best.items()}
    report(problems, race(layers, sides, arguments.rounds), names)


if __name__ == "__main__":
    main()
