"""What `matmul` and `all_gather_matmul` share where they apply an activation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distmm.core.arguments import Arguments, Option, one_of
from distmm.core.arrays import leaves
from distmm.core.operation import Given
from distmm.core.weights import is_gated
from distmm.kernels.call import GATED
from distmm.kernels.fallback.activations import FUNCTIONS
from distmm.torch_ops.autograd import Gradient

_NAME = one_of(*FUNCTIONS, *GATED)
ACTIVATION: Arguments = {"activation": Option("str?", _NAME.convert, (type(None),))}


def check_call(given: Given) -> None:
    """What the public function refuses, though its operator has a list for every `b`."""
    if given["activation"] is not None:
        _NAME.convert("activation", given["activation"])
    if given["writer"] is not None:
        name = "activation" if given["activation"] else "accumulate"
        raise ValueError(f"{name} can't be used with a writer, which decides what is stored")
    if is_gated(given) and isinstance(given["b"], (list, tuple)) and len(given["b"]) != 2:
        raise ValueError(
            f"b has {len(given['b'])} entries, but {given['activation']} takes one weight or the "
            "list [gate, up]"
        )


def needs_gradients(given: Given) -> bool:
    inputs = leaves([given["a"], given["b"], given["bias"]])
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


class NotKept(Gradient):
    """Of an operator that was traced without gradients."""

    def saved(self, given: Given, results: list[Tensor]) -> list[Tensor | None]:
        return []

    def __call__(self, needs: Given, saved: Sequence[Any], *arriving: Any) -> Given:
        raise NotImplementedError(
            "this call kept nothing for its activation's gradient, since its inputs seemed to "
            "require none; trace or export it with inputs that do"
        )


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
