"""What stands once a problem has been raced again. `verify` asks too, as a table has no store."""

from collections.abc import Container
from dataclasses import replace

from cubek.core.blueprint import Blueprint
from cubek.core.result import Result


def standing(earlier: Result, raced: Result, failed: Container[Blueprint]) -> Result:
    """`raced`, unless it is contended and would hand a sound result over to the vendor.

    Flags and failures owe nothing to the times, so they hold either way.
    """
    kept = without(earlier, failed)
    if not raced.contended or earlier.contended or kept.toolchain != kept.toolchain_in(raced):
        return raced
    if kept.toolchain != raced.toolchain and not kept.finalists:
        return raced  # what failed was other code
    return replace(kept, no_vendor=raced.no_vendor, allow_atomics=raced.allow_atomics)


def without(result: Result, failed: Container[Blueprint]) -> Result:
    kept = result.keeping(each for each in result.finalists if each.blueprint not in failed)
    # A merge prefers the renewed copy.
    return result if kept == result else replace(kept, renewals=result.renewals + 1)
