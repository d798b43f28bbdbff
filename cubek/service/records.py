"""The service's way into its database."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import StrEnum

from sqlalchemy import Connection

from cubek.db.store import Store


class TaskState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    TUNED = "tuned"  # its result is stored, and is not yet in a version of the table
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED = (TaskState.QUEUED, TaskState.RUNNING)
NO_LEASE = {"lease": None, "worker_id": None, "expires_at": None}


class Records:
    def __init__(self, store: Store) -> None:
        self.store = store
        # Writers would otherwise find their turn by SQLite's sleeping and trying again.
        self._writer = threading.Lock()

    def reading(self) -> AbstractContextManager[Connection]:
        return self.store.database.transaction(write=False)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """No other writer runs meanwhile, in any process."""
        with self._writer, self.store.database.transaction(write=True) as connection:
            yield connection
