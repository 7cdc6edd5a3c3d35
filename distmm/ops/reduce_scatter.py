"""`matmul_reduce_scatter` and `matmul_reduce_scatter_norm`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from distmm.comm import faults, names
from distmm.comm.group import Group
from distmm.core import shapes
from distmm.core.arguments import COUNTS, INTEGER, WRITER, Arguments
from distmm.core.operation import Given
from distmm.core.writer import Writer, code_of, identity_of
from distmm.kernels.call import ReduceScatterCall
from distmm.ops.norm import NORM, Normed, OfNormed, Quantizing
from distmm.ops.reduction import ON_GROUP, SUM, OfReduction, Reduction
from distmm.splits import chunk_counts
from distmm.torch_ops.route import defines

_SCATTER: Arguments = {"scatter_dim": INTEGER, "counts": COUNTS}


class OfScatter(OfReduction):
    """One `all_gather_matmul` gathers the shards' gradients and gives that of `a`."""

    def __init__(self, given: Given, results: list[torch.Tensor]) -> None:
        super().__init__(given, results)
        self._split = given["scatter_dim"], given["counts"]
        self._whole: torch.Tensor | None = None  # `arrived`, gathered
        self.has_second_derivative = given["bias"] is None or not given["bias"].requires_grad

    def of_sum(self, needs: Given, saved: Sequence[Any], arrived: torch.Tensor) -> Given:
        (a, b), whole, self._whole = saved, self._whole, None
        if whole is not None and not self.arrived:
            return super().of_sum(needs, saved, whole)
        if not (needs["a"] or needs["b"] or needs["bias"]):
            return {}
        product = shapes.product_shape(tuple(self.a_shape), tuple(self.b_shape))
        dim, counts = shapes.check_split(product, *self._split, names.place(self.group_name)[1])
        keeps_whole = needs["b"] or needs["bias"] or bool(self.arrived)
        shard = arrived.to(self.dtype)
        dual = b.mH if needs["a"] else shard.new_empty(self.b_shape[-1], 0)
        results = torch.ops.distmm.all_gather_matmul(
            shard, [dual], self.group_name, dim, counts, keeps_whole, self.alpha
        )
        self._whole = results[-1] if self.arrived else None
        found = {"a": results[0].sum_to_size(self.a_shape)} if needs["a"] else {}
        return found | self.of_weights(needs, a, results[-1])


class OfScatterNorm(OfNormed, OfScatter):
    pass


class ReduceScatter(Reduction):
    name = "matmul_reduce_scatter"
    arguments = ON_GROUP | _SCATTER | SUM | {"writer": WRITER}
    gradient, kind = OfScatter, ReduceScatterCall

    def check_options(self, given: Given) -> None:
        super().check_options(given)
        if code := code_of(given.get("writer")):
            if code.narrowing > 1:
                raise ValueError(f"writer has a narrowing, but {self.name} sums whole partials")
            self.types["writer"] = code
            self.agreed = faults.extend(self.agreed, writer=identity_of(code))

    def share(self, given: Given, whole: shapes.Shape) -> shapes.Shape:
        dim, self._asked = given["scatter_dim"], given["counts"]
        self.dim, self.counts = shapes.check_split(whole, dim, self._asked, self.size)
        if self.types["norm"] and self.dim == len(whole) - 1:
            raise ValueError(f"scatter_dim is {dim}, which is N, but a norm needs whole rows")
        return (*whole[: self.dim], self.counts[self.rank], *whole[self.dim + 1 :])

    def split(self, local: shapes.Folding) -> tuple[shapes.Folding, int, shapes.Shape, Given]:
        folding = shapes.fold_scattered(local, self.dim, self.counts, self.rank)
        agreed: Given = {"scatter_dim": self.dim}
        if self._asked and self.counts != chunk_counts(local.product[self.dim], self.size):
            agreed["counts"] = list(self.counts)
        return folding, folding.axis, folding.counts, agreed

    def smaller(self, given: Given) -> Iterator[Given]:
        of_rows = self.dim == len(self.products[0].shape) - 2
        return super().smaller(given | {"counts": None} if of_rows else given)


class ReduceScatterNorm(Normed, ReduceScatter):
    name = "matmul_reduce_scatter_norm"
    arguments = ON_GROUP | NORM | _SCATTER | SUM
    gradient = OfScatterNorm


class QuantizingReduceScatter(Quantizing, ReduceScatterNorm):
    pass


ReduceScatterNorm.variants = (QuantizingReduceScatter,)


@defines(ReduceScatter)
def matmul_reduce_scatter(
    a: Any,
    b: Any,
    group: Group,
    *,
    scatter_dim: int = -2,
    counts: Sequence[int] | None = None,
    op: str = "sum",
    alpha: float | complex = 1.0,
    bias: Any = None,
    out: Any = None,
    wire_dtype: Any = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    writer: Writer | None = None,
) -> Any:
    """Return this rank's shard of `alpha * op_over_ranks(a @ b) + bias`.

    Every rank of the group must make the same call, though K and the strides may differ.

    Args:
        a: `[..., M, K]`, with any strides.
        b: `[K, N]` or `[..., K, N]`. Pass a weight stored `[N, K]` as `weight.T`.
        scatter_dim: The dimension of the product that is shared out.
        counts: Each rank's share of it; by default what `torch.chunk` gives.
        op: "sum" or "avg".
        bias: The whole `[N]`, the same on every rank. It is added once.
        out: Where to put the result. It must not overlap an input.
        wire_dtype: What each rank's partial is rounded to; by default the result's dtype.
        out_dtype: The result's dtype; by default the operands', or bfloat16 for FP8.
        scale_a: As for `matmul`. Each rank has its own.
        scale_b: Likewise.
        writer: Sends and sums the partials in place of the built-in writer.
    """


@defines(ReduceScatterNorm)
def matmul_reduce_scatter_norm(
    a: Any,
    b: Any,
    group: Group,
    *,
    weight: Any,
    norm: str = "rms",
    eps: float = 1e-6,
    residual: Any = None,
    norm_bias: Any = None,
    scatter_dim: int = -2,
    counts: Sequence[int] | None = None,
    op: str = "sum",
    alpha: float | complex = 1.0,
    bias: Any = None,
    out: Any = None,
    wire_dtype: Any = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    quantize: bool = False,
) -> Any:
    """Return `(norm(h), h)`, where `h = matmul_reduce_scatter(...) + residual`.

    It also takes the keywords of `matmul_reduce_scatter` but `writer`, and can't scatter N.

    Args:
        weight: `[N]`, by which the normalised rows are multiplied.
        norm: "rms" for RMSNorm or "layer" for LayerNorm.
        eps: Added to a row's mean square, or to its variance.
        residual: Shaped like this rank's shard.
        norm_bias: `[N]`, added last.
        out: A pair `(y, h)`. `h` may be `residual` itself.
        quantize: Give the pair `distmm.quantize(norm(h))` in place of the norm.
    """
