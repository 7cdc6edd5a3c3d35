"""Where a reduction's partials lie in the workspace. Mirrors csrc/comm/shard.cuh."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from distmm.comm.workspace import Need, packet_need
from distmm.kernels.call import COLS, ROWS, AllReduceCall, ReduceScatterCall
from distmm.splits import ceil_div, round_up

CELL_ROWS = 64
CELL_BYTES = 128
VECTOR_BYTES = 16
FLAG_BYTES = 8
# Of all ranks' partials together.
ONE_STEP_BYTES = 2 << 20
# A partial up to this size is about one wave of tiles, so no arithmetic can hide a flag's delay.
PACKET_BYTES = 8 << 20

Triple = tuple[int, int, int]


class Box(NamedTuple):
    """One rank's shard, widened on the left to a cell's edge, in panels one cell wide."""

    origin: Triple = (0, 0, 0)
    extent: Triple = (0, 0, 0)
    spare_cols: int = 0
    row_bytes: int = 0
    panels: int = 0  # in each batch
    cells: int = 0

    @property
    def nbytes(self) -> int:
        return self.extent[0] * self.panels * self.extent[1] * self.row_bytes


class SlotLayout(NamedTuple):
    """Depends only on what the ranks agree on. Each has one slot for every rank, all one size."""

    boxes: tuple[Box, ...]
    steps: int  # an all-reduce's second has slots and flags of its own
    most_cells: int
    slot_bytes: int
    itemsize: int  # of an element, or of half a complex one
    packets: bool = False  # whether the slots take packets, and so have no flags

    @classmethod
    def of(
        cls, shape: Triple, axis: int, counts: Sequence[int], size: int, extra: int = 0
    ) -> "SlotLayout":
        """For elements of `size` bytes. Each slot ends with `extra` bytes for each cell."""
        boxes, start, cells, nbytes = [], 0, 0, 0
        for count in counts:
            boxes.append(box := _box(shape, axis, start, count, size) if count else Box())
            start, cells, nbytes = start + count, max(cells, box.cells), max(nbytes, box.nbytes)
        return cls(tuple(boxes), 1, cells, round_up(nbytes + cells * extra, CELL_BYTES), size)

    @classmethod
    def for_call(cls, call: ReduceScatterCall, steps: int) -> "SlotLayout":
        """To the kernels a complex number is two reals side by side."""
        parts = 2 if call.dtype.is_complex else 1
        shape, size = (call.batch, call.m, call.n * parts), call.wire_dtype.itemsize // parts
        counts = [count * parts for count in call.counts] if call.axis == COLS else call.counts
        if not isinstance(call, AllReduceCall):
            return cls.of(shape, call.axis, counts, size)
        if steps == 1:
            whole = cls.of(shape, ROWS, [call.m], size)
            return whole._replace(boxes=whole.boxes * len(counts))
        return cls.of(shape, call.axis, counts, size)._replace(steps=2)

    @property
    def need(self) -> Need:
        slots = self.steps * len(self.boxes)
        if self.packets:
            return packet_need(slots * self.slot_bytes)
        return Need(slots * self.most_cells * FLAG_BYTES, slots * self.slot_bytes)


def steps_of(call: ReduceScatterCall) -> int:
    """In one step, every rank of an all-reduce sums it all: more bytes to move, one wait fewer."""
    ranks = len(call.counts)
    if ranks == 1 or not isinstance(call, AllReduceCall):
        return 1
    most = ONE_STEP_BYTES * (8 if ranks == 2 else 1)  # two ranks send as many bytes either way
    return 1 if ranks * math.prod(call.shape) * call.wire_dtype.itemsize <= most else 2


def is_small(layout: SlotLayout) -> bool:
    """Whether it should go in packets. Uneven shards and short rows count with their padding."""
    return len(layout.boxes) * layout.slot_bytes <= PACKET_BYTES


def _box(shape: Sequence[int], axis: int, start: int, count: int, size: int) -> Box:
    cell_cols = CELL_BYTES // size
    spare = start % cell_cols if axis == COLS else 0
    origin, extent = [0, 0, 0], list(shape)
    origin[axis], extent[axis] = start - spare, count + spare
    (batch0, row0, col0), (batches, rows, cols) = origin, extent
    row_bytes = min(CELL_BYTES, round_up(cols * size, VECTOR_BYTES))
    panels = ceil_div(cols, cell_cols)
    cells = batches * ceil_div(row0 % CELL_ROWS + rows, CELL_ROWS) * panels
    return Box((batch0, row0, col0), (batches, rows, cols), spare, row_bytes, panels, cells)
