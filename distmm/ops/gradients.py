"""The backward pass of one rank's product, on which every operation's builds."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distmm.core.operation import Given
from distmm.core.shapes import Shape
from distmm.torch_ops.autograd import Gradient


class OfProduct(Gradient):
    zeros = True

    def __init__(self, given: Given, results: list[Tensor]) -> None:
        super().__init__(given, results)
        self.b_shape, self.transposed = given["b"].shape, transposed(given["b"])
        self.bias_dtype = dtype_of(given["bias"])
        self.batch_invariant = given.get("batch_invariant", False)

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        a, b = given["a"], given["b"]
        return [a if b.requires_grad else None, b if a.requires_grad else None]

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        (a, b), (whole,) = saved, arriving
        found = self.of_weights(needs, a, whole)
        if needs["a"]:
            found["a"] = torch.ops.distmm.matmul(
                whole.to(self.dtype), b.mH, self.alpha, batch_invariant=self.batch_invariant
            ).sum_to_size(self.a_shape)
        return found

    def of_weights(self, needs: Given, a: Tensor, whole: Tensor) -> Given:
        found = {}
        if needs["b"]:
            found["b"] = of_b(a, whole, self.b_shape, self.transposed, self.alpha)
        if needs["bias"]:
            found["bias"] = over_rows(whole, self.bias_dtype)
        return found


class OfList(Gradient):
    """For an operator whose `b` and `bias` are lists."""

    def __init__(self, given: Given, results: list[Tensor]) -> None:
        super().__init__(given, results)
        self.bias_dtypes = [bias.dtype for bias in given["bias"] or ()]

    def of_weights(self, needs: Given, a: Tensor, weights: Sequence[Tensor], arrived: Any) -> Given:
        """`arrived` starts with the gradient of each weight's product, or None."""
        found: Given = {"b": [None] * len(weights), "bias": [None] * len(self.bias_dtypes) or None}
        for i, (b, whole) in enumerate(zip(weights, arrived, strict=False)):
            if whole is not None and needs["b"][i]:
                found["b"][i] = of_b(a, whole, tuple(b.shape), transposed(b), self.alpha)
            if whole is not None and self.bias_dtypes and needs["bias"][i]:
                found["bias"][i] = over_rows(whole, self.bias_dtypes[i])
        return found


def of_b(a: Tensor, whole: Tensor, shape: Shape, by_columns: bool, alpha: Any) -> Tensor:
    """By torch, which can split a sum as long as this one. It is laid out as `b` is."""
    whole = whole.to(a.dtype)
    if math.prod(shape[:-2]) == 1:
        a, whole = a.flatten(0, -2), whole.flatten(0, -2)
    product = (whole.mT @ a.conj()).mT if by_columns else a.mH @ whole
    product = product.reshape(shape) if product.ndim == 2 else product.sum_to_size(shape)
    return product if alpha == 1 else product * alpha


def over_rows(tensor: Tensor, dtype: Any) -> Tensor:
    total = tensor.flatten(0, -2).sum(0, dtype=torch.promote_types(tensor.dtype, dtype))
    return (total if dtype.is_complex else torch.real(total)).to(dtype)


def transposed(b: Tensor) -> bool:
    return bool(b.stride(-2) == 1)


def dtype_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.dtype
