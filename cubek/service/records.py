"""The service's way into its database."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, TypeVar

from pydantic import BaseModel
from sqlalchemy import Connection, Executable

from cubek.db.store import Store

Model = TypeVar("Model", bound=BaseModel)


class TaskState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    TUNED = "tuned"  # its result is stored, and is not yet in a version of the table
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


def same_subject(one: Any, other: Any) -> Any:
    return (one.device_id == other.device_id) & (one.problem_key == other.problem_key)


class Records:
    def __init__(self, store: Store) -> None:
        self.store = store
        # Writers would otherwise find their turn by SQLite's sleeping and trying again.
        self._writer = threading.Lock()

    def rows(self, query: Executable) -> Sequence[Any]:
        with self.store.database.transaction(write=False) as connection:
            return connection.execute(query).all()

    def read(self, model: type[Model], query: Executable) -> list[Model]:
        return [model.model_validate(row, from_attributes=True) for row in self.rows(query)]

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """No other writer runs meanwhile, in any process."""
        with self._writer, self.store.database.transaction(write=True) as connection:
            yield connection

    def write(self, *statements: Executable) -> None:
        with self.writing() as connection:
            for statement in statements:
                connection.execute(statement)
