"""A reduce-scatter across nodes: the fused operation within each, then the network."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from distmm.comm import faults
from distmm.errors import PeerTimeoutError
from distmm.kernels import routes
from distmm.kernels.arithmetic import sum_partials, window_of
from distmm.kernels.call import BATCH, COLS, ROWS, ReduceScatterCall
from distmm.ops import shapes

Tensor = torch.Tensor

# With fewer rows a step, each step's time would go to reading b again.
_PIPELINED_ROWS = 128


class AcrossNodes:
    def __init__(self, call: ReduceScatterCall, within_node: Callable[..., Any]) -> None:
        self._call = call
        self._within_node = within_node
        self._team = team = call.group._team
        self._rank = call.group.rank
        self._node_of = {rank: index for index, node in enumerate(team.nodes) for rank in node}
        self._members = team.nodes[self._node_of[self._rank]]
        self._owned = routes.spans(call.counts)
        pipelined = call.batch * call.m >= _PIPELINED_ROWS * len(team.nodes)
        if call.batch_invariant and call.axis == COLS:
            pipelined = False  # BLAS's bits depend on N
        self._steps = routes.steps(team.nodes, call.counts, pipelined)

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **scales: Tensor
    ) -> None:
        call, team = self._call, self._team
        team.barrier(call.signature)
        team.network.connect(call.device)
        shape = (len(team.nodes), *call.shard_shape(self._rank))
        node_sums = torch.empty(shape, dtype=call.network_dtype, device=call.device)
        arrivals = [
            self._send(shares, self._sum_in_node(a, b, scales, shares), node_sums)
            for shares in self._steps
        ]
        for receive in arrivals:
            receive()
        team.confirm_node_links(call.signature)
        sum_partials(call, node_sums.unbind(), bias, out)

    def node_calls(self) -> Iterator[ReduceScatterCall]:
        """What the steps ask of this rank's node, as far as its kernel and workspace go."""
        call, node = self._call, self._team.node
        assert node is not None
        for shares in self._steps:
            counts = tuple(len(shares[rank]) for rank in self._members)
            batch, m, n = (sum(counts) if i == call.axis else s for i, s in enumerate(call.shape))
            a, b = (batch, m, call.k), (batch, call.k, n)
            folded = shapes.fold_scattered(a, b, call.axis, counts, node.rank)
            sizes: Any = {x: getattr(folded, x) for x in ("batch", "m", "n", "axis", "counts")}
            yield replace(call, group=node, out_dtype=call.network_dtype, **sizes)

    def _sum_in_node(
        self, a: Tensor, b: Tensor, scales: dict[str, Tensor], shares: list[range]
    ) -> Tensor:
        stretch = slice(shares[self._members[0]].start, shares[self._members[-1]].stop)
        box = (stretch if axis == self._call.axis else slice(None) for axis in (BATCH, ROWS, COLS))
        a, b, scales = window_of(a, b, scales, *box)
        counts = tuple(len(shares[rank]) for rank in self._members)
        try:
            share: Tensor = self._within_node(self._call, counts, a, b, **scales)
        except PeerTimeoutError as error:
            raise faults.renumbered(error, self._members) from None
        return share

    def _send(self, shares: list[range], held: Tensor, node_sums: Tensor) -> Callable[[], None]:
        """Start one step's transfers. The function returned puts what comes into `node_sums`."""
        rank, axis, own = self._rank, self._call.axis, self._owned[self._rank]

        def part(tensor: Tensor, span: range, within: range) -> Tensor:
            common = routes.overlap(span, within)
            return tensor.narrow(axis, common.start - within.start if common else 0, len(common))

        sent = [part(held, theirs, shares[rank]) for theirs in self._owned]
        places = [part(node_sums[self._node_of[r]], share, own) for r, share in enumerate(shares)]
        places[rank].copy_(sent[rank])
        sent[rank] = places[rank] = held.new_empty(0)
        if all(s == routes.overlap(s, o) for s, o in zip(shares, self._owned, strict=True)):
            return lambda: None
        sizes = [math.prod(place.shape) * held.itemsize for place in places]
        finish = self._team.network.all_to_all(sent, sizes)

        def receive() -> None:
            for place, data in zip(places, finish(), strict=True):
                if len(data):
                    place.copy_(data.view(held.dtype).view(place.shape))

        return receive
