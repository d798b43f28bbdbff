"""Which edits to a C template change what a build of it reaches."""

import re
import shutil
import subprocess

import pytest

from cubek.kernels.cpu.compiler import HEADERS, find_compiler
from cubek.kernels.cpu.declarations import reached
from cubek.kernels.cpu.preprocessor import SYSTEM_MACRO, preprocess

PACKAGE = HEADERS.parents[1]
GEMM = {"LANES": 8, "MR": 6, "NR": 16, "DOT": 0, "FUSED": 0}
DEPTHWISE = {"LANES": 16, "MR": 4, "NR": 16, "ACROSS_CHANNELS": 1, "FUSED": 0}
BUILDS = {
    "gemm": ("ops/matmul/cpu.c", GEMM),
    "fused": ("ops/matmul/cpu.c", GEMM | {"FUSED": 1}),
    "conv": ("ops/conv/cpu/conv.c", GEMM),
    "dot": ("ops/matmul/cpu.c", GEMM | {"DOT": 1, "LANES": 4, "NR": 4}),
    "depthwise": ("ops/conv/cpu/depthwise.c", DEPTHWISE),
    "planes": ("ops/conv/cpu/depthwise.c", DEPTHWISE | {"ACROSS_CHANNELS": 0, "NR": 1}),
}


def programs(folder):
    headers = folder / "kernels/cpu"
    return {
        name: reached(folder / file, defines, headers) for name, (file, defines) in BUILDS.items()
    }


@pytest.fixture(scope="module")
def shipped():
    return programs(PACKAGE)


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("depthwise.c", "return step == 1 &&", "return step < 2 &&", {"depthwise", "planes"}),
        ("depthwise.c", "#define UNIT 1", "#define UNIT 2", {"planes"}),
        ("gather.h", "MAX_ROW_TAPS 32", "MAX_ROW_TAPS 16", {"conv"}),
        ("element.h", "typedef float element", "typedef double element", set(BUILDS)),
        ("epilogue.h", "0.35f", "0.36f", {"fused"}),
        ("tiles.h", "COLS_AHEAD (4", "COLS_AHEAD (2", {"gemm", "fused", "conv"}),
        ("vector.h", "loadups512_mask(from,", "loadups512_mask(0,", {"depthwise", "planes"}),
        ("team.h", "schedule(static)", "schedule(dynamic)", set(BUILDS)),
        ("team.h", "pthread_atfork(0, 0,", "pthread_atfork(0, note_fork,", set(BUILDS)),
        ("team.h", "2 << 20", "4 << 20", {"gemm", "fused", "conv", "dot"}),
        ("vector.h", "//", "// Reworded.\n\n/* And\nmore. */ //", set()),
    ],
)
def test_an_edit_reaches_exactly_the_builds_that_use_it(shipped, tmp_path, file, old, new, stale):
    folder = shutil.copytree(PACKAGE, tmp_path / "cubek", ignore=shutil.ignore_patterns("*.py*"))
    (edited,) = folder.rglob(file)
    text = edited.read_text()
    assert old in text
    edited.write_text(text.replace(old, new))
    assert {name for name, now in programs(folder).items() if now != shipped[name]} == stale


PROGRAM = """
#define TWICE(x) (2 * (x))
#define SCALE TWICE(WIDTH)
enum mode { SLOW, FAST };
static const int table[] = {1, 2};
static int first(int x) { return x + table[FAST]; }
static int second(int x) { return x * SCALE; }
int launch(int x) {
#if WIDTH == 4 && !defined(NARROW)
    x += 1;
#elif defined(__wide__)
    x += 2;
#else
    x += 3;
#endif
    return first(second(x)) + sizeof "a // b";
}
"""
FIRST = "static int first(int x) { return x + table[FAST]; }\n"


def read(folder, text, width=4):
    (folder / "main.c").write_text(text)
    return reached(folder / "main.c", {"WIDTH": width}, folder)


@pytest.mark.parametrize(
    "edited",
    [
        PROGRAM.replace(" { ", "\n{\n\t").replace("x + ", "x+\\\n"),
        PROGRAM.replace(FIRST, "static int first(int x);\n") + FIRST,
        PROGRAM.replace(FIRST, '#include "moved.h"\n#include "moved.h"\n'),
        PROGRAM + "#define NEW 1\nstruct new { int x; };\nint other(void) { return first(NEW); }",
        PROGRAM.replace("    return first", "#if NEW_OPERATION\nx = 0;\n#endif\nreturn first"),
        PROGRAM.replace("x += 2", "x += 5").replace("x += 3", "x += 6"),
    ],
    ids=["layout", "order", "file", "new code", "new branch", "other branches"],
)
def test_what_leaves_the_program_as_it_was(tmp_path, edited):
    (tmp_path / "moved.h").write_text(f"#pragma once\n{FIRST}")
    assert edited != PROGRAM
    assert read(tmp_path, edited) == read(tmp_path, PROGRAM)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(2 * (x))", "(3 * (x))"),
        ("TWICE(x) (", "TWICE (x) ("),
        ("SLOW, FAST", "FAST, SLOW"),
        ("{1, 2}", "{1, 3}"),
        ("a // b", "a // bc"),
        ("x += 2", "x += 5"),  # only the compiler knows which of these two it takes
        ("x += 3", "x += 5"),
        ("defined(__wide__)", "!defined(__wide__)"),
        ("WIDTH == 4 &&", "WIDTH % 4 == 0 &&"),
        ("enum mode", "#pragma GCC optimize(3)\nenum mode"),
        ("enum mode", "__attribute__((constructor)) static void start(void) {}\nenum mode"),
    ],
)
def test_what_changes_it(tmp_path, old, new):
    assert read(tmp_path, PROGRAM.replace(old, new), 8) != read(tmp_path, PROGRAM, 8)


@pytest.mark.parametrize("build", BUILDS)
def test_nothing_that_a_real_compiler_keeps_is_dropped(shipped, build):
    file, defines = BUILDS[build]
    flags = [f"-D{name}={value}" for name, value in defines.items()]
    command = [*find_compiler().command, *flags, "-std=gnu11", f"-I{HEADERS}", "-E", PACKAGE / file]
    ours, kept = False, set()
    for line in subprocess.check_output(command, text=True).splitlines():
        if marker := re.match(r'# \d+ "(.*)"', line):
            ours = marker[1].startswith(str(PACKAGE))
        elif ours:
            kept.update(re.findall(r"\b[a-z]\w*", line))
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.[ch]"))
    tokens = preprocess(PACKAGE / file, defines, HEADERS)
    seen = set(re.findall(r"\w+", " ".join(w for t in tokens for w in (t.text, *t.context))))
    assert len(kept) > 100
    assert kept & set(re.findall(r"\w+", sources)) <= seen | {"pragma"}

    tested = re.findall(r"\w+", " ".join(re.findall(r"^#\s*(?:el)?if.*", sources, re.MULTILINE)))
    defined = re.findall(r"#define (\w+)", subprocess.check_output([*command, "-dM"], text=True))
    systems = set(tested) & set(defined) - {*defines, *re.findall(r"#define (\w+)", sources)}
    assert all(map(SYSTEM_MACRO.fullmatch, systems))
