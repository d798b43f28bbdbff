"""An optimized model that version 0.1.0 saved whole."""

from pathlib import Path

import pytest

import cubek

pytestmark = pytest.mark.torch


def test_it_opens_whole_and_is_still_served():
    import torch
    from torch import nn

    from tests.runtime.tables import cpu_table_for_any_shape

    model = torch.load(Path(__file__).with_name("model_0.1.0.pt"), weights_only=False)
    x = torch.ones(8, 16)
    assert [type(layer) for layer in model] == [nn.Linear, nn.ReLU, nn.Linear]
    assert not any("forward" in vars(module) for module in model.modules())
    cubek.use(cpu_table_for_any_shape())
    try:
        assert model(x).tolist() == [[24 * 16 * 0.5 * 0.25] * 4] * 8
        assert cubek.stats().exact + cubek.stats().nearest == 2
    finally:
        cubek.use(cubek.Table())
    assert vars(cubek.restore(model)).keys() == vars(nn.Sequential()).keys()
