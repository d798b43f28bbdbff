"""The service's jobs, workers, misses and table versions."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_OPTIONAL = ("worker_id", "lease", "expires_at", "until_version")
_INDEXES = (
    ("results", "device_id", "problem_key", "measured_at"),
    ("jobs", "created_at"),
    ("tasks", "problem_key"),
    ("tasks", "state"),
    ("tasks", "lease"),
    ("job_tasks", "task_id"),
    ("misses", "device_id", "queued", "calls"),
    ("misses", "calls"),
    ("table_entries", "device_id", "problem_key", "until_version", "measured_at"),
)


def _create(table: str, key: str, parents: dict[str, str], /, **columns: Any) -> None:
    op.create_table(
        table,
        *(
            sa.Column(name, kind, nullable=name in _OPTIONAL, autoincrement=name == "id" and "auto")
            for name, kind in columns.items()
        ),
        sa.PrimaryKeyConstraint(*key.split(), name=f"pk_{table}"),
        *(
            sa.ForeignKeyConstraint([name], [f"{parent}.id"], name=f"fk_{table}_{name}")
            for name, parent in parents.items()
        ),
    )


def upgrade() -> None:
    text, whole, real, flag = sa.String, sa.Integer, sa.Double, sa.Boolean
    subject = {"device_id": text, "problem_key": text}
    _create("jobs", "id", {}, id=text, created_at=real, trials=whole, origin=text, cancelled=flag)
    _create(
        "tasks", "id", {}, id=whole, **subject, problem=sa.JSON, trials=whole, state=text,
        failures=whole, error=text, progress=real, new_trials=whole, worker_id=text, lease=text,
        expires_at=real,
    )  # fmt: skip
    _create(
        "job_tasks", "job_id task_id", {"job_id": "jobs", "task_id": "tasks"},
        job_id=text, task_id=whole, label=text,
    )  # fmt: skip
    _create(
        "workers", "id", {"device_id": "devices"},
        id=text, name=text, device_id=text, toolchain=sa.JSON, seen_at=real,
    )  # fmt: skip
    _create(
        "misses", "device_id problem_key", {},
        **subject, problem=sa.JSON, calls=sa.BigInteger, queued=flag, seen_at=real,
    )  # fmt: skip
    _create(
        "table_versions", "version", {}, version=whole, tag=text, created_at=real,
        devices=sa.JSON, entries=whole, changed=whole, held=flag,
    )  # fmt: skip
    _create(
        "table_entries", "id", {},
        id=whole, **subject, measured_at=real, since_version=whole, until_version=whole, text=text,
    )  # fmt: skip
    _create(
        "table_citations", "section name", {},
        section=text, name=text, since_version=whole, value=sa.JSON,
    )  # fmt: skip
    for table, *columns in _INDEXES:
        op.create_index(f"ix_{table}_{columns[0]}", table, columns)
