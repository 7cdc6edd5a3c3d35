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

NAME = one_of(*FUNCTIONS, *GATED)
ACTIVATION: Arguments = {"activation": Option("str?", NAME.convert, (type(None),))}


def check_call(given: Given) -> None:
    """What the public function refuses, though its operator has a list for every `b`."""
    if given["activation"] is not None:
        NAME.convert("activation", given["activation"])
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
