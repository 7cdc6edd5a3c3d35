"""The tile shapes that the kernel is built for, and the choice between them."""

import math
from typing import NamedTuple

from distmm.splits import ceil_div

STEP = 64  # of K
# One SM does 4096 16-bit operations a cycle, two for each multiply-add.
_MULTIPLY_ADDS_PER_CYCLE = 2048
# What one SM draws from L2 when all do.
_BYTES_PER_CYCLE = 40
# The reduce-scatter writer holds a whole tile, beside at least three stages of operands.
LARGEST_BYTES = 72 * 1024


class Tile(NamedTuple):
    rows: int
    cols: int
    cluster: int

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """Units down and across. A unit is one tile for each block of a cluster."""
        return ceil_div(m, self.rows * self.cluster), ceil_div(n, self.cols)

    def units(self, batch: int, m: int, n: int) -> int:
        return batch * math.prod(self.grid(m, n))

    @property
    def step_cycles(self) -> int:
        """The least that one step of K can take."""
        return self.rows * self.cols * STEP // _MULTIPLY_ADDS_PER_CYCLE

    def band(self, sms: int) -> int:
        """How many units down make one wave of them about square, as a power of two."""
        side = math.sqrt(sms * self.rows * self.cols)
        return 1 << max(0, round(math.log2(side / (self.rows * self.cluster))))


TILES = (
    Tile(128, 256, 2),
    Tile(128, 256, 1),
    Tile(128, 128, 1),
    Tile(128, 64, 1),
    Tile(64, 128, 1),
    Tile(64, 64, 1),
)


def usable(out_itemsize: int) -> list[Tile]:
    return [tile for tile in TILES if tile.rows * tile.cols * out_itemsize <= LARGEST_BYTES]


def choose(batch: int, m: int, n: int, out_itemsize: int, sms: int) -> Tile:
    """The tile whose busiest SM finishes first.

    K scales every tile's time alike, so it is left out: ranks that differ in K take one kernel.
    Each element is summed in the same order whatever the tile, so the choice changes no bits.
    """

    def cycles(tile: Tile) -> float:
        waves = ceil_div(tile.units(batch, m, n), max(1, sms // tile.cluster))
        loaded = (min(m, tile.rows) + tile.cols / tile.cluster) * STEP * 2
        return waves * (max(tile.step_cycles, loaded / _BYTES_PER_CYCLE) + loaded / 1000)

    return min((tile for tile in usable(out_itemsize) if tile.cluster <= sms), key=cycles)
