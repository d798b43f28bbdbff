"""The store's tables. A change here needs a migration, and a new `REVISION`."""

from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, MetaData, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from cubek.core.codec import Json

REVISION = "0004"


class Base(DeclarativeBase):
    # SQLite can alter only a constraint that has a name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {Json: JSON, list[float]: JSON}


class DeviceRow(Base):
    __tablename__ = "devices"

    id: Mapped[str] = mapped_column(primary_key=True)
    hardware: Mapped[Json]


class Measured:
    """What every measurement belongs to. A key is the digest of the value beside it."""

    id: Mapped[int] = mapped_column(primary_key=True)
    device_id: Mapped[str] = mapped_column(ForeignKey("devices.id"))
    problem_key: Mapped[str]
    toolchain_key: Mapped[str]
    measured_at: Mapped[float]  # seconds since 1970


class TrialRow(Measured, Base):
    __tablename__ = "trials"
    __table_args__ = (
        UniqueConstraint("device_id", "problem_key", "toolchain_key", "blueprint_key"),
    )

    blueprint_key: Mapped[str]
    problem: Mapped[Json]
    toolchain: Mapped[Json]
    blueprint: Mapped[Json]
    state: Mapped[str]
    detail: Mapped[str]
    samples_us: Mapped[list[float]]
    vendor_samples_us: Mapped[list[float]]
    error: Mapped[float | None]
    contended: Mapped[bool]
    fingerprint: Mapped[str] = mapped_column(server_default="")


class ResultRow(Measured, Base):
    __tablename__ = "results"
    __table_args__ = (
        UniqueConstraint("device_id", "problem_key", "toolchain_key"),
        # A service finds new results by this, without reading the rows.
        Index(None, "device_id", "problem_key", "measured_at"),
    )

    result: Mapped[Json]


class UsageRow(Base):
    __tablename__ = "workloads"

    name_key: Mapped[str] = mapped_column(primary_key=True)
    usage: Mapped[Json]


# The rest belong to the service.


class JobRow(Base):
    __tablename__ = "jobs"

    id: Mapped[str] = mapped_column(primary_key=True)
    created_at: Mapped[float] = mapped_column(index=True)
    trials: Mapped[int]
    origin: Mapped[str]
    cancelled: Mapped[bool]


class TaskRow(Base):
    """One problem on one device model. Jobs that ask for the same share it."""

    __tablename__ = "tasks"

    id: Mapped[int] = mapped_column(primary_key=True)
    device_id: Mapped[str]  # empty until a worker takes it, where any model will do
    problem_key: Mapped[str] = mapped_column(index=True)
    problem: Mapped[Json]
    trials: Mapped[int]
    state: Mapped[str] = mapped_column(index=True)
    failures: Mapped[int]
    error: Mapped[str]
    progress: Mapped[float]
    new_trials: Mapped[int]
    worker_id: Mapped[str | None]
    lease: Mapped[str | None] = mapped_column(index=True)
    expires_at: Mapped[float | None]


class JobTaskRow(Base):
    __tablename__ = "job_tasks"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    task_id: Mapped[int] = mapped_column(ForeignKey("tasks.id"), primary_key=True, index=True)
    label: Mapped[str]


class WorkerRow(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    device_id: Mapped[str] = mapped_column(ForeignKey("devices.id"))
    toolchain: Mapped[Json]
    seen_at: Mapped[float]


class MissRow(Base):
    __tablename__ = "misses"
    __table_args__ = (Index(None, "device_id", "queued", "calls"),)

    device_id: Mapped[str] = mapped_column(primary_key=True)
    problem_key: Mapped[str] = mapped_column(primary_key=True)
    problem: Mapped[Json]
    calls: Mapped[int] = mapped_column(BigInteger, index=True)
    queued: Mapped[bool]
    seen_at: Mapped[float]


class VersionRow(Base):
    __tablename__ = "table_versions"

    version: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    tag: Mapped[str]  # random, so that another database's version of this number is told apart
    created_at: Mapped[float]
    devices: Mapped[Json]
    entries: Mapped[int]
    changed: Mapped[int]
    held: Mapped[bool]  # it is served in place of the newest


class EntryRow(Base):
    """A table's entry, as its JSON text, with the versions that have it."""

    __tablename__ = "table_entries"
    __table_args__ = (Index(None, "device_id", "problem_key", "until_version", "measured_at"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    device_id: Mapped[str]
    problem_key: Mapped[str]
    measured_at: Mapped[float]  # that of the result that it was made from
    since_version: Mapped[int]
    until_version: Mapped[int | None]  # the first without it
    text: Mapped[str]


class CitedRow(Base):
    """A blueprint or a toolchain, under the name that entries cite it by."""

    __tablename__ = "table_citations"

    section: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    since_version: Mapped[int]
    value: Mapped[Json]
