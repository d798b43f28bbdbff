"""Calls served by the GPU kernels, through the interpreter and the stand-in driver."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cubek
from cubek import MatmulProblem
from cubek.core.errors import Cause
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu.device import InterpreterDevice
from cubek.ops.matmul.vendor import racing
from tests.runtime.operand_views import REGULAR_FORMS, View, assert_is_product, pair, view_pairs
from tests.runtime.tables import gpu_blueprint, result, table_for_any_shape, table_of

pytest.importorskip("triton")
pytestmark = [pytest.mark.torch, pytest.mark.triton]

POINTERS, TMA = "matmul_pipelined", "matmul_double_tma_cmma"
HALF = MatmulProblem(16, 16, 16, "fp16")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
RAGGED, WHOLE_VECTORS = st.sampled_from([3, 1, 8, 17]), st.sampled_from([8, 24])


def serve_any_shape(device, strategy, problem=HALF):
    blueprint = gpu_blueprint(problem, strategy)
    cubek.use(table_for_any_shape(device, problem, blueprint), device=device)
    return blueprint


def ran(views, runs, dtype=torch.float16, strategy=None):
    a, b = views[0].build(dtype), views[1].build(dtype, seed=1)
    before = [operand.untyped_storage().tolist() for operand in (a, b)]
    runs.clear()
    assert_is_product(cubek.matmul(a, b, strategy), a, b)
    assert [operand.untyped_storage().tolist() for operand in (a, b)] == before
    return [run.blueprint.strategy for run in runs]


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=12)
@given(views=view_pairs(RAGGED, batches=(2, 1)))
def test_pointer_loads_take_any_operands(runs, dtype, views):
    blueprint = serve_any_shape(
        "interpreter", POINTERS, replace(HALF, dtype=dtype, out_dtype=dtype)
    )
    if not ran(views, runs, DTYPES[dtype]):
        assert any(view.form not in REGULAR_FORMS or len(view.shape) > 3 for view in views)
        assert ran(views, runs, DTYPES[dtype], blueprint) == [POINTERS]


@settings(max_examples=25)
@given(views=view_pairs(WHOLE_VECTORS, batches=(2, 1)))
def test_tma_serves_aligned_operands_and_torch_the_rest(runs, views):
    serve_any_shape("interpreter", TMA)
    served = ran(views, runs)
    if any(view.form == "misaligned" for view in views):
        assert not served
    elif all(view.form in REGULAR_FORMS and len(view.shape) in (2, 3) for view in views):
        assert served == [TMA]


@pytest.mark.parametrize("strategy", [POINTERS, TMA])
@settings(max_examples=6)
@given(views=view_pairs(WHOLE_VECTORS, batches=(2,)))
def test_the_stand_in_finds_no_promise_broken(runs, strategy, views):
    serve_any_shape("stand-in", strategy)
    assert ran(views, runs) in ([], [strategy])


@pytest.mark.parametrize("strategy", [POINTERS, TMA])
def test_a_launch_compiled_for_aligned_operands_is_not_reused_for_others(runs, strategy):
    serve_any_shape("stand-in", strategy)
    dense, shifted = View((16, 16)), View((16, 16), "misaligned")
    for views in ((dense, dense), (shifted, dense), (dense, shifted), (dense, dense)):
        refused = strategy == TMA and shifted in views
        assert ran(views, runs) == ([] if refused else [strategy])
    assert ran((View((16, 16), "padded"), View((2, 16, 16), "transposed")), runs) == [strategy]


@pytest.mark.parametrize("strategy", [POINTERS, TMA])
def test_a_named_strategy_needs_no_table(runs, strategy):
    cubek.use(cubek.Table(), device="interpreter")
    views = (View((8, 16), special=torch.inf), View((16, 24), "stepped", 1, torch.nan))
    assert ran(views, runs) == []
    assert ran(views, runs, strategy=strategy) == [strategy]


def test_naming_tma_for_misaligned_operands_raises_the_reason(runs):
    cubek.use(cubek.Table(), device="interpreter")
    with pytest.raises(cubek.Refusal) as raised:
        ran((View((16, 16), "misaligned"), View((16, 16))), runs, strategy=TMA)
    assert raised.value.cause == Cause.ALIGNMENT


@pytest.fixture
def set_deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    # The public setter also imports Inductor, which takes seconds.
    yield torch._C._set_deterministic_algorithms
    torch._C._set_deterministic_algorithms(before)


def test_deterministic_mode_bars_atomic_split_k(runs, set_deterministic):
    problem = replace(HALF, k=64)
    ordered = gpu_blueprint(problem, split_k=2)
    atomic = replace(ordered, atomic=True)
    table = table_of("interpreter", problem, atomic, ordered, allow_atomics=True)
    cubek.use(table, device="interpreter")
    a, b = pair(16, 16, 64, torch.float16)
    cubek.matmul(a, b, atomic)
    for deterministic in (False, True, False, True):
        set_deterministic(deterministic)
        assert_is_product(cubek.matmul(a, b), a, b)
        assert runs[-1].blueprint == (ordered if deterministic else atomic)
    with pytest.raises(cubek.Refusal, match="deterministic"):
        cubek.matmul(a, b, atomic)


def test_torchs_tf32_setting_is_part_of_a_gpus_problem(runs):
    hardware = find_device("interpreter").hardware
    problems = {name: MatmulProblem(16, 16, 16, precision=name) for name in ("ieee", "tf32")}
    entries = [result(hardware, each, gpu_blueprint(each)) for each in problems.values()]
    cubek.use(cubek.Table([hardware], entries), device="interpreter")
    a, b = pair(16, 16, 16)
    for setting, precision in (("none", "ieee"), ("tf32", "tf32"), ("ieee", "ieee")):
        with racing(setting):
            assert_is_product(cubek.matmul(a, b), a, b)
        assert runs.pop() == (problems[precision], gpu_blueprint(problems[precision]))


def test_a_tf32_winner_never_serves_an_ieee_call(runs):
    problem = MatmulProblem(16, 16, 16, precision="tf32")
    blueprint = serve_any_shape("interpreter", TMA, problem)
    assert ran((View((16, 16)), View((16, 16))), runs, torch.float32) == []
    with pytest.raises(cubek.Refusal):
        cubek.matmul(*pair(16, 16, 16), blueprint)


def test_a_kernel_that_fails_to_load_warns_once_and_torch_serves(runs, monkeypatch):
    def load(*_):
        raise RuntimeError("planted fault")

    monkeypatch.setattr(InterpreterDevice, "load", load)
    serve_any_shape("interpreter", POINTERS)
    with pytest.warns(cubek.CubekWarning, match="planted fault") as caught:
        for m in (16, 16, 17):
            assert ran((View((m, 16)), View((16, 16))), runs) == []
    assert len(caught) == 1


@pytest.mark.parametrize("strategy", [POINTERS, TMA])
def test_every_sequence_length_shares_one_compiled_kernel(runs, strategy, monkeypatch):
    variants = set()

    def load(self, variant, grid):
        variants.add(variant)
        return lambda *arguments: None

    monkeypatch.setattr(InterpreterDevice, "load", load)
    serve_any_shape("interpreter", strategy)
    a, b = pair(2000, 16, 16, torch.float16)
    lengths = [*range(1, 130), *range(130, 2001, 17)]
    for m in lengths:
        cubek.matmul(a[:m], b)
    assert (len(runs), len(variants)) == (len(lengths), 1)
