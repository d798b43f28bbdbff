"""What can go wrong with a store, whichever back end holds it."""

from cubek.core.errors import CubekError, InputError

ELSEWHERE = "name another with --db"
RESUME = "run the same command to resume"


class UnusableDatabaseError(InputError):
    pass


class AbsentStoreError(UnusableDatabaseError):
    pass


class StoreUnavailableError(CubekError):
    """Busy, full or out of reach: the same call may work later."""


def absent(name: str) -> AbsentStoreError:
    return AbsentStoreError(
        f"there is no database at {name}; run `cubek-tune sweep`, or {ELSEWHERE}"
    )


def damaged(name: str, cause: object) -> UnusableDatabaseError:
    return UnusableDatabaseError(
        f"{name} is damaged, or is not a cubek database ({cause}); "
        f"restore it, move it away, or {ELSEWHERE}"
    )
