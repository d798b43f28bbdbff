"""The one module that uses `torch.cuda`, and what is built on it."""

import gc
import pickle
import re
import sys
from pathlib import Path

import pynvml
import pytest
import torch

import cubek
from cubek.autotune.measure.timers import GraphTimer
from cubek.kernels import cuda
from cubek.kernels.discovery import find_device, find_devices
from cubek.kernels.gpu.device import CardDevice, GpuDevice
from tests.gpu.fake_cuda import GIB, FakeCuda, h100

pytestmark = pytest.mark.torch


@pytest.fixture
def card(monkeypatch):
    cards = [h100(uuid=f"made-up-{index}", pci_bus_id=0x1B + index) for index in range(3)]
    return FakeCuda(monkeypatch, cards)


def test_no_other_module_uses_torch_cuda():
    package = Path(cubek.__file__).parent
    users = [p.name for p in package.rglob("*.py") if re.search(r"torch\.cuda\.\w", p.read_text())]
    assert users == ["cuda.py"]


def test_the_probe_reads_only_properties_that_torch_has():
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    declared = stubs.partition("class _CudaDeviceProperties:")[2].partition("\n\n")[0]
    # Torch's stubs leave out the opt-in limit and the PCI address. We can do without either.
    optional = {"shared_memory_per_block_optin", "pci_domain_id", "pci_bus_id", "pci_device_id"}
    for name in {*vars(h100()), "gcnArchName"} - optional:
        assert f" {name}:" in declared


def test_an_nvidia_card_is_probed(card):
    hardware = CardDevice(0).hardware
    assert (hardware.id, hardware.arch, hardware.workers) == ("h100-sm90-132cu-80g", "sm_90", 132)
    assert (hardware.shared_bytes, hardware.l2_bytes) == (232448, 50 * 2**20)
    assert {"tma", "wgmma"} <= set(hardware.features)


def test_an_amd_card_is_probed(monkeypatch):
    reported = h100(
        name="AMD Instinct MI300X",
        gcnArchName="gfx942:sramecc+:xnack-",
        multi_processor_count=304,
        total_memory=int(191.98 * GIB),
        warp_size=64,
    )
    del reported.shared_memory_per_block_optin
    FakeCuda(monkeypatch, [reported])
    monkeypatch.setattr(torch.version, "hip", "7.0")
    hardware = CardDevice(0).hardware
    assert (hardware.id, hardware.plane_width, hardware.shared_bytes) == (
        "gfx942-304cu-192g",
        64,
        65536,
    )
    assert "tma" not in hardware.features


def test_auto_is_every_idle_gpu_else_the_cpu(card):
    card.utilization[1], notes = 97, []
    devices = find_devices("auto", notes.append)
    assert [device.name for device in devices] == ["cuda:0", "cuda:2"]
    assert len({device.lock_name for device in devices}) == 2
    assert "cuda:1 is busy" in notes[0]
    assert pickle.loads(pickle.dumps(devices[1])).card == cuda.CudaCard(2)
    card.utilization[:] = [97] * 3
    assert find_device("auto").name == "cpu"
    assert find_device("cuda:1").name == "cuda:1"


@pytest.mark.parametrize("hip", [None, "7.0"])
@pytest.mark.parametrize("visible", ["0,1,2", "1,2,0", "GPU-made-up-0"])
def test_the_card_that_is_watched_is_the_one_that_runs(card, monkeypatch, hip, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setitem(sys.modules, "pynvml" if hip else "amdsmi", None)
    card.utilization[:], card.processes[:] = [97, 97, 0], [2, 1, 1]
    assert [cuda.is_busy(index) for index in range(3)] == [True, True, False]
    assert [cuda.CudaCard(index).others_active() for index in range(3)] == [True, False, False]


@pytest.mark.parametrize("lacking", ["library", "card", "load"])
def test_a_card_that_cannot_report_its_load_counts_as_idle(card, monkeypatch, lacking):
    """Under MIG, CUDA gives a slice's UUID, which is no card's, or a card's that has no load."""
    card.utilization[:], card.processes[:] = [97] * 3, [2] * 3
    if lacking == "library":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    elif lacking == "card":
        torch.cuda.get_device_properties.side_effect = lambda device: h100(uuid="a-slice")
    else:
        unsupported = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        pynvml.nvmlDeviceGetUtilizationRates.side_effect = unsupported
    assert len(find_devices("auto")) == 3
    assert not cuda.CudaCard(0).others_active()
    torch.cuda.synchronize.assert_not_called()


def test_a_replay_gives_device_time_without_the_cost_of_launching_the_graph(card):
    replay_us = cuda.CudaCard(0).capture(
        lambda: [card.launch(10.0, host_us=50.0) for _ in range(4)]
    )
    assert [replay_us() for _ in range(3)] == pytest.approx([40.0] * 3)


def test_no_garbage_is_collected_during_capture(card):
    seen = []
    cuda.CudaCard(0).capture(lambda: seen.append((gc.isenabled(), cuda.is_capturing())))
    assert seen == [(False, True)]
    with pytest.raises(ZeroDivisionError):
        cuda.CudaCard(0).capture(lambda: 1 / 0)
    assert gc.isenabled()


def test_the_graph_timer_ranks_by_device_time_and_records_the_host_apart(card, monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: card.host_us / 1e6)
    device = CardDevice(0)
    device.torch_device = "cpu"
    timer = GraphTimer(device, cubek.MatmulProblem(2048, 2048, 1024, "fp16"), device.card)
    quick_kernel, slow_kernel = timer.race(
        [
            lambda *_, out=None: card.launch(20.0, host_us=90.0),
            lambda *_, out=None: card.launch(30.0, host_us=4.0),
        ]
    )
    assert (quick_kernel.time_us, quick_kernel.host_us) == pytest.approx((20.0, 90.0))
    assert (slow_kernel.time_us, slow_kernel.host_us) == pytest.approx((30.0, 4.0))


@pytest.mark.parametrize(
    ("processes", "load", "active"), [(1, 99, False), (2, 0, False), (2, 99, True)]
)
def test_only_another_process_at_work_is_contention(card, monkeypatch, processes, load, active):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    card.processes[0], card.utilization[0] = processes, load
    assert cuda.CudaCard(0).others_active() is active


def test_a_caller_that_waits_for_its_workers_is_no_other_process(card, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    card.processes[:2], card.utilization[:2] = [2, 3], [99, 99]
    with cuda.waiting():
        assert [cuda.CudaCard(index).others_active() for index in (0, 1)] == [False, True]
    assert cuda.CudaCard(0).others_active()


def test_a_kernel_is_loaded_and_launched_on_its_own_card(card, monkeypatch):
    seen = []

    def prepare(*_):
        seen.append(card.current)
        return lambda *_, out: seen.append(card.current)

    monkeypatch.setattr(GpuDevice, "prepare", prepare)
    CardDevice(2).prepare(None, None, None)(None, None)
    assert (seen, card.current) == ([2, 2], 0)
