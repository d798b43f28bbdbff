"""`cubek-tune engine` and its search, with an engine of empty files and a card of made-up times."""

import copy
import json
import os
import subprocess
from contextlib import nullcontext
from dataclasses import replace

import pytest

from cubek.autotune.interfaces import Race
from cubek.cli import sweep, sweep_devices
from cubek.core.hardware import Origin
from cubek.core.result import Finalist, Timing
from cubek.core.trial import State, Trial
from cubek.kernels.discovery import find_device
from cubek.ops.engine import files, recording
from cubek.ops.engine.installed import MODULES, SERIES, installed
from cubek.ops.engine.output import VARIABLES
from cubek.ops.engine.space import BLOCKS
from tests.cli.commands import call
from tests.engines.test_engine_sources import DENSE, SGLANG_MOE, VLLM_MOE, log

pytestmark = [pytest.mark.torch, pytest.mark.triton]

MOE = "E=8,N=512,device_name=NVIDIA_H100.json"
OTHER = "E=8,N=1024,device_name=NVIDIA_H100.json"
DEFAULT_US, USUAL_US = 100.0, 80.0


def entry(m=16, n=64, k=64, **more):
    return dict(zip(BLOCKS, (m, n, k), strict=True)) | {"GROUP_SIZE_M": 8} | more


DEFAULT = entry(64, 64, 32)


def put(path, entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(entries))
    return path


def load(path):
    return json.loads(path.read_text())


class Card:
    """A config takes the time that its knob `us` says, and is wrong where that is 0."""

    compilers = 1

    def __init__(self, name):
        self.device = copy.copy(find_device("interpreter"))
        self.device.hardware = replace(
            self.device.hardware, id="card", name=name, origin=Origin.PROBED
        )
        self.tried, self.usual_us, self.contended = [], USUAL_US, False

    def trials(self, problem, blueprints, leader, screen):
        for each in blueprints:
            self.tried.append((problem.tokens, each.knobs))
            if time_us := each.knobs.get("us", self.usual_us):
                yield Trial(each, State.OK, "", (float(time_us),), (DEFAULT_US,))
            else:
                yield Trial(each, State.WRONG_RESULT)

    def race(self, problem, entrants):
        finalists = tuple(Finalist(x.blueprint, Timing(x.samples_us[0], 0.0)) for x in entrants)
        return Race(finalists, Timing(DEFAULT_US, 0.0), self.contended)

    def identities(self, problem, blueprints):
        return [""] * len(blueprints)

    fingerprints, turn, close = identities, nullcontext, tuple


@pytest.fixture
def card(tmp_path, monkeypatch):
    for (engine, _), modules in MODULES.items():
        for module in (*modules, f"{engine}.__init__"):
            put(tmp_path / "site" / f"{module.replace('.', '/')}.py", {})
        (about := tmp_path / "site" / f"{engine}-0.dist-info").mkdir(exist_ok=True)
        (about / "METADATA").write_text(f"Name: {engine}\nVersion: {SERIES[engine]}.0\n")
        monkeypatch.delenv(VARIABLES[engine], raising=False)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    card = Card("NVIDIA H100")

    def executors(_, devices, tell):
        (card.device,) = devices
        return [card]

    monkeypatch.setattr(sweep, "share_imports", tuple)
    monkeypatch.setattr(sweep, "find_devices", lambda *_: [card.device])
    monkeypatch.setattr(sweep_devices.Timeouts, "executors", executors)
    monkeypatch.setattr(recording, "defaults", lambda _, asked: dict.fromkeys(asked, DEFAULT))
    return card


@pytest.fixture
def tune(card, tmp_path):
    def tune(engine="vllm", flags="--tokens 1,64", text="", folder="out", db="store.db"):
        text = text or log({"vllm": VLLM_MOE, "sglang": SGLANG_MOE}[engine], MOE)
        (tmp_path / "log").write_text(text, errors="surrogateescape")
        line = f"cubek-tune engine {engine} log --hidden 256 --top-k 2 --trials 3 --db {db} {flags}"
        return call(line, "-o", folder)

    return tune


def test_the_file_is_whole_and_a_second_run_changes_nothing(tune, card, tmp_path):
    done = tune(folder="it's $HOME")
    written = load(path := tmp_path / "it's $HOME" / MOE)
    assert list(written) == list(map(str, files.TOKENS))
    assert [int(key) for key in written if written[key] != DEFAULT] == [1, 64]
    assert (64, written["64"]) in card.tried and "1.25x" in done.out
    script = f"{done.out.splitlines()[-1]}; printenv VLLM_TUNED_CONFIG_FOLDER"
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{path.parent}\n"
    card.tried.clear()
    assert tune(flags="--tokens 1,64 --json", folder=path.parent).json["files"] == [str(path)]
    assert (card.tried, load(path), [*path.parent.glob("*.bak")]) == ([], written, [])


def test_a_default_that_wins_is_written_and_not_tried_again(tune, card, tmp_path):
    card.usual_us = 99
    assert tune().status == 0
    assert all(each == DEFAULT for each in load(tmp_path / "out" / MOE).values())
    card.tried.clear()
    assert (tune().status, card.tried) == (0, [])


def test_every_earlier_entry_races_and_stays_unless_it_loses(tune, tmp_path, monkeypatch):
    mine = {"1": entry(us=81), "2": entry(us=0), "4": entry(us=90), "8": entry(us=90)}
    mine |= {"16": entry(us=90), "triton_version": "3.4.0", "9000": entry(128)}
    path = put(tmp_path / "out" / MOE, mine)
    put(installed("vllm").shipped("moe") / MOE, {"4": entry(us=95), "8": entry(us=50)})
    put(tmp_path / "old" / MOE, {"8": entry(us=95), "16": entry(us=40)})
    other = put(tmp_path / "old" / OTHER, {"1": entry()})
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "old")
    refused = tune()
    assert (refused.status, load(path)) == (2, mine) and "would replace" in refused.err
    (tmp_path / "out" / ".cubek.lock").write_text(str(tmp_path / "old"))
    path.touch()
    done = tune(flags="--tokens 1..16 --trials 6")
    written = load(path)
    assert [written[key].get("us") for key in ("1", "2", "4", "8", "16")] == [
        81,
        None,
        None,
        50,
        40,
    ]
    assert (written["32"], written["9000"]) == (mine["16"], mine["9000"])
    assert written["triton_version"] == "3.4.0" and "for 2 tokens did not pass" in done.err
    assert [load(each) for each in path.parent.glob("*.bak")] == [mine]
    assert load(path.parent / OTHER) == load(other)


def test_a_folder_builds_on_the_live_one_until_that_changes(tune, tmp_path, monkeypatch):
    live = put(tmp_path / "live" / MOE, {"1": entry(us=90)})
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "live")
    assert [tune(flags=f"--tokens {tokens}").status for tokens in (1, 2)] == [0, 0]
    assert load(tmp_path / "out" / MOE)["512"] == entry(us=90)
    os.utime(live, (0, live.stat().st_mtime + 3600))
    assert "would replace" in tune().err


def test_an_entry_that_fails_at_one_count_is_kept_at_none(tune, tmp_path):
    wrong, other = entry(us=0), entry(us=90)
    path = put(tmp_path / "out" / MOE, {"1": wrong, "4096": other, "8192": wrong})
    assert tune(flags="--tokens 1").status == 0
    written = load(path)
    assert wrong not in written.values()
    assert (written["2"], written["4096"], written["8192"]) == (DEFAULT, other, DEFAULT)


def test_a_shape_with_a_down_file_of_vllms_is_left_before_any_trial(tune, card, tmp_path):
    put(installed("vllm").shipped("moe") / MOE.replace(".json", "_down.json"), {"1": entry()})
    done = tune()
    assert (done.status, card.tried) == (2, []) and "cannot be raced" in done.err
    assert tune(text=log(VLLM_MOE, MOE, OTHER)).status == 0
    assert [each.name for each in (tmp_path / "out").glob("*.json")] == [OTHER]


def test_a_disturbed_race_changes_no_entry(tune, card, tmp_path):
    path, card.contended = put(tmp_path / "out" / MOE, {"1": entry(us=120)}), True
    assert "another process used the device" in tune().err
    assert all(each == entry(us=120) for each in load(path).values())


def test_sglang_still_finds_what_it_ships(tune, card, tmp_path):
    shipped, down = installed("sglang").shipped("moe"), MOE.replace(".json", "_down.json")
    put(shipped / "triton_2_9_0" / OTHER, {"1": entry(32)})
    put(shipped / "triton_2_10_0" / OTHER, {"1": entry(64)})
    put(shipped / "triton_3_1_0" / MOE, {"1": entry(us=50), "64": entry(us=90)})
    put(shipped / "triton_3_2_0" / down, {"1": entry(n=128, USE_TMA=True)})
    assert tune("sglang").out.endswith(f"export SGLANG_MOE_CONFIG_DIR={tmp_path / 'out'}\n")
    found = files.listing(tmp_path / "out/configs", card.device.compiler())
    assert load(found[OTHER]) == {"1": entry(64)}
    assert found[MOE].parent.name == files.version_folder(card.device.compiler())
    first, second = load(found[MOE]), load(found[down])
    assert (first["1"], second["1"]) == (entry(us=50), entry(n=128, USE_TMA=True))
    assert first["64"] == second["64"] != entry(us=90)


def test_dense_files_are_copied_into_the_package_by_the_printed_line(tune, tmp_path):
    name = "N=256,K=512,device_name=NVIDIA_H100,dtype=fp8_w8a8,block_shape=[128, 128].json"
    shipped = put(installed("sglang").shipped("dense") / name, {"8192": entry(us=90)})
    done = tune("sglang", text=log(DENSE, name))
    assert "export" not in done.out and len(load(shipped)) == 1
    subprocess.run(["sh", "-c", done.out.splitlines()[-1]], check=True)
    assert load(shipped) == load(tmp_path / "out" / name)
    assert load(shipped)["8192"] == entry(us=90) != load(shipped)["64"]


def test_shards_add_up_in_one_folder_or_through_their_stores(tune, card, tmp_path):
    for part in (1, 2):
        assert tune(flags=f"--tokens 1..8 --shard {part}/2", db=f"{part}.db").status == 0
    shared = load(tmp_path / "out" / MOE)
    assert [int(key) for key in shared if shared[key] != DEFAULT] == [1, 2, 4, 8]
    assert call("cubek-tune merge 1.db 2.db -o all.db").status == 0
    card.tried.clear()
    assert tune(flags="--tokens 1..8", db="all.db", folder="merged").status == 0
    assert (card.tried, load(tmp_path / "merged" / MOE)) == ([], shared)


def test_a_simulated_card_writes_no_file_of_a_real_one(tune, card, tmp_path):
    card.device = find_device("interpreter")
    put(
        installed("vllm").shipped("moe") / MOE.replace("H100", "H100_80GB_HBM3"), {"1": entry(us=9)}
    )
    assert "no engine reads them" in tune().err
    (path,) = (tmp_path / "out").glob("*.json")
    assert path.name == "E=8,N=512,device_name=SIMULATED_interpreter.json"
    assert load(path)["1"] == entry(us=9)


def test_trials_start_from_like_winners(tune, card):
    rare, far = entry(32, 16, 32, GROUP_SIZE_M=64, num_warps=8, num_stages=5), entry(256, 32, 32)
    put(installed("vllm").shipped("moe") / OTHER, {"2": rare, "4096": far})
    assert tune(flags="--tokens 2 --trials 16").status == 0
    blocks = [tuple(knobs[name] for name in BLOCKS) for _, knobs in card.tried]
    assert card.tried[0] == (2, rare) and len(set(blocks)) == 16 and (256, 32, 32) not in blocks


def test_by_default_each_token_count_is_surveyed_before_any_is_searched(tune, card):
    assert tune(flags="--tokens 1,2 --trials 32").status == 0
    counts = [tokens for tokens, _ in card.tried]
    assert counts[:8] == [1] * 4 + [2] * 4 and counts.count(1) == counts.count(2) == 32


def test_a_winner_is_tried_on_the_next_token_count(tune, card, tmp_path):
    put(tmp_path / "out" / MOE, {"2": entry(us=10), "4": entry(us=90)})
    assert tune(flags="--tokens 2,4 --trials 4").status == 0
    assert load(tmp_path / "out" / MOE)["4"] == entry(us=10)


@pytest.mark.parametrize("text", ["", "[1]", '{"1": {"BLOCK_SIZE_M": 1.5}}', '{"note": "mine"}'])
def test_a_damaged_file_stops_the_command_before_any_trial(tune, card, tmp_path, text):
    (path := put(tmp_path / "out" / MOE, {})).write_text(text)
    done = tune()
    assert (done.status, card.tried, path.read_text()) == (2, [], text) and MOE in done.err


def test_a_file_in_the_folders_place_is_refused(tune, card):
    done = tune(folder="log/out")
    assert (done.status, card.tried) == (2, []) and "cannot write" in done.err
