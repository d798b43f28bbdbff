"""A winner that `verify` found wrong stays out, whichever way its old copy comes round."""

from dataclasses import replace
from itertools import permutations, product

import pytest

import cubek
from cubek.autotune.verify.run import verify
from cubek.cli.export import export_command
from cubek.core.result import Finding
from cubek.core.trial import State, Trial
from cubek.db.holdings import Dated, Holdings, combine, merge_into
from cubek.db.store import Store
from cubek.lookup.exporter import export
from cubek.lookup.pruner import prune
from cubek.lookup.table import Table
from tests.autotune import planted
from tests.autotune.scripted import ScriptedExecutor, tune, winner
from tests.autotune.test_verifying import Racer, entry
from tests.db.stocked import KEY, TRIAL, stocked_store
from tests.lookup.made_up import GPU, PROBLEM, TOOLCHAIN, blueprint, finalist, result

BAD = replace(finalist(blueprint()), fingerprint="code")
FINDING = Finding(BAD.blueprint, TOOLCHAIN.source, TOOLCHAIN.compiler, "code")
OLD = result(PROBLEM, BAD)
STRUCK = OLD.heeding([FINDING])


def held(entry, moment=0.0):
    table = Holdings.of_table(Table.from_json(Table([GPU], [entry]).to_json()))
    return replace(table, results={key: Dated(entry, moment) for key in table.results})


@pytest.mark.parametrize(("state", "found"), [("wrong_result", 1), ("crash", 1), ("refused", 0)])
def test_verify_writes_down_what_ran_and_failed(state, found):
    table = Table([planted.HARDWARE], [entry()])
    (kept,) = verify(table, [[Racer(fails={"best": State(state)})]]).renewed().entries
    assert [each.blueprint for each in kept.findings] == [planted.blueprint("best")] * found


def test_a_later_timeout_does_not_lose_the_finding():
    racer = Racer(fails={"best": State.WRONG_RESULT, "second": State.TIMEOUT})
    (kept,) = verify(Table([planted.HARDWARE], [entry()]), [[racer]]).renewed().entries
    assert kept.timing_of(planted.blueprint("best")) is None


@pytest.mark.parametrize(
    ("change", "fingerprint", "stays_out"),
    [
        ({}, "", True),
        ({"torch": "3", "timing": "another"}, "", True),
        ({"source": "edited"}, "code", True),
        ({"source": "edited"}, "mended", False),
        ({"compiler": "cc 2"}, "code", False),
    ],
)
def test_it_covers_the_same_code_and_no_other(change, fingerprint, stays_out):
    rival = replace(BAD, fingerprint=fingerprint)
    copy = result(PROBLEM, rival, toolchain=replace(TOOLCHAIN, **change), trials=99)
    for order in permutations([held(copy), held(STRUCK)]):
        results = [row.value for row in combine(order).results.values()]
        assert any(each.finalists for each in results) != stays_out
        assert {each.findings for each in results} == {(FINDING,)}


def test_merges_one_after_another_in_any_order_and_of_any_date(tmp_path):
    other = result(PROBLEM, finalist(blueprint(5)), trials=2)
    cases = product((1.0, 3.0), permutations([OLD, STRUCK, other]))
    for index, (moment, order) in enumerate(cases):
        for each in (*order, OLD):
            merge_into(path := tmp_path / f"{index}.db", held(each, moment if each is OLD else 2.0))
        assert Store(path).table().lookup(PROBLEM).blueprint != BAD.blueprint


def test_a_wrong_trial_reaches_the_export_and_is_never_replaced(db_location):
    store = stocked_store(db_location)
    store.add_trial(*KEY, wrong := Trial(TRIAL.blueprint, State.WRONG_RESULT, fingerprint="code"))
    store.add_trial(*KEY, TRIAL)
    assert store.trials(*KEY) == [wrong]
    assert store.table().entries == (STRUCK,)
    assert store.put_result(OLD) == STRUCK


def test_a_sweep_does_not_race_it_on_the_strength_of_an_old_trial(tmp_path):
    store, times = Store(tmp_path / "store.db"), {"a": 50.0, "b": 70.0, "c": 80.0}
    old = tune(ScriptedExecutor(times), store, trials=2).result
    found = Finding.of(Trial(planted.blueprint("a"), State.WRONG_RESULT), planted.TOOLCHAIN)
    table = Table([planted.HARDWARE], [old.heeding([found])])
    merge_into(store.location, Holdings.of_table(table))
    later = ScriptedExecutor(times)
    assert winner(tune(later, store, trials=3, retry_failed=True)) == "b"
    assert (later.measured, later.races) == (["c"], [["b", "c"]])


def test_pruning_keeps_it_and_a_neighbour_does_not_lend_it():
    barred = result(PROBLEM, BAD, finalist(blueprint(5)), no_vendor=True).heeding([FINDING])
    lenders = [result(replace(PROBLEM, m=m), no_vendor=True) for m in (128, 512)]
    table = prune(Table([GPU], [barred, *lenders]), 1).table
    for m in (256, 300):
        assert table.lookup(replace(PROBLEM, m=m)).blueprint != BAD.blueprint


@pytest.mark.parametrize("name", ["tuned.json", "tuned.py"])
def test_exporting_the_old_copy_over_it_keeps_it(tmp_path, name):
    export(Table([GPU], [STRUCK]), tmp_path / name)
    export(Table([GPU], [OLD]), tmp_path / "old.json")
    export_command(tmp_path / name, source=str(tmp_path / "old.json"))
    assert cubek.load(tmp_path / name).entries == (STRUCK,)
