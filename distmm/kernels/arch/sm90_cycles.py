"""A cost model that ranks whole and trimmed tiles together.

It was fitted to 16-bit products, without fixed clusters. sm90_tiles.py models the others.
"""

from distmm.kernels.arch.sm90_tiles import K_BLOCK_BYTES, Work, k_block_cycles
from distmm.kernels.arch.sm90_trimmed import HEIGHTS, blocks_on
from distmm.kernels.tile import ROW_STEP, Tile
from distmm.splits import ceil_div

# Fitted to times on an H100. Rates are in bytes a cycle for each SM.
_MEMORY_RATE = 14.1
_LOAD_RATE = 71.9
_LINE_CYCLES = 0.0721
_ASKING_CYCLES = 1.6
_RECEIVING_CYCLES = 1.3
_LATENCY_CYCLES = 2180.0
_ROUNDING_RATE = 47.5
_TILE_CYCLES = 677.0
_STORE_RATE = 17.0
_EXCHANGE_RATE = 13.6
_EXCHANGE_CYCLES = 4080.0
_BLOCK_CYCLES = 348.0
_SHARING_CYCLES = 500.0
_IDLE_REFUND = 0.225
_SHARPNESS = 3.76
_LAUNCH_CYCLES = 2320.0
_TRIMMED_CYCLES = 500.0
_LONE_WARPGROUP_COST = 1.06
_TRIMMED_COST = 1.02
_MISALIGNED_COST = 1.21


def estimate(work: Work, tile: Tile) -> float:
    batch, m, n, k, itemsize, stored_itemsize, sms = work
    most_rows, cols, _, splits, trimmed, (high, wide) = tile
    steps, (down, across) = ceil_div(m, ROW_STEP), tile.grid(m, n)
    blocks, slots = batch * down * across * splits, blocks_on(sms, high * wide)
    waves = ceil_div(blocks, slots)
    # Tiles have two heights. The more waves, the nearer the busiest block comes to their mean.
    highest, mean = ceil_div(steps, down), steps / down
    rows = ROW_STEP * max(mean + (highest - mean) / waves, most_rows // ROW_STEP - HEIGHTS + 1)
    rows = rows if trimmed else most_rows
    lines, asked = min(rows, m) + cols, min(rows, m) / wide + cols / high
    multiplying = k_block_cycles(tile) * rows / most_rows
    # Only so many k-blocks can be on their way at once.
    k_block = _slowest(
        multiplying + lines * _LINE_CYCLES,
        max(asked * _ASKING_CYCLES, lines * _RECEIVING_CYCLES),
        _LATENCY_CYCLES / (200 * 1024 // ((int(rows) + cols) * K_BLOCK_BYTES)),
    )
    tile_bytes = rows * cols * stored_itemsize / splits
    one_tile = ceil_div(k * itemsize, K_BLOCK_BYTES * splits) * k_block
    one_tile += _TILE_CYCLES + tile_bytes / _ROUNDING_RATE
    # Idle SMs leave their power and their bandwidth to the others.
    one_tile *= 1 - _IDLE_REFUND * (1 - blocks / sms / waves)

    line_bytes = batch * k * itemsize / sms  # each SM's share
    from_l2 = (down * n / high + across * m / wide) * line_bytes / _LOAD_RATE
    from_memory = n * line_bytes / _MEMORY_RATE
    # A last wave of few tiles can't use all of memory's rate, so it is timed apart.
    before = (waves - 1) * slots / blocks
    cycles = _slowest(one_tile, (1 - before) * from_l2, (1 - before) * from_memory)
    if before:
        cycles += _slowest((waves - 1) * one_tile, before * from_l2, before * from_memory)
    cycles += _LAUNCH_CYCLES + tile_bytes / _STORE_RATE
    if splits > 1:
        sent = (splits - 1) * ceil_div(highest, splits) * ROW_STEP * cols * 4
        cycles += _EXCHANGE_CYCLES + splits * _BLOCK_CYCLES + sent / _EXCHANGE_RATE
    if not trimmed:
        return cycles * (_LONE_WARPGROUP_COST if rows == 64 else 1)
    cycles += _TRIMMED_CYCLES + _SHARING_CYCLES * (high * wide > 1)
    # Such an M is often a weight gradient's. Its `a` lies by columns, in lines of 64 rows.
    misaligned = m % 64 == 0 and m % (64 * down)
    return cycles * (_MISALIGNED_COST if misaligned else _TRIMMED_COST)


def _slowest(a: float, b: float, c: float = 0) -> float:
    """The longest of the limits, and a little more where another comes close."""
    return float((a**_SHARPNESS + b**_SHARPNESS + c**_SHARPNESS) ** (1 / _SHARPNESS))
