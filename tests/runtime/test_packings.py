"""The readers of GPTQ's, AWQ's and compressed-tensors' 4-bit checkpoints."""

import pytest
import torch

from cubek import InputError, QuantizedWeight

pytestmark = pytest.mark.torch


def words(*rows):
    return torch.tensor(rows, dtype=torch.int64).to(torch.int32)


def gptq(k=16, groups=2):
    """Column 1 holds 0 to 15 along K, and its stored zero points are 2 and then 14."""
    qweight = torch.zeros(k // 8, 8, dtype=torch.int32)
    qweight[:2, 1] = words(0x76543210, 0xFEDCBA98)
    qzeros = words([0x00000020], *[[0x000000E0]] * (groups - 1))
    return qweight, qzeros, torch.arange(1.0, 1 + 8 * groups).view(groups, 8).half()


@pytest.mark.parametrize("checkpoint_format, more", [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize("g_idx", [None, torch.arange(16, dtype=torch.int32) // 8])
def test_gptq_words_run_along_the_inputs(checkpoint_format, more, g_idx):
    weight = QuantizedWeight.from_gptq(*gptq(), g_idx, checkpoint_format=checkpoint_format)
    first = [(q - 2 - more) * 2 for q in range(8)]
    assert weight.dequantize()[1].tolist() == first + [(q - 14 - more) * 10 for q in range(8, 16)]
    assert weight.dequantize()[7].tolist() == [-more * 8] * 8 + [-more * 16] * 8


def test_a_gptq_zero_point_of_0_has_borrowed_from_its_neighbour():
    stored = words([0x55555550 - 0x11111111])
    arguments = torch.zeros(2, 8, dtype=torch.int32), stored, torch.ones(1, 8), torch.zeros(16)
    weight = QuantizedWeight.from_gptq(*arguments, group_size=-1)
    assert weight.dequantize()[:, 0].tolist() == [0] + [-5] * 7


def test_a_symmetric_gptq_weight_has_no_zero_points():
    qweight, _, scales = gptq()
    weight = QuantizedWeight.from_gptq(qweight, words([0x77777777], [0x77777777]), scales)
    assert not weight.has_zero_points
    assert weight.dequantize()[1, [0, 15]].tolist() == [-16, 70]


def test_awq_words_hold_the_even_columns_first():
    scales = torch.tensor([[1.0, 1, 1, 2, 1, 1, 1, 1]])
    qweight, qzeros = words([0x75316420], [0xFDB9ECA8]), words([0x00010000])
    assert QuantizedWeight.from_awq(qweight, qzeros, scales).dequantize().T.tolist() == [
        [0, 0, 2, 6, 4, 5, 6, 7],
        [8, 8, 10, 22, 12, 13, 14, 15],
    ]


def test_compressed_tensors_words_and_their_zero_points():
    packed, scales = words([0xFEDCBA98], [0x76543210]), torch.tensor([[1.0], [2.0]])
    read = QuantizedWeight.from_compressed_tensors
    assert read(packed, scales, (2, 3)).dequantize().tolist() == [[0, 1, 2], [-16, -14, -12]]
    shifted = read(packed, scales, torch.tensor([2, 3]), words([0x19]))
    assert shifted.dequantize().tolist() == [[-1, 0, 1], [-2, 0, 2]]


@pytest.mark.parametrize(
    "arguments, options, says",
    [
        ((*gptq(), torch.arange(16) % 2), {}, "desc_act"),
        ((*gptq(), torch.zeros(8)), {}, "each of the 16 inputs"),
        (gptq(k=24), {}, "give group_size"),  # 12 and 12, or 16 and 8
        (gptq(), {"group_size": 4}, "need 4 scales"),
        (gptq(), {"checkpoint_format": "marlin"}, "gptq or gptq_v2"),
        ((gptq()[0], torch.zeros(2, 2, dtype=torch.int32), gptq()[2]), {}, "4-bit codes"),
        ((gptq()[0].float(), *gptq()[1:]), {}, "torch.int32"),
        ((None, *gptq()[1:]), {}, "qweight must be a tensor"),
    ],
)
def test_what_cannot_be_read_is_refused(arguments, options, says):
    with pytest.raises(InputError, match=says):
        QuantizedWeight.from_gptq(*arguments, **options)


def test_a_short_last_group_is_read_from_g_idx():
    assert QuantizedWeight.from_gptq(*gptq(k=24), torch.arange(24) // 16).block == (1, 16)
