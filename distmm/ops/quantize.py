"""`quantize`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch as modes

from distmm.core.arrays import PLAIN
from distmm.kernels.call import dtype_name
from distmm.kernels.quantize import new_results, quantized

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@torch.library.custom_op("distmm::quantize", mutates_args=())
def _operator(x: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    return quantized(x, (rows, cols))


@_operator.register_fake
def _(x: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    return new_results(x, (rows, cols))


def quantize(x: Tensor, block: Sequence[int] = (1, 128)) -> tuple[Tensor, Tensor]:
    """Return `x` in float8_e4m3fn, and the float32 scales that multiply it. Neither has a gradient.

    A block's scale is its largest magnitude over 448, which is the largest number in that dtype.

    Args:
        x: `[..., M, K]`, with any strides.
        block: The rows and columns that share a scale. The last blocks may be smaller. The default
            suits a product's `a`, and `(128, 128)` a weight.
    """
    if not isinstance(x, Tensor) or x.dtype not in _DTYPES or x.layout != torch.strided:
        found = f"one of {dtype_name(x.dtype)}" if isinstance(x, Tensor) else type(x).__name__
        names = ", ".join(map(dtype_name, _DTYPES))
        raise TypeError(f"x must be a dense torch tensor of one of {names}, not {found}")
    if x.ndim < 2:
        raise ValueError(f"x must be [..., M, K], but has shape {list(x.shape)}")
    rows, cols = _sides(block)
    x = x.detach() if x.requires_grad else x
    watched = torch.compiler.is_compiling() or modes.is_in_torch_dispatch_mode()
    if (
        watched
        or type(x) not in PLAIN
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    ):
        return _operator(x, rows, cols)  # type: ignore[no-any-return]
    return quantized(x, (rows, cols))


def _sides(block: Any) -> tuple[int, int]:
    try:
        rows, cols = map(operator.index, block)
    except (TypeError, ValueError):
        raise TypeError(f"block must be a pair of integers, not {block!r}") from None
    if min(rows, cols) < 1:
        raise ValueError(f"block is {block}, but its sides must be positive")
    return rows, cols
