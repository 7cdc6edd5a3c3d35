"""An FP8 layer's block scales, also for a shard of its weight that starts within a block."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distmm.core.scales import SCALE_DTYPES, blocks_in
from distmm.kernels.call import FP8, SCALE_BLOCK
from distmm.kernels.fallback.arithmetic import spread
from distmm.splits import chunk_counts


class Cut(NamedTuple):
    """Where a rank's shard lies in a weight `[N, K]`, all of whose scales the rank holds."""

    dim: int
    start: int
    blocks: range  # they cover the shard, and every rank has as many

    @classmethod
    def of(cls, dim: int, length: int, rank: int, ranks: int) -> "Cut":
        counts = chunk_counts(length, ranks)
        starts = [sum(counts[:i]) for i in range(ranks)]
        most = max(blocks_in(x % SCALE_BLOCK + n) for x, n in zip(starts, counts, strict=True))
        first = min(starts[rank] // SCALE_BLOCK, blocks_in(length) - most)
        return cls(dim, starts[rank], range(first, first + most))


def splits_blocks(length: int, parts: int) -> bool:
    """Whether equal shares of the scales wouldn't be those of equal shares of the weight."""
    return parts > 1 and length % (parts * SCALE_BLOCK) != 0


def is_our_scheme(block_size: Any, activation_scheme: str) -> bool:
    return tuple(block_size or ()) == (SCALE_BLOCK, SCALE_BLOCK) and activation_scheme == "dynamic"


def format_obstacle(layer: Any, weight: Tensor, scale: Any) -> str | None:
    """Why distmm can't read that weight of an `FP8Linear` or `FP8Experts`, if it can't."""
    if weight.dtype != FP8:
        return "it is an FP8 layer whose weights are not in float8_e4m3fn"
    if not is_our_scheme(layer.block_size, layer.activation_scheme):
        return "distmm takes only FP8 in blocks of 128 x 128, with dynamic scales for the inputs"
    if scale.dtype not in SCALE_DTYPES:
        return "its FP8 scales are not in float32, bfloat16 or float8_e8m0fnu"
    return None


def call_obstacle(x: Tensor, *others: Tensor | None) -> str | None:
    """The weights don't count. They may require gradients, but transformers gives them none."""
    if torch.is_grad_enabled() and any(y is not None and y.requires_grad for y in (x, *others)):
        return "the call needs gradients, and distmm has none for FP8"
    if x.dtype not in (torch.bfloat16, torch.float16):
        return "FP8 weights need an input in bfloat16 or float16"
    return None


def operands(x: Tensor, weight: Tensor, scale: Tensor, cut: Cut | None) -> tuple[Tensor, ...]:
    """`a`, `b` and `scale_b` for a layer's product."""
    weight, scale = weight.detach(), scale.detach()
    if cut is None:
        return x, weight.T, scale.T
    if cut.dim == 0:
        return x, weight.T, _of_each(scale, 0, weight.shape[0], cut).T
    # Zeros on both sides put each 128 of the shard's K back into the block that it came from.
    before = cut.start - cut.blocks.start * SCALE_BLOCK
    sides = before, len(cut.blocks) * SCALE_BLOCK - before - weight.shape[1]
    weight = functional.pad(weight.view(torch.uint8), sides).view(FP8)
    return functional.pad(x, sides), weight.T, scale[:, cut.blocks.start : cut.blocks.stop].T


def dequantised(
    weight: Tensor, scale: Tensor, dtype: torch.dtype, cut: Cut | None = None
) -> Tensor:
    """Of a weight `[..., N, K]`."""
    scale = scale.detach()
    for dim in (weight.ndim - 2, weight.ndim - 1):
        scale = _of_each(scale, dim, weight.shape[dim], cut)
    return (weight.detach().float() * scale).to(dtype)


def _of_each(scale: Tensor, dim: int, length: int, cut: Cut | None) -> Tensor:
    """A scale for each element of the shard along that dimension."""
    start = cut.start if cut is not None and cut.dim == dim else 0
    return spread(scale.float(), dim, start + length).narrow(dim, start, length)
