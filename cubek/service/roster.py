"""The workers that have called, and the device models that they have had."""

import time

from sqlalchemy import Connection, delete, exists, select, update

from cubek.core.codec import decode, encode
from cubek.core.errors import InputError
from cubek.core.hardware import Hardware
from cubek.db.schema import DeviceRow, TaskRow, WorkerRow
from cubek.db.store import upsert, write_device
from cubek.service.messages import Applicant, Worker
from cubek.service.records import Records

_KEPT_S = 86400
_LEAST_ALIVE_S = 10.0  # an idle worker asks this often, however short the leases
_HOLDS = TaskRow.worker_id == WorkerRow.id


def unknown_device(name: str, known: list[Hardware]) -> InputError:
    have = f"there are {', '.join(each.id for each in known)}" if known else "start one first"
    return InputError(f"no worker has had the device {name}; {have}")


class Roster:
    def __init__(self, records: Records, lease_s: float) -> None:
        self._records, self._alive_s = records, max(lease_s, _LEAST_ALIVE_S)
        self.heard: set[str] = set()  # since their rows last said so
        # For a moment after a worker found no task, it is answered without the database.
        self.idle: set[str] = set()
        self.no_work_until: dict[str, float] = {}  # by device id

    def enrol(self, connection: Connection, applicant: Applicant) -> None:
        write_device(connection, applicant.hardware)
        about = {"name": applicant.name, "device_id": applicant.hardware.id, "seen_at": time.time()}
        about["toolchain"] = encode(applicant.toolchain)
        upsert(connection, WorkerRow, {"id": applicant.worker}, about)

    def note_the_living(self) -> None:
        """In one write, however large the fleet."""
        if heard := [self.heard.pop() for _ in range(len(self.heard))]:
            living = update(WorkerRow).where(WorkerRow.id.in_(heard))
            self._records.write(living.values(seen_at=time.time()))

    def workers(self) -> list[Worker]:
        """Those seen in the last day."""
        alive = (WorkerRow.seen_at > time.time() - self._alive_s).label("alive")
        query = select(WorkerRow, WorkerRow.device_id.label("device"), alive, TaskRow.problem)
        ordered = query.outerjoin(TaskRow, _HOLDS).order_by(WorkerRow.name, WorkerRow.seen_at)
        return self._records.read(Worker, ordered)

    def live(self) -> list[Worker]:
        return [worker for worker in self.workers() if worker.alive]

    def devices(self) -> list[Hardware]:
        rows = self._records.rows(select(DeviceRow).order_by(DeviceRow.id))
        return [decode(Hardware, row.hardware) for row in rows]

    def forget_old(self, now: float) -> None:
        gone = (WorkerRow.seen_at < now - _KEPT_S) & ~exists().where(_HOLDS)
        self._records.write(delete(WorkerRow).where(gone))
        self.idle.clear()
