"""The tile shapes that the kernel is built for, and the choice between them."""

import math

from distmm.kernels.fused.family import Tile
from distmm.splits import ceil_div

STEP = 64  # of K
# One SM does 4096 16-bit operations a cycle, two for each multiply-add.
_MULTIPLY_ADDS_PER_CYCLE = 2048
# What one SM draws from L2 when all do.
_BYTES_PER_CYCLE = 58
# What a step costs the warps that issue it, however small the tile.
_ISSUE_CYCLES = 260
# Loads slow the arithmetic a little even where L2 keeps up: one cycle for this many bytes.
_BYTES_PER_LOST_CYCLE = 400
# A wave that leaves SMs idle is shorter, since the others get their power and their bandwidth.
_IDLE_REFUND = 0.25
# A writer holds a whole tile, beside at least three stages of operands.
LARGEST_BYTES = 72 * 1024


def step_cycles(tile: Tile) -> int:
    """The least that one step of K can take."""
    return tile.rows * tile.cols * STEP // _MULTIPLY_ADDS_PER_CYCLE


TILES = (
    Tile(128, 256, 2),
    Tile(128, 256, 1),
    Tile(192, 192, 1),
    Tile(128, 192, 1),
    Tile(128, 128, 1),
    Tile(128, 64, 1),
    Tile(64, 128, 1),
    Tile(64, 64, 1),
)


def choose(batch: int, m: int, n: int, out_itemsize: int, sms: int, sends: bool) -> Tile:
    """The tile whose busiest SM finishes first.

    K scales every tile's time alike, so it is left out: ranks that differ in K take one kernel.
    Each element is summed in the same order whatever the tile, so the choice changes no bits.
    A cluster costs about 1%, and pays only if the kernel `sends`: it leaves a link fewer loads to
    hold up.
    """

    def cycles(tile: Tile) -> float:
        work = tile.units(batch, m, n) / (sms // tile.cluster)
        waves = math.ceil(work) - _IDLE_REFUND * (math.ceil(work) - work)
        loaded = (min(m, tile.rows) + tile.cols) * STEP * 2
        arithmetic = step_cycles(tile) + loaded / _BYTES_PER_LOST_CYCLE
        return waves * max(arithmetic, loaded / _BYTES_PER_CYCLE, _ISSUE_CYCLES)

    # A block with no rows of its own would hold its cluster up: TMA is slow at filling in zeros.
    fitting = [
        tile
        for tile in TILES
        if tile.rows * tile.cols * out_itemsize <= LARGEST_BYTES
        and tile.cluster <= (sms if sends else 1)
        and ceil_div(m, tile.rows) % tile.cluster == 0
    ]
    return min(fitting, key=cycles)
