"""`cubek.grouped_matmul` beside F.grouped_mm, and `cubek.experts` beside a loop in float64."""

import copy
import re

import pytest
import torch
from torch.nn import functional

import cubek
from cubek import ExpertsProblem, GroupedProblem, InputError, QuantizedWeight, Refusal, Table
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.ops.grouped import vendor
from tests.runtime.models import shifted
from tests.runtime.tables import result, table_of

pytestmark = pytest.mark.torch

OFFS = torch.tensor([5, 5, 17, 20], dtype=torch.int32)
FORMS = {
    "rows": ((20, 16), (4, 16, 8)),
    "depth": ((16, 20), (20, 8)),
    "columns": ((4, 8, 16), (16, 20)),
}
EXPERTS, HIDDEN, WIDTH, TOKENS = 5, 32, 48, 9
LAYER = ExpertsProblem(TOKENS, HIDDEN, WIDTH, EXPERTS, 2)


def close(got, wanted, tolerance=1e-5):
    scale = float(wanted.detach().abs().max())
    torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=tolerance * scale)


def won(*problems):
    device = find_device("cpu")
    best = (selection.infer(device, each, f"{each.op}_auto") for each in problems)
    return Table([device.hardware], map(result, [device.hardware] * 9, problems, best))


@pytest.mark.parametrize("strategy", [None, "grouped_auto"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_and_its_gradients_equal_torchs(form, strategy):
    a, b = (torch.randn(shape, requires_grad=True) for shape in FORMS[form])
    wanted = functional.grouped_mm(a, b, offs=OFFS)
    got, dy = cubek.grouped_matmul(a, b, offs=OFFS, strategy=strategy), torch.randn(wanted.shape)
    close(got, wanted)
    for ours, torchs in zip(
        *(torch.autograd.grad(y, (a, b), dy) for y in (got, wanted)), strict=True
    ):
        close(ours, torchs)
    assert (cubek.stats().named, cubek.stats().vendor) == ((3, 0) if strategy else (0, 3))


def test_two_stacks_are_a_batched_product():
    a, b = torch.randn(3, 4, 8), torch.randn(3, 8, 4)
    close(cubek.grouped_matmul(a, b), a @ b)


@pytest.mark.parametrize("strategy", [None, "grouped_auto"])
def test_strides_that_torch_refuses_and_a_gradient_that_is_a_broadcast_work(strategy):
    a, b = torch.randn(20, 14)[:, ::2].requires_grad_(), torch.randn(4, 3, 7).mT.requires_grad_()
    groups = torch.bucketize(torch.arange(20), OFFS, right=True)
    wanted = torch.einsum("mk,mkn->mn", a, b[groups])
    got = cubek.grouped_matmul(a, b, offs=OFFS, strategy=strategy)
    close(got, wanted)
    for ours, torchs in zip(
        *(torch.autograd.grad(y.sum(), (a, b)) for y in (got, wanted)), strict=True
    ):
        close(ours, torchs)


def test_a_stack_that_starts_in_the_middle_of_an_element_is_served():
    a, b = torch.randn(20, 16), torch.randn(4, 16, 8)
    cubek.use(won(GroupedProblem(20, 8, 16, 4, b_layout="row")))
    close(cubek.grouped_matmul(a, shifted(b, 2), offs=OFFS), functional.grouped_mm(a, b, offs=OFFS))
    assert cubek.stats().exact == 1


def test_a_stack_with_gaps_goes_to_torch_and_a_named_strategy_says_why():
    a, b = torch.randn(20, 16), torch.randn(4, 16, 16)[..., :8]
    cubek.use(won(GroupedProblem(20, 8, 16, 4)))
    close(cubek.grouped_matmul(a, b, offs=OFFS), functional.grouped_mm(a, b, offs=OFFS))
    assert cubek.stats().vendor == 1
    assert cubek.stats().reasons == {"another memory format": 1}
    with pytest.raises(Refusal, match="gaps"):
        cubek.grouped_matmul(a, b, offs=OFFS, strategy="grouped_auto")


def test_torchs_own_call_is_captured_with_its_gradients_and_served_in_a_model():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(4, 8, 16))

        def forward(self, x):
            return functional.grouped_mm(x, self.weight.mT, offs=OFFS)

    def step():
        y = model(x)
        return y, *torch.autograd.grad(y, (x, model.weight), torch.ones(20, 8))

    model, x = Model(), torch.randn(20, 16, requires_grad=True)
    with cubek.capture() as seen:
        wanted = step()
    assert sorted(each.pass_ for each in seen.calls) == ["forward", "forward", "weight_grad"]
    cubek.use(won(*seen.calls))
    cubek.optimize(model)
    for ours, torchs in zip(step(), wanted, strict=True):
        close(ours, torchs)
    assert cubek.stats().exact == 3


def layer(dtype=torch.float32, tokens=TOKENS):
    gate_up = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / HIDDEN**0.5
    down = torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5
    weights, index = torch.rand(tokens, EXPERTS).topk(2)
    return [
        torch.randn(tokens, HIDDEN).to(dtype),
        gate_up.to(dtype),
        down.to(dtype),
        index,
        weights,
    ]


def by_tokens(hidden, gate_up, down, index, weights, gate_up_bias=None, down_bias=None):
    rows = []
    for x, chosen, shares in zip(hidden.double(), index.tolist(), weights.double(), strict=True):
        rows.append(0 * x)
        for expert, share in zip(chosen, shares, strict=True):
            if 0 <= expert < EXPERTS:
                sums = gate_up[expert].double() @ x
                gate, up = (sums if gate_up_bias is None else sums + gate_up_bias[expert]).chunk(2)
                y = down[expert].double() @ (gate * gate.sigmoid() * up)
                rows[-1] = rows[-1] + share * (y if down_bias is None else y + down_bias[expert])
    return torch.stack(rows)


@pytest.mark.parametrize("strategy", [None, "experts_auto"])
@pytest.mark.parametrize("bias", [(), ("down_bias",), ("gate_up_bias", "down_bias")])
def test_a_layer_and_all_its_gradients_are_right_with_experts_of_other_ranks(strategy, bias):
    given = layer()
    given[3][0], given[3][3, 1], given[3][4, 0] = EXPERTS, -1, given[3][4, 1]
    given[4][3, 1] = torch.nan
    widths = {"gate_up_bias": 2 * WIDTH, "down_bias": HIDDEN}
    biases = {name: torch.randn(EXPERTS, widths[name]) for name in bias}
    close(cubek.experts(*given, **biases, strategy=strategy), by_tokens(*given, **biases))
    leaves = [each.requires_grad_() for each in (*given[:3], given[4], *biases.values())]
    pair = cubek.experts(*given, **biases, strategy=strategy), by_tokens(*given, **biases)
    close(*pair)
    for ours, exact in zip(
        *(torch.autograd.grad(y.square().sum(), leaves) for y in pair), strict=True
    ):
        close(ours, exact)


def test_a_table_serves_any_routing_and_the_forms_that_routers_give():
    cubek.use(won(ExpertsProblem(TOKENS, HIDDEN, WIDTH, EXPERTS, 2, skew=1.2)))
    hidden, gate_up, down, index, weights = layer()
    wanted = by_tokens(hidden, gate_up, down, index, weights.half())
    strided = hidden.t().contiguous().t(), gate_up, down, index.int().t().contiguous().t()
    close(cubek.experts(*strided, weights.half()), wanted)
    with torch.autocast("cpu"), torch.device("cpu"):
        close(cubek.experts(hidden.double(), gate_up, down, index, weights.half()), wanted)
    assert cubek.stats().nearest == 2


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float64, TOKENS), (torch.float32, 0)])
def test_torch_serves_what_no_problem_describes(dtype, tokens):
    cubek.use(won(LAYER))
    got = cubek.experts(*(given := layer(dtype, tokens)))
    assert got.shape == (tokens, HIDDEN) and cubek.stats().vendor == 1
    if tokens:
        close(got, by_tokens(*given), 1e-12)


def quantized(shape, format):
    values = {
        "int8": torch.randint(-128, 128, shape, dtype=torch.int8),
        "fp8": torch.randn(shape).mul(64).to(torch.float8_e4m3fn),
    }.get(format, torch.randint(0, 16, shape, dtype=torch.uint8))
    block = (32, 32) if format == "fp8" else (1, 32)
    scales = torch.rand(shape[0], shape[1] // block[0], -(-shape[2] // 32)) / 200
    zero_points = torch.randint_like(scales, 16) if format == "int4" else None
    return QuantizedWeight(values, scales, zero_points, format, block)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8", "mxfp4"])
def test_every_weight_format_gives_its_dequantized_result(format):
    hidden, gate_up, down, *routing = layer(tokens=2)
    stacks = [quantized(each.shape, format) for each in (gate_up, down)]
    dense = [each.dequantize() for each in stacks]
    wanted = by_tokens(hidden.requires_grad_(), *dense, *routing)
    with torch.no_grad():
        close(cubek.experts(hidden, *stacks, *routing), wanted)
        assert cubek.stats().vendor == 0
    got = cubek.experts(hidden, *stacks, *routing, strategy="vendor")
    close(got, wanted)
    close(*(torch.autograd.grad(y.sum(), hidden)[0] for y in (got, wanted)))
    assert torch.equal(copy.deepcopy(stacks[1]).dequantize(), dense[1])


def test_weights_of_two_formats_are_two_products():
    hidden, gate_up, down, *routing = layer()
    stack = quantized(gate_up.shape, "int8")
    wanted = by_tokens(hidden, stack.dequantize(), down, *routing)
    close(cubek.experts(hidden, stack, down, *routing), wanted)


@pytest.mark.parametrize("trains", [False, True])
def test_one_graph_holds_the_layer(trains):
    cubek.use(won(LAYER, GroupedProblem(2 * TOKENS, 2 * WIDTH, HIDDEN, EXPERTS, b_layout="col")))
    given = layer()
    given[0].requires_grad_(trains)
    got = torch.compile(cubek.experts, fullgraph=True, backend="aot_eager")(*given)
    close(got, wanted := by_tokens(*given))
    assert cubek.stats().exact == 1
    if trains:
        close(*(torch.autograd.grad(y.sum(), given[0])[0] for y in (got, wanted)))


def test_a_layer_in_fp32_can_be_exported_and_run_on_meta_tensors():
    class Model(torch.nn.Module):
        def forward(self, *given):
            return cubek.experts(*given)

    given = tuple(layer())
    close(torch.export.export(Model(), given, strict=False).module()(*given), by_tokens(*given))
    assert Model()(*(each.to("meta") for each in given)).shape == (TOKENS, HIDDEN)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_where_torch_would_wait_for_the_host_a_capture_gets_ours(monkeypatch, is_capturing):
    device = find_device("cpu")
    ours = selection.infer(device, LAYER, "experts_auto")
    slow = result(device.hardware, LAYER, ours).finalists[0].timing
    cubek.use(table_of("cpu", LAYER, ours, vendor=type(slow)(1.0, 0.0)))
    monkeypatch.setattr(vendor, "waits_for_host", lambda *_: True)
    cubek.experts(*(given := layer()))  # which must leave nothing to check inside a capture
    cubek.use(table_of("cpu", LAYER, ours, vendor=type(slow)(1.0, 0.0)))
    monkeypatch.setattr("cubek.runtime.dispatch.guards.is_capturing", lambda _: is_capturing)
    close(cubek.experts(*given), by_tokens(*given))
    assert (cubek.stats().exact, cubek.stats().vendor) == (is_capturing, not is_capturing)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[None], "give [T, H], [E, H, I], [T, k]"),
        (0, lambda x: x.half(), "give them one dtype"),
        (1, lambda w: w.mT, "give [E, 2I, H], which is (5, 96, 32)"),
        (2, lambda w: w.tolist(), "down must be a tensor"),
        (3, lambda index: index.float(), "give torch.int64"),
        (4, lambda weights: weights[:, :1], "top_k_weights has shape (9, 1)"),
        (5, lambda _: "tanh", "unknown activation 'tanh'"),
    ],
)
def test_a_bad_layer_is_named(place, change, message):
    given = [*layer(), "silu"]
    given[place] = change(given[place])
    with pytest.raises(InputError, match=re.escape(message)):
        cubek.experts(*given)


@pytest.mark.parametrize(
    ("b", "offs", "message"),
    [
        ((4, 15, 8), OFFS, "cannot be multiplied"),
        ((3, 16, 8), OFFS, "offs has 4 ends, but there are 3 groups"),
        ((4, 16, 8), OFFS.long(), "int32"),
        ((4, 16, 8), None, "int32"),
        ((16,), OFFS, "matrices, or stacks"),
    ],
)
def test_a_bad_product_is_named(b, offs, message):
    with pytest.raises(InputError, match=message):
        cubek.grouped_matmul(torch.randn(20, 16), torch.randn(b), offs=offs)


def test_linear_refuses_a_stack():
    with pytest.raises(InputError, match="grouped_matmul"):
        cubek.linear(torch.randn(2, 32), quantized((2, 16, 32), "int8"))
