"""Holding a config of an engine's kernel to float64.

A layer rounds or quantizes between its products, which blurs its output. So each product is held
closely to the inputs that it was really given, and the whole layer loosely to its own.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubek.autotune.measure.checker import Verdict
from cubek.autotune.measure.reference import error_bound
from cubek.ops.engine.driving import Arguments, Driver, Launcher
from cubek.ops.engine.operands import Operands, Scaled
from cubek.ops.engine.space import Config
from cubek.ops.engine.substitutes import gate
from cubek.ops.matmul.problem import MatmulProblem

# What the kernels that a config reaches call their output, by the start of their names.
_OUTPUTS = {"fused_moe_kernel": "c_ptr", "_w8a8_": "C"}
_GUARD, _GUARD_ELEMENTS = -12288, 4096
_ROWS = 2048  # compared at once, so that float64 takes little memory
_MARGIN = 2  # the bound is for normal inputs, and scales and the activation widen their tails
# Of a token's output, by the bits of a product's input. Quantizing twice costs about 0.05.
_LAYER_ERROR = {8: 0.2, 16: 0.05, 32: 0.05}


class _Wrong(Exception):
    pass


class _Product(NamedTuple):
    inputs: Tensor
    expected: Tensor
    sizes: Tensor  # the root mean square of the terms of each row's sums


def _multiply(inputs: Tensor, stack: Scaled, owners: Tensor) -> _Product:
    """`owners` names a matrix for each row, or several in turn for each."""
    repeats, (n, k) = len(owners) // len(inputs), (stack.values.shape[1], inputs.shape[1])
    expected = inputs.new_empty(len(owners), n)
    sizes = inputs.norm(dim=1, keepdim=True).repeat_interleave(repeats, 0) / k
    for owner, rows in enumerate(owners.argsort().split(owners.bincount().tolist())):
        if len(rows):
            weight = stack[owner].exact()
            expected[rows] = inputs[rows // repeats] @ weight.T
            sizes[rows] *= weight.norm(dim=1).max()
    return _Product(inputs, expected, sizes)


class EngineChecker:
    """One problem's inputs and references, made once and held against every config."""

    def __init__(self, driver: Driver, operands: Operands) -> None:
        self._driver, self._operands, self._problem = driver, operands, driver.problem
        self._latest: dict[int, _Product] = {}  # most configs give a product the same inputs
        inputs, (ids, shares) = operands.inputs.exact(), operands.routing
        if self._problem.is_moe:
            self._owners, self._shares = ids.flatten(), shares.view(-1, 1)
            both = self._product(0, inputs).expected
            parts = self._product(1, gate(both)).expected
            self._expected = parts.view(*ids.shape, -1).sum(1)
        else:
            self._owners = ids.new_zeros(len(inputs))
            self._expected = self._product(0, inputs).expected

    def _product(self, index: int, inputs: Tensor) -> _Product:
        if index not in self._latest or not torch.equal(self._latest[index].inputs, inputs):
            self._latest[index] = made = _multiply(
                inputs, self._operands.weights[index], self._owners
            )
            if index:  # the router's weights are applied with the second
                made.expected.mul_(self._shares)
                made.sizes.mul_(self._shares)
        return self._latest[index]

    def _compare(self, got: Tensor, product: _Product, name: str) -> None:
        problem, k = self._problem, product.inputs.shape[1]
        if problem.quantization == "fp8_w8a8":  # only scales along K move the sums into fp32
            dtype, precision = "fp8", "ieee" if problem.block_k else "fast"
        else:
            dtype, precision = problem.dtype, "tf32" if problem.dtype == "fp32" else "ieee"
        bound = error_bound(
            MatmulProblem(1, 1, k, dtype, out_dtype=problem.dtype, precision=precision)
        )
        wrong, tensors = 0, (got, product.expected, product.sizes)
        for ours, wanted, sizes in zip(*(each.split(_ROWS) for each in tensors), strict=True):
            allowed = _MARGIN * (wanted.abs() * bound.relative + sizes * bound.absolute)
            wrong += ours.numel() - int(((ours - wanted).abs() <= allowed).sum())
        if wrong:
            raise _Wrong(f"{wrong:,} of {got.numel():,} outputs of {name} are wrong or unwritten")

    def _compare_launch(self, index: int, arguments: Arguments, out: Tensor) -> None:
        """Rows are in the order of the routing, unless TMA has them lie sorted by expert."""
        problem, scales = self._problem, arguments.get("a_scale_ptr")
        pairs = places = torch.arange(len(self._owners), device=out.device)
        if (order := arguments["sorted_token_ids_ptr"]) is not None:
            used = int(arguments["num_tokens_post_padded_ptr"][0])
            places = order[:used].argsort()[: len(pairs)]
        block = (int(problem.per_channel or problem.block_k > 0), problem.block_k)
        inputs = Scaled(arguments["a_ptr"], scales, block).exact()
        if index:
            inputs = inputs[pairs if arguments.get("a_desc") is None else places]
        inputs = inputs[:, : problem.n if index else problem.k]  # quantizing may have padded them
        got = out.flatten(0, -2)[places if arguments.get("c_sorted") else pairs]
        name = f"the {('first', 'second')[index]} product"
        self._compare(got, self._product(index, inputs), name)

    def _run(self, config: Config) -> Tensor:
        launched = 0

        def watch(launch: Launcher, kernel: Any, grid: Any, arguments: Arguments) -> None:
            nonlocal launched
            name = next(
                (_OUTPUTS[each] for each in _OUTPUTS if kernel.__name__.startswith(each)), ""
            )
            if not name:
                launch(kernel, grid, arguments)
                return
            out = arguments[name]
            buffer = out.new_full((out.numel() + 2 * _GUARD_ELEMENTS,), _GUARD)
            before, inner, after = buffer.split((_GUARD_ELEMENTS, out.numel(), _GUARD_ELEMENTS))
            launch(kernel, grid, arguments | {name: inner.fill_(math.nan).view(out.shape)})
            if bool((torch.cat((before, after)) != _GUARD).any()):
                raise _Wrong("it wrote outside the output")
            out.copy_(inner.view(out.shape))
            if self._problem.is_moe:
                self._compare_launch(launched, arguments, out)
            launched += 1

        out = self._driver.run(config, self._operands, watch)
        if launched != len(self._operands.weights):
            raise _Wrong(f"the engine launched {launched} of the products that we know")
        return out

    def check(self, config: Config) -> Verdict:
        try:
            out = self._run(config)
            if not self._problem.is_moe:
                self._compare(out, self._latest[0], "the product")
        except _Wrong as fault:
            return Verdict(str(fault))
        errors, norms = (out - self._expected).norm(dim=1), self._expected.norm(dim=1)
        if not bool((errors <= _LAYER_ERROR[self._problem.input_bits] * norms).all()):
            return Verdict("its products are right, but the layer's output is not")
        return Verdict(None, float(f"{float(errors.norm() / norms.norm()):.3g}"))
