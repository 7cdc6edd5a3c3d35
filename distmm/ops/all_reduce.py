"""`matmul_all_reduce` and `matmul_all_reduce_norm`."""

from functools import partial
from typing import Any

from distmm.comm.group import Group
from distmm.ops import arguments, arrays, dispatch, reduction


@dispatch.explained_by(partial(reduction.explain, False))
def matmul_all_reduce(
    a: Any,
    b: Any,
    group: Group,
    *,
    op: str = "sum",
    alpha: float | complex = 1.0,
    bias: Any = None,
    out: Any = None,
    wire_dtype: Any = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
) -> Any:
    """Return all of `alpha * op_over_ranks(a @ b) + bias`, with the same bits on every rank.

    The arguments are those of `matmul_reduce_scatter`.
    """
    arguments.check_group(group)
    options = reduction.Options(False, op, alpha, wire_dtype, out_dtype)
    if arrays.plain(a, b, bias, out, scale_a, scale_b):
        return reduction.run(group, options, a, b, bias, out, scale_a, scale_b)
    return reduction.route(
        group, options, a=a, b=b, bias=bias, out=out, scale_a=scale_a, scale_b=scale_b
    )


@dispatch.explained_by(partial(reduction.explain, False))
def matmul_all_reduce_norm(
    a: Any,
    b: Any,
    group: Group,
    *,
    weight: Any,
    norm: str = "rms",
    eps: float = 1e-6,
    residual: Any = None,
    norm_bias: Any = None,
    op: str = "sum",
    alpha: float | complex = 1.0,
    bias: Any = None,
    out: Any = None,
    wire_dtype: Any = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
) -> Any:
    """Return `(norm(h), h)`, where `h = matmul_all_reduce(...) + residual`.

    The arguments are those of `matmul_reduce_scatter_norm`. `residual` has the product's shape.
    """
    arguments.check_group(group)
    options = reduction.Options(
        False, op, alpha, wire_dtype, out_dtype, None, None, True, norm, eps
    )
    return reduction.norm_of(
        group, options, out, residual, a, b, bias, scale_a, scale_b, weight, norm_bias
    )
