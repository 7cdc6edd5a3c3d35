"""The tile shapes that the kernel is built for, and the choice between them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distmm.kernels.tile import Tile
from distmm.splits import ceil_div

K_BLOCK_BYTES = 128
LARGEST_CLUSTER = 8
# A writer holds a whole tile, beside at least three stages of operands.
LARGEST_BYTES = 72 * 1024
# The least that the operands' stages take beside a built-in writer, where a tile can split K.
_STAGES_BYTES = 128 * 1024

# Of two that cost the same, the earlier is chosen.
TILES = (
    Tile(128, 256, 2),
    Tile(128, 256, 1),
    Tile(192, 192, 1),
    Tile(128, 192, 1),
    Tile(128, 128, 1),
    Tile(64, 192, 1),
    Tile(64, 128, 1),
    Tile(128, 64, 1),
    Tile(64, 64, 1),
)
# 8-bit operands need half as many registers again. The widest tile borrows those from the writer's
# warps, so it can't serve a writer that has barrier hooks.
TILES_8_BIT = tuple(tile for tile in TILES if tile.rows * tile.cols <= 128 * 192)
WIDEST_8_BIT = Tile(128, 256, 1)

# Of 16-bit elements, on one SM. 8-bit ones go twice as fast, so a k-block takes as long.
_MULTIPLY_ADDS_PER_CYCLE = 2048
# The rest are fitted to times on an H200. Rates are in bytes a cycle for each SM.
_MEMORY_RATE = 19.6
_BUSIEST_LOAD_RATE = 88
# From L2, on average. Neighbouring SMs seem to share reads, which the blocks of a split can't.
_LOAD_RATE, _SPLIT_LOAD_RATE = 76, 41
# Nothing hides the last tile's stores, or the sums that the blocks of a split exchange.
_STORE_RATE = 28
_EXCHANGE_RATE = 30
_EXCHANGE_CYCLES = 800
# What adding up a k-block of 8-bit products costs the tensor cores.
_PROMOTION_CYCLES = 72
# A wave that leaves SMs idle is shorter, since the others get their power and their bandwidth.
_IDLE_REFUND = 0.125
# Only writers that send are offered a cluster, which leaves their stores fewer loads to hold up.
_CLUSTER_GAIN = 0.97
_LONE_WARPGROUP_COST, _THIRD_WARPGROUP_COST = 1.01, 1.02


class Work(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    itemsize: int  # of the operands
    stored_itemsize: int  # of the tile that the writer holds
    sms: int


def k_block_cycles(tile: Tile) -> int:
    """The least that one k-block can take."""
    return tile.rows * tile.cols * (K_BLOCK_BYTES // 2) // _MULTIPLY_ADDS_PER_CYCLE


def most_splits(tile: Tile) -> int:
    """The other blocks' fp32 sums have to fit over the first block's operands."""
    if tile.cluster > 1 or tile.rows * tile.cols > 128 * 128:
        return 1
    return min(LARGEST_CLUSTER, 1 + _STAGES_BYTES // (tile.rows * tile.cols * 4))


def splits_in_k(work: Work) -> int:
    """Each block of a split needs a stage of its own, which is at most two k-blocks."""
    return ceil_div(work.k * work.itemsize, 2 * K_BLOCK_BYTES)


def choose(work: Work, tiles: Sequence[Tile], split_limit: int) -> Tile:
    """The tile, and the split of K, whose busiest SM finishes first.

    Without a split each element is summed in the same order, so the choice changes no bits.
    """
    return min(candidates(work, tiles, split_limit), key=lambda tile: _cycles(work, tile))


def candidates(work: Work, tiles: Sequence[Tile], split_limit: int) -> Iterator[Tile]:
    batch, m, n, _, _, stored_itemsize, sms = work
    split_limit = min(split_limit, splits_in_k(work))
    for tile in tiles:
        rows, cols, cluster = tile[:3]
        units = tile.units(batch, m, n)
        # A block with no rows would hold its cluster up: TMA is slow at filling in zeros. And in a
        # single wave no stores run beside the loads, which is what a cluster is for.
        if cluster > 1 and (cluster > sms or ceil_div(m, rows) % cluster or units * cluster <= sms):
            continue
        if rows * cols * stored_itemsize > LARGEST_BYTES:
            continue
        yield tile
        for splits in range(2, min(split_limit, most_splits(tile)) + 1):
            if units <= clusters_on(sms, splits):
                yield Tile(rows, cols, cluster, splits)


def clusters_on(sms: int, blocks: int) -> int:
    """How many run at once. Each lies within a group of 18 SMs, of which some are missing."""
    return sms // blocks if blocks <= 2 else sms // 18 * (16 // blocks)


def _cycles(work: Work, tile: Tile) -> float:
    batch, m, n, k, itemsize, stored_itemsize, sms = work
    rows = min(m, tile.rows)
    k_block = max(
        k_block_cycles(tile) + (_PROMOTION_CYCLES if itemsize == 1 else 0),
        (rows + tile.cols) * K_BLOCK_BYTES / _BUSIEST_LOAD_RATE,
    )
    k_blocks = ceil_div(k * itemsize, K_BLOCK_BYTES * tile.splits)
    one_tile = k_blocks * k_block
    loaded_lines = ceil_div(m, tile.rows) * n + ceil_div(n, tile.cols) * m
    line_bytes = batch * k * itemsize / sms  # each SM's share
    from_l2 = loaded_lines * line_bytes / (_LOAD_RATE if tile.splits == 1 else _SPLIT_LOAD_RATE)
    from_memory = (m + n) * line_bytes / _MEMORY_RATE

    # A last wave of few tiles can't use all of memory's rate, so it is timed apart.
    fill = tile.units(batch, m, n) / (sms // tile.cluster)
    before = math.ceil(fill) - 1
    last = 1 - _IDLE_REFUND * (before + 1 - fill) if before else 1
    # Each part takes the longest of three limits, and a little more where another comes close.
    loads, share = from_l2**4 + from_memory**4, before / fill
    cycles = ((before * one_tile) ** 4 + share**4 * loads) ** 0.25
    cycles += ((last * one_tile) ** 4 + (1 - share) ** 4 * loads) ** 0.25
    cycles += rows * tile.cols * stored_itemsize / _STORE_RATE
    if tile.splits > 1:
        # Rows go in pairs, 8 apart.
        exchanged = (tile.splits - 1) * min(2 * rows, tile.rows) * tile.cols * 4
        cycles += _EXCHANGE_CYCLES + exchanged / _EXCHANGE_RATE
    if tile.rows == 64 < m:
        cycles *= _LONE_WARPGROUP_COST
    if tile.rows > 128:
        cycles *= _THIRD_WARPGROUP_COST
    return float(cycles * (_CLUSTER_GAIN if tile.cluster > 1 else 1))
