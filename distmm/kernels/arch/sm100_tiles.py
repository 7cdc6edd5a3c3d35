"""The tile shapes that the kernel is built for, and the choice between them.

Nothing here has been measured. The rates are NVIDIA's peak figure and a guess from Hopper.
"""

from collections.abc import Sequence

from distmm.kernels.tile import Tile
from distmm.splits import ceil_div

K_BLOCK_BYTES = 128
# Of 16-bit elements, on one SM. 8-bit ones go twice as fast, so a k-block takes as long.
_MULTIPLY_ADDS_PER_CYCLE = 4096
# What one SM draws from L2 when all do.
_BYTES_PER_CYCLE = 64
# A writer holds a whole tile, beside at least three stages of operands.
LARGEST_BYTES = 64 * 1024

TILES = (
    Tile(128, 256, 2),
    Tile(128, 128, 2),
    Tile(128, 128, 1),
    Tile(128, 64, 1),
    Tile(64, 128, 1),
    Tile(64, 64, 1),
)
# Each half of these is whole panels.
GATED_TILES = tuple(tile for tile in TILES if tile.cols % 128 == 0)


def k_block_cycles(tile: Tile) -> int:
    """The least that one k-block can take."""
    return tile.rows * tile.cols * (K_BLOCK_BYTES // 2) // _MULTIPLY_ADDS_PER_CYCLE


def choose(
    batch: int, m: int, n: int, stored_itemsize: int, sms: int, offered: Sequence[Tile] = TILES
) -> Tile:
    """The tile whose busiest SM finishes first, and of those the one that wastes the fewest rows.

    K scales every tile's time alike, so it is left out: ranks that differ in K take one kernel.
    """

    def cost(tile: Tile) -> tuple[float, int]:
        waves = ceil_div(tile.units(batch, m, n), sms // tile.cluster)
        loaded = (min(m, tile.rows) + tile.cols // tile.cluster) * K_BLOCK_BYTES
        # 64 rows keep half of the tensor cores idle.
        arithmetic = k_block_cycles(tile) * 128 // tile.rows
        return waves * max(arithmetic, loaded / _BYTES_PER_CYCLE), -m % (tile.rows * tile.cluster)

    fitting = [
        tile
        for tile in offered
        if tile.rows * tile.cols * stored_itemsize <= LARGEST_BYTES
        and tile.cluster <= min(sms, ceil_div(m, tile.rows))
    ]
    return min(fitting, key=cost)
