"""Search, checking, timing, worker processes and the sweep. Only `search` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cubek.autotune.searching.api import search

__all__ = ["search"]


def __getattr__(name: str) -> Any:
    """Worker processes import this package, and should not wait for numpy."""
    if name != "search":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cubek.autotune.searching.api import search

    return search
