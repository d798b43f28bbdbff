import pytest

from cubek.core.errors import InputError
from cubek.ops.matmul.problem import MatmulProblem
from cubek.workloads import sources
from cubek.workloads.sources import read_source
from cubek.workloads.work import Work, merge


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_merge_sums_calls_and_joins_labels_in_first_seen_order():
    big, small = MatmulProblem(8, 8, 8), MatmulProblem(2, 2, 2)
    works = [Work(big, 2, ("q",)), Work(small), Work(big, 3, ("o", "q"))]
    assert merge(iter(works)) == [Work(big, 5, ("q", "o")), Work(small)]


def test_an_unknown_name_lists_the_suites():
    assert list(sources.suite_files()) == [
        "bert-base",
        "demo",
        "llama3-8b",
        "mobilenet-v2",
        "resnet50",
    ]
    with pytest.raises(InputError, match=r"llama: no such.*bert-base, demo, llama3-8b"):
        read_source("llama")


def test_a_folder_does_not_shadow_a_suite(tmp_path):
    (tmp_path / "demo").mkdir()
    assert len(read_source("demo")) == 5


def test_an_installed_package_reads_its_own_suites(tmp_path, monkeypatch):
    package = tmp_path / "cubek" / "workloads"
    (package / "suites").mkdir(parents=True)
    (package / "suites" / "packed.toml").write_text('[[matmul]]\nshape = "2x3x4"')
    monkeypatch.setattr(sources, "__file__", str(package / "sources.py"))
    assert read_source("packed") == [Work(MatmulProblem(2, 3, 4))]


def test_demo_is_small_and_varied():
    problems = [work.problem for work in read_source("demo")]
    assert all(problem.dtype == "fp32" and problem.operations <= 1e9 for problem in problems)
    assert any(problem.m == 1 for problem in problems)
    assert any(problem.b_layout == "col" and problem.m > 1 for problem in problems)
    assert any(problem.m % 2 and problem.n % 2 and problem.k % 2 for problem in problems)
    assert any(problem.batch > 1 for problem in problems)


@pytest.mark.parametrize(
    "left_out", [{"qkv_proj", "gate_up_proj"}, {"k_proj/v_proj", "gate_proj/up_proj"}]
)
def test_llama_calls_add_up_to_the_models_weights(left_out):
    works = read_source("llama3-8b", {"dtype": "fp32", "b_layout": "row", "batch": 2})
    assert {(w.problem.dtype, w.problem.b_layout, w.problem.batch) for w in works} == {
        ("bf16", "col", 1)
    }
    assert {work.problem.m for work in works} >= {1, 8192}
    used = [w for w in works if w.problem.m == 1 and not left_out & set(w.labels)]
    weights = sum(work.calls * work.problem.n * work.problem.k for work in used)
    if "qkv_proj" not in left_out:
        weights -= 32 * 4096 * 4096  # q_proj is inside qkv_proj
    embedding, norms = 128256 * 4096, 65 * 4096
    assert weights + embedding + norms == 8_030_261_248


def test_bert_has_linear_layers_and_attention():
    calls = {work.problem: work.calls for work in read_source("bert-base")}
    assert calls[MatmulProblem(128, 768, 768, b_layout="col")] == 48
    assert calls[MatmulProblem(512, 512, 64, batch=96, b_layout="col")] == 12
    assert calls[MatmulProblem(128, 64, 128, batch=12)] == 12


@pytest.mark.parametrize("name", ["a.tsv", "a.txt", "A.CSV"])
def test_table_suffixes(tmp_path, name):
    (tmp_path / name).write_text("m\tn\tk\n2\t3\t4\n")
    assert read_source(name, {"dtype": None}) == [Work(MatmulProblem(2, 3, 4))]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.xlsx", b"PK\x03\x04", "not a kind of sweep file"),
        ("a.csv", "m,n,k,label\n1,2,3,caf\xe9".encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", "m,n,k\n1,2,3".encode("utf-16"), "not UTF-8"),
        ("a.toml", "version = 1".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", b"\n" * 2_000_001, "more than 2,000,000 lines"),
    ],
    ids=["workbook", "cp1252", "utf-16", "utf-16 without a mark", "lines"],
)
def test_a_file_that_is_no_sweep_file(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_source(name)


@pytest.mark.parametrize(("name", "mib"), [("a.csv", 64), ("a.toml", 16)])
def test_an_oversized_file(tmp_path, name, mib):
    with (tmp_path / name).open("wb") as file:
        file.truncate(mib * 2**20 + 1)
    with pytest.raises(InputError, match=f"larger than {mib} MiB"):
        read_source(name)


@pytest.mark.parametrize("name", ["", ".", "a\0.csv", "a" * 5000], ids=lambda name: repr(name[:5]))
def test_a_path_that_cannot_be_read(name):
    with pytest.raises(InputError):
        read_source(name)


@pytest.mark.parametrize(
    ("defaults", "message"), [({"dtype": "int3"}, "^unknown dtype"), ({"m": 4}, "^'m' takes no")]
)
def test_a_bad_default_is_not_blamed_on_the_file(defaults, message):
    with pytest.raises(InputError, match=message):
        read_source("demo", defaults)
