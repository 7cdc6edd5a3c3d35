"""The backward pass of `grouped_matmul`, with a private operation for its weights' gradient."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distmm.core.arguments import DTYPE, NUMBER, OPERANDS, Array
from distmm.core.operation import Given, Launch, Operation, Result
from distmm.core.product import Product, check_types
from distmm.kernels.call import MatmulCall, OuterCall, accumulator, made
from distmm.kernels.fallback.activations import of_inputs
from distmm.kernels.spec import Bound
from distmm.ops.gradients import transposed
from distmm.torch_ops import operators
from distmm.torch_ops.autograd import Gradient

OFFSETS = {"offsets": Array(required=True, integers=True)}


class OfGrouped(Gradient):
    """With or without an activation. With one, `b` and `bias` are lists."""

    def __init__(self, given: Given, results: list[Tensor]) -> None:
        super().__init__(given, results)
        self._name, self._invariant = given.get("activation"), given["batch_invariant"]
        self._bias_dtypes = [bias.dtype for bias in self._listed(given["bias"])]

    def _listed(self, value: Any) -> Any:
        return [] if value is None else value if self._name else [value]

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        weights = self._listed(given["b"])
        a = given["a"] if any(b.requires_grad for b in weights) else None
        return [a, given["offsets"], results[1] if self._name else None, *weights]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        a, offsets, kept, *weights = saved
        parts = arriving
        if self._name:
            parts = tuple(of_inputs(self._name, kept, arriving[0], arriving[1], len(weights)))
        found: Given = {"b": [None] * len(weights), "bias": [None] * len(self._bias_dtypes)}
        for i, (b, part) in enumerate(zip(weights, parts, strict=True)):
            if part is not None and self._listed(needs["b"])[i]:
                found["b"][i] = _of_weight(a, part.to(self.dtype), offsets, b, self.alpha)
            if part is not None and self._bias_dtypes and self._listed(needs["bias"])[i]:
                found["bias"][i] = _of_bias(part.to(self.dtype), offsets, self._bias_dtypes[i])
        found = {name: x if self._name else x[0] for name, x in found.items() if x}
        if needs["a"] and parts[0] is not None:
            whole, b = (torch.cat(list(x), -1) if len(x) > 1 else x[0] for x in (parts, weights))
            found["a"] = torch.ops.distmm.grouped_matmul(
                whole.to(self.dtype), b.mH, offsets, self.alpha, batch_invariant=self._invariant
            )
        return found


def _of_weight(a: Tensor, whole: Tensor, offsets: Tensor, like: Tensor, alpha: Any) -> Any:
    """It is laid out as the weight is."""
    if transposed(like):
        return torch.ops.distmm.grouped_outer(whole, a.conj(), offsets, alpha).mT
    return torch.ops.distmm.grouped_outer(a.conj(), whole, offsets, alpha)


def _of_bias(whole: Tensor, offsets: Tensor, dtype: torch.dtype) -> Any:
    ones, wide = whole.new_ones(whole.shape[0], 1), accumulator(whole.dtype)
    total = torch.ops.distmm.grouped_outer(ones, whole, offsets, 1.0, wide)[:, 0]
    return (total if dtype.is_complex else torch.real(total)).to(dtype)


class OfOuter(Gradient):
    zeros = True

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        return [given["a"], given["b"], given["offsets"]]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        (a, b, offsets), whole = saved, arriving[0].to(self.dtype)
        operands = {"a": (b.conj(), whole.mT), "b": (a.conj(), whole)}
        multiply = torch.ops.distmm.grouped_matmul
        return {x: multiply(*pair, offsets, self.alpha) for x, pair in operands.items() if needs[x]}


class Outer(Operation):
    """`alpha * a[rows].T @ b[rows]` for each expert's rows."""

    name = "grouped_outer"
    arguments = OPERANDS | OFFSETS | {"alpha": NUMBER, "out_dtype": DTYPE}
    gradient = OfOuter

    def check_options(self, given: Given) -> None:
        self._types = check_types(given | _PLAIN) | {"batch_invariant": False}

    def check_shapes(self, given: Given) -> None:
        self.products = [product := Product(given | _PLAIN, self._types, given["a"].shape[::-1])]
        self.results = [Result((given["offsets"].shape[0], *product.shape), product.out_dtype)]

    def call(self, group: None) -> MatmulCall:
        product = self.products[0]
        return made(OuterCall, product.fields(product.fold()), batch=self.results[0].shape[0])

    def bind(self, call: MatmulCall, *kernels: Bound) -> Launch:
        def launch(given: Given, results: list[Tensor]) -> None:
            if call.k:
                kernels[0](given["a"], given["b"], None, *results, offsets=given["offsets"])
            else:
                results[0].zero_()

        return launch


_PLAIN = dict.fromkeys(("bias", "scale_a", "scale_b"))
Outer.complete(inspect.signature(lambda a, b, offsets, alpha=1.0, out_dtype=None, out=None: None))
operators.define(Outer)
