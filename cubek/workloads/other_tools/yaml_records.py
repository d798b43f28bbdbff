"""The records in a YAML document of hipBLASLt or rocBLAS, each with its line."""

from collections.abc import Iterator

import yaml

from cubek.core.errors import InputError
from cubek.workloads.reading import MAX_CSV_MIB, MAX_YAML_MIB, check_problem_count

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MAX_DEPTH = 16  # libyaml's composer recurses in C, where nothing checks the stack
_MAX_VALUES = 10**6  # with every alias written out
_TOO_LARGE = "the YAML is too deeply nested, or too large with its aliases and lists written out"

_Items = dict[str, yaml.Node]


def yaml_records(text: str) -> list[tuple[int, dict[str, str]]]:
    """Values stay as typed, since YAML's own rules would read a size of 010 as 8."""
    if len(text) > MAX_YAML_MIB * 2**20:
        raise InputError(f"YAML is read up to {MAX_YAML_MIB} MiB; split the file")
    records: list[tuple[int, dict[str, str]]] = []
    characters = MAX_CSV_MIB * 2**20  # left for the records, once lists are multiplied out
    try:
        _check_bounds(text)
        for document in yaml.compose_all(text, _LOADER):
            for line, items in _mappings(document, {}):
                for record in _combinations(items):
                    records.append((line, record))
                    check_problem_count(len(records))
                    if (characters := characters - len(str(record))) < 0:
                        raise InputError(_TOO_LARGE)
    except (yaml.YAMLError, RecursionError) as error:
        cause = getattr(error, "problem", None) or "a control character, or aliases too deep"
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1}" if mark and "\n" in text else ""
        raise InputError(f"not valid YAML ({cause}{place})") from None
    return records


def _check_bounds(text: str) -> None:
    total = 0
    anchored: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            anchored[event.anchor] = _MAX_VALUES  # until it ends: an alias inside it has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = total - start
        total += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > _MAX_DEPTH or total > _MAX_VALUES:
            raise InputError(_TOO_LARGE)


def _items(node: yaml.MappingNode) -> _Items:
    yaml.constructor.SafeConstructor().flatten_mapping(node)  # applies `<<`
    return {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}


def _mappings(node: yaml.Node, defaults: _Items) -> Iterator[tuple[int, _Items]]:
    """Those that name a function or a size. `Definitions` only holds parts of them."""
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        items = _items(node)
        if items.keys() & {"function", "rocblas_function", "M", "m"}:
            yield node.start_mark.line + 1, defaults | items
            return
        if isinstance(given := items.pop("Defaults", None), yaml.MappingNode):
            defaults = defaults | _items(given)
        children = [value for key, value in items.items() if key != "Definitions"]
    for child in children:
        yield from _mappings(child, defaults)


def _combinations(items: _Items) -> Iterator[dict[str, str]]:
    """Lazily, so that the caller's limits stop it."""
    if not items:
        yield {}
        return
    pairs, half = list(items.items()), len(items) // 2
    for left in _combinations(dict(pairs[:half])) if half else _choices(*pairs[0]):
        for right in _combinations(dict(pairs[half:]) if half else {}):
            yield left | right


def _choices(name: str, node: yaml.Node) -> Iterator[dict[str, str]]:
    """A list gives a record for each item, and a mapping inside a record adds its own keys."""
    if isinstance(node, yaml.MappingNode):
        yield from _combinations(_items(node))
    elif isinstance(node, yaml.ScalarNode) or not node.value:
        yield {name: node.value} if node.value and not node.tag.endswith(":null") else {}
    else:
        for item in node.value:
            yield from _choices(name, item)
