"""The problems that serving would ask for, to run one of torch's own calls."""

import json
from dataclasses import replace

import torch
from torch import Tensor

from cubek.core.conv import CONV_DTYPES, FORWARD
from cubek.core.errors import Cause, InputError, Refusal
from cubek.core.problem import Problem
from cubek.kernels.dtypes import DTYPE_NAMES
from cubek.kernels.vendor.conv import conv_precision
from cubek.kernels.vendor.fusion import Fusion
from cubek.kernels.vendor.launcher import gpu_precision
from cubek.runtime import calls, serving
from cubek.runtime.capturing import recorder
from cubek.runtime.capturing.aten import Convolution, Product
from cubek.runtime.conv_calls import laid_out, outline, torch_layout

_texts: dict[object, tuple[str, ...]] = {}


def texts(call: Product | Convolution | str) -> tuple[str, ...]:
    """What to count for a call that has succeeded. A repeated one costs a dict lookup."""
    if isinstance(call, str):
        return (json.dumps(call),)
    a, b = call[:2]
    precision = "ieee"
    if a.is_cuda or serving.current.planner.host:
        precision = gpu_precision() if isinstance(call, Product) else conv_precision()
    key: object = (
        a.shape, a.stride(), a.dtype, a.data_ptr() & 15, a.is_cuda,
        b.shape, b.stride(), b.dtype, b.data_ptr() & 15, precision,
        call.fusion if isinstance(call, Product) else _conv_key(call),
    )  # fmt: skip
    if (known := _texts.get(key)) is None:
        if len(_texts) >= serving.REMEMBERED_CALLS:
            _texts.clear()
        known = _texts[key] = _describe(call, precision)
    return known


def _conv_key(conv: Convolution) -> object:
    back_ends = (torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled)
    return conv.call, conv.passes, conv.bias is None, back_ends, torch.get_num_threads()


def _describe(call: Product | Convolution, precision: str) -> tuple[str, ...]:
    if not (call[0].numel() and call[1].numel()):
        return ()
    try:
        if isinstance(call, Product):
            return (recorder.text_of(_product(call, precision)),)
        return tuple(map(recorder.text_of, _convolution(call, precision)))
    except Refusal as refusal:
        return (json.dumps(refusal.reason),)
    except InputError as error:
        return (json.dumps(str(error)),)


def copies_needed(a: Tensor, b: Tensor) -> tuple[bool, bool]:
    """Torch copies an operand that is neither rows nor columns, such as a broadcast gradient."""

    def is_scattered(a: Tensor, b: Tensor) -> bool:
        read = calls.describe(a, b, fusion=Fusion(out_dtype="bf16" * (a.element_size() == 1)))
        return isinstance(read, Refusal) and read.cause == Cause.LAYOUT

    return is_scattered(a, _as_if_copied(b)), is_scattered(_as_if_copied(a), b)


def _as_if_copied(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _product(product: Product, precision: str) -> Problem:
    a, b = (
        _as_if_copied(tensor) if copied else tensor
        for tensor, copied in zip(product[:2], copies_needed(product.a, product.b), strict=True)
    )
    described = calls.describe(a, b, precision, product.fusion, realigned=True)
    if isinstance(described, Refusal):
        raise described
    return described[0]


def _convolution(conv: Convolution, precision: str) -> list[Problem]:
    x, w, call = conv.x, conv.w, conv.call
    if DTYPE_NAMES.get(x.dtype) not in CONV_DTYPES:
        raise Refusal(Cause.DTYPE, f"our convolutions do not take {x.dtype}")
    epilogue = Fusion(conv.bias is not None).epilogue
    sizes = replace(outline(x, w, call), dtype=DTYPE_NAMES[x.dtype], epilogue=epilogue)
    layout = torch_layout(sizes, x, w, call)
    forward = replace(laid_out(sizes, x, w, layout), precision=precision)
    return [
        forward if pass_ == FORWARD else replace(forward, pass_=pass_, out_layout=layout)
        for pass_ in conv.passes
    ]
