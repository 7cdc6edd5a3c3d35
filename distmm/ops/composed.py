"""Kernels made of other operations, for any device and any transport."""

from dataclasses import fields, replace
from typing import Any

import torch

from distmm.comm import faults
from distmm.kernels.arithmetic import normalise, with_batch
from distmm.kernels.call import ROWS, AllGatherCall, AllReduceCall, MatmulCall, ReduceScatterCall
from distmm.kernels.collective import Collective
from distmm.ops import dispatch, matmul, reduction
from distmm.ops.gathering import Gatherer
from distmm.registry import register_builtin

Tensor = torch.Tensor


def _as(kind: type[Any], call: MatmulCall, **changes: Any) -> Any:
    return kind(**{field.name: getattr(call, field.name) for field in fields(kind)} | changes)


@register_builtin("matmul_all_reduce")
class ReduceScatterThenGather(Collective):
    @staticmethod
    def first_step(call: AllReduceCall) -> dispatch.Explanation:
        return reduction.select(_as(ReduceScatterCall, call))

    def __init__(self, call: AllReduceCall) -> None:
        self._call = call
        self._scatter = reduction.kernel_for(_as(ReduceScatterCall, call))
        outer, inner = (call.batch, call.n) if call.axis == ROWS else (1, call.m * call.n)
        signature = faults.extend(call.signature, step="gather")
        row_bytes = inner * call.out_dtype.itemsize
        self._gather = Gatherer(call.group, signature, outer, call.counts, row_bytes)

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **scales: Tensor
    ) -> None:
        shard = out.new_empty(self._call.shard_shape(self._call.group.rank))
        self._scatter(with_batch(a), b, bias, shard, **scales)
        self._gather(shard, out)


@register_builtin("matmul_reduce_scatter_norm")
@register_builtin("matmul_all_reduce_norm")
class ReductionThenNorm(Collective):
    @staticmethod
    def first_step(call: ReduceScatterCall) -> dispatch.Explanation:
        return reduction.select(replace(call, norm=None))

    def __init__(self, call: ReduceScatterCall) -> None:
        self._call = call
        self._reduce = reduction.kernel_for(replace(call, norm=None))

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor,
        normed: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        norm_bias: Tensor | None,
        **scales: Tensor,
    ) -> None:
        # `out` may be the residual, which a call that is made again must find unchanged.
        total = out if residual is None else out.new_empty(out.shape)
        self._reduce(a, b, bias, total, **scales)
        if residual is not None:
            torch.add(total, residual, out=out)
        normalise(self._call, out, weight, norm_bias, normed)


@register_builtin("all_gather_matmul")
class GatherThenMatmul(Collective):
    @staticmethod
    def first_step(call: AllGatherCall) -> dispatch.Explanation:
        team = call.group._team
        local = matmul.select(_as(MatmulCall, call))
        link, transport = team.node_link, team.network.backend
        if link is not None and team.node_by_node:
            transport = f"{link.fabric.name} within a node, {transport} between nodes"
        elif link is not None and team.unlinked is None:
            transport = link.fabric.name
        else:
            local = replace(local, fallback=True)
        return replace(local, transport=transport)

    def __init__(self, call: AllGatherCall) -> None:
        self._call = call
        row_bytes = call.k * call.dtype.itemsize
        self._gather = Gatherer(call.group, call.signature, call.batch, call.counts, row_bytes)
        self._multiply = matmul.kernel_for(_as(MatmulCall, call), strict=False)

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor,
        gathered: Tensor | None,
        **scales: Tensor,
    ) -> None:
        if gathered is None:
            gathered = a.new_empty(*a.shape[:-2], self._call.m, self._call.k)
        self._gather(a, gathered)
        self._multiply(gathered, b, bias, out, **scales)
