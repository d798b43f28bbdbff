"""Every name of torch's that is not public. Look here first when a new torch breaks something."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.autograd import forward_ad
from torch.library import Library, fallthrough_kernel
from torch.nn import Module
from torch.nn.modules.conv import _ConvNd
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., Any])
_c: Any = torch._C  # much of it is not in torch's annotations

# What watches or rewrites operations on this thread.
has_function_mode = _c._is_torch_function_mode_enabled
dispatch_modes = _c._len_torch_dispatch_stack
in_functorch = _c._are_functorch_transforms_active
is_tracing = _c._is_tracing
any_autocast = _c._is_any_autocast_enabled
no_function_modes = _c.DisableTorchFunction
no_autocast = _c._DisableAutocast


FORWARD_LEVEL_AT = vars(forward_ad), "_current_level"  # a dict and its key, for native.c
# -1 outside forward-mode differentiation. Reading it enters no Python.
forward_level: Callable[[], int] = partial(getattr, forward_ad, FORWARD_LEVEL_AT[1])
is_deterministic = _c._get_deterministic_algorithms


def in_forward_mode() -> bool:
    return forward_level() >= 0


def function_modes() -> list[Any]:
    return [_c._get_function_stack_at(at) for at in range(_c._len_torch_function_stack())]


@contextmanager
def unobserved() -> Iterator[None]:
    with no_function_modes(), _c._DisableTorchDispatch(), _c._DisableFuncTorch(), no_autocast():
        yield


# Tensors. The allocators are Inductor's, and skip the dispatcher.
has_storage = _c._has_storage
is_view = Tensor._is_view
lazy_clone, is_copy_on_write = torch._lazy_clone, _c._is_cow_tensor
storage_address = _c._data_address  # which leaves a copy-on-write mark as it is
swap_implementations = _c._swap_tensor_impl
map_tensors: Callable[..., Any] = tree_map_only


def snapshot(tensor: Tensor) -> Tensor:
    """For reading only. It shares the memory until the other is written, even by address."""
    keeper, size = lazy_clone(tensor), tensor.untyped_storage().nbytes()
    storage = _c._construct_storage_from_data_pointer(storage_address(keeper), tensor.device, size)
    vars(storage)["keeper"] = keeper
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def storage_users(tensor: Tensor) -> int:
    """The tensors that lie in its storage, and whatever holds the storage's Python object."""
    tensors = int(_c._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1
    with unobserved():
        unheld = torch.empty(0, device="cpu")
    holders = sys.getrefcount(tensor.untyped_storage()) - sys.getrefcount(unheld.untyped_storage())
    return tensors + holders


def is_sole_view(tensor: Tensor) -> bool:
    """Whether it shares memory only with a base that nothing else holds, as a loaded buffer may."""

    def holders(view: Any) -> tuple[int, ...]:
        return storage_users(view), sys.getrefcount(base := view._base), base._use_count()

    with unobserved(), torch.inference_mode(False):
        return is_view(tensor) and holders(tensor) == holders(torch.empty(1, device="cpu")[:])


def is_only_pythons(tensor: Tensor) -> bool:
    """Whether no graph, view or other C++ object holds it."""
    return bool(_c.TensorBase._use_count(tensor) == 1)


def without_storage(kind: type[Tensor], like: Tensor, error: str) -> Tensor:
    """Whatever asks for its address gets the error, and not a null pointer."""
    tensor = Tensor._make_wrapper_subclass(
        kind, like.shape, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad
    )
    _c._set_storage_data_ptr_access_error_msg(Tensor.untyped_storage(tensor)._cdata, error)
    return tensor


@contextmanager
def untraced() -> Iterator[None]:
    if state := is_tracing() and _c._get_tracing_state():
        _c._set_tracing_state(None)
    try:
        yield
    finally:
        if state:
            _c._set_tracing_state(state)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def allocator(device_type: str) -> Callable[..., Tensor]:
    """It takes sizes, strides and a dtype."""
    allocate: Callable[..., Tensor] = getattr(_c._dynamo.guards, f"_empty_strided_{device_type}")
    return allocate


def tensor_guard(*tensors: Tensor | None) -> Callable[..., bool] | None:
    """Dynamo's, which keeps no tensor. None on a torch whose guard is not as we know it."""
    try:
        make = _c._dynamo.guards.TensorGuards
        guard = make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return guard.check if guard.check(*tensors) else None
    except (AttributeError, TypeError):
        return None


EXTENSION_FILE: str = _c.__file__  # it links every one of torch's libraries


def implementation_of(tensor: Tensor) -> tuple[int, int]:
    """The address of its `TensorImpl`, and its dispatch keys as that holds them."""
    return tensor._cdata, _c._dispatch_keys(tensor).raw_repr()


# Operators and settings with no public spelling, or a slow one.
ITEM = torch.ops.aten._local_scalar_dense.default
scaled_mm, scaled_mm_v2 = torch._scaled_mm, torch._scaled_mm_v2
int_mm = torch._int_mm
int8_mm = torch._weight_int8pack_mm
addmm_activation = torch._addmm_activation
linear, gelu_, silu_ = _c._nn.linear, _c._nn.gelu_, _c._nn.silu_
fp32_precision = _c._get_fp32_precision_getter
cudnn_enabled, cudnn_benchmark = _c._get_cudnn_enabled, _c._get_cudnn_benchmark
mkldnn_enabled = _c._get_mkldnn_enabled
conv_backend = _c._select_conv_backend
conv_memory_format = _c._conv_determine_backend_memory_format
MKLDNN_BACKEND = _c._ConvBackend.Mkldnn


def has_packed_conv(weight: Tensor) -> bool:
    """Whether Inductor, when it freezes, gives such a weight to oneDNN."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    narrow = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(weight.dtype)
    return not narrow or bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{narrow}_supported")())


def pack_conv(weight: Tensor, window: tuple[Any, ...], input_shape: tuple[int, ...]) -> Tensor:
    """`window` is the padding, stride, dilation and groups, in that order."""
    packed: Tensor = torch.ops.mkldnn._reorder_convolution_weight(weight, *window, input_shape)
    return packed


def _onednn_activation(name: str) -> tuple[Any, ...]:
    return "swish" if name == "silu" else name, [], "none" if name == "gelu" else ""


def packed_conv(window: tuple[Any, ...], activation: str, in_place: bool) -> Callable[..., Tensor]:
    """It takes x, a weight from `pack_conv`, a bias and a residual. The last two may be None.

    `in_place`, the result takes the residual's memory.
    """
    operator = torch.ops.mkldnn._convolution_pointwise
    unary, binary = operator.default, operator.binary
    onto = torch.ops.mkldnn._convolution_pointwise_.binary
    applied = _onednn_activation(activation)
    added = (*window, "add", 1.0, None if activation == "none" else applied[0], *applied[1:])
    return lambda x, w, bias, residual: (
        unary(x, w, bias, *window, *applied)
        if residual is None
        else onto(residual, x, w, bias, *added)
        if in_place
        else binary(x, residual, w, bias, *added)
    )


def pack_linear(weight: Tensor, rows: int, by_mkl: bool) -> Tensor:
    """oneDNN's order serves any number of rows, and MKL's only that one."""
    ops = torch.ops
    pack = ops.mkl._mkl_reorder_linear_weight if by_mkl else ops.mkldnn._reorder_linear_weight
    packed: Tensor = pack(weight, rows)
    return packed


def mkl_linear(rows: int, like: Tensor) -> Callable[..., Tensor]:
    """It takes x, a weight from `pack_linear` and a bias. Only the shape of `like` is read."""
    multiply = torch.ops.mkl._mkl_linear.default
    return lambda x, w, bias: multiply(x, w, like, bias, rows)


def onednn_linear(activation: str) -> Callable[..., Tensor]:
    """As `mkl_linear`."""
    multiply, applied = torch.ops.mkldnn._linear_pointwise.default, _onednn_activation(activation)
    return lambda x, w, bias: multiply(x, w, bias, *applied)


def pack_int4(codes: Tensor) -> Tensor:
    """For `int4_mm`, from uint8 codes of [N, K]."""
    if codes.is_cpu:
        return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)


def int4_mm(x: Tensor, packed: Tensor, group_size: int, scales_and_offsets: Tensor) -> Tensor:
    multiply = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
    return multiply(x, packed, group_size, scales_and_offsets)


# The dispatcher. Torch registers nothing at the spare key, which lies above autograd and autocast.
# The inner key lies just above the CPU and the GPU, and torch sends only random numbers to it. No
# thread may include it, since other operators would take it for a device and run generic code.
SPARE_KEY_NAME, INNER_KEY_NAME, COMMON_KEY_NAME = "DeferredInit", "CustomRNGKeyId", "BackendSelect"
SPARE_KEY = _c._dispatch_key_parse(SPARE_KEY_NAME)
includes_key = _c._dispatch_tls_is_dispatch_key_included
include_key = _c._dispatch_tls_set_dispatch_key_included
DENSE_KEYS = frozenset(
    (_c.DispatchKeySet(backend) | _c.DispatchKeySet(also)).raw_repr()
    for backend in (_c.DispatchKey.CPU, _c.DispatchKey.CUDA)
    for also in (backend, _c.DispatchKey.BackendSelect)
)
unregister: Callable[[Library], None] = Library._destroy


def let_all_pass_the_spare_key(library: Library) -> None:
    """`torch.cond` and its kind are dispatched in Python, which heeds no library's fallback."""
    library.fallback(fallthrough_kernel, SPARE_KEY_NAME)
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(SPARE_KEY)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(SPARE_KEY)


def keys_below(key_name: str) -> Any:
    return _c._dispatch_keyset_full_after(_c._dispatch_key_parse(key_name))


def by_the_inner_key(keys: Any) -> Any:
    """In place of the common one. Autograd hands the keys on, so a call keeps it from there."""
    inner, common = map(_c._dispatch_key_parse, (INNER_KEY_NAME, COMMON_KEY_NAME))
    return keys.remove(common).add(inner)


# Autograd. A thread numbers its nodes in the order that it makes them.
next_node_number = _c._autograd._get_sequence_nr
current_node = _c._current_autograd_node


# The functions that pack and unpack what autograd saves, as a checkpoint's do; or None.
saved_tensor_hooks = _c._autograd._top_saved_tensors_default_hooks


def on_gradient(leaf: Tensor, receive: Callable[[Tensor], None]) -> None:
    """Diverts the gradient that any graph which already exists has for a leaf."""

    def divert(gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        if gradients[0] is not None:
            receive(gradients[0])
        return (None,)

    base: Any = Tensor  # a subclass's own attributes may stand for another tensor's
    with unobserved(), untraced(), torch.inference_mode(False), torch.enable_grad():
        if base.requires_grad.__get__(leaf) and base._use_count(leaf) > 1:
            base.view_as(leaf, leaf).grad_fn.next_functions[0][0].register_prehook(divert)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


# Modules: what `__call__` runs, and what `DataParallel` copies one with.
CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"


_CALL = Module._wrapped_call_impl
_MODULE_CALL = _CALL.__code__


def module_called_in(frame: FrameType, otherwise: Any) -> Any:
    return frame.f_locals["self"] if frame.f_code is _MODULE_CALL else otherwise


def class_code(kind: Any) -> tuple[Any, Any]:
    return kind.forward, kind._conv_forward if issubclass(kind, _ConvNd) else kind.forward


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """As its attributes, which Python finds only after a slow failure."""
    if "weight" in (own := layer.__dict__) or "bias" in own:
        return layer.weight, layer.bias
    return layer.__getattr__("weight"), layer.__getattr__("bias")


def own_parameters(layer: Any) -> dict[str, Any]:
    """Empty where its attributes give others. compressed-tensors keeps them behind a cache."""
    held = (own := layer.__dict__)["_parameters"]
    if type(held) is not dict and hasattr(held, "offloaded_values"):
        held = held.offloaded_values if str(held.onload_device) == str(held.offload_device) else {}
    return {} if "weight" in own or "bias" in own else held


def runs_its_class(module: Any, but_for_forward: bool = False) -> bool:
    """Whether calling it runs only its class's code, with no hook or patch of its own."""
    own, everyones = module.__dict__, torch.nn.modules.module
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or ("forward" in own and not but_for_forward)
        or "_conv_forward" in own
        or everyones._global_forward_hooks
        or everyones._global_forward_pre_hooks
        or everyones._global_backward_hooks
        or everyones._global_backward_pre_hooks
    )


def calls_its_class(module: Any) -> bool:
    """As `runs_its_class`, for what stands in for `__call__`, which nothing else may replace."""
    own = module.__dict__
    is_replaced = CALL in own or own.get("_compiled_call_impl") or Module.__call__ is not _CALL
    return not is_replaced and runs_its_class(module)


def tied_modules(model: torch.nn.Module) -> set[int]:
    """The ids of those that share a parameter. One module that is used twice shares none."""
    held = [(id(each), id(p)) for each in model.modules() for p in each.parameters(recurse=False)]
    owners = Counter(parameter for _, parameter in held)
    return {module for module, parameter in held if owners[parameter] > 1}


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


# Dynamo.
def dynamic_int(number: int) -> int:
    """One whose value a compiled graph takes as an input."""
    from torch.fx.experimental.sym_node import DynamicInt

    return DynamicInt(number)


def have_guards_look_into(holder: dict[str, Any]) -> None:
    """They skip the tensors of a dictionary that has not been written to since they were made."""
    holder[__name__] = None
    del holder[__name__]


def is_being_traced() -> bool:
    """Whether Dynamo or an export is at work, asked from outside the code that it traces."""
    return CompileContext.try_get() is not None or torch.compiler.is_compiling()


def constant_while_tracing(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which takes a second to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: _Function, *, nor_its_calls: bool = True) -> _Function:
    frames = _c._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_its_calls else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@constant_while_tracing
def is_tracing_a_branch() -> bool:
    """Whether Dynamo is inside `torch.cond`, a checkpoint or the like, where no mode works."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None
