"""transformers' experts: as our implementation, and under `capture`, `optimize` and `exec`."""

import copy
import io
import tomllib
from collections import Counter
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cubek
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.runtime.intercept.keepers import keeper_at
from cubek.workloads.sources import read_source
from tests.lookup.child_python import run_python
from tests.runtime.models import table_winning
from tests.runtime.moe_models import FAMILIES, IDS, experts_of, inputs, logits, step, tiny
from tests.runtime.moe_models import transformers as hf
from tests.runtime.tables import result
from tests.runtime.test_exec_serving import applied

pytestmark = pytest.mark.torch

close = partial(assert_close, atol=1e-3, rtol=1e-3)


def seen_in(run, *arguments):
    """The calls of experts and of grouped products."""
    with cubek.capture() as seen:
        run(*arguments)
    return {problem: calls for problem, calls in seen.calls.items() if problem.op != "matmul"}


def served(run, *arguments):
    cubek.stats(reset=True)
    return run(*arguments), cubek.stats().exact


def infer(module, *x):
    with torch.no_grad():
        return module(*x)


@pytest.mark.parametrize("place", ["cpu", pytest.param("interpreter", marks=pytest.mark.triton)])
@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_gradients_are_those_of_the_eager_experts(family, place):
    eager, ours = (tiny(family, name, num_hidden_layers=1) for name in ("eager", "cubek"))
    device, host = find_device(place), None if place == "cpu" else place
    problems = [*seen_in(logits, ours), *seen_in(step, ours)]
    entries = [
        result(device.hardware, each, selection.offer(device, each).candidates[0].blueprint)
        for each in problems
    ]
    cubek.use(cubek.Table([device.hardware], entries), device=host)
    close(served(logits, ours), (logits(eager), 1))
    close(served(step, ours), (step(eager), 6))  # two products, each with two gradients


_ORDERS = {
    "cubek first": "import cubek, sys; assert 'torch' not in sys.modules; {}",
    "transformers first": "{}; import cubek",
}


@pytest.mark.parametrize("order", _ORDERS.values(), ids=_ORDERS)
def test_a_plain_import_registers_the_implementation(order, tmp_path):
    """With a stand-in for transformers, whose real one takes many seconds to import."""
    (folder := tmp_path / "transformers" / "integrations").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "moe.py").write_text(
        "class ExpertsInterface:\n    names = {}\n    register = names.__setitem__\n"
    )
    program = order.format("from transformers.integrations import moe")
    shown = "print(*moe.ExpertsInterface.names, type(moe.__spec__.loader).__name__)"
    printed = run_python(
        f"import sys; sys.path.insert(0, sys.argv[1]); {program}; {shown}", tmp_path
    )
    assert printed.split() == ["cubek", "SourceFileLoader"]


def test_it_is_chosen_at_load_or_later_and_is_never_saved(tmp_path):
    model = tiny()
    model.set_experts_implementation("cubek")
    cubek.use(table_winning(seen_in(logits, model)))
    model.save_pretrained(tmp_path)
    assert "cubek" not in (tmp_path / "config.json").read_text()
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="cubek")
    for each in (model, loaded):
        close(served(logits, each), (logits(tiny()), 2))


def patched_gate(implementation):
    module = experts_of(tiny("mixtral", implementation))
    module._apply_gate = lambda sums: sums[:, :16].cos() * sums[:, 16:]
    return module


def hooked_activation(implementation):
    module = experts_of(tiny("mixtral", implementation))
    module.act_fn.register_forward_hook(lambda *given: given[-1] + 1)
    return module


def without_a_gate(implementation):
    """It is transposed too, and has a norm for each expert."""
    from transformers.models.ergo.modeling_ergo import ErgoConfig, ErgoExperts

    config = ErgoConfig(hidden_size=32, moe_intermediate_size=16, num_experts=4)
    config._experts_implementation = implementation
    torch.manual_seed(0)
    for weight in (module := ErgoExperts(config)).parameters():
        nn.init.normal_(weight)
    return module


VARIANTS = {
    "another activation": lambda name: experts_of(tiny("mixtral", name, hidden_act="gelu_new")),
    "another limit": lambda name: experts_of(tiny("gpt_oss", name, swiglu_limit=2.0)),
    "a patched gate": patched_gate,
    "a hooked activation": hooked_activation,
    "no gate": without_a_gate,
}


@pytest.mark.parametrize("make", VARIANTS.values(), ids=VARIANTS)
def test_other_variants_keep_their_own_gate_between_grouped_products(make):
    x, expected = inputs(), infer(make("batched_mm"), *inputs())
    problems = seen_in(infer, make("cubek"), *x)
    assert [each.op for each in problems] == ["grouped"] * 2
    cubek.use(table_winning(problems))
    for module in (make("cubek"), cubek.optimize(make("auto")), cubek.optimize(make("batched_mm"))):
        assert seen_in(infer, module, *x) == problems
        close(served(infer, module, *x), (expected, 2))


@pytest.mark.parametrize("activation", ["gelu", "relu", "swish", "gelu_new"])
def test_experts_of_other_ranks_add_nothing(activation):
    eager, ours = (
        experts_of(tiny("mixtral", x, hidden_act=activation)) for x in ("eager", "cubek")
    )
    hidden, index, weights = inputs()
    x = hidden.requires_grad_(), index.masked_fill(index == 1, 4), weights.requires_grad_()
    problems = seen_in(infer, ours, *x)
    assert {each.op for each in problems} == {"grouped" if "new" in activation else "experts"}
    cubek.use(table_winning(problems))
    close(served(infer, ours, *x), (infer(eager, *x), len(problems)))
    close(*(torch.autograd.grad(each(*x).sum(), x[::2]) for each in (ours, eager)))


@pytest.mark.parametrize("implementation", ["auto", "eager", "batched_mm", "grouped_mm", "cubek"])
def test_a_capture_has_just_what_is_then_served(implementation):
    module, x = experts_of(tiny(implementation=implementation)), inputs()

    def train():
        return torch.autograd.grad(module(*x).sin().sum(), list(module.parameters()))

    for run, ops in ((partial(infer, module, *x), {"experts": 1}), (train, {"grouped": 5})):
        expected = run()
        with cubek.capture() as seen:
            close(run(), expected)
        assert Counter(each.op for each in Counter(seen.calls).elements()) == ops
        with applied(table_winning(seen.calls)):
            close(served(run), (expected, *ops.values()))
        cubek.optimize(module)
        close(served(run), (expected, *ops.values()))
        cubek.restore(module)
        assert served(run)[1] == (implementation == "cubek") * sum(ops.values())


def test_token_counts_are_written_as_one_range_weighted_by_calls(tmp_path):
    model = tiny()
    with cubek.capture() as seen:
        for tokens in (1, 1, 1, 3, 5, 20):
            logits(model, torch.zeros(1, tokens, dtype=torch.long))
    seen.write(path := tmp_path / "shapes.toml")
    (entry,) = tomllib.loads(path.read_text())["experts"]
    assert (entry["tokens"], entry["calls"]) == ("1..20", [6, 4, 1, 2])
    works = [each for each in read_source(str(path)) if each.ranges]
    assert {work.problem.tokens: work.calls for work in works} == {1: 6, 4: 4, 16: 1, 20: 2}


def test_the_layers_own_call_runs_where_torch_won():
    model, plain = cubek.optimize(tiny()), tiny()
    cubek.use(table_winning(seen_in(logits, plain), lost=lambda problem: True))
    assert logits(model).equal(logits(plain)) and cubek.stats().exact == 0
    cubek.use(cubek.Table())
    logits(model)
    assert seen_in(logits, plain).items() <= cubek.stats().misses.items()


@cache
def table_of_tiny():
    return table_winning([*seen_in(logits, tiny()), *seen_in(step, tiny())])


@pytest.fixture
def tuned():
    cubek.use(table_of_tiny())
    return cubek.optimize(tiny())


def test_copies_are_served_and_other_models_are_not(tuned):
    torch.save(tuned, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected, count = served(logits, tiny())
    assert count == 0
    for each in (tuned, copy.deepcopy(tuned), loaded):
        close(served(logits, each), (expected, 2))


def test_hooks_and_changed_weights_are_heeded(tuned):
    for each in (tuned, plain := tiny()):
        logits(each)
        experts_of(each).register_forward_hook(lambda *given: given[-1] * 3)
        experts_of(each).down_proj.data.neg_()
    close(served(logits, tuned), (logits(plain), 2))


def test_a_users_own_implementation_is_left_alone(tuned, monkeypatch):
    functions = hf.integrations.moe.ExpertsInterface._global_mapping
    monkeypatch.setitem(functions, "mine", lambda module, hidden, *_: hidden)
    tuned.set_experts_implementation("mine")
    close(served(logits, tuned), (logits(tiny(implementation="mine")), 0))


@pytest.mark.parametrize("implementation", ["auto", "eager"])
def test_autocast_keeps_its_types(tuned, implementation):
    tuned.set_experts_implementation(implementation)
    with torch.autocast("cpu"):
        assert_close(logits(tuned), logits(tiny(implementation=implementation)), atol=0.01, rtol=0)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_training(tuned, is_reentrant):
    x = inputs(IDS.numel())[0][None].requires_grad_()
    for each in (tuned, plain := tiny()):
        checkpoint(each.model.layers[0].mlp, x, use_reentrant=is_reentrant).sin().sum().backward()
    close(*([weight.grad for weight in each.parameters()] for each in (tuned, plain)))
    assert cubek.stats().exact == (7 if is_reentrant else 8)  # its first run has no gradient


@pytest.mark.parametrize("implementation", ["auto", "cubek"])
def test_a_compiled_block_is_one_graph_and_is_served(tuned, implementation):
    tuned.set_experts_implementation(implementation)
    block, plain = (each.model.layers[0].mlp for each in (tuned, tiny()))
    x = inputs(IDS.numel())[0][None].requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    close(served(infer, compiled, x), (infer(plain, x), 1))

    def gradients(run):
        return torch.autograd.grad(run(x).sin().sum(), [x, *run.parameters()])

    close(served(gradients, compiled), (gradients(plain), 6))


def test_a_compiled_layer_is_captured_as_one_problem():
    module, x = experts_of(tiny()), inputs()
    with cubek.capture() as seen:
        close(infer(torch.compile(module, backend="eager", fullgraph=True), *x), module(*x))
    assert seen_in(infer, module, *x).items() <= seen.calls.items()
    assert "matmul" not in {each.op for each in seen.calls}


def test_the_layers_own_code_keeps_a_default_device():
    module, devices = experts_of(tiny()), []
    module.act_fn.register_forward_hook(lambda *_: devices.append(torch.empty(0).device.type))
    x = inputs()
    with torch.device("meta"):
        infer(cubek.optimize(module), *x)
    assert devices == ["meta"]


def test_an_export_has_none_of_our_operators(tuned):
    module = experts_of(tuned).requires_grad_(False)
    for strict in (False, True):
        assert (
            "cubek" not in torch.export.export(module, inputs(6), strict=strict).graph_module.code
        )


def in_fp8(implementation):
    """With a dense twin, since its own code needs a card."""
    from transformers.integrations import finegrained_fp8 as fp8

    dense = experts_of(model := tiny(implementation=implementation))
    with torch.device("meta"):
        fp8.replace_with_fp8_linear(
            model, ["self_attn", "lm_head"], hf.FineGrainedFP8Config(weight_block_size=(16, 16))
        )
    module = experts_of(model).to_empty(device="cpu").requires_grad_(False)
    for name in ("gate_up_proj", "down_proj"):
        values = getattr(module, name).copy_(getattr(dense, name).detach())
        scales = getattr(module, f"{name}_scale_inv").uniform_(0.5, 2)
        spread = scales.repeat_interleave(16, 1).repeat_interleave(16, 2)
        getattr(dense, name).data = values.float() * spread
    dense.config = tiny(implementation="eager").config
    return module, dense


def test_fp8_experts_are_served_as_quantized_stacks_and_only_by_name():
    (module, dense), x = in_fp8("cubek"), inputs()
    (problem,) = seen_in(infer, module, *x)
    assert (problem.weight_format, problem.group_size) == ("fp8", 16)
    cubek.use(table_winning([problem]))
    assert keeper_at(cubek.optimize(in_fp8("auto")[0])) is None
    assert keeper_at(cubek.optimize(dense))
    for _ in range(2):
        close(served(infer, module, *x), (dense(*x), 1))
        module.down_proj.view(torch.uint8).bitwise_xor_(128), dense.down_proj.data.neg_()
        module.down_proj_scale_inv.mul_(2), dense.down_proj.data.mul_(2)
