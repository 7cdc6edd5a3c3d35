"""Activations and their derivatives by torch, and a product that ends with one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distmm.kernels.call import GATED, MatmulCall, accumulator
from distmm.kernels.fallback.arithmetic import multiply

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def multiply_and_finish(
    call: MatmulCall, a: Tensor, b: Any, bias: Any, out: Tensor, kept: Any = None, **scales: Any
) -> None:
    """All in fp32 or wider, and rounded once."""
    inputs = out.new_empty(*out.shape[:-1], call.n, dtype=accumulator(call.dtype))
    parts = inputs.tensor_split(1 + call.gated, -1)
    if call.gated:
        for i, part in enumerate(parts):
            own = scales and scales | {"scale_b": scales["scale_b"][i]}
            multiply(call, a, b[i], bias and bias[i], part, **own)
    else:
        multiply(call, a, b, bias, inputs, **scales)
    if kept is not None:
        kept.copy_(inputs)
    result = activated(call.activation, inputs, call.batch_invariant) if call.activation else inputs
    out.copy_(result.add_(out) if call.accumulate else result)


def activated(name: str, inputs: Tensor, batch_invariant: bool = False) -> Tensor:
    """In place."""
    result, *up = inputs.tensor_split(1 + (name in GATED), -1)
    function = FUNCTIONS[GATED.get(name, name)]
    # On a CPU the last few values of a run take other code, which has other bits.
    for rows in result.flatten(0, -2) if batch_invariant and result.is_cpu else (result,):
        rows.copy_(function(rows))
    return result.mul_(*up) if up else result


def of_inputs(name: str, kept: Tensor, of_result: Any, of_kept: Any, weights: int) -> list[Any]:
    """The gradient of the product with each of that many weights, or None where none arrived.

    `kept` is the activation's input. It gets a gradient of its own only in a second derivative.
    """
    if of_result is None:
        return [None] * weights if of_kept is None else list(of_kept.tensor_split(weights, -1))
    if name in GATED:
        gate, up = kept.tensor_split(2, -1)
        of_up = of_result * FUNCTIONS[GATED[name]](gate)
        parts = [_of_input(GATED[name], gate, of_result * up), of_up]
        parts = parts if weights == 2 else [torch.cat(parts, -1)]
    else:
        parts = [_of_input(name, kept, of_result)]
    if of_kept is None:
        return parts
    return [x + y for x, y in zip(parts, of_kept.tensor_split(weights, -1), strict=True)]


def _of_input(name: str, x: Tensor, arrived: Tensor) -> Any:
    aten = torch.ops.aten
    if name == "relu":
        return aten.threshold_backward(arrived, x, 0)
    if name != "silu":
        return aten.gelu_backward(arrived, x, approximate="none" if name == "gelu" else "tanh")
    if not torch.is_grad_enabled():  # it has no derivative of its own
        return aten.silu_backward(arrived, x)
    return arrived * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
