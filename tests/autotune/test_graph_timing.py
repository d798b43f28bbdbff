"""Timing and racing on a card whose launches return before their work is done."""

from types import SimpleNamespace

import pytest
import torch

from cubek.autotune.measure import bench, timers
from cubek.autotune.measure.bench import Bench
from cubek.autotune.measure.timers import GraphTimer, WallTimer, timer_for
from cubek.core.trial import State
from cubek.ops.matmul.problem import MatmulProblem
from cubek.ops.matmul.vendor import racing
from tests.autotune.planted import PlantedDevice, blueprint, name_of

pytestmark = pytest.mark.torch

PROBLEM = MatmulProblem(16, 16, 16)


class AsynchronousCard:
    """Two clocks: a launch advances the host's and queues work for the device's."""

    def __init__(self):
        self.host_us = self.busy_until_us = 0.0
        self.graph = None
        self.replays = 0
        self.visitors = []  # an answer for each time that it is asked

    def enqueue(self, device_us):
        if self.graph is None:
            self.busy_until_us = max(self.busy_until_us, self.host_us) + device_us
        else:
            self.graph.append(device_us)

    def activate(self):
        pass

    def synchronize(self):
        assert self.graph is None, "synchronizing ends a capture"
        self.host_us = max(self.host_us, self.busy_until_us)

    def capture(self, work):
        graph = self.graph = []
        work()
        self.graph = None

        def replay_us():
            self.replays += 1
            self.enqueue(sum(graph))
            self.synchronize()
            return sum(graph)

        return replay_us

    def others_active(self):
        return bool(self.visitors) and self.visitors.pop(0)

    def launcher(self, *device_us, host_us=1.0):
        def launch(a, b, out=None):
            self.host_us += host_us
            for kernel_us in device_us:
                self.enqueue(kernel_us)
            return torch.matmul(a, b, out=out)

        return launch


class CardedDevice(PlantedDevice):
    """A candidate's name is its time on the card."""

    def __init__(self, card, **hardware):
        super().__init__(["10", "11", "20", "50"], kind="gpu", **hardware)
        self._card = card

    @property
    def card(self):
        return self._card

    def activate(self):
        pass

    def prepare(self, problem, planted, geometry):
        return self._card.launcher(float(name_of(planted)))


@pytest.fixture
def card(monkeypatch):
    card = AsynchronousCard()
    monkeypatch.setattr(timers, "time", SimpleNamespace(perf_counter=lambda: card.host_us / 1e6))
    vendor = card.launcher(40.0)
    monkeypatch.setattr(bench, "vendor_for", lambda _: vendor)
    return card


@pytest.fixture
def loaded(card):
    before = torch.backends.cuda.matmul.fp32_precision
    hosted = Bench(CardedDevice(card))
    hosted.load(PROBLEM)
    yield hosted
    hosted._held.close()
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_a_card_is_timed_by_graphs_and_a_cpu_by_the_wall_clock(card):
    assert type(timer_for(CardedDevice(card), PROBLEM)) is GraphTimer
    assert type(timer_for(PlantedDevice(), PROBLEM)) is WallTimer


@pytest.mark.parametrize("host_us", [1.0, 500.0])
def test_a_slow_launcher_changes_no_device_ranking_but_shows_in_host_time(card, host_us):
    launches = [card.launcher(10.0, host_us=host_us), card.launcher(12.0, host_us=3.0)]
    fast, slow = timer_for(CardedDevice(card), PROBLEM).race(launches)
    assert (fast.time_us, fast.host_us) == (10.0, host_us)
    assert (slow.time_us, slow.host_us) == (12.0, 3.0)
    assert fast.beats(slow, captured=True)
    assert fast.beats(slow, captured=False) == (host_us == 1.0)


def test_everything_that_a_launch_enqueues_is_inside_its_time(card):
    zero_multiply_reduce = card.launcher(2.0, 7.0, 4.0)
    timings = timer_for(CardedDevice(card), PROBLEM).race([zero_multiply_reduce, card.launcher(10)])
    assert [timing.time_us for timing in timings] == [13.0, 10.0]


@pytest.mark.parametrize("l2_bytes", [2**10, 2**13, 2**20])
def test_replays_rotate_over_distinct_operand_copies_totalling_twice_the_l2(card, l2_bytes):
    captured = []

    def launch(*tensors, out):
        if card.graph is not None:
            captured.append(tuple((t.data_ptr(), t.data_ptr() + t.nbytes) for t in (*tensors, out)))

    timer_for(CardedDevice(card, l2_bytes=l2_bytes), PROBLEM).sampler(launch)
    copies = list(dict.fromkeys(captured))
    assert captured == copies * (len(captured) // len(copies))
    spans = sorted(span for copy in copies for span in copy)
    assert all(spans[i][1] <= spans[i + 1][0] for i in range(len(spans) - 1))
    total = sum(end - start for start, end in spans)
    assert 2 * l2_bytes <= total < 2 * l2_bytes + PROBLEM.operand_bytes


@pytest.mark.parametrize(("name", "samples"), [("50", 1), ("20", 2), ("11", 7)])
def test_clear_losers_are_dropped_early(loaded, name, samples):
    trial = loaded.trial(blueprint(name), leader=10 / 40)
    assert trial.state == State.OK
    assert trial.samples_us == (float(name),) * samples
    assert trial.vendor_samples_us == (40.0,) * samples


def test_a_wrong_candidate_is_never_timed(loaded, card, monkeypatch):
    monkeypatch.setattr(CardedDevice, "prepare", lambda *_: lambda a, b, out: out.zero_())
    before = card.replays
    trial = loaded.trial(blueprint("10"), leader=None)
    assert (trial.state, trial.samples_us, card.replays) == (State.WRONG_RESULT, (), before)


@pytest.mark.parametrize(("visitors", "contended"), [([True, False], False), ([True] * 9, True)])
def test_a_disturbed_race_is_run_again_and_flagged_if_it_stays_so(
    loaded, card, visitors, contended
):
    entrants = [loaded.trial(blueprint(name), None) for name in ("20", "10")]
    card.visitors = list(visitors)
    race = loaded.race(entrants)
    assert race.contended == contended
    assert [(name_of(f.blueprint), f.timing.time_us) for f in race.finalists] == [
        ("20", 20.0),
        ("10", 10.0),
    ]
    assert race.vendor.time_us == 40.0


@pytest.mark.parametrize(("precision", "ambient"), [("ieee", "tf32"), ("tf32", "ieee")])
def test_the_vendor_runs_at_the_precision_of_the_problem(card, monkeypatch, precision, ambient):
    setting, timed, seen = torch.backends.cuda.matmul, card.launcher(40.0), set()

    def vendor(*tensors, out=None):
        seen.add(setting.fp32_precision)
        return timed(*tensors, out)

    monkeypatch.setattr(bench, "vendor_for", lambda _: vendor)
    with racing(ambient):
        hosted = Bench(CardedDevice(card))
        hosted.load(MatmulProblem(16, 16, 16, precision=precision))
        hosted.race([hosted.trial(blueprint("10"), None)])
        hosted._held.close()
    assert seen == {precision}


def test_a_wrong_vendor_has_its_error_recorded_and_still_races(card, monkeypatch):
    timed = card.launcher(40.0)
    monkeypatch.setattr(
        bench, "vendor_for", lambda _: lambda a, b, out=None: timed(a, b, out).mul_(1.25)
    )
    hosted = Bench(CardedDevice(card))
    hosted.load(PROBLEM)
    race = hosted.race([])
    hosted._held.close()
    assert (race.vendor.time_us, race.vendor.error) == (40.0, 0.25)
