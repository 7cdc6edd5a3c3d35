"""`matmul_all_reduce` and `matmul_all_reduce_norm`."""

from typing import Any

from distmm.comm.group import Group
from distmm.kernels.call import AllReduceCall
from distmm.ops.norm import NORM, Normed, OfNormed, Quantizing
from distmm.ops.reduction import ON_GROUP, SUM, OfReduction, Reduction
from distmm.torch_ops.route import defines


class AllReduce(Reduction):
    name = "matmul_all_reduce"
    arguments = ON_GROUP | SUM
    gradient, kind = OfReduction, AllReduceCall


class AllReduceNorm(Normed, AllReduce):
    name = "matmul_all_reduce_norm"
    arguments = ON_GROUP | NORM | SUM
    gradient = OfNormed


class QuantizingAllReduce(Quantizing, AllReduceNorm):
    pass


AllReduceNorm.variants = (QuantizingAllReduce,)


@defines(AllReduce)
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

    The arguments are those of `matmul_reduce_scatter`, but for `writer`.
    """


@defines(AllReduceNorm)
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
    quantize: bool = False,
) -> Any:
    """Return `(norm(h), h)`, where `h = matmul_all_reduce(...) + residual`.

    The arguments are those of `matmul_reduce_scatter_norm`. `residual` has the product's shape.
    """
