"""The shapes that FP8 scales may have, and the forms in which kernels get them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distmm.kernels.call import FP8, SCALE_BLOCK, BlockScales, dtype_name
from distmm.kernels.fallback.arithmetic import spread
from distmm.splits import ceil_div

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float8_e8m0fnu)
_LONGEST_STRIDE = 2**30  # the kernel keeps the one along K in 32 bits, as bytes


def blocks_in(length: int) -> int:
    return ceil_div(length, SCALE_BLOCK)


def check_scale_a(a: Tensor, b: Tensor, scale: Tensor | None) -> bool:
    """Returns whether the scales of `a` change along K."""
    if scale is None:  # a 16-bit `a` gets its own
        return bool(a.dtype != b.dtype and b.shape[-2] > SCALE_BLOCK)
    if a.dtype != b.dtype:
        raise TypeError(
            f"scale_a is for an FP8 a, but a has dtype {dtype_name(a.dtype)} and gets its scales "
            "when it is quantised"
        )
    _check_dtype("scale_a", scale, a)
    (*batch, m, k), given = a.shape, list(scale.shape)
    if scale.numel() == 1 or _broadcasts(given + [1] * (scale.ndim == 1), [*batch, m, 1]):
        return False
    if given[-2:] == [m, blocks_in(k)] and _broadcasts(given[:-2], batch):
        return bool(k > 0)
    forms = {"each row": [m, 1], "each row's blocks of 128": [m, blocks_in(k)]}
    raise _misshapen("scale_a", given, a, forms)


def check_scale_b(b: Tensor, scale: Tensor | None, name: str = "scale_b") -> tuple[bool, int]:
    """Returns whether they are block scales, and how many columns may share one: 128 or 1."""
    if scale is None:
        return False, SCALE_BLOCK
    _check_dtype(name, scale, b)
    (*batch, k, n), given = b.shape, list(scale.shape)
    if scale.numel() == 1 or _broadcasts(given, [*batch, 1, n]):
        return False, SCALE_BLOCK if given[-1:] in ([], [1]) else 1
    for cols in (SCALE_BLOCK, 1):
        if given[-2:] == [blocks_in(k), ceil_div(n, cols)] and _broadcasts(given[:-2], batch):
            return bool(k > 0), cols
    forms = {
        "each column": [1, n],
        "each block of 128 x 128": [blocks_in(k), blocks_in(n)],
        "each column's blocks of 128": [blocks_in(k), n],
    }
    raise _misshapen(name, given, b, forms)


def check_scales(weights: Sequence[dict[str, Any]], halved: bool) -> BlockScales | None:
    """For one weight or a gated pair. If `halved`, a gated activation takes the halves of one."""
    a, b = weights[0]["a"], weights[0]["b"]
    of_a = check_scale_a(a, b, weights[0]["scale_a"])
    of_b, blocks = check_weight_scales(b, [weight["scale_b"] for weight in weights], halved)
    return blocks if of_a or of_b else None


def check_weight_scales(
    b: Tensor, scales: Sequence[Any], halved: bool, name: str = "scale_b"
) -> tuple[bool, BlockScales]:
    """Returns whether any changes along K, and their form if they are taken as block scales."""
    of_b, widths = zip(*[check_scale_b(b, scale, name) for scale in scales], strict=True)
    straddles = halved and of_b[0] and b.shape[-1] > SCALE_BLOCK and b.shape[-1] // 2 % SCALE_BLOCK
    if straddles or min(widths) == 1:
        return any(of_b), BlockScales(1)
    dtypes = {torch.float32 if scale is None else scale.dtype for scale in scales}
    return any(of_b), BlockScales(SCALE_BLOCK, dtypes.pop() if len(dtypes) == 1 else torch.float32)


def for_rows(scale: Any, shape: Sequence[int], device: torch.device) -> Any:
    """`scale_a`, in float32 and that shape."""
    scale = scale[:, None] if scale is not None and scale.ndim == 1 else scale
    return _expanded(scale, shape, torch.float32, device)


def for_weight(scale: Any, b: Tensor, blocks: BlockScales | None) -> Any:
    """`scale_b`, as docs/kernels.md promises it."""
    *batch, k, n = b.shape
    if blocks is None:
        return _expanded(scale, (*batch, 1, n), torch.float32, b.device)
    scale = by_column(scale, n) if blocks.cols == 1 else scale
    shape = (*batch, blocks_in(k), ceil_div(n, blocks.cols))
    return _expanded(scale, shape, blocks.dtype, b.device)


def halves(scale: Any, n: int, blocks: BlockScales | None) -> Sequence[Any]:
    """Those of each half of a weight that has n columns."""
    if scale is None or scale.ndim == 0 or scale.shape[-1] == 1:
        return scale, scale
    whole: Tensor = by_column(scale, n) if blocks and blocks.cols == 1 else scale
    return whole.tensor_split(2, -1)


def by_column(scale: Any, n: int) -> Any:
    if scale is None or scale.ndim == 0 or scale.shape[-1] in (1, n):
        return scale
    return spread(scale.float(), -1, n)


def _expanded(scale: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    if scale is None or not scale.numel():
        scale = torch.ones((), dtype=dtype, device=device)
    elif scale.ndim > len(shape):
        scale = scale.view(())
    scale = scale if scale.dtype is dtype else scale.to(dtype)
    if max(scale.stride(), default=0) >= _LONGEST_STRIDE:
        scale = scale.contiguous()
    return scale if scale.shape == shape else scale.expand(shape)


def _check_dtype(name: str, scale: Tensor, operand: Tensor) -> None:
    if operand.dtype != FP8:
        raise TypeError(
            f"{name} is for {dtype_name(FP8)} operands, not {dtype_name(operand.dtype)}"
        )
    if scale.dtype not in SCALE_DTYPES:
        *others, last = map(dtype_name, SCALE_DTYPES)
        raise TypeError(
            f"{name} has dtype {dtype_name(scale.dtype)}, but must be {', '.join(others)} or {last}"
        )


def _broadcasts(given: list[int], full: list[int]) -> bool:
    sides = zip(reversed(given), reversed(full), strict=False)
    return len(given) <= len(full) and all(x in (1, y) for x, y in sides)


def _misshapen(
    name: str, given: list[int], operand: Tensor, forms: dict[str, list[int]]
) -> ValueError:
    batch = list(operand.shape[:-2])
    *others, last = (f"{batch + shape} for {what}" for what, shape in forms.items())
    hint = ". For a weight stored [N, K], pass the transpose of its scales too" * (
        name != "scale_a"
    )
    return ValueError(
        f"{name} has shape {given}, but must have one element, or be {', '.join(others)} or "
        f"{last}{hint}"
    )
