"""A frozen model is the same model, which holds each weight once, as its kernels read it."""

import copy
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import cubek
from cubek.runtime.intercept import keepers
from cubek.runtime.intercept.hollow import is_hollow
from tests.runtime.models import needs_torchscript, table_winning

pytestmark = pytest.mark.torch

X = torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(0))


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16, bias=False))


@torch.no_grad()
def infer(model, x=X):
    return model(x)


def captured(model, x=X):
    with cubek.capture() as seen:
        infer(model, x)
    return seen.calls


def hollow(model):
    return [is_hollow(each) for each in model.parameters() if each.dim() == 2]


def frozen(model, x=X):
    cubek.use(cubek.Table())
    cubek.use(table_winning(captured(cubek.optimize(model, freeze=True), x)))
    infer(model, x)
    return model


@pytest.fixture
def model(fresh_runtime):
    made = frozen(net())
    assert hollow(made) == [True, True]
    return made


def assert_served_as(model, plain):
    cubek.stats(reset=True)
    assert_close(infer(model), infer(plain))
    assert (cubek.stats().exact, hollow(model)) == (2, [True, True])


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.device("cpu")]
)
def test_the_original_memory_is_freed_and_metadata_does_not_bring_it_back(model, context):
    made = net()
    memory = weakref.ref(made[0].weight.untyped_storage())
    with context():
        assert_served_as(cubek.optimize(made, freeze=True), net())
    w = made[0].weight
    facts = w.shape, w.size(0), w.dtype, w.device.type, w.numel(), w.requires_grad
    assert facts == ((16, 16), 16, torch.float32, "cpu", 256, True)
    assert isinstance(w, nn.Parameter) and is_hollow(w) and memory() is None
    with context():
        assert w.sum() == net()[0].weight.sum()
    assert type(w) is nn.Parameter and not w.is_inference()


def test_a_capture_has_the_problems_that_are_asked_for_however_they_are_served(model):
    served = captured(model)
    cubek.use(cubek.Table())
    infer(model)
    asked = {each for each in cubek.stats().misses if each.weight_format}
    assert served == captured(model) == dict.fromkeys(asked, 1) and len(asked) == 2
    assert hollow(model) == [False, False]


def test_a_table_of_the_plain_model_serves_the_frozen_one():
    cubek.use(table_winning(captured(net())))
    assert_close(infer(model := cubek.optimize(net(), freeze=True)), infer(net()))
    assert hollow(model) == [True, True]


def step(model):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    infer(model)
    with torch.enable_grad():
        model(X).square().sum().backward()
    infer(model)
    optimizer.step()


CHANGES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "data": lambda m: m[0].weight.data.neg_(),
    "new data": lambda m: setattr(m[0].weight, "data", torch.eye(16)),
    "view": lambda m: m[2].weight.T[3].zero_(),
    "item": lambda m: m[2].weight.__setitem__(0, 1.0),
    "out": lambda m: torch.add(m[0].weight, 1, out=m[2].weight),
    "foreach": lambda m: torch._foreach_mul_(list(m.parameters()), 3),
    "init": lambda m: nn.init.eye_(m[0].weight),
    "numpy": lambda m: m[0].weight.detach().numpy().fill(0.1),
    "bias": lambda m: m[0].bias.data.add_(1),
    "load": lambda m: m.load_state_dict({k: v + 1 for k, v in net().state_dict().items()}),
    "assign": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}, assign=True),
    "parameter": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight * 2)),
    "wrapped": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight)),
    "to": lambda m: m.bfloat16().float(),
    "optimizer": step,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_and_packed_again(model, change):
    plain = net()
    with torch.no_grad():
        change(model), change(plain)
    assert_served_as(model, plain)


def test_a_weight_stays_plain_while_another_tensor_can_write_to_it(model):
    plain = net()
    aliases = [each.state_dict()["0.weight"] for each in (model, plain)]
    infer(model)
    aliases = [alias.mul_(2) for alias in aliases]
    assert_close(infer(model), infer(plain))
    assert hollow(model) == [False, True]
    del aliases
    assert_served_as(model, plain)


def test_a_weight_stays_plain_while_its_storage_is_held(model):
    storage = model[0].weight.untyped_storage()
    infer(model)
    storage.fill_(0)
    assert not model[0].weight.any()


def test_tied_and_shared_weights_stay_plain(model):
    tied = net()
    tied[2].weight = tied[0].weight
    for each in (tied, net().share_memory()):
        infer(cubek.optimize(each, freeze=True))
        assert not any(hollow(each))


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("twin", [copy.deepcopy, saved, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_frozen_and_its_own(model, twin):
    other = twin(model)
    assert {type(each) for each in other.parameters()} == {nn.Parameter}
    assert_served_as(other, net())
    other[0].weight.data.zero_()
    assert_served_as(model, net())


def test_restore_gives_back_the_same_parameters(model):
    before = list(model.parameters())
    cubek.restore(model)
    for own, was, plain in zip(model.parameters(), before, net().parameters(), strict=True):
        assert own is was and type(own) is nn.Parameter and not vars(own) and own.equal(plain)


def test_dropping_the_model_frees_its_packed_weights():
    model = frozen(net())
    packed = weakref.ref(model[0]._call_impl.keeper.husk.contents)
    del model
    assert packed() is None


def test_hooks_run_and_gradients_flow(model):
    plain = net()
    for each in (model, plain):
        each[0].register_forward_hook(lambda module, args, out: out + 1)
        each[2].weight.register_hook(lambda dw: dw * 2)
    assert_close(infer(model), infer(plain))
    assert hollow(model) == [False, True]
    model(X).sum().backward(), plain(X).sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


def test_a_gradient_reaches_a_weight_that_a_function_took_while_it_was_hollow(model):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return w * w

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy * ctx.saved_tensors[0]

    Square.apply(model[0].weight).sum().backward()
    assert_close(model[0].weight.grad, 2 * net()[0].weight)


@pytest.mark.parametrize("read", [torch.tensor, lambda w: torch.as_tensor(w, dtype=torch.float64)])
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_what_heeds_no_override_still_gets_the_values(model, read):
    assert_close(read(model[0].weight), read(net()[0].weight))


def test_a_layer_that_torch_wins_at_some_size_is_plain_until_the_next_table(model):
    wide = X.repeat(100, 1, 1)
    problems = [*captured(model), *captured(model, wide)]
    for _ in range(2):
        cubek.use(table_winning(problems, lambda problem: problem.m > 6))
        assert_served_as(model, net())
        for x in (wide, X):
            assert_close(infer(model, x), infer(net(), x))
            assert hollow(model) == [False, False]


def test_a_weight_that_is_read_at_every_call_is_soon_left_plain(model):
    states = []
    for _ in range(keepers._FREE_PACKS + 2):
        assert_close(functional.linear(X, model[2].weight), net()[2](X))
        infer(model)
        states.append(hollow(model))
    assert (states[0], states[-1]) == ([True, True], [True, False])


def test_bad_input_gets_torchs_error_and_autocast_its_dtype(model):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        infer(model, X[..., :3])
    assert_served_as(model, net())
    with torch.autocast("cpu"):
        assert_close(infer(model), infer(net()))
    with pytest.raises(cubek.InputError, match="True or False"):
        cubek.optimize(model, freeze="no")


def test_threads_may_call_and_read_at_once(model):
    expected, weight = infer(net()), net()[0].weight

    def work(turn):
        assert_close(infer(model), expected)
        assert turn % 20 or model[0].weight.equal(weight)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))


@pytest.mark.parametrize("is_frozen_first", [True, False])
def test_a_compiled_model_has_plain_weights_for_good(model, is_frozen_first):
    torch.compiler.reset()
    graphs = []
    model = model if is_frozen_first else cubek.optimize(net(), freeze=True)
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for _ in range(3):
        assert_close(infer(compiled), infer(net()))
        assert_close(infer(model), infer(net()))
    assert (len(graphs), hollow(model)) == (1 if is_frozen_first else 2, [False, False])


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_plain_weights(model, strict):
    program = torch.export.export(model, (X,), strict=strict)
    assert {type(each) for each in program.state_dict.values()} == {nn.Parameter}
    assert_close(program.module()(X), net()(X))


@needs_torchscript
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_shares_the_plain_weights(model, traced):
    script, plain = torch.jit.trace(model, X) if traced else torch.jit.script(model), net()
    for each in (model, plain):
        infer(each)
        each[0].weight.data.neg_()
    assert_close(infer(script), infer(plain))


def test_what_takes_its_address_unseen_gets_an_error_and_no_null_pointer(model):
    (other := torch.zeros(16, 16)).data = model[0].weight
    with pytest.raises(RuntimeError, match="frozen weight"):
        other.sum()


def test_a_mapped_weight_is_let_go_and_its_file_is_not_harmed(model, tmp_path, monkeypatch):
    files = pytest.importorskip("safetensors.torch")
    files.save_file(net().state_dict(), file := tmp_path / "net.safetensors")
    model.load_state_dict(files.load_file(file), assign=True)
    addresses, paged_out = [layer.weight.data_ptr() for layer in model[::2]], []
    libc = sys.modules[is_hollow.__module__]._libc
    advise = libc.madvise
    monkeypatch.setattr(libc, "madvise", lambda *given: paged_out.append(given) or advise(*given))
    assert_served_as(model, net())
    for address, (start, size, _) in zip(addresses, paged_out, strict=True):
        assert start.value <= address < start.value + size.value
    assert_close(model.state_dict(), files.load_file(file))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_weight_is_left_to_torch(model, layout):
    model[0].weight = nn.Parameter(net()[0].weight.detach().to_sparse(layout=layout), False)
    assert_close(infer(model), infer(net()))
    assert hollow(model) == [False, True]
