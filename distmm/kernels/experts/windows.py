"""Runs a layer on some tokens at a time, when all of them would pass `max_workspace_bytes`."""

from collections.abc import Callable
from typing import Any

import torch

from distmm.comm import faults
from distmm.kernels.call import GroupMoeCall, MoeCall, accumulator, changed
from distmm.kernels.experts.products import BY_TOKEN, Experts, Results, Tokens
from distmm.kernels.spec import Collective, KernelSpec
from distmm.splits import ceil_div


def within_limit(call: MoeCall, specify: Callable[[Any], KernelSpec]) -> KernelSpec:
    """A window has room for any routing, so the host needs to know none."""
    spec = specify(call)
    if not isinstance(call, GroupMoeCall) or call.comm.link is None:
        return spec
    fabric, size = call.comm.link.fabric, call.m
    while fabric.limit is not None:
        needed = max(part.need.total(fabric.memory.granule) for part in spec.with_parts())
        if needed <= fabric.limit:
            break
        if size == 1:
            raise ValueError(
                f"max_workspace_bytes is {fabric.limit}, but this call takes at least {needed}"
            )
        size = ceil_div(size, 2)
        spec = specify(changed(call, m=size))
    if size == call.m:
        return spec
    parts = []
    for first in range(0, call.m, size):
        signature = faults.extend(call.signature, at=first)
        parts.append(specify(changed(call, m=min(size, call.m - first), signature=signature)))
    return KernelSpec(InTokenWindows, call, parts=tuple(parts))


class InTokenWindows(Collective):
    def _bind(self, spec: KernelSpec) -> None:
        super()._bind(spec)
        self._size = spec.parts[0].call.m

    def __call__(self, tokens: Tokens, first: Experts, last: Experts, results: Results) -> None:
        by_expert = [x for x in results[BY_TOKEN:] if x is not None]
        totals = [torch.zeros_like(x, dtype=accumulator(x.dtype)) for x in by_expert]
        for i, kernel in enumerate(self._parts):
            window = slice(i * self._size, (i + 1) * self._size)
            own = Tokens._make(None if x is None else x[window] for x in tokens)
            kernel(
                own, first, last, [*(x[window] for x in results[:BY_TOKEN]), *results[BY_TOKEN:]]
            )
            for total, result in zip(totals, by_expert, strict=True):
                total += result
        for total, result in zip(totals, by_expert, strict=True):
            result.copy_(total)
