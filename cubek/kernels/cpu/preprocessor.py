"""The tokens of a C template that one build keeps. It runs no compiler, as a server may have none.

Macros are not expanded. Each token carries the definitions that it stands for, which is enough to
tell whether two builds read the same program.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

# What the compiler or the system's headers may define. Both sides of a test of one are kept.
SYSTEM_MACRO = re.compile(r"_\w+|MADV_\w+")

_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_COMMENT = re.compile(rf"({_LITERAL})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TOKEN = re.compile(
    rf"{_LITERAL}|\.?\d(?:[eEpP][+-]|[\w.])*|\w+|<<=|>>=|\.\.\.|[-+*/%&|^<>=!]=|"
    r"->|\+\+|--|<<|>>|&&|\|\||##|\S"
)
_TAKES_ARGUMENTS = re.compile(r"(\s*#\s*define\s+\w+)\(")
# Loosest first. A condition with any other operator counts as one that cannot be decided here.
_OPERATORS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda x, y: bool(x or y)},
    {"&&": lambda x, y: bool(x and y)},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
)

Words = tuple[str, ...]


class Token(NamedTuple):
    text: str
    # The undecided conditions that it lies under, and the macros that it expands through.
    context: Words = ()


@dataclass
class _Conditional:
    """An `#if` that is open. None is what only the compiler can decide."""

    taken: bool | None = False  # an earlier branch
    holds: bool | None = False  # this branch
    words: Words = ()

    def enter(self, words: Words, value: bool | None) -> None:
        undecided = self.taken is None and value is not False
        self.holds = None if undecided else not self.taken and value
        self.taken = True if self.taken or value else None if value is None else self.taken
        self.words += words


@lru_cache(maxsize=64)
def _lines(text: str) -> list[Words]:
    bare = _COMMENT.sub(lambda found: found[1] or " ", text.replace("\\\n", ""))
    # The only space that means anything is the one that a macro with parameters lacks.
    marked = (_TAKES_ARGUMENTS.sub(r"\1 @(", line) for line in bare.splitlines())
    return [words for line in marked if (words := tuple(_TOKEN.findall(line)))]


class _Preprocessor:
    def __init__(self, defines: Mapping[str, int], headers: Path) -> None:
        self._headers = headers
        self._macros: dict[str, Words] = {name: (f"{value:d}",) for name, value in defines.items()}
        self._open: list[_Conditional] = []
        self._read_once: set[Path] = set()

    def tokens(self, file: Path) -> Iterator[Token]:
        for words in () if file in self._read_once else _lines(file.read_text(encoding="utf-8")):
            directive = words[1:] if words[0] == "#" else None
            if directive and self._branch(directive):
                continue
            if any(each.holds is False for each in self._open):
                continue
            guard = tuple(word for each in self._open if not each.holds for word in each.words)
            match directive:
                case ("include", name) if name.startswith('"'):
                    beside, shared = (at / name.strip('"') for at in (file.parent, self._headers))
                    yield from self.tokens(beside if beside.exists() else shared)
                case ("include", *_):
                    pass
                case ("pragma", "once"):
                    self._read_once.add(file)
                case ("define", name, *body):
                    other_side = self._macros.get(name, ()) if guard else ()
                    self._macros[name] = (*other_side, *guard, *body)
                case ("undef", name) if not guard:
                    self._macros.pop(name, None)
                case _:
                    line = words if directive is None else (*words, ";")
                    yield from (Token(word, guard + self._meaning(word)) for word in line)

    def _branch(self, directive: Words) -> bool:
        """Follow `#if` and its kin. Returns whether `directive` was one of them."""
        name, *rest = directive
        conditions = {
            **dict.fromkeys(("if", "elif"), rest),
            "ifdef": ["defined", *rest],
            "ifndef": ["!", "defined", *rest],
            "else": ["1"],
        }
        if name == "endif":
            self._open.pop()
        elif name in conditions:
            if name.startswith("if"):
                self._open.append(_Conditional())
            left = list(conditions[name])
            value = self._expression(left)
            spelt = ("#", *(each for word in directive for each in (word, *self._meaning(word))))
            self._open[-1].enter(spelt, None if left or value is None else bool(value))
        return name == "endif" or name in conditions

    def _meaning(self, word: str, inside: Words = ()) -> Words:
        if word not in self._macros or word in inside:
            return ()
        body = self._macros[word]
        nested = (each for part in body for each in self._meaning(part, (*inside, word)))
        return ("#", word, *body, *nested)

    def _expression(self, words: list[str], level: int = 0) -> int | None:
        """Takes what it understands off the front of `words`."""
        if level == len(_OPERATORS):
            return self._operand(words)
        value = self._expression(words, level + 1)
        while words and words[0] in _OPERATORS[level]:
            sign, sides = words.pop(0), (value, self._expression(words, level + 1))
            if sides[0] is not None and sides[1] is not None:
                value = _OPERATORS[level][sign](sides[0], sides[1])
            elif sign == "&&" and 0 in sides:
                value = 0
            else:
                value = 1 if sign == "||" and any(sides) else None
        return value

    def _operand(self, words: list[str]) -> int | None:
        word = words.pop(0) if words else ""
        if word == "!":
            return None if (value := self._operand(words)) is None else not value
        if word == "(":
            value = self._expression(words)
            return value if words and words.pop(0) == ")" else None
        if word == "defined":
            name = words[words[0] == "("]
            del words[: 3 if words[0] == "(" else 1]
            if name in self._macros:
                return None if "#" in self._macros[name] else 1
            return None if SYSTEM_MACRO.fullmatch(name) else 0
        if word.isidentifier() and word not in self._macros:
            return None if SYSTEM_MACRO.fullmatch(word) else 0
        spelt = " ".join(self._macros.get(word, (word,)))
        return int(spelt) if re.fullmatch("0|[1-9][0-9]*", spelt) else None


def preprocess(template: Path, defines: Mapping[str, int], headers: Path) -> list[Token]:
    return list(_Preprocessor(defines, headers).tokens(template))
