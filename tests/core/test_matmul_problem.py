import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubek import InputError, MatmulProblem
from cubek.core.fields import EPILOGUES, MAX_EXTENT
from cubek.ops.matmul.problem import parse_shape


class Integer:
    """A whole number that is not an int, as numpy's are."""

    def __index__(self):
        return 8

    def __ge__(self, other):
        return other <= 8

    def __le__(self, other):
        return other >= 8


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"dtype": "torch.bfloat16"}, {"dtype": "bf16"}),
        ({"dtype": " Half "}, {"dtype": "fp16"}),
        ({"dtype": "float32", "out_dtype": "f32"}, {}),
        ({"dtype": "bf16", "precision": "tf32"}, {"dtype": "bf16"}),
        ({"dtype": "fp8", "precision": "tf32"}, {"dtype": "fp8"}),
        ({"dtype": "fp32", "precision": "fast"}, {"dtype": "fp32"}),
        ({"dtype": "int8", "precision": "fast"}, {"dtype": "int8"}),
        ({"dtype": "torch.float8_e4m3fnuz"}, {"dtype": "fp8_fnuz", "out_dtype": "bf16"}),
        ({"b_layout": "COL"}, {"b_layout": "col"}),
        ({"m": 1, "a_layout": "col"}, {"m": 1}),
        ({"k": 1, "b_layout": "col"}, {"k": 1}),
        ({"n": 7, "k": 7, "align_bytes": 4}, {"n": 7, "k": 7}),
        ({"m": Integer()}, {"m": 8}),
    ],
)
def test_descriptions_of_one_call_are_one_problem(written, meant):
    sizes = {"m": 64, "n": 64, "k": 64}
    one, other = MatmulProblem(**sizes | written), MatmulProblem(**sizes | meant)
    assert (one, hash(one), one.to_json()) == (other, hash(other), other.to_json())


def test_whatever_can_change_the_winner_makes_another_problem():
    changes = [
        *({}, {"batch": 2}, {"dtype": "fp16"}, {"out_dtype": "fp16"}, {"a_layout": "col"}),
        *({"b_layout": "col"}, {"align_bytes": 8}, {"precision": "tf32"}, {"epilogue": "bias"}),
    ]
    assert len({MatmulProblem(64, 64, 64, **change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("problem", "a_bytes", "b_bytes"),
    [
        (MatmulProblem(3, 64, 64, "fp16"), 16, 16),
        (MatmulProblem(3, 64, 64, "fp16", a_layout="col"), 2, 16),
        (MatmulProblem(64, 6, 12, "fp16"), 8, 4),
        (MatmulProblem(64, 6, 12, "fp16", b_layout="col"), 8, 8),
        (MatmulProblem(64, 6, 12, "fp32"), 16, 8),
        (MatmulProblem(64, 7, 64, "fp16", align_bytes=4), 4, 2),
    ],
)
def test_alignment_follows_the_contiguous_axis_and_the_view(problem, a_bytes, b_bytes):
    assert (problem.a_align_bytes, problem.b_align_bytes) == (a_bytes, b_bytes)


@pytest.mark.parametrize("dtype", ["fp8", "fp8_fnuz"])
def test_either_fp8_may_accumulate_fast(dtype):
    exact, fast = (MatmulProblem(8, 8, 8, dtype, precision=each) for each in ("ieee", "fast"))
    assert exact != fast == MatmulProblem.from_json(fast.to_json())
    assert str(fast) == f"8x8x8 {dtype} out=bf16 fast"
    assert (fast.in_type.has_short_sums, fast.element_bytes, fast.sum_dtype) == (True, 1, "fp32")
    assert not MatmulProblem(8, 8, 8, "int8").in_type.has_short_sums


def test_work_and_traffic():
    problem = MatmulProblem(2, 3, 5, "fp16", batch=7, out_dtype="fp32")
    assert problem.operations == 420
    assert problem.operand_bytes == 7 * (10 * 2 + 15 * 2 + 6 * 4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": 0}, "m = 0 is too small"),
        ({"batch": -1}, "batch = -1 is too small"),
        ({"k": MAX_EXTENT + 1}, "too large"),
        ({"n": 4.0}, "whole number"),
        ({"n": "4"}, "whole number"),
        ({"n": True}, "whole number"),
        ({"dtype": "fp64"}, "use fp16, bf16, fp32, fp8, fp8_fnuz or int8"),
        ({"out_dtype": "int8"}, "unknown dtype"),
        ({"a_layout": "t"}, "use row or col"),
        ({"precision": "quick"}, "use ieee or tf32 or fast"),
        ({"epilogue": "tanh"}, "unknown epilogue"),
        ({"align_bytes": 2}, "for fp32 use 4 or 8 or 16"),
        ({"align_bytes": 12}, "align_bytes is 12"),
    ],
)
def test_a_bad_field_is_named_with_its_remedy(fields, message):
    with pytest.raises(InputError, match=message):
        MatmulProblem(**{"m": 4, "n": 4, "k": 4} | fields)


@pytest.mark.parametrize(
    "text", ["7x5124x20", "7X5124X20", " 7 x 5124 \N{MULTIPLICATION SIGN} 20 "]
)
def test_a_shape_reads_as_m_n_k(text):
    assert parse_shape(text) == (7, 5124, 20)


@pytest.mark.parametrize(
    "text",
    ["", "4x4", "4x4x4x4", "4x4x", "-4x4x4", "4.0x4x4", "1e3x4x4", "4,4,4", "9" * 5000 + "x4x4"],
    ids=lambda text: text[:10],
)
def test_a_malformed_shape_gets_a_short_message(text):
    with pytest.raises(InputError, match="write MxNxK") as caught:
        parse_shape(text)
    assert len(str(caught.value)) < 120


def test_text_shows_only_what_is_unusual():
    assert str(MatmulProblem(1, 2, 3)) == "1x2x3 fp32"
    unusual = MatmulProblem(8, 8, 8, batch=2, b_layout="col", align_bytes=4, precision="tf32")
    assert str(unusual) == "8x8x8 fp32 batch=2 b=col align=4 tf32"


EXTENTS = st.integers(1, 20) | st.integers(1, MAX_EXTENT)
DTYPES = st.sampled_from(["fp16", "bf16", "fp32"])
LAYOUTS = st.sampled_from(["row", "col"])


@given(
    st.builds(
        MatmulProblem,
        *(EXTENTS, EXTENTS, EXTENTS, DTYPES),
        batch=EXTENTS,
        out_dtype=DTYPES,
        a_layout=LAYOUTS,
        b_layout=LAYOUTS,
        align_bytes=st.sampled_from([4, 8, 16]),
        precision=st.sampled_from(["ieee", "tf32"]),
        epilogue=st.sampled_from(EPILOGUES),
    )
)
def test_a_problem_round_trips_through_json(problem):
    assert MatmulProblem.from_json(json.loads(json.dumps(problem.to_json()))) == problem


def test_json_needs_only_the_sizes():
    assert MatmulProblem.from_json({"m": 1, "n": 2, "k": 3}) == MatmulProblem(1, 2, 3, "fp32")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1, 2, 3], "expected an object"),
        ({"m": 1, "n": 2}, "missing field 'k'"),
        ({"m": 1, "n": 2, "k": "3"}, "k: expected int"),
        ({"m": 1, "n": 2, "k": 3, "q": 4}, "unknown field 'q'"),
        ({"op": "conv", "m": 1, "n": 2, "k": 3}, "expected op 'matmul'"),
    ],
)
def test_bad_json_names_the_field(data, message):
    with pytest.raises(InputError, match=message):
        MatmulProblem.from_json(data)
