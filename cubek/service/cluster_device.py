"""A node's device as the coordinator sees it: enough to plan with, and the node's toolchain."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from cubek.core.errors import Cause, Refusal
from cubek.core.routine import Routine
from cubek.core.toolchain import Toolchain
from cubek.kernels.device import Device
from cubek.service.cluster_node import Description


class RemoteDevice(Device):
    def __init__(self, description: Description) -> None:
        self._description, there = description, description.device
        self.name, self.hardware, self.driver = there.name, there.hardware, there.driver
        self.torch_device, self.timing = there.torch_device, there.timing
        self.specializes_on_sizes = there.specializes_on_sizes

    def routines(self) -> Sequence[Routine[Any, Any]]:
        return self._description.device.routines()

    def source_files(self) -> Iterable[Path]:
        return self._description.device.source_files()

    def has_our_kernels(self) -> bool:
        """Candidates are listed here and compiled there, so both must have the same source."""
        return self._source_digest() == self._description.toolchain.source

    def compiler(self) -> str | Refusal:
        return self._description.compiler

    def notes(self) -> list[str]:
        return self._description.notes

    def toolchain(self, built_with: str | None = None) -> Toolchain:
        return self._description.toolchain

    def build(self, *_: object, **__: object) -> NoReturn:
        raise Refusal(Cause.FEATURE, f"{self.name} is on another machine")

    inspect = prepare = build
