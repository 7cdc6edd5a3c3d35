"""An all-gather with no matmul, by whatever transport the group has."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from distmm.comm import faults
from distmm.comm.group import Group, Team
from distmm.comm.memory import SharingError
from distmm.comm.topology import node_of
from distmm.errors import PeerTimeoutError
from distmm.jit import survey
from distmm.kernels.gather import link_gather
from distmm.kernels.slots import VECTOR_BYTES
from distmm.ops.plan import keep
from distmm.splits import round_up

Tensor = torch.Tensor
# Takes this rank's bytes and fills the second tensor with every rank's, in their order.
ByteGather = Callable[[Tensor, Tensor], None]


class Gatherer:
    """Joins the ranks' `[outer, counts[rank], row]` along the middle, whatever their shapes."""

    def __init__(
        self, group: Group, signature: str, outer: int, counts: Sequence[int], row_bytes: int
    ) -> None:
        self._rank, self._outer = group.rank, outer
        self._widths = [count * row_bytes for count in counts]
        self._sizes = [round_up(outer * width, VECTOR_BYTES) for width in self._widths]
        self._in_place = self._sizes == self._widths and outer == 1
        self._gather = _byte_gather(group._team, signature, self._sizes)

    def __call__(self, own: Tensor, gathered: Tensor) -> None:
        sent = _bytes_of(own.resolve_conj().resolve_neg().contiguous())
        if len(sent) != self._sizes[self._rank] or sent.data_ptr() % VECTOR_BYTES:
            padded = sent.new_empty(self._sizes[self._rank])
            padded[: len(sent)] = sent
            sent = padded
        usable = gathered.is_contiguous() and gathered.data_ptr() % VECTOR_BYTES == 0
        target = gathered if usable else gathered.new_empty(gathered.shape)
        if self._in_place:
            self._gather(sent, _bytes_of(target))
        else:
            flat = sent.new_empty(sum(self._sizes))
            self._gather(sent, flat)
            places = _bytes_of(target).view(self._outer, sum(self._widths)).split(self._widths, 1)
            for place, data in zip(places, flat.split(self._sizes), strict=True):
                place.copy_(data[: place.numel()].view(place.shape))
        if target is not gathered:
            gathered.copy_(target)


def _bytes_of(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor, whose dimensions of one element may still have any stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _byte_gather(team: Team, signature: str, sizes: Sequence[int]) -> ByteGather:
    if not any(sizes):
        return lambda own, gathered: team.barrier(signature)
    if team.link is not None and team.unlinked is None:
        return link_gather(team.link, signature, sizes)
    if team.node_by_node:
        return _NodeByNode(team, signature, sizes)

    def over_the_network(own: Tensor, gathered: Tensor) -> None:
        team.barrier(signature)
        torch.cat(list(team.network.all_to_all([own] * len(sizes), sizes)()), out=gathered)

    return over_the_network


class _NodeByNode:
    """A rank's bytes go to one rank of each node, which shares them with the rest."""

    def __init__(self, team: Team, signature: str, sizes: Sequence[int]) -> None:
        self._team, self._signature, self._sizes = team, signature, sizes
        rank = team.channel.rank
        self._members = node_of(team.nodes, rank)
        places = [node_of(team.nodes, r).index(r) for r in range(len(sizes))]
        self._receivers = {node[places[rank] % len(node)] for node in team.nodes}
        # For each rank of this node, the ranks whose bytes it receives.
        self._carried = [
            [r for r, place in enumerate(places) if place % len(self._members) == member]
            for member in range(len(self._members))
        ]
        self._own = self._carried[places[rank]]
        self._node_sizes = tuple(sum(sizes[r] for r in ranks) for ranks in self._carried)
        if survey.active():
            self._node_gather()

    def __call__(self, own: Tensor, gathered: Tensor) -> None:
        team, sizes = self._team, self._sizes
        team.barrier(self._signature)
        sent = [own if r in self._receivers else own[:0] for r in range(len(sizes))]
        expected = [size * (r in self._own) for r, size in enumerate(sizes)]
        carried = torch.cat(list(team.network.all_to_all(sent, expected)()))
        shared = torch.empty_like(gathered)
        try:
            self._share(carried, shared)
        except PeerTimeoutError as error:
            raise faults.renumbered(error, self._members) from None
        team.confirm_node_links(self._signature)
        order = [rank for ranks in self._carried for rank in ranks]
        starts = list(accumulate(sizes, initial=0))
        for rank, data in zip(order, shared.split([sizes[r] for r in order]), strict=True):
            gathered[starts[rank] : starts[rank + 1]] = data

    def _node_gather(self) -> ByteGather:
        assert self._team.node is not None
        signature = faults.signature(call="gather", sizes=list(self._node_sizes))
        return _byte_gather(self._team.node._team, signature, self._node_sizes)

    def _share(self, carried: Tensor, shared: Tensor) -> None:
        assert self._team.node is not None
        node, sizes = self._team.node._team, self._node_sizes
        gather = node.plans.get(sizes) or keep(node.plans, sizes, self._node_gather())
        try:
            node.run(gather, (carried, shared))
        except SharingError as error:
            node.fall_back(str(error), warn=False)
            self._share(carried, shared)
