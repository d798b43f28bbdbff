"""A store of schema 0003 and a table keep their fingerprints. Never rewrite the samples."""

import pytest

import cubek
from cubek.core.trial import State, Trial
from cubek.db.holdings import read_store
from cubek.db.store import Store
from tests.db.stocked import run_sql
from tests.formats.test_stored_formats import PROBLEM, SAMPLES, TMA, TOOLCHAIN

KEY = ("stand-in", PROBLEM, TOOLCHAIN)


def stored(tmp_path, revision):
    run_sql(path := tmp_path / "old.db", (SAMPLES / f"store_{revision}.sql").read_text())
    return path


def test_trials_and_finalists_have_theirs(tmp_path):
    store = Store(stored(tmp_path, "0003"), create=False)
    assert [trial.fingerprint for trial in store.trials(*KEY)] == ["made-up code"]
    for table in (store.table(), cubek.load(SAMPLES / "table_v1_fingerprints.json")):
        assert [entry.fingerprint_of(TMA) for entry in table.entries] == ["made-up code"]


@pytest.mark.parametrize("revision", ["0001", "0002"])
def test_an_older_store_is_whole_before_and_after_its_migration(tmp_path, revision):
    held = read_store(path := stored(tmp_path, revision))
    assert {row.value.fingerprint for row in held.trials.values()} == {""}
    Store(path)
    assert read_store(path) == held


@pytest.mark.parametrize(("migrates", "kept"), [(False, ""), (True, "new")])
def test_an_older_store_takes_a_trial_that_has_one(tmp_path, migrates, kept):
    store = Store(stored(tmp_path, "0002"), create=migrates)
    store.add_trial(*KEY, Trial(TMA, State.CRASH, fingerprint="new"))
    assert (store.trials(*KEY)[0].state, store.trials(*KEY)[0].fingerprint) == ("crash", kept)
