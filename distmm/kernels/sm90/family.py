"""Hopper's mainloop and tiles, and its registration."""

from collections.abc import Sequence

import torch

from distmm.kernels.call import MatmulCall
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.fused.family import Family, Tile
from distmm.kernels.fused.kernels import register_family
from distmm.kernels.sm90 import tiles
from distmm.splits import ceil_div


class Hopper(Family):
    name = "Hopper"
    arch = "sm_90a"
    header = "gemm/mainloop_sm90.cuh"
    dtypes = (torch.bfloat16, torch.float16)

    def mainloop(self, dtype: torch.dtype, tile: Tile) -> str:
        shape = f"TileShape<{tile.rows}, {tile.cols}, {tile.cluster}>"
        return f"MainloopSm90<{CPP_TYPES[dtype]}, {shape}>"

    def tiles(self, dtype: torch.dtype, sends: bool) -> Sequence[Tile]:
        return [tile for tile in tiles.TILES if sends or tile.cluster == 1]

    def choose(self, call: MatmulCall, stored: torch.dtype, sms: int, sends: bool) -> Tile:
        return tiles.choose(*call.shape, stored.itemsize, sms, sends)

    def least_cycles(self, call: MatmulCall, tile: Tile) -> int:
        return ceil_div(call.k, tiles.STEP) * tiles.step_cycles(tile)


HOPPER = Hopper()
KERNELS = register_family(HOPPER)
