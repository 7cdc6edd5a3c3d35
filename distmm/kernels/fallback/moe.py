"""`moe` and its backward pass on any device: torch sorts the tokens, and the network moves them."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from distmm.comm.communicator import Communicator
from distmm.jit.streams import capturing
from distmm.kernels import select
from distmm.kernels.call import FP8, GroupedCall, GroupMoeCall, MoeCall, accumulator, changed
from distmm.kernels.experts.products import (
    BY_TOKEN,
    Experts,
    Results,
    Tokens,
    grouped_calls,
    outer_calls,
    outer_operands,
)
from distmm.kernels.fallback.activations import activated, of_inputs
from distmm.kernels.quantize import quantized
from distmm.kernels.spec import Collective, KernelSpec
from distmm.registry import register_builtin


class _Sorted:
    """The picks in the order of this rank's experts. Those that it skips come last."""

    def __init__(self, call: MoeCall, ids: Tensor) -> None:
        first, experts = call.first_expert or 0, call.ranks * call.experts
        self._shape, ids = ids.shape, ids.long()
        self.known = (ids >= first) & (ids - first < experts)
        self.unknown = (ids >= experts).any(1, keepdim=True) & (call.first_expert is None)
        keys, self._order = (
            torch.where(self.known, ids - first, experts).flatten().sort(stable=True)
        )
        self.offsets = torch.searchsorted(
            keys, torch.arange(experts, device=ids.device), right=True
        )

    def of_tokens(self, rows: Tensor) -> Tensor:
        return self._send(rows[self._order // max(1, self._shape[1])])

    def of_picks(self, values: Tensor) -> Tensor:
        return self._send(values.flatten()[self._order, None])

    def returned(self, rows: Tensor) -> Tensor:
        """As `[T, k, ...]`, with anything where a pick was skipped."""
        slots = rows.new_zeros(self._shape.numel(), rows.shape[1])
        slots.index_copy_(0, self._order, self._send_back(rows))
        return slots.view(*self._shape, rows.shape[1])

    def _send(self, rows: Tensor) -> Tensor:
        return rows

    _send_back = _send


class _Exchanged(_Sorted):
    """Each pick travels to its expert's rank. The host must know how many do, and so waits."""

    def __init__(self, call: GroupMoeCall, ids: Tensor) -> None:
        super().__init__(call, ids)
        self._comm = comm = call.comm
        sent = self.offsets.diff(prepend=self.offsets.new_zeros(1)).view(comm.size, call.experts)
        counts = _all_to_all(comm, sent, [1] * comm.size, [1] * comm.size)
        self._sent, self._received = torch.stack([sent, counts]).sum(2).cpu().tolist()
        if fault := comm.network.fault():  # the counts may then be anything
            raise fault
        experts = torch.arange(call.experts, device=ids.device).repeat(comm.size)
        self._by_expert = experts.repeat_interleave(counts.flatten()).argsort(stable=True)
        self._order, self.offsets = self._order[: sum(self._sent)], counts.sum(0).cumsum(0)

    def _send(self, rows: Tensor) -> Tensor:
        return _all_to_all(self._comm, rows, self._sent, self._received)[self._by_expert]

    def _send_back(self, rows: Tensor) -> Tensor:
        by_rank = torch.empty_like(rows).index_copy_(0, self._by_expert, rows)
        return _all_to_all(self._comm, by_rank, self._received, self._sent)


def _all_to_all(comm: Communicator, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    landed = rows.new_empty(sum(received), rows.shape[1])
    parts, places = (dict(enumerate(x.split(n))) for x, n in ((rows, sent), (landed, received)))
    places.pop(comm.rank).copy_(parts.pop(comm.rank))
    comm.network.all_to_all(parts, places)()
    return landed


@register_builtin("moe")
class SortedMoe(Collective):
    @classmethod
    def declines(cls, call: MoeCall) -> str | None:
        if isinstance(call, GroupMoeCall) and call.comm.channel.size < call.ranks:
            return "it moves tokens over the network, which ranks in one process don't have"
        return None

    @classmethod
    def specify(cls, call: MoeCall) -> KernelSpec:
        """The parts are only for `prepare`, since the rows differ from call to call."""
        products = grouped_calls(call, call.m * call.top_k) if call.experts else []
        return KernelSpec(cls, call, parts=tuple(map(select.specify, products)))

    def _bind(self, spec: KernelSpec) -> None:
        self._comm = self._call.comm if isinstance(self._call, GroupMoeCall) else None

    def __call__(self, tokens: Tokens, first: Experts, last: Experts, results: Results) -> None:
        call, comm, within = self._call, self._comm, nullcontext[None]()
        if comm and comm.link and not comm.unlinked:  # where another operation would look for it
            comm.barrier(call.signature)
        if comm and call.ranks > 1:
            if tokens.x.is_cuda and capturing(call.device.index):
                raise ValueError(
                    "a CUDA graph is being captured, but this moe falls back to a kernel that "
                    "reads the routing on the host; distmm.explain says why"
                )
            filled = [x for x in results if x is not None and x.numel()]
            within = comm.network.call(call.signature, call.device, filled or [tokens.x[:0]])  # type: ignore[assignment]
        with within:
            picks = (_Exchanged if call.ranks > 1 else _Sorted)(call, tokens.ids)
            steps = self._forward if tokens.arriving is None else self._backward
            steps(picks, tokens, first, last, results)

    def _forward(
        self, picks: _Sorted, tokens: Tokens, first: Experts, last: Experts, results: Results
    ) -> None:
        rows = picks.of_tokens(tokens.x)
        for product, experts in zip(
            grouped_calls(self._call, len(rows)), (first, last), strict=True
        ):
            rows = _multiply(product, rows, experts, picks.offsets)
        _combine(picks, picks.returned(rows), tokens.weights, results[0])

    def _backward(
        self, picks: _Sorted, tokens: Tokens, first: Experts, last: Experts, results: Results
    ) -> None:
        call, offsets, dtype = self._call, picks.offsets, tokens.x.dtype
        wide = accumulator(dtype)
        x, arriving = map(picks.of_tokens, (tokens.x, tokens.arriving))
        weights = picks.of_picks(tokens.weights.to(wide))
        of_tokens, of_arriving, to_slots = grouped_calls(call, len(x))
        inputs = _multiply(of_tokens, x, first, offsets).to(wide)
        of_hidden = _multiply(of_arriving, arriving, Experts(last.b.mT, None, None), offsets).to(
            wide
        )
        hidden = activated(call.activation, inputs.clone())
        dots = (of_hidden * hidden).sum(1, keepdim=True)
        if last.bias is not None and call.experts:
            rows = torch.arange(len(x), device=x.device)
            owners = torch.searchsorted(offsets, rows, right=True).clamp_(max=call.experts - 1)
            dots += (arriving.to(wide) * last.bias[owners]).sum(1, keepdim=True)
        (inputs,) = of_inputs(call.activation, inputs, of_hidden * weights, None, 1)
        inputs, hidden, weights = (y.to(dtype) for y in (inputs, hidden * weights, weights))

        slots = picks.returned(
            _multiply(to_slots, inputs, Experts(first.b.mT, None, None), offsets)
        )
        _combine(picks, slots, torch.ones_like(picks.known), results[0])
        results[1].copy_(torch.where(picks.known, picks.returned(dots)[..., 0], 0))
        ones = torch.ones_like(weights)
        pairs = outer_operands(call, x, inputs, hidden, arriving, ones, weights)
        outers = outer_calls(call, len(x))
        for outer, pair, result in zip(outers, pairs, results[BY_TOKEN:], strict=True):
            if outer and outer.k and not outer.empty:
                select.specify(outer).bind()(*pair, None, result, offsets=offsets)
            elif outer:
                result.zero_()


def _multiply(call: GroupedCall, a: Tensor, experts: Experts, offsets: Tensor) -> Tensor:
    out, named = a.new_empty(call.m, call.n // (1 + call.gated)), experts.scales
    if call.empty or not call.experts:
        return out.zero_()
    if call.dtype == FP8 and call.k:
        a, named["scale_a"] = quantized(a)
    elif call.dtype == FP8:  # there are no blocks to scale
        call, named = changed(call, dtype=a.dtype, block_scales=None), {}
        experts = experts._replace(b=experts.b.to(a.dtype))
    select.specify(call).bind()(a, experts.b, experts.bias, out, offsets=offsets, **named)
    return out


def _combine(picks: _Sorted, slots: Tensor, weights: Tensor, out: Tensor) -> None:
    total = torch.zeros(out.shape, dtype=accumulator(out.dtype), device=out.device)
    each: Sequence[Any] = [x.unsqueeze(2).unbind(1) for x in (picks.known, weights.to(total.dtype))]
    for known, weight, rows in zip(*each, slots.unbind(1), strict=True):
        total += torch.where(known, weight * rows, 0)
    out.copy_(total.masked_fill_(picks.unknown, torch.nan))
