"""A cluster with no Ray and no process: real stations, around scripted executors."""

import itertools
from dataclasses import replace

from cubek.autotune.interfaces import DeviceLostError
from cubek.cluster.link import Node
from cubek.cluster.station import Station
from tests.autotune.planted import TOOLCHAIN, PlantedDevice
from tests.autotune.scripted import ScriptedExecutor

SCRIPT = {"a": 50.0, "b": 40.0, "c": 30.0, "d": 60.0, "e": 70.0}
NO_SOURCE = replace(TOOLCHAIN, source=PlantedDevice()._source_digest())


class Machine:
    """A node. `before_trial(station, problem, name)` runs as each trial begins."""

    def __init__(self, name, script=SCRIPT, *, cpus=4, gpus=0, driver="", **device):
        self.node = Node(f"{name}-id", name, cpus, gpus)
        self.script, self.driver = script, driver
        self.device = {"toolchain": NO_SOURCE} | device
        self.alive, self.fails_to_open = True, None
        self.before_trial = lambda station, problem, name: None
        self.stations = []


class ScriptedStation(Station):
    def __init__(self, machine, cluster, resources):
        super().__init__()
        self.machine, self.cluster, self.resources, self.alive = machine, cluster, resources, True

    def _make_executor(self, name, sharers, setup):
        def before_trial(problem, candidate):
            self.machine.before_trial(self, problem, candidate)
            self.cluster.measured.append((self.machine.node.name, problem, candidate))

        if self.machine.fails_to_open:
            raise self.machine.fails_to_open
        self.asked = name, sharers
        self.executor = ScriptedExecutor(self.machine.script, **self.machine.device)
        self.executor.before_trial = before_trial
        self.executor.device.driver = self.machine.driver
        self.executor.device.recordings = tuple(self._unpack(setup.recordings))
        return self.executor


class MadeUpCluster:
    """A `RayLink`. An answer that was on its way when the actor or its node died is lost."""

    def __init__(self, *machines):
        self.machines, self.measured, self.closed = list(machines), [], False
        self.before_look = lambda: None
        self.after_call = lambda station: None
        self._stations, self._numbers = {}, itertools.count()

    def nodes(self):
        self.before_look()
        return [machine.node for machine in self.machines if machine.alive]

    def launch(self, node, cpus, gpus):
        (machine,) = (each for each in self.machines if each.node == node)
        machine.stations.append(station := ScriptedStation(machine, self, (cpus, gpus)))
        self._stations[actor := next(self._numbers)] = station
        return actor

    def call(self, actor, request, timeout_s):
        station = self._stations[actor]
        answer = station.alive and station.machine.alive and station.answer(request)
        survived = station.alive and station.machine.alive
        self.after_call(station)
        if not survived:
            raise DeviceLostError("planted")
        return answer

    def kill(self, actor):
        self._stations[actor].alive = False

    def close(self):
        self.closed = True
