"""torch's ways of naming a group and a reduction, and of laying out what it gathers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from distmm.comm import names
from distmm.ops.all_gather import all_gather_matmul


def group_of(group_name: str) -> Any:
    return names.Named(_name_of(group_name))


def check_reduce_op(reduce_op: str) -> None:
    if reduce_op not in ("sum", "avg"):
        raise ValueError(f'reduce_op must be "sum" or "avg", not {reduce_op!r}')


def check_list(name: str, value: Any, of: str = "tensors") -> None:
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be a list of {of}, not {type(value).__name__}")


def gather(
    A: Tensor,
    Bs: Sequence[Tensor],
    gather_dim: int,
    group: Any,
    return_A: bool,
    row_scales: Tensor | None = None,
    **options: Any,
) -> tuple[Any, list[Tensor]]:
    """The gathered `A` or None, and the products, with a gathered batch or row outermost."""
    ndim = getattr(A, "ndim", 0)
    inner = gather_dim in (*range(1, ndim - 1), *range(1 - ndim, -1))
    if moves := inner and all(getattr(B, "ndim", 0) == 2 for B in Bs):
        A = A.movedim(gather_dim, 0)
        row_scales = row_scales.movedim(gather_dim, 0) if row_scales is not None else None
    dim = 0 if moves else gather_dim
    results = all_gather_matmul(
        A, Bs, group, gather_dim=dim, return_gathered=return_A, scale_a=row_scales, **options
    )
    products, whole = results if return_A else (results, None)
    if moves:
        products = [product.movedim(0, gather_dim) for product in products]
        whole = whole.movedim(0, gather_dim) if whole is not None else None
    return whole, products


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(group_name: str) -> str:
    if not isinstance(group_name, str):
        raise TypeError(
            f"group_name must be a process group's group_name, not {type(group_name).__name__}"
        )
    try:
        process_group = _resolve_process_group(group_name)  # type: ignore[arg-type]
    except RuntimeError:
        raise ValueError(f"group_name is {group_name!r}, which names no process group") from None
    return names.of_process_group(process_group)
