"""An operation gets sweep files, CSV, flags and a command of `cubek-run` from its spelling."""

import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import ClassVar

import pytest

from cubek import InputError, MatmulProblem
from cubek.cli import app
from cubek.cli.problem_options import field_options, typed_problems, typed_works
from cubek.core import operation
from cubek.ops.user.problem import KernelProblem
from cubek.workloads import csv_header, spelling
from cubek.workloads.spelling import DTYPE, Field, Spelling
from cubek.workloads.whole_numbers import parse_whole_number
from cubek.workloads.work import Work


@dataclass(frozen=True)
class PoolProblem(KernelProblem):
    op: ClassVar[str] = "pool"


class Pool(Spelling):
    op, noun, metavar, forms = "pool", "a pool", "SPEC", (("width", "depth"),)
    fields = (
        Field("width", parse_whole_number, takes_list=True, columns=("breadth",)),
        Field("depth", parse_whole_number),
        Field("tiles", option="blue or green."),
        replace(DTYPE, option="fp16."),
    )
    example: ClassVar = {"width": 1, "depth": 1}

    def problem(self, values):
        return pool(**values)


def pool(width, depth, tiles="blue", dtype="fp16"):
    return PoolProblem("pool", ("width", "depth"), (width, depth), (tiles, dtype))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(operation._FOLDERS, "pool", "pool")
    monkeypatch.setitem(sys.modules, "cubek.ops.pool.spelling", SimpleNamespace(SPELLING=Pool()))
    monkeypatch.setattr(spelling, "OPS", (*operation.OPS, "pool"))
    csv_header._fields.cache_clear()
    yield
    operation.part.cache_clear()
    csv_header._fields.cache_clear()


def test_it_has_entries_and_defaults(read_any):
    works, _ = read_any('tiles = "green"\n[[pool]]\nwidth = [2, 3]\ndepth = 4\ncalls = 5')
    assert works == [Work(pool(2, 4, "green"), 5), Work(pool(3, 4, "green"), 5)]
    with pytest.raises(InputError, match="tiles does not apply to a matmul"):
        read_any('tiles = "green"\n[[matmul]]\nshape = "1x2x3"')


def test_it_has_columns_beside_the_others(read_any):
    works, _ = read_any("m;n;k;Breadth;depth\n1;2;3;;\n;;;4 096;2", dtype="bf16")
    assert works == [Work(MatmulProblem(1, 2, 3, "bf16")), Work(pool(4096, 2, dtype="bf16"))]


def test_it_has_flags():
    @app.with_groups(typed=typed_problems(many=True), options=field_options())
    def command(typed: object, options: object):
        return typed_works(*typed[0], options)

    cli = app.new_app("")
    cli.command("list")(command)
    words = ["list", "--pool", "width=2,depth=3", "--tiles", "green"]
    assert cli(words, standalone_mode=False) == [Work(pool(2, 3, "green"))]
