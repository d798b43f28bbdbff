"""`backend="cubek"`. A C++ compile takes seconds, so Inductor's graphs need none, or are read."""

import re
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from torch.testing import assert_close

import cubek
from cubek import CubekWarning, MatmulProblem, Refusal, Table
from cubek.kernels import inductor_private, selection, torch_private
from cubek.kernels.discovery import find_device
from cubek.runtime.compile import sites
from tests.runtime.tables import result

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("no_first_checks")]
LAST = torch.channels_last


@pytest.fixture(autouse=True)
def fresh_dynamo(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    counters.clear()
    with config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": False, "compile_threads": 1}):
        yield
    torch.compiler.reset()


class Interpreter(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target is not sites.SITE:
            return super().call_function(target, args, kwargs)
        (operands, _, name), out = args, sites._fake(*args)
        for place, each in enumerate(operands := list(operands)):
            if each is not None and not hasattr(each, "weight"):
                strides = sites._calls[name].strides(place, each.shape) or each.stride()
                operands[place] = each.new_empty_strided(each.shape, strides).copy_(each)
        form = tuple((t.shape, t.stride()) for t in (*operands, out) if t is not None)
        return getattr(extern_kernels, name)(form, *operands, out=out)


@pytest.fixture
def graphs(monkeypatch):
    """Those that Inductor would have generated code for. They are run node by node."""
    found = []

    class Interpreted:
        def __init__(self, graph, examples, **facts):
            found.append(graph)
            self._boxed_call = True
            self.current_callable = lambda inputs: Interpreter(graph).run(*inputs)

        def __call__(self, inputs):
            return self.current_callable(inputs)

    monkeypatch.setattr(inductor_private, "compile_fx_inner", Interpreted)
    return found


def targets(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


def win(problems, device="cpu", **fields):
    """Serve a table in which ours has won each of them that it can run."""
    host, entries = find_device(device), []
    for problem in problems:
        try:
            ours = selection.infer(host, problem, f"{problem.op}_auto")
        except Refusal:
            continue
        entries.append(result(host.hardware, problem, ours, **fields))
    cubek.use(Table([host.hardware], entries), device=None if device == "cpu" else device)


def packed(m, n, k, epilogue="none"):
    rival = "mkl" if torch.backends.mkl.is_available() else "onednn"
    return MatmulProblem(m, n, k, weight_format="packed", epilogue=epilogue, rival=rival)


def captured(run, *inputs):
    with cubek.capture() as seen:
        out = run(*inputs)
    return out, seen.calls


def compiles():
    return counters["stats"]["unique_graphs"]


def linear():
    return nn.Linear(16, 16, bias=False)


@torch.no_grad()
def test_capture_then_tune_then_call_serves_fused_packed_layers_at_any_size():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    compiled, x = torch.compile(model, backend="cubek", fullgraph=True), torch.randn(2, 4, 16)
    got, calls = captured(compiled, x)
    assert_close(got, model(x))
    assert calls == {packed(8, 32, 16, "bias_gelu"): 1, packed(8, 16, 32, "bias"): 1}
    win([*calls, *(replace(each, rival="onednn") for each in calls)])  # as for open sizes
    for shape in ((2, 4), (3, 3), (2, 5), (50, 40)):
        assert_close(compiled(x := torch.randn(*shape, 16)), model(x))
    stats = cubek.stats()
    assert (stats.exact, stats.nearest, stats.vendor, compiles()) == (2, 4, 2, 3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.shortcut = nn.Conv2d(8, 16, 1)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return F.relu(self.norm(self.body(x)) + self.shortcut(x))


@torch.no_grad()
def test_a_convolution_writes_over_a_residual_that_nothing_reads_later():
    a, b, c, d, e = (nn.Conv2d(8, 8, 1, bias=False).to(memory_format=LAST) for _ in "abcde")

    def blocks(x):
        first = a(x) + x  # the caller's
        second = b(first) + first  # which the same call reads
        third = d(c(second)) + second  # the only one that is spent
        return e(c(third)) + third, third

    compiled = torch.compile(blocks, backend="cubek", fullgraph=True)
    x = torch.randn(2, 8, 6, 6).contiguous(memory_format=LAST)
    (got, calls), (code, *_) = run_and_get_code(captured, compiled, x)
    assert_close(got, blocks(x))
    assert len(re.findall(r"(buf\d+), out=\1\)", code)) == 1
    win(calls)
    assert_close(compiled(x), blocks(x))


@torch.no_grad()
def test_a_convolution_takes_its_batch_norm_residual_and_activation():
    model, x = Block().eval(), torch.randn(2, 8, 5, 5).contiguous(memory_format=LAST)
    got, calls = captured(torch.compile(model, backend="cubek"), x)
    assert_close(got, model(x))
    assert got.stride() == model(x).stride()
    assert {(p.filter_size, p.epilogue, p.residual, p.weight_format) for p in calls} == {
        ((3, 3), "bias_relu", True, "packed"),
        ((1, 1), "bias", False, "packed"),
    }


@pytest.mark.parametrize("device", ["cpu", "stand-in"])
def test_a_training_step_runs_our_kernels_forward_and_backward(device):
    if device != "cpu":
        pytest.importorskip("triton")
    conv, layer = nn.Conv2d(16, 16, 1, bias=False).to(memory_format=LAST), linear()
    given = (torch.randn(1, 16, 4, 4).contiguous(memory_format=LAST), torch.randn(8, 16))
    leaves = [*(each.requires_grad_() for each in given), conv.weight, layer.weight]
    upstream = [torch.randn_like(each) for each in given]

    def step(run):
        outs = run(*given)
        return outs, torch.autograd.grad(outs, leaves, upstream)

    def model(images, rows):
        return conv(images), layer(rows)

    compiled = torch.compile(model, backend="cubek", mode="reduce-overhead")
    win([], device)
    _, eager = captured(step, model)
    win(eager, device)
    assert_close(step(compiled), step(model), atol=2e-2, rtol=2e-2)
    stats = cubek.stats()  # a CPU has no kernel for a convolution's weight gradient
    assert (stats.exact, stats.vendor) == ((5, 1) if device == "cpu" else (6, 0))
    assert captured(step, compiled)[1] == eager


def test_gradients_are_the_captured_problems_though_the_forward_pass_stays_inductors():
    conv, x = nn.Conv2d(4, 8, 3), torch.randn(2, 4, 6, 6, requires_grad=True)

    def step(run):
        return torch.autograd.grad(run(x).square().sum(), [x, *conv.parameters()])

    want, compiled = step(conv), torch.compile(conv, backend="cubek")
    got, calls = captured(step, compiled)
    assert_close(got, want, atol=1e-4, rtol=1e-4)
    win(gradients := [each for each in calls if each.pass_ == "data_grad"])
    assert_close(step(compiled), want, atol=1e-4, rtol=1e-4)
    assert cubek.stats().exact == len(gradients) == 1


@torch.no_grad()
def test_a_node_stays_inductors_until_a_table_says_that_we_win(graphs):
    model, x = linear(), torch.randn(8, 16)
    compiled = torch.compile(model, backend="cubek")
    win([packed(8, 16, 16)], finalists=())
    compiled(x)
    assert cubek.stats().reasons == {"torch won": 1}
    win([packed(8, 512, 16)])  # which changes nothing here
    assert_close(compiled(x), model(x))
    assert cubek.stats().misses == {packed(8, 16, 16): 1}
    win([packed(8, 16, 16)])
    assert_close(compiled(x), model(x))
    assert ["cubek.site.default" in targets(graph) for graph in graphs] == [False, True]
    assert not graphs[0].graph.find_nodes(op="placeholder")[1:]  # it was frozen all the same


@pytest.mark.parametrize(
    ("after", "dtype", "epilogue"),
    [
        (F.relu, torch.float32, "relu"),
        (F.silu, torch.float32, "silu"),
        (F.gelu, torch.bfloat16, "gelu"),
        (lambda y: F.gelu(y, approximate="tanh"), torch.float32, "none"),
        (lambda y: F.relu(y) + y, torch.float32, "none"),
    ],
)
@torch.no_grad()
def test_an_activation_is_fused_only_if_it_is_ours_and_the_sole_reader(
    graphs, after, dtype, epilogue
):
    layer, x = linear().to(dtype), torch.randn(2, 4, 16, dtype=dtype)
    got, calls = captured(torch.compile(lambda x: after(layer(x)), backend="cubek"), x)
    assert_close(got, after(layer(x)))
    assert [problem.epilogue for problem in calls] == [epilogue]


@pytest.mark.parametrize("has_bias", [False, True])
@torch.no_grad()
def test_queries_keys_and_values_are_one_product(graphs, has_bias):
    layers, last = [nn.Linear(16, n, has_bias) for n in (16, 8, 24)], linear()

    def model(x):
        q, k, v = (layer(x) for layer in layers)
        return last(q), k + 1, v + 1

    got, calls = captured(torch.compile(model, backend="cubek"), x := torch.randn(8, 16))
    assert_close(got, model(x))
    assert calls == {packed(8, 48, 16, "bias" if has_bias else "none"): 1, packed(8, 16, 16): 1}
    assert not any("mkl" in name for name in targets(graphs[0]))


@torch.no_grad()
def test_products_that_are_returned_stay_dense_and_apart():
    layers, x = [linear() for _ in "qkv"], torch.randn(2, 4, 16)
    got, _ = captured(torch.compile(lambda x: [each(x) for each in layers], backend="cubek"), x)
    assert_close(got, [each(x) for each in layers], check_stride=True)


@pytest.mark.parametrize(
    "make", [lambda: nn.Conv2d(4, 8, 3), lambda: nn.ConvTranspose2d(4, 8, 3, 2, 1, 1, groups=2)]
)
def test_each_pass_of_a_convolution_with_a_bias_is_a_launch(graphs, make):
    conv, x = make(), torch.randn(2, 4, 5, 5, requires_grad=True)

    def step(run):
        return torch.autograd.grad(run(x).square().sum(), [x, *conv.parameters()])

    got, calls = captured(step, torch.compile(conv, backend="cubek"))
    assert_close(got, step(conv), atol=1e-4, rtol=1e-4)
    assert len(calls) == 3 and not any("convolution" in n for g in graphs for n in targets(g))


CHANGES = {
    "in place": lambda model: model.weight.add_(1),
    "through data": lambda model: model.weight.data[0].zero_(),
    "new data": lambda model: setattr(model.weight, "data", torch.randn(16, 16)),
    "turned": lambda model: model.weight.t_(),
    "replaced": lambda model: setattr(model, "weight", nn.Parameter(torch.randn(16, 16))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_frozen_again(graphs, change):
    model, x = linear(), torch.randn(8, 16)
    win([packed(8, 16, 16)])
    compiled = torch.compile(model, backend="cubek")
    compiled(x)
    model.weight.data_ptr()  # as saving it would, which changes nothing
    compiled(x)
    change(model)
    assert_close(compiled(x), model(x))
    assert (cubek.stats().exact, len(graphs)) == (3, 2)


@torch.no_grad()
def test_a_frozen_graph_shares_the_weights_memory_and_leaves_their_seals_whole(graphs):
    model, x = nn.LayerNorm(16), torch.randn(8, 16)
    torch.compile(model, backend="cubek")(x)
    addresses = {each.data_ptr() for each in graphs[0].buffers()}  # as a kernel would ask
    assert addresses == set(map(torch_private.storage_address, model.parameters()))
    assert all(map(torch_private.is_copy_on_write, model.parameters()))


@torch.no_grad()
def test_weights_that_keep_changing_become_inputs(graphs):
    model, x = linear(), torch.randn(8, 16)
    compiled = torch.compile(model, backend="cubek")
    with pytest.warns(CubekWarning, match="no longer frozen"):
        for _ in range(6):
            model.weight.add_(1)
            assert_close(compiled(x), model(x))
    assert len(graphs) == 3


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()
        self.written, self.replaced = nn.Buffer(torch.zeros(16)), nn.Buffer(torch.zeros(16))

    def forward(self, x):
        self.replaced = self.replaced + 1
        return self.layer(x) + self.written.add_(1) * self.replaced


@torch.no_grad()
def test_buffers_that_the_model_changes_leave_its_weights_frozen(graphs):
    model, x = Counting(), torch.randn(8, 16)
    win([packed(8, 16, 16)])
    compiled = torch.compile(model, backend="cubek")
    for step in range(1, 5):
        assert_close(compiled(x), model.layer(x) + step * step)
    assert (cubek.stats().exact, len(graphs)) == (4, 2)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, x):
        return self.layer(x)


@torch.inference_mode()
def test_like_layers_that_are_compiled_apart_each_freeze_their_own_weights(graphs):
    x = torch.randn(8, 16)
    win([packed(8, 16, 16)])
    with torch._dynamo.config.patch(recompile_limit=2):
        for block in [Wrapped() for _ in range(3)]:
            block.compile(backend="cubek", fullgraph=True)
            assert_close(block(x), block.layer(x))
    assert cubek.stats().exact == 3


@torch.no_grad()
def test_models_that_share_a_function_are_frozen_while_it_has_compiles_to_spare(graphs):
    compiled = torch.compile(lambda x, held: held[0](x), backend="cubek", fullgraph=True)
    models, x = [linear() for _ in range(6)], torch.randn(8, 16)
    with torch._dynamo.config.patch(recompile_limit=5), pytest.warns(CubekWarning):
        for model in models:
            assert_close(compiled(x, [model]), model(x))
    assert [len(graph.graph.find_nodes(op="placeholder")) for graph in graphs] == [1, 1, 1, 2]


@torch.no_grad()
def test_options_are_inductors_and_can_turn_freezing_off(graphs):
    model, x = linear(), torch.randn(8, 16)
    _, calls = captured(torch.compile(model, backend="cubek", options={"freezing": False}), x)
    assert calls == {MatmulProblem(8, 16, 16, b_layout="col"): 1}
    with pytest.raises(RuntimeError, match="Unexpected optimization option frezing"):
        torch.compile(model, backend="cubek", options={"frezing": False})(x)


@pytest.mark.parametrize("freezes", [False, True])
@torch.no_grad()
def test_the_default_back_end_sees_an_optimized_model_as_the_plain_one(graphs, freezes):
    model, x = nn.Sequential(linear(), nn.Linear(16, 512, bias=False)), torch.randn(8, 16)
    want = model(x)
    win([MatmulProblem(8, 16, 16, b_layout="col")])
    with config.patch(freezing=freezes):
        assert_close(torch.compile(cubek.optimize(model), fullgraph=True)(x), want)
    ours = [name for name in targets(graphs[0]) if name.startswith("cubek")]
    assert ours == ([] if freezes else ["cubek.site.default"])
    assert len(graphs[0].graph.find_nodes(op="placeholder")) == (1 if freezes else 3)


@pytest.mark.parametrize("is_held", [False, True])
@torch.no_grad()
def test_a_mapped_buffer_is_folded_unless_another_tensor_can_write_to_it(graphs, is_held):
    model = nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8)).eval()
    x = torch.ones(1, 4, 3, 3)
    base = torch.frombuffer(bytearray(32), dtype=torch.float32).fill_(4)
    model[1].running_mean = base[...]
    if not is_held:
        del base
    compiled = torch.compile(model, backend="cubek")
    got, (problem,) = captured(compiled, x)
    assert_close(got, model(x))
    assert problem.has_bias != is_held
    (base if is_held else model[1].running_mean).fill_(9)
    assert_close(compiled(x), model(x))


@torch.no_grad()
def test_a_buffer_that_cannot_be_watched_leaves_inductors_own_freezing_on(graphs):
    model, x = nn.Sequential(linear(), nn.BatchNorm1d(16)).eval(), torch.randn(8, 16)
    model[1].running_var.fill_(4).share_memory_()
    want = model(x)
    win([packed(8, 16, 16), MatmulProblem(8, 16, 16, b_layout="col")])
    with config.patch(freezing=True):
        got, calls = captured(torch.compile(cubek.optimize(model)), x)
    assert_close(got, want)
    assert [each.weight_format for each in calls] == ["packed"]


def test_the_parts_of_an_optimized_model_under_ddp_have_launches_and_no_operators(graphs, request):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    model, x = nn.Sequential(*(nn.Linear(512, 512, False) for _ in "ab")), torch.randn(8, 512)
    want = model(x)
    win([MatmulProblem(8, 512, 512, b_layout="col")])
    parallel = nn.parallel.DistributedDataParallel(cubek.optimize(model), bucket_cap_mb=1)
    assert_close(torch.compile(parallel)(x), want)
    ours = [[name for name in targets(graph) if name.startswith("cubek")] for graph in graphs]
    assert ours == [["cubek.site.default"]] * 2


def test_the_back_end_is_registered_as_its_entry_point_says_without_importing_torch():
    project = tomllib.loads((Path(cubek.__file__).parents[1] / "pyproject.toml").read_text())
    home = project["project"]["entry-points"]["torch_dynamo_backends"]["cubek"]
    backend = torch._dynamo.lookup_backend("cubek")
    assert home == f"{backend.__module__}:{backend.__name__}"
    program = "import sys, cubek; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
