"""A tensor whose memory has been let go, and that becomes itself again when anything needs it.

The Python object stays, so modules and optimizers still hold the right one. Only its class and
what it wraps are exchanged, for a tensor with the same sizes and no storage.
"""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cubek.core import forks
from cubek.kernels import torch_private
from cubek.kernels.cpu.huge_pages import trim_heap
from cubek.kernels.torch_private import map_tensors

_HUSK = "_cubek_husk"
_NO_ADDRESS = (
    "this tensor was given a frozen weight's place in memory; assign `weight.data` instead"
)
_MADV_PAGEOUT = 21  # Linux's. The pages keep their contents, and are read again if they are used.
# What can be answered with no values.
_METADATA = frozenset((
    "__class__", "device", "dim", "dtype", "element_size", "is_cpu", "is_cuda", "is_floating_point",
    "is_leaf", "is_meta", "is_nested", "layout", "nbytes", "ndim", "nelement", "numel",
    "requires_grad", "shape", "size",
))  # fmt: skip
_attribute, _set_class = object.__getattribute__, vars(object)["__class__"].__set__
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_lock = threading.RLock()
_traced: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    with forks.uninterrupted(), _lock:
        yield


@contextmanager
def exclusively(like: Tensor) -> Iterator[None]:
    """For work on a model's own tensors, of which no mode or other such thread sees a part."""
    mode = torch.inference_mode(like.is_inference())
    with (
        one_at_a_time(),
        torch_private.unobserved(),
        torch_private.untraced(),
        mode,
        torch.no_grad(),
    ):
        yield


class Husk:
    """`contents` is what `refill` makes the values from. It is None once they are back."""

    def __init__(self, plain: Any, contents: Any = None, refill: Any = None) -> None:
        self.plain, self.contents, self.refill = plain, contents, refill


FILLED = Husk(None)


class Hollow(Tensor):
    def __getattribute__(self, name: str) -> Any:
        if name in ("__torch_function__", "__torch_dispatch__"):
            return _attribute(self, name)
        is_harmless = name in _METADATA or not hasattr(nn.Parameter, name)
        if torch_private.is_being_traced():
            _traced[id(self)] = self  # emptying it again would have its graph compiled again
        elif is_harmless and not (name == "__class__" and _is_asked_by_torchscript()):
            return _attribute(self, name)
        plain = fill(self)
        if name == "detach" and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            return lambda: type(self)(plain.data)  # which must be of the class that `self` now has
        return getattr(plain, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _METADATA:
            with torch_private.no_function_modes():
                return func(*args, **(kwargs or {}))
        return _on_filled(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _on_filled(func, args, kwargs)


class HollowParameter(Hollow, nn.Parameter):
    pass


def _is_asked_by_torchscript() -> bool:
    """Which looks at nothing but a parameter's class before it takes hold of it."""
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("torch.jit."))


def _on_filled(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_tensors(Hollow, fill, (args, kwargs or {}))
    return func(*args, **kwargs)


def is_hollow(tensor: Tensor) -> bool:
    return issubclass(type(tensor), Hollow)


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor or process can write to it."""
    is_shared = tensor.is_cpu and tensor.is_shared()
    return not is_shared and torch_private.storage_users(tensor) == 1


def can_empty(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and torch_private.is_only_pythons(tensor)
        and id(tensor) not in _traced
        and tensor.is_leaf
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and owns_its_memory(tensor)
    )


def empty(
    tensor: Tensor, contents: Any, refill: Callable[[Any], Tensor], *holders: dict[str, Any]
) -> Husk:
    """For a tensor that `can_empty`. A compiled graph would find it through the `holders`."""
    with exclusively(tensor):
        for each in holders:
            torch_private.have_guards_look_into(each)
        kind = HollowParameter if isinstance(tensor, nn.Parameter) else Hollow
        other = torch_private.without_storage(kind, tensor, _NO_ADDRESS)
        own = vars(tensor)
        if not _exchange(tensor, other):
            return FILLED
        own[_HUSK] = husk = Husk(other, contents, refill)
        replace_memory(other, other.new_empty(0))
    trim_heap()
    return husk


def replace_memory(tensor: Tensor, memory: Tensor) -> None:
    """A mapped file stays in memory while any of its tensors lives, unless it is paged out."""
    is_mapped = tensor.is_cpu and not tensor.untyped_storage().resizable() and _libc
    if is_mapped and owns_its_memory(tensor):
        storage = tensor.untyped_storage()  # held any sooner, it would count as another's
        start = storage.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = storage.data_ptr() + storage.nbytes() - start
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
    tensor.data = memory


def fill(tensor: Tensor) -> Tensor:
    """Gives a hollow tensor its values back. Returns the plain tensor that it stands for."""
    with one_at_a_time():
        if not is_hollow(tensor):
            return tensor
        husk = (own := _attribute(tensor, "__dict__"))[_HUSK]
        plain: Tensor = husk.plain
        if husk.contents is not None:
            with exclusively(plain):
                values = husk.refill(husk.contents).contiguous()
                is_whole = values.untyped_storage().nbytes() == values.nbytes
                is_alike = is_whole and values.is_inference() == plain.is_inference()
                plain.data = values if is_alike else values.clone()
            husk.contents = None
            trim_heap()
        if husk.refill is None or not _exchange(tensor, plain):
            return plain
        del own[_HUSK]
        husk.plain = None
        # Whatever took hold of the hollow tensor from C++ now reaches this one through it.
        _attribute(plain, "__dict__")[_HUSK] = Husk(tensor)
        torch_private.on_gradient(plain, lambda dw: torch.autograd.backward(tensor, dw))
        return tensor


def _exchange(one: Tensor, other: Tensor) -> bool:
    try:
        torch_private.swap_implementations(one, other)
    except RuntimeError:  # a tracer or a cache refers to one of them weakly
        return False
    kinds = type(one), type(other)
    _set_class(one, kinds[1])
    _set_class(other, kinds[0])
    return True


def _resize(storage: Any, size: int) -> Any:
    """Torch would keep the mark on the new memory, and fail at its next write."""
    storage().data_ptr()
    return torch.UntypedStorage.resize_(storage(), size)


class Seal:
    """Shows whether a tensor has been written to, by any alias, at no cost to the writer.

    Its storage is marked as copy-on-write with no other owner. Torch clears that mark before it
    writes there or gives out the address.
    """

    _newest = object()  # of all tokens

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._alias = tensor, tensor.detach()
        self._shared = vars(tensor.untyped_storage())
        if not torch_private.is_copy_on_write(tensor):  # or another seal would seem unbroken
            self._shared[_HUSK] = Seal._newest = object()
            torch_private.lazy_clone(self._alias)
            self._shared["resize_"] = partial(_resize, weakref.ref(tensor.untyped_storage()))
        self._token = self._shared.get(_HUSK)

    @classmethod
    def on(cls, tensor: Tensor) -> "Seal | None":
        """None where the memory may be written with no word to torch, as by a NumPy array."""
        if type(tensor) not in (Tensor, nn.Parameter) or (tensor.is_cpu and tensor.is_shared()):
            return None
        with exclusively(tensor):
            if not tensor.untyped_storage().resizable():
                if not (owns_its_memory(tensor) or torch_private.is_sole_view(tensor)):
                    return None
                replace_memory(tensor, tensor.detach().clone())
            return cls(tensor)

    @staticmethod
    def summary(tensors: Sequence[Tensor]) -> object:
        """While it stays the same, seals on these that were whole still are. It is quicker."""
        readers = torch_private.is_copy_on_write, torch_private.storage_address
        ways: tuple[Any, ...] = (*readers, Tensor.storage_offset, Tensor.stride)
        return Seal._newest, [list(map(read, tensors)) for read in ways]

    def is_whole(self) -> bool:
        return (
            torch_private.is_copy_on_write(self._tensor)
            and self._shared.get(_HUSK) is self._token
            and self._alias.is_set_to(self._tensor)
        )
