"""Run as a script: launches through Triton's own C launcher, and prints what libcuda was asked."""

import ctypes
import json
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
import triton

from benchmarks.host import stub_card
from cubek import ConvProblem, MatmulProblem
from cubek.autotune.measure.operands import random_operands
from cubek.kernels import cuda, selection
from cubek.kernels.gpu import triton_private
from cubek.kernels.gpu.planning import triton_release
from tests.gpu import conv_cases
from tests.gpu.arrangements import BOXED, EARLY
from tests.gpu.blueprints import sized
from tests.gpu.ragged_blueprints import SMALL_LAYER, small_layer

_PARAMETER = re.compile(r"^\s*\.param .*?\.[usb](\d+) [^[\n]*_param_\d+(?:\[(\d+)\])?", re.M)
CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 4, 6  # of cuda.h's launch attributes


class Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint), ("padding", ctypes.c_uint), ("value", ctypes.c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.POINTER(Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


class Driver:
    """Notes each launch in full: its sizes, its stream and the bytes of every parameter."""

    def __init__(self):
        self._libcuda, self._parameter_bytes = stub_card.install(), {}
        self._launches, self.stream = [], 0
        triton.runtime.driver.active.get_current_stream = lambda device: self.stream
        triton.knobs.runtime.kernel_load_end_hook.add(self._loaded)
        arguments = (ctypes.POINTER(Config), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
        self._callback = ctypes.CFUNCTYPE(None, *arguments)(self._launched)
        self._libcuda.watch_launches(self._callback)

    def _loaded(self, module, function, name, files, digest):
        found = _PARAMETER.findall(Path(files[f"{name}.ptx"]).read_text())
        self._parameter_bytes[function] = [int(bits) // 8 * int(n or 1) for bits, n in found]

    def _launched(self, config, function, parameters):
        sizes = enumerate(self._parameter_bytes[function])
        values = [ctypes.string_at(parameters[index], size) for index, size in sizes]
        self._launches.append((config[0].sizes[:], config[0].stream, function, values))
        attributes = config[0].attributes[: config[0].attribute_count]
        self.attributes = {each.id: each.value[0] for each in attributes}

    @property
    def tensor_maps(self):
        return ctypes.c_int.in_dll(self._libcuda, "tensor_maps").value

    @property
    def device(self):
        """That of this thread's context."""
        index = ctypes.c_int()
        assert self._libcuda.cuCtxGetDevice(ctypes.byref(index)) == 0
        return index.value

    def told_by(self, launch, *operands):
        self._launches = []
        launch(*operands)
        return self._launches


def check_against_triton(driver, prepare, a, b):
    """With a hook, Triton's own Python launches. Without, the driver must be told the same."""
    launch, runtime, names = prepare(), triton.knobs.runtime, []
    with patch.object(triton_private, "_c_entry", return_value=None):
        unread = prepare()

    def hook(metadata):
        names.append(metadata.get()["name"])

    seen, other_a, other_b = [], a.clone(), b.clone()
    for driver.stream, operands in enumerate([(a, b), (other_a, b), (a, other_b), (a, b)]):
        seen.append(told := driver.told_by(launch, *operands))
        assert all(stream == driver.stream and len(values) > 4 for _, stream, _, values in told)
        assert driver.told_by(unread, *operands) == told
        for chain in (runtime.launch_enter_hook, runtime.launch_exit_hook):
            chain.add(hook)
            assert driver.told_by(launch, *operands) == told
            chain.remove(hook)
        with patch.object(runtime, "launch_enter_hook", hook):
            assert driver.told_by(launch, *operands) == told
    assert len(names) == 3 * sum(map(len, seen))
    assert len({repr([values for *_, values in told]) for told in seen}) == 3

    maps = driver.tensor_maps
    with patch.object(triton.backends.nvidia.driver.CudaLauncher, "__call__", None):
        launch(other_a, other_b)
    assert driver.tensor_maps == maps
    alive = weakref.ref(other_a)
    del other_a
    assert alive() is None


def check_from_new_threads(driver, prepare, a, b):
    """Each has no context yet, as in autograd's threads or a server's, and new addresses."""
    launch, operands = prepare(), []
    with patch.object(triton_private, "_c_entry", return_value=None):
        unread = prepare()

    def in_a_new_thread(launch):
        operands.append((a.clone(), b.clone()))
        with ThreadPoolExecutor(1) as thread:
            told = thread.submit(driver.told_by, launch, *operands[-1]).result()
        assert told == driver.told_by(launch, *operands[-1]) != []

    in_a_new_thread(launch)
    in_a_new_thread(unread)
    with patch.object(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None):
        in_a_new_thread(launch)
    # Where there is a context, a launch costs no call of ours to the driver.
    with patch.object(cuda, "_libcuda", None):
        launch(a.clone(), b.clone())


def check_which_context(driver):
    def device_after(*indices):
        for index in indices:
            cuda.ensure_context(index)
        return driver.device

    for indices in [(3,), (3, 0)]:  # one that is current stays so
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(device_after, *indices).result() == 3


def check_arrangements(driver, device):
    """A third descriptor, a dependent launch and a cluster all reach the driver."""
    cubes = 1 + triton_release.is_at_least(triton_release.HAS_CLUSTERS)
    problem, knobs = MatmulProblem(600, 136, 72, "bf16"), {"cluster": 2} if cubes > 1 else {}
    shape = ("matmul_specialized_tma_cmma", (128, 128, 32), 8, 2, knobs)
    blueprint = sized(device, problem, *shape, **BOXED, **EARLY)
    prepare = partial(selection.prepare, device, problem, blueprint, problem.geometry)
    operands, before = random_operands(problem, "cpu")[:2], driver.tensor_maps
    [(sizes, *_)] = driver.told_by(prepare(), *operands)
    assert sizes[:4] == [12 if cubes > 1 else 10, 1, 1, 384]
    assert driver.tensor_maps - before == 3
    assert driver.attributes[PROGRAMMATIC_SERIALIZATION] == 1
    assert driver.attributes.get(CLUSTER_DIMENSION, 1) == cubes
    check_against_triton(driver, prepare, *operands)


def check_layer(driver, device):
    """Its first product has a pointer ahead of a descriptor."""
    operands, before = random_operands(SMALL_LAYER, "cpu"), driver.tensor_maps
    launch = selection.prepare(device, SMALL_LAYER, small_layer(device), SMALL_LAYER.geometry)
    told = driver.told_by(launch, *operands)
    assert [sizes[0] for sizes, *_ in told] == [3, 3, 3, 4]
    assert driver.tensor_maps - before == 3
    with patch.object(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None):
        assert driver.told_by(launch, *operands) == told


def main():
    driver, device = Driver(), stub_card.StubCard()
    # So that one call's output and scratch lie where the last one's did.
    allocators = torch._C._dynamo.guards
    allocators._empty_strided_cpu = cache(allocators._empty_strided_cpu)
    matmul = MatmulProblem(72, 40, 136, "bf16", batch=2, b_layout="col"), sized
    conv = ConvProblem((1, 8, 6, 6), (40, 8, 3, 3), "fp16"), conv_cases.sized
    launches, maps = [], 0
    for strategy, split_k in json.loads(sys.argv[1]):
        problem, planned = conv if strategy.startswith("conv") else matmul
        blueprint = planned(device, problem, strategy, split_k=split_k)
        prepare = partial(selection.prepare, device, problem, blueprint, problem.geometry)
        operands, before = random_operands(problem, "cpu")[:2], driver.tensor_maps
        launches += [sizes[:4] for sizes, *_ in driver.told_by(prepare(), *operands)]
        maps += driver.tensor_maps - before
        check_against_triton(driver, prepare, *operands)
        check_from_new_threads(driver, prepare, *operands)
    assert PROGRAMMATIC_SERIALIZATION not in driver.attributes
    check_arrangements(driver, device)
    check_layer(driver, device)
    check_which_context(driver)
    print(json.dumps({"launches": launches, "tensor_maps": maps}))


if __name__ == "__main__":
    main()
