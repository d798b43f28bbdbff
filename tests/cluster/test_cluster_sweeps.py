"""What `sweep --ray` decides, on a made-up cluster."""

import json
import os
import socket
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from cubek.autotune.sweep.campaign import MAX_LOSSES
from cubek.cluster import link, station
from cubek.core.errors import CubekError
from cubek.core.hardware import GIB
from cubek.core.trial import State
from cubek.db.store import Store
from tests.autotune.planted import name_of
from tests.autotune.watching import PATIENCE_S
from tests.cli.commands import call
from tests.cluster.made_up_cluster import NO_SOURCE, SCRIPT, Machine, MadeUpCluster

ONE = "--matmul 8x8x8"
THREE = f"{ONE} --matmul 512x8x8 --matmul 8x512x8"


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.setattr("cubek.cluster.pool._LOOK_S", 0.005)
    monkeypatch.setattr("cubek.cluster.executor._LAST_GASP_S", 0)

    def run(cluster, options, *more):
        monkeypatch.setattr("cubek.cluster.link.RayLink", lambda address: cluster)
        done = call(f"cubek-tune sweep --ray head:1 --search exhaustive --json {options}", *more)
        assert cluster.closed
        return done

    return run


def stored_trials():
    store = Store(create=False)
    return {
        (entry.device, entry.problem.m, entry.problem.n): sorted(
            (name_of(trial.blueprint), trial.state)
            for trial in store.trials(entry.device, entry.problem, entry.toolchain)
        )
        for entry in store.table().entries
    }


def all_ok():
    return [(name, State.OK) for name in SCRIPT]


def dies_at(machine, trial):
    """The node dies during that trial, counted from 1."""

    def count(station, problem, name):
        machine.alive = len(station.executor.measured) + 1 < trial

    machine.before_trial = count
    return machine


def test_each_gpu_gets_an_actor_and_they_share_the_problems(sweep):
    cluster = MadeUpCluster(Machine("one", gpus=2), Machine("two", gpus=1))
    together = threading.Barrier(3, timeout=PATIENCE_S)
    for machine in cluster.machines:
        machine.before_trial = lambda *_: together.wait()
    results = sweep(cluster, THREE).json["results"]
    assert [(each["own_us"], each["new_trials"]) for each in results] == [(30.0, 5)] * 3
    assert Counter(node for node, *_ in cluster.measured) == {"one": 10, "two": 5}
    stations = [station for machine in cluster.machines for station in machine.stations]
    assert [each.asked for each in stations] == [("gpu", 2), ("gpu", 2), ("gpu", 1)]
    assert all(each.resources == (0, 1) and each.executor.closed.is_set() for each in stations)


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("auto", [[("gpu", (0, 1))], [("cpu", (4, 0))], []]),
        ("gpu", [[("gpu", (0, 1))], [], []]),
        ("cpu", [[("cpu", (4, 0))], [("cpu", (4, 0))], []]),
        ("stand-in", [[("stand-in", (4, 0))], [("stand-in", (4, 0))], []]),
    ],
)
def test_which_devices_a_name_means(sweep, device, expected):
    machines = Machine("card", gpus=1), Machine("plain"), Machine("bare-head", cpus=0)
    assert sweep(MadeUpCluster(*machines), f"{ONE} --device {device}").status == 0
    assert [[(s.asked[0], s.resources) for s in each.stations] for each in machines] == expected


def test_each_model_and_toolchain_tunes_every_problem_under_its_own_name(sweep):
    newer = replace(NO_SOURCE, torch="2")
    cluster = MadeUpCluster(
        Machine("old", driver="550"),
        Machine("new", {"a": 9.0}, driver="580", toolchain=newer),
        Machine("other", {"b": 7.0}, id="other"),
    )
    done = sweep(cluster, ONE)
    rows = [(r["device"], r["toolchain"]["torch"], r["own_us"]) for r in done.json["results"]]
    assert rows == [("other", "1", 7.0), ("planted", "1", 30.0), ("planted", "2", 9.0)]
    assert [saving["problems"] for saving in done.json["savings"]] == [1, 1]
    assert "planted has 2 toolchains" in done.err
    stored = Store().results("planted", cluster.measured[0][1])
    assert {each.toolchain: each.driver for each in stored} == {NO_SOURCE: "550", newer: "580"}


def test_screening_and_the_leader_reach_the_node(sweep):
    machine = Machine("one", {"a": 50.0, "b=a": 1.0, "spills-300": 1.0, "c": 30.0})
    sweep(MadeUpCluster(machine), ONE)
    (states,) = stored_trials().values()
    assert states == [("a", "ok"), ("b=a", "duplicate"), ("c", "ok"), ("spills-300", "refused")]
    executor = machine.stations[0].executor
    assert (executor.measured, executor.leaders) == (["a", "c"], [None, 0.5])


@pytest.mark.parametrize("options", ["", "--budget 1h"])
def test_a_node_that_comes_back_finishes_the_problem(sweep, options):
    cluster = MadeUpCluster(first := dies_at(Machine("first", driver="550"), 5))

    def come_back():
        if not first.alive and len(cluster.machines) == 1:
            cluster.machines.append(Machine("again", driver="580"))

    cluster.before_look = come_back
    (result,) = sweep(cluster, f"{ONE} {options}").json["results"]
    assert (result["trials"], result["new_trials"]) == (5, 5)
    assert [node for node, *_ in cluster.measured] == ["first"] * 5 + ["again"]
    assert list(stored_trials().values()) == [all_ok()]
    assert Store().table().entries[0].driver == "580"


def test_a_model_with_no_device_left_ends_alone_and_resumes(sweep):
    cluster = MadeUpCluster(dies_at(Machine("doomed"), 3), Machine("other", id="other"))
    done = sweep(cluster, f"{ONE} --ray-wait 0.02s")
    report = json.loads(done.out)
    assert (done.status, [each["device"] for each in report["results"]]) == (1, ["other"])
    assert report["errors"] == [
        "the cluster lost its last planted, and none joined within 0.02 s; "
        "what was measured is stored, and the same command resumes"
    ]
    again = MadeUpCluster(Machine("again"), Machine("other", id="other"))
    assert [each["new_trials"] for each in sweep(again, ONE).json["results"]] == [0, 3]
    assert list(stored_trials().values()) == [all_ok()] * 2


def test_a_replacement_with_another_toolchain_is_not_used(sweep):
    cluster = MadeUpCluster(first := dies_at(Machine("first"), 2))
    upgraded = Machine("upgraded", toolchain=replace(NO_SOURCE, torch="2"))
    cluster.before_look = lambda: setattr(upgraded, "alive", not first.alive)
    cluster.machines.append(upgraded)
    done = sweep(cluster, f"{ONE} --ray-wait 0.5s")
    assert done.status == 1 and "left out: cpu on upgraded" in done.err
    assert [station.executor.measured for station in upgraded.stations] == [[]]


def test_a_crash_is_recorded_only_if_the_node_outlives_it(sweep):
    doomed = Machine("doomed", SCRIPT | {"b": State.CRASH})
    spare = Machine("spare", SCRIPT | {"d": State.CRASH})
    cluster = MadeUpCluster(doomed, spare)

    def die_after_answering(station):
        doomed.alive = ("doomed", "b") not in {(node, name) for node, _, name in cluster.measured}

    cluster.after_call = die_after_answering
    cluster.before_look = lambda: setattr(spare, "alive", not doomed.alive)
    assert sweep(cluster, ONE).status == 0
    (states,) = stored_trials().values()
    assert not doomed.alive
    assert [name for name, state in states if state != State.OK] == ["d"]


def test_a_problem_that_kills_every_actor_fails_and_the_rest_are_tuned(sweep):
    machine = Machine("one")
    machine.before_trial = lambda station, problem, _: setattr(station, "alive", problem.m != 512)
    done = sweep(MadeUpCluster(machine), THREE)
    (error,) = json.loads(done.out)["errors"]
    assert done.status == 1 and error.startswith("512x8x8 fp32: given up")
    assert len(machine.stations) == MAX_LOSSES + 1
    assert stored_trials() == {("planted", 8, 8): all_ok(), ("planted", 8, 512): all_ok()}


def test_losses_between_which_trials_end_do_not_add_up(sweep):
    machine = Machine("one")
    machine.before_trial = lambda s, *_: setattr(s, "alive", not s.executor.measured)
    (result,) = sweep(MadeUpCluster(machine), ONE).json["results"]
    assert (result["new_trials"], len(machine.stations)) == (5, 5)


def test_ranges_and_shards_give_what_a_local_sweep_would(sweep, monkeypatch, tmp_path):
    options = f"--matmul 1..64x8x8 {THREE} --shard 1/2"
    cluster = MadeUpCluster(Machine("one", gpus=2))
    remote = sweep(cluster, options).json["results"]
    executor = cluster.machines[0].stations[0].executor
    monkeypatch.setattr("cubek.cli.sweep.find_devices", lambda *_: [executor.device])
    monkeypatch.setattr("cubek.cli.sweep_devices.LocalExecutor", lambda *_: executor)
    line = f"cubek-tune sweep --search exhaustive --json {options} --db"
    assert remote == call(line, tmp_path / "local.db").json["results"] != []


def test_a_model_goes_without_what_it_cannot_run_unless_none_can(sweep):
    def machines():
        card = Machine("card", gpus=1, id="card", kind="gpu", memory_bytes=GIB)
        return MadeUpCluster(card, Machine("plain"))

    done = sweep(machines(), f"{ONE} --precision tf32")
    assert [each["device"] for each in done.json["results"]] == ["card"]
    assert "planted goes without 1 of the problems" in done.err
    done = sweep(machines(), "--matmul 1000000x1000000x8")
    assert done.status == 2 and "too large for memory" in done.err


def test_nodes_that_cannot_serve_are_left_out_with_the_reason(sweep):
    broken, edited = Machine("broken"), Machine("edited", toolchain=replace(NO_SOURCE, source="x"))
    broken.fails_to_open = CubekError("every GPU is busy")
    done = sweep(MadeUpCluster(broken, edited, Machine("sound")), ONE)
    assert done.status == 0 and "tuning on 1 x planted" in done.err
    assert "left out: cpu on broken (broken): every GPU is busy" in done.err
    assert "left out: cpu on edited (edited): its kernels are not this machine's" in done.err
    done = sweep(MadeUpCluster(broken, edited), ONE)
    assert done.status == 1 and "none of the cluster's devices could be used" in done.err
    done = sweep(MadeUpCluster(broken), f"{ONE} --device gpu")
    assert done.status == 2 and "no node with a GPU" in done.err


def test_captured_calls_are_copied_to_the_node_and_removed_afterwards(sweep, tmp_path):
    (file := tmp_path / "run.toml").write_text("[[matmul]]\nm = 8\nn = 8\nk = 8\n")
    (call_folder := tmp_path / "run.attachments" / "kernel").mkdir(parents=True)
    (call_folder / "code").write_bytes(b"\0")
    machine, seen = Machine("one"), set()

    def look(station, *_):
        (folder,) = station.executor.device.recordings
        seen.add((folder, (folder / "kernel" / "code").read_bytes()))

    machine.before_trial = look
    assert sweep(MadeUpCluster(machine), "", file).status == 0
    ((folder, content),) = seen
    assert content == b"\0" and not folder.exists() and call_folder.exists()


@pytest.mark.parametrize(("nodes_own", "kept"), [({}, None), ({"OMP_NUM_THREADS": "3"}, "3")])
def test_a_thread_count_that_ray_chose_is_dropped(monkeypatch, nodes_own, kept):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(psutil.Process, "environ", lambda process: nodes_own)
    station._use_the_nodes_threads()
    assert station.os.environ.get("OMP_NUM_THREADS") == kept


def test_auto_takes_this_users_latest_node_and_never_anothers(monkeypatch):
    def raylet(port, folder, uid):
        line = ["raylet", f"--temp_dir={folder}", f"--gcs-address=127.0.0.1:{port}"]
        about = {"name": "raylet", "cmdline": line, "create_time": port}
        return SimpleNamespace(info=about | {"uids": SimpleNamespace(real=uid)})

    running = [raylet(3, "/a/ray", os.getuid() + 1)]
    monkeypatch.setattr(psutil, "process_iter", lambda _: running)
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    with pytest.raises(CubekError, match="no Ray node of yours"):
        link._joined_address()
    running += [raylet(1, "/a/ray", os.getuid()), raylet(2, "/b/ray", os.getuid())]
    assert link._joined_address() == "127.0.0.1:2"
    monkeypatch.setenv("RAY_TMPDIR", "/a")
    assert link._joined_address() == "127.0.0.1:1"


@pytest.mark.parametrize(
    ("options", "installed", "status", "words"),
    [
        ("--ray {closed}", False, 2, "pip install '.[ray]'"),
        ("--ray {closed}", True, 1, "no Ray cluster answers at 127.0.0.1:"),
        ("--ray auto", True, 2, "not through ray://"),
        ("--ray local", True, 2, "HOST:PORT"),
        ("--ray ray://{closed}", True, 2, "not through ray://"),
        ("--ray {closed} --device cuda:1", True, 2, "--device is one of"),
        ("--ray-wait 1m", True, 2, "name one with --ray"),
    ],
)
def test_mistakes_get_one_line(monkeypatch, options, installed, status, words):
    monkeypatch.setattr("cubek.cluster.link.find_spec", lambda name: installed)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unheard.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", f"ray://{closed}")
        done = call(f"cubek-tune sweep {ONE} {options.format(closed=closed)}")
    (line,) = done.err.splitlines()
    assert done.status == status and words in line
