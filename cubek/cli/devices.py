"""`cubek-tune devices`."""

from cubek.cli import app, display
from cubek.core.codec import encode
from cubek.core.errors import Refusal
from cubek.core.hardware import GIB, Origin
from cubek.kernels.device import Device
from cubek.kernels.discovery import all_devices

_STATUS = {Origin.PROBED: "present", Origin.SIMULATED: "simulated", Origin.CATALOGUE: "absent"}
_LEGEND = "simulated: proves results, not speed; absent: plans and compiles, runs nothing"


def _device_row(device: Device) -> list[object]:
    hardware = device.hardware
    return [
        device.name,
        _STATUS[hardware.origin],
        hardware.arch,
        hardware.workers,
        f"{hardware.memory_bytes / GIB:.0f}",
        " ".join(hardware.features),
    ]


def devices_command(as_json: app.Json = False) -> None:
    """List what --device can name."""
    devices = all_devices()
    compilers = [device.compiler() for device in devices]
    if as_json:
        documents = [
            {"device": device.name, **encode(device.hardware)}
            | {"compiler": None if isinstance(compiler, Refusal) else compiler}
            for device, compiler in zip(devices, compilers, strict=True)
        ]
        display.print_json({"devices": documents})
    else:
        headers = ("device", "status", "arch", ">cores", ">GiB", "features")
        display.print_table(headers, map(_device_row, devices))
        print()
        for device in devices:
            if device.hardware.id != device.name:
                print(f"{device.name}: its results are stored under {device.hardware.id}")
        print(_LEGEND)
    missing = [str(compiler) for compiler in compilers if isinstance(compiler, Refusal)]
    for note in dict.fromkeys([*missing, *(note for device in devices for note in device.notes())]):
        display.note(note)
