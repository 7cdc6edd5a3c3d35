"""`matmul_reduce_scatter` and `matmul_reduce_scatter_norm`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from distmm.comm.group import Group
from distmm.ops import arguments, arrays, dispatch, reduction, shapes


@dispatch.explained_by(partial(reduction.explain, True))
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
        scale_a: What this rank's FP8 `a` is multiplied by: one float32, or one for each row.
        scale_b: The same for `b`: one, or one for each column.
    """
    arguments.check_group(group)
    split = None if counts is None else shapes.as_counts(counts)
    options = reduction.Options(True, op, alpha, wire_dtype, out_dtype, scatter_dim, split)
    if arrays.plain(a, b, bias, out, scale_a, scale_b):
        return reduction.run(group, options, a, b, bias, out, scale_a, scale_b)
    return reduction.route(
        group, options, a=a, b=b, bias=bias, out=out, scale_a=scale_a, scale_b=scale_b
    )


@dispatch.explained_by(partial(reduction.explain, True))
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
) -> Any:
    """Return `(norm(h), h)`, where `h = matmul_reduce_scatter(...) + residual`.

    It also takes the keywords of `matmul_reduce_scatter`, but can't scatter N.

    Args:
        weight: `[N]`, by which the normalised rows are multiplied.
        norm: "rms" for RMSNorm or "layer" for LayerNorm.
        eps: Added to a row's mean square, or to its variance.
        residual: Shaped like this rank's shard.
        norm_bias: `[N]`, added last.
        out: A pair `(y, h)`. `h` may be `residual` itself.
    """
    arguments.check_group(group)
    split = None if counts is None else shapes.as_counts(counts)
    options = reduction.Options(
        True, op, alpha, wire_dtype, out_dtype, scatter_dim, split, True, norm, eps
    )
    return reduction.norm_of(
        group, options, out, residual, a, b, bias, scale_a, scale_b, weight, norm_bias
    )
