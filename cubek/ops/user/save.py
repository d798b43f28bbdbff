"""Writing one call of a user's kernel to a folder. Its tensors are only read."""

import json
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import torch

from cubek.core.blueprint import Blueprint
from cubek.core.codec import encode
from cubek.core.errors import InputError
from cubek.core.routine import Candidate
from cubek.kernels.gpu.triton_private import is_jitted
from cubek.ops.user import manifest, source
from cubek.ops.user.addresses import LiveTensors
from cubek.ops.user.manifest import Address, Manifest, Storage, View, find_call
from cubek.ops.user.problem import KernelProblem

ALIGN_BYTES = 64  # what torch's allocators give at least
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Setting(NamedTuple):
    """One config, worked out for one call."""

    keywords: dict[str, Any]  # the config's, and what the heuristics make of them
    grid: tuple[int, ...]
    pre_hook: Callable[..., Any] | None


@dataclass(frozen=True, kw_only=True)
class Code:
    kernel: Any
    settings: dict[Blueprint, Setting]
    accumulated: tuple[str, ...]  # `reset_to_zero`
    updated: tuple[str, ...]  # `restore_value`
    pre_hook: Callable[..., Any] | None
    post_hook: Callable[..., Any] | None
    reference: Callable[..., Any] | None
    make_inputs: Callable[..., Any] | None
    tolerance: float | Mapping[str, float] | None
    compare: Callable[..., Any] | None = None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return source.reduced(value) if is_jitted(value) else super().reducer_override(value)


class _ArgumentPickler(_Pickler):
    """Keeps tensors out of the pickle, however deep they lie in tuples or descriptors."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.argument = ""
        self.views: list[View] = []
        self.tensors: list[torch.Tensor] = []  # one for each view
        self.storages: list[torch.UntypedStorage] = []
        self._places: dict[tuple[int, int], int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        storage = value.untyped_storage()
        if (index := self._index_of(value)) is None:
            index = self._places[storage.data_ptr(), storage.nbytes()] = len(self.storages)
            self.storages.append(storage)
        layout = (int(value.storage_offset()), tuple(value.shape), value.stride())
        dtype = str(value.dtype).removeprefix("torch.")
        if (view := View(self.argument, index, dtype, *layout)) not in self.views:
            self.views.append(view)
            self.tensors.append(value)
        return self.views.index(view)

    def follow_addresses(self, live: LiveTensors) -> list[Address]:
        """Take in the tensors that these point to, and any that those point to in turn."""
        addresses = []
        for view, table in zip(self.views, self.tensors, strict=True):  # both grow meanwhile
            for element, target, offset_bytes in live.pointed_to(view.name, table):
                if (index := self._index_of(target)) is None:
                    self.argument = f"*{view.name}[{element}]"
                    self.persistent_id(target)
                    index = len(self.storages) - 1
                addresses.append(Address(view.storage, element, index, offset_bytes))
        return addresses

    def _index_of(self, tensor: torch.Tensor) -> int | None:
        storage = tensor.untyped_storage()
        return self._places.get((storage.data_ptr(), storage.nbytes()))


def save_call(
    place: Path,
    problem: KernelProblem,
    digest: str,
    configs: Sequence[Candidate],
    code: Code,
    arguments: dict[str, Any],
) -> bool:
    """The first call saved for `problem` stays. False, if that is of a kernel with other code.

    The folder appears whole or not at all.
    """
    if (target := place / manifest.folder_name(problem)).exists():
        return find_call([place], problem)[1].source == digest
    with tempfile.TemporaryDirectory(dir=target.parent.parent) as drafts:
        (draft := Path(drafts, "call")).mkdir()
        with (draft / manifest.CODE).open("wb") as file:
            pickle.dump([str(Path(each).absolute()) for each in sys.path], file)
            _Pickler(file).dump(code)
        with (draft / manifest.ARGUMENTS).open("wb") as file:
            pickler = _ArgumentPickler(file)
            for pickler.argument, value in arguments.items():
                pickler.dump((pickler.argument, value))
                pickler.clear_memo()
            pickler.dump(None)
        live = LiveTensors(source.text_of(code.kernel))
        live.refuse_bare_addresses(arguments)
        if (addresses := pickler.follow_addresses(live)) and code.make_inputs:
            raise InputError(
                "make_inputs cannot fill tensors that are passed by address; remove it"
            )
        for index, storage in enumerate(() if code.make_inputs else pickler.storages):
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            raw.cpu().numpy().tofile(draft / manifest.contents_name(index))
        described = Manifest(
            problem=problem,
            source=digest,
            python=PYTHON,
            configs=tuple(configs),
            views=tuple(pickler.views),
            storages=tuple(
                Storage(s.nbytes(), s.data_ptr() % ALIGN_BYTES) for s in pickler.storages
            ),
            has_contents=code.make_inputs is None,
            addresses=tuple(addresses),
        )
        (draft / manifest.MANIFEST).write_text(json.dumps(encode(described)))
        try:
            draft.rename(target)
        except OSError:
            if not target.exists():
                raise
    return find_call([place], problem)[1].source == digest
