"""Epilogues, scales and 8-bit inputs, as options and in sweep files."""

import pytest

from cubek.ops.matmul.problem import MatmulProblem
from tests.cli.commands import call

OPTIONS = "--dtype fp8 --scaling row --epilogue bias_gelu --out-dtype fp16"
FUSED = MatmulProblem(24, 40, 64, "fp8", scaling="row", epilogue="bias_gelu", out_dtype="fp16")


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("plain.csv", "m,n,k\n24,40,64", OPTIONS),
        (
            "full.csv",
            "m,n,k,dtype,Scaling,epilogue,out_dtype\n24,40,64,e4m3,ROW,bias_gelu,half",
            "--scaling tensor --epilogue relu --out-dtype fp32",
        ),
        (
            "full.toml",
            'dtype = "fp8"\nscaling = "tensor"\nepilogue = "bias_gelu"\nout_dtype = "fp16"\n'
            '[[matmul]]\nshape = "24x40x64"\nscaling = "row"',
            "--epilogue relu",
        ),
    ],
)
def test_options_apply_where_a_file_says_nothing(tmp_path, name, text, options):
    (tmp_path / name).write_text(text)
    listed = call(f"cubek-tune problems {options} --json", tmp_path / name).json
    assert listed["problems"] == [FUSED.to_json()]


@pytest.mark.parametrize("command", ["cubek-run conv", "cubek-tune problems --conv"])
def test_a_convolution_has_no_weight_format(command):
    done = call(f"{command} input=1x4x8x8,weight=4x4x3x3 --weight-format int4")
    assert done.status == 2
    assert "--weight-format does not apply to a convolution" in done.err


def test_a_column_that_looks_like_scaling_is_not_ignored(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,scale_mode\n1,2,3,row")
    done = call("cubek-tune problems", tmp_path / "shapes.csv")
    assert done.status == 2
    assert "rename it to scaling" in done.err


@pytest.mark.torch
@pytest.mark.parametrize(
    "command",
    [
        "cubek-run matmul --device cpu",
        "cubek-tune sweep --device cpu --matmul",
        "cubek-tune problems --matmul",
    ],
)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epilogue tanh", "unknown epilogue 'tanh'"),
        ("--scaling tile", "unknown scaling 'tile'"),
        ("--dtype int8 --scaling block", "block scaling takes one pair of fp8"),
        ("--group-size 2", "--group-size is for a weight format of int8 or"),
        ("--weight-format int4 --batch 2", "--weight-format changes nothing"),
        ("--out-dtype fp8", "use fp16, bf16, fp32 or int32"),
        ("--scaling row", "only fp8 and int8 inputs take scales"),
        ("--dtype int8 --epilogue relu --out-dtype int32", "an int32 output takes"),
    ],
)
def test_a_bad_option_is_explained(command, options, message):
    done = call(f"{command} 4x4x4 {options}")
    assert done.status == 2
    assert message in done.err


@pytest.mark.torch
@pytest.mark.usefixtures("single_threaded")
@pytest.mark.parametrize(
    ("options", "strategy", "most_error"),
    [
        (OPTIONS, "vendor", 2**-11),
        ("--dtype int8", "vendor", 0),
        ("--dtype fp8 --scaling block --out-dtype fp16", "vendor", 2**-11),
        ("--dtype fp8_fnuz --precision fast --out-dtype fp16", "vendor", 2**-11),
        ("--epilogue bias_silu --strategy cpu_gemm", "cpu_gemm", 2**-20),
    ],
)
def test_a_run_checks_and_times_the_whole_call(options, strategy, most_error):
    run = call(f"cubek-run matmul 24x40x64 --device cpu {options} --json").json
    assert run["strategy"] == strategy
    assert run["error"] <= most_error
