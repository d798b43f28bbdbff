"""Frozen dataclasses to and from JSON, checked against their annotations.

Pydantic would do this, but loading a table must need only the standard library.
"""

import hashlib
import json
import marshal
import math
import reprlib
from collections.abc import Callable
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Self, TypeVar, cast, get_args, get_origin, get_type_hints

from cubek.core.errors import InputError

T = TypeVar("T")
Json = dict[str, Any]
_Reader = Callable[[Any], Any]

# A field's metadata: it is written only if it says something, so other files stay as they were.
SPARSE = {"sparse": True}

_KEY_VERSION = 1
_MOST_SHARED = 4096
_LONGEST_SHARED_BYTES = 4096


def _key(field: Field[Any]) -> str:
    return field.name.removesuffix("_")  # `pass` is a keyword only in Python


def encode(value: Any) -> Any:
    """`value` as JSON data. A class with an `op` is tagged with it."""
    if is_dataclass(value):
        tag = {"op": value.op} if hasattr(value, "op") else {}
        return tag | {
            _key(field): encode(getattr(value, field.name))
            for field in fields(value)
            if getattr(value, field.name) or field.metadata != SPARSE
        }
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {name: encode(item) for name, item in sorted(value.items())}
    return value.value if isinstance(value, Enum) else value


def decode(kind: type[T], data: Any) -> T:
    """The `kind` that `data` encodes, or an InputError naming the field at fault."""
    return cast(T, _reader(cast(Any, kind))(data))


class Coded:
    """A dataclass that users turn into JSON and back."""

    __slots__ = ()

    def to_json(self) -> Json:
        return dict(encode(self))

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return decode(cls, data)


def canonical_key(value: Any) -> str:
    """Text that equal values share, in any process and release.

    Fields at their default are left out at every depth, so that a new one changes no stored key.
    """
    data = {"v": _KEY_VERSION} | _without_defaults(value)
    return json.dumps(data, sort_keys=True, separators=(",", ":"))


def _without_defaults(value: Any) -> Json:
    data: Json = {"op": value.op} if hasattr(value, "op") else {}
    for field in fields(value):
        if (item := getattr(value, field.name)) != field.default:
            data[_key(field)] = _without_defaults(item) if is_dataclass(item) else encode(item)
    return data


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest(value: Any) -> str:
    """A short name for `canonical_key(value)`."""
    return text_digest(canonical_key(value))


def _mismatch(wanted: str, data: Any) -> InputError:
    return InputError(f"expected {wanted}, found {reprlib.repr(data)}")


@cache
def _reader(kind: Any) -> _Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        read = _dataclass_reader(kind)
        return _sharing(read) if getattr(kind, "recurs", False) else read
    if origin is UnionType and NoneType in arguments:
        present = _reader(arguments[0])
        return lambda data: None if data is None else present(data)
    if hasattr(kind, "kinds"):
        return _tagged_reader(kind.kinds())
    if origin is tuple:
        as_list, item = _reader(list), _reader(arguments[0])
        return lambda data: tuple(map(item, as_list(data)))
    if origin is dict:
        as_dict, key, item = _reader(dict), _reader(arguments[0]), _reader(arguments[1])
        return lambda data: {key(name): item(value) for name, value in as_dict(data).items()}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return _enum_reader(kind)
    return _read_float if kind is float else _plain_reader(arguments or (kind,))


def _sharing(read: _Reader) -> _Reader:
    """A store holds the same few values many times over. Each is then decoded once."""
    known: dict[bytes, Any] = {}

    def read_once(data: Any) -> Any:
        try:
            key = marshal.dumps(data, 2)  # quick, and tells 1 from 1.0 and True
        except ValueError:
            return read(data)
        if (value := known.get(key)) is None:
            if len(known) >= _MOST_SHARED or len(key) > _LONGEST_SHARED_BYTES:
                known.clear()
            value = known[key] = read(data)
        return value

    return read_once


def _plain_reader(kinds: tuple[type, ...]) -> _Reader:
    def read(data: Any) -> Any:
        if type(data) not in kinds:
            raise _mismatch(" or ".join(kind.__name__ for kind in kinds), data)
        if type(data) is int and abs(data) >= 2**63:
            raise _mismatch("a number that fits 64 bits", data)
        return data

    return read


def _read_float(data: Any) -> float:
    if type(data) is float and math.isfinite(data):
        return data
    if type(data) is int and abs(data) < 2**63:
        return float(data)
    raise _mismatch("a finite number", data)


def _enum_reader(kind: type[Enum]) -> _Reader:
    def read(data: Any) -> Enum:
        try:
            return kind(data)
        except ValueError:
            raise _mismatch(" or ".join(member.value for member in kind), data) from None

    return read


def _tagged_reader(kinds: dict[str, Any]) -> _Reader:
    """The `op` says which kind it is. With none, it is the first."""
    readers = {op: _reader(kind) for op, kind in kinds.items()}
    usual = next(iter(kinds))

    def read(data: Any) -> Any:
        op = data.get("op", usual) if type(data) is dict else usual
        if type(op) is not str or op not in readers:
            raise _mismatch(f"op {' or '.join(map(repr, readers))}", op)
        return readers[op](data)

    return read


def _dataclass_reader(kind: Any) -> _Reader:
    hints = get_type_hints(kind)
    readers = {_key(field): (field.name, _reader(hints[field.name])) for field in fields(kind)}
    required = {
        field.name
        for field in fields(kind)
        if field.default is MISSING and field.default_factory is MISSING
    }
    op = None if "op" in readers else getattr(kind, "op", None)

    def read(data: Any) -> Any:
        if type(data) is not dict:
            raise _mismatch("an object", data)
        values = {}
        for name, item in data.items():
            if known := readers.get(name):
                attribute, read_field = known
                try:
                    values[attribute] = read_field(item)
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None
            elif name != "op" or op is None:
                raise InputError(f"unknown field {reprlib.repr(name)}")
            elif item != op:
                raise _mismatch(f"op {op!r}", item)
        if len(values) < len(readers) and (missing := required - values.keys()):
            raise InputError(f"missing field {min(missing)!r}")
        return kind(**values)

    return read
