"""Whatever a program does with a plain model, it does with an optimized one, and under `exec`.

Each feature is a function of `prepare`, which is `cubek.optimize` or does nothing. Our kernel wins
every product and convolution that it can run.
"""

import copy
import io
import pickle
import re
from dataclasses import dataclass, replace

import numpy
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cubek
from cubek import ConvProblem
from tests.runtime.models import HAS_TORCHSCRIPT, Net, applied, images, table_winning
from tests.runtime.tables import PROBLEM, cpu_blueprint, result

pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings(
        "ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
    ),
]

FEATURES = {}


def feature(run=None, *, served=True, name=None):
    """`served` says whether a kernel of ours must have a part in it."""
    if run is None:
        return lambda run: feature(run, served=served)
    FEATURES[name or run.__name__] = run, served
    return run


def winning_everything():
    conv = ConvProblem((2, 3, 4, 5), (16, 3, 3, 3), padding=1, epilogue="bias")
    table = table_winning([conv], no_vendor=True)
    (hardware,) = table.devices.values()
    products = (
        replace(PROBLEM, a_layout=a, b_layout=b, epilogue=epilogue)
        for a in ("row", "col")
        for b in ("row", "col")
        for epilogue in ("none", "bias")
    )
    entries = [result(hardware, each, cpu_blueprint(), no_vendor=True) for each in products]
    return cubek.Table([hardware], [*table.entries, *entries])


class Calls(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.layer = call, nn.Linear(16, 16)
        self.w, self.bias = nn.Parameter(torch.randn(16, 16) / 4), nn.Parameter(torch.randn(16))

    def forward(self, x):
        return self.call(self, self.layer(x))


def rows(*leading):
    return torch.randn(*leading, 8, 16)


def trained(model, *inputs, run=None):
    (out := (model if run is None else run)(*inputs)).square().mean().backward()
    return [out, *(each.grad for each in model.parameters())]


def nested(*parts):
    return torch.nested.as_nested_tensor(list(parts))


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: None)


class Marked(torch.Tensor):
    pass


def in_place_into(m, x):
    out = torch.empty(8, 16)
    return torch.mm(x.detach(), m.w.detach(), out=out).addmm_(x, m.w)


IN_FORWARD = {
    "keywords": lambda m, x: torch.matmul(x=x, other=m.w) + functional.linear(input=x, weight=m.w),
    "einsum": lambda m, x: torch.einsum("ik,kj->ij", x, m.w),
    "scaled addmm": lambda m, x: torch.addmm(m.bias, x, m.w, beta=0.5, alpha=2),
    "vectors": lambda m, x: torch.mv(m.w, x[0]) * torch.dot(x[0], x[1]),
    "out and in place": in_place_into,
    "sparse": lambda m, x: torch.bmm(x.detach()[None].relu().to_sparse(), m.w[None]),
    "nested": lambda m, x: torch.bmm(nested(x, x[:3]), nested(m.w, m.w)).unbind()[1],
    "empty": lambda m, x: (x[:0] @ m.w).sum() + x,
    "float64": lambda m, x: x.double() @ m.w.double(),
    "complex": lambda m, x: (torch.complex(x, x) @ torch.complex(m.w, m.w).conj()).imag,
    "subclass": lambda m, x: (x.as_subclass(Marked) @ m.w).as_subclass(torch.Tensor),
    "a view changed in place": lambda m, x: m.layer(x.view(2, 4, 16)).relu_(),
    "no gradient": lambda m, x: Stop.apply(x @ m.w) + m.bias,
    "sparse gradient": lambda m, x: first_column(x @ m.w),
    "checkpoint": lambda m, x: checkpoint(lambda x: m.layer(x @ m.w), x, use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(
        lambda x: m.layer(x @ m.w), x, use_reentrant=True
    ),
    "vmap": lambda m, x: torch.vmap(lambda row: m.layer(row @ m.w))(x),
    "attention": lambda m, x: functional.scaled_dot_product_attention(x[None], x[None], x[None]),
    "our own call": lambda m, x: cubek.linear(x, m.w, m.bias, "relu", strategy="vendor"),
}
for title, call in IN_FORWARD.items():
    feature(lambda prepare, call=call: trained(prepare(Calls(call)), rows()), name=title)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def graphed(model):
    return torch.fx.symbolic_trace(model)


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": saved,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}
for title, duplicate in COPIES.items():

    def copied(prepare, duplicate=duplicate):
        layer = duplicate(prepare(nn.Linear(16, 4)))  # the original is gone
        layer._parameters = {"weight": nn.Parameter(torch.ones(4, 16)), "bias": None}
        graph = duplicate(prepare(graphed(nn.Sequential(nn.Linear(16, 4)))))
        return layer(rows()), graph(rows()), duplicate(prepare(nn.Dropout())).eval()(rows())

    feature(copied, name=title)


@feature
def parametrized(prepare):
    model = prepare(nn.Sequential(parametrizations.weight_norm(nn.Linear(16, 8)), nn.Linear(8, 8)))
    twin = copy.deepcopy(model)
    nn.init.zeros_(model[0].parametrizations.weight.original0)
    prune.l1_unstructured(twin[1], "weight", 0.5)
    return trained(twin, rows())


@feature
def lazy_layers(prepare):
    return trained(prepare(nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(8))), rows())


@feature
def patched_functional(prepare):
    model, stock = prepare(Net()), functional.linear
    torch.compile(Net(), backend="eager")(images())  # Dynamo lists torch's functions only once
    functional.linear = lambda x, w, bias=None: stock(x, w.round(decimals=1), bias)
    try:
        return model(images()), torch.compile(model, backend="eager")(images())
    finally:
        functional.linear = stock


@feature
def hooks(prepare):
    model, seen = prepare(Net()), []
    model.up.register_forward_hook(lambda layer, args, out: out * 2)
    model.down.register_full_backward_hook(lambda layer, dx, dy: seen.append(dx[0]))
    model.up.weight.register_hook(torch.sign)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.double(), lambda t: t.float()):
        return trained(model, images())[:2], seen


@dataclass
class Output:
    hidden: list


@feature
def structured_output(prepare):
    model = prepare(Calls(lambda m, x: {"result": Output([x @ m.w])}))
    return trained(model, rows(), run=lambda x: model(x)["result"].hidden[0])


@feature
def second_gradients(prepare):
    model, x = prepare(Net()), images().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().mean(), x, create_graph=True)
    return trained(model, run=lambda: slope)


@feature
def functional_transforms(prepare):
    model = prepare(Calls(lambda m, x: x @ m.w))

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).square().mean()

    each = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), rows(3))
    return each, torch.func.jvp(model, (rows(),), (rows(),))


@feature
def inference_mode(prepare):
    with torch.inference_mode():
        return prepare(Net())(images())


@feature(served=False)
def autocast(prepare):
    with torch.autocast("cpu", torch.bfloat16):
        return trained(prepare(Net()), images())


@feature(served=False)
def counted_operations(prepare):
    with FlopCounterMode(display=False) as counter:
        trained(prepare(Net()), images())
    return counter.get_total_flops()


@feature(served=False)
def meta_device(prepare):
    with torch.device("meta"):
        return prepare(Net())(torch.empty(2, 3, 4, 5)).shape


@feature
def fx(prepare):
    model = prepare(nn.Sequential(Calls(lambda m, x: torch.addmm(m.bias, torch.mm(x, m.w), m.w))))
    model(rows())
    return graphed(model)(rows())


def torchscript(prepare):
    model = prepare(nn.Sequential(nn.Linear(16, 8), nn.ReLU()))
    model(rows())
    return torch.jit.script(model)(rows()), torch.jit.trace(model, rows())(rows())


if HAS_TORCHSCRIPT:
    feature(torchscript)

for strict in (False, True):

    def exported(prepare, strict=strict):
        program = torch.export.export(prepare(Net()), (images(),), strict=strict)
        assert "cubek" not in program.graph_module.code
        return program.module()(images())

    feature(exported, served=False, name=f"export, strict={strict}")


@feature
def compiled_whole(prepare):
    model = prepare(Net())
    return trained(model, images(), run=torch.compile(model, backend="aot_eager", fullgraph=True))


@feature
def compiled_with_a_break(prepare):
    model = prepare(Calls(lambda m, x: m.layer(x @ m.w) if x.sum().item() < 1e9 else x))
    return trained(model, rows(), run=torch.compile(model, backend="aot_eager"))


def _block(m, x):
    return m.layer((x @ x.mT / 7).softmax(-1) @ x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Calls(_block), Calls(_block)])

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


@feature
def checkpointed_compiled_blocks(prepare):
    model = prepare(Stack())
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return trained(model, rows(2))


@feature
def compiled_checkpoints(prepare):
    model = prepare(Stack())
    return trained(model, rows(2), run=torch.compile(model, backend="aot_eager", fullgraph=True))


@feature
def a_compiled_checkpoint_of_a_convolution(prepare):
    model = prepare(Net())
    run = torch.compile(
        lambda x: checkpoint(model.conv, x, use_reentrant=False),
        backend="aot_eager",
        fullgraph=True,
    )
    return trained(model.conv, images(), run=run)


def takes_the_attributes(layer):
    twin = object.__new__(type(layer))
    twin.__dict__ = dict(vars(layer))
    return twin


def copies_with_no_memo(layer):
    twin = object.__new__(type(layer))
    twin.__setstate__({name: copy.deepcopy(value) for name, value in vars(layer).items()})
    return twin


for own_copy in (takes_the_attributes, copies_with_no_memo):

    def copied_by_hand(prepare, own_copy=own_copy):
        twin = own_copy(original := prepare(nn.Linear(16, 4)))
        twin._parameters = {"weight": nn.Parameter(torch.ones(4, 16)), "bias": None}
        return twin(rows()), original(rows()), own_copy(prepare(nn.Linear(16, 4)))(rows())

    feature(copied_by_hand, name=own_copy.__name__)


@feature
def unusual_layers(prepare):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(numpy.prod((4, 2)), 8))
    model[0].stride = 2
    return prepare(model)(images())


class Slotted:
    __slots__ = ("fields",)

    def __init__(self, **fields):
        self.fields = fields

    def __getattr__(self, name):
        return self.fields[name]


@feature
def slotted_output(prepare):
    return prepare(Calls(lambda m, x: Slotted(y=x @ m.w)))(rows()).y


class OwnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy @ w.T, x.T @ dy


@feature
def compiled_function_of_its_own(prepare):
    model = prepare(Calls(lambda m, x: OwnProduct.apply(x, m.w)))
    return trained(model, rows(), run=torch.compile(model, backend="aot_eager", fullgraph=True))


@feature(served=False)
def compiled_forward_mode(prepare):
    model = prepare(nn.Sequential(nn.Linear(16, 8)))

    def tangent(x, dx):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, dx)) + 1).tangent

    return torch.compile(tangent, backend="eager")(rows(), rows())


@feature
def profiled(prepare):
    model = prepare(Net())
    with torch.no_grad(), torch.profiler.profile(with_flops=True) as profile:
        model(images())
    return sum(event.flops for event in profile.key_averages())


@feature
def flex_attention(prepare):
    from torch.nn.attention.flex_attention import flex_attention

    with torch.no_grad():
        return prepare(Calls(lambda m, x: flex_attention(x, x, x) @ m.w))(rows(1, 2))


@feature
def control_flow(prepare):
    def branches(m, x):
        return torch.cond(x.sum() < 1e9, lambda x: m.layer(x), lambda x: x @ m.w, (x,))

    model = prepare(Calls(branches))
    with torch.no_grad():
        return model(rows()), torch.compile(model, backend="eager", fullgraph=True)(rows())


@feature
def torchs_own_blocks(prepare):
    encoder = prepare(nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True))
    with torch.no_grad():
        fused = copy.deepcopy(encoder).eval()(rows(2))
    return fused, trained(encoder, rows(2)), prepare(nn.GRU(16, 8))(rows(2))[0]


@pytest.mark.parametrize("name", FEATURES)
def test_it_is_as_with_the_plain_model(name, runs):
    run, served = FEATURES[name]
    cubek.use(winning_everything())
    outcomes = []
    # Torch's compiler gives what eager gives, so only the optimized model need wait for it.
    plain_stance = "force_eager" if "compile" in name else "default"
    for prepare, stance in ((lambda model: model, plain_stance), (cubek.optimize, "default")):
        assert not runs
        torch.manual_seed(0)
        if "compile" in name or name in ("control_flow", "patched_functional"):
            torch.compiler.reset()
        with torch.compiler.set_stance(stance):
            outcomes.append(run(prepare))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=2e-4, atol=2e-4)
    assert bool(runs) or not served


# Dynamo takes seconds for each, and under `exec` they all meet the same few lines.
TRACED = re.compile("compile(?!d_with_a_break)|strict=True|control_flow|patched_functional|flex")


@pytest.mark.parametrize("name", [name for name in FEATURES if not TRACED.search(name)])
def test_it_is_as_without_exec(name, runs):
    (run, served), outcomes = FEATURES[name], []
    for table in (cubek.Table(), winning_everything()):
        torch.manual_seed(0)
        if "compile" in name:
            torch.compiler.reset()
        with applied(table), torch.compiler.set_stance("default" if table else "force_eager"):
            outcomes.append(run(lambda model: model))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=2e-4, atol=2e-4)
    assert bool(runs) or not served


@pytest.mark.parametrize("call", [lambda m, x: x @ m.w[:3], lambda m, x: x @ m.w.double()])
def test_a_mistake_raises_torchs_own_error(call):
    cubek.use(winning_everything())
    messages = []
    for prepare in (lambda model: model, cubek.optimize):
        with pytest.raises(RuntimeError) as error:
            prepare(Calls(call))(rows())
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def first_column(y):
    return torch.gather(y, 1, torch.zeros(8, 1).long(), sparse_grad=True)


@pytest.mark.parametrize("after", [Stop.apply, first_column])
def test_the_serving_calls_pass_on_missing_and_sparse_gradients(after, runs):
    cubek.use(winning_everything())
    gradients = []
    for multiply in (torch.matmul, cubek.matmul):
        torch.manual_seed(0)
        w = torch.randn(16, 16, requires_grad=True)
        after(multiply(rows(), w)).sum().backward()
        gradients.append(None if w.grad is None else w.grad.to_dense())
    torch.testing.assert_close(*gradients)
    assert runs


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_checkpoints_two_runs_are_served_alike(reentrant, elsewhere, runs):
    """Or rounding could send a token to another expert the second time."""
    served = []

    def part(m, x):
        before = len(runs)
        y = m.layer(x @ m.w)
        served.append([run.problem for run in runs[before:]])
        return y.sin()

    def whole(m, x):
        return checkpoint(
            part, m, x @ m.w if elsewhere else x, use_reentrant=reentrant, early_stop=reentrant
        )

    cubek.use(winning_everything())
    model = cubek.optimize(Calls(whole))
    for _ in range(2):
        served.clear()
        trained(model, rows())
        first, second = served
        assert first == second != []
