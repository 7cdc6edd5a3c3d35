"""The reduce-scatter of last resort: torch's matmul, then NCCL or gloo."""

import math

import torch

from distmm.kernels.arithmetic import partial_product, sum_partials
from distmm.kernels.call import ReduceScatterCall
from distmm.kernels.collective import Collective
from distmm.registry import register_builtin

Tensor = torch.Tensor


@register_builtin("matmul_reduce_scatter")
class NetworkReduceScatter(Collective):
    def __init__(self, call: ReduceScatterCall) -> None:
        self._call = call

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **scales: Tensor
    ) -> None:
        call = self._call
        team, ranks, rank = call.group._team, call.group.size, call.group.rank
        partial = partial_product(call, a, b, **scales)
        team.barrier(call.signature)
        size = math.prod(call.shard_shape(rank)) * partial.itemsize
        sent = [call.shard(partial, owner) for owner in range(ranks)]
        received = team.network.all_to_all(sent, [size] * ranks)()
        if size:
            partials = [data.view(call.wire_dtype).view(sent[rank].shape) for data in received]
            sum_partials(call, partials, bias, out)
