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

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        call = self._call
        team, ranks, rank = call.group._team, call.group.size, call.group.rank
        partial = partial_product(call, a, b)
        sent = torch.cat([call.piece(partial, owner).flatten() for owner in range(ranks)])
        sizes = [math.prod(call.piece_shape(owner)) * sent.itemsize for owner in range(ranks)]
        team.meet(call.signature)
        received = team.network.all_to_all(sent.view(torch.uint8), sizes, [sizes[rank]] * ranks)
        if sizes[rank]:
            partials = received.view(call.wire_dtype).view(ranks, *call.piece_shape(rank))
            sum_partials(call, partials.unbind(), bias, out)
