"""An executor and a sink with no process and no file, for testing what a sweep decides."""

import threading
from collections import defaultdict

from cubek.autotune.interfaces import Race
from cubek.autotune.sweep.run import sweep
from cubek.autotune.sweep.tuner import Observer, Options
from cubek.autotune.workers import turns
from cubek.core.result import Finalist, Timing
from cubek.core.trial import State, Trial
from cubek.ops.matmul.problem import MatmulProblem
from tests.autotune.planted import PlantedDevice, name_of

PROBLEM = MatmulProblem(8, 8, 8)
VENDOR_US = 100.0


class MemorySink:
    def __init__(self):
        self._trials = defaultdict(dict)
        self._results = defaultdict(dict)

    def add_device(self, hardware):
        pass

    def add_trial(self, device, problem, toolchain, trial):
        self._trials[device, problem, toolchain][trial.blueprint] = trial

    def trials(self, device, problem, toolchain):
        return list(self._trials[device, problem, toolchain].values())

    def toolchains(self, device, problem):
        tried = reversed(self._trials.items())
        return [key[2] for key, trials in tried if key[:2] == (device, problem) and trials]

    def put_result(self, result):
        results = self._results[result.device, result.problem]
        results.pop(result.toolchain, None)
        results[result.toolchain] = result

    def results(self, device, problem):
        return list(reversed(self._results[device, problem].values()))

    def problems(self, device):
        return [key[1] for key, results in self._results.items() if key[0] == device and results]


class ScriptedExecutor:
    """`script` gives each candidate's time, or the state that it fails in."""

    compilers = 1

    def __init__(self, script, *, contended=False, fails_in_race=(), code=None, **device):
        self.device = PlantedDevice(script, **device)
        self.script, self.contended, self.fails_in_race = script, contended, fails_in_race
        self.code = code or {}  # fingerprints, by name
        self.batches, self.measured, self.leaders, self.races = [], [], [], []
        self.before_trial = lambda problem, name: None
        self.is_busy = lambda name: False  # during a trial
        self.tell = lambda note: None
        self.closed = threading.Event()

    def turn(self):
        return turns.turn(self.device, self.tell, self.closed)

    def trials(self, problem, blueprints, leader, screen):
        self.batches.append(len(blueprints))
        for blueprint in blueprints:
            if screened := screen(blueprint, self.device.built(blueprint)):
                yield screened
                continue
            self.before_trial(problem, name := name_of(blueprint))
            self.measured.append(name)
            self.leaders.append(leader())
            code = self.code.get(name, "")
            if isinstance(end := self.script[name], State):
                yield Trial(blueprint, end, "planted", fingerprint=code)
            else:
                busy = self.is_busy(name)
                yield Trial(blueprint, State.OK, "", (end,), (VENDOR_US,), None, busy, code)

    def identities(self, problem, blueprints):
        return [self.device.built(blueprint).identity for blueprint in blueprints]

    def fingerprints(self, problem, blueprints):
        return [self.code.get(name_of(blueprint), "") for blueprint in blueprints]

    def race(self, problem, entrants):
        blueprints = {name_of(trial.blueprint): trial.blueprint for trial in entrants}
        self.races.append(list(blueprints))
        if failing := [blueprints[name] for name in self.fails_in_race if name in blueprints]:
            return [Trial(blueprint, State.CRASH, "planted") for blueprint in failing]
        finalists = (
            Finalist(t.blueprint, Timing(self.script[name_of(t.blueprint)], 0.0), t.fingerprint)
            for t in entrants
        )
        return Race(tuple(finalists), Timing(VENDOR_US, 0.0), self.contended)

    def close(self):
        self.closed.set()


class Notes(Observer):
    def __init__(self):
        self.said = []

    def note(self, message):
        self.said.append(message)


def tune(executor, sink, observer=None, **options):
    """The outcome of sweeping one problem."""
    (outcome,) = sweep([PROBLEM], [executor], sink, Options(**options), observer).outcomes
    return outcome


def winner(outcome):
    return name_of(outcome.result.winner().blueprint)
