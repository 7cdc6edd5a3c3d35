"""Hopper's mainloop and tiles, and its registration."""

import math
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial

import torch

from distmm.jit import driver
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch import sm90_trimmed as trimmed
from distmm.kernels.arch.register import register_architecture
from distmm.kernels.arch.sm90_cycles import as_rows_arrive, estimate, in_any_layout
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import GroupedCall, MatmulCall, typical_experts
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.tile import Tile
from distmm.splits import ceil_div, round_up

# Stands in for a reduction's K, so that ranks that differ in K take one kernel.
_USUAL_K = 4096
# For each use, the most rows of a tile, the most blocks in its cluster, and whether it may split K.
_USES = {
    "matmul": (192, 1, True),  # a cluster gains nothing unless the writer sends
    "writer": (192, 1, False),  # in a split of K, some blocks give their writer no tile
    "grouped_matmul": (128, 1, False),
    "grouped_outer": (128, 1, False),
    "all_gather_matmul": (128, 1, True),  # a third warpgroup would leave too few registers
    "all_gather_writer": (128, 1, False),
    "matmul_reduce_scatter": (192, 2, True),
    "matmul_reduce_scatter_norm": (128, 2, True),
    "matmul_all_reduce": (128, 2, True),
    "matmul_all_reduce_norm": (128, 2, True),
}


class Hopper(Architecture):
    name = "Hopper"
    arch = "sm_90a"
    header = "gemm/trimmed_sm90.cuh"
    dtypes = (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
    largest_bytes = tiles.LARGEST_BYTES
    sends_packets = gathers_rows = True

    def mainloop(self, dtype: torch.dtype, tile: Tile) -> str:
        rows, cols, element = tile.rows, tile.cols, CPP_TYPES[dtype]
        if tile.down:
            shape = f"TileShape<{cols}, {rows}, 1, false, true>"
            return f"TrimmedMainloopSm90<{element}, {shape}, {tile.bands(self.traits.gated)}>"
        shape = self.tile_shape(tile, tiles.most_splits(tile) > 1)
        if not (scales := self.traits.block_scales):
            return f"MainloopSm90<{element}, {shape}>"
        run = math.gcd(cols // (1 + self.traits.gated), 64)
        scaling = f"BlockScales<{scales.cols}, {CPP_TYPES[scales.dtype]}, {run}>"
        return f"MainloopSm90<{element}, {shape}, {scaling}>"

    def tiles(self, dtype: torch.dtype, use: str) -> tuple[Tile, ...]:
        return _tiles(dtype.itemsize, use) + trimmed.offered(use) * (dtype.itemsize == 2)

    def choose(self, call: MatmulCall, stored: torch.dtype, sms: int) -> Tile:
        use = call.operation
        if call.writer:
            use = "all_gather_writer" if use == "all_gather_matmul" else "writer"
        if isinstance(call, GroupedCall):
            use, call = call.operation, typical_experts(call)
        limit = tiles.LARGEST_CLUSTER if _USES[use][2] else 1
        if limit > 2 and sms != driver.gpu(call.device.index).sm_count:
            limit = 2  # a green context may not offer larger clusters
        trims = not (call.keeps_input or call.accumulate) and bool(trimmed.offered(use))
        # Neighbouring M have the same grids and share one choice, which takes long to make.
        m = call.m if call.m <= 64 else round_up(call.m, 16 if call.m <= 1024 else 64)
        if use == "matmul" and m % 64 == 0 and m > call.m:
            m -= 1  # the choice of a trimmed tile asks whether M is a multiple of 64
        sizes = call.batch, m, call.n, call.k, call.dtype.itemsize, stored.itemsize, sms
        by_column = call.block_scales is not None and call.block_scales.cols == 1
        limits = 1 if call.batch_invariant else limit, limit * trims
        return _choose(use, *limits, sizes, call.gated, by_column, bool(call.writer))

    def least_cycles(self, call: MatmulCall, tile: Tile) -> int:
        k_blocks = ceil_div(call.k * call.dtype.itemsize, tiles.K_BLOCK_BYTES)
        each = tiles.k_block_cycles(tile) * tile.height(call.m) // tile.rows
        return k_blocks // tile.splits * each


@lru_cache(4096)
def _choose(
    use: str,
    split_limit: int,
    sharing_limit: int,  # zero where tiles can't be trimmed
    sizes: tuple[int, ...],
    gated: bool,
    by_column: bool,
    hooks: bool,
) -> Tile:
    work = tiles.Work(*sizes)
    offered = _tiles(work.itemsize, use)
    if by_column:  # a scale for each column takes more registers
        offered = tuple(tile for tile in offered if tile.cols <= 128)
    if hooks:  # a user's writer may have them
        offered = tuple(x for x in offered if x in _tiles(work.itemsize, "writer"))
    if use == "grouped_matmul":
        offered = _for_experts(work, offered)
    elif use in ("matmul", "all_gather_matmul"):
        if work.itemsize == work.stored_itemsize == 2:
            found = list(tiles.candidates(work, offered, split_limit))
            if use == "matmul" or work.m > 64:
                found += trimmed.candidates(work, sharing_limit, trimmed.offered(use, gated))
            cost = partial(in_any_layout if use == "matmul" else as_rows_arrive, work)
            cut = trimmed.cut_to_fit(work, sharing_limit) if use == "matmul" and not gated else ()
            return _cheapest(cost, found, cut)
    elif use != "grouped_outer":
        offered = (tiles.choose(work._replace(k=_USUAL_K), offered, split_limit).compiled,)
        if work.itemsize == 2:
            return min(tiles.candidates(work, offered, split_limit), key=partial(estimate, work))
    return tiles.choose(work, offered, split_limit)


def _cheapest(cost: Callable[[Tile], float], uncut: list[Tile], cut: Iterable[Tile]) -> Tile:
    """A kernel serves both layouts of a weight, so a cut must gain more than the other loses."""
    costs = {tile: cost(tile) for tile in uncut}
    best = min(costs, key=costs.__getitem__)
    for cycles, tile in sorted((cost(tile), tile) for tile in cut):
        if cycles >= costs[best]:
            break
        others = (other for other in costs if other.compiled == tile.compiled)
        other = min(others, key=costs.__getitem__, default=None)
        if other and cycles * costs[other] < costs[best] ** 2:
            return tile._replace(uncut=other)
    return best


def _for_experts(work: tiles.Work, offered: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """Their rows are uneven, so a narrow tile seldom gains the whole wave that the model sees."""
    # A warpgroup with no rows costs little.
    offered = tuple(tile for tile in offered if (tile.rows > 64) == (work.m > 64))
    widest = tiles.WIDEST_8_BIT
    suits = work.itemsize == 1 and widest in tiles.candidates(work, offered, 1)
    if suits and work.n >= 4 * widest.cols and widest.units(*work[:3]) >= work.sms:
        return (widest,)
    if work.batch * ceil_div(work.n, 128) >= 2 * work.sms:
        return tuple(tile for tile in offered if tile.cols >= 128)
    return offered


@cache
def _tiles(itemsize: int, use: str) -> tuple[Tile, ...]:
    (rows, cluster, _), every = _USES[use], tiles.TILES_8_BIT if itemsize == 1 else tiles.TILES
    built = [tile for tile in every if tile.rows <= rows and tile.cluster <= cluster]
    if use in ("matmul", "grouped_matmul") and itemsize == 1:  # the local store has no barrier
        built.insert(0, tiles.WIDEST_8_BIT)
    return tuple(built)


HOPPER = Hopper()
register_architecture(HOPPER)
