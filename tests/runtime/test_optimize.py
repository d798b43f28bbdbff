"""An optimized model is the same model, served by the table."""

import copy
import inspect
import io
import pickle
import pickletools
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cubek
from cubek import MatmulProblem
from cubek.kernels import torch_private
from cubek.kernels.discovery import find_device
from cubek.runtime.dispatch import coverage, serving
from cubek.runtime.intercept import hooks
from tests.runtime.models import Mixer, Net, images, problems_of, seeded, table_winning, tune_for
from tests.runtime.tables import cpu_blueprint, result

pytestmark = pytest.mark.torch


@pytest.fixture
def model(fresh_runtime, runs):
    return tune_for(seeded(), images())


def wrapped(model):
    return {name for name, module in model.named_modules() if "_call_impl" in vars(module)}


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_product_is_ours_on_the_first_call_and_on_later_ones(model, runs, context):
    for _ in range(2):
        runs.clear()
        with context():
            assert_close(model(images(), scale=2), seeded()(images(), scale=2))
        assert len(runs) == Net.PRODUCTS


def test_training_gives_eagers_losses_and_gradients(model, runs):
    def train(net):
        optimizer, history = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9), []
        for _ in range(4):
            optimizer.zero_grad()
            (loss := net(images()).square().mean()).backward()
            history.append([loss, *(each.grad.clone() for each in net.parameters())])
            optimizer.step()
        return history

    assert_close(train(model), train(seeded()))
    assert len(runs) == 4 * (1 + 3 * (Net.PRODUCTS - 1))  # the CPU has no convolution gradients


def test_state_hooks_ties_classes_and_signature_are_untouched(model):
    assert_close(model.state_dict(), seeded().state_dict())
    assert (type(model), type(model.up)) == (Net, nn.Linear)
    assert inspect.signature(model.forward) == inspect.signature(seeded().forward)
    plain = seeded()
    for net in (model, plain):
        net.up.register_forward_pre_hook(lambda module, args: args[0] * 2)
        net.mixer.register_forward_hook(lambda module, args, out: out + 1)
        net.mixer.bias = net.conv.bias
    assert_close(model(images()), plain(images()))


@torch.no_grad()
def test_a_changed_weight_is_seen_however_it_was_changed(model):
    plain = seeded()
    changes = [
        lambda net: net.up.weight.mul_(2),
        lambda net: net.conv.weight.data.neg_(),
        lambda net: net.mixer.w.detach().numpy().fill(0.1),
        lambda net: setattr(net.down, "weight", nn.Parameter(torch.ones(24, 16).T / 9)),
        lambda net: net.load_state_dict(seeded().state_dict()),
    ]
    for change in changes:
        model(images())
        change(model), change(plain)
        assert_close(model(images()), plain(images()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_optimized_and_has_weights_of_its_own(model, runs, duplicate):
    model(images())
    twin = duplicate(model)
    nn.init.zeros_(model.up.weight), nn.init.zeros_(model.mixer.w)
    runs.clear()
    assert_close(twin(images()), seeded()(images()))
    assert len(runs) == Net.PRODUCTS


def test_a_saved_model_names_only_this_function_of_ours():
    texts = [arg for _, arg, _ in pickletools.genops(pickle.dumps(cubek.optimize(nn.ReLU()), 2))]
    ours = {text for text in texts if str(text).startswith("cubek")}
    assert ours == {"cubek.runtime.intercept.doors remake"}


def test_a_data_parallel_replica_reads_its_own_weights(model):
    model(images())
    replica = model.down._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(16, 24), None
    assert not replica(torch.ones(40, 24)).any()


def test_restore_leaves_no_trace_and_keeps_anothers_forward(runs):
    model = seeded()
    model.up.forward = theirs = lambda x: nn.Linear.forward(model.up, x) + 1
    before = [dict(vars(module)) for module in model.modules()]
    expected = model(images())
    assert_close(cubek.optimize(tune_for(model, images()))(images()), expected)
    assert len(runs) == Net.PRODUCTS
    assert cubek.restore(model) is model and model.up.forward is theirs
    assert [vars(module) for module in model.modules()] == before


def test_layers_that_torch_wins_are_left_alone(runs):
    model = tune_for(seeded(), images(), lost=lambda problem: problem != UP)
    for _ in range(2):
        model(images())
    assert wrapped(model) == {"", "up"}
    assert [run.problem for run in runs] == [UP, UP]


UP = MatmulProblem(40, 24, 16, b_layout="col", epilogue="bias")


def test_a_later_table_reaches_a_layer_before_the_model_is_called(runs):
    model = cubek.optimize(seeded())
    cubek.use(table_winning([UP]))
    model.up(torch.ones(40, 16))
    assert len(runs) == 1


def test_a_layer_called_on_its_own_is_served(runs):
    cubek.use(table_winning([UP]))
    cubek.optimize(seeded()).up(torch.ones(40, 16))
    assert len(runs) == 1


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(4, 6, 3, padding=2, padding_mode="circular", groups=2),
        lambda: nn.Conv2d(4, 6, (2, 3), padding="same", bias=False),
        lambda: nn.Conv3d(4, 4, 2, stride=2),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_kind_of_convolution(layer, runs):
    plain = seeded(layer)
    x = torch.randn(2, 4, *[6] * len(plain.kernel_size))
    model = tune_for(seeded(layer), x)
    assert_close([model(x), model(x)], [plain(x)] * 2)
    assert len(runs) == 2
    with pytest.raises(RuntimeError, match="channels"):
        model(x[:, :3])


class Checkpointed(Mixer):
    def forward(self, x):
        return checkpoint(super().forward, x @ self.w, use_reentrant=False)


def test_a_checkpoint_recomputes_what_it_first_ran(runs):
    x = torch.randn(2, 20, 16)
    problems = problems_of(lambda: cubek.optimize(seeded(Mixer))(x))
    cubek.use(table_winning(problems))
    model, plain = cubek.optimize(seeded(Checkpointed)), seeded(Checkpointed)
    for net in (model, model, plain, plain):
        net(x).sum().backward()
    assert_close(model.w.grad, plain.w.grad, rtol=1e-4, atol=1e-4)
    assert runs


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_torchs_fused_encoder_stays_fused_on_the_first_call():
    def encoder():
        return nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
        ).eval()

    x, mask = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    got = cubek.optimize(seeded(encoder))(x, src_key_padding_mask=mask)
    assert torch.equal(got, seeded(encoder)(x, src_key_padding_mask=mask))


def test_autocast_gives_torchs_dtypes_and_results(model):
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(images()), seeded()(images()))
    assert {problem.dtype for problem in cubek.stats().misses} == {"bf16"}


def test_threads_share_a_model(model, runs):
    with ThreadPoolExecutor(4, initializer=lambda: torch.set_num_threads(1)) as pool:
        outputs = list(pool.map(model, [images()] * 12))
    assert_close(outputs, [seeded()(images())] * 12)
    assert len(runs) >= 12 * 3


def test_nothing_outside_the_model_is_served_even_after_an_error(model, runs):
    with pytest.raises(TypeError):
        model(images(), scale=None)
    ours = model(images()).sum()
    ours.backward()
    runs.clear()
    seeded()(images()).sum().backward()
    assert not runs


def test_what_is_captured_is_what_is_served(runs):
    def run(net):
        strided = torch.randn(20, 2, 16).transpose(0, 1)  # torch adds this call's bias apart
        (net(images()).sum() + net.up(strided).sum()).backward()

    with cubek.capture() as seen:
        run(seeded())
    cubek.use(table_winning(seen.calls))
    run(cubek.optimize(seeded()))
    stats = cubek.stats()
    assert (stats.misses, stats.exact + stats.vendor) == ({}, sum(seen.calls.values()))
    assert stats.exact == len(runs) > 2 * Net.PRODUCTS


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda: nn.Linear(16, 24), lambda: torch.ones(2, 5, 16)),
        (lambda: nn.Linear(16, 24), lambda: torch.ones(5, 2, 16).transpose(0, 1)),
        (lambda: nn.Linear(16, 24), lambda: torch.ones(2, 5, 32)[..., :16]),
        (lambda: nn.Linear(16, 24), lambda: torch.ones(16)),
        (lambda: nn.Linear(16, 1, bias=False), lambda: torch.ones(1, 1, 16)),
        (lambda: nn.Conv1d(4, 6, 3), lambda: torch.ones(2, 9, 4).mT),
        (lambda: nn.Conv2d(4, 6, 3, padding=1), lambda: torch.ones(4, 6, 6)),
        (lambda: nn.Conv2d(4, 6, 2, padding="same"), lambda: torch.ones(2, 4, 6, 6)),
    ],
)
@torch.no_grad()
def test_a_stock_layers_quick_path_asks_for_what_a_capture_saw(layer, x, runs):
    with cubek.capture() as seen:
        expected = seeded(layer)(x())
    cubek.use(table_winning(seen.calls))
    assert_close(cubek.optimize(seeded(layer))(x()), expected)
    assert [run.problem for run in runs] == list(seen.calls)


def test_a_model_is_freed_as_soon_as_it_is_deleted(runs):
    model = tune_for(seeded(), images())
    model(images())
    alive = weakref.ref(model.up)
    del model
    assert alive() is None


def test_disabled_it_is_plain_torch(model, runs, monkeypatch):
    monkeypatch.setenv("CUBEK_DISABLE", "1")
    cubek.use("no such table.json")
    assert not wrapped(cubek.optimize(seeded()))
    model(images())
    cubek.matmul(torch.ones(4, 4), torch.ones(4, 4), "cpu_gemm")
    cubek.conv2d(images(), torch.ones(2, 3, 1, 1), strategy="cpu_conv")
    assert not runs
    assert "CUBEK_DISABLE" in cubek.explain(UP).reason


def test_only_a_module_can_be_optimized():
    with pytest.raises(cubek.InputError, match="not a function"):
        cubek.optimize(lambda x: x)


class Heads(nn.Module):
    def forward(self, x):
        heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
        return heads @ heads.mT


def test_attentions_heads_are_served_through_the_copies_that_torch_would_make(runs):
    x = torch.randn(3, 5, 8, requires_grad=True)
    got, expected = tune_for(Heads(), x)(x), Heads()(x)
    assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (got, expected)))
    assert [run.problem.batch for run in runs] == [6] * 3


def test_an_exported_program_is_plain_torch(model):
    program = torch.export.export(model, (images(),))
    assert "cubek" not in str([node.target for node in program.graph.nodes])
    assert_close(program.module()(images()), seeded()(images()))


def test_a_layer_patched_afterwards_runs_its_patch(model):
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    plain = seeded()
    for net in (model, plain):
        net(images())
        net.up.__class__ = Negated
        net.conv._conv_forward = lambda x, w, bias: nn.functional.conv2d(x, w, None, padding=1)
    assert_close(model(images()), plain(images()))


def test_batched_gradients(model):
    x = torch.randn(40, 16)
    jacobian = torch.autograd.functional.jacobian
    assert_close(*(jacobian(net.up, x, vectorize=True) for net in (model, seeded())))


def test_weights_mapped_at_an_odd_address_are_captured_and_served(runs):
    model = seeded()
    for weight in model.parameters():
        mapped = torch.frombuffer(bytearray(4 * weight.numel() + 1), dtype=torch.float32, offset=1)
        weight.data = mapped.view_as(weight).copy_(weight.detach())
    with cubek.capture() as seen:
        expected = model(images())
    cubek.use(table_winning(seen.calls))
    assert_close(cubek.optimize(model)(images()), expected)
    assert cubek.stats().exact >= len(runs) == Net.PRODUCTS


def test_a_layer_is_compared_with_few_entries_of_a_large_table(monkeypatch):
    hardware, blueprint = find_device("cpu").hardware, cpu_blueprint()
    sizes = product(range(1, 400, 40), range(8, 2000, 100), range(8, 2000, 100))
    problems = (cubek.MatmulProblem(*each, b_layout="col", epilogue="bias") for each in sizes)
    cubek.use(cubek.Table([hardware], (result(hardware, each, blueprint) for each in problems)))
    compared, as_if = [], coverage.Sketch.as_if
    monkeypatch.setattr(coverage.Sketch, "as_if", lambda *a: compared.append(a) or as_if(*a))
    model = cubek.optimize(nn.Sequential(nn.Linear(300, 500), nn.Linear(9000, 500, device="meta")))
    assert wrapped(model) == {"", "0"}
    assert 0 < len(compared) < len(serving.current.planner.table) // 2


def test_torch_leaves_the_keys_of_our_hooks_to_us(model):
    ours, c = {f"aten::{name}" for name in hooks.READERS}, torch._C
    for key in (torch_private.SPARE_KEY_NAME, torch_private.INNER_KEY_NAME):
        assert {"aten::mm"} <= set(c._dispatch_get_registrations_for_dispatch_key(key)) <= ours
    # Beside such a kernel, one at the inner key would take sparse tensors' gradients away.
    composite = c._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    assert composite and ours.isdisjoint(composite)
