"""The tile shapes that the kernel is built for, and the choice between them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distmm.kernels.fused.family import Tile
from distmm.splits import ceil_div

STEP_BYTES = 128  # of K
LARGEST_CLUSTER = 8
# A writer holds a whole tile, beside at least three stages of operands.
LARGEST_BYTES = 72 * 1024
# The least that the operands' stages take beside a built-in writer, where a tile can split K.
_STAGES_BYTES = 128 * 1024

TILES = (
    Tile(128, 256, 2),
    Tile(128, 256, 1),
    Tile(192, 192, 1),
    Tile(128, 192, 1),
    Tile(128, 128, 1),
    Tile(128, 64, 1),
    Tile(64, 192, 1),
    Tile(64, 128, 1),
    Tile(64, 64, 1),
)
# 8-bit operands need half as many registers again. The widest tile borrows those from the writer's
# warps, so it can't serve a writer that has barrier hooks.
TILES_8_BIT = tuple(tile for tile in TILES if tile.rows * tile.cols <= 128 * 192)
WIDEST_8_BIT = Tile(128, 256, 1)

# Of 16-bit elements, on one SM. 8-bit ones go twice as fast, so a step takes as long.
_MULTIPLY_ADDS_PER_CYCLE = 2048
# The rest are fitted to times on an H200.
# What one SM draws from L2, and from memory when all do.
_L2_BYTES_PER_CYCLE = 64
_MEMORY_BYTES_PER_CYCLE = 19
# Loads slow the arithmetic a little even where L2 keeps up: one cycle for this many bytes.
_BYTES_PER_LOST_CYCLE = 400
# What adding up a step of 8-bit products costs the tensor cores.
_PROMOTION_CYCLES = 40
# A wave that leaves SMs idle is shorter, since the others get their power and their bandwidth.
_IDLE_REFUND = 0.25
# Nothing hides the last tile's stores, or the sums that the blocks of a split exchange.
_STORED_BYTES_PER_CYCLE = 24
_EXCHANGED_BYTES_PER_CYCLE = 20
_EXCHANGE_CYCLES = 800


class Work(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    itemsize: int  # of the operands
    stored_itemsize: int  # of the tile that the writer holds
    sms: int


def step_cycles(tile: Tile) -> int:
    """The least that one step of K can take."""
    return tile.rows * tile.cols * (STEP_BYTES // 2) // _MULTIPLY_ADDS_PER_CYCLE


def most_splits(tile: Tile) -> int:
    """The other blocks' fp32 sums have to fit over the first block's operands."""
    if tile.cluster > 1 or tile.rows * tile.cols > 128 * 128:
        return 1
    return min(LARGEST_CLUSTER, 1 + _STAGES_BYTES // (tile.rows * tile.cols * 4))


def choose(work: Work, tiles: Sequence[Tile], split_limit: int) -> Tile:
    """The tile, and the split of K, whose busiest SM finishes first.

    Without a split each element is summed in the same order, so the choice changes no bits.
    """
    return min(candidates(work, tiles, split_limit), key=lambda tile: _cycles(work, tile))


def candidates(work: Work, tiles: Sequence[Tile], split_limit: int) -> Iterator[Tile]:
    for tile in tiles:
        # A block with no rows would hold its cluster up: TMA is slow at filling in zeros.
        if tile.cluster > work.sms or ceil_div(work.m, tile.rows) % tile.cluster:
            continue
        if tile.rows * tile.cols * work.stored_itemsize > LARGEST_BYTES:
            continue
        yield tile
        # Each block needs a stage of its own, which is at most two steps.
        stages = ceil_div(work.k * work.itemsize, 2 * STEP_BYTES)
        for splits in range(2, min(split_limit, most_splits(tile), stages) + 1):
            if tile.units(work.batch, work.m, work.n) <= _clusters(work.sms, splits):
                yield tile._replace(splits=splits)


def _clusters(sms: int, blocks: int) -> int:
    """How many run at once. Each lies within a group of 18 SMs, of which some are missing."""
    return sms // blocks if blocks <= 2 else sms // 18 * (16 // blocks)


def _cycles(work: Work, tile: Tile) -> float:
    load = tile.units(work.batch, work.m, work.n) / (work.sms // tile.cluster)
    waves = max(1, math.ceil(load) - _IDLE_REFUND * (math.ceil(load) - load))
    rows = min(work.m, tile.rows)
    loaded = (rows + tile.cols) * STEP_BYTES
    arithmetic = step_cycles(tile) + loaded / _BYTES_PER_LOST_CYCLE
    if work.itemsize == 1:
        arithmetic += _PROMOTION_CYCLES
    k_bytes = work.k * work.itemsize
    steps = waves * ceil_div(k_bytes, STEP_BYTES * tile.splits)
    busy = steps * max(arithmetic, loaded / _L2_BYTES_PER_CYCLE)
    memory = work.batch * (work.m + work.n) * k_bytes / (work.sms * _MEMORY_BYTES_PER_CYCLE)
    # Where the two limits are close, each loses some time to the other.
    cycles: float = (busy**4 + memory**4) ** 0.25
    cycles += rows * tile.cols * work.stored_itemsize / _STORED_BYTES_PER_CYCLE
    if tile.splits > 1:
        # Rows go in pairs, 8 apart.
        exchanged = (tile.splits - 1) * min(2 * rows, tile.rows) * tile.cols * 4
        cycles += _EXCHANGE_CYCLES + exchanged / _EXCHANGED_BYTES_PER_CYCLE
    return cycles
