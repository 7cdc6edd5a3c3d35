"""Kernels made of other operations, for any device and any transport."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.jit.build import Build
from distmm.kernels import select
from distmm.kernels.call import (
    ROWS,
    AllGatherCall,
    Bias,
    MatmulCall,
    ReduceScatterCall,
    changed,
    with_batch,
)
from distmm.kernels.chunks import Transfer, gather_build
from distmm.kernels.fallback.arithmetic import normalise
from distmm.kernels.fallback.gather_in_steps import GatherInSteps
from distmm.kernels.fallback.join import Join, transport_of
from distmm.kernels.norm import KEYWORDS
from distmm.kernels.quantize import BY_ROWS, quantize_by_torch
from distmm.kernels.select import Explanation
from distmm.kernels.spec import Collective, KernelSpec
from distmm.registry import register_builtin


@register_builtin("matmul_all_reduce")
class ReduceScatterThenGather(Collective):
    @classmethod
    def amend(cls, choice: Explanation, call: ReduceScatterCall) -> Explanation:
        inner = select.explain(changed(call, ReduceScatterCall))
        return select.with_first_part(choice, inner, call)

    @classmethod
    def specify(cls, call: ReduceScatterCall) -> KernelSpec:
        outer, inner = (call.batch, call.n) if call.axis == ROWS else (1, call.m * call.n)
        sizes = tuple(count * inner * call.out_dtype.itemsize for count in call.counts)
        shards = Transfer(call.comm, faults.extend(call.signature, step="gather"), sizes, outer)
        parts = select.specify(changed(call, ReduceScatterCall)), Join.specify(shards)
        return KernelSpec(cls, call, parts=parts)

    def _bind(self, spec: KernelSpec) -> None:
        super()._bind(spec)
        self._signature = spec.parts[0].call.signature  # which names both kernels

    def __call__(self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, **scales: Tensor) -> None:
        scatter, join = self._parts
        shard = out.new_empty(self._call.shard_shape(self._call.group.rank))
        comm, whole = self._call.comm, nullcontext[None]()
        # Over the network, the two parts share one comparison of the ranks' calls.
        with comm.network.call(self._signature, comm.device, [out]) if comm.unlinked else whole:
            scatter(with_batch(a), b, bias, shard, **scales)
            join(shard, out)


@register_builtin("matmul_reduce_scatter_norm")
@register_builtin("matmul_all_reduce_norm")
class ReductionThenNorm(Collective):
    @classmethod
    def amend(cls, choice: Explanation, call: ReduceScatterCall) -> Explanation:
        return select.with_first_part(choice, select.explain(changed(call, norm=None)), call)

    @classmethod
    def specify(cls, call: ReduceScatterCall) -> KernelSpec:
        return KernelSpec(cls, call, parts=(select.specify(changed(call, norm=None)),))

    def __call__(
        self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, *of_norm: Any, **named: Any
    ) -> None:
        normed, residual, weight, shift = *of_norm, *map(named.pop, KEYWORDS[len(of_norm) :])
        scales = named.pop("normed_scales", None)
        # `out` may be the residual, which a call that is made again must find unchanged.
        total = out if residual is None else out.new_empty(out.shape)
        self._parts[0](a, b, bias, total, **named)
        if residual is not None:
            torch.add(total, residual, out=out)
        whole = normed if scales is None else torch.empty_like(out)
        normalise(self._call, out, weight, shift, whole)
        if scales is not None:
            quantize_by_torch(whole, BY_ROWS, normed, scales)


@register_builtin("all_gather_matmul")
class GatherThenMatmul(Collective):
    takes_writer = True

    @classmethod
    def declines(cls, call: AllGatherCall) -> str | None:
        if call.writer and select.explain(changed(call, MatmulCall)).kernel is None:
            return "no kernel takes a matmul with that writer"
        return None

    @classmethod
    def amend(cls, choice: Explanation, call: AllGatherCall) -> Explanation:
        local = transport_of(call.comm, select.explain(changed(call, MatmulCall)))
        if GatherInSteps.suits(call):
            choice = replace(choice, kernel=GatherInSteps)
        return select.with_first_part(choice, local, call)

    @classmethod
    def specify(cls, call: AllGatherCall) -> KernelSpec:
        if cls is GatherThenMatmul and GatherInSteps.suits(call):
            return GatherInSteps.specify(call)
        sizes = tuple(count * call.k * call.dtype.itemsize for count in call.counts)
        rows = Transfer(call.comm, call.signature, sizes, call.batch)
        parts = Join.specify(rows), select.specify(changed(call, MatmulCall))
        return KernelSpec(cls, call, parts=parts)

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterable[Build]:
        return [gather_build(ranks)]

    def __call__(
        self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, gathered: Any, **named: Any
    ) -> None:
        join, multiply = self._parts
        if gathered is None:
            gathered = a.new_empty(*a.shape[:-2], self._call.m, self._call.k)
        join(a, gathered)
        multiply(gathered, b, bias, out, **named)
