"""A convolution with a constant weight: how it is written and read, and torch's packed call."""

from dataclasses import replace

import pytest

from cubek import ConvProblem
from cubek.core.errors import InputError
from cubek.core.problem import problem_from_json
from cubek.workloads.sources import read_source
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work

PLAIN = ConvProblem((2, 16, 9, 9), (32, 16, 3, 3), padding=1, layout="channels_last")
PACKED = replace(PLAIN, weight_format="packed")
ADDING = replace(PACKED, epilogue="bias_relu", residual=True)


def test_only_a_problem_that_has_the_fields_stores_them(tmp_path):
    assert {"weight_format", "residual"}.isdisjoint(PLAIN.to_json())
    assert problem_from_json(ADDING.to_json()) == ADDING
    problems = [PLAIN, PACKED, replace(PACKED, residual=True), ADDING]
    assert len({each.family for each in problems}) == len({*map(str, problems)}) == 4
    write_sweep_file(tmp_path / "all.toml", [Work(each, 7) for each in problems])
    assert [work.problem for work in read_source(str(tmp_path / "all.toml"))] == problems
    assert replace(ADDING, pass_="data_grad") == replace(PLAIN, pass_="data_grad")


def test_an_entry_names_its_own_format_and_is_then_channels_last(tmp_path):
    entry = '[[conv]]\ninput = "2x16x9x9"\nweight = "32x16x3x3"\npadding = 1\n'
    (tmp_path / "a.toml").write_text(
        'weight_format = "int4"\n[[matmul]]\nshape = "1x64x64"\n'
        f'{entry}layout = "channels_last"\n{entry}weight_format = "packed"\n'
    )
    assert [work.problem for work in read_source(str(tmp_path / "a.toml"))][1:] == [PLAIN, PACKED]


@pytest.mark.parametrize(
    "fields",
    [{"weight_format": "int4"}, {"residual": 1}, {"weight_format": ""}, {"layout": "contiguous"}],
    ids=str,
)
def test_what_nothing_runs_is_an_input_error(fields):
    with pytest.raises(InputError, match=r"weight_format|residual"):
        replace(ADDING, **fields).require_possible()


@pytest.mark.torch
def test_a_call_is_read_as_one():
    import torch

    from cubek.ops.conv.reading import ConvCall, packed_problem

    x, w, call = torch.empty(PLAIN.input), torch.empty(PLAIN.weight), ConvCall(2, 1, 1, 1, 1)
    assert packed_problem(x, w, None, call) == PACKED
    assert packed_problem(x, w, torch.empty(32), call._replace(activation="relu"), True) == ADDING
    with pytest.raises(InputError, match="float64"):
        packed_problem(x.double(), w.double(), None, call)


@pytest.mark.torch
@pytest.mark.parametrize(
    "problem",
    [
        PACKED,
        ADDING,
        replace(ADDING, epilogue="silu", stride=2, groups=2, weight=(32, 8, 3, 3)),
        replace(PACKED, epilogue="bias_gelu", weight=(32, 16, 2, 2), extra_padding=1),
        *(
            ConvProblem(x, w, layout="channels_last", weight_format="packed", residual=True)
            for x, w in (((2, 8, 12), (16, 8, 3)), ((1, 4, 5, 5, 5), (8, 4, 3, 1, 2)))
        ),
    ],
    ids=str,
)
def test_torch_passes_the_check_and_fails_it_with_a_misplaced_residual(problem):
    from functools import wraps

    from cubek.kernels.discovery import find_device
    from cubek.ops.conv.check import rig as rig_of

    with rig_of(find_device("cpu"), problem) as rig:
        assert rig.check(rig.vendor).fault is None

        @wraps(rig.vendor)
        def shifted(x, w, bias, residual, *_, out):
            return rig.vendor(x, w, bias, residual.roll(1, -1), out=out)

        assert not problem.residual or rig.check(shifted).fault


@pytest.mark.torch
def test_torch_writes_over_the_residual_in_a_race_and_nowhere_else():
    import torch

    from cubek.autotune.measure.operands import random_operands
    from cubek.kernels.layouts import arranged
    from cubek.kernels.vendor import race_settings, vendor_for

    with race_settings(ADDING):
        raced = vendor_for(ADDING)
    serving = vendor_for(ADDING)
    operands = arranged(serving.layout, random_operands(ADDING, "cpu"))
    residual = operands[3].clone()
    expected = serving(*operands)
    assert torch.equal(operands[3], residual)
    raced(*operands)
    torch.testing.assert_close(operands[3], expected)


@pytest.mark.torch
@pytest.mark.triton
def test_a_gpu_refuses_it_with_a_reason():
    from cubek.kernels import selection
    from cubek.kernels.discovery import find_device

    offer = selection.offer(find_device("interpreter"), ADDING)
    assert not offer.candidates
    assert all("packed" in refusal.reason for _, refusal in offer.refusals)
