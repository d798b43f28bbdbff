"""The tables that ship for particular cards. These are made up, and lie in a temporary folder."""

from dataclasses import replace

import pytest
import torch

import cubek
from cubek import CubekWarning, MatmulProblem, Table
from cubek.core.result import Finalist, Timing
from cubek.db.location import store_exists
from cubek.db.store import Store
from cubek.kernels import cuda, selection
from cubek.kernels.discovery import current_toolchain, find_device
from cubek.kernels.freshness import current_fingerprint
from cubek.kernels.gpu.catalogue import describe_gpu
from cubek.lookup.exporter import export
from cubek.runtime.dispatch import serving
from cubek.runtime.dispatch.coverage import Sketch, may_win
from cubek.runtime.sources import built_in
from cubek.runtime.sources.store import default_table
from tests.cli.commands import call
from tests.runtime.operand_views import assert_is_product, pair
from tests.runtime.tables import PROBLEM, cpu_blueprint, gpu_blueprint, result, table_of

pytestmark = pytest.mark.torch

SHIPPED = built_in.FOLDER
FAR = MatmulProblem(512, 24, 16)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(built_in, "FOLDER", tmp_path / "tables")
    built_in.FOLDER.mkdir()
    return built_in.FOLDER


class Card:
    """The CPU plays a card, so that its table's winners really run."""

    def __init__(self, monkeypatch):
        self.hardware = find_device("cpu").hardware
        self.initialised, self.probes = True, 0
        self.file = built_in.FOLDER / f"{self.hardware.id}.json"
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: self.initialised)
        monkeypatch.setattr(cuda, "count", lambda: 1)
        monkeypatch.setattr(cuda, "probe", self._probe)
        monkeypatch.setattr(built_in, "describe_gpu", lambda: self.hardware)

    def _probe(self, index):
        self.probes += 1
        return ()

    def ships(self, *problems, **fields):
        entries = (result(self.hardware, each, cpu_blueprint(), **fields) for each in problems)
        export(Table([self.hardware], entries), self.file)
        start_a_program()


@pytest.fixture
def card(fresh_runtime, monkeypatch):
    return Card(monkeypatch)


def start_a_program():
    serving.current = serving.Serving(built_in.DefaultPlanner(default_table), {})


def user_tunes(table):
    store = Store()
    store.add_device(*table.devices.values())
    store.put_result(*table.entries)


def served(runs, m=PROBLEM.m):
    a, b = pair(m)
    runs.clear()
    assert_is_product(cubek.matmul(a, b), a, b)
    return [run.blueprint for run in runs]


@pytest.mark.parametrize("begin", [lambda: None, cubek.use])
def test_it_serves_in_silence_when_the_user_has_tuned_nothing(card, runs, begin):
    card.ships(PROBLEM, driver="another")
    begin()
    assert served(runs) == [cpu_blueprint()]
    assert not store_exists()


@pytest.mark.parametrize("torch_won", [False, True])
def test_the_users_own_result_wins_and_the_rest_still_serves(card, runs, torch_won):
    own = [] if torch_won else [cpu_blueprint((1, 1, 8))]
    user_tunes(table_of("cpu", PROBLEM, *own))
    card.ships(PROBLEM, FAR)
    assert served(runs) == own
    assert served(runs, FAR.m) == [cpu_blueprint()]


def test_a_stale_one_is_left_out_in_silence_unless_stale_entries_are_wanted(card, runs):
    card.ships(PROBLEM, toolchain=replace(current_toolchain(card.hardware), torch="1.0"))
    assert served(runs) == []
    Store()
    cubek.use(stale="error")
    assert served(runs) == []
    cubek.use(stale="serve")
    assert served(runs) == [cpu_blueprint()]


def test_a_damaged_one_warns_once_and_the_users_results_serve(card, runs):
    user_tunes(table_of("cpu", PROBLEM, cpu_blueprint()))
    card.ships(FAR)
    card.file.write_text(card.file.read_text()[:100])
    with pytest.warns(CubekWarning, match=f"{card.file.name} is damaged; reinstall"):
        assert served(runs, FAR.m) == []
    assert served(runs) == [cpu_blueprint()]


def test_it_serves_beneath_a_damaged_store(card, runs, tmp_path):
    (tmp_path / "default.db").write_text("no database" * 100)
    card.ships(PROBLEM)
    with pytest.warns(CubekWarning, match="None of its results serves"):
        assert served(runs) == [cpu_blueprint()]


def test_another_cards_table_is_not_read(card, runs, folder):
    (folder / "another-card.json").write_text("damaged")
    start_a_program()
    assert served(runs) == []


def test_a_probed_cards_table_joins_and_brings_no_warning_to_calls_on_the_cpu(
    folder, runs, monkeypatch
):
    properties = cuda.Properties("NVIDIA H100", "sm_90", 132, 80 * 2**30, 50 * 2**20, 32, None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(cuda, "count", lambda: 2)
    monkeypatch.setattr(cuda, "probe", lambda index: properties)
    hardware = describe_gpu(*properties)
    export(shipped := Table([hardware], [result(hardware, FAR)]), folder / f"{hardware.id}.json")
    cubek.use()
    assert serving.current.planner.table.entries == shipped.entries
    assert served(runs) == []


def test_a_named_source_has_none_beneath_it(card, runs, tmp_path):
    card.ships(PROBLEM)
    export(table_of("cpu", FAR, cpu_blueprint()), tmp_path / "own.json")
    cubek.use(tmp_path / "own.json")
    assert (served(runs), served(runs, FAR.m)) == ([], [cpu_blueprint()])


def test_no_card_is_probed_until_the_program_has_initialised_cuda(card, runs):
    card.initialised = False
    card.ships(PROBLEM, FAR)
    with pytest.warns(CubekWarning, match="torch serves where no built-in table does"):
        cubek.use()
    assert (served(runs), card.probes) == ([], 0)
    card.initialised = True
    assert (served(runs, FAR.m), card.probes) == ([cpu_blueprint()], 1)
    assert (served(runs, FAR.m - 1), card.probes) == ([cpu_blueprint()], 1)


def test_nothing_is_probed_or_read_while_cubek_is_disabled(card, runs, monkeypatch):
    card.ships(PROBLEM)
    card.file.write_text("damaged")
    monkeypatch.setenv("CUBEK_DISABLE", "1")
    assert cubek.explain(PROBLEM, device="cpu").reason == "CUBEK_DISABLE is set"
    assert (served(runs), card.probes) == ([], 0)


def test_a_layer_that_was_left_to_torch_is_judged_again_once_it_has_joined(card):
    user_tunes(table_of("cpu", MatmulProblem(4096, 4096, 4096), cpu_blueprint()))
    card.initialised = False
    card.ships(PROBLEM)
    layer = Sketch.of("matmul", *PROBLEM.extents)
    assert not may_win(serving.current.planner, layer)
    card.initialised = True
    assert may_win(serving.current.planner, layer)


@pytest.mark.parametrize("initialised", [True, False])
def test_an_optimized_model_gains_from_it(card, runs, initialised):
    linear = replace(PROBLEM, b_layout="col")
    user_tunes(table_of("cpu", MatmulProblem(4096, 4096, 4096), cpu_blueprint()))
    card.initialised = initialised
    card.ships(linear)
    layer = torch.nn.Linear(PROBLEM.k, PROBLEM.n, bias=False)
    model = cubek.optimize(torch.nn.Sequential(layer))
    card.initialised = True
    with torch.no_grad():
        for _ in range(2):  # the first call may only be watched
            runs.clear()
            model(torch.randn(PROBLEM.m, PROBLEM.k))
    assert runs == [(linear, cpu_blueprint())]


@pytest.mark.triton
def test_what_a_store_exports_serves_its_card(folder, runs, tmp_path):
    pytest.importorskip("triton")
    problem = MatmulProblem(16, 16, 16, "fp16")
    user_tunes(table_of("stand-in", problem, blueprint := gpu_blueprint(problem)))
    store = (tmp_path / "default.db").rename(tmp_path / "store.db")
    assert call("cubek-tune export", folder / "stand-in.json", "--db", store).status == 0
    cubek.use(device="stand-in")
    a, b = pair(16, 16, 16, torch.float16)
    assert_is_product(cubek.matmul(a, b), a, b)
    assert runs == [(problem, blueprint)]


def may_ship(file):
    table = cubek.load(file)
    (hardware,) = table.devices.values()
    is_a_cards = (hardware.id, hardware.kind, hardware.origin) == (file.stem, "gpu", "probed")
    return is_a_cards and not any(each.no_vendor or each.allow_atomics for each in table.entries)


def test_only_a_real_cards_table_that_is_named_for_it_may_ship(folder):
    card = describe_gpu("NVIDIA H100", "sm_90", 132, 80 * 2**30, 50 * 2**20, 32, None)

    def written(name, hardware=card, **fields):
        export(Table([hardware], [result(hardware, FAR, **fields)]), folder / f"{name}.json")
        return folder / f"{name}.json"

    simulated = find_device("interpreter").hardware
    assert not may_ship(written("h100"))
    assert not may_ship(written(simulated.id, simulated))
    assert not may_ship(written(card.id, no_vendor=True))
    assert not may_ship(written(card.id, allow_atomics=True))
    assert all(map(may_ship, [written(card.id), *SHIPPED.glob("*.json")]))


def test_after_an_edit_an_entry_is_judged_only_when_a_call_finds_it(card, runs, monkeypatch):
    cpu, judged, fingerprint = find_device("cpu"), [], selection.fingerprint
    older = replace(current_toolchain(card.hardware), source="older")
    codes = {PROBLEM: fingerprint(cpu, PROBLEM, cpu_blueprint()), FAR: "other code"}
    entries = [
        result(
            card.hardware,
            problem,
            toolchain=older,
            finalists=(Finalist(cpu_blueprint(), Timing(1.0, 0.0), code),),
        )
        for problem, code in codes.items()
    ]
    export(Table([card.hardware], entries), card.file)
    start_a_program()
    current_fingerprint.cache_clear()
    monkeypatch.setattr(
        selection, "fingerprint", lambda *on: judged.append(on[1]) or fingerprint(*on)
    )
    assert (served(runs), judged) == ([cpu_blueprint()], [PROBLEM])
    assert (served(runs, FAR.m), cubek.stats().stale) == ([], 0)


@pytest.mark.parametrize("fault", ["contended", "torch", "source"])
@pytest.mark.parametrize("m", [PROBLEM.m, PROBLEM.m + 1])
def test_an_unsound_result_of_the_users_hides_no_built_in_one(card, runs, fault, m):
    older = {"toolchain": replace(current_toolchain(card.hardware), torch="1.0")}
    edited = {"toolchain": replace(current_toolchain(card.hardware), source="edited")}
    fields = {"contended": {"contended": True}, "torch": older, "source": edited}[fault]
    user_tunes(table_of("cpu", replace(PROBLEM, m=m), cpu_blueprint((1, 1, 8)), **fields))
    card.ships(PROBLEM)
    assert served(runs, m) == [cpu_blueprint()]
