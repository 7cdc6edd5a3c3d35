"""Hopper's mainloop and tiles, and its registration."""

from functools import cache

import torch

from distmm.jit import driver
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch.register import register_architecture
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import MatmulCall
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.tile import Tile
from distmm.splits import ceil_div, round_up

# Stands in for a collective's K, so that ranks that differ in K take one kernel.
_USUAL_K = 4096


class Hopper(Architecture):
    name = "Hopper"
    arch = "sm_90a"
    header = "gemm/mainloop_sm90.cuh"
    dtypes = (torch.bfloat16, torch.float16, torch.float8_e4m3fn)

    def mainloop(self, dtype: torch.dtype, tile: Tile) -> str:
        splits_k = str(tiles.most_splits(tile) > 1).lower()
        shape = f"TileShape<{tile.rows}, {tile.cols}, {tile.cluster}, {splits_k}>"
        return f"MainloopSm90<{CPP_TYPES[dtype]}, {shape}>"

    def tiles(self, dtype: torch.dtype, use: str) -> tuple[Tile, ...]:
        return _tiles(dtype.itemsize, use)

    def choose(self, call: MatmulCall, stored: torch.dtype, sms: int) -> Tile:
        use = "writer" if call.writer else call.operation
        offered, limit = self.tiles(call.dtype, use), tiles.LARGEST_CLUSTER
        if call.batch_invariant or use in ("writer", "all_gather_matmul"):
            limit = 1  # in a split of K, some blocks give their writer no tile
        elif sms != driver.gpu(call.device.index).sm_count:
            limit = 2  # a green context may not offer larger clusters
        # Neighbouring M have the same grids and share one choice, which takes long to make.
        m = call.m if call.m <= 64 else round_up(call.m, 16 if call.m <= 1024 else 64)
        sides, sizes = (call.batch, m, call.n), (call.dtype.itemsize, stored.itemsize, sms)
        if use != "matmul":
            offered = (tiles.choose(tiles.Work(*sides, _USUAL_K, *sizes), offered, limit).compiled,)
        return tiles.choose(tiles.Work(*sides, call.k, *sizes), offered, limit)

    def least_cycles(self, call: MatmulCall, tile: Tile) -> int:
        k_blocks = ceil_div(call.k * call.dtype.itemsize, tiles.K_BLOCK_BYTES)
        return k_blocks // tile.splits * tiles.k_block_cycles(tile)


@cache
def _tiles(itemsize: int, use: str) -> tuple[Tile, ...]:
    built = list(tiles.TILES_8_BIT if itemsize == 1 else tiles.TILES)
    if "reduce" not in use:  # a cluster gains nothing unless the writer sends
        built = [tile for tile in built if tile.cluster == 1]
    if "all_" in use or "norm" in use:  # a third warpgroup would leave them too few registers
        built = [tile for tile in built if tile.rows <= 128]
    if use == "matmul":  # the local store has no barrier hooks
        built = [tiles.WIDEST_8_BIT, *built] if itemsize == 1 else [*built, *tiles.RELAYED]
    return tuple(built)


HOPPER = Hopper()
register_architecture(HOPPER)
