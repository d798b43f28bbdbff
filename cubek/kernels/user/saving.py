"""Writing one call of a user's kernel to a folder. Its tensors are only read."""

import json
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import torch

from cubek.core.blueprint import Blueprint
from cubek.core.codec import encode
from cubek.core.routine import Candidate
from cubek.kernels.user import recording, source
from cubek.kernels.user.recording import Manifest, Storage, View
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
    tolerance: float | None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return source.reduced(value) if source.is_jitted(value) else super().reducer_override(value)


class _ArgumentPickler(_Pickler):
    """Keeps tensors out of the pickle, however deep they lie in tuples or descriptors."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.argument = ""
        self.views: list[View] = []
        self.storages: list[torch.UntypedStorage] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        storage = value.untyped_storage()
        places = [(each.data_ptr(), each.nbytes()) for each in self.storages]
        if (place := (storage.data_ptr(), storage.nbytes())) not in places:
            places.append(place)
            self.storages.append(storage)
        layout = (int(value.storage_offset()), tuple(value.shape), value.stride())
        dtype = str(value.dtype).removeprefix("torch.")
        self.views.append(View(self.argument, places.index(place), dtype, *layout))
        return len(self.views) - 1


def save(
    place: Path,
    problem: KernelProblem,
    digest: str,
    configs: Sequence[Candidate],
    code: Code,
    arguments: dict[str, Any],
) -> None:
    """The folder appears whole or not at all. Of several processes, the first one's stays."""
    if (target := place / recording.folder_name(problem)).exists():
        return
    with tempfile.TemporaryDirectory(dir=place.parent) as drafts:
        (draft := Path(drafts, "call")).mkdir()
        with (draft / recording.CODE).open("wb") as file:
            pickle.dump([str(Path(each).absolute()) for each in sys.path], file)
            _Pickler(file).dump(code)
        with (draft / recording.ARGUMENTS).open("wb") as file:
            pickler = _ArgumentPickler(file)
            for pickler.argument, value in arguments.items():
                pickler.dump((pickler.argument, value))
                pickler.clear_memo()
            pickler.dump(None)
        for index, storage in enumerate(() if code.make_inputs else pickler.storages):
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            raw.cpu().numpy().tofile(draft / recording.contents_name(index))
        manifest = Manifest(
            problem=problem,
            source=digest,
            python=PYTHON,
            configs=tuple(configs),
            views=tuple(pickler.views),
            storages=tuple(
                Storage(s.nbytes(), s.data_ptr() % ALIGN_BYTES) for s in pickler.storages
            ),
            has_contents=code.make_inputs is None,
        )
        (draft / recording.MANIFEST).write_text(json.dumps(encode(manifest)))
        try:
            draft.rename(target)
        except OSError:
            if not target.exists():
                raise
