"""How vLLM's kernels are called."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.triton_private import patched
from cubek.ops.engine import substitutes
from cubek.ops.engine.driving import DenseDriver, Driver
from cubek.ops.engine.operands import Operands
from cubek.ops.engine.recording import fp8_of
from cubek.ops.engine.space import Config


class _OnCard(Tensor):
    """The launcher gives TMA only to a weight that says that it is on a card."""

    device = torch.device("cuda")


class _Layer(Driver):
    def default(self) -> Config:
        problem, layer = self.problem, self.modules[0]
        dtype = layer._get_config_dtype_str(
            TORCH_DTYPES[problem.dtype],
            use_fp8_w8a8=problem.quantization == "fp8_w8a8",
            use_int8_w8a16=problem.quantization == "int8_w8a16",
            use_int4_w4a16=problem.quantization == "int4_w4a16",
        )
        sizes = (problem.tokens, problem.experts, problem.n, problem.k, problem.top_k)
        block = [problem.block_n, problem.block_k] if problem.block_k else None
        with self.posing():
            return dict(layer.get_default_config(*sizes, dtype, block))

    def _call(self, config: Config, operands: Operands) -> Tensor:
        layer, (ids, shares) = self.modules[0], operands.routing
        weights = (each.values for each in operands.weights)
        with patched(
            layer,
            get_moe_configs=lambda *_: {self.problem.tokens: dict(config)},
            # A server's experts take the Triton kernel for int4, where this entry may not.
            should_moe_wna16_use_cuda=lambda **_: False,
        ):
            out: Tensor = layer.fused_experts_impl(
                operands.inputs.values,
                *(each if each.is_cuda else each.as_subclass(_OnCard) for each in weights),
                shares,
                ids,
                **self.layer_options(operands),
            )
        return out

    def _platform(self) -> Any:
        interface = import_module("vllm.platforms.interface")
        capability, fp8 = self.capability, TORCH_DTYPES[fp8_of(self.hardware) or "fp8"]
        known = interface.DeviceCapability(*divmod(capability, 10)) if capability else None
        facts = {
            "_enum": interface.PlatformEnum["CUDA" if capability else "ROCM"],
            "get_device_capability": staticmethod(lambda device_id=0: known),
            "fp8_dtype": staticmethod(lambda: fp8),
        }
        return type("Posed", (interface.Platform,), facts)()

    def _poses(self) -> Iterator[AbstractContextManager[object]]:
        layer, platform, problem = self.modules[0], self._platform(), self.problem

        def quantize(A: Tensor, quant_dtype: Any, **_: object) -> tuple[Tensor, Tensor | None]:
            if quant_dtype is None:
                return A, None
            return substitutes.quantize(A, quant_dtype, problem.block_k, problem.per_channel)

        yield patched(import_module(layer.enable_swap_ab.__module__), current_platform=platform)
        yield patched(
            layer,
            current_platform=platform,
            enable_swap_ab=layer.enable_swap_ab.__wrapped__,  # it would remember the pose
            moe_kernel_quantize_input=quantize,
            apply_moe_activation=lambda _, out, both: out.copy_(substitutes.gate(both)),
        )
        yield patched(
            layer.ops,
            moe_align_block_size=substitutes.sort_by_expert,
            moe_sum=lambda parts, out: out.copy_(parts.sum(1)),
        )


class _Dense(DenseDriver):
    LAUNCHER = "w8a8_triton_block_scaled_mm"


DRIVERS = {"moe": _Layer, "dense": _Dense}
