"""Joins an operation's `Gradient` to autograd, for eager calls and for its operator."""

from typing import Any

import torch
from torch.autograd import forward_ad

from distmm.core.operation import Given, Operation
from distmm.ops import gradients

Tensor = torch.Tensor


def refuse_other_derivatives(operation: type[Operation], tensors: list[Tensor]) -> None:
    if torch._C._are_functorch_transforms_active() and any(
        map(torch._C._functorch.is_functorch_wrapped_tensor, tensors)
    ):
        raise NotImplementedError(
            f"{operation.name} doesn't work under vmap or another transform of torch.func; pass "
            "the batch as leading dimensions of a, and take gradients with torch.autograd"
        )
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError(
            f"{operation.name} has no forward-mode derivative, but was given a dual tensor"
        )


def register(operator: Any, operation: type[Operation], parameters: list[str]) -> None:
    names = tuple("group_name" if name == "group" else name for name in parameters)
    gradients.register(operator, names, operation.gradient)


def run_tracked(operation: type[Operation], given: Given) -> list[Tensor]:
    from distmm.torch_ops import operators

    return operators.call(operation, operation.for_operator(operation.converted(given)))
