"""How SGLang's kernels are called."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from types import SimpleNamespace

from torch import Tensor

from cubek.core.errors import Cause, Refusal
from cubek.kernels.device import Device
from cubek.kernels.dtypes import TORCH_DTYPES
from cubek.kernels.gpu.triton_private import patched
from cubek.ops.engine import substitutes
from cubek.ops.engine.driving import DenseDriver, Driver
from cubek.ops.engine.files import halves
from cubek.ops.engine.operands import Operands, narrow_type
from cubek.ops.engine.problem import EngineProblem
from cubek.ops.engine.space import Config

_HOPPER = 90

# What the layer reads of a server's settings, at their defaults.
_SETTINGS = SimpleNamespace(
    deterministic=SimpleNamespace(enable_deterministic_inference=False),
    moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
    tp_group=None,
)


class _Layer(Driver):
    def __init__(self, device: Device, problem: EngineProblem) -> None:
        super().__init__(device, problem)
        self._layer, self._configs, self._sort, self._kernels = self.modules
        self._kernels.clear_b_tma_desc_cache()  # it holds the last problem's weights

    def default(self) -> Config:
        problem, configs = self.problem, self._configs
        flags = {f"use_{problem.quantization}": True} if problem.quantization != "none" else {}
        dtype = configs.get_config_dtype_str(TORCH_DTYPES[problem.dtype], **flags)
        sizes = (problem.tokens, problem.experts, problem.n, problem.k, problem.top_k)
        block = [problem.block_n, problem.block_k] if problem.block_k else None
        with patched(
            configs,
            get_exec=lambda: _SETTINGS,
            _is_hip=not self.capability,
            _get_cuda_shared_memory_per_block_optin=lambda: (
                self.hardware.shared_bytes if self.capability else None
            ),
        ):
            return dict(configs.get_default_config(*sizes, dtype, False, block))

    def _call(self, config: Config, operands: Operands) -> Tensor:
        up, down = halves(config)

        def entries(*_: object, down_moe: bool, **__: object) -> dict[int, Config]:
            return {self.problem.tokens: down if down_moe else up}

        layer, (ids, shares) = self._layer, operands.routing
        with (
            patched(self._configs, get_moe_configs=entries),
            patched(layer, get_exec=lambda: _SETTINGS, get_parallel=lambda: _SETTINGS),
            # SGLANG_MOE_PADDING would have it expect rows that are longer than ours.
            patched(layer, padding_size=0),
            patched(self._kernels, padding_size=0),
        ):
            out: Tensor = layer.fused_experts_impl(
                operands.inputs.values,
                *(each.values for each in operands.weights),
                shares,
                ids,
                filter_expert=False,
                **self.layer_options(operands),
            )
        return out

    def _poses(self) -> Iterator[AbstractContextManager[object]]:
        problem, kernels, capability = self.problem, self._kernels, self.capability
        elsewhere = {"_is_cuda": False, "_is_hip": False}  # where it has torch do the activation

        def quantize(rows: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
            dtype = narrow_type(problem, self.hardware)
            return substitutes.quantize(rows, dtype, problem.block_k, problem.per_channel)

        def combine(intermediate_cache3: Tensor, out_hidden_states: Tensor, **_: object) -> Tensor:
            # With one expert for each token, the second product is written as the output.
            return intermediate_cache3.sum(1) if problem.top_k > 1 else out_hidden_states

        yield patched(self._layer, **elsewhere, _has_vllm_ops=False, moe_combine_topk=combine)
        yield patched(self._sort, **elsewhere, sgl_moe_align_block_size=substitutes.sort_by_expert)
        yield patched(
            kernels,
            _is_cuda=capability > 0,
            is_sm90_supported=lambda: capability // 10 == _HOPPER // 10,
            is_arch_support_pdl=lambda: capability >= _HOPPER,
            should_enable_swap_ab=kernels.should_enable_swap_ab.__wrapped__,  # it would remember
            _set_triton_tma_allocator=lambda: None,
            **{name: quantize for name in vars(kernels) if "_quant" in name},
        )


class _Dense(DenseDriver):
    LAUNCHER = "w8a8_block_fp8_matmul_triton"

    def _call(self, config: Config, operands: Operands) -> Tensor:
        block_k = self.problem.block_k
        if not self.capability and int(config.get("BLOCK_SIZE_K", block_k)) < block_k:
            raise Refusal(Cause.DECLINED, f"SGLang's loader raises BLOCK_SIZE_K to {block_k} here")
        return super()._call(config, operands)

    def _poses(self) -> Iterator[AbstractContextManager[object]]:
        context = import_module("sglang.srt.runtime_context")
        yield context.override_platform(is_sm90=self.capability // 10 == _HOPPER // 10)


DRIVERS = {"moe": _Layer, "dense": _Dense}
