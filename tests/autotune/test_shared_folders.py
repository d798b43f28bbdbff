"""Locks and compiled kernels, where other users of the machine can write."""

import os
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from cubek.autotune.workers.turns import turn
from cubek.core.folders import cache_folder, is_own

CARD = SimpleNamespace(name="card", lock_name="card")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def take_a_turn():
    with turn(CARD, print):
        pass


@pytest.fixture
def locks():
    return Path(os.environ["CUBEK_LOCKS"])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_by_default_a_lock_is_in_no_folder_that_a_user_owns(tmp_path, monkeypatch):
    monkeypatch.delenv("CUBEK_LOCKS")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    take_a_turn()
    assert [(each.name, mode(each)) for each in tmp_path.iterdir()] == [("cubek-card.lock", 0o666)]


def test_a_chosen_lock_folder_is_open_to_all_and_sticky(locks):
    take_a_turn()
    assert mode(locks) == 0o1777
    locks.chmod(0o777)
    take_a_turn()
    assert mode(locks) == 0o1777


def test_a_link_in_a_locks_place_harms_no_file(locks, tmp_path):
    (kept := tmp_path / "kept").write_text("mine")
    kept.chmod(0o600)
    locks.mkdir()
    (lock := locks / "card.lock").hardlink_to(kept)
    take_a_turn()
    for target in (kept, tmp_path / "absent"):
        lock.unlink()
        lock.symlink_to(target)
        with pytest.raises(OSError, match="remove this lock"):
            take_a_turn()
    assert (kept.read_text(), mode(kept), (tmp_path / "absent").exists()) == ("mine", 0o600, False)


def test_a_new_cache_is_private_and_a_shared_one_has_a_private_part(cache):
    assert (cache_folder(), mode(cache)) == (cache, 0o700)
    cache.chmod(0o777)
    own = cache_folder()
    assert (own.parent, mode(own), mode(cache)) == (cache, 0o700, 0o1777)
    own.chmod(0o777)
    with pytest.raises(PermissionError, match="set CUBEK_CACHE"):
        cache_folder()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_folder_is_not_trusted(cache, locks):
    for folder in (cache, locks):
        folder.mkdir()
        os.chown(folder, 12345, -1)
    locks.chmod(0o777)
    with pytest.raises(PermissionError, match="set CUBEK_CACHE"):
        cache_folder()
    with pytest.raises(PermissionError, match="chmod"):
        take_a_turn()
    assert not is_own(cache)
