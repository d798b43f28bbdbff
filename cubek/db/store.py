"""Trials and results, in and out of the database. Every write is its own transaction."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from sqlalchemy import Connection, func, select
from sqlalchemy.dialects.sqlite import insert

from cubek.core.codec import Json, decode, digest, encode
from cubek.core.hardware import Hardware
from cubek.core.problem import Problem, problem_from_json
from cubek.core.result import Result
from cubek.core.toolchain import Toolchain
from cubek.core.trial import State, Trial
from cubek.db.connection import Database, UnusableDatabaseError
from cubek.db.location import store_path
from cubek.db.schema import Base, DeviceRow, ResultRow, TrialRow
from cubek.lookup.table import Table


def _upsert(connection: Connection, table: type[Base], key: Json, values: Json) -> None:
    statement = insert(table).values(key | values)
    connection.execute(statement.on_conflict_do_update(index_elements=list(key), set_=values))


def _key(device: str, problem: Problem, toolchain: Toolchain) -> Json:
    return {"device_id": device, "problem_key": digest(problem), "toolchain_key": digest(toolchain)}


def _trial(row: Json) -> Trial:
    trial = decode(Trial, row)
    ours, vendor = trial.samples_us, trial.vendor_samples_us
    if trial.state == State.OK and (len(ours) != len(vendor) or min(vendor, default=0) <= 0):
        raise ValueError("an ok trial lacks its pairs of samples")
    return trial


class Store:
    def __init__(
        self, location: str | os.PathLike[str] | None = None, *, create: bool = True
    ) -> None:
        self.path = store_path(location)
        self._database = Database(self.path, create=create)

    @contextmanager
    def _reading(self) -> Iterator[Callable[[Any], list[Any]]]:
        """Yield a way to fetch rows. Decoding them inside the block reports damage as such."""

        def fetch(query: Any) -> list[Any]:
            with self._database.transaction(write=False) as connection:
                return list(connection.execute(query))

        try:
            yield fetch
        except UnusableDatabaseError:
            raise
        except (ValueError, RecursionError) as error:
            raise self._database.damaged(error) from None

    def add_device(self, hardware: Hardware) -> None:
        with self._database.transaction(write=True) as connection:
            _upsert(connection, DeviceRow, {"id": hardware.id}, {"hardware": encode(hardware)})

    def add_trial(self, device: str, problem: Problem, toolchain: Toolchain, trial: Trial) -> None:
        """Keep `trial`, in place of any earlier one of its blueprint."""
        key = _key(device, problem, toolchain) | {"blueprint_key": digest(trial.blueprint)}
        about = {
            "problem": encode(problem),
            "toolchain": encode(toolchain),
            "measured_at": time.time(),
        }
        with self._database.transaction(write=True) as connection:
            _upsert(connection, TrialRow, key, encode(trial) | about)

    def trials(self, device: str, problem: Problem, toolchain: Toolchain) -> list[Trial]:
        columns = [getattr(TrialRow, field.name) for field in fields(Trial)]
        query = select(*columns).filter_by(**_key(device, problem, toolchain)).order_by(TrialRow.id)
        with self._reading() as fetch:
            return [_trial(row._asdict()) for row in fetch(query)]

    def put_result(self, result: Result) -> None:
        key = _key(result.device, result.problem, result.toolchain)
        values = {"result": encode(result), "measured_at": time.time()}
        with self._database.transaction(write=True) as connection:
            _upsert(connection, ResultRow, key, values)

    def results(self, device: str, problem: Problem) -> list[Result]:
        """One for each toolchain that it was tuned with, the newest first."""
        query = select(ResultRow.result).filter_by(device_id=device, problem_key=digest(problem))
        with self._reading() as fetch:
            rows = fetch(query.order_by(ResultRow.measured_at.desc()))
            return [decode(Result, row.result) for row in rows]

    def problems(self, device: str) -> list[Problem]:
        """Those with a result, under any toolchain."""
        query = select(ResultRow.result["problem"]).where(ResultRow.device_id == device)
        with self._reading() as fetch:
            return list(dict.fromkeys(problem_from_json(document) for (document,) in fetch(query)))

    def trial_states(self) -> dict[tuple[str, Problem], Counter[str]]:
        """How many trials ended in each state, for each problem's most recently tried toolchain."""
        group = (TrialRow.device_id, TrialRow.problem_key, TrialRow.toolchain_key, TrialRow.state)
        query = select(*group, func.min(TrialRow.problem), func.count()).group_by(*group)
        states: dict[tuple[str, Problem, str], Counter[str]] = defaultdict(Counter)
        newest: dict[tuple[str, Problem], Counter[str]] = {}
        with self._reading() as fetch:
            rows = fetch(query.order_by(func.max(TrialRow.measured_at)))
            for device, _, toolchain, state, document, count in rows:
                problem = problem_from_json(document)
                newest[device, problem] = states[device, problem, toolchain]
                newest[device, problem][state] = count
        return newest

    def table(self, current: Callable[[Hardware], Toolchain] | None = None) -> Table:
        """Each problem's result under the `current` toolchain, or else its newest."""
        with self._reading() as fetch:
            rows = fetch(select(ResultRow.result).order_by(ResultRow.measured_at))
            known = [decode(Hardware, row.hardware) for row in fetch(select(DeviceRow.hardware))]
            devices = {hardware.id: hardware for hardware in known}
            chosen: dict[tuple[str, Problem], Result] = {}
            for result in (decode(Result, row.result) for row in rows):
                if result.device not in devices:
                    raise ValueError(f"a result names the unknown device {result.device!r}")
                older = chosen.get((result.device, result.problem))
                if not (older and current and older.toolchain == current(devices[older.device])):
                    chosen[result.device, result.problem] = result
            tuned = {device for device, _ in chosen}
            return Table((device for device in known if device.id in tuned), chosen.values())
