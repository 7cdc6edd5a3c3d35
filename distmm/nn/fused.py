"""The fused operations on DTensors, with weights laid out as `nn.Linear` has them."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from distmm.comm import names
from distmm.core import arrays
from distmm.ops.all_gather import all_gather_matmul
from distmm.ops.all_reduce import matmul_all_reduce
from distmm.ops.reduce_scatter import matmul_reduce_scatter
from distmm.splits import chunk_counts

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def sharded_dim(layout: Any, ndim: int) -> int | None:
    """Counted from the front. None for any layout but a plain shard."""
    # A test of its type would fail within torch 2.11's compiler.
    if not layout.is_shard() or not -ndim <= layout.dim < ndim:
        return None
    dim: int = layout.dim % ndim
    return dim


def has_sharded_rows(x: Any, mesh: DeviceMesh) -> bool:
    return (
        _usable(x, mesh)
        and x.ndim >= 2
        and sharded_dim(x.placements[0], x.ndim) not in (None, x.ndim - 1)
    )


def is_columnwise(weight: Tensor, bias: Tensor | None, mesh: DeviceMesh) -> bool:
    return _is(weight, mesh, Shard(0)) and (bias is None or _is(bias, mesh, Shard(0)))


def is_rowwise(x: Tensor, weight: Tensor, bias: Tensor | None, mesh: DeviceMesh) -> bool:
    return x.ndim >= 2 and _is(x, mesh, Shard(-1)) and has_rowwise_parameters(weight, bias, mesh)


def has_rowwise_parameters(weight: Tensor, bias: Tensor | None, mesh: DeviceMesh) -> bool:
    return _is(weight, mesh, Shard(1)) and (bias is None or _is(bias, mesh, Replicate()))


def gather_and_multiply(
    x: DTensor, parameters: Sequence[tuple[Tensor, Any]], group_name: str, keep_whole: bool
) -> tuple[list[Tensor], Any]:
    """This rank's share of the output for each weight and bias, and `x` replicated or None."""
    mesh, own = x.device_mesh, x.to_local()
    dim = sharded_dim(x.placements[0], x.ndim)
    assert dim is not None
    counts = chunk_counts(x.shape[dim], mesh.size())
    results = all_gather_matmul(
        own,
        [local(weight).T for weight, _ in parameters],
        cast(Any, names.Named(group_name)),
        gather_dim=dim,
        counts=counts,
        return_gathered=keep_whole,
        bias=[local(bias) for _, bias in parameters],
    )
    whole = None
    if keep_whole:
        results, gathered = results
        gathered = gathered.detach().to(own.dtype)  # which autocast may have narrowed
        start = sum(counts[: names.place(group_name)[0]])
        gathered = _Replicated.apply(own, gathered, dim, start)  # type: ignore[no-untyped-call]
        whole = DTensor.from_local(gathered, mesh, (Replicate(),), run_check=False)
    return results, whole


def as_columns(own: Tensor, weight: Tensor, mesh: DeviceMesh) -> DTensor:
    """A columnwise layer's output, from this rank's share."""
    return _from_local(own, mesh, Shard(own.ndim - 1), (*own.shape[:-1], weight.shape[0]))


def tied(own: Tensor, whole: Any) -> Tensor:
    """A copy of `own`. A backward pass through it also gives `whole` a gradient, of zeros.

    A compiled graph fails if it gets none for a DTensor that it returned.
    """
    return _Tie.apply(own, whole.to_local())  # type: ignore[no-any-return,no-untyped-call]


def multiply_and_reduce(
    x: DTensor, weight: Tensor, bias: Tensor | None, group_name: str, dim: int | None
) -> DTensor:
    """A rowwise layer's output, sharded along `dim`, or replicated if that is None."""
    operands: Any = x.to_local(), local(weight).T, names.Named(group_name)
    if dim is None:
        result = matmul_all_reduce(*operands, bias=local(bias))
        return DTensor.from_local(result, x.device_mesh, (Replicate(),), run_check=False)
    result = matmul_reduce_scatter(*operands, scatter_dim=dim, bias=local(bias))
    return _from_local(result, x.device_mesh, Shard(dim), (*x.shape[:-1], weight.shape[0]))


def local(parameter: Any) -> Any:
    return None if parameter is None else parameter.to_local()


class _Replicated(torch.autograd.Function):
    """The gathered tensor, at which a whole gradient arrives on every rank, as in DTensor."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, gathered: Tensor, dim: int, start: int) -> Tensor:
        ctx.shard = (dim, start, own.shape[dim])
        return gathered.view_as(gathered)

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> Any:
        return whole.narrow(*ctx.shard), None, None, None


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, whole: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = whole.shape, whole.dtype
        return own.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, gradient.new_zeros(ctx.shape, dtype=ctx.dtype)


def _usable(x: Any, mesh: DeviceMesh) -> bool:
    return (
        isinstance(x, DTensor)
        and x.device_mesh == mesh
        and x.dtype in _DTYPES
        and arrays.dispatchable(x._local_tensor)
    )


def _is(x: Any, mesh: DeviceMesh, layout: Placement) -> bool:
    if not _usable(x, mesh):
        return False
    dim = sharded_dim(layout, x.ndim)
    return x.placements[0] == layout if dim is None else sharded_dim(x.placements[0], x.ndim) == dim


def _from_local(own: Tensor, mesh: DeviceMesh, layout: Shard, shape: tuple[int, ...]) -> DTensor:
    if shape[layout.dim] % mesh.size() == 0:
        return DTensor.from_local(own, mesh, (layout,), run_check=False)
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(
        own, mesh, (layout,), run_check=False, shape=torch.Size(shape), stride=tuple(strides)
    )
