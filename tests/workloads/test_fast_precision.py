"""The precision "fast" in sweep files and options."""

import pytest

from cubek.cli.problem_options import problem_of
from cubek.core.errors import InputError
from cubek.ops.matmul.problem import MatmulProblem
from cubek.workloads.sources import read_source
from cubek.workloads.toml_file import write_sweep_file
from cubek.workloads.work import Work

FAST = MatmulProblem(8, 96, 64, "fp8", precision="fast")
MATMUL = '[[matmul]]\nm = 8\nn = 96\nk = 64\ndtype = "fp8"\n'
CONV = '[[conv]]\ninput = "1x4x8x8"\nweight = "4x4x3x3"\n'


def test_it_is_read_from_a_column_an_entry_and_an_option(read_any):
    assert read_any("m,n,k,dtype,precision\n8,96,64,fp8,Fast")[0] == [Work(FAST)]
    assert read_any(f'{MATMUL}precision = "fast"', name="a.toml")[0] == [Work(FAST)]
    assert problem_of("matmul", "8x96x64", {"dtype": "fp8", "precision": "fast"}) == FAST


def test_a_written_file_keeps_it_apart(tmp_path):
    works = [Work(FAST), Work(MatmulProblem(8, 96, 64, "fp8_fnuz"))]
    write_sweep_file(tmp_path / "seen.toml", works)
    assert read_source(str(tmp_path / "seen.toml")) == works


def test_as_a_default_it_leaves_convolutions_open(read_any):
    (matmul, conv), _ = read_any(f'precision = "fast"\n{MATMUL}{CONV}', name="a.toml")
    assert (matmul.problem, conv.problem.precision, conv.open_precision) == (FAST, "ieee", True)


def test_it_is_refused_where_only_a_convolution_could_take_it(read_any):
    with pytest.raises(InputError, match="--precision fast does not apply to a convolution"):
        problem_of("conv", "input=1x4x8x8,weight=4x4x3x3", {"precision": "fast"})
    with pytest.raises(InputError, match="unknown precision 'fast'; use ieee or tf32"):
        read_any(f'{CONV}precision = "fast"', name="a.toml")


@pytest.mark.parametrize("column", ["use_fast_accum", "fast_accum", "FP8 fast accumulation"])
def test_torchs_name_for_it_is_not_silently_ignored(read_any, column):
    with pytest.raises(InputError, match=r"rename it to precision \(ieee, or fast\)"):
        read_any(f"m,n,k,dtype,{column}\n8,96,64,fp8,True")


def test_a_model_takes_it_for_its_fp8_layers_alone(read_any):
    config = (
        '{"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "vocab_size": 99, '
        '"num_hidden_layers": 1, "num_attention_heads": 2, "dtype": "bfloat16"}'
    )
    works, _ = read_any(config, [8], dtype="fp8_fnuz", precision="fast")
    found = {(work.problem.dtype, work.problem.precision) for work in works}
    assert found == {("fp8_fnuz", "fast"), ("bf16", "ieee")}
