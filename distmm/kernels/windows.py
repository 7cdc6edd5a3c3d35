"""Runs a reduce-scatter in parts, when the whole would pass `max_workspace_bytes`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from distmm.group import faults
from distmm.kernels.arithmetic import with_batch
from distmm.kernels.call import COLS, ReduceScatterCall
from distmm.kernels.collective import link_of
from distmm.kernels.slots import CELL_BYTES, CELL_ROWS, SlotLayout, Triple
from distmm.splits import round_up

Tensor = torch.Tensor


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
    axes = [i for i in range(3) if call.shape[i] > 1 and not (i == COLS and call.batch_invariant)]
    if not axes:
        raise ValueError(f"max_workspace_bytes is {limit}, but this call takes at least {needed}")
    # Halving the scattered axis leaves ranks idle, so it waits until the others are one cell.
    cell = (1, CELL_ROWS, CELL_BYTES // call.wire_dtype.itemsize)
    axis = max(axes, key=lambda i: (call.shape[i] > cell[i], i != call.axis, call.shape[i]))
    length = call.shape[axis]
    middle = round_up(length // 2, cell[axis]) if length > cell[axis] else length // 2
    for first, last in ((0, middle), (middle, length)):
        counts = call.counts
        if axis == call.axis:
            spans = zip(call.starts, counts, strict=True)
            counts = tuple(max(0, min(s + c, last) - max(s, first)) for s, c in spans)
        batch, m, n = (last - first if i == axis else s for i, s in enumerate(call.shape))
        batch0, row0, col0 = (o + first * (i == axis) for i, o in enumerate(origin))
        part = replace(call, batch=batch, m=m, n=n, counts=counts)
        yield from windows(part, granule, limit, (batch0, row0, col0))


def in_windows(kernel_class: type[Any], call: ReduceScatterCall) -> Callable[..., None]:
    """The kernel for the call, or a function that runs one for each window."""
    fabric = link_of(call).fabric
    parts = [] if fabric.limit is None else list(windows(call, fabric.memory.granule, fabric.limit))
    if len(parts) <= 1:
        kernel: Callable[..., None] = kernel_class(call)
        return kernel
    kernels = [kernel_class(part.call) for part in parts]
    rank = call.group.rank

    def run(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
        for (origin, part), kernel in zip(parts, kernels, strict=True):
            batches, rows, cols = _slices(origin, part.shape)
            # Where the window's share of this rank's piece starts in that piece.
            within = list(origin)
            within[call.axis] = max(0, origin[call.axis] - call.starts[rank])
            kernel(
                with_batch(a)[batches, rows],
                b[:, cols] if b.ndim == 2 else b[batches, :, cols],
                None if bias is None else bias[cols],
                with_batch(out)[_slices(within, part.piece_shape(rank))],
            )

    return run


def _slices(origin: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(origin, shape, strict=True))
