"""A frozen model's channels-last convolutions read a packed copy of each weight."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cubek
from cubek.kernels import selection
from cubek.kernels.cpu.filters import Filters
from cubek.kernels.discovery import find_device
from tests.runtime.tables import result

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("fresh_runtime")]

X = torch.randn(2, 3, 9, 9, generator=torch.Generator().manual_seed(0))


def net(memory_format=torch.channels_last):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 8, 1, bias=False)
    return nn.Sequential(*layers).to(memory_format=memory_format)


def captured(model, x=X):
    with cubek.capture() as seen, torch.no_grad():
        model(x)
    return list(seen.calls)


def use_winners(problems):
    device = find_device("cpu")
    won = (result(device.hardware, p, selection.infer(device, p, "conv_auto")) for p in problems)
    cubek.use(cubek.Table([device.hardware], won))


@pytest.fixture
def packs(monkeypatch):
    done, pack = [], Filters.pack
    monkeypatch.setattr(Filters, "pack", lambda *given: done.append(None) or pack(*given))
    return done


@pytest.fixture
def model():
    cubek.use(cubek.Table())
    made = cubek.optimize(net(), freeze=True)
    use_winners(captured(made))
    with torch.no_grad():
        made(X)
    return made


@torch.no_grad()
def assert_served_as(model, plain, x=X, served=2):
    cubek.stats(reset=True)
    found, expected = model(x), plain(x)
    assert_close(found, expected, check_stride=True)
    assert cubek.stats().exact == served


def test_only_the_calls_that_torch_makes_channels_last_have_a_packed_problem():
    cubek.use(cubek.Table())
    plain = cubek.optimize(net(torch.contiguous_format), freeze=True)
    assert [each.is_laid_out for each in captured(plain)] == [False, False]
    turned = X.contiguous(memory_format=torch.channels_last)
    assert captured(plain, turned) == captured(cubek.optimize(net(), freeze=True))
    assert [each.weight_format for each in captured(plain, turned)] == ["packed"] * 2


def test_a_weight_is_packed_once(model, packs):
    assert_served_as(model, net())
    with torch.inference_mode():
        assert_served_as(model, net(), X.contiguous(memory_format=torch.channels_last))
    assert not packs


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.detach().numpy().fill(0.5),
        lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight - 1)),
        lambda layer: layer.bias.data.add_(1),
    ],
)
def test_any_change_to_a_layer_shows_in_its_next_call(model, change):
    plain = net()
    for each in (model, plain):
        change(each[0])
    assert_served_as(model, plain)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, x, y: -y),
        lambda layer: setattr(layer, "padding_mode", "reflect"),
    ],
)
def test_a_layer_that_does_more_than_convolve_makes_its_own_call(model, change):
    plain = net()
    for each in (model, plain):
        change(each[0])
    assert_served_as(model, plain, served=1)


def test_it_still_trains_and_is_copied(model):
    plain = net()
    for each in (model, plain):
        each(X).square().sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.01).step()
    assert_served_as(model, plain)
    assert_served_as(copy.deepcopy(model), plain)
    with pytest.raises(RuntimeError, match="channels"), torch.no_grad():
        model(X[:, :2])


def test_with_no_entry_it_is_packed_only_where_ours_won_unpacked(model, packs):
    cubek.use(cubek.Table())
    assert_served_as(model, net(), served=0)
    assert not packs
    use_winners(captured(net()))
    with torch.no_grad():
        assert_close(model(X), net()(X))
    assert packs
