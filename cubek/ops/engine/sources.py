"""From the models and logs that a user names to the layers to tune, one for each file."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cubek.core.errors import InputError
from cubek.ops.engine.logs import SIGN, Given, names_in, problem_named
from cubek.ops.engine.models import Model
from cubek.ops.engine.names import Name
from cubek.ops.engine.problem import ENGINES, EngineProblem
from cubek.workloads.reading import MAX_LOG_MIB, Reading, located, without_colour

_CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Layers:
    problems: list[EngineProblem]  # at one token
    logged: list[Name]


def _path_of(source: str) -> Path:
    if (path := Path(source)).is_dir():
        return path / _CONFIG
    if path.exists() or not _HUB_ID.fullmatch(source):
        return path
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(source, _CONFIG), str):
            return Path(cached)
    raise InputError(
        "no such file, nor a model in Hugging Face's cache; check the path, or first run "
        f"`hf download {source} --include '*.json'`"
    )


def _text_of(path: Path) -> str:
    try:
        # A log also holds a program's own output, which may be any bytes.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_LOG_MIB * 2**20 + 1)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from None
    if len(text) > MAX_LOG_MIB * 2**20:
        raise InputError(f"larger than {MAX_LOG_MIB} MiB; shorten it with `grep 'Using default'`")
    return text


def read_layers(
    engine: str, sources: Sequence[str], tp: int | None, given: Given, note: Callable[[str], None]
) -> Layers:
    """Beside a log, a model only says what the lines do not, unless `tp` is given."""
    models, logs, readings = [], [], []
    for source in sources:
        readings.append(reading := Reading(source, tp=tp or 1))
        with located(source):
            text = _text_of(path := _path_of(source))
            if SIGN.search(without_colour(text)):
                logs.append((reading, names_in(text, engine, reading)))
            elif path.suffix.lower() == ".json" or '"model_type"' in text:
                models.append(Model.read(text, path.parent, reading))
            else:
                raise InputError(
                    "neither a model's config.json, nor a log with a line that says `Using default "
                    "MoE config` or the like; give one of those"
                )
    if tp and not models:
        raise InputError("--tp applies to a model, and a log's sizes are one rank's; remove it")
    if (given.hidden or given.top_k) and not logs:
        raise InputError("--hidden and --top-k apply to a log, and none is named; remove them")
    problems: list[EngineProblem] = []
    for model in models if tp or not logs else ():
        with located(model.reading.name):
            problems += (replace(x, dtype=given.dtype or x.dtype) for x in model.problems(engine))
    for reading, names in logs:
        with located(reading.name):
            problems += (problem_named(name, engine, models, given, reading) for name in names)
    for reading in readings:
        for remark in reading.remarks():
            note(f"{reading.name}: {remark}")
    if not problems:
        raise InputError(
            f"nothing here runs on {ENGINES[engine]}'s MoE kernel or its dense block-fp8 kernel; "
            "name a model with experts or with block-fp8 weights"
        )
    return Layers(_one_for_each_file(problems), [name for _, names in logs for name in names])


def _one_for_each_file(problems: Sequence[EngineProblem]) -> list[EngineProblem]:
    by_name: dict[Name, EngineProblem] = {}
    for problem in problems:
        first = by_name.setdefault(Name.of(problem, ""), problem)
        if (first.k, first.top_k) != (problem.k, problem.top_k):
            raise InputError(
                f"the engine reads one file for both `{first.caption}` and `{problem.caption}`; "
                "tune each into a folder of its own"
            )
    return list(by_name.values())
