"""A product by torch, and then its activation or its addition to the result."""

from collections.abc import Callable
from functools import partial
from typing import Any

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
    result = parts[0]
    if call.activation:
        function = FUNCTIONS[GATED.get(call.activation, call.activation)]
        # On a CPU the last few values of a run take other code, which has other bits.
        by_row = call.batch_invariant and result.is_cpu
        for rows in result.flatten(0, -2) if by_row else (result,):
            rows.copy_(function(rows))
    if call.gated:
        result *= parts[1]
    out.copy_(result.add_(out) if call.accumulate else result)
