"""The engine's own kernels, on the interpreter and the stand-in, and compiled for real cards."""

from dataclasses import replace

import pytest

from cubek.core.errors import Cause, Refusal
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.engine import driving
from cubek.ops.engine.check import rig
from cubek.ops.engine.space import blueprint_of
from tests.real_engines.cases import BLOCK_FP8, DENSE, ENGINE, FP8, LAYER, LONG_K, SMALL

PROBLEMS = [
    LAYER,
    replace(LAYER, tokens=1, experts=8, dtype="fp16"),  # vLLM skips the sort
    replace(LAYER, tokens=70, top_k=1, n=96),
    replace(LAYER, dtype="fp32"),
    FP8,
    replace(FP8, per_channel=True),
    BLOCK_FP8,
    replace(BLOCK_FP8, n=192),
    replace(LAYER, quantization="int8_w8a8", per_channel=True),
    replace(BLOCK_FP8, quantization="int8_w8a8"),
    replace(LAYER, quantization="int8_w8a16"),
    replace(LAYER, quantization="int8_w8a16", block_k=64),
    replace(LAYER, quantization="int4_w4a16", block_k=32),
    replace(LAYER, quantization="int4_w4a16", block_k=128, tokens=1),
    DENSE,
]
# What shipped files ask for beyond the six knobs.
EXTRAS = {
    "vllm": [(BLOCK_FP8, SMALL | {"USE_TMA": False, "SPLIT_K": 1})],
    "sglang": [
        (BLOCK_FP8, SMALL | {"USE_TMA": True}),
        (BLOCK_FP8, SMALL | {f"down.{x}": y for x, y in (SMALL | {"USE_TMA": True}).items()}),
        (DENSE, SMALL | {"SWAP_AB": True, "SPLIT_K": 2}),
    ],
}[ENGINE]


def fault_of(problem, config):
    with rig(find_device("interpreter"), problem) as made:
        return made.check(made.prepare(blueprint_of(config))).fault


@pytest.fixture
def binaries(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return lambda suffix: sorted((tmp_path / "triton").rglob(f"*.{suffix}"))


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each. A function that is added to `faults` is run on them afterwards."""
    seen, faults, simulate = [], [], driving.simulate

    def watched(device, kernel, grid, arguments):
        simulate(device, kernel, grid, arguments)
        seen.append(arguments)
        for fault in faults:
            fault(arguments)

    monkeypatch.setattr(driving, "simulate", watched)
    return seen, faults


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_the_default_and_our_first_config_are_right_and_compile_for_an_h100(problem, binaries):
    h100 = find_device("h100")
    first = selection.offer(h100, problem).candidates[0].blueprint
    assert fault_of(problem, first.knobs) is None  # the rig checks the default
    selection.build(h100, problem, first)
    assert len(binaries("cubin")) == (2 if problem.is_moe else 1)
    assert all(".target sm_90" in each.read_text() for each in binaries("ptx"))


def test_a_layer_compiles_for_another_card_in_the_same_process(binaries):
    for device in ("h100", "mi300x"):
        selection.build(find_device(device), BLOCK_FP8, blueprint_of(SMALL))
    assert len(binaries("cubin")) == len(binaries("hsaco")) == 2


def test_a_config_that_does_not_fit_is_refused_as_it_compiles():
    deep = SMALL | {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 256, "num_stages": 5}
    with pytest.raises(Refusal) as refusal:
        selection.build(find_device("h100"), replace(LAYER, k=1024), blueprint_of(deep))
    assert refusal.value.cause == Cause.SHARED_MEMORY


@pytest.mark.parametrize(("problem", "config"), [(LAYER, SMALL), (DENSE, SMALL), *EXTRAS])
def test_a_card_finds_what_it_launches_compiled_ahead(problem, config, binaries):
    device = find_device("stand-in")
    with rig(device, problem) as made:
        selection.build(device, problem, blueprint_of(config))
        built = binaries("cubin")
        assert made.check(config).fault is None
        assert made.timer.sampler(config)() > 0
    assert binaries("cubin") == built != []


def test_the_launcher_takes_the_paths_of_an_h100(launches):
    assert fault_of(BLOCK_FP8, SMALL | {"USE_TMA": True}) is None
    second = launches[0][-1]
    assert second["SWAP_AB" if ENGINE == "vllm" else "swap_ab"]
    assert second["b_desc"] is not None


@pytest.mark.parametrize("problem", [BLOCK_FP8, DENSE], ids=str)
def test_a_k_block_beyond_the_scales_is_caught_unless_the_engine_lowers_it(problem):
    fault = fault_of(problem, LONG_K)
    if ENGINE == "vllm" and problem.is_moe:
        assert fault is None
    else:
        assert "wrong" in fault


def _nudge(out):
    out.view(-1)[7] += 0.25


def _overrun(out):
    out.as_strided((out.numel() + 1,), (1,))[-1] = 0


@pytest.mark.parametrize(("spoil", "words"), [(_nudge, "1 of"), (_overrun, "it wrote outside")])
@pytest.mark.parametrize("problem", [LAYER, BLOCK_FP8, DENSE], ids=str)
def test_one_bad_element_is_caught(problem, spoil, words, launches):
    with rig(find_device("interpreter"), problem) as made:
        launches[1].append(lambda arguments: spoil(arguments["c_ptr" if problem.is_moe else "C"]))
        assert made.check(SMALL).fault.startswith(words)
