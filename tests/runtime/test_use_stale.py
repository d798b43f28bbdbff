"""What `stale=` does with entries that another toolchain measured."""

import warnings
from dataclasses import replace

import pytest
import torch

import cubek
from cubek import InputError, Table
from cubek.kernels.discovery import current_toolchain, find_device
from cubek.lookup.exporter import export
from tests.cli import commands
from tests.runtime.tables import PROBLEM, cpu_blueprint, result, table_of
from tests.runtime.test_use_serving import call, use_winner

pytestmark = pytest.mark.torch


def stale_table(device="cpu"):
    hardware = find_device(device).hardware
    old = replace(current_toolchain(hardware), torch="older")
    entries = (
        result(hardware, replace(PROBLEM, m=m), cpu_blueprint(), toolchain=old) for m in (8, 16)
    )
    return Table([hardware], entries)


def test_serve_runs_stale_entries_with_no_warning(runs):
    cubek.use(stale_table(), stale="serve")
    call(8, 9)
    assert [run.problem.m for run in runs] == [8, 9]


def test_error_raises_at_use_and_what_served_still_serves(runs):
    cubek.use(table_of("cpu", PROBLEM, cpu_blueprint()), stale="error")
    with pytest.raises(InputError, match=r"and 1 more .* stale \(torch older is now .*verify"):
        cubek.use(stale_table(), stale="error")
    call(8)
    assert len(runs) == 1


def test_error_spares_another_device_until_a_call_is_for_it():
    torch.set_num_threads(3)
    table = stale_table()
    torch.set_num_threads(1)
    cubek.use(table, stale="error")
    torch.set_num_threads(3)
    for _ in range(2):
        with pytest.raises(InputError, match=r"stale .*verify"):
            call(8)


def test_error_spares_a_card_that_is_absent():
    cubek.use(stale_table("h100"), stale="error")
    with pytest.warns(cubek.CubekWarning, match="nothing is tuned"):
        call(8)


def test_error_names_a_missing_compiler_as_the_remedy(monkeypatch):
    table = table_of("cpu", PROBLEM, cpu_blueprint())
    monkeypatch.setenv("CC", "no-such-compiler")
    current_toolchain.cache_clear()
    with pytest.raises(InputError, match=r"stale .*install gcc"):
        cubek.use(table, stale="error")


@pytest.mark.parametrize("stale", ["Serve", None, ["error"]])
def test_an_unknown_policy_lists_the_known_ones(runs, stale):
    use_winner()
    with pytest.raises(InputError, match="use 'vendor', 'serve' or 'error'"):
        cubek.use(Table(), stale=stale)
    call(8)
    assert runs


def test_the_run_command_has_the_same_policies(tmp_path):
    export(stale_table(), table := tmp_path / "tuned.json")

    def run(*options):
        return commands.call("cubek-run matmul 8x24x16 --json --table", table, *options)

    assert run("--stale", "serve").json["strategy"] == "cpu_gemm"
    refused = run("--stale", "error")
    assert (refused.status, refused.out) == (2, "")
    assert "cubek-tune verify" in refused.err
    warnings.simplefilter("always", cubek.CubekWarning)
    done = run()
    assert done.json["strategy"] == "vendor"
    assert done.err.count("cubek-tune verify") == 1
