"""Our entries for the ways in which tokens reach experts that are shared out between ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from distmm.comm import names
from distmm.comm.group import communicator
from distmm.comm.start import group_named
from distmm.ops.moe import moe, moe_all_reduce
from distmm.splits import ceil_div
from distmm.transformers import layouts, reports


def in_place_of(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def make(experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> Any:
        return _Implementation(theirs(experts, ep_mesh, tp_mesh), experts, ep_mesh, tp_mesh)

    return make


class _Implementation:
    """transformers calls it while the layer's parameters are this rank's plain tensors."""

    def __init__(self, theirs: Any, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        from transformers.distributed.expert_parallel import AllReduceEP, AllToAllEP, AutoEP

        self._theirs, self._experts, self._tp_mesh = theirs, experts, tp_mesh
        self._group: Any = names.Named(names.of_process_group(ep_mesh.get_group()))
        self._first_expert = ep_mesh.get_local_rank() * experts.num_experts
        self._fall_back = reports.for_parallel_experts(experts, ep_mesh)
        self._obstacle = layouts.forward_obstacle(experts)
        if type(theirs) not in (AutoEP, AllReduceEP, AllToAllEP):
            self._obstacle = f"distmm doesn't take the ep_implementation {type(theirs).__name__}"
        self._shares_batch = not self._obstacle and theirs.shares_batch
        self._sums = self._shares_batch and type(theirs) is not AllToAllEP

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        found = self._obstacle or layouts.arguments(self._experts, x, weights)
        if isinstance(found, str):
            self._fall_back(found)
            return self._theirs(x, ids, weights)
        found["group"] = self._group
        if self._sums:
            return moe_all_reduce(x, ids, weights, first_expert=self._first_expert, **found)
        mesh, tokens = self._tp_mesh, x.shape[0]
        most = ceil_div(self._largest_batch(x), mesh.size())
        if mesh.size() == 1:
            return moe(x, ids, weights, max_tokens=most, **found)
        # The ranks of this mesh have the same tokens, so each sends only its share of them.
        x, ids, weights = (_own_rows(each, mesh) for each in (x, ids, weights))
        own = moe(x, ids, weights, max_tokens=most, **found)
        shape, stride = torch.Size((tokens, x.shape[1])), (x.shape[1], 1)
        return DTensor.from_local(own, mesh, (Shard(0),), shape=shape, stride=stride).full_tensor()

    def _largest_batch(self, x: Tensor) -> int:
        if self._shares_batch:
            return x.shape[0]
        ask = torch.compiler.disable(_ask_hosts) if torch.compiler.is_compiling() else _ask_hosts
        return ask(x, self._group.name)


def _own_rows(x: Tensor, mesh: DeviceMesh) -> Tensor:
    whole = DTensor.from_local(x, mesh, (Replicate(),), run_check=False)
    return whole.redistribute(placements=(Shard(0),)).to_local()


def _ask_hosts(x: Tensor, group_name: str) -> int:
    """The most rows on any rank. A host knows its shapes, so none waits for its GPU."""
    comm, counts = communicator(group_named(group_name, x.device)), list[int]()
    comm.run(lambda: counts.extend(comm.channel.exchange(x.shape[0], "the count of tokens")))
    return max(counts)
