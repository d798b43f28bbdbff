"""Weight formats and block scales in sweep files and options."""

import pytest

import cubek
from cubek import MatmulProblem
from cubek.core.errors import InputError
from cubek.lookup.exporter import export
from cubek.workloads.sources import read_source
from cubek.workloads.spelling import check_options_apply, read_options
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work
from tests.formats.test_stored_sweeps_and_bundles import SAMPLES, STEM, WITH_FORMATS

ROW = "m,n,k,{}\n4,64,256,{}"


def shown(works):
    return [str(work.problem).partition(" ")[2] for work in works]


def test_what_is_written_is_read_back(tmp_path):
    write_sweep_file(tmp_path / "captured.toml", map(Work, WITH_FORMATS))
    table = cubek.load(SAMPLES / "table_v1_weights.json")
    export(table, tmp_path / "exported.csv")
    for name in ("captured.toml", "exported.csv"):
        assert [work.problem for work in read_source(str(tmp_path / name))] == WITH_FORMATS


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        (
            "Weight Format,Group Size,zero_point",
            "INT4,64.0,Yes",
            "weight=int4 group=64 zero_points",
        ),
        ("weight_format,group_size", "int8,-1", "weight=int8"),
        ("weight_format", "mxfp4", "weight=mxfp4 group=32"),
        ("weight_format,group_size", "mxfp4,0", "weight=mxfp4"),
        ("BLOCK_SIZE_K,GROUP_SIZE_M", "64,8", ""),
    ],
)
def test_columns(read_any, columns, cells, expected):
    assert shown(read_any(ROW.format(columns, cells))[0]) == [f"fp32 {expected}".strip()]


@pytest.mark.parametrize(
    ("column", "meant"),
    [
        ("w_bits", "weight_format"),
        ("quant_method", "weight_format"),
        ("weight_dtype", "dtype, or weight_format"),
        ("q_group_size", "group_size"),
        ("sym", "zero_points"),
        ("weight_block_size", "scaling"),
    ],
)
def test_a_column_that_would_be_wrongly_ignored_is_refused(read_any, column, meant):
    with pytest.raises(InputError, match=f"rename it to {meant}"):
        read_any(ROW.format(column, 4))


def test_options_pass_over_what_cannot_have_them(read_any):
    text = "m,n,k,batch,a_layout,weight_format\n" + "\n".join(
        f"4,64,256,{rest}" for rest in (",,", "8,,", ",col,", ",,fp8", ",,mxfp4", ",,none")
    )
    works, _ = read_any(text, weight_format="int4", group_size="64", zero_points="true")
    assert shown(works) == [
        "fp32 weight=int4 group=64 zero_points",
        "fp32 batch=8",
        "fp32 a=col",
        "fp32 weight=fp8 group=64",
        "fp32 weight=mxfp4 group=32",
        "fp32",
    ]


def test_a_range_keeps_its_format(read_any):
    text = '[[matmul]]\nshape = "1x64x64..1024"\nweight_format = "int4"\ngroup_size = 128'
    works, _ = read_any(text)
    assert [work.problem.group_size for work in works] == [0, 128, 128]
    assert str(works[0].ranges[0]) == "1x64x64..1024 fp32 weight=int4 group=128"


@pytest.mark.parametrize(
    ("options", "problem", "message"),
    [
        ({"weight_format": "int4"}, STEM, "does not apply to a convolution"),
        ({"group_size": "64"}, STEM, "does not apply to a convolution"),
        ({"weight_format": "int4"}, MatmulProblem(4, 8, 8, batch=2), "changes nothing"),
        ({"group_size": "64"}, MatmulProblem(4, 8, 8), "is for a weight format"),
        ({"zero_points": "true"}, WITH_FORMATS[1], "int8 or int4"),
        ({"weight_format": "nf4"}, WITH_FORMATS[1], "unknown weight_format"),
        ({"dtype": "int4"}, WITH_FORMATS[0], "int4 is a weight_format"),
        ({"zero_points": [1]}, WITH_FORMATS[0], "use 0 or 1"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, problem, message):
    with pytest.raises(InputError, match=message):
        check_options_apply(read_options(options), [Work(problem)])
