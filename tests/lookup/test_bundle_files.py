"""Writing a bundle's folder, and reading one that is damaged or partial."""

import errno
import json
import re

import pytest

import cubek
from cubek import CubekError, InputError, Table
from cubek.lookup import bundle
from cubek.lookup.bundle import Package, binaries_of, write_bundle
from cubek.lookup.exporter import export
from tests.lookup.made_up import GPU, result

TABLE = Table([GPU], [result()])


def write(folder, code=b"code"):
    write_bundle(TABLE, {GPU.id: Package("source", "cc", {"key": {".so": code}})}, folder)
    return folder


def code_in(folder):
    return [path.read_bytes() for path in binaries_of(cubek.load(folder), GPU.id).find("key")]


def files_under(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_bundle_loads_as_its_table(tmp_path):
    folder = write(tmp_path / "tuned")
    assert cubek.load(folder).entries == TABLE.entries
    assert cubek.load(folder / "table.json").entries == TABLE.entries
    assert code_in(folder) == [b"code"]


def test_a_new_bundle_replaces_the_old_binaries_and_spares_other_files(tmp_path):
    folder = write(tmp_path / "tuned")
    (folder / "binaries" / "notes").write_bytes(b"mine")
    assert code_in(write(folder, b"newer")) == [b"newer"]
    assert {path.read_bytes() for path in (folder / "binaries").iterdir()} == {b"mine", b"newer"}


def test_a_bundle_replaces_a_plain_table(tmp_path):
    export(TABLE, place := tmp_path / "tuned.json")
    assert code_in(write(place)) == [b"code"]
    assert list(tmp_path.iterdir()) == [place]


@pytest.mark.parametrize(
    "name", ["tuned", "tuned/table.json", "tuned/bundle.json", "tuned/binaries"]
)
def test_someone_elses_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = files_under(tmp_path)
    with pytest.raises(InputError, match=f"{name} is in the way"):
        write(tmp_path / "tuned")
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("name", ["tuned", "new"])
def test_a_full_disk_leaves_all_as_it_was(tmp_path, monkeypatch, name):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    write(tmp_path / "tuned")
    before = files_under(tmp_path)
    monkeypatch.setattr(bundle, "as_text", fail)
    with pytest.raises(CubekError, match="No space left; it is unchanged"):
        write(tmp_path / name, b"newer")
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("name", ["bundle.json", "table.json"])
def test_a_part_that_is_cut_short_or_missing_is_named(tmp_path, name):
    part = write(tmp_path / "tuned") / name
    part.write_bytes(part.read_bytes()[:60])
    with pytest.raises(InputError, match=f"{name} is damaged.*export --compiled"):
        cubek.load(part.parent)
    assert code_in(write(part.parent)) == [b"code"]
    part.unlink()
    with pytest.raises(InputError, match=f"cannot read .*{name}.*export"):
        cubek.load(part.parent)


@pytest.mark.parametrize("name", ["bundle.json", "table.json"])
def test_a_bundle_that_lost_a_part_can_be_written_again(tmp_path, name):
    (write(tmp_path / "tuned") / name).unlink()
    assert code_in(write(tmp_path / "tuned")) == [b"code"]


def test_naming_the_manifest_points_to_the_folder(tmp_path):
    with pytest.raises(InputError, match=f"name its folder, {re.escape(str(tmp_path))}$"):
        cubek.load(write(tmp_path) / "bundle.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "upgrade cubek-tune"),
        ({"builds": []}, "is damaged"),
        (
            {"builds": {"x": {"source": "", "compiler": "", "files": {"key": ["../other.so"]}}}},
            "named by their hashes",
        ),
    ],
)
def test_a_manifest_is_checked(tmp_path, changes, message):
    manifest = write(tmp_path) / "bundle.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        cubek.load(tmp_path)
