"""Folds a product of any number of dimensions into the three that kernels see."""

import math
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from distmm.kernels.call import BATCH, COLS, ROWS
from distmm.splits import ceil_div, chunk_counts

Shape = tuple[int, ...]
Split = tuple[int, Shape]  # a dimension, counted from the front, and each rank's size in it

# The kernels count rows, columns and 64 x 16 cells in 32 bits, with room to overshoot.
LARGEST = 2**30


class Folding(NamedTuple):
    """How the caller's tensors map onto `[batch, m, n]`. A batch of one is left out."""

    a: Shape
    product: Shape
    batch: int
    m: int
    shared_b: bool  # one matrix serves every batch
    axis: int = ROWS
    counts: Shape = ()  # along `axis`, if the result is scattered
    rank: int = 0
    leading: int = 0  # the product's dimension that folds first

    def fold_a(self, a: Tensor) -> Tensor:
        """Or its scales, or this rank's rows of it."""
        rows = self.m if a.shape[:-1] == self.a[:-1] else math.prod(a.shape[:-1]) // self.batch
        return self._fold(a, (rows, a.shape[-1]))

    def fold_b(self, b: Tensor) -> Tensor:
        """Or its scales."""
        if self.shared_b:
            return b if b.ndim == 2 else b.reshape(b.shape[-2:])
        return self._fold(b, b.shape[-2:])

    def fold_result(self, result: Tensor) -> Tensor:
        """A view where the strides allow one, else a copy."""
        shape = [self.batch, self.m, result.shape[-1]]
        if self.counts:
            shape[self.axis] = self.counts[self.rank]
        moved = result.movedim(self.leading, 0) if self.leading else result
        return moved.reshape(*shape[self.batch == 1 :])

    def unfold_into(self, result: Tensor, folded: Tensor) -> None:
        moved = result.movedim(self.leading, 0)
        moved.copy_(folded.reshape(moved.shape))

    def _fold(self, operand: Tensor, sides: Shape) -> Tensor:
        if not self.shared_b:
            operand = operand.expand(*self.product[:-2], -1, -1).movedim(self.leading, 0)
        return operand.reshape(*sides) if self.batch == 1 else operand.reshape(self.batch, *sides)


def product_shape(a: Shape, b: Shape) -> Shape:
    for name, shape, form in (("a", a, "[..., M, K]"), ("b", b, "[..., K, N]")):
        if len(shape) < 2:
            raise ValueError(f"{name} must be {form}, but has shape {list(shape)}")
    if a[-1] != b[-2]:
        raise ValueError(
            f"a has shape {list(a)} and b has shape {list(b)}, so they differ in K: "
            f"{a[-1]} and {b[-2]}. For a weight stored [N, K], pass its transpose."
        )
    if len(b) == 2:
        return (*a[:-1], b[1])
    batch: list[int] = []
    for x, y in zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1):
        if x != y and 1 not in (x, y):
            raise ValueError(
                f"the batch dimensions of a, {list(a[:-2])}, and of b, {list(b[:-2])}, "
                "don't broadcast"
            )
        batch.insert(0, y if x == 1 else x)
    return (*batch, a[-2], b[-1])


def fold_local(a: Shape, b: Shape, product: Shape) -> Folding:
    shared_b = math.prod(b[:-2]) == 1
    split = 0 if shared_b else len(product) - 2
    batch, m = math.prod(product[:split]), math.prod(product[split:-1])
    return _within_limits(Folding(a, product, batch, m, shared_b))


def fold_scattered(local: Folding, dim: int, counts: Shape, rank: int) -> Folding:
    """`dim` and `counts` come from `check_split`."""
    a, product, batch, m, shared_b = local[:5]
    if len(product) == 2:
        return Folding(a, product, batch, m, shared_b, ROWS + dim, counts, rank)
    leading, scale = 0, 1
    if dim == len(product) - 1:
        axis = COLS
    elif shared_b or dim == len(product) - 2:
        axis, scale = ROWS, math.prod(product[dim + 1 : -1])
        batch, m = math.prod(product[:dim]), math.prod(product[dim:-1])
    else:
        axis, leading = BATCH, dim
        scale = math.prod(product[:dim] + product[dim + 1 : -2])
    scaled = tuple([count * scale for count in counts])
    return _within_limits(Folding(a, product, batch, m, shared_b, axis, scaled, rank, leading))


def split_of_sum(batch: int, m: int, ranks: int) -> Split:
    """The axis along which an all-reduce's ranks share the summing, and their counts."""
    return BATCH if batch > m else ROWS, chunk_counts(max(batch, m) if m else 0, ranks)


def fold_gathered(local: Folding, dim: int) -> Folding:
    """The same product, with a batch for each index of the dimensions before the gathered one."""
    return local._replace(batch=math.prod(local.a[:dim]), m=math.prod(local.a[dim:-1]))


def check_gather(a: Shape, gather_dim: int, counts: Any, rank: int, ranks: int) -> Split:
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
    return dim, tuple(counts)


def check_split(product: Shape, scatter_dim: int, counts: Any, ranks: int) -> Split:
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


def _dimension(name: str, dim: int, shape: Shape, of: str) -> int:
    """Counted from the front. `of` says whose shape it is."""
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{name} is {dim}, but {of} has shape {list(shape)}")
    return dim % len(shape)


def _check_one_each(counts: Shape, ranks: int) -> None:
    if len(counts) != ranks:
        raise ValueError(f"counts has {len(counts)} entries, but the group has {ranks} ranks")


def check_limits(batch: int, m: int, k: int, gathered: Shape) -> None:
    blocks = batch * ceil_div(m * ceil_div(k, 16), 32)
    if blocks and max(m, k, blocks) > LARGEST // 8:
        raise ValueError(
            f"a is too large once gathered, at {list(gathered)}: its rows, columns and blocks of "
            f"32 x 16 are each limited to {LARGEST // 8}"
        )


def _within_limits(folding: Folding) -> Folding:
    n, k = folding.product[-1], folding.a[-1]
    cells = folding.batch * ceil_div(folding.m, 64) * ceil_div(n, 16)
    if cells and max(folding.m, n, k, cells) > LARGEST:
        raise ValueError(
            f"the product of a and b, {list(folding.product)} with K = {k}, is too large: "
            f"its rows, columns, K and blocks of 64 x 16 are each limited to {LARGEST}"
        )
    return folding
