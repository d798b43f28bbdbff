"""Torch's call as a launch, and the precision that it is held to."""

import pytest
import torch

from cubek.ops.matmul.vendor import precision, racing, vendor_launch
from tests.runtime.operand_views import assert_is_product, pair

pytestmark = pytest.mark.torch


def test_it_writes_into_the_output_that_it_is_given():
    (a, b), out = pair(), torch.full((8, 24), torch.nan)
    assert vendor_launch(a, b, out=out) is out
    assert_is_product(out, a, b)


@pytest.mark.parametrize(("outer", "inner"), [("ieee", "tf32"), ("tf32", "ieee")])
def test_a_precision_holds_until_its_block_ends_even_by_an_error(outer, inner):
    before = torch.backends.cuda.matmul.fp32_precision
    with racing(outer):
        with pytest.raises(KeyError), racing(inner):
            assert precision() == inner
            raise KeyError
        assert precision() == outer
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_the_older_tf32_switch_is_honoured():
    setting = torch.backends.cuda.matmul
    before = setting.fp32_precision
    assert precision() == "ieee"
    try:
        setting.allow_tf32 = True
        assert precision() == "tf32"
    finally:
        setting.allow_tf32 = False
        setting.fp32_precision = before
