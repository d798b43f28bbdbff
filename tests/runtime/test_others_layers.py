"""The layers of torchao, compressed-tensors and transformers, as those packages make them."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import cubek
from cubek.kernels.torch_private import own_parameters
from cubek.runtime.intercept.hollow import is_hollow
from tests.runtime.models import table_winning
from tests.runtime.tables import gpu_blueprint, table_of
from tests.runtime.test_exec_serving import applied
from tests.runtime.test_freeze import assert_served_as, frozen, infer

pytestmark = pytest.mark.torch

X = torch.randn(2, 2, 64, generator=torch.Generator().manual_seed(0))


def captured(model, x=X):
    with cubek.capture() as seen:
        infer(model, x)
    return seen.calls


def by_torchao(kind, dtype=torch.float32, seed=0):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    config = {
        "int8": ao.Int8WeightOnlyConfig,
        "int8 groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int4 shifted": lambda: ao.IntxWeightOnlyConfig(
            torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC
        ),
        "int4 of torch": lambda: PrototypeInt4WeightOnlyConfig(group_size=32),
        "fp8": ao.Float8WeightOnlyConfig,
        "inputs too": ao.Int8DynamicActivationInt8WeightConfig,
    }[kind]()
    config.set_inductor_config = False  # which would change torch's settings for later tests
    torch.manual_seed(seed)
    ao.quantize_(model := nn.Sequential(nn.Linear(64, 80)).to(dtype), config)
    return model


def assert_served(model, plain, x=X, calls=1, most=1e-5):
    cubek.stats(reset=True)
    out, expected = infer(model, x), infer(plain, x)
    out, expected = (getattr(each, "logits", each) for each in (out, expected))
    assert (out.dtype, out.shape, cubek.stats().exact) == (expected.dtype, expected.shape, calls)
    assert (out - expected).float().norm() < most * expected.float().norm()


@pytest.mark.parametrize(
    "kind, dtype",
    [
        *((kind, torch.float32) for kind in ("int8", "int8 groups", "int4", "int4 shifted", "fp8")),
        ("int4 of torch", torch.bfloat16),
    ],
)
def test_torchaos_layers_are_captured_served_and_frozen(kind, dtype):
    model, plain, x = by_torchao(kind, dtype), by_torchao(kind, dtype), X.to(dtype)
    most = 1e-5 if dtype == torch.float32 else 2e-2
    (problem,) = seen = captured(plain, x)
    assert problem.weight_format == kind.split()[0]
    cubek.use(cubek.Table())
    infer(cubek.optimize(model), x)
    assert cubek.stats().misses == seen == captured(model, x)
    cubek.use(table_winning(seen))
    assert_served(model, plain, x, most=most)
    assert captured(model, x) == seen

    memory = weakref.ref(model[0].weight.qdata.untyped_storage())
    assert_served(cubek.optimize(model, freeze=True), plain, x, most=most)
    assert is_hollow(model[0].weight.qdata) and memory() is None
    held, expected = (each.state_dict()["0.weight"].qdata for each in (model, plain))
    assert held.dtype == expected.dtype and held.float().equal(expected.float())


CHANGES = {
    "values": lambda w: w.qdata.data.bitwise_not_(),
    "scales": lambda w: w.data.scale.data.mul_(2),
    "numpy": lambda w: w.qdata.numpy().fill(3),
    "new data": lambda w: setattr(w.scale, "data", w.scale * 3),
    "new tensor": lambda w: setattr(w, "qdata", w.qdata.flip(0)),
    "copy": lambda w: w.copy_(by_torchao("int8", seed=1)[0].weight),
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_weight_is_seen(change, freeze):
    model, plain = cubek.optimize(by_torchao("int8"), freeze=freeze), by_torchao("int8")
    cubek.use(table_winning(captured(plain)))
    infer(model, X), infer(model, X)
    assert model[0]._call_impl.keeper.packs == 1
    with torch.no_grad():
        change(model[0].weight), change(plain[0].weight)
    assert_served(model, plain)


def test_a_write_through_an_older_alias_is_seen_by_each_layer_that_shares_the_weight():
    model, plain = by_torchao("int8"), by_torchao("int8")
    other = copy.deepcopy(model, {id(model[0].weight): model[0].weight})
    cubek.use(table_winning(captured(plain)))
    aliases = [each[0].weight.qdata[3] for each in (model, plain)]
    for each in (model, other):
        infer(cubek.optimize(each, freeze=True), X)
    aliases[0].zero_(), aliases[1].zero_()
    assert_served(model, plain)
    assert_served(other, plain)


def test_a_weights_memory_can_be_freed_and_grown_again_as_offloaders_do():
    model, other = by_torchao("int8"), by_torchao("int8")
    cubek.use(table_winning(captured(model)))
    assert_served(cubek.optimize(model), other)
    values, storage = (
        other[0].weight.qdata.div_(2, rounding_mode="trunc"),
        model[0].weight.qdata.untyped_storage(),
    )
    storage.resize_(0).resize_(values.nbytes)
    model[0].weight.qdata.copy_(values)
    assert_served(model, other)


def test_a_weight_that_numpy_can_write_to_is_left_to_its_layer():
    model, plain = cubek.optimize(by_torchao("int8")), by_torchao("int8")
    cubek.use(table_winning(captured(plain)))
    arrays = [each[0].weight.qdata.numpy() for each in (model, plain)]
    infer(model, X)
    arrays[0][:] = arrays[1][:] = 1
    assert_served(model, plain, calls=0)


def test_a_layer_that_quantizes_its_input_or_has_a_hook_is_left_alone():
    cubek.use(table_winning(captured(by_torchao("int8"))))
    assert_served(cubek.optimize(by_torchao("inputs too")), by_torchao("inputs too"), calls=0)
    assert not any(each.weight_format for each in captured(by_torchao("inputs too")))
    model, plain = cubek.optimize(by_torchao("int8"), freeze=True), by_torchao("int8")
    infer(model, X)
    for each in (model, plain):
        each[0].register_forward_hook(lambda module, args, out: -out)
    assert_served(model, plain, calls=0)


def test_gradients_and_graphs_are_the_layers_own():
    model, plain = cubek.optimize(by_torchao("int8"), freeze=True), by_torchao("int8")
    cubek.use(table_winning(captured(plain)))
    assert_served(model, plain)
    x = X.clone().requires_grad_()
    assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (model, plain)))
    assert_served(model, plain)
    torch.compiler.reset()
    with cubek.capture():
        for each in (model, plain):
            compiled = torch.compile(each, backend="aot_eager", fullgraph=True)
            assert_close(infer(compiled, X), infer(plain, X))


def test_exec_serves_what_a_capture_recorded():
    expected = infer(model := by_torchao("int8"), X)
    with applied(table_winning(captured(model))):
        assert_close(infer(model, X), expected)
        assert cubek.stats().exact == 1
    assert "_call_impl" not in vars(nn.Linear)


MXFP4 = {
    "type": "float",
    "num_bits": 4,
    "group_size": 32,
    "symmetric": True,
    "scale_dtype": torch.uint8,
}


def llama_by_compressed_tensors(folder, **weights):
    transformers = pytest.importorskip("transformers")
    theirs = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    theirs.apply_quantization_config(
        model, theirs.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for layer in filter(lambda each: hasattr(each, "weight_scale"), model.modules()):
        layer.weight_scale.data.uniform_(0.004, 0.008)
        if "scale_dtype" in weights:
            layer.weight_scale.data.log2_().round_().exp2_()
        if not weights["symmetric"]:
            layer.weight_zero_point.data.random_(-3, 3)
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "format, weights, freeze",
    [
        ("int4", {"num_bits": 4, "group_size": 32, "symmetric": True}, False),
        ("int4", {"num_bits": 4, "group_size": 32, "symmetric": False}, True),
        ("int8", {"num_bits": 8, "strategy": "channel", "symmetric": True}, True),
        ("fp8", {"type": "float", "strategy": "tensor", "symmetric": True}, False),
        ("mxfp4", MXFP4, True),
    ],
)
def test_a_model_that_compressed_tensors_saved_is_served(tmp_path, format, weights, freeze):
    load, tokens = llama_by_compressed_tensors(tmp_path, **weights), torch.tensor([[1, 5, 9, 2]])
    seen = captured(plain := load(), tokens)
    ours = {each: calls for each, calls in seen.items() if each.n == each.k == 64}
    assert [(each.weight_format, each.zero_points, calls) for each, calls in ours.items()] == [
        (format, not weights["symmetric"], 7)
    ]
    cubek.use(table_winning(ours))
    model = cubek.optimize(load(), freeze=freeze)
    for _ in range(2):
        assert_served(model, plain, tokens, calls=7, most=2e-2)
    layers = [each.model.layers[0].mlp.down_proj for each in (model, plain)]
    assert is_hollow(own_parameters(layers[0])["weight"]) == freeze
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for layer in layers:  # to values that no code stands for
        layer.weight.data.mul_(30.3)
    assert_served(model, plain, tokens, calls=6, most=2e-2)


@pytest.mark.parametrize("n, k, group", [(16, 64, 32), (13, 77, 32), (9, 40, 40)])
def test_compressed_tensors_own_packer_is_undone(n, k, group):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    torch.manual_seed(0)
    groups = -(-k // group)
    q, zeros = (torch.randint(-8, 8, (n, size), dtype=torch.int8) for size in (k, groups))
    scales, of = torch.rand(n, groups), torch.arange(k) // group
    weight = cubek.QuantizedWeight.from_compressed_tensors(
        helpers.pack_to_int32(q, 4),
        scales,
        (n, k),
        helpers.pack_to_int32(zeros, 4, packed_dim=0),
        group_size=group,
    )
    assert weight.dequantize().equal((q - zeros[:, of]) * scales[:, of])


def spread(scales, n, k, rows=128):
    return scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)[:n, :k]


def in_place_of_their_kernel(x, w, scales, block_size, bias, activation_scale):
    """Transformers fetches its own from a hub, for a GPU."""
    rows = x.flatten(0, -2).float()
    steps = torch.stack([part.abs().amax(1) for part in rows.split(128, 1)], 1) / 448
    steps = spread(steps, *rows.shape, rows=1) if activation_scale is None else activation_scale
    rounded = (rows / steps).to(w.dtype).float() * steps
    out = functional.linear(rounded, w.float() * spread(scales, *w.shape), bias)
    return out.view(*x.shape[:-1], -1)


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_transformers_block_fp8_layer_is_served_where_it_rounds_as_we_do(monkeypatch, scheme):
    theirs = pytest.importorskip("transformers.integrations.finegrained_fp8")
    monkeypatch.setattr(theirs, "finegrained_fp8_linear", in_place_of_their_kernel)
    torch.manual_seed(0)
    plain, x = theirs.FP8Linear(256, 144, (128, 128), scheme, has_bias=True), torch.randn(2, 2, 256)
    for each in (plain.weight, plain.weight_scale_inv, plain.bias):
        each.data.copy_(torch.rand(each.shape) - 0.3)
    cubek.use(cubek.Table(), device="interpreter")
    seen = [each for each in captured(plain, x) if each.scaling == "block"]
    assert len(seen) == (scheme == "dynamic")
    if seen:
        cubek.use(table_of("interpreter", *seen, gpu_blueprint(*seen)), device="interpreter")
    model = cubek.optimize(copy.deepcopy(plain))
    for _ in range(2):
        assert_served(model, plain, x, calls=len(seen), most=1e-3)
        model.weight_scale_inv.data[0, 1] = plain.weight_scale_inv.data[0, 1] = 5


def test_the_transposed_layer_of_gpt2_is_frozen():
    kind = pytest.importorskip("transformers.pytorch_utils").Conv1D
    plain = nn.Sequential(kind(24, 16), kind(16, 24))
    assert_served_as(model := frozen(copy.deepcopy(plain)), plain)
    assert_close(model.state_dict(), plain.state_dict(), check_stride=True)
