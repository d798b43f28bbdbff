import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubek.core.errors import InputError
from cubek.ops.matmul.problem import MatmulProblem
from cubek.workloads.csv_file import read_csv_sweep
from cubek.workloads.reading import Reading
from cubek.workloads.sources import read_source
from cubek.workloads.work import Work

CLEAN = "m,n,k,dtype\n64,4096,1024,fp16\n8,128,256,bf16\n"
WORKS = [Work(MatmulProblem(64, 4096, 1024, "fp16")), Work(MatmulProblem(8, 128, 256, "bf16"))]


@pytest.fixture
def read(tmp_path):
    def read(text, **defaults):
        path = tmp_path / "shapes.csv"
        path.write_bytes(text.encode())
        return read_source(str(path), defaults)

    return read


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "title": "Sizes m n k of our model\nsep=,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "comments": "# k,n,m\n" + CLEAN.replace("\n", '\n# a 5" disk\n#1,2,3,fp16\n"# a, b",,,\n'),
    "trailing comments": CLEAN.replace("\n", "  # one, two\n"),
    "commented header": "# " + CLEAN,
    "savetxt": "# " + CLEAN.replace(",", " "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "quoted thousands": CLEAN.replace("4096", '"4,096" '),
    "quoted thousands last": 'dtype,m,k,n\nfp16,64,"1,024","4,096"\nbf16,8,256,128\n',
    "another operation's words": "Input: tokens\n" + CLEAN.replace("dtype", "dtype,groups,pass"),
    "floats": CLEAN.replace("4096", "4096.0").replace("1024", "1.024E+03"),
    "decimal commas": CLEAN.replace(",", ";").replace("4096", "4 096,0"),
    "dtype spellings": CLEAN.replace("fp16", "Float16").replace("bf16", "torch.bfloat16"),
    "order and case": "DType,K,M (tokens),N\nfp16,1024,64,4096\nbf16,256,8,128\n",
    "index column": ",m,n,k,dtype\n0,64,4096,1024,fp16\n1,8,128,256,bf16\n",
    "files joined": "m,n,k,dtype\n64,4096,1024,fp16\n\ufeffm,n,k,dtype\n8,128,256,bf16\n",
    "export": "device,op,m,n,k,dtype,strategy,match,block_m,split_k,time_us,blueprint\n"
    'h100,matmul,64,4096,1024,fp16,vendor,exact,,,9.5,"{""tile"": [1, 2, 3]}"\n'
    "h100,matmul,8,128,256,bf16,vendor,exact,16,1,2.125,\n",
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_file_as_saved_or_typed_reads_as_the_clean_one(read, form):
    assert read(SAME_AS_CLEAN[form]) == WORKS


@pytest.mark.parametrize("text", ["4,000", "4 000", "4,000.0", "4000,000", "4.000,0"])
def test_round_thousands_keep_their_zeros(read, text):
    assert read(f'm,n,k\n"{text}",2,"{text}"') == [Work(MatmulProblem(4000, 2, 4000))]


def test_every_column_is_read(read):
    works = read(
        "Name,B,m,n,k,a_layout,B Layout,align_bytes,precision,out_dtype,epilogue,Count\n"
        "layer #3,2,16,32,64,col,col,8,tf32,bf16,bias_gelu,7\n"
    )
    fields = {"a_layout": "col", "b_layout": "col", "align_bytes": 8, "precision": "tf32"}
    problem = MatmulProblem(16, 32, 64, batch=2, out_dtype="bf16", epilogue="bias_gelu", **fields)
    assert works == [Work(problem, 7, ("layer #3",))]


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("TRUE", "false"), ("yes", "No")])
def test_transposed_means_col(read, yes, no):
    text = f"m,n,k,a_transposed,b_transposed\n2,3,4,{yes},{no}\n2,3,4,{no},{yes}\n"
    assert [work.problem for work in read(text, b_layout="col")] == [
        MatmulProblem(2, 3, 4, "fp32", a_layout="col"),
        MatmulProblem(2, 3, 4, "fp32", b_layout="col"),
    ]


def test_defaults_fill_only_what_a_row_leaves_out(read):
    works = read("m,n,k,dtype\n2,3,4,fp16\n5,6,7,\n8,9,10\n", dtype="bf16", batch=3)
    assert [work.problem.dtype for work in works] == ["fp16", "bf16", "bf16"]
    assert {work.problem.batch for work in works} == {3}


def test_equal_rows_merge_and_labels_are_plain_text(read):
    text = 'label,m,n,k,calls\n"#1",2,3,4,2\n"two\nlines",2,3,4,\n\x1b[32mgreen\x1b[0m,2,3,4,5\n'
    assert read(text) == [Work(MatmulProblem(2, 3, 4), 8, ("#1", "two lines", "green"))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no problems"),
        ("m,n,k\n# none yet\n", "no problems"),
        ("width,height,channels,batch\n7,7,64,1\n", "no m, n, k columns"),
        ("m,n\n1,2\n", "line 1: no k column"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: columns 'm' and 'M' both give m"),
        ("m,n,k,b,batch\n1,2,3,4,4\n", "both give batch"),
        ("m,n,k,transA\n1,2,3,T\n", "line 1: column 'transA'.*rename it to a_layout"),
        ("m,n,k,trans_b\n1,2,3,1\n", "rename it to b_layout"),
        ("m,n,k,layout\n1,2,3,col\n", "rename it to a_layout or b_layout"),
        ("m,n,k,type\n1,2,3,half\n", "rename it to dtype"),
        ("m,n,k,dtpye\n1,2,3,half\n", "rename it to dtype"),
        ("m,n,k,precison\n1,2,3,tf32\n", "rename it to precision"),
        ("m,n,k,batch_size\n1,2,3,8\n", "rename it to batch"),
        ("m,n,k,a_layout,a_transposed\n2,2,3,row,1\n", "line 2: a_layout is 'row', but"),
        ("m,n,k,b_transposed\n1,2,3,maybe\n", "line 2: b_transposed is 'maybe'"),
        ("op,m,n,k\nconv,1,2,3\n", "line 2: op is 'conv'"),
        ("title\n\nm,n,k\n\n1,4.096,3\n", "line 5: n is '4.096'.*as in 4096"),
        ("m;n;k\n1;4,000;3\n", "line 2: n is '4,000'"),
        ("m,n,k\n1,1.28E+05,3\n", "rounded"),
        ("m,n,k\n1,2.5,3\n", "whole number"),
        ("m,n,k\n1,0,3\n", "line 2: n = 0 is too small"),
        (f"m,n,k\n1,{'9' * 5000},3\n", "too large"),
        ("m,n,k,calls\n1,2,3,0\n", "calls is 0"),
        ("m,n,k\n1,,3\n", "line 2: no value for n"),
        ("m,n,k\n64,4,096,128\n", "line 2: cell 4.*write 4,096 without its comma"),
        ("m,n,k,\n8,192,64,32\n", "line 2: cell 4"),
        ("m,n,k,label\n8,192,64,32,\n", "line 2: 5 cells under 4 columns"),
        ("m,n,k,label\n4,096,64,32\n", "line 2: 4,096 could be one number or two"),
        ("m n batch k\n1 2 3\n", "line 2: 3 cells under 4 columns"),
        ('m,n,k,label\n1,2,3,"a\n4,5,6,b\n', "line 2: .*close each quote"),
        ('m,n,k,label\n1,2,3,"\n4,5,6,"\n', "line 2: a quote opened here"),
        ("1,2,3\nm,n,k\n4,5,6\n", "line 1: .*above the header"),
        ("dtype: bf16\nm,n,k\n4,5,6\n", "line 1: .*above the header"),
        ("m,n,k\n#N/A,2,3\n4,5,6\n", "line 2: .*spreadsheet's error"),
        ("name,m,n,k\n#1,2,3,4\n", "line 2: this could be a comment or a row"),
        ("name,m,n,k\na,1,2,3\nb,1,2,3\nTotal,2,4,6\n", "line 4: 'Total' marks a row of sums"),
    ],
    ids=lambda value: value[:30],
)
def test_a_doubtful_file_is_refused_with_the_place_and_cause(read, text, message):
    with pytest.raises(InputError, match=rf"shapes\.csv: .*{message}"):
        read(text)


def test_too_many_rows_are_refused_before_any_is_judged(read):
    with pytest.raises(InputError, match="more than 100,000 problems"):
        read("m,n,k\n" + "x\n" * 100_001)


def test_a_very_long_line_is_refused(read):
    with pytest.raises(InputError, match="line 2: longer than 50,000 characters"):
        read("m,n,k\n" + "1," * 25_001)


PIECES = [*',,;\t|"# \n\n.-e', "m", "n", "k", "1", "64", "096", "fp16", "label", "\ufeff"]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["", "m,n,k\n", "label;m;n;k\n", "m n k\n", "m,n,k,label\n"]),
    st.lists(st.sampled_from(PIECES), max_size=25).map("".join),
)
def test_any_text_gives_work_or_an_input_error(header, body):
    try:
        works = read_csv_sweep(header + body, Reading())
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert len(works) <= body.count("\n") + 1
