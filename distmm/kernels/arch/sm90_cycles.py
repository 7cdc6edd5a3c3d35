"""A cost model that ranks whole and trimmed tiles together.

It was fitted to 16-bit products, without fixed clusters. sm90_tiles.py models the others.
"""

import math

from distmm.kernels.arch.sm90_tiles import K_BLOCK_BYTES, Work, k_block_cycles
from distmm.kernels.arch.sm90_trimmed import blocks_on, mean_rows
from distmm.kernels.tensors import PANEL_SIDE
from distmm.kernels.tile import Tile
from distmm.splits import ceil_div

# Fitted to times on an H200. Rates are in bytes a cycle for each SM.
_MEMORY_RATE = 25.2
_WEIGHT_RATE = 54.9
_ROW_RATE = 83.4
_ROW_CYCLES = 1.19
_WEIGHT_CYCLES = 1.85
_SWAPPED_CYCLES = 0.412
_HANDOVER_CYCLES = 226.0
_ROUNDING_RATE = 17.0
_TRANSPOSING_RATE = 25.8
_TILE_CYCLES = 1770.0
_EXCHANGE_RATE = 9.73
_SPLIT_CYCLES = 128.0
_LAUNCH_CYCLES = 1250.0
_TRIMMED_CYCLES = 618.0
_ROOMY = 0.653  # the share of idle SMs at which no block starts late
_LATE_TRIMMED_CYCLES = 1310.0
_LATE_SPLIT_CYCLES = 798.0
_LATE_SHARING_CYCLES = 908.0
_IDLE_REFUND = 0.179
_K_BLOCK_SHARPNESS = 5.38
_SHARPNESS = 4.65
_THIRD_COST = 1.04
_HIGHEST_COST = 1.03
_SPLIT_COST = 1.39
_UNEVEN_COST = 1.11
_APART_COST, _GATHERED_APART_COST = 1.23, 1.4
_IDLE_MEMORY_COST = 0.917
_MISALIGNED_COST = 1.05  # on an H100
# Not fitted. Up to this K, three products of many waves took 5% to 22% longer in trimmed tiles.
_SHORT_K, _SHORT_K_COST = 1024, 1.3


def estimate(work: Work, tile: Tile, apart_cost: float = _APART_COST) -> float:
    batch, m, n, k, itemsize, stored_itemsize, sms = work
    cols, splits, trimmed, (high, wide) = tile.width, tile.splits, tile.down, tile.sharing
    down, across = tile.grid(m, n)
    blocks = batch * down * across * splits
    waves = ceil_div(blocks, blocks_on(sms, high * wide))
    idle, rows = 1 - blocks / (waves * sms), mean_rows(tile, m, waves)

    rounding_rate = _TRANSPOSING_RATE if trimmed else _ROUNDING_RATE
    ending = _TILE_CYCLES + rows * cols * stored_itemsize / rounding_rate
    k_blocks = ceil_div(k * itemsize, K_BLOCK_BYTES * splits)
    between = ending * (_SHORT_K_COST if trimmed and k <= _SHORT_K else 1)
    busiest = waves * k_blocks * _k_block(tile, rows, m) + (waves - 1) * between
    # Idle SMs leave their power and their bandwidth to the others.
    busiest *= (1 - _IDLE_REFUND * idle) * (_HIGHEST_COST if tile.rows > 192 else 1)

    line_bytes = batch * k * itemsize / sms  # each SM's share
    from_l2 = (down * n / high / _WEIGHT_RATE + across * m / wide / _ROW_RATE) * line_bytes
    from_l2 *= _SPLIT_COST if splits > 1 else 1
    # Memory is fastest where the blocks are many, spread evenly, and read each weight together.
    from_memory = n * line_bytes / _MEMORY_RATE * (1 + _IDLE_MEMORY_COST * idle)
    from_memory *= (apart_cost if down > high else 1) * (_UNEVEN_COST if high * wide <= 2 else 1)

    cycles = _start(tile, idle) + _slowest(_SHARPNESS, busiest, from_l2, from_memory) + ending
    if splits > 1:  # rows go in pairs, 8 apart
        exchanged = (1 - 1 / splits) * min(2 * m, rows) * cols * 4
        cycles += _SPLIT_CYCLES * splits + exchanged / _EXCHANGE_RATE
    return cycles


def in_any_layout(work: Work, tile: Tile) -> float:
    """A large M that is a multiple of 64 is often a weight gradient's.

    Its `a` lies by columns, in lines of 64 rows, which trimmed tiles may cut.
    """
    misaligned = tile.down and work.m > 512 and work.m % 64 == 0 and work.m % (64 * tile.down)
    return estimate(work, tile) * (_MISALIGNED_COST if misaligned else 1)


def as_rows_arrive(work: Work, tile: Tile) -> float:
    """In an all-gather, tiles that share a weight start at different times, unless in a cluster."""
    return estimate(work, tile, _GATHERED_APART_COST)


def _start(tile: Tile, idle: float) -> float:
    """A block that must wait for an SM of the launch before can't set itself up beforehand."""
    usual, late = _LAUNCH_CYCLES, _LATE_SPLIT_CYCLES * (tile.splits > 1)
    if tile.down:
        usual += _TRIMMED_CYCLES
        late += _LATE_TRIMMED_CYCLES + _LATE_SHARING_CYCLES * math.log2(tile.launch_cluster)
    return usual + late * max(0, 1 - idle / _ROOMY)


def _k_block(tile: Tile, rows: float, m: int) -> float:
    multiplying = k_block_cycles(tile) * rows / tile.rows
    multiplying += _SWAPPED_CYCLES * tile.cols * bool(tile.down)
    multiplying *= _THIRD_COST if tile.warps(False) > 8 else 1  # of a third warpgroup
    loading = min(rows, m) * _ROW_CYCLES + tile.width * _WEIGHT_CYCLES
    narrow = (tile.rows if tile.down else tile.cols) == PANEL_SIDE  # a stage has two k-blocks
    return _slowest(_K_BLOCK_SHARPNESS, multiplying, loading, _HANDOVER_CYCLES / (1 + narrow))


def _slowest(sharpness: float, a: float, b: float, c: float) -> float:
    """The longest of the limits, and a little more where another comes close."""
    return float((a**sharpness + b**sharpness + c**sharpness) ** (1 / sharpness))
