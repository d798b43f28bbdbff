"""Checking the arguments of `use` and `refresh` that concern a service."""

import math
import reprlib

from cubek.core.errors import InputError
from cubek.runtime.sources.service.client import is_service


def _bad(name: str, value: object, wanted: str) -> InputError:
    return InputError(f"{name} is {reprlib.repr(value)}; give {wanted}")


def _is_version(value: object) -> bool:
    return type(value) is int and 0 < value < 2**63


def _seconds(value: object) -> float:
    """NaN, which fails every comparison, for what is no number."""
    return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan


def check_use(source: object, version: object, report_misses: object, poll_s: object) -> None:
    given = {"version": version, "report_misses": report_misses or None, "poll_s": poll_s}
    for name, value in given.items():
        if value is not None and not is_service(source):
            raise InputError(f"{name} is for a service, whose URL starts with http:// or https://")
    if not (version is None or _is_version(version)):
        raise _bad("version", version, "a whole number from 1")
    if not isinstance(report_misses, bool):
        raise _bad("report_misses", report_misses, "True or False")
    if not (poll_s is None or _seconds(poll_s) > 0):
        raise _bad("poll_s", poll_s, "a number of seconds above 0")


def check_refresh(version: object, wait_s: object) -> None:
    is_latest = isinstance(version, str) and version == "latest"
    if not (version is None or is_latest or _is_version(version)):
        raise _bad("version", version, "an int from 1, or 'latest'")
    if not (wait_s is None or _seconds(wait_s) >= 0):
        raise _bad("wait_s", wait_s, "a number of seconds")
