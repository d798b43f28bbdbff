"""Convolutions in CSV files, TOML files and suites."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubek import ConvProblem, InputError, MatmulProblem
from cubek.workloads.csv_file import read_csv_sweep
from cubek.workloads.reading import Reading
from cubek.workloads.sources import read_source
from cubek.workloads.work import Work

HEADER = "in_w,in_h,in_channels,batch,out_channels,filter_w,filter_h,pad_w,pad_h,stride_w,stride_h"
ROW = "300,120,3,4,1024,9,5,4,0,2,1"
CLEAN = f"{HEADER}\n{ROW}\n6,6,16,2,8,1,1,3,3,2,2\n"
WIDE = ConvProblem((4, 3, 120, 300), (1024, 3, 5, 9), stride=(1, 2), padding=(0, 4))
WORKS = [Work(WIDE), Work(ConvProblem((2, 16, 6, 6), (8, 16, 1, 1), stride=2, padding=3))]
ENTRY = '[[conv]]\ninput = "2x4x9x8"\nweight = "6x4x3x3"\n'
OPEN_ENTRY = ENTRY.replace('"2x', '"Nx')


@pytest.fixture
def read(tmp_path):
    def read(suffix, text, **defaults):
        path = tmp_path / f"layers.{suffix}"
        path.write_bytes(text.encode())
        return read_source(str(path), defaults)

    return read


def small(batch=2, **fields):
    return ConvProblem((batch, 4, 9, 8), (6, 4, 3, 3), **fields)


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", "  "),
    "case and punctuation": CLEAN.upper().replace("_", " "),
    "other names": CLEAN.replace("filter", "kernel").replace("pad_", "padding_"),
    "bom, title and blank rows": "\ufeffLayers\r\n" + CLEAN.replace("\n", "\r\n,,,\r\n"),
    "trailing separators": f"{HEADER}\n" + CLEAN.partition("\n")[2].replace("\n", ",\n"),
    "numbers": CLEAN.replace("1024", '"1,024"').replace(",0,", ",0.0,"),
    "reversed": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.split()),
    "notes": CLEAN.replace("stride_h", "stride_h,out_w,out_h,id,time_ms,note_mode"),
    "shapes": "input,weight,stride,pad\n4x3x120x300,1024x3x5x9,1x2,0x4\n"
    '"(2, 16, 6, 6)",8x16x1x1,2.0,3\n',
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_csv_as_saved_or_typed_reads_as_the_clean_one(read, form):
    assert read("csv", SAME_AS_CLEAN[form]) == WORKS


def test_optional_columns_are_read_and_equal_rows_merge(read):
    row = "8,9,4,2,6,3,3,2,2,1,1,2,2,1,half,NHWC,wgrad"
    text = f"{HEADER},groups,dilation_w,dilation_h,dtype,layout,pass,calls,label\n{row},5,a\n{row}"
    fields = {"padding": 2, "groups": 2, "dilation": (1, 2), "layout": "nhwc", "pass_": "wgrad"}
    problem = ConvProblem((2, 4, 9, 8), (6, 2, 3, 3), "fp16", **fields)
    assert read("csv", text) == [Work(problem, 6, ("a",))]


def test_the_axes_with_values_set_the_rank_and_a_missing_batch_is_the_default(read):
    text = (
        "in_w,in_h,in_d,in_channels,out_channels,filter_w,filter_h,filter_d,stride\n"
        "9,,,2,4,3,,,2\n9,8,7,2,4,3,2,1,\n"
    )
    assert [work.problem for work in read("csv", text, batch=5)] == [
        ConvProblem((5, 2, 9), (4, 2, 3), stride=2),
        ConvProblem((5, 2, 7, 8, 9), (4, 2, 1, 2, 3)),
    ]


def test_each_row_of_a_mixed_csv_takes_its_own_operations_defaults(read):
    text = "m,n,k,input,weight\n2,3,4,,\n,,,2x4x9x8,6x4x3x3\n"
    assert read("csv", text, b_layout="col", layout="nhwc", dtype="bf16") == [
        Work(MatmulProblem(2, 3, 4, "bf16", b_layout="col")),
        Work(small(layout="nhwc", dtype="bf16")),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("in_channels", "c"), "line 1: no in_channels column"),
        (CLEAN.replace("batch", "N"), "line 1: column 'N'.*rename it to batch"),
        (CLEAN.replace("stride_h", "vertical stride"), "rename it to stride"),
        (CLEAN.replace("stride_h", "stirde_h"), "rename it to stride_h"),
        (CLEAN.replace("pad_h", "pad_top"), "rename it to padding"),
        (f"{HEADER},group_count\n{ROW},3", "rename it to groups"),
        (f"{HEADER},dil\n{ROW},2", "rename it to dilation"),
        (f"{HEADER},b_layout\n{ROW},col", "rename it to layout"),
        (f"{HEADER},direction\n{ROW},B", "rename it to pass"),
        (f"{HEADER},transposed\n{ROW},1", "transposed convolution"),
        (f"{HEADER},stride\n{ROW},2", "line 2: has both stride and stride_h"),
        (f"{HEADER},groups\n{ROW},2", "line 2: groups = 2 does not divide in_channels = 3"),
        (f"{HEADER},groups\n{ROW},0", "line 2: groups = 0 is too small"),
        (f"{HEADER},op\n{ROW},matmul", "line 2: op is 'matmul'; under this header use conv"),
        (f"label,{HEADER}\nstage two", "line 2: no value for in_w"),
        (f"{HEADER}\n{ROW[:-2]}", "line 2: the row ends before stride_h"),
        (f"{HEADER}\n{ROW[:-8]}", "line 2: the row ends before pad_w, pad_h, stride_w, stride_h"),
        (f"{HEADER}\n{ROW[:-1]}", "line 2: no value for stride_h"),
        (f"{HEADER}\n{ROW[:-1]}40000", "line 2: stride_h = 40,?000 .*32,768"),
        (f"{HEADER},padding_mode\n{ROW},reflect", "zeros, the only kind"),
        (f"{HEADER}\n{ROW[:-1]}0", "line 2: stride_h = 0 is too small"),
        (CLEAN.replace(",120,", ",,"), "line 2: no value for in_h"),
        (CLEAN.replace(",120,", ",4,"), "line 2: the output is empty"),
        (CLEAN.replace(",3,4,", ",3,0,"), "line 2: batch = 0 is too small"),
        (CLEAN.replace("1024", "1,024"), "line 2: cell 12.*write 1,024 without its comma"),
        (f"layout: nhwc\n{CLEAN}", "line 1: .*above the header"),
        ("2x4x9,6x4x3\ninput,weight\n2x4x9,6x4x1", "line 1: .*above the header"),
        ("input;weight;padding\n2x4x9x8;6x4x3x3;1,0", "line 2: padding is '1,0'"),
        ("m,n,k,input,weight\n1,2,3,2x4x9,6x4x3", "line 2: input does not apply to a matmul"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_doubtful_csv_is_refused_with_the_place_and_cause(read, text, message):
    with pytest.raises(InputError, match=rf"layers\.csv: .*{message}"):
        read("csv", text)


COLUMNS = "op m n k input weight batch in_w in_h in_channels out_channels filter_w pad_h stride"
CELLS = ["", "", "1", "1", "2", "0", "N", "conv", "same", "1x1x2", "Nx1x2", "()", "x"]


@given(st.data())
def test_any_cells_give_work_or_an_input_error(data):
    names = data.draw(st.permutations(COLUMNS.split()))[2:]
    cells = [data.draw(st.sampled_from(CELLS)) for _ in names]
    reading = Reading()
    try:
        works = read_csv_sweep(f"{','.join(names)}\n{','.join(cells)}", reading)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert len(works) + len(reading.skipped) == any(cells)


def test_version_1_keeps_its_meaning(read):
    text = """
        version = 1
        layout = "channels_last"
        precision = "tf32"

        [[conv]]
        op = "conv"
        input = [2, 4, 9, 8]
        weight = "6x2x3x3"
        groups = 2
        stride = [2, 1]
        padding = "0x3"  # not padding = 0x3
        extra_padding = 1
        dilation = 2
        weight_layout = "contiguous"
        out_layout = "contiguous"
        pass = "forward"
        epilogue = "relu"
        calls = 7
        label = "stem"

        [[matmul]]
        shape = "2x3x4"
    """
    window = {"stride": (2, 1), "padding": (0, 3), "extra_padding": 1, "dilation": 2, "groups": 2}
    layouts = {"layout": "channels_last", "weight_layout": "contiguous", "out_layout": "contiguous"}
    problem = ConvProblem(
        (2, 4, 9, 8), (6, 2, 3, 3), precision="tf32", epilogue="relu", **window, **layouts
    )
    works = read("toml", text)
    assert works == [Work(problem, 7, ("stem",)), Work(MatmulProblem(2, 3, 4, precision="tf32"))]
    assert not works[0].open_precision


def test_lists_multiply(read):
    text = f'{OPEN_ENTRY}batch = [1, 5]\nlayout = ["nchw", "nhwc"]\npasses = ["fwd", "wgrad"]'
    assert read("toml", text) == [
        Work(small(batch, layout=layout, pass_=pass_))
        for batch in (1, 5)
        for layout in ("contiguous", "channels_last")
        for pass_ in ("forward", "weight_grad")
    ]


def test_a_files_batches_go_to_the_entries_that_leave_theirs_open(read):
    text = f'batch = [3, 5]\n{ENTRY}{OPEN_ENTRY}[[matmul]]\nm = "batch"\nn = 7\nk = 8'
    problems = [small(2), small(3), small(5), MatmulProblem(3, 7, 8), MatmulProblem(5, 7, 8)]
    assert read("toml", text, batch=9) == list(map(Work, problems))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[conv]]\ninput = "2x4x9"', "entry 1: no value for weight"),
        (f"{ENTRY}{ENTRY}strides = 2", "entry 2: unknown key 'strides'.* pass, "),
        (f"{ENTRY}b_layout = 'col'", "entry 1: unknown key 'b_layout'"),
        (f"b_layout = 'col'\n{ENTRY}", "b_layout does not apply to a convolution"),
        ("pass = 'all'\n[[matmul]]\nshape = '2x3x4'", "pass does not apply to a matmul"),
        (f"layout = 'col'\n{ENTRY}", "(?<=toml: )unknown layout 'col'"),
        (f"batch = 8\n{ENTRY}", "batch changes nothing"),
        (f"{ENTRY}batch = 8", "entry 1: input and batch give different batches"),
        (f"{ENTRY}padding = 0x3", 'line 4: 0x3 is hexadecimal in TOML; write "0x3"'),
        (f"{ENTRY}stride = 2x1", 'not valid TOML.*line 4.*stride = "2x1"'),
        (f"{ENTRY}stride = true", "stride is True"),
        (f"{ENTRY}stride = [[1, 1], [2, 2]]", "stride is .*give whole numbers"),
        (f"{ENTRY}stride = [1, 2, 3]", "stride has 3 values"),
        (f"{ENTRY}passes = []", "pass is an empty list"),
        (f"{ENTRY}passes = [1]", "pass is 1; give text"),
        (f"{ENTRY}passes = ['back']", "unknown pass 'back'"),
        (f"{ENTRY}pass = 'fwd'\npasses = ['fwd']", "'pass' is given in two spellings"),
        (f"{OPEN_ENTRY}batch = {[1] * 20_000}\nlayout = ['nchw', 'nhwc']\npass = 'all'", "100,000"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_toml_file_is_refused_with_the_place_and_cause(read, text, message):
    with pytest.raises(InputError, match=rf"layers\.toml: .*{message}"):
        read("toml", text)


# The last two are torchvision's published multiply-adds and parameters.
@pytest.mark.parametrize(
    ("suite", "layers", "depthwise", "giga_multiply_adds", "parameters"),
    [("resnet50", 53, 0, 4.089, 25_557_032), ("mobilenet-v2", 52, 17, 0.301, 3_504_872)],
)
def test_a_suite_adds_up_to_its_model(suite, layers, depthwise, giga_multiply_adds, parameters):
    *convs, classifier = works = read_source(suite)
    assert sum(work.calls for work in convs) == layers
    assert sum(work.calls for work in convs if work.problem.is_depthwise) == depthwise
    operations = sum(work.calls * work.problem.operations for work in works)
    assert round(operations / 2e9, 3) == giga_multiply_adds
    weights = sum(work.calls * work.problem.tensors[1].elements for work in convs)
    norms = sum(work.calls * 2 * work.problem.weight[0] for work in convs)
    assert weights + norms + classifier.problem.n * (classifier.problem.k + 1) == parameters
    assert {work.problem.dtype for work in works} == {"fp32"}


@pytest.mark.parametrize("suite", ["resnet50", "mobilenet-v2"])
def test_a_suite_takes_the_users_dtype_batch_and_layout(suite):
    options = {"dtype": "bf16", "batch": 32, "layout": "channels_last"}
    *convs, classifier = (work.problem for work in read_source(suite, options))
    assert {(conv.dtype, conv.input[0], conv.layout) for conv in convs} == {tuple(options.values())}
    assert (classifier.dtype, classifier.m, classifier.batch) == ("bf16", 32, 1)
