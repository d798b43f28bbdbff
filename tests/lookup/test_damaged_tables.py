"""A table is used, or is refused with an InputError. Nothing else may escape."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest

import cubek
from cubek import InputError, Table
from cubek.lookup.exporter import export, summarize
from tests.lookup.json_damage import REMOVED, WRONG_VALUES, places, spoiled
from tests.lookup.made_up import GPU, PROBLEM, blueprint, finalist, result, varied_table

FORMATS = ["tuned.json", "tuned.py"]


def use_fully(table):
    for entry in table.entries:
        summarize(entry)
        for problem in (entry.problem, replace(entry.problem, m=entry.problem.m + 1)):
            hit = table.lookup(problem, entry.device)
            assert hit.blueprint.refusal(problem, table.devices[entry.device]) is None
    json.dumps(table.to_json(), allow_nan=False)


def one_entry_data():
    """Its winner has the count plan that asks the most of the device's fields."""
    by_sm = next(entry for entry in varied_table().entries if entry.problem == PROBLEM).finalists[1]
    return Table([GPU], [result(PROBLEM, by_sm, finalist(blueprint(), 50.3, 0, 9))]).to_json()


def written(folder, name, data):
    path = folder / name
    literal = json.dumps(data) if name.endswith(".json") else f"table = Table.from_json({data!a})"
    path.write_text(literal)
    return path


@pytest.mark.parametrize(
    "value", WRONG_VALUES, ids=lambda v: "gone" if v is REMOVED else f"{v!a:.9}"
)
def test_any_field_replaced_or_removed(value):
    data = one_entry_data()
    for place in places(data):
        with suppress(InputError):
            use_fully(Table.from_json(spoiled(data, place, value)))


def test_a_value_of_the_wrong_type_never_passes_for_data():
    data = one_entry_data()
    for place in places(data):
        with pytest.raises(InputError):
            Table.from_json(spoiled(data, place, [[]]))


@pytest.mark.parametrize("name", FORMATS)
def test_a_truncated_file_is_refused(tmp_path, name):
    export(varied_table(), path := tmp_path / name)
    whole = path.read_bytes().rstrip()
    for length in [0, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 100)]:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="write it again with `cubek-tune export`"):
            cubek.load(path)


@pytest.mark.filterwarnings("ignore:invalid")  # Python's own remarks on a mangled literal
@pytest.mark.parametrize("name", FORMATS)
def test_any_byte_changed(tmp_path, name):
    export(varied_table(), path := tmp_path / name)
    whole, rng = path.read_bytes(), random.Random(0)
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice(b"\0\xff019-.e\"',:[]{}\\")
        path.write_bytes(damaged)
        with suppress(InputError):
            use_fully(cubek.load(path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("other.json", b'{"entries": []}'),
        ("list.json", b"[1, 2]"),
        ("binary.json", bytes(range(256))),
        ("deep.json", b"[" * 100_000),
        ("long.json", b"9" * 10_000),
        ("script.py", b"print('hello')"),
        ("unhashable.py", b"table = f({[]: 1})"),
        ("deep.py", b"table = f(" + b"-" * 100_000 + b"1)"),
        ("complex.py", b"table = f(" + b"9" * 400 + b" + 1j)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is damaged, or is not a table"):
        cubek.load(tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (("entries", 0, "vendor", "time_us"), 0, "entries: vendor: times must be positive"),
        (("entries", 0, "finalists", 0, "blueprint"), "lost", "cites 'lost'"),
        (("devices", 0), REMOVED, "unknown device 'stand-in'"),
        (("devices", 0, "workers"), 2**40, "devices: a device may have at most"),
        (("version",), "1", "its version is '1'"),
    ],
)
def test_the_message_names_the_file_and_the_cause(tmp_path, name, place, value, cause):
    with pytest.raises(InputError, match=f"{name} is damaged.*{cause}"):
        cubek.load(written(tmp_path, name, spoiled(one_entry_data(), place, value)))


@pytest.mark.parametrize("name", FORMATS)
def test_a_newer_table_asks_for_an_upgrade_and_is_not_called_damaged(tmp_path, name):
    newer = {"format": "cubek-table", "version": 99, "shelves": []}
    with pytest.raises(InputError, match=r"version 99.*upgrade cubek-tune$"):
        cubek.load(written(tmp_path, name, newer))


@pytest.mark.parametrize("name", ["absent.json", "absent.py", "."])
def test_a_missing_table_says_how_to_make_one(tmp_path, name):
    with pytest.raises(InputError, match=r"cannot read .*`cubek-tune export`"):
        cubek.load(tmp_path / name)


def test_an_editors_byte_order_mark_and_line_ends_are_no_damage(tmp_path):
    export(varied_table(), path := tmp_path / "tuned.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert cubek.load(path).entries == varied_table().entries
