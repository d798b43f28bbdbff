"""From the name that a user gives to the devices that it means."""

import re
from collections.abc import Callable
from functools import cache

from cubek.core.errors import CubekError, InputError
from cubek.core.hardware import Hardware
from cubek.core.toolchain import Toolchain
from cubek.kernels.cpu.device import CpuDevice
from cubek.kernels.device import Device
from cubek.kernels.gpu.catalogue import CATALOGUE
from cubek.kernels.gpu.device import CardDevice, GpuDevice, InterpreterDevice, StandInDevice

_ON_THE_HOST: dict[str, Callable[[], Device]] = {
    "cpu": CpuDevice,
    "interpreter": InterpreterDevice,
    "stand-in": StandInDevice,
}


def all_devices() -> list[Device]:
    from cubek.kernels import cuda

    cards = [f"cuda:{index}" for index in range(cuda.count())]
    return [find_device(name) for name in (*cards, *_ON_THE_HOST, *CATALOGUE)]


def find_devices(names: str, tell: Callable[[str], None] = lambda note: None) -> list[Device]:
    """The devices of a comma-separated list. `auto` is every idle GPU, else the CPU."""
    found: dict[str, Device] = {}
    for name in names.lower().replace(" ", "").split(","):
        devices = _idle(name, tell) if name in ("auto", "cuda", "gpu") else [_named(name)]
        found |= {device.name: device for device in devices}
    return list(found.values())


def find_device(name: str, tell: Callable[[str], None] = lambda note: None) -> Device:
    return find_devices(name, tell)[0]


def device_for(hardware: Hardware) -> Device:
    """A handle that plans and compiles for `hardware`, whether or not it is present."""
    if hardware.kind == "cpu":
        return CpuDevice(hardware)
    return _named(hardware.id) if hardware.id in _ON_THE_HOST else GpuDevice(hardware.id, hardware)


@cache
def current_toolchain(hardware: Hardware, built_with: str | None = None) -> Toolchain:
    """What a sweep would be measured with here, whether or not the device is present."""
    device = device_for(hardware)
    return device.toolchain(built_with or device.installed_compiler())


def _named(name: str) -> Device:
    if name in _ON_THE_HOST:
        return _ON_THE_HOST[name]()
    if name in CATALOGUE:
        return GpuDevice(name, CATALOGUE[name])
    if match := re.fullmatch("cuda:([0-9]{1,4})", name):
        from cubek.kernels import cuda

        if int(match[1]) < cuda.count():
            return CardDevice(int(match[1]))
        raise InputError(
            f"there is no {name}: torch sees {cuda.count()} GPUs; see `cubek-tune devices`"
        )
    raise InputError(
        f"unknown device {name!r}; use auto, cuda:N, {', '.join([*_ON_THE_HOST, *CATALOGUE])}"
    )


def _idle(name: str, tell: Callable[[str], None]) -> list[Device]:
    from cubek.kernels import cuda

    cards = range(cuda.count())
    busy = [index for index in cards if cuda.is_busy(index)]
    for index in busy:
        tell(f"cuda:{index} is busy and is left out; name it with --device to use it anyway")
    if idle := [index for index in cards if index not in busy]:
        return [CardDevice(index) for index in idle]
    if name == "auto":
        return [CpuDevice()]
    if cards:
        raise CubekError("every GPU is busy; wait, or name one, as in --device cuda:0")
    raise InputError("torch sees no GPU; use --device cpu, or see `cubek-tune devices`")
