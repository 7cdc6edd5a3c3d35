"""The reduce-scatter by NCCL or gloo, after the fused one within each node where that can be."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.comm.network import Network
from distmm.comm.topology import node_of
from distmm.kernels import select
from distmm.kernels.call import COLS, Bias, BlockScales, ReduceScatterCall, changed
from distmm.kernels.fallback import stretches
from distmm.kernels.fallback.arithmetic import multiply, spread, sum_partials
from distmm.kernels.spec import Bound, Collective, KernelSpec
from distmm.kernels.windows import window_of
from distmm.registry import register_builtin


@register_builtin("matmul_reduce_scatter")
class NetworkReduceScatter(Collective):
    @classmethod
    def amend(cls, choice: select.Explanation, call: ReduceScatterCall) -> select.Explanation:
        if not call.comm.node_by_node:
            return choice
        inner = select.explain(changed(call, group=call.comm.node_group))
        transport = f"{inner.transport} within a node, {choice.transport} between nodes"
        return replace(inner, transport=transport)

    @classmethod
    def specify(cls, call: ReduceScatterCall) -> KernelSpec:
        by_node = call.comm.node_by_node and cls is NetworkReduceScatter
        return AcrossNodes.specify(call) if by_node else KernelSpec(cls, call)

    def __call__(self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, **scales: Tensor) -> None:
        call, comm = self._call, self._call.comm
        product = torch.empty(call.shape, dtype=call.wire_dtype, device=call.device)
        multiply(call, a, b, None, product if a.ndim == 3 else product[0], **scales)
        sent = {owner: call.shard(product, owner) for owner in range(comm.size)}
        own = sent.pop(comm.rank)
        places = {rank: own.new_empty(own.shape) for rank in sent}
        with comm.network.call(call.signature, call.device, [out]):
            comm.network.all_to_all(sent, places)()
            sum_partials(call, [places.get(rank, own) for rank in range(comm.size)], bias, out)


def _steps(call: ReduceScatterCall) -> list[list[range]]:
    nodes = call.comm.nodes
    pipelined = stretches.worth_steps(call.batch * call.m, len(nodes))
    if call.batch_invariant and call.axis == COLS:
        pipelined = False  # BLAS's bits depend on N
    return stretches.steps(nodes, call.counts, pipelined)


def _cuts_blocks(call: ReduceScatterCall) -> bool:
    """A stretch of columns may start anywhere, so each column then gets its own scales."""
    return call.axis == COLS and call.block_scales is not None and call.block_scales.cols > 1


def _bind_on_node(call: ReduceScatterCall) -> Bound:
    kernel = select.specify(call).bind()
    return lambda a, b, scales, out: kernel(a, b, None, out, **scales)


class AcrossNodes(Collective):
    """Each step sums one stretch of the product within the node, and sends it to its owners."""

    @classmethod
    def specify(cls, call: ReduceScatterCall) -> KernelSpec:
        return KernelSpec(cls, call, parts=tuple(map(select.specify, cls._node_calls(call))))

    @staticmethod
    def _node_calls(call: ReduceScatterCall) -> list[ReduceScatterCall]:
        comm, calls = call.comm, []
        plain = {"out_dtype": call.network_dtype, "average": False, "has_bias": False}
        summed = changed(call, group=comm.node_group, **plain)
        if _cuts_blocks(call):
            summed = changed(summed, block_scales=BlockScales(1))
        for step, shares in enumerate(_steps(call)):
            counts = tuple(len(shares[rank]) for rank in node_of(comm.nodes, comm.rank))
            side = {("batch", "m", "n")[call.axis]: sum(counts)}
            signature = faults.extend(call.signature, stretch=step)
            calls.append(changed(summed, counts=counts, signature=signature, **side))
        return calls

    def _bind(self, spec: KernelSpec) -> None:
        call, comm = self._call, self._call.comm
        self._rank, self._members = comm.rank, node_of(comm.nodes, comm.rank)
        self._node_of = {rank: index for index, node in enumerate(comm.nodes) for rank in node}
        self._owned = stretches.spans(call.counts)
        self._steps = list(zip(_steps(call), self._node_calls(call), strict=True))

    def __call__(self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, **scales: Tensor) -> None:
        call, comm, members = self._call, self._call.comm, self._members
        shape = (len(comm.nodes), *call.shard_shape(self._rank))
        node_sums = torch.empty(shape, dtype=call.network_dtype, device=call.device)
        if _cuts_blocks(call):
            scales["scale_b"] = spread(scales["scale_b"].float(), -1, call.n)
        with comm.network.call(call.signature, call.device, [out]):
            arrivals = []
            for shares, inner in self._steps:
                stretch = slice(shares[members[0]].start, shares[members[-1]].stop)
                box = (stretch if axis == call.axis else slice(None) for axis in range(3))
                held = node_sums.new_empty(inner.shard_shape(inner.group.rank))
                operands = window_of(a, b, scales, *box)
                comm.run_on_node(inner, partial(_bind_on_node, inner), *operands, held)
                arrivals.append(self._send(shares, held, node_sums))
            for receive in arrivals:
                receive()
            sum_partials(call, node_sums.unbind(), bias, out)

    def _send(self, shares: list[range], held: Tensor, node_sums: Tensor) -> Callable[[], None]:
        """Start one step's transfers. The function returned puts what comes into `node_sums`."""
        rank, axis, own = self._rank, self._call.axis, self._owned[self._rank]

        def part(tensor: Tensor, span: range, within: range) -> Tensor:
            common = stretches.overlap(span, within)
            return tensor.narrow(axis, common.start - within.start if common else 0, len(common))

        sent = {r: part(held, theirs, shares[rank]) for r, theirs in enumerate(self._owned)}
        places = {r: part(node_sums[self._node_of[r]], x, own) for r, x in enumerate(shares)}
        places.pop(rank).copy_(sent.pop(rank))
        if all(s == stretches.overlap(s, o) for s, o in zip(shares, self._owned, strict=True)):
            return lambda: None
        network: Network = self._call.comm.network
        return network.all_to_all(sent, places)
