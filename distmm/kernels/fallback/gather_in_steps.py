"""An all-gather over the network that multiplies one node's rows while the next node's travel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.comm.communicator import Communicator
from distmm.comm.topology import Nodes, node_of
from distmm.kernels import select
from distmm.kernels.call import AllGatherCall, Bias, MatmulCall, changed
from distmm.kernels.fallback import stretches
from distmm.kernels.spec import Bound, Collective, KernelSpec


class Step(NamedTuple):
    """What one rank does about the rows of one node. Each rank of its own node gets a share."""

    rows: list[range]  # where that node's rows lie among all, in as few runs as may be
    senders: list[int]  # the ranks whose rows are this one's share
    counts: tuple[int, ...]  # the rows in each share
    receiver: int  # the rank that gets this one's own rows for the same step


def plan(nodes: Nodes, counts: tuple[int, ...], rank: int) -> list[Step]:
    """A node starts with its own rows. In each later step it hears one node, and serves another."""
    own, spans = node_of(nodes, rank), stretches.spans(counts)
    index = nodes.index(own)

    def carrier(sender: int, source: tuple[int, ...], node: tuple[int, ...]) -> int:
        return node[source.index(sender) * len(node) // len(source)]

    steps = []
    for step in range(len(nodes)):
        source, target = nodes[(index + step) % len(nodes)], nodes[index - step]
        shares = [[r for r in source if carrier(r, source, own) == member] for member in own]
        runs: list[range] = []
        for span in filter(None, (spans[r] for r in source)):
            start = runs.pop().start if runs and runs[-1].stop == span.start else span.start
            runs.append(range(start, span.stop))
        sizes = tuple(sum(counts[r] for r in share) for share in shares)
        steps.append(Step(runs, shares[own.index(rank)], sizes, carrier(rank, own, target)))
    return steps


def _nodes(comm: Communicator) -> Nodes:
    """Ranks that don't map each other's memory each count as a node."""
    return comm.nodes if comm.node_by_node else tuple((rank,) for rank in range(comm.size))


def _bind_on_node(call: AllGatherCall) -> Bound:
    kernel = select.specify(call).bind()
    return lambda *tensors: kernel(*tensors[:4], gathered=tensors[4], **tensors[5])


class GatherInSteps(Collective):
    """Each step is an all-gather matmul within the node, on the rows of one node."""

    @staticmethod
    def suits(call: AllGatherCall) -> bool:
        """The same on all ranks. A gather along K comes as rows of one element."""
        steps = len(_nodes(call.comm))
        apart = call.comm.unlinked is not None and steps > 1
        apart &= call.writer is None  # which would take each step's rows for the first
        return apart and call.k > 1 and stretches.worth_steps(call.batch * call.m, steps)

    @classmethod
    def specify(cls, call: AllGatherCall) -> KernelSpec:
        return KernelSpec(cls, call, parts=tuple(select.specify(x) for _, x in cls._steps_of(call)))

    @staticmethod
    def _steps_of(call: AllGatherCall) -> list[tuple[Step, Any]]:
        comm, steps = call.comm, []
        for index, step in enumerate(plan(_nodes(comm), call.counts, comm.rank)):
            inner = changed(call, m=sum(step.counts), counts=step.counts, _scales_travel=False)
            if comm.node_by_node:
                signature = faults.extend(call.signature, step=index)
                steps.append((step, changed(inner, group=comm.node_group, signature=signature)))
            else:
                steps.append((step, changed(inner, MatmulCall)))
        return steps

    def _bind(self, spec: KernelSpec) -> None:
        self._steps, self._by_node = self._steps_of(self._call), self._call.comm.node_by_node
        if not self._by_node:
            super()._bind(spec)

    def __call__(
        self, a: Tensor, b: Tensor, bias: Bias, out: Tensor, gathered: Any, **named: Any
    ) -> None:
        call, comm = self._call, self._call.comm
        results = [out] if gathered is None else [out, gathered]
        share = a = a.resolve_conj().contiguous()
        with comm.network.call(call.signature, call.device, results):
            for index in range(len(self._steps)):
                last = index + 1 == len(self._steps)
                arrival = None if last else self._fetch(self._steps[index + 1][0], a)
                self._multiply(index, share, b, bias, out, gathered, named)
                if arrival is not None:
                    share = arrival()

    def _fetch(self, step: Step, a: Tensor) -> Callable[[], Tensor]:
        """Start a step's transfers. The function returned gives this rank's share."""
        call = self._call
        counts = [call.counts[rank] for rank in step.senders]
        share = a.new_empty(*a.shape[:-2], sum(counts), call.k)
        places = dict(zip(step.senders, share.split(counts, -2), strict=False))
        finish = call.comm.network.all_to_all({step.receiver: a}, places)

        def arrival() -> Tensor:
            finish()
            return share

        return arrival

    def _multiply(
        self, index: int, share: Tensor, b: Any, bias: Bias, out: Tensor, gathered: Any, named: Any
    ) -> None:
        step, inner = self._steps[index]
        if not step.rows:
            return
        own = dict(named)
        if "scale_a" in named:
            own["scale_a"] = _rows_of(named["scale_a"], step.rows)
        if "kept" in named:
            own["kept"] = _place_for(named["kept"], step.rows)
        product = _place_for(out, step.rows)
        if self._by_node:
            rows = None if gathered is None else _place_for(gathered, step.rows, contiguous=True)
            tensors = share, b, bias, product, rows, own
            self._call.comm.run_on_node(inner, partial(_bind_on_node, inner), *tensors)
        else:
            rows = share
            self._parts[index](share, b, bias, product, **own)
        _put(out, step.rows, product)
        if "kept" in named:
            _put(named["kept"], step.rows, own["kept"])
        if gathered is not None:
            _put(gathered, step.rows, rows)


def _views(whole: Tensor, runs: list[range]) -> list[Tensor]:
    return [whole.narrow(-2, run.start, len(run)) for run in runs]


def _rows_of(whole: Tensor, runs: list[range]) -> Tensor:
    views = _views(whole, runs)
    return views[0] if len(views) == 1 else torch.cat(views, -2)


def _place_for(whole: Tensor, runs: list[range], contiguous: bool = False) -> Tensor:
    """Those rows of `whole` where a kernel can fill them in place, else a stand-in for `_put`."""
    first, *others = _views(whole, runs)
    if not others and (first.is_contiguous() or not contiguous):
        return first
    return whole.new_empty(*whole.shape[:-2], sum(map(len, runs)), whole.shape[-1])


def _put(whole: Tensor, runs: list[range], rows: Any) -> None:
    views = _views(whole, runs)
    if rows.data_ptr() != views[0].data_ptr():
        for view, part in zip(views, rows.split([len(run) for run in runs], -2), strict=True):
            view.copy_(part)
