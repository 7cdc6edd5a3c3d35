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
# For 16-bit operands and the local store. `choose` sets the head.
RELAYED = (Tile(128, 256, 1, head=1), Tile(128, 192, 1, head=1))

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
_THIRD_WARPGROUP_COST = 1.02
# In stages of K: what it costs to hand a head's sums over, and to take them over.
_HAND_OVER, _TAKE_OVER = 4.5, 5
# A captured call runs the same kernel with no relay. So only a share of the saving counts, and no
# tile is chosen that would then take more than so many times as long as the best.
_RELAY_WEIGHT, _RELAY_STAKE = 0.5, 1.03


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


def choose(work: Work, tiles: tuple[Tile, ...], split_limit: int) -> Tile:
    """The tile, and the split of K, whose busiest SM finishes first.

    Without a split each element is summed in the same order, so the choice changes no bits.
    """
    cycles = {tile: _cycles(work, tile) for tile in candidates(work, tiles, split_limit)}
    most = _RELAY_STAKE * min(cycles[tile] for tile in cycles if not tile.head)
    near = [tile for tile in cycles if not tile.head or cycles[tile._replace(head=0)] <= most]
    return min(near, key=cycles.__getitem__)


def candidates(work: Work, tiles: Sequence[Tile], split_limit: int) -> Iterator[Tile]:
    batch, m, n, k, itemsize, stored_itemsize, sms = work
    # Each block of a split needs a stage of its own, which is at most two k-blocks.
    split_limit = min(split_limit, ceil_div(k * itemsize, 2 * K_BLOCK_BYTES))
    for tile in tiles:
        rows, cols, cluster, _, head, _ = tile
        units = tile.units(batch, m, n)
        # A block with no rows would hold its cluster up: TMA is slow at filling in zeros. And in a
        # single wave no stores run beside the loads, which is what a cluster is for.
        if cluster > 1 and (cluster > sms or ceil_div(m, rows) % cluster or units * cluster <= sms):
            continue
        if rows * cols * stored_itemsize > LARGEST_BYTES:
            continue
        yield tile._replace(head=_head(work, tile)) if head else tile
        for splits in range(2, min(split_limit, most_splits(tile)) + 1):
            if units <= clusters_on(sms, splits):
                yield Tile(rows, cols, cluster, splits)


def _head(work: Work, tile: Tile) -> int:
    """The longest head, in stages, that holds up no block; or 0 if none pays."""
    waves, tails = divmod(tile.units(work.batch, work.m, work.n), work.sms)
    if not waves or not tails:
        return 0
    heads = ceil_div(tails, work.sms - tails)
    stages = ceil_div(work.k * work.itemsize, K_BLOCK_BYTES)
    head = int((stages + _TAKE_OVER - heads * _HAND_OVER) / (heads + 1))
    return head if head >= 2 * _TAKE_OVER else 0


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
    if tile.head:
        last *= 1 - _RELAY_WEIGHT * (tile.head - _TAKE_OVER) / k_blocks
    # Each part takes the longest of three limits, and a little more where another comes close.
    loads, share = from_l2**4 + from_memory**4, before / fill
    cycles = ((before * one_tile) ** 4 + share**4 * loads) ** 0.25
    cycles += ((last * one_tile) ** 4 + (1 - share) ** 4 * loads) ** 0.25
    cycles += rows * tile.cols * stored_itemsize / _STORE_RATE
    if tile.splits > 1:
        # Rows go in pairs, 8 apart.
        exchanged = (tile.splits - 1) * min(2 * rows, tile.rows) * tile.cols * 4
        cycles += _EXCHANGE_CYCLES + exchanged / _EXCHANGE_RATE
    if tile.rows > 128:
        cycles *= _THIRD_WARPGROUP_COST
    return float(cycles * (_CLUSTER_GAIN if tile.cluster > 1 else 1))
