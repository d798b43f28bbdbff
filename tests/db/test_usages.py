"""The calls that a store keeps for each model or sweep file."""

from dataclasses import replace

import pytest

from cubek import InputError
from cubek.core.usage import Usage
from cubek.db.holdings import merge_into, read_store
from cubek.db.store import Store
from tests.db.stocked import assert_stocked, run_sql, stocked_store
from tests.lookup.made_up import CONV, PROBLEM

OLD = Usage("a\0/b\udcff.toml", (PROBLEM, CONV), (3, 2**40), 900, 10.0)
NEW, OTHER = replace(OLD, calls=(1, 1), swept_at=30.0), replace(OLD, name="demo", swept_at=20.0)


def test_a_store_from_before_them_has_none_and_gains_them_from_a_writer(db_location, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("cubek.db.connection.REVISION", "0003")
        stocked_store(db_location)
    assert Store(db_location, create=False).usages() == [] and not read_store(db_location).usages
    store = Store(db_location)
    for usage in (OLD, OTHER, NEW):
        store.put_usage(usage)
    assert store.usages() == [NEW, OTHER]
    assert_stocked(store)
    run_sql(db_location, "UPDATE workloads SET usage = '[]'")
    with pytest.raises(InputError, match="expected"):
        store.usages()


@pytest.mark.parametrize(("held", "incoming"), [(OLD, NEW), (NEW, OLD)])
def test_a_merge_keeps_the_latest_of_each_name(db_location, tmp_path, held, incoming):
    Store(db_location).put_usage(held)
    for usage in (incoming, OTHER):
        Store(tmp_path / "other.db").put_usage(usage)
    merge_into(db_location, read_store(tmp_path / "other.db"))
    assert Store(db_location).usages() == [NEW, OTHER]
