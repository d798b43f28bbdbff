"""Which edits to the GPU's source change which blueprints' fingerprints."""

import ast
import inspect
from dataclasses import replace
from pathlib import Path

import pytest

from cubek import ConvProblem, MatmulProblem
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from cubek.kernels.gpu import device as gpu_device
from cubek.kernels.gpu.launches import plan_launches
from tests.freshness.edited_tree import Tree
from tests.gpu.blueprints import sized
from tests.lookup.child_python import ROOT

pytest.importorskip("triton")
pytestmark = pytest.mark.triton

H100 = find_device("h100")
PROBLEM = MatmulProblem(256, 256, 512, "fp16")
CONV = ConvProblem((2, 32, 16, 16), (32, 32, 3, 3), "fp16", layout="channels_last")

_PRINT = """
import json
from tests.freshness.test_gpu_fingerprints import fingerprints
print(json.dumps(fingerprints()))
"""
_KEYS = _PRINT.replace("import fingerprints", "import cache_keys as fingerprints")


def cases():
    return {
        "plain": (PROBLEM, sized(H100, PROBLEM, "matmul_pipelined")),
        "split": (PROBLEM, sized(H100, PROBLEM, "matmul_pipelined", split_k=2)),
        "gluon": (PROBLEM, sized(H100, PROBLEM, "matmul_specialized_tma_cmma")),
        "conv": (CONV, selection.infer(H100, CONV, "conv_pipelined")),
    }


def fingerprints():
    return {name: selection.fingerprint(H100, *case) for name, case in cases().items()}


@pytest.fixture(scope="module")
def before():
    found = fingerprints()
    assert all(found.values()) and len(set(found.values())) == len(found)
    return found


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def changed(tree, before):
    after = tree.run(_PRINT)
    assert all(after.values())
    return {name for name in before if before[name] != after[name]}


def kernel_of(name):
    """The file and the name of the function that a case launches first."""
    from cubek.kernels.gpu.compiler import source_of

    problem, blueprint = cases()[name]
    step = plan_launches(H100.hardware, problem, blueprint, problem.geometry).steps[0]
    function = source_of(step.variant).fn.fn
    return Path(inspect.getfile(function)).relative_to(ROOT / "cubek"), function.__name__


def start_with(tree, name, statement):
    file, function = kernel_of(name)

    def insert(module):
        (found,) = (each for each in module.body if getattr(each, "name", "") == function)
        found.body[:0] = ast.parse(statement).body

    tree.rewrite(file, insert)
    language = "experimental.gluon.language" if name == "gluon" else "language"
    tree.append(file, f"import triton.{language} as planted\n")


def test_comments_layout_order_files_and_unreached_code_change_none(tree, before):
    def scramble(module):
        places = [i for i, each in enumerate(module.body) if is_jitted(each)]
        for place, function in zip(places, [module.body[i] for i in places[::-1]], strict=True):
            function.body.insert(0, ast.Expr(ast.Constant("Another docstring.")))
            module.body[place] = function

    def is_jitted(node):
        return any(
            "triton.jit" in ast.unparse(each) for each in getattr(node, "decorator_list", ())
        )

    start_with(tree, "plain", "if planted.constexpr(0) == 1:\n    planted.device_print('never')")
    tree.append(kernel_of("plain")[0], "@triton.jit\ndef new_kernel(x):\n    planted.store(x, 1)\n")
    files = [path.relative_to(tree.file("")) for path in tree.file("").glob("**/gpu/**/*.py")]
    for file in files:
        tree.rewrite(file, scramble)
    for file in (each for each in files if each.parent.name in ("jit", "gluon")):
        if "jit" in tree.file(file).read_text() and file.stem not in ("__init__", "stand_in"):
            moved = file.with_stem(f"moved_{file.stem}")
            tree.file(file).rename(tree.file(moved))
            module = ".".join(("cubek", *moved.with_suffix("").parts))
            tree.file(file).write_text(
                f"import sys, {module} as new\nsys.modules[__name__] = new\n"
            )
    assert changed(tree, before) == set()


@pytest.mark.parametrize(
    ("edited", "stale"), [("gluon", {"gluon"}), ("plain", {"plain", "split", "conv"})]
)
def test_an_edited_kernel_changes_only_those_that_run_it(tree, before, edited, stale):
    start_with(tree, edited, "planted.device_print('edited')")
    assert changed(tree, before) == stale


def test_an_edited_piece_of_an_operation_is_compiled_again(tree):
    """Triton's own cache key covers only the functions that a kernel names."""
    keys = [tree.run(_KEYS)]
    tree.replace("ops/conv/gpu/jit/gather.py", "mask & (taps == 0)", "mask & (taps <= 0)")
    keys.append(tree.run(_KEYS))
    assert {name for name in keys[0] if keys[0][name] != keys[1][name]} == {"conv"}


def cache_keys():
    from cubek.kernels.gpu.compiler import _parsed

    return {
        name: _parsed(plan_launches(H100.hardware, *case, case[0].geometry).multiply.variant).hash()
        for name, case in cases().items()
    }


@pytest.mark.parametrize("kind", ["cpu", "h100"])
def test_a_source_digest_covers_every_operations_part_and_what_it_reads(kind):
    files = {str(path.relative_to(ROOT / "cubek")) for path in find_device(kind).source_files()}
    parts = {"ops/matmul/cpu.c", "ops/conv/cpu/gather.h", "kernels/cpu/gemm.h"}
    others = {"ops/matmul/gpu.py", "ops/conv/gpu/jit/gather.py", "kernels/gpu/jit/kernel.py"}
    assert files & (parts | others) == (parts if kind == "cpu" else others)
    assert {"ops/matmul/problem.py", "ops/conv/problem.py", "ops/conv/window.py"} <= files


@pytest.mark.parametrize(
    "edit",
    [
        lambda step: replace(step, grid=(step.grid[0] + 1, *step.grid[1:])),
        lambda step: replace(step, integers=(*step.integers[:-1], 7)),
        lambda step: replace(step, variant=replace(step.variant, planes=2)),
    ],
    ids=["grid", "integers", "options"],
)
def test_a_changed_launch_changes_only_those_that_make_it(before, monkeypatch, edit):
    def plan(hardware, problem, blueprint, geometry):
        steps = plan_launches(hardware, problem, blueprint, geometry).steps
        edited = [*steps[:-1], edit(steps[-1])] if blueprint == split else steps
        return type("Launches", (), {"steps": edited})

    split = cases()["split"][1]
    monkeypatch.setattr(gpu_device, "plan_launches", plan)
    assert {name for name, now in fingerprints().items() if now != before[name]} == {"split"}


def test_one_that_is_read_from_a_compile_is_the_same(before, monkeypatch):
    from cubek.kernels.gpu import compiler, triton_private

    for case in cases().values():
        H100.build(*case)
    compiler.variant_digest.cache_clear()
    monkeypatch.setattr(triton_private.ASTSource, "make_ir", None)
    assert fingerprints() == before


def test_a_blueprint_that_is_now_refused_has_none():
    problem, blueprint = cases()["gluon"]
    assert selection.fingerprint(find_device("a100"), problem, blueprint) == ""
    assert selection.fingerprint(H100, problem, replace(blueprint, strategy="gone")) == ""


def test_amd_has_them_too():
    card = find_device("mi300x")
    assert selection.fingerprint(card, PROBLEM, selection.infer(card, PROBLEM, "matmul_pipelined"))
