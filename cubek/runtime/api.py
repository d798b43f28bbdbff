"""`cubek.use` and the calls that it serves. A repeated call costs its guards and a dict lookup."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import is_tensor_like

import cubek.kernels.cpu.launcher  # noqa: F401  (it can tell only of forks after its import)
from cubek.core.blueprint import Blueprint
from cubek.core.conv import PerAxis
from cubek.core.errors import Cause, CubekWarning, InputError, Refusal
from cubek.core.hardware import Origin
from cubek.db.location import store_path
from cubek.kernels.discovery import find_device
from cubek.kernels.launch import Fused
from cubek.kernels.vendor.activations import ACTIVATIONS
from cubek.kernels.vendor.conv import CONVOLUTIONS
from cubek.kernels.vendor.fusion import Fusion
from cubek.kernels.vendor.launcher import eight_bit_matmul, vendor_launch
from cubek.runtime.arguments import activation_name, bias_obstacle, read_scaled
from cubek.runtime.conv_calls import ConvCall, whole_numbers
from cubek.runtime.conv_plans import plan_conv
from cubek.runtime.guards import DEFAULT_DEVICE, fused_obstacle, identify, identify_conv
from cubek.runtime.planner import Planner, Strategy, check_strategy, names_vendor
from cubek.runtime.sources import Source, default_table, read_table
from cubek.runtime.staleness import Stale, parse_stale, require_fresh

_REMEMBERED_CALLS = 16384
_WINDOW_NAMES = ("stride", "padding", "dilation", "groups")

_Launches = dict[object, Callable[..., Tensor]]

# One value, so that no thread sees a new planner with the old one's launches.
_serving: tuple[Planner, _Launches] = (Planner(default_table), {})


def use(
    source: Source | None = None, *, device: str | None = None, stale: Stale = "vendor"
) -> None:
    """Serve from a table, its file, a bundle or a database; with none, from the default store.

    Entries that another toolchain measured go to torch with one warning. `stale="serve"` runs
    them, and `stale="error"` raises an InputError. After any error, what served still serves.

    `device`, "interpreter" or "stand-in", sends CPU tensors through the GPU kernels instead.
    """
    global _serving
    stale = parse_stale(stale)
    host = find_device(device) if device else None
    if host and host.hardware.origin != Origin.SIMULATED:
        raise InputError("device may be 'interpreter' or 'stand-in'; tensors name a real device")
    table = default_table() if source is None else read_table(source)
    if stale == "error":
        require_fresh(table, host)
    _serving = (Planner(table, host, stale), {})
    if source is None and not store_path().exists():
        message = f"there is no store at {store_path()}, so torch serves; run `cubek-tune sweep`"
        warnings.warn(message, CubekWarning, stacklevel=2)


def matmul(a: Tensor, b: Tensor, strategy: str | Blueprint | None = None) -> Tensor:
    """`torch.matmul(a, b)`, by the kernel that won this call's problem.

    `strategy` names one, or forces a Blueprint. If that cannot run, its Refusal is raised.
    """
    if is_dynamo_compiling():
        _leave_to_torch(a, b, strategy, "torch.compile")
        return torch.matmul(a, b)
    planner, launches = _serving
    call = identify(a, b, strategy, planner.host)
    if type(call) is str:
        if call is DEFAULT_DEVICE:
            with DisableTorchFunction():
                return matmul(a, b, strategy)
        _leave_to_torch(a, b, strategy, call)
        return torch.matmul(a, b)
    try:
        launch = launches.get(call)
    except TypeError:  # an unhashable strategy, which the planner rejects
        launch = None
    if launch is None:
        planned = planner.plan(a, b, strategy).launch
        launch = _remember(launches, call, torch.matmul if planned is vendor_launch else planned)
    return launch(a, b)


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    strategy: str | Blueprint | None = None,
) -> Tensor:
    """`activation(F.linear(x, w, bias))`, in one kernel where one of ours won.

    `activation` is None, "relu", "gelu" (the exact one) or "silu". `strategy` is as for `matmul`.
    """
    fusion = Fusion(bias is not None, activation_name(activation))
    served = _serve(x, w, Fused(bias), fusion, strategy, transpose_b=True)
    if served is not None:
        return served
    return ACTIVATIONS[fusion.activation](functional.linear(x, w, bias))


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | str | None = None,
    strategy: str | Blueprint | None = None,
) -> Tensor:
    """`activation(a @ b * a_scale * b_scale + bias)`, for fp8 (e4m3fn) or int8 operands.

    Shapes follow `torch.matmul`. The scales are fp32: each has one element, or one for each row
    of A or column of B. Give both or neither. `bias` has N elements of `out_dtype`, which is
    bfloat16 unless given, or int32 for int8 sums with no scale, bias or activation.
    """
    rows, fused, fusion = read_scaled(a, b, Fused(bias, a_scale, b_scale), activation, out_dtype)
    out = _serve(rows, b, fused, fusion, strategy, transpose_b=False)
    if out is None:
        out = eight_bit_matmul(rows, b, None, fused, fusion=fusion)
    return out if rows is a else out.view(*a.shape[:-1], *b.shape[1:])


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: str | Blueprint | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv1d(...))`, as `conv2d` is for two dimensions."""
    return _convolve(
        1, input, weight, bias, (stride, padding, dilation, groups), strategy, activation
    )


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: str | Blueprint | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv2d(...))` and its gradients, each by the kernel that won its problem.

    `activation` is as for `linear`, and `strategy` as for `matmul`. Torch computes the gradients
    that a named strategy cannot.
    """
    return _convolve(
        2, input, weight, bias, (stride, padding, dilation, groups), strategy, activation
    )


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: str | Blueprint | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.conv3d(...))`, as `conv2d` is for two dimensions."""
    return _convolve(
        3, input, weight, bias, (stride, padding, dilation, groups), strategy, activation
    )


def _convolve(
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    window: tuple[PerAxis, PerAxis | str, PerAxis, int],
    strategy: Strategy,
    activation: str | None,
) -> Tensor:
    name = activation_name(activation)
    if is_dynamo_compiling():
        _leave_to_torch(x, w, strategy, "torch.compile")
        return ACTIVATIONS[name](CONVOLUTIONS[rank](x, w, bias, *window))
    planner, launches = _serving
    tensors = identify_conv(x, w, bias, strategy, planner.host)
    if type(tensors) is str:
        if tensors is DEFAULT_DEVICE:
            with DisableTorchFunction():
                return _convolve(rank, x, w, bias, window, strategy, activation)
        _leave_to_torch(x, w, strategy, tensors)
        return ACTIVATIONS[name](CONVOLUTIONS[rank](x, w, bias, *window))
    call = (rank, *map(whole_numbers, _WINDOW_NAMES, window), name)
    key = (tensors, call)
    try:
        convolve = launches.get(key)
    except TypeError:
        convolve = None
    if convolve is None:
        planned = plan_conv(planner, x, w, bias, ConvCall._make(call), strategy)
        convolve = _remember(launches, key, planned)
    return convolve(x, w, bias)


def _serve(
    a: Tensor, b: Tensor, fused: Fused, fusion: Fusion, strategy: Strategy, *, transpose_b: bool
) -> Tensor | None:
    """The result by one of our kernels, or None where torch is to serve."""
    if is_dynamo_compiling():
        _leave_to_torch(a, b, strategy, "torch.compile")
        return None
    planner, launches = _serving
    call = fused_obstacle(fused) or identify(a, b, strategy, planner.host)
    if call is DEFAULT_DEVICE:
        with DisableTorchFunction():
            return _serve(a, b, fused, fusion, strategy, transpose_b=transpose_b)
    if transpose_b and not isinstance(call, str):
        if b.dim() > 2:
            return None  # torch has the error
        call = bias_obstacle(fused.bias, b) or call
    if isinstance(call, str):
        _leave_to_torch(a, b, strategy, call)
        return None
    key = (call, fusion)
    try:
        launch = launches.get(key)
    except TypeError:
        launch = None
    if launch is None:
        plan = planner.plan(a, b.t() if transpose_b else b, strategy, fusion)
        launch = _remember(
            launches, key, vendor_launch if plan.blueprint.is_vendor else plan.launch
        )
    return None if launch is vendor_launch else launch(a, b.t() if transpose_b else b, None, fused)


def _remember(
    launches: _Launches, key: object, launch: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    if len(launches) >= _REMEMBERED_CALLS:
        launches.clear()
    launches[key] = launch
    return launch


def _leave_to_torch(a: Tensor, b: Tensor, strategy: Strategy, why: str) -> None:
    """Raises if `strategy` names something else. Torch has the error for what is no tensor."""
    if strategy is None or names_vendor(strategy) or not (is_tensor_like(a) and is_tensor_like(b)):
        return
    refuse = _refuse_untraced if is_dynamo_compiling() else _refuse
    refuse(strategy, f"only torch can serve {why}; leave `strategy` out to let it")


def _refuse(strategy: Strategy, reason: str) -> None:
    check_strategy(strategy)
    raise Refusal(Cause.CALL, reason)


# After an error in a traced frame, Dynamo runs the call again untraced and traces our planner.
_refuse_untraced = _disable_dynamo(_refuse)
