"""Folds a product of any number of dimensions into the three that kernels see."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from torch.compiler import is_compiling

from distmm.kernels.call import BATCH, COLS, ROWS
from distmm.splits import ceil_div, chunk_counts

Tensor = torch.Tensor
Shape = tuple[int, ...]

# The kernels count rows, columns and 64 x 16 cells in 32 bits, with room to overshoot.
LARGEST = 2**30


@dataclass(frozen=True)
class Folding:
    """How the caller's tensors map onto `[batch, m, n]`. A batch of one is left out."""

    product: Shape
    result: Shape  # this rank's shard of the product
    batch: int
    m: int
    k: int
    shared_b: bool  # one matrix serves every batch
    axis: int = ROWS
    counts: Shape = ()  # along `axis`
    leading: int = 0  # the product's dimension that folds first

    @property
    def n(self) -> int:
        return self.product[-1]

    def fold_a(self, a: Tensor) -> Tensor:
        return self._fold(a, (self.m, self.k))

    def fold_b(self, b: Tensor) -> Tensor:
        sides = (self.k, self.n)
        return b.reshape(sides) if self.shared_b else self._fold(b, sides)

    def fold_scales(
        self, a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """As an `a` of one column and a `b` of one row."""
        rows = expand_scale(scale_a, (*a.shape[:-1], 1), a.device)
        cols = expand_scale(scale_b, (*b.shape[:-2], 1, self.n), a.device, of_rows=False)
        if len(self.product) == 2:
            return rows, cols
        cols = cols.reshape(1, self.n) if self.shared_b else self._fold(cols, (1, self.n))
        return self._fold(rows, (self.m, 1)), cols

    def fold_result(self, result: Tensor, rank: int) -> Tensor:
        """A view where the strides allow one, else a copy."""
        shape = [self.batch, self.m, self.n]
        if self.counts:
            shape[self.axis] = self.counts[rank]
        return result.movedim(self.leading, 0).reshape(shape if self.batch != 1 else shape[1:])

    def unfold_into(self, result: Tensor, folded: Tensor) -> None:
        moved = result.movedim(self.leading, 0)
        moved.copy_(folded.reshape(moved.shape))

    def _fold(self, operand: Tensor, sides: Shape) -> Tensor:
        whole = operand.expand(*self.product[:-2], -1, -1).movedim(self.leading, 0)
        return whole.reshape((self.batch, *sides) if self.batch != 1 else sides)


def expand_scale(
    scale: Tensor | None, shape: Shape, device: torch.device, of_rows: bool = True
) -> Tensor:
    if scale is None:
        scale = torch.ones((), dtype=torch.float32, device=device)
    elif scale.ndim > len(shape):
        scale = scale.view(())
    elif scale.ndim == 1 and of_rows:
        scale = scale[:, None]
    return scale if scale.shape == shape else scale.expand(shape)


def product_shape(a: Shape, b: Shape) -> Shape:
    for name, shape, form in (("a", a, "[..., M, K]"), ("b", b, "[..., K, N]")):
        if len(shape) < 2:
            raise ValueError(f"{name} must be {form}, but has shape {list(shape)}")
    if a[-1] != b[-2]:
        raise ValueError(
            f"a has shape {list(a)} and b has shape {list(b)}, so they differ in K: "
            f"{a[-1]} and {b[-2]}. For a weight stored [N, K], pass its transpose."
        )
    batch: list[int] = []
    for x, y in zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1):
        if x != y and 1 not in (x, y):
            raise ValueError(
                f"the batch dimensions of a, {list(a[:-2])}, and of b, {list(b[:-2])}, "
                "don't broadcast"
            )
        batch.insert(0, y if x == 1 else x)
    return (*batch, a[-2], b[-1])


def fold_local(a: Shape, b: Shape) -> Folding:
    product = product_shape(a, b)
    shared_b = math.prod(b[:-2]) == 1
    split = 0 if shared_b else len(product) - 2
    batch, m = math.prod(product[:split]), math.prod(product[split:-1])
    return _within_limits(Folding(product, product, batch, m, a[-1], shared_b))


def fold_scattered(a: Shape, b: Shape, dim: int, counts: Shape, rank: int) -> Folding:
    """`dim` and `counts` come from `check_split`."""
    local = fold_local(a, b)
    product, batch, m = local.product, local.batch, local.m
    result = (*product[:dim], counts[rank], *product[dim + 1 :])
    leading, scale = 0, 1
    if dim == len(product) - 1:
        axis = COLS
    elif local.shared_b or dim == len(product) - 2:
        axis, scale = ROWS, math.prod(product[dim + 1 : -1])
        batch, m = math.prod(product[:dim]), math.prod(product[dim:-1])
    else:
        axis, leading = BATCH, dim
        scale = math.prod(product[:dim] + product[dim + 1 : -2])
    scaled = tuple(count * scale for count in counts)
    return _within_limits(
        Folding(product, result, batch, m, local.k, local.shared_b, axis, scaled, leading)
    )


def split_of_sum(batch: int, m: int, ranks: int) -> tuple[int, Shape]:
    """The axis along which an all-reduce's ranks share the summing, and their counts."""
    return BATCH if batch > m else ROWS, chunk_counts(max(batch, m) if m else 0, ranks)


def fold_gathered(local: Folding, a: Shape, dim: int) -> Folding:
    """The same product, with a batch for each index of the dimensions before the gathered one."""
    return replace(local, batch=math.prod(a[:dim]), m=math.prod(a[dim:-1]))


def check_gather(
    a: Shape, gather_dim: Any, counts: Shape | None, rank: int, ranks: int
) -> tuple[int, Shape]:
    """The gathered dimension, counted from the front, and each rank's size in it."""
    if len(a) < 2:
        raise ValueError(f"a must be [..., M, K], but has shape {list(a)}")
    dim = _dimension("gather_dim", gather_dim, a, "a")
    if counts is None:
        return dim, (a[dim],) * ranks
    _check_one_each(counts, ranks)
    if min(counts) < 0 or counts[rank] != a[dim]:
        raise ValueError(
            f"counts is {list(counts)}, but must be non-negative and give rank {rank} "
            f"{a[dim]}, the size of a's dimension {dim}"
        )
    return dim, counts


def check_split(product: Shape, scatter_dim: Any, counts: Any, ranks: int) -> tuple[int, Shape]:
    """The scattered dimension, counted from the front, and each rank's share of it."""
    dim = _dimension("scatter_dim", scatter_dim, product, "the product")
    if counts is None:
        return dim, chunk_counts(product[dim], ranks)
    _check_one_each(counts, ranks)
    if min(counts) < 0 or sum(counts) != product[dim]:
        raise ValueError(
            f"counts is {list(counts)}, but must be non-negative and add up to {product[dim]}, "
            f"the size of the product's dimension {dim}"
        )
    return dim, tuple(counts)


def _dimension(name: str, given: Any, shape: Shape, of: str) -> int:
    """Counted from the front. `of` says whose shape it is."""
    dim = integer(name, given)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{name} is {dim}, but {of} has shape {list(shape)}")
    return dim % len(shape)


def _check_one_each(counts: Shape, ranks: int) -> None:
    if len(counts) != ranks:
        raise ValueError(f"counts has {len(counts)} entries, but the group has {ranks} ranks")


def as_counts(counts: Sequence[int]) -> Shape:
    if is_compiling():  # which `operator.index` would fix at their present values
        return tuple(counts)
    try:
        return tuple(map(operator.index, counts))
    except TypeError:
        raise TypeError(f"counts must be a sequence of integers, not {counts!r}") from None


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def check_limits(batch: int, m: int, k: int, gathered: Shape) -> None:
    blocks = batch * ceil_div(m * ceil_div(k, 16), 32)
    if blocks and max(m, k, blocks) > LARGEST // 8:
        raise ValueError(
            f"a is too large once gathered, at {list(gathered)}: its rows, columns and blocks of "
            f"32 x 16 are each limited to {LARGEST // 8}"
        )


def _within_limits(folding: Folding) -> Folding:
    cells = folding.batch * ceil_div(folding.m, 64) * ceil_div(folding.n, 16)
    if cells and max(folding.m, folding.n, folding.k, cells) > LARGEST:
        raise ValueError(
            f"the product of a and b, {list(folding.product)} with K = {folding.k}, is too large: "
            f"its rows, columns, K and blocks of 64 x 16 are each limited to {LARGEST}"
        )
    return folding
