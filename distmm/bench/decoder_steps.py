"""A decoder layer's matmuls: by distmm with their collectives, or by torch with none."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import distmm
from distmm.bench.decoder import EPS, add_norm
from distmm.bench.moe import outputs_by_expert


@dataclass(frozen=True)
class AllReduce:
    """Every rank holds all the tokens."""

    group: distmm.Group

    def column_parallel(self, x: Tensor, weight: Tensor, gated: bool) -> Any:
        return distmm.matmul(x, weight.T, activation="swiglu" if gated else None)

    def row_parallel(self, x: Tensor, weight: Tensor, residual: Tensor, norm: Tensor) -> Any:
        return distmm.matmul_all_reduce_norm(
            x, weight.T, self.group, weight=norm, eps=EPS, residual=residual
        )

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Any:
        first = self.group.rank * len(up)
        return distmm.moe_all_reduce(
            x, ids, weights, up.mT, down.mT, self.group, first_expert=first
        )


@dataclass(frozen=True)
class SequenceParallel:
    """Between the matmuls, each rank holds a shard of the tokens."""

    group: distmm.Group

    def column_parallel(self, x: Tensor, weight: Tensor, gated: bool) -> Any:
        activation = "swiglu" if gated else None
        return distmm.all_gather_matmul(x, weight.T, self.group, activation=activation)

    def row_parallel(self, x: Tensor, weight: Tensor, residual: Tensor, norm: Tensor) -> Any:
        return distmm.matmul_reduce_scatter_norm(
            x, weight.T, self.group, weight=norm, eps=EPS, residual=residual
        )

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Any:
        return distmm.moe(x, ids, weights, up.mT, down.mT, self.group)


class Alone:
    """Rank 0's arithmetic in `AllReduce`. Its partial products stand in for the sums."""

    def column_parallel(self, x: Tensor, weight: Tensor, gated: bool) -> Tensor:
        y = x @ weight.T
        if not gated:
            return y
        gate, up = y.chunk(2, 1)
        return functional.silu(gate) * up

    def row_parallel(self, x: Tensor, weight: Tensor, residual: Tensor, norm: Tensor) -> Any:
        return add_norm((x @ weight.T)[: residual.shape[0]], residual, norm)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        """The compiler makes one kernel of the sum, which reads no row of another rank's pick."""
        rows, order = outputs_by_expert(x, ids, up, down)
        places = torch.arange(order.shape[0], device=x.device)
        places, own = torch.empty_like(order).scatter_(0, order, places), ids < up.shape[0]
        terms = rows[torch.where(own, places.view_as(ids), 0)] * weights[..., None]
        return torch.where(own[..., None], terms, 0).sum(1).to(x.dtype)


class AloneOnShard(Alone):
    """Rank 0's arithmetic in `SequenceParallel`. The other ranks' tokens are there already."""

    def __init__(self, tokens: Tensor) -> None:
        self._for_attention, self._for_mlp = tokens.clone(), tokens.clone()

    def column_parallel(self, x: Tensor, weight: Tensor, gated: bool) -> Tensor:
        gathered = self._for_mlp if gated else self._for_attention
        gathered[: x.shape[0]] = x
        return super().column_parallel(gathered, weight, gated)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        """Its own experts take all its picks, which are as many as it would get from all ranks."""
        return super().experts(x, ids % up.shape[0], weights, up, down)
