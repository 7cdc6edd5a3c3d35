"""An all-gather with no matmul, by whatever transport the group has."""

import ctypes
from dataclasses import replace
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.comm.communicator import Communicator
from distmm.comm.gloo_transport import bytes_of
from distmm.comm.host_link import Flags, HostLink
from distmm.comm.topology import node_of
from distmm.comm.workspace import Need
from distmm.kernels.chunks import DeviceGather, Transfer
from distmm.kernels.select import Explanation
from distmm.kernels.slots import VECTOR_BYTES
from distmm.kernels.spec import Kernel, KernelSpec
from distmm.splits import round_up


class Join(Kernel):
    """Joins the ranks' tensors within each batch, whatever their sizes and strides."""

    @classmethod
    def specify(cls, call: Transfer) -> KernelSpec:
        padded = tuple(round_up(call.batches * size, VECTOR_BYTES) for size in call.sizes)
        return KernelSpec(cls, call, parts=(_transport(call._replace(sizes=padded, batches=1)),))

    def _bind(self, spec: KernelSpec) -> None:
        self._gather, self._padded = spec.parts[0].bind(), spec.parts[0].call.sizes

    def __call__(self, own: Tensor, gathered: Tensor) -> None:
        comm, _, sizes, batches, *_ = self._call
        sent = bytes_of(own.resolve_conj().resolve_neg().contiguous())
        if len(sent) != self._padded[comm.rank] or sent.data_ptr() % VECTOR_BYTES:
            padded = sent.new_empty(self._padded[comm.rank])
            padded[: len(sent)] = sent
            sent = padded
        usable = gathered.is_contiguous() and gathered.data_ptr() % VECTOR_BYTES == 0
        target = gathered if usable else gathered.new_empty(gathered.shape)
        if self._padded == sizes and batches == 1:
            self._gather(sent, bytes_of(target))
        else:
            flat = sent.new_empty(sum(self._padded))
            self._gather(sent, flat)
            places = bytes_of(target).view(batches, sum(sizes)).split(sizes, 1)
            for place, data in zip(places, flat.split(self._padded), strict=True):
                place.copy_(data[: place.numel()].view(place.shape))
        if target is not gathered:
            gathered.copy_(target)


def transport_of(comm: Communicator, local: Explanation) -> Explanation:
    """That of a local kernel, for when a `Join` comes before or after it."""
    link, backend = comm.node_link, comm.network.backend
    if link is not None and comm.node_by_node:
        return replace(
            local, transport=f"{link.fabric.name} within a node, {backend} between nodes"
        )
    if link is not None and comm.unlinked is None:
        return replace(local, transport=link.fabric.name)
    return replace(local, transport=backend, fallback=True)


def _transport(call: Transfer) -> KernelSpec:
    """A kernel that takes this rank's bytes, and fills a tensor with all ranks' in their order."""
    comm = call.comm
    if comm.node_by_node and any(call.sizes):
        return _NodeByNode.specify(call)
    if comm.link is None or comm.unlinked is not None or not any(call.sizes):
        return _OverNetwork.specify(call)
    kernel = _HostGather if isinstance(comm.link, HostLink) else DeviceGather
    limit, granule = comm.link.fabric.limit, comm.link.fabric.memory.granule
    most, spec = max(call.sizes), kernel.specify(call)
    while limit is not None and (needed := spec.need.total(granule)) > limit:
        if most == VECTOR_BYTES:
            raise ValueError(
                f"max_workspace_bytes is {limit}, but this call takes at least {needed}"
            )
        most = round_up(most // 2, VECTOR_BYTES)
        spec = kernel.specify(call._replace(sizes=tuple(min(size, most) for size in call.sizes)))
    if most == max(call.sizes):
        return spec
    parts = []
    for first in range(0, max(call.sizes), most):
        sizes = tuple(max(0, min(size - first, most)) for size in call.sizes)
        parts.append(kernel.specify(Transfer(comm, faults.extend(call.signature, at=first), sizes)))
    return KernelSpec(_InParts, call, parts=tuple(parts))


class _InParts(Kernel):
    """Each part takes the next bytes of every rank, as many as `max_workspace_bytes` allows."""

    def _bind(self, spec: KernelSpec) -> None:
        self._gathers = [(part.bind(), part.call.sizes) for part in spec.parts]

    def __call__(self, own: Tensor, gathered: Tensor) -> None:
        first, places = 0, gathered.split(self._call.sizes)
        for gather, sizes in self._gathers:
            landed, end = own.new_empty(sum(sizes)), first + max(sizes)
            gather(own[first:end], landed)
            for place, data in zip(places, landed.split(sizes), strict=True):
                place[first:end] = data
            first = end


class _HostGather(Kernel):
    """Each rank puts its bytes in its own workspace, from which the others read them."""

    @classmethod
    def specify(cls, call: Transfer) -> KernelSpec:
        return KernelSpec(cls, call, need=Need(ctypes.sizeof(Flags), max(call.sizes)))

    def _bind(self, spec: KernelSpec) -> None:
        self._need = spec.need

    def __call__(self, own: Tensor, gathered: Tensor) -> None:
        comm, signature, sizes, *_ = self._call
        link = cast(HostLink, comm.link)
        workspace = link.reserve(signature, self._need)
        flag_bytes, buffer_bytes, _ = workspace.capacity

        def slot(buffer: int, rank: int) -> Tensor:
            memory = torch.frombuffer(workspace.views[rank], dtype=torch.uint8)
            return memory[flag_bytes + buffer * buffer_bytes :][: sizes[rank]]

        def send(buffer: int) -> None:
            slot(buffer, link.rank).copy_(own)

        buffer = link.exchange(signature, send)
        torch.cat([slot(buffer, rank) for rank in range(link.size)], out=gathered)


class _OverNetwork(Kernel):
    def __call__(self, own: Tensor, gathered: Tensor) -> None:
        comm, signature, sizes, *_ = self._call
        if not any(sizes):
            comm.barrier(signature)
            return
        places = dict(enumerate(gathered.split(sizes)))
        with comm.network.call(signature, comm.device, [gathered]):
            places.pop(comm.rank).copy_(own)
            comm.network.all_to_all(dict.fromkeys(places, own), places)()


class _NodeByNode(Kernel):
    """A rank's bytes go to one rank of each node, which shares them with the rest."""

    @classmethod
    def specify(cls, call: Transfer) -> KernelSpec:
        assert call.comm.node is not None
        sizes = tuple(sum(call.sizes[r] for r in ranks) for ranks in _carried(call))
        within = Transfer(call.comm.node, faults.signature(call="gather", sizes=list(sizes)), sizes)
        return KernelSpec(cls, call, parts=(_transport(within),))

    def _bind(self, spec: KernelSpec) -> None:
        comm, self._within = self._call.comm, spec.parts[0].call
        place, carried = node_of(comm.nodes, comm.rank).index(comm.rank), _carried(self._call)
        self._receivers = {node[place % len(node)] for node in comm.nodes} - {comm.rank}
        self._senders, self._order = carried[place], [rank for ranks in carried for rank in ranks]

    def __call__(self, own: Tensor, gathered: Tensor) -> None:
        comm, signature, sizes, *_ = self._call
        carried = own.new_empty(self._within.sizes[self._within.comm.rank])
        shared, senders, order = torch.empty_like(gathered), self._senders, self._order
        places = dict(zip(senders, carried.split([sizes[r] for r in senders]), strict=True))
        starts = list(accumulate(sizes, initial=0))
        with comm.network.call(signature, comm.device, [gathered]):
            places.pop(comm.rank).copy_(own)
            comm.network.all_to_all(dict.fromkeys(self._receivers, own), places)()
            comm.run_on_node(self._within, lambda: _transport(self._within).bind(), carried, shared)
            for rank, data in zip(order, shared.split([sizes[r] for r in order]), strict=True):
                gathered[starts[rank] : starts[rank + 1]] = data


def _carried(call: Transfer) -> list[list[int]]:
    """For each rank of this one's node, the ranks whose bytes it receives."""
    nodes = call.comm.nodes
    members = len(node_of(nodes, call.comm.rank))
    places = [node_of(nodes, rank).index(rank) % members for rank in range(call.comm.size)]
    return [[r for r, place in enumerate(places) if place == member] for member in range(members)]
