import pytest

from cubek.core.errors import InputError
from cubek.ops.matmul.problem import MatmulProblem
from cubek.workloads.sources import read_source
from cubek.workloads.work import Work

ENTRY = '[[matmul]]\nshape = "2x3x4"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, **defaults):
        path = tmp_path / "sweep.toml"
        path.write_bytes(text.encode())
        return read_source(str(path), defaults)

    return read


def test_version_1_keeps_its_meaning(read):
    works = read("""
        version = 1
        description = "Every key"
        dtype = "fp32"
        a_layout = "col"
        b_layout = "col"
        batch = 2
        precision = "tf32"

        [[matmul]]
        op = "matmul"
        shape = "16x32x64"
        out_dtype = "bf16"
        align_bytes = 8
        epilogue = "relu"
        calls = 7
        label = "up"
    """)
    fields = {"a_layout": "col", "b_layout": "col", "align_bytes": 8, "precision": "tf32"}
    problem = MatmulProblem(16, 32, 64, batch=2, out_dtype="bf16", epilogue="relu", **fields)
    assert works == [Work(problem, 7, ("up",))]


def test_lists_multiply(read):
    works = read("batch = [1, 5]\n[[matmul]]\nm = [1, 2]\nn = 3\nk = [4, 8]\ncalls = 6\n")
    assert works == [
        Work(MatmulProblem(m, 3, k, batch=batch), 6)
        for m in (1, 2)
        for k in (4, 8)
        for batch in (1, 5)
    ]


def test_an_entry_beats_the_file_which_beats_the_caller(read):
    works = read(f'dtype = "fp16"\n{ENTRY}{ENTRY}dtype = "bf16"\nbatch = 1', dtype="fp32", batch=4)
    assert [work.problem for work in works] == [
        MatmulProblem(2, 3, 4, "fp16", batch=4),
        MatmulProblem(2, 3, 4, "bf16"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        '[[MatMul]]\nM = 2\nN = 4096\nK = 4\nB-Layout = "COL"',
        '\ufeff[matmul]\r\nshape = "2 X 4096 X 4"\r\nb_layout = "col"\r\n',
        'matmul = [{m = "2", n = 4096.0, k = [4], b_layout = "col"}]',
    ],
)
def test_a_file_as_typed(read, text):
    assert read(text) == [Work(MatmulProblem(2, 4096, 4, b_layout="col"))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 1", "no problems"),
        ("version = 2\nnovelty = 1", "version 2 is newer.*upgrade"),
        ("version = 0", "no version 0"),
        ("[[pool]]\nstride = 2", "unknown key 'pool'"),
        (f"{ENTRY}{ENTRY}dtpye = 'fp16'", "entry 2: unknown key 'dtpye'.*dtype"),
        (f"dtype = 'int3'\n{ENTRY}", r"(?<=toml: )unknown dtype 'int3'"),
        (f"{ENTRY}dtype = 16", "entry 1: dtype is 16; give text in quotes"),
        (f"{ENTRY}op = 'conv'", "op is 'conv'; give 'matmul'"),
        (f"{ENTRY}m = 2", "both shape and m, n or k"),
        (f"{ENTRY}batch = []", "batch is an empty list"),
        (f"{ENTRY}batch = true", "batch is True"),
        (f"{ENTRY}batch = 4.000", "batch is '4.000'.*thousands"),
        (f"{ENTRY}batch = [1, 0]", "entry 1: batch = 0 is too small"),
        (f"{ENTRY}calls = 0", "calls is 0"),
        (f"{ENTRY}calls = 0x{'f' * 5000}", "too long"),
        (f"{ENTRY}calls = {'[' * 5000}", "nested"),
        ("[[matmul]]\nm = 1\nM = 2", "'m' is given in two spellings"),
        ("[[matmul]]\nm = 1\nn = 2", "entry 1: lacks k"),
        ("[[matmul]]\nshape = '2x3'", "not a shape"),
        ("[[matmul]]\nshape = 2x3x4", "not valid TOML.*line 2"),
        ("matmul = ['2x3x4']", "entry 1: '2x3x4' is not a table"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_refused_with_the_place_and_cause(read, text, message):
    with pytest.raises(InputError, match=rf"sweep\.toml: .*{message}"):
        read(text)


def test_a_huge_product_is_refused_without_being_expanded(read):
    sizes = list(range(1, 1001))
    with pytest.raises(InputError, match="entry 1: more than 100,000 problems"):
        read(f"[[matmul]]\nm = {sizes}\nn = {sizes}\nk = {sizes}")


def test_the_limit_counts_all_entries(read):
    sizes = list(range(1, 251))
    with pytest.raises(InputError, match="entry 2: more than 100,000 problems"):
        read(f"[[matmul]]\nm = {sizes}\nn = {sizes}\nk = 1\n" * 2)


@pytest.mark.parametrize(
    "text",
    [
        "a." * 5000 + "b = 1",
        '"a" . ' * 5000 + "b = 1",
        "[" + "'a'." * 5000 + "b]",
        "x = { " + "a." * 5000 + "b = 1 }",
        "x = " + "[\n" * 200 + "]" * 200,
        "x = " + "{ a = " * 200 + "1" + "}" * 200,
        "x = 0x" + "f" * 5000,
        "".join(f'["t{number}"]\n' for number in range(2000)),
        "x = [" + "{}," * 200_000 + "]",
    ],
    ids=lambda text: text[:12],
)
def test_what_would_swamp_the_parser_never_reaches_it(read_any, monkeypatch, text):
    monkeypatch.delattr("tomllib.loads")
    with pytest.raises(InputError):
        read_any(text, name="a.toml")


@pytest.mark.parametrize("quotes", ['"', "'", '"""', "'''"])
def test_strings_and_comments_may_hold_anything(read_any, quotes):
    noise = "a.b.c.d.e " + "[{" * 20 + "x" * 600
    [work], _ = read_any(f'[[matmul]] # {noise}\nlabel = {quotes}#{noise}{quotes}\nshape = "1x2x3"')
    assert work.labels == (f"#{noise}",)
