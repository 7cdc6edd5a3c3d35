"""The two functions for FP8 operands. They ignore `use_fast_accum`, and always sum in fp32."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distmm.comm import names
from distmm.core import shapes
from distmm.core.scales import blocks_in
from distmm.kernels.call import FP8, dtype_name
from distmm.ops.all_reduce import matmul_all_reduce
from distmm.ops.reduce_scatter import matmul_reduce_scatter
from distmm.symm_mem.conventions import check_list, check_reduce_op, gather, group_of


class UnsupportedError(ValueError):
    """Of arguments that torch's operator may take. Nothing has been sent when it is raised."""


def fused_all_gather_scaled_matmul(
    A: Tensor,
    Bs: Sequence[Tensor],
    A_scale: Tensor,
    B_scales: Sequence[Tensor],
    gather_dim: int,
    group_name: str,
    biases: Sequence[Tensor | None],
    result_scales: Sequence[Tensor | None],
    out_dtypes: Sequence[torch.dtype | None],
    use_fast_accum: Sequence[bool],
) -> tuple[Tensor, list[Tensor]]:
    """Return the gathered `A`, and its scaled product with each of `Bs`, plus that one's bias.

    `A_scale` has one element, or one for each row, or for each 128 of K in each row, of either
    this rank's `A` or the gathered one. Each list has an entry for each of `Bs`.
    """
    check_list("Bs", Bs)
    lists = {"B_scales": B_scales, "biases": biases, "result_scales": result_scales}
    lists |= {"out_dtypes": out_dtypes, "use_fast_accum": use_fast_accum}  # type: ignore[dict-item]
    for name, entries in lists.items():
        check_list(name, entries, "one entry for each of Bs")
        if len(entries) != len(Bs):
            raise ValueError(f"{name} has {len(entries)} entries, but Bs has {len(Bs)}")
    group = group_of(group_name)
    _check_operand("A", A)
    rank, size = names.place(group.name)
    dim, counts = shapes.check_gather(tuple(A.shape), gather_dim, None, rank, size)
    own = _forms_of_a(A)
    if dim < A.ndim - 1:
        _check_scale(
            "A_scale", A_scale, *own, *[(*x[:dim], sum(counts), *x[dim + 1 :]) for x in own]
        )
    else:
        _check_scale("A_scale", A_scale, own[0])
    for i, B in enumerate(Bs):
        _check_operand(f"Bs[{i}]", B)
        _check_scale(f"B_scales[{i}]", B_scales[i], *_forms_of_b(B))
        _check_result(f"result_scales[{i}]", result_scales[i], f"out_dtypes[{i}]", out_dtypes[i])

    row_scales: Tensor | None = A_scale
    if A_scale.shape not in own and A_scale.numel() == 1:
        # torch applies this rank's scale to every rank's rows, where ours would travel with them.
        row_scales, B_scales = None, [scale * A_scale.view(()) for scale in B_scales]
    elif A_scale.shape not in own:
        row_scales = A_scale.narrow(dim, rank * A.shape[dim], A.shape[dim])
    dtype = _computed_in(out_dtypes)
    biases = [bias if bias is None else bias.flatten().to(dtype) for bias in biases]
    whole, products = gather(
        A, Bs, gather_dim, group, True, row_scales, scale_b=B_scales, bias=biases, out_dtype=dtype
    )
    return whole, [_rounded(y, wanted) for y, wanted in zip(products, out_dtypes, strict=True)]


def fused_scaled_matmul_reduce_scatter(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    reduce_op: str,
    orig_scatter_dim: int,
    scatter_dim_after_maybe_reshape: int,
    group_name: str,
    output_shape: Sequence[int] | None,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Return this rank's shard of the "sum" or "avg" of the ranks' scaled `A @ B + bias`.

    The product is viewed as `output_shape` and split along `orig_scatter_dim`, which leaves nothing
    for `scatter_dim_after_maybe_reshape` to say. As in torch, every rank's `bias` is in the sum.
    """
    check_reduce_op(reduce_op)
    group = group_of(group_name)
    _check_operand("A", A)
    _check_operand("B", B)
    _check_scale("A_scale", A_scale, *_forms_of_a(A))
    _check_scale("B_scale", B_scale, *_forms_of_b(B))
    _check_result("result_scale", result_scale, "out_dtype", out_dtype)
    rows = (A.shape if output_shape is None else output_shape)[:-1]
    if math.prod(rows) != math.prod(A.shape[:-1]):
        raise ValueError(
            f"output_shape is {output_shape}, but must have as many rows as A, {list(A.shape)}"
        )

    dtype = _computed_in([out_dtype])
    if bias is not None:  # ours is added once, so it must be the sum of the ranks' own
        own = bias.reshape(1, -1).to(dtype)
        bias = matmul_all_reduce(own.new_ones(1, 1), own, group, op=reduce_op, out_dtype=dtype)[0]
    result = matmul_reduce_scatter(
        A.reshape(*rows, A.shape[-1]),
        B,
        group,
        op=reduce_op,
        scatter_dim=orig_scatter_dim,
        scale_a=A_scale if A_scale.numel() == 1 else A_scale.reshape(*rows, A_scale.shape[-1]),
        scale_b=B_scale,
        bias=bias,
        out_dtype=dtype,
    )
    return _rounded(result, out_dtype)


def _check_operand(name: str, operand: Any) -> None:
    _check_dtype(name, operand, FP8)
    if operand.ndim < 2:
        raise ValueError(f"{name} must have at least 2 dimensions, but has {list(operand.shape)}")


def _forms_of_a(A: Tensor) -> list[tuple[int, ...]]:
    """A scale for each row, or for each 128 of K in it."""
    return [(*A.shape[:-1], width) for width in (1, blocks_in(A.shape[-1]))]


def _forms_of_b(B: Tensor) -> list[tuple[int, ...]]:
    """A scale for each column, for each 128 of K in it, or for each block of 128 x 128."""
    k, n = B.shape[-2:]
    return [(1, n), (blocks_in(k), n), (blocks_in(k), blocks_in(n))]


def _check_scale(name: str, scale: Any, *fitting: tuple[int, ...]) -> None:
    _check_dtype(name, scale, torch.float32)
    if scale.numel() != 1 and tuple(scale.shape) not in fitting:
        raise UnsupportedError(
            f"{name} has shape {list(scale.shape)}, but distmm takes one element or "
            f"{' or '.join(str(list(shape)) for shape in dict.fromkeys(fitting))}"
        )


def _check_dtype(name: str, tensor: Any, dtype: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype != dtype:
        raise UnsupportedError(
            f"{name} has dtype {dtype_name(tensor.dtype)}, but distmm takes {dtype_name(dtype)}"
        )


def _check_result(scale_name: str, scale: Any, dtype_argument: str, dtype: Any) -> None:
    if scale is not None:
        raise UnsupportedError(f"{scale_name} is given, but distmm doesn't scale results")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"{dtype_argument} must be a floating-point dtype or None, not {dtype!r}")


def _computed_in(wanted: Sequence[torch.dtype | None]) -> torch.dtype:
    """One call has one dtype for its results, and none of 8 bits. From float32 any can be had."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(each == dtype for each in wanted):
            return dtype
    return torch.float32


def _rounded(result: Tensor, dtype: torch.dtype | None) -> Tensor:
    """torch's default is the operands' dtype. An FP8 result saturates, as cuBLAS's does."""
    dtype = FP8 if dtype is None else dtype
    if dtype.itemsize == 1:
        result = result.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return result.to(dtype)
