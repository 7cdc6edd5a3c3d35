"""The tensors that a `MoeCall`'s kernel takes, and the grouped products that make up the call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distmm.kernels.call import GroupedCall, MatmulCall, MoeCall, OuterCall, changed

# The layer's output. In a backward pass: the gradients of `x` and of the picks' weights, and then
# those of `MoeCall.wanted`, with None for the others.
Results = Sequence[Any]
BY_TOKEN = 2  # of those, at most


class Tokens(NamedTuple):
    """This rank's."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    arriving: Any = None  # the output's gradient, in a backward pass


class Experts(NamedTuple):
    """One of the two weights, in the forms that `grouped_matmul`'s kernels take."""

    b: Any
    bias: Any
    scale_b: Any

    @property
    def scales(self) -> dict[str, Any]:
        """As keywords."""
        first = self.scale_b[0] if type(self.scale_b) is tuple else self.scale_b
        return {} if first is None else {"scale_b": self.scale_b}


def grouped_calls(call: MoeCall, rows: int) -> list[GroupedCall]:
    """Those that start from tokens, and then the one whose rows go back to them."""
    plain = vars(changed(call, MatmulCall, m=rows, has_bias=False, activation=None))
    first = GroupedCall(**plain, experts=call.experts)
    last = changed(first, block_scales=call.block_scales_out)
    inputs = changed(first, n=call.width, has_bias=call.has_bias)
    if call.wanted is None:
        hidden = changed(inputs, activation=call.activation)
        return [hidden, changed(last, k=call.inner, has_bias=call.has_bias_out)]
    return [inputs, changed(first, n=call.inner), changed(last, k=call.width)]


def outer_calls(call: MoeCall, rows: int) -> list[OuterCall | None]:
    """For the gradients of the two weights and the two biases, if they are wanted."""
    plain: Any = changed(
        call, OuterCall, batch=call.experts, k=rows, has_bias=False, activation=None
    )
    sides = outer_operands(call, call.n, call.width, call.inner, call.n, 1, 1)
    pairs = zip(sides, call.wanted or (), strict=False)
    return [changed(plain, m=m, n=n) if wanted else None for (m, n), wanted in pairs]


def outer_operands(
    call: MoeCall, x: Any, inputs: Any, hidden: Any, arriving: Any, ones: Any, weights: Any
) -> list[tuple[Any, Any]]:
    """The operands of those four, or any fact about them, in pairs.

    A weight's gradient is laid out as the weight is.
    """
    pairs = (x, inputs), (hidden, arriving), (ones, inputs), (weights, arriving)
    swaps = (*call.transposed, False, False)
    return [pair[::-1] if swap else pair for pair, swap in zip(pairs, swaps, strict=True)]
