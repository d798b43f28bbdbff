import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from cubek.db.connection import MIGRATIONS
from cubek.db.schema import REVISION, Base
from cubek.db.store import Store
from tests.db.stocked import assert_stocked, query, stocked_store


@pytest.fixture
def scripts():
    return ScriptDirectory(str(MIGRATIONS))


def test_the_one_head_is_the_revision_that_a_new_store_gets(db_location, scripts):
    Store(db_location)
    assert scripts.get_heads() == [REVISION]
    assert query(db_location, "SELECT version_num FROM alembic_version") == [(REVISION,)]


def test_each_migrations_file_starts_with_its_revision(scripts):
    # Opening a store tells known revisions by these names, to spare it importing Alembic.
    names = {path.name[:4] for path in MIGRATIONS.glob("versions/*.py")}
    assert names == {script.revision for script in scripts.walk_revisions()}


def test_the_migrations_build_what_the_models_describe(db_location):
    with Store(db_location).database.transaction(write=False) as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_an_older_store_is_read_as_it_is_and_migrated_by_a_writer(db_location, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("cubek.db.connection.REVISION", "0001")
        stocked_store(db_location)
    for create, revision in ((False, "0001"), (True, REVISION)):
        assert_stocked(Store(db_location, create=create))
        assert query(db_location, "SELECT version_num FROM alembic_version") == [(revision,)]
