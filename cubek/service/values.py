"""Core values as fields of requests. `codec` reads them, as it does in a table."""

import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import Field, GetPydanticSchema
from pydantic_core import core_schema

from cubek.core.blueprint import Blueprint
from cubek.core.codec import Json, decode, encode
from cubek.core.errors import InputError
from cubek.core.hardware import Hardware, Origin
from cubek.core.problem import GemmProblem
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial

NAME = r"[A-Za-z0-9_.+-]{1,128}"
# No database stores the first, and no encoding has the others.
UNSTORABLE = re.compile("[\0\ud800-\udfff]")

_PLAIN = {int: "integer", float: "number", str: "string", bool: "boolean", NoneType: "null"}
_LEAST_US, _MOST_US = 1e-4, 1e12  # ratios of these stay finite


def _schema(kind: Any) -> Json:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        hints, named = get_type_hints(kind), {f.name.removesuffix("_"): f for f in fields(kind)}
        tag = {"op": {"const": kind.op}} if hasattr(kind, "op") else {}
        needed = [n for n, f in named.items() if f.default is f.default_factory is MISSING]
        return {
            "type": "object",
            "properties": tag | {name: _schema(hints[f.name]) for name, f in named.items()},
            "required": needed,
            "additionalProperties": False,
        }
    if hasattr(kind, "kinds"):
        origin, arguments = UnionType, tuple(kind.kinds().values())
    if origin is UnionType:
        return {"anyOf": [_schema(each) for each in arguments]}
    if origin is tuple:
        return {"type": "array", "items": _schema(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1])}
    if issubclass(kind, Enum):
        return {"enum": [member.value for member in kind]}
    return {"type": _PLAIN[kind]}


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        data = [*data, *data.values()]
    if isinstance(data, list):
        for item in data:
            yield from _texts(item)
    elif isinstance(data, str):
        yield data


def _require_names(data: Any) -> None:
    """For text that a planner reads: it can hold no code, quote or path."""
    for text in _texts(data):
        if not re.fullmatch(NAME, text):
            raise InputError(f"{reprlib.repr(text)} is not a name; use letters, digits and _.+-")


def _require_storable(value: object) -> None:
    if any(map(UNSTORABLE.search, _texts(encode(value)))):
        raise InputError("text must be Unicode, with no NUL")


def _check_blueprint(blueprint: Blueprint) -> None:
    _require_names([blueprint.strategy, blueprint.knobs, *blueprint.requires.features])


def _check_times(*times_us: float) -> None:
    if not all(_LEAST_US <= each <= _MOST_US for each in times_us):
        raise InputError(f"times must be from {_LEAST_US:g} to {_MOST_US:g} us")


def _check_hardware(hardware: Hardware) -> None:
    _require_storable(hardware)
    _require_names([hardware.id, hardware.arch, *hardware.features])
    if hardware.origin == Origin.CATALOGUE:
        raise InputError("a catalogue entry can run nothing")
    rates = (hardware.memory_gb_per_s, hardware.vector_tflops, hardware.matrix_tflops or 1)
    if not all(1e-6 <= rate <= 1e9 for rate in rates):
        raise InputError("a device's rates must be from 1e-6 to 1e9")


def _check_trial(trial: Trial) -> None:
    _require_storable(trial)
    _check_blueprint(trial.blueprint)
    if trial.state == State.OK and not 0 < len(trial.samples_us) == len(trial.vendor_samples_us):
        raise InputError("an ok trial has samples, each with one of the vendor's")
    _check_times(*trial.samples_us, *trial.vendor_samples_us)


def _check_result(result: Result) -> None:
    _require_storable(result)
    for finalist in result.finalists:
        _check_blueprint(finalist.blueprint)
    for finding in result.findings:
        _check_blueprint(finding.blueprint)
    for timing in (result.vendor, *(finalist.timing for finalist in result.finalists)):
        _check_times(timing.time_us, timing.cost_us(False))


def _coded(kind: Any, check: Callable[[Any], None] = lambda value: None) -> GetPydanticSchema:
    def read(data: Any) -> Any:
        if is_dataclass(data):  # made by this process, not sent
            return data
        check(value := decode(kind, data))
        return value

    write = core_schema.plain_serializer_function_ser_schema(encode)
    schema = core_schema.no_info_plain_validator_function(read, serialization=write)
    return GetPydanticSchema(lambda *_: schema, lambda *_: _schema(kind))


_EXAMPLE = {"op": "matmul", "m": 64, "n": 4096, "k": 4096, "dtype": "bf16"}

# A user's kernel is not among these: tuning it would run its code.
ProblemValue = Annotated[GemmProblem, _coded(GemmProblem), Field(examples=[_EXAMPLE])]
BlueprintValue = Annotated[Blueprint, _coded(Blueprint)]
HardwareValue = Annotated[Hardware, _coded(Hardware, _check_hardware)]
ToolchainValue = Annotated[Toolchain, _coded(Toolchain, _require_storable)]
TrialValue = Annotated[Trial, _coded(Trial, _check_trial)]
ResultValue = Annotated[Result, _coded(Result, _check_result)]
