"""Blackwell's mainloop and tiles, and its registration."""

from collections.abc import Sequence

import torch

from distmm.kernels.arch import sm100_tiles as tiles
from distmm.kernels.arch.gate import GatedArchitecture
from distmm.kernels.arch.register import register_architecture
from distmm.kernels.call import GroupedCall, MatmulCall, typical_experts
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.tile import Tile
from distmm.splits import ceil_div


class Blackwell(GatedArchitecture):
    name = "Blackwell"
    arch = "sm_100a"
    header = "gemm/mainloop_sm100.cuh"
    dtypes = (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
    largest_bytes = tiles.LARGEST_BYTES

    def mainloop(self, dtype: torch.dtype, tile: Tile) -> str:
        return f"MainloopSm100<{CPP_TYPES[dtype]}, {self.tile_shape(tile)}>"

    def tiles(self, dtype: torch.dtype, use: str) -> Sequence[Tile]:
        return [x for x in tiles.TILES if x.cluster == 1 or not use.startswith("grouped")]

    def choose(self, call: MatmulCall, stored: torch.dtype, sms: int) -> Tile:
        offered = self.tiles(call.dtype, call.operation)
        offered = [x for x in offered if x in tiles.GATED_TILES or not call.gated]
        call = typical_experts(call) if isinstance(call, GroupedCall) else call
        return tiles.choose(*call.shape, stored.itemsize, sms, offered)

    def declines(self, call: MatmulCall) -> str | None:
        if call.block_scales:
            return "its sums stay in tensor memory, where block scales can't reach each 128 of K"
        return super().declines(call)

    def least_cycles(self, call: MatmulCall, tile: Tile) -> int:
        k_blocks = ceil_div(call.k * call.dtype.itemsize, tiles.K_BLOCK_BYTES)
        return k_blocks * tiles.k_block_cycles(tile)


BLACKWELL = Blackwell()
register_architecture(BLACKWELL)
