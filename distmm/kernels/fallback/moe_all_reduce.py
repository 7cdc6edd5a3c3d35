"""`moe_all_reduce`: each rank's own experts, and then the sum over the ranks."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.comm.device_link import DeviceLink
from distmm.jit.build import Build
from distmm.kernels import select
from distmm.kernels.call import (
    ROWS,
    AllReduceCall,
    GroupMoeCall,
    MoeCall,
    accumulator,
    changed,
    default_out_dtype,
)
from distmm.kernels.chunks import Transfer
from distmm.kernels.experts.products import Experts, Results, Tokens
from distmm.kernels.experts.windows import within_limit
from distmm.kernels.fallback.arithmetic import sum_partials
from distmm.kernels.fallback.cublas import PortableReduceScatter
from distmm.kernels.fallback.join import Join, transport_of
from distmm.kernels.spec import Collective, Kernel, KernelSpec
from distmm.kernels.tensors import padded_like
from distmm.registry import register_builtin
from distmm.splits import chunk_counts


@register_builtin("moe_all_reduce")
class MoeThenSum(Collective):
    @classmethod
    def amend(cls, choice: select.Explanation, call: GroupMoeCall) -> select.Explanation:
        """No kernel fuses the sum, so this falls back only where its experts or its link do."""
        choice = replace(choice, fallback=False)
        local = select.explain(changed(call, MoeCall))
        return select.with_first_part(choice, transport_of(call.comm, local), call)

    @classmethod
    def specify(cls, call: GroupMoeCall) -> KernelSpec:
        return within_limit(call, cls._specify_whole)

    @classmethod
    def _specify_whole(cls, call: GroupMoeCall) -> KernelSpec:
        """A backward pass sums the gradients of `x` and of the picks' weights."""
        comm, sums = call.comm, [(call.n, call.out_dtype)]
        if call.wanted is not None and call.top_k:
            sums.append((call.top_k, accumulator(call.out_dtype)))
        on_link = isinstance(comm.link, DeviceLink) and comm.unlinked is None
        kernel = _SumInSlots.forcing(packets=cls.forced_packets) if on_link else _SumOfGathered
        parts = [kernel.specify(_sum_of(call, *each)) for each in sums]
        return KernelSpec(cls, call, parts=(select.specify(changed(call, MoeCall)), *parts))

    @classmethod
    def builds(cls, operation: str, dtype: torch.dtype, ranks: int) -> Iterable[Build]:
        return _SumInSlots.builds(operation, default_out_dtype(dtype), ranks)

    def __call__(self, tokens: Tokens, first: Experts, last: Experts, results: Results) -> None:
        layer, *sums = self._parts
        partials = [padded_like(results[0]), *map(torch.empty_like, results[1:2])]
        layer(tokens, first, last, [*partials, *results[len(partials) :]])
        for add_up, partial, result in zip(sums, partials, results, strict=False):
            add_up(partial, result)


def _sum_of(call: GroupMoeCall, cols: int, dtype: torch.dtype) -> AllReduceCall:
    return AllReduceCall(
        device=call.device,
        batch=1,
        m=call.m,
        n=cols,
        k=0,
        dtype=dtype,
        out_dtype=dtype,
        alpha=1.0,
        has_bias=False,
        batch_invariant=call.batch_invariant,
        group=call.group,
        axis=ROWS,
        counts=chunk_counts(call.m, call.group.size),
        average=False,
        wire_dtype=dtype,
        network_dtype=dtype,
        signature=faults.extend(call.signature, summed=cols),
    )


class _SumInSlots(PortableReduceScatter):
    _sends_packets = True

    def __call__(self, partial: Tensor, out: Tensor) -> None:  # type: ignore[override]
        self._binding.reserve()
        if partial.stride(0) != self._padded[-1]:
            partial = padded_like(partial).copy_(partial)
        self._reduce(partial, None, out)


class _SumOfGathered(Kernel):
    @classmethod
    def specify(cls, call: AllReduceCall) -> KernelSpec:
        sizes = (call.m * call.n * call.dtype.itemsize,) * call.group.size
        return KernelSpec(
            cls, call, parts=(Join.specify(Transfer(call.comm, call.signature, sizes)),)
        )

    def __call__(self, partial: Tensor, out: Tensor) -> None:
        gathered = partial.new_empty(self._call.group.size, *partial.shape)
        self._parts[0](partial, gathered)
        sum_partials(self._call, gathered.unbind(), None, out)
