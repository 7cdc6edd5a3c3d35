"""Runs a reduction in parts, when the whole would pass `max_workspace_bytes`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distmm.comm import faults
from distmm.kernels.call import (
    COLS,
    FP8,
    ROWS,
    SCALE_BLOCK,
    AllReduceCall,
    ReduceScatterCall,
    changed,
    with_batch,
)
from distmm.kernels.slots import CELL_BYTES, CELL_ROWS, SlotLayout, Triple
from distmm.kernels.spec import Collective, KernelSpec
from distmm.splits import ceil_div, chunk_counts, round_up

# For flags, padding and rounding.
_SPARE_BYTES = 4 << 20


def within_limit(spec: KernelSpec) -> KernelSpec:
    """The spec, or one that runs its kernel on windows: boxes of the product, each as a call."""
    fabric = spec.call.comm.link.fabric
    limit, granule = limit_of(spec.call, fabric.limit), fabric.memory.granule
    if limit is None or _fits(spec, granule, limit):
        return spec
    origins, parts = zip(*_windows(spec, granule, limit, (0, 0, 0)), strict=True)
    return KernelSpec(InWindows, spec.call, parts=parts, origins=origins)


def _fits(spec: KernelSpec, granule: int, limit: int) -> bool:
    """Packets are chosen only for a small call, and only if the user has set no limit."""
    return spec.need.packet_bytes > 0 or spec.need.total(granule) <= limit


def _windows(spec: KernelSpec, granule: int, limit: int, origin: Triple) -> Iterator[Any]:
    """Halve the call until each part's workspace is within the limit. Yields origins and specs."""
    call, needed = spec.call, spec.need.total(granule)
    if _fits(spec, granule, limit):
        # A rank that retries after an error must not pair its first window with another's second.
        signature = faults.extend(call.signature, at=origin)
        yield origin, spec._replace(call=changed(call, signature=signature))
        return
    # BLAS's bits depend on N, so a batch-invariant call keeps its rows whole.
    whole_rows = call.batch_invariant or call.norm
    axes = [i for i in range(3) if call.shape[i] > 1 and not (i == COLS and whole_rows)]
    if not axes:
        raise ValueError(f"max_workspace_bytes is {limit}, but this call takes at least {needed}")
    # Halving the scattered axis leaves ranks idle, so it waits until the others are one cell.
    # A window starts with a block of b's scales, or lies within one.
    cols = SCALE_BLOCK if call.dtype == FP8 else CELL_BYTES // call.wire_dtype.itemsize
    cell = (1, CELL_ROWS, cols)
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
        part = spec.kernel.specify(changed(call, batch=batch, m=m, n=n, counts=counts))
        yield from _windows(part, granule, limit, (batch0, row0, col0))


def limit_of(call: ReduceScatterCall, given: int | None) -> int | None:
    """On a GPU, a reduce-scatter also runs in parts rather than pad many short rows."""
    if call.operation != "matmul_reduce_scatter" or call.comm.target.type != "gpu":
        return given
    largest = math.prod(call.shape) // call.shape[call.axis] * max(call.counts)
    bound = 2 * len(call.counts) * largest * call.wire_dtype.itemsize + _SPARE_BYTES
    if call.batch_invariant:  # it keeps its rows whole
        row = SlotLayout.of((1, 1, call.n), ROWS, [1] * len(call.counts), call.wire_dtype.itemsize)
        bound = max(bound, row.need.total(1) + _SPARE_BYTES)
    return bound if given is None else min(given, bound)


def window_of(
    a: Tensor, b: Tensor, scales: dict[str, Tensor], batches: slice, rows: slice, cols: slice
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The operands and scales that make a box of the product."""

    def of_a(x: Tensor) -> Tensor:
        return with_batch(x)[batches, rows]

    def of_b(x: Tensor) -> Tensor:
        own = cols
        if x.shape[-1] != b.shape[-1]:  # its scales, by blocks
            start, stop, _ = cols.indices(b.shape[-1])
            own = slice(start // SCALE_BLOCK, ceil_div(stop, SCALE_BLOCK))
        return x[:, own] if x.ndim == 2 else x[batches, :, own]

    parts = {name: of_a(x) if name == "scale_a" else of_b(x) for name, x in scales.items()}
    return of_a(a), of_b(b), parts


class InWindows(Collective):
    def _bind(self, spec: KernelSpec) -> None:
        self._windows = [
            (part.bind(), _slices(origin, part.call.shape), _share(spec.call, origin, part.call))
            for origin, part in zip(spec.origins, spec.parts, strict=True)
        ]

    def __call__(self, a: Tensor, b: Tensor, bias: Any, out: Tensor, **named: Any) -> None:
        scales = {name: named.pop(name) for name in list(named) if name.startswith("scale")}
        # The call is made again if the workspace fails to grow, and `out` may be the residual.
        residual = named.get("residual")
        in_place = residual is not None and residual.data_ptr() == out.data_ptr()
        target = torch.empty_like(out) if in_place else out
        for kernel, (batches, rows, cols), own in self._windows:
            a_part, b_part, scale_parts = window_of(a, b, scales, batches, rows, cols)
            of_norm = {
                name: x if x is None or x.ndim == 1 else with_batch(x)[own]
                for name, x in named.items()
            }
            bias_part = None if bias is None else bias[cols]
            kernel(a_part, b_part, bias_part, with_batch(target)[own], **scale_parts, **of_norm)
        if in_place:
            out.copy_(target)


def _share(call: ReduceScatterCall, origin: Triple, window: ReduceScatterCall) -> tuple[slice, ...]:
    """Where the window's result lies in this rank's."""
    if isinstance(call, AllReduceCall):
        return _slices(origin, window.shape)
    within, rank = list(origin), call.group.rank
    within[call.axis] = max(0, within[call.axis] - call.starts[rank])
    return _slices(within, window.shard_shape(rank))


def _slices(origin: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(origin, shape, strict=True))
