"""Stored rows are found by these keys. A change here orphans them, so it needs a migration."""

from dataclasses import dataclass, replace

import pytest

from cubek import Blueprint, ConvProblem, MatmulProblem
from cubek.core.codec import canonical_key, digest
from cubek.core.mapping import CountPlan, CubeOrder, OrderKind, PlanKind
from cubek.core.tiling import Size, TilingScheme
from cubek.core.toolchain import Toolchain

BLUEPRINT = Blueprint(
    strategy="toy",
    tiling=TilingScheme(Size(16, 8, 16), Size(2, 4, 2), Size(2, 2, 1)),
    order=CubeOrder(OrderKind.SWIZZLE_ROW, 8),
    split_k=2,
    knobs={"b": 1, "a": "x"},
)
CONV = ConvProblem(
    (8, 64, 56, 56),
    (128, 64, 3, 3),
    "fp16",
    stride=2,
    padding=1,
    layout="channels_last",
    pass_="data_grad",
)
TOOLCHAIN = Toolchain(source="abc", compiler="cc 1", torch="2.11", timing="wall")


@pytest.mark.parametrize(
    ("value", "key", "short"),
    [
        (
            MatmulProblem(64, 4096, 1024, "bf16", b_layout="col"),
            '{"b_layout":"col","dtype":"bf16","k":1024,"m":64,"n":4096,"op":"matmul",'
            '"out_dtype":"bf16","v":1}',
            "f7ddda18d2f1e2d5",
        ),
        (
            CONV,
            '{"dilation":[1,1],"dtype":"fp16","extra_padding":[0,0],"input":[8,64,56,56],'
            '"layout":"channels_last","op":"conv","padding":[1,1],"pass":"data_grad",'
            '"stride":[2,2],"v":1,"weight":[128,64,3,3]}',
            "f5b935b5f2449b14",
        ),
        (
            BLUEPRINT,
            '{"knobs":{"a":"x","b":1},"op":"matmul","order":{"kind":"swizzle_row","width":8},'
            '"split_k":2,"strategy":"toy","tiling":{'
            '"partition":{"k":2,"m":2,"n":4},"stage":{"k":1,"m":2,"n":2},'
            '"tile":{"k":16,"m":16,"n":8}},"v":1}',
            "c71728f610ffbb55",
        ),
        (
            TOOLCHAIN,
            '{"compiler":"cc 1","source":"abc","timing":"wall","torch":"2.11","v":1}',
            "79c128dab9a8068e",
        ),
    ],
    ids=["matmul", "conv", "blueprint", "toolchain"],
)
def test_keys_are_pinned(value, key, short):
    assert canonical_key(value) == key
    assert digest(value) == short


def test_equal_values_share_a_key_however_they_were_written():
    assert digest(replace(BLUEPRINT, knobs={"a": "x", "b": 1})) == digest(BLUEPRINT)
    whole, real = (CountPlan(PlanKind.SM_FIRST, slack) for slack in (1, 1.0))
    assert digest(whole) == digest(real)


def test_a_new_field_at_its_default_changes_no_key():
    @dataclass(frozen=True, kw_only=True)
    class Later(Toolchain):
        linker: str = "any"

    assert digest(Later(**vars(TOOLCHAIN))) == digest(TOOLCHAIN)
    assert digest(Later(**vars(TOOLCHAIN), linker="gold")) != digest(TOOLCHAIN)


def test_a_new_nested_field_at_its_default_changes_no_key():
    @dataclass(frozen=True)
    class Later(CubeOrder):
        mirrored: bool = False

    assert digest(replace(BLUEPRINT, order=Later(**vars(BLUEPRINT.order)))) == digest(BLUEPRINT)


def test_a_toolchain_says_what_changed():
    assert TOOLCHAIN.changes(TOOLCHAIN) == []
    assert TOOLCHAIN.changes(replace(TOOLCHAIN, torch="2.12", timing="graph")) == [
        "torch 2.11 is now 2.12",
        "timing wall is now graph",
    ]
