"""What every operation's serving calls share: finding a launch, or leaving the call to torch."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from cubek.core import forks
from cubek.core.errors import Cause, InputError, Refusal
from cubek.kernels import torch_private
from cubek.kernels.launch import Launch
from cubek.runtime.dispatch import guards, passes, serving
from cubek.runtime.dispatch.planner import (
    Plan,
    Planner,
    Strategy,
    check_strategy,
    is_disabled,
    names_vendor,
)

# What serves a call, and a plan for each pass that is counted with it.
Planned = tuple[Launch, Sequence[Plan]]


def unwatched(launch: Launch, plans: Sequence[Plan]) -> Launch:
    return launch


# Every launch passes through this as it is planned. While torch has hooks, it is theirs.
watch = unwatched


def find(
    form: Hashable,
    tensors: tuple[Any, ...],
    rules: guards.Rules,
    plan: Callable[[Planner], Planned],
    spellings: Sequence[Hashable] | None = None,
) -> Launch | str:
    """The launch of a call, which is then counted; or else why only torch can serve it.

    `form` is all of the call but its tensors. A shortcut is added under it, or its `spellings`.
    """
    if why := guards.obstacle(*tensors):
        return why
    state, first = serving.current, tensors[0]
    settings = rules.on_cpu if first.is_cpu and not state.planner.host else rules.on_gpu
    is_hooked = torch_private.includes_key(torch_private.SPARE_KEY)  # which `watch` heeds
    wanted, threads = guards.gradients_wanted(*tensors), torch.get_num_threads()
    key = (
        form,
        guards.signature(tensors),
        is_hooked,
        wanted,
        threads,
        settings and settings(first),
    )
    try:
        known = state.launches.get(key)
    except TypeError:  # planning rejects a strategy that cannot be hashed
        known = None
    if known is None:
        with forks.uninterrupted():
            planned, plans = plan(state.planner)
        tally = state.planner.ledger.tally(*(each.outcome for each in plans))
        known = state.remember(key, (watch(planned, plans), tally))
    launch: Launch = known[0]
    for spelling in (form,) if spellings is None else spellings:
        state.shortcuts.add(spelling, tensors, settings, *known)
    known[1].calls += 1
    return launch


def detour(
    why: str, strategy: Strategy, again: Launch, by_torch: Launch, *arguments: Any
) -> Tensor:
    """For a call that cannot be served as it stands. `arguments` start with the two operands."""
    planner, operands = serving.current.planner, arguments[:2]
    if why is guards.HARMLESS_MODE:
        with torch_private.no_function_modes():
            return again(*arguments, strategy)
    if why is guards.AUTOCAST and not names_vendor(strategy):
        spared = _torch_keeps_a_cast(*operands) or planner.is_idle(None)
        if strategy is not None or not spared:
            cast = autocast(*arguments)
            with torch_private.no_autocast():
                return again(*cast, strategy)
    # Torch has the error for what is no tensor.
    if strategy is not None and not names_vendor(strategy) and all(map(is_tensor_like, operands)):
        check_strategy(strategy)
        if not is_disabled():
            raise Refusal(Cause.CALL, f"only torch can serve {why}; leave `strategy` out to let it")
    planner.ledger.left_to_torch(why).calls += 1
    return by_torch(*arguments)


def find_for_a_layer(
    form: Hashable,
    tensors: tuple[Any, ...],
    rules: guards.Rules,
    plan: Callable[[Planner], Planned],
) -> Tensor | None:
    """The result of a stock layer's call, at less than a hook's cost; or None, to leave it to one.

    Hooks have any call with an obstacle, and any whose gradients torch's autograd is to hand us.
    """

    def without_our_autograd(planner: Planner) -> tuple[Any, Sequence[Plan]]:
        launch, plans = plan(planner)
        # On a GPU, the next such call may be inside a CUDA graph, where the winner differs.
        if tensors[0].is_cpu and not (planner.host or any(plan.is_ours for plan in plans)):
            launch = passes.noting(launch, planner.ledger.tally(*(p.outcome for p in plans)))
        # Where torch serves every pass, they are all counted with the forward one.
        trains_ours = guards.gradients_wanted(*tensors) and not any(p.is_deferred for p in plans)
        return (lambda *_: None, []) if trains_ours else (launch, plans)

    found = find(form, tensors, rules, without_our_autograd)
    return None if isinstance(found, str) else found(*tensors)


def activation_name(activation: object) -> str:
    if activation is None:
        return "none"
    if not (isinstance(activation, str) and activation in ("relu", "gelu", "silu")):
        raise InputError(f"unknown activation {activation!r}; use None, 'relu', 'gelu' or 'silu'")
    return activation


def needs_its_sums(activation: str) -> bool:
    """Whether its gradient does. It is then left out of the kernel."""
    return activation in ("gelu", "silu")


def cast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that torch's own product would read it in."""
    place = tensor.device.type
    casts = place in ("cpu", "cuda") and torch.is_autocast_enabled(place)
    if casts and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(place)
    return tensor.dtype


def autocast(*arguments: object) -> list[object]:
    return [each.to(cast_dtype(each)) if isinstance(each, Tensor) else each for each in arguments]


def _torch_keeps_a_cast(*tensors: Tensor) -> bool:
    """Torch keeps a weight's cast until the block ends, and we cannot reach it.

    That saves little in training, but a decoding loop would cast every weight for every token.
    """
    if tensors[0].device.type not in ("cpu", "cuda"):
        return True
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    return torch.is_autocast_cache_enabled() and any(
        each.requires_grad and each.is_leaf and cast_dtype(each) != each.dtype for each in tensors
    )


class Backward(NamedTuple):
    # From the gradient of the sums, A, B and which are wanted, to those of A, B and the bias.
    differentiate: Callable[..., Sequence[Tensor | None]]
    rectifies: bool
    keeps: tuple[bool, bool] = (True, True)  # one that is not kept comes back with no memory

    def after(self, launch: Launch) -> Launch:
        return partial(_Differentiable.apply, launch, self)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, backward: Backward, *operands: Any) -> Tensor:
        y = launch(*operands)
        # A view could not be changed in place afterwards, as `ReLU(inplace=True)` would.
        y = y.detach() if torch_private.is_view(y) else y
        (a, b), (keeps_a, keeps_b) = operands[:2], backward.keeps
        ctx.save_for_backward(
            a if keeps_a else None, b if keeps_b else None, y if backward.rectifies else None
        )
        ctx.differentiate, ctx.forms = (
            backward.differentiate,
            [(each.shape, each.stride()) for each in (a, b)],
        )
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        if dy is None:
            return (None,) * (2 + len(wanted))
        dy, (*kept, rectified) = dy.to_dense(), ctx.saved_tensors
        if rectified is not None:
            dy = torch.ops.aten.threshold_backward.default(dy, rectified, 0)
        a, b = (
            torch.empty_strided(*form, device="meta") if tensor is None else tensor
            for tensor, form in zip(kept, ctx.forms, strict=True)
        )
        return None, None, *ctx.differentiate(dy, a, b, (*wanted, False)[:3])[: len(wanted)]
