"""`torch.ops.cubek`, and the graphs that `torch.compile` makes with it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import cubek
from cubek import MatmulProblem
from cubek.runtime.compile.operators import ops
from tests.runtime.models import Net, images, seeded, table_winning, tune_for
from tests.runtime.tables import PROBLEM, cpu_blueprint, cpu_table_for_any_shape, table_of

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:.*(torch.jit|deprecated)")]

UP = MatmulProblem(40, 24, 16, b_layout="col", epilogue="bias")


@pytest.fixture(autouse=True)
def dynamo_reset():
    yield
    torch.compiler.reset()


def leaf(*shape):
    return torch.randn(*shape).requires_grad_()


def compiled(function, graphs, **options):
    def keep(graph, inputs):
        graphs.append(
            [str(node.target) for node in graph.graph.nodes if "cubek" in str(node.target)]
        )
        return graph

    return torch.compile(function, fullgraph=True, backend=keep, **options)


def channels_last(*shape):
    return torch.randn(*shape).contiguous(memory_format=torch.channels_last).requires_grad_()


WINDOW = ([2, 1], [1, 1], [1, 1], 1)
SAMPLES = {
    "matmul": lambda: (leaf(2, 5, 8), leaf(8, 6), "cpu_gemm"),
    "gradient_product": lambda: (leaf(8), leaf(3, 8, 6), "cpu_gemm"),
    "linear": lambda: (leaf(5, 8), leaf(6, 8), leaf(6), "gelu", "cpu_gemm"),
    "scaled_matmul": lambda: (
        *(torch.ones(2, 16, 16, dtype=torch.int8)),
        *(None, torch.ones(1), torch.ones(1), "relu", "tensor", "fp32", None),
    ),
    "convolution": lambda: (
        *(channels_last(2, 3, 6, 5), leaf(4, 3, 3, 3), leaf(4)),
        *(*WINDOW, "relu", "cpu_conv"),
    ),
    "convolution_gradient": lambda: (
        *(torch.randn(2, 4, 3, 5), torch.randn(2, 3, 6, 5), torch.randn(4, 3, 3, 3)),
        *(*WINDOW, True, None),
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name, runs):
    torch.manual_seed(0)
    torch.library.opcheck(getattr(ops, name).default, arguments := SAMPLES[name]())
    assert bool(runs) == (arguments[-1] is not None)


SHAPES = (
    [(4,), (3, 4), (1, 4), (2, 3, 4), (2, 1, 3, 4)],
    [(4,), (4, 5), (4, 1), (2, 4, 5), (1, 4, 5)],
)


@settings(max_examples=60)
@given(
    *map(st.sampled_from, SHAPES), st.booleans(), st.sampled_from(["a", "b", "ab"]), st.booleans()
)
def test_first_and_second_gradients_are_torchs(a_shape, b_shape, by_columns, wanted, as_operator):
    def gradients(matmul):
        torch.manual_seed(0)
        a, b = (torch.randn(shape) for shape in (a_shape, b_shape))
        if by_columns:
            a, b = (t.mT.contiguous().mT if t.dim() > 1 else t for t in (a, b))
        leaves = [
            t.requires_grad_() for name, t in zip("ab", (a, b), strict=True) if name in wanted
        ]
        first = torch.autograd.grad(matmul(a, b).sin().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    matmul = ops.matmul if as_operator else cubek.matmul
    got = gradients(lambda a, b: matmul(a, b, "cpu_gemm"))
    assert_close(got, gradients(torch.matmul), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize("how", ["eager", "operator"])
def test_a_fused_linear_layers_gradients(activation, how, runs):
    x, w, bias = leaves = (leaf(2, 5, 8), leaf(6, 8), leaf(6))
    if how == "eager":
        y = cubek.linear(x, w, bias, activation, "cpu_gemm")
    else:
        y = ops.linear(x, w, bias, activation or "none", "cpu_gemm")
    expected = getattr(functional, activation or "dropout")(
        functional.linear(x, w, bias), **({} if activation else {"p": 0})
    )
    got, wanted = (torch.autograd.grad(each.sin().sum(), leaves) for each in (y, expected))
    assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert len(runs) >= 3


def test_only_what_a_gradient_needs_is_saved():
    x, w = leaf(5, 8) * 1, torch.randn(8, 6)
    y = cubek.matmul(x, w, "cpu_gemm")
    x.detach().zero_()  # torch allows this, as only `w` is needed
    assert_close(torch.autograd.grad(y.sum(), x)[0], w.sum(1).expand(5, 8))


def test_an_operator_follows_autocast():
    x, w = leaf(5, 8), leaf(6, 8)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = ops.linear(x, w, None, "none", None), functional.linear(x, w)
    assert_close(got, expected)
    assert torch.autograd.grad(got.sum(), w)[0].dtype == torch.float32


def test_one_dynamic_graph_takes_each_calls_blueprint_from_the_table_of_the_moment(runs):
    graphs, w = [], torch.nn.Parameter(torch.randn(16, 24), requires_grad=False)
    function = compiled(lambda a: cubek.matmul(a, w) + 1, graphs, dynamic=True)
    winners = [cpu_blueprint(), cpu_blueprint((1, 1, 8))]
    for blueprint, rows in zip(winners, (8, 9), strict=True):
        cubek.use(table_of("cpu", PROBLEM, blueprint, no_vendor=True))
        assert_close(function(a := torch.randn(rows, 16)), a @ w + 1)
    assert [run.blueprint for run in runs] == winners
    assert graphs == [["cubek.matmul"]]


def test_a_graph_keeps_torchs_operation_until_a_table_wins_it(runs):
    graphs, operands = [], (torch.randn(8, 16), torch.randn(16, 24))
    function = compiled(lambda a, b: cubek.matmul(a, b), graphs)
    for lost in (True, True, False):
        cubek.use(table_winning([PROBLEM], lambda problem, lost=lost: lost))
        function(*operands)
    assert (graphs, len(runs)) == ([[], ["cubek.matmul"]], 1)


@pytest.mark.parametrize("strategy", ["cpu_gemm", "blueprint"])
def test_a_named_strategy_runs_in_a_graph(strategy, runs):
    strategy = cpu_blueprint() if strategy == "blueprint" else strategy
    a, b = torch.randn(8, 16), torch.randn(16, 24)
    assert_close(compiled(lambda: cubek.matmul(a, b, strategy), [])(), a @ b)
    assert len(runs) == 1


def test_only_the_layer_that_we_win_leaves_torchs_graph(runs):
    model, graphs = tune_for(seeded(), images(), lost=lambda problem: problem != UP), []
    with torch.no_grad():
        assert_close(compiled(model, graphs, dynamic=True)(images()), seeded()(images()))
    assert (graphs, len(runs)) == ([["cubek.linear"]], 1)


def test_an_optimized_model_trains_as_one_dynamic_graph(runs):
    model, plain = tune_for(seeded(), images(), no_vendor=True), seeded()
    function = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (2, 6):
        runs.clear()
        with torch.compiler.set_stance("fail_on_recompile" if batch > 2 else "default"):
            losses = [net(images(batch)).square().mean() for net in (function, plain)]
        assert len(runs) == Net.PRODUCTS
        sum(losses).backward()
        assert len(runs) > 2 * Net.PRODUCTS
        assert_close(*losses)
        assert_close(*([each.grad for each in net.parameters()] for net in (model, plain)))


def test_a_subclass_keeps_torchs_operation(runs):
    class Subclass(torch.Tensor):
        pass

    cubek.use(cpu_table_for_any_shape())
    graphs, a = [], torch.randn(8, 16).as_subclass(Subclass)
    compiled(lambda a, b: cubek.matmul(a, b), graphs)(a, torch.randn(16, 24))
    assert (graphs, runs) == ([[]], [])


class Branches(Net):
    def forward(self, x, image):
        twice = self.conv(image) + functional.conv2d(image, self.conv.weight, padding=1)
        return self.up(x) + self.up(x + x @ x.T @ x), twice


def test_sizes_that_a_guard_has_fixed_break_no_graph():
    inputs = torch.randn(40, 16) / 9, images()
    model = tune_for(seeded(Branches), *inputs)
    assert_close(compiled(model, graphs := [], dynamic=True)(*inputs), seeded(Branches)(*inputs))
    assert graphs[0].count("cubek.linear") == 2


def test_models_of_different_classes_do_not_share_a_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=2):
        for name, forward in zip(
            "ABC", (lambda _, x: x, lambda _, x: +x, lambda _, x: x * 1), strict=True
        ):
            model = cubek.optimize(type(name, (torch.nn.Module,), {"forward": forward})())
            assert compiled(model, [])(torch.ones(1)) == 1


def test_a_served_layer_inside_a_branch():
    model, x = tune_for(seeded(), images()), torch.randn(40, 16)
    with torch.no_grad():
        got = torch.cond(x.sum() > 0, lambda x: model.up(x), lambda x: model.up(x) * 1, (x,))
    assert_close(got, seeded().up(x))
