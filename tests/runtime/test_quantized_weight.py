"""`cubek.QuantizedWeight`, and what serves a weight that is laid out ahead."""

import copy
import pickle
import warnings
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import cubek
from cubek import InputError, MatmulProblem, QuantizedWeight, Table
from cubek.cli.display import caveats
from cubek.core.result import Timing
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.matmul import packed
from cubek.ops.matmul.weights import PackedWeight
from tests.runtime.models import HAS_TORCHSCRIPT
from tests.runtime.tables import cpu_blueprint, result, table_of

pytestmark = pytest.mark.torch

N, K = 80, 200
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
INT4 = MatmulProblem(1, N, K, weight_format="int4", group_size=128)


def made(format="int4", block=(1, 128), has_zero_points=False):
    """A weight, and what it stands for by the definition."""
    if format == "fp8":
        values = torch.randn(N, K).to(torch.float8_e4m3fn)
    elif format == "int8":
        values = torch.randint(-128, 128, (N, K), dtype=torch.int8)
    else:
        values = torch.randint(16, (N, K), dtype=torch.uint8)
    scales = torch.rand(-(-N // block[0]), -(-K // block[1])) + 0.5
    zeros = torch.randint(16, scales.shape, dtype=torch.uint8) if has_zero_points else None
    at = torch.arange(N)[:, None] // block[0], torch.arange(K) // block[1]
    numbers = (E2M1[values.long()] if format == "mxfp4" else values).double()
    numbers -= 8 * (format == "int4") if zeros is None else zeros[at]
    return QuantizedWeight(values, scales, zeros, format, block), numbers * scales[at]


def assert_near(got, expected):
    roundoff = max(torch.finfo(got.dtype).eps / 2, 1e-6)
    assert got.shape == expected.shape
    assert (got.double() - expected).norm() <= roundoff * expected.norm()


def best(problem, **knobs):
    offered = selection.offer(find_device("cpu"), problem).candidates
    return next(c.blueprint for c in offered if knobs.items() <= c.blueprint.knobs.items())


@pytest.mark.parametrize(
    ("format", "block", "has_zero_points", "dtype"),
    [
        ("int4", (1, 128), False, torch.float32),
        ("int4", (1, 32), True, torch.bfloat16),
        ("int8", (1, K), False, torch.bfloat16),
        ("int8", (N, K), True, torch.float16),
        ("fp8", (32, 128), False, torch.bfloat16),
        ("mxfp4", (1, 32), False, torch.float32),
    ],
)
def test_the_result_is_the_dequantized_weights(format, block, has_zero_points, dtype):
    weight, dense = made(format, block, has_zero_points)
    x, bias = torch.randn(1, 1, K).to(dtype), torch.randn(N).to(dtype)
    expected = functional.linear(x.double(), dense, bias.double()).relu()
    for strategy in (None, None, "vendor"):
        got = cubek.linear(x, weight, bias, "relu", strategy)
        assert got.dtype == dtype
        assert_near(got, expected)
        assert torch.equal(weight.dequantize(), dense.float())
    assert cubek.stats().vendor == 1


def test_a_group_that_no_kernel_takes_is_served_by_torch_as_exactly():
    (weight, dense), x = made(block=(1, 5)), torch.randn(3, K).bfloat16()
    assert_near(cubek.linear(x, weight), x.double() @ dense.t())
    assert cubek.stats().vendor == 1


def test_any_input_that_torch_takes_will_do():
    weight, dense = made()
    wide = torch.randn(2 * K + 1)
    for x in (wide[:K], wide[1 : K + 1], wide[: 2 * K : 2][None], torch.randn(0, 3, K)):
        assert_near(cubek.linear(x, weight), x.double() @ dense.t())
    x, out = wide[:K], torch.empty(N)
    assert cubek.linear(x, weight, out=out) is out
    assert_near(out, x.double() @ dense.t())
    assert_near(torch.vmap(lambda row: cubek.linear(row, weight))(x[None])[0], out.double())
    if HAS_TORCHSCRIPT:
        with warnings.catch_warnings(action="ignore"):  # that it is old, and rounds otherwise
            traced = torch.jit.trace(lambda row: cubek.linear(row, weight), -x)
        assert_near(traced(x), out.double())
    with torch.autocast("cpu"):
        assert_near(cubek.linear(x, weight), x.bfloat16().double() @ dense.t())


@pytest.mark.parametrize("compiled", [False, True])
def test_the_input_and_the_bias_get_gradients(compiled):
    def layer(x, weight, bias):
        return cubek.linear(x, weight, bias, "silu")

    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    for weight, dense in (made(), made()):
        x, bias = torch.randn(1, K, requires_grad=True), torch.randn(N, requires_grad=True)
        got, expected = run(x, weight, bias), functional.silu(x.double() @ dense.t() + bias)
        assert_near(got, expected)
        found, wanted = (torch.autograd.grad(y.sum(), (x, bias)) for y in (got, expected))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3)


def test_it_is_a_copy_that_can_itself_be_copied_before_and_after_it_is_laid_out():
    values, scales = torch.ones(N, K, dtype=torch.int8), torch.ones(N)
    weight = QuantizedWeight(values, scales, format="int8", block=(1, K))
    values.zero_(), scales.zero_()
    for _ in range(2):
        for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), weight.to("cpu")):
            assert (twin.shape, twin.format, twin.block) == ((N, K), "int8", (1, K))
            assert twin.dequantize().eq(1).all()
        assert cubek.linear(torch.ones(K), weight).eq(K).all()


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_being_sent_to_a_process_leaves_it_whole_and_its_pickle_no_larger(format):
    (weight, dense), x = made(format, (1, K)), torch.randn(1, K)
    size = len(pickle.dumps(weight))
    for _ in range(2):
        assert_near(cubek.linear(x, weight), x.double() @ dense.t())
        queue = torch.multiprocessing.SimpleQueue()
        queue.put(weight)
        for twin in (queue.get(), pickle.loads(pickle.dumps(weight))):
            assert torch.equal(twin.dequantize(), dense.float())
    assert len(pickle.dumps(weight)) < 1.1 * size


def test_one_that_has_been_laid_out_can_be_given_to_a_spawned_process(tmp_path):
    weight, dense = made()
    cubek.linear(torch.randn(1, K), weight)
    spawn, file = torch.multiprocessing.get_context("spawn"), tmp_path / "weight.pt"
    child = spawn.Process(target=torch.save, args=(weight, file))
    child.start(), child.join()
    assert torch.equal(torch.load(file, weights_only=False).dequantize(), dense.float())


def test_weights_of_one_kind_are_each_read_where_they_lie_however_they_came_to_be_there():
    x, (first, dense), (second, other) = torch.randn(1, K), made(), made()
    assert_near(cubek.linear(x, first), x.double() @ dense.t())
    twin = copy.copy(first)
    del first
    for _ in range(2):
        assert_near(cubek.linear(x, twin), x.double() @ dense.t())
        for panel in (32, 16):
            got = cubek.linear(x, second, strategy=best(INT4, panel=panel))
            assert_near(got, x.double() @ other.t())


def test_mxfp4_takes_its_scales_as_exponents():
    codes, exponents = torch.full((1, 64), 15).byte(), torch.tensor([[127, 130]]).byte()
    weight = QuantizedWeight(codes, exponents, format="mxfp4", block=(1, 32))
    assert weight.dequantize()[0, ::32].tolist() == [-6, -48]


CODES, SCALES = torch.zeros(4, 256, dtype=torch.uint8), torch.ones(4, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "nf4"}, "unknown format"),
        ({"format": "int8"}, "give torch.int8"),
        ({"values": CODES + 16}, "unpacked"),
        ({"values": CODES[0]}, r"\[N, K\]"),
        ({"values": CODES.tolist()}, "must be a tensor"),
        ({"values": (CODES + 127).view(torch.float8_e4m3fn), "format": "fp8"}, "NaN"),
        ({"scales": SCALES.t()}, r"needs \(4, 2\)"),
        ({"scales": SCALES / 0}, "finite"),
        ({"zero_points": SCALES[:1]}, "zero_points has shape"),
        ({"zero_points": SCALES * 1e35}, "beyond"),
        ({"zero_points": SCALES, "format": "mxfp4"}, "no zero points"),
        ({"block": 128}, "two sizes"),
        ({"block": (1, 0)}, "too small"),
    ],
)
def test_a_bad_weight_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        QuantizedWeight(**{"values": CODES, "scales": SCALES} | arguments)


@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [
        (torch.ones(2, 255), None, "must be 256"),
        (torch.ones(2, 256).double(), None, "give torch.float32"),
        (torch.ones(2, 256, device="meta"), None, "move one"),
        (torch.ones(2, 256), torch.ones(5), r"shape \(4,\)"),
        (torch.ones(2, 256), torch.ones(4).half(), "bias is torch.float16"),
        ([1.0] * 256, None, "must be tensors"),
    ],
)
def test_a_bad_call_is_refused(x, bias, message):
    with pytest.raises(InputError, match=message):
        cubek.linear(x, QuantizedWeight(CODES, SCALES), bias)


def test_a_capture_records_its_problem_and_an_untuned_call_is_a_miss():
    with cubek.capture() as seen:
        cubek.linear(torch.ones(1, K), made()[0])
    assert seen.calls == cubek.stats().misses == {INT4: 1}


def test_winners_that_ask_for_different_panels_share_one_copy():
    hardware, taller = find_device("cpu").hardware, replace(INT4, m=2)
    narrow = best(INT4, panel=16)
    wide = replace(narrow, knobs=narrow.knobs | {"panel": 64})
    cubek.use(Table([hardware], [result(hardware, INT4, narrow), result(hardware, taller, wide)]))
    weight, dense = made()
    for x in (torch.randn(1, K), torch.randn(2, K)):
        assert_near(cubek.linear(x, weight), x.double() @ dense.t())
        assert weight.nbytes == 64 + N * K // 2 + N * 2 * 4
    assert cubek.stats().exact == 2


@pytest.mark.parametrize(("vendor_us", "torch_serves"), [(5.0, True), (10.0, False)])
def test_torch_serves_only_where_it_plainly_won(vendor_us, torch_serves):
    cubek.use(table_of("cpu", INT4, best(INT4), vendor=Timing(vendor_us, 0.0)))
    (weight, dense), x = made(), torch.randn(1, K)
    assert (packed.offer(x, weight, None) is None) == torch_serves
    assert_near(cubek.linear(x, weight), x.double() @ dense.t())
    assert (cubek.stats().vendor, cubek.stats().exact) == ((2, 0) if torch_serves else (0, 2))


@pytest.mark.parametrize("contended", [False, True])
@pytest.mark.parametrize("vendor_us", [5.0, 10.0])
def test_a_sweeps_notes_say_whose_kernel_serves(vendor_us, contended):
    table = table_of("cpu", INT4, best(INT4), vendor=Timing(vendor_us, 0.0), contended=contended)
    cubek.use(table)
    cubek.linear(torch.randn(1, K), made()[0])
    notes, by_torch = " ".join(caveats(table.entries)), bool(cubek.stats().vendor)
    assert by_torch == (vendor_us == 5) == ("ours serves" not in notes)
    assert ("torch's own call serves" in notes) == (by_torch and not contended)


@pytest.mark.parametrize("layout", ["col", "row"])
def test_a_dense_weight_is_packed_on_the_evidence_of_the_unpacked_problem(layout):
    dense, x = torch.randn(N, K), torch.randn(1, K)
    weight = PackedWeight.of(dense)
    assert packed.offer(x, weight, None) is None
    cubek.use(table_of("cpu", MatmulProblem(1, N, K, b_layout=layout), cpu_blueprint()))
    assert_near(packed.offer(x, weight, None), x.double() @ dense.double().t())
    assert (
        torch.equal(weight.unpacked(), dense) and weight.unpacked().data_ptr() != dense.data_ptr()
    )


def test_explain_names_the_kernel_that_serves_an_untuned_weight():
    said = cubek.explain(INT4)
    assert (said.served, said.blueprint.strategy) == ("nearest", "cpu_packed")
    assert "plainly won; the table is empty" in said.reason


def test_like_layers_share_one_compiled_graph_and_keep_their_own_weights():
    class Block(torch.nn.Module):
        def forward(self, x):
            return cubek.linear(x, self.weight)

    graphs, x = [], torch.randn(1, K)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for _ in range(3):
        block = Block()
        block.weight, dense = made()
        got = torch.compile(block, backend=backend, fullgraph=True)(x)
        assert_near(got, x.double() @ dense.t())
    assert len(graphs) == 1
