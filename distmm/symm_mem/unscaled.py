"""The two functions that take no scales. They have gradients."""

from collections.abc import Sequence

from torch import Tensor

from distmm.ops.reduce_scatter import matmul_reduce_scatter
from distmm.symm_mem.conventions import check_list, check_reduce_op, gather, group_of


def fused_matmul_reduce_scatter(
    A: Tensor, B: Tensor, reduce_op: str, scatter_dim: int, group_name: str
) -> Tensor:
    """Return this rank's shard of the "sum" or "avg" of `A @ B` over the ranks."""
    check_reduce_op(reduce_op)
    group = group_of(group_name)
    result: Tensor = matmul_reduce_scatter(A, B, group, op=reduce_op, scatter_dim=scatter_dim)
    return result


def fused_all_gather_matmul(
    A: Tensor, Bs: Sequence[Tensor], gather_dim: int, group_name: str, *, return_A: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    """Return the gathered `A`, or None without `return_A`, and its product with each of `Bs`."""
    check_list("Bs", Bs)
    return gather(A, Bs, gather_dim, group_of(group_name), return_A)
