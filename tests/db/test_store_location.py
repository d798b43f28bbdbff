from pathlib import Path

import platformdirs
import pytest

from cubek import InputError
from cubek.db.location import locate
from cubek.db.store import Store
from tests.db.stocked import assert_stocked, stocked_store


def test_an_argument_beats_the_environment_which_beats_the_data_folder(monkeypatch):
    monkeypatch.setenv("CUBEK_DB", "from-env.db")
    assert locate("given.db") == Path("given.db")
    assert locate() == Path("from-env.db")
    monkeypatch.setenv("CUBEK_DB", "")
    assert locate() == platformdirs.user_data_path("cubek") / "tuning.db"


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("sqlite:///near.db", Path("near.db")),
        ("sqlite:////data/far.db", Path("/data/far.db")),
        ("sqlite+pysqlite:///near.db", Path("near.db")),
        ("~/home.db", Path.home() / "home.db"),
    ],
    ids=["relative", "absolute", "driver", "home"],
)
def test_urls_and_the_home_folder(given, path):
    assert locate(given) == path


@pytest.mark.parametrize("given", [":memory:", "sqlite://", "sqlite:///", "mysql://me:secret@/db"])
def test_what_is_not_a_file_is_refused_without_showing_a_password(given):
    with pytest.raises(InputError, match="give a SQLite file's path") as caught:
        locate(given)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "name", ["my runs", "100%", "a%20b", "what?mode=ro", "run#2", "\N{GREEK SMALL LETTER MU}s"]
)
def test_a_path_means_itself_whatever_characters_it_holds(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / name / f"{name}.db"
    stocked_store(f"{name}/{name}.db")
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]
    assert_stocked(Store(f"sqlite:///{path}", create=False))


def test_reading_a_missing_store_creates_nothing(tmp_path):
    with pytest.raises(InputError, match=r"no database at .*run `cubek-tune sweep`"):
        Store(tmp_path / "new" / "tuning.db", create=False)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("create", [True, False])
@pytest.mark.parametrize(
    "name", [".", "file/tuning.db", "x" * 300], ids=["folder", "under-a-file", "too-long"]
)
def test_a_place_that_cannot_hold_a_store_is_bad_input(tmp_path, name, create):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--db"):
        Store(tmp_path / name, create=create)
