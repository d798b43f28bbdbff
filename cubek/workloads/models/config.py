"""The JSON files of a model's folder."""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from cubek.core.errors import InputError

USE_CAPTURE = "record its shapes with `cubek-tune capture`"

# transformers makes lists of these lengths before any guard of ours could stop it.
_MOST = {
    r"(?<!per_)layers?|depths?|blocks|iters|loops": 1024,
    r"(num|n)_\w*(experts|heads?|labels|groups)": 2**17,
}
# These may name a kernel on the Hub, which transformers would fetch and run.
_IMPLEMENTATION = re.compile(r"(attn|experts)_implementation")


def parse_json(text: str | bytes) -> dict[str, Any]:
    try:
        values = json.loads(text, object_hook=_checked)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.lineno == 2:
            raise InputError(f"an unknown kind of log, in JSON lines; {USE_CAPTURE}") from None
        raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
    except InputError:
        raise
    except (ValueError, RecursionError):
        raise InputError("a value is too long, too deeply nested or not text; remove it") from None
    return values if isinstance(values, dict) else {}


def _checked(values: dict[str, Any]) -> Any:
    if values.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # as transformers saves them
        return float(values["__float__"])
    for key, value in values.items():
        counts = value if isinstance(value, list) else [value]
        largest = max((count for count in counts if isinstance(count, int)), default=0)
        for ending, most in _MOST.items():
            if largest > most and re.search(f"(^|_)({ending})$", key[-100:]):
                raise InputError(
                    f"{reprlib.repr(key)} is too large: the most is {most:,}; check the value"
                )
    return {key: value for key, value in values.items() if not _IMPLEMENTATION.search(key)}


def section(values: dict[str, Any], *names: str) -> dict[str, Any]:
    """The first of `names` that holds a table with something in it."""
    return next((v for name in names if isinstance(v := values.get(name), dict) and v), {})


def text_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`config`, then those of the language model inside it."""
    while config:
        yield config
        config = section(config, "thinker_config", "text_config", "llm_config", "language_config")
