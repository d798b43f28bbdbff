"""Refusing TOML that would cost its parser time or memory out of proportion to its size."""

import itertools
import re

from cubek.core.errors import InputError
from cubek.workloads.limits import MAX_PROBLEMS, check_problem_count

_MAX_DEPTH = 8  # a sweep file needs 3
_MAX_KEYS = 1000  # distinct ones; the parser keeps a kilobyte for each, and a sweep file has 40
_MAX_ITEMS = 25 * MAX_PROBLEMS  # of all arrays; a 3-D convolution has 22

# Each kind of string may be left open, so that none is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
# The parser's memory is quadratic in the parts of a key, and a hundred times a number's length.
_LONG = re.compile(r"(?:\.[ \t]*+[\w-]++[ \t]*+){3}|(?<![\w-])[\w-]{500}")
_KEY = re.compile(r"(?m)^[ \t]*+\[.*|(?:^|(?<=[{,]))[^=\n{,]*+=")
_TOO_DEEP = "a key or a value is too long or too deeply nested; remove it"


def check_bounds(text: str) -> None:
    check_problem_count(len(re.findall(r"(?m)^[ \t]*\[\[", text)))
    # A string may be a key, so each becomes a word of its own.
    bare = _STRING_OR_COMMENT.sub(lambda s: "" if s[0][0] == "#" else f"s{hash(s[0])}", text)
    if _LONG.search(bare):
        raise InputError(_TOO_DEEP)
    if bare.count(",") > _MAX_ITEMS or bare.count("[") > _MAX_ITEMS // 2:
        raise InputError("too many values for one file; list fewer, or split the file")
    steps = (1 if mark in "[{" else -1 for mark in re.sub(r"[^][{}]+", "", bare))
    if any(depth > _MAX_DEPTH for depth in itertools.accumulate(steps)):
        raise InputError(_TOO_DEEP)
    keys, tables = set(), bare.count("{")
    for key in _KEY.finditer(bare):
        keys.add(key[0].strip())
        tables += "." in key[0]
        if len(keys) > _MAX_KEYS:
            raise InputError(f"over {_MAX_KEYS:,} different keys, so not a sweep file")
    check_problem_count(tables)
