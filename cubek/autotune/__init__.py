"""Search, checking, timing, worker processes, sweep and verify. Only `search` is public."""

# Not on first use: the function must take its name after the folder has, whoever imports that.
from cubek.autotune.search.api import search

__all__ = ["search"]
