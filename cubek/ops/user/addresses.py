"""Finding the tensors that a kernel is given by address, as a grouped matmul's are."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cubek.core.cached import cached_property
from cubek.core.errors import InputError

_LOWEST = 2**22  # Linux maps nothing below this
_BEYOND_SIZES = range(2**40, 2**48)  # where it maps most memory, and no count or index reaches


class LiveTensors:
    """Those of the whole program. They are listed only if an argument might hold an address."""

    def __init__(self, kernel_text: str) -> None:
        self._makes_pointers = "pointer_type" in kernel_text

    @cached_property
    def _spans(self) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Where each storage starts and ends, in order, and its largest tensor."""
        found: dict[tuple[int, int], Tensor] = {(0, 0): torch.empty(0)}
        tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
        for tensor in tensors:
            with suppress(Exception):  # sparse and traced ones have no memory to ask about
                storage = tensor.untyped_storage()
                if storage.device.type != "meta" and storage.nbytes():
                    span = (storage.data_ptr(), storage.data_ptr() + storage.nbytes())
                    found[span] = max(found.get(span, tensor), tensor, key=Tensor.numel)
        spans = sorted(found)
        starts, ends = (torch.tensor(each, device="cpu") for each in zip(*spans, strict=True))
        return starts, ends, [found[span] for span in spans]

    def _owners(self, values: Tensor) -> Tensor:
        """For each value, its place in `_spans`, which is 0 where it is no tensor's address."""
        starts, ends, _ = self._spans
        places = (torch.searchsorted(starts, values.contiguous(), right=True) - 1).clamp(min=0)
        return places.where(values <= ends[places], 0)

    def pointed_to(self, name: str, table: Tensor) -> Iterator[tuple[int, Tensor, int]]:
        """Each address's element in the table's storage, its tensor, and its offset in bytes."""
        if table.dtype not in (torch.int64, torch.uint64):
            return
        values = torch.atleast_1d(table.view(torch.int64).cpu())
        if not (values >= _LOWEST).any():
            return
        owners, given = self._owners(values), values != 0
        known, high = owners > 0, (values >= _BEYOND_SIZES.start) & (values < _BEYOND_SIZES.stop)
        # A count may fall inside a tensor by chance, but not a whole table of them.
        if not (self._makes_pointers or (known & high).any() or known[given].all()):
            return
        all_aligned = ((values >= _LOWEST) & (values % 16 == 0))[given].all()
        if (given & ~known & (high | all_aligned)).any():
            raise InputError(
                f"{name} holds addresses of memory that belongs to no tensor in sight; keep those "
                "tensors in variables until the launch, or pass them in a tuple"
            )
        starts, _, tensors = self._spans
        for at in map(tuple, owners.nonzero().tolist()):
            steps = zip(at, table.stride(), strict=False)
            element = int(table.storage_offset()) + sum(index * stride for index, stride in steps)
            yield element, tensors[int(owners[at])], int(values[at] - starts[owners[at]])

    def refuse_bare_addresses(self, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items() if self._makes_pointers else ():
            for each in value if isinstance(value, tuple | list) else [value]:
                if type(each) is int and _LOWEST <= each < _BEYOND_SIZES.stop:
                    owner = int(self._owners(torch.tensor([each], device="cpu")))
                    if owner and (each in _BEYOND_SIZES or each == self._spans[0][owner]):
                        raise InputError(f"{name} holds a tensor's address; pass the tensor itself")
