"""A cost model that ranks whole and trimmed tiles together.

It was fitted to 16-bit products, without fixed clusters. sm90_tiles.py models the others.
"""

from distmm.kernels.arch.sm90_tiles import K_BLOCK_BYTES, Work, k_block_cycles
from distmm.kernels.arch.sm90_trimmed import blocks_on, mean_rows
from distmm.kernels.tile import Tile
from distmm.splits import ceil_div

# Fitted to times on an H100. Rates are in bytes a cycle for each SM.
_MEMORY_RATE = 15.1
_WEIGHT_RATE = 52.0
_ROW_RATE = 132.0
_ASKING_CYCLES = 0.533
_RECEIVING_CYCLES = 1.37
_HANDOVER_CYCLES = 116.0
_ROUNDING_RATE = 117.0
_TRANSPOSING_RATE = 17.1
_TILE_CYCLES = 740.0
_EXCHANGE_RATE = 8.14
_EXCHANGE_CYCLES = 41.9
_SHARING_CYCLES = 943.0
_LAUNCH_CYCLES = 2700.0
_IDLE_REFUND = 0.281
_K_BLOCK_SHARPNESS = 3.1
_SHARPNESS = 3.99
_NEIGHBOURS_GAIN = 1.09
_SPLIT_COST = 1.9
_TRIMMED_COST = 1.02
_MISALIGNED_COST = 1.05
_UNEVEN_COST = 1.04
_APART_COST = 1.13
_IDLE_MEMORY_COST = 0.258


def estimate(work: Work, tile: Tile) -> float:
    batch, m, n, k, itemsize, stored_itemsize, sms = work
    _, cols, _, splits, trimmed, (high, wide) = tile
    down, across = tile.grid(m, n)
    blocks = batch * down * across * splits
    waves = ceil_div(blocks, blocks_on(sms, high * wide))
    idle, rows = 1 - blocks / (waves * sms), mean_rows(tile, m, waves)

    rounding_rate = _TRANSPOSING_RATE if trimmed else _ROUNDING_RATE
    ending = _TILE_CYCLES + rows * cols * stored_itemsize / rounding_rate
    k_blocks = ceil_div(k * itemsize, K_BLOCK_BYTES * splits)
    busiest = waves * k_blocks * _k_block(tile, rows, m) + (waves - 1) * ending
    # Idle SMs leave their power and their bandwidth to the others.
    busiest *= (1 - _IDLE_REFUND * idle) * (_TRIMMED_COST if trimmed else 1)

    line_bytes = batch * k * itemsize / sms  # each SM's share
    # Neighbouring SMs that read the same weights share some of that, even without a cluster.
    readers = high if high > 1 or down % 2 or wide * splits > 1 else _NEIGHBOURS_GAIN
    from_l2 = (down * n / readers / _WEIGHT_RATE + across * m / wide / _ROW_RATE) * line_bytes
    from_l2 *= _SPLIT_COST if splits > 1 else 1
    # Memory is fastest where the blocks are many, spread evenly, and read each weight together.
    from_memory = n * line_bytes / _MEMORY_RATE * (1 + _IDLE_MEMORY_COST * idle)
    from_memory *= (_APART_COST if down > high else 1) * (_UNEVEN_COST if high * wide <= 2 else 1)

    cycles = _LAUNCH_CYCLES + _slowest(_SHARPNESS, busiest, from_l2, from_memory) + ending
    if splits > 1:  # rows go in pairs, 8 apart
        cycles += _EXCHANGE_CYCLES + (1 - 1 / splits) * min(2 * m, rows) * cols * 4 / _EXCHANGE_RATE
    return cycles + _SHARING_CYCLES * (high * wide > 1)


def in_any_layout(work: Work, tile: Tile) -> float:
    """A large M that is a multiple of 64 is often a weight gradient's.

    Its `a` lies by columns, in lines of 64 rows, which trimmed tiles may cut.
    """
    misaligned = tile.down and work.m > 512 and work.m % 64 == 0 and work.m % (64 * tile.down)
    return estimate(work, tile) * (_MISALIGNED_COST if misaligned else 1)


def _k_block(tile: Tile, rows: float, m: int) -> float:
    (high, wide), cols, loaded = tile.sharing, tile.cols, min(rows, m)
    multiplying = k_block_cycles(tile) * rows / tile.rows
    loading = (loaded / wide + cols / high) * _ASKING_CYCLES + (loaded + cols) * _RECEIVING_CYCLES
    return _slowest(_K_BLOCK_SHARPNESS, multiplying, loading, _HANDOVER_CYCLES)


def _slowest(sharpness: float, a: float, b: float, c: float) -> float:
    """The longest of the limits, and a little more where another comes close."""
    return float((a**sharpness + b**sharpness + c**sharpness) ** (1 / sharpness))
