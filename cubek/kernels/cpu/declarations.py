"""The declarations of a C template that its entry points reach, wherever they are written.

What is in doubt counts as reached: that costs a needless race, and the opposite a wrong winner.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cubek.kernels.cpu.preprocessor import Token, preprocess

_ENTRY_POINTS = {"launch", "note_fork", "make_function"}  # that Python calls
_KEYWORDS = {
    *("static", "const", "extern", "typedef", "struct", "union", "enum", "sizeof"),
    *("void", "char", "short", "int", "long", "float", "double", "signed", "unsigned"),
}
_DEPTHS = {"{": 1, "}": -1, "(": 1, ")": -1}

Declaration = tuple[Token, ...]


def _split(tokens: Sequence[Token]) -> Iterator[Declaration]:
    start, depth, in_function = 0, 0, False
    for index, (text, _) in enumerate(tokens):
        if text == "{" and not depth:
            in_function = tokens[index - 1].text == ")"
        depth += _DEPTHS.get(text, 0)
        if not depth and (text == ";" or (text == "}" and in_function)):
            yield tuple(tokens[start : index + 1])
            start = index + 1
    if rest := tuple(tokens[start:]):
        yield rest


def _head(declaration: Declaration) -> Declaration | None:
    """A function's definition without its body; None for any other declaration."""
    texts = [token.text for token in declaration]
    return declaration[: texts.index("{")] if texts[-1] == "}" else None


def _names(declaration: Declaration) -> set[str]:
    """What other code may know it by. With none, it always takes effect."""
    if (head := _head(declaration)) is not None:
        opened = [index for index, token in enumerate(head) if token.text == "("]
        # Any more brackets may be an attribute that runs it, and a macro may stand for anything.
        name = head[opened[0] - 1]
        is_plain = len(opened) == 1 and name.text not in name.context
        runs_unasked = any("constructor" in token.context for token in head)
        return {name.text} if is_plain and not runs_unasked else set()
    names, depth = set(), 0
    lists_names = any(token.text == "enum" for token in declaration)
    for text, _ in declaration:
        depth += (text == "{") - (text == "}")
        if text.isidentifier() and (lists_names or not depth):
            names.add(text)
    return set() if declaration[0].text == "#" else names - _KEYWORDS


def reached(template: Path, defines: Mapping[str, int], headers: Path) -> list[str]:
    """As text, sorted, with no trace of comments, layout, order or files."""
    declarations = list(_split(preprocess(template, defines, headers)))
    # Moving a function may call for a prototype, which says nothing that its definition does not.
    heads = set(map(_head, declarations))
    waiting = {each: _names(each) for each in declarations if each[:-1] not in heads}
    used, found = set(_ENTRY_POINTS), []
    while new := [
        each
        for each, names in waiting.items()
        if not names or names & used or "##" in used  # which pastes names together
    ]:
        for declaration in new:
            del waiting[declaration]
            words = [word for text, context in declaration for word in (text, *context)]
            used.update(words)
            found.append(" ".join(words))
    return sorted(found)
