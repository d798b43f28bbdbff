"""Rules of the design that a reader could not check by eye."""

import ast
import re
from pathlib import Path

import pytest

import cubek
from cubek.core.operation import OPS
from cubek.core.problem import Problem

ROOT = Path(cubek.__file__).parent
SOURCES = {str(file.relative_to(ROOT)): file.read_text() for file in ROOT.rglob("*.py")}
KINDS = {kind.__name__ for kind in Problem.kinds().values()}


def names_a_kind(node):
    for each in ast.walk(node):
        named = getattr(each, "id", None) or getattr(each, "attr", None)
        if named in KINDS or (isinstance(each, ast.Constant) and each.value in OPS):
            return True
    return False


def branches_on_kinds(source):
    """The lines that test a value against an operation's class or tag."""
    for node in ast.walk(ast.parse(source)):
        tests = isinstance(node, ast.Compare | ast.MatchClass | ast.MatchValue)
        asks = isinstance(node, ast.Call) and getattr(node.func, "id", "") in (
            "isinstance",
            "issubclass",
        )
        if (tests and names_a_kind(node)) or (asks and names_a_kind(node.args[1])):
            yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(problem, conv.ConvProblem | int)",
        "problem.op != 'matmul'",
        "problem.op in (KernelProblem.op,)",
        "type(problem) is MatmulProblem",
        "match problem:\n case ConvProblem(): pass",
        "match problem.op:\n case 'conv': pass",
    ],
)
def test_each_way_to_branch_is_noticed(source):
    assert list(branches_on_kinds(source))


def test_no_code_outside_the_operations_branches_on_the_kind_of_problem():
    shared = {name: source for name, source in SOURCES.items() if not name.startswith("ops/")}
    assert len(shared) > 100
    found = [
        f"{name}:{line}" for name, source in shared.items() for line in branches_on_kinds(source)
    ]
    assert found == []


def without_text(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = ""
    return tree


def test_private_names_of_torch_sit_in_their_modules():
    private = re.compile(r"(?<![`\w])torch(\.[a-z]\w*)*\._[A-Za-z]")
    assert [
        name
        for name, source in SOURCES.items()
        if private.search(ast.unparse(without_text(source)))
    ] == ["kernels/inductor_private.py", "kernels/torch_private.py"]


def test_production_code_uses_no_mocks():
    assert [name for name, source in SOURCES.items() if "unittest" in source] == []
