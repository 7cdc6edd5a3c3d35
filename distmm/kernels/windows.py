"""Runs a reduction in parts, when the whole would pass `max_workspace_bytes`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distmm.comm import faults
from distmm.kernels.arithmetic import window_of, with_batch
from distmm.kernels.call import COLS, ROWS, AllReduceCall, ReduceScatterCall
from distmm.kernels.collective import link_of
from distmm.kernels.norm import pop_scales
from distmm.kernels.slots import CELL_BYTES, CELL_ROWS, SlotLayout, Triple
from distmm.splits import chunk_counts, round_up

Tensor = torch.Tensor

# For flags, padding and rounding.
_SPARE_BYTES = 4 << 20


class Window(NamedTuple):
    """A box of the product that runs as a call of its own."""

    origin: Triple
    call: ReduceScatterCall


def windows(
    call: ReduceScatterCall, granule: int, limit: int, origin: Triple = (0, 0, 0)
) -> Iterator[Window]:
    """Halve the call until each part's workspace is within the limit."""
    needed = SlotLayout.for_call(call).need.total(granule)
    if needed <= limit:
        # A rank that retries after an error must not pair its first window with another's second.
        yield Window(origin, replace(call, signature=faults.extend(call.signature, at=origin)))
        return
    # BLAS's bits depend on N, so a batch-invariant call keeps its rows whole.
    whole_rows = call.batch_invariant or call.norm
    axes = [i for i in range(3) if call.shape[i] > 1 and not (i == COLS and whole_rows)]
    if not axes:
        raise ValueError(f"max_workspace_bytes is {limit}, but this call takes at least {needed}")
    # Halving the scattered axis leaves ranks idle, so it waits until the others are one cell.
    cell = (1, CELL_ROWS, CELL_BYTES // call.wire_dtype.itemsize)
    axis = max(axes, key=lambda i: (call.shape[i] > cell[i], i != call.axis, call.shape[i]))
    length = call.shape[axis]
    middle = round_up(length // 2, cell[axis]) if length > cell[axis] else length // 2
    for first, last in ((0, middle), (middle, length)):
        counts = call.counts
        if axis == call.axis and isinstance(call, AllReduceCall):
            counts = chunk_counts(last - first, len(counts))
        elif axis == call.axis:
            spans = zip(call.starts, counts, strict=True)
            counts = tuple(max(0, min(s + c, last) - max(s, first)) for s, c in spans)
        batch, m, n = (last - first if i == axis else s for i, s in enumerate(call.shape))
        batch0, row0, col0 = (o + first * (i == axis) for i, o in enumerate(origin))
        part = replace(call, batch=batch, m=m, n=n, counts=counts)
        yield from windows(part, granule, limit, (batch0, row0, col0))


def limit_of(call: ReduceScatterCall, given: int | None) -> int | None:
    """On a GPU, a reduce-scatter also runs in parts rather than pad many short rows."""
    if call.device.type != "cuda" or call.operation != "matmul_reduce_scatter":
        return given
    largest = max(math.prod(call.shard_shape(rank)) for rank in range(len(call.counts)))
    bound = 2 * len(call.counts) * largest * call.wire_dtype.itemsize + _SPARE_BYTES
    row = SlotLayout.of((1, 1, call.n), ROWS, [1] * len(call.counts), call.wire_dtype.itemsize)
    if call.batch_invariant:  # it keeps its rows whole
        bound = max(bound, row.need.total(1) + _SPARE_BYTES)
    return bound if given is None else min(given, bound)


def in_windows(kernel_class: type[Any], call: ReduceScatterCall) -> Callable[..., None]:
    """The kernel for the call, or a function that runs one for each window."""
    fabric = link_of(call).fabric
    limit = limit_of(call, fabric.limit)
    parts = [] if limit is None else list(windows(call, fabric.memory.granule, limit))
    if len(parts) <= 1:
        kernel: Callable[..., None] = kernel_class(call)
        return kernel
    kernels = [kernel_class(part.call) for part in parts]

    def run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, **named: Any) -> None:
        scales = pop_scales(named)
        # The call is made again if the workspace fails to grow, and `out` may be the residual.
        residual = named.get("residual")
        in_place = residual is not None and residual.data_ptr() == out.data_ptr()
        target = torch.empty_like(out) if in_place else out
        for window, kernel in zip(parts, kernels, strict=True):
            batches, rows, cols = _slices(window.origin, window.call.shape)
            a_part, b_part, scale_parts = window_of(a, b, scales, batches, rows, cols)
            own = _share_of_result(call, window)
            of_norm = {
                name: x if x is None or x.ndim == 1 else with_batch(x)[own]
                for name, x in named.items()
            }
            bias_part = None if bias is None else bias[cols]
            kernel(a_part, b_part, bias_part, with_batch(target)[own], **scale_parts, **of_norm)
        if in_place:
            out.copy_(target)

    return run


def _share_of_result(call: ReduceScatterCall, window: Window) -> tuple[slice, ...]:
    if isinstance(call, AllReduceCall):
        return _slices(window.origin, window.call.shape)
    within, rank = list(window.origin), call.group.rank
    within[call.axis] = max(0, within[call.axis] - call.starts[rank])
    return _slices(within, window.call.shard_shape(rank))


def _slices(origin: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(origin, shape, strict=True))
