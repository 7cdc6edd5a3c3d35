"""Hopper's mainloop and tiles, and its registration."""

from collections.abc import Sequence

import torch

from distmm.jit import driver
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch.register import register_architecture
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import AllGatherCall, AllReduceCall, MatmulCall
from distmm.kernels.exchange import CPP_TYPES
from distmm.kernels.tile import Tile
from distmm.splits import ceil_div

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

    def tiles(self, dtype: torch.dtype, sends: bool) -> Sequence[Tile]:
        built = tiles.TILES_8_BIT if dtype.itemsize == 1 else tiles.TILES
        return [tile for tile in built if sends or tile.cluster == 1]  # else it gains nothing

    def spares_registers(self, tile: Tile) -> bool:
        return tile.rows <= 128  # a third warpgroup leaves each thread 128 registers

    def _tiles_for(self, call: MatmulCall, sends: bool) -> Sequence[Tile]:
        needed = isinstance(call, AllGatherCall | AllReduceCall) or getattr(call, "norm", None)
        return [t for t in self.tiles(call.dtype, sends) if not needed or self.spares_registers(t)]

    def local_tiles(self, dtype: torch.dtype) -> Sequence[Tile]:
        if dtype.itemsize == 1:
            return [tiles.WIDEST_8_BIT, *self.tiles(dtype, False)]
        return [*self.tiles(dtype, False), *tiles.RELAYED]

    def choose(self, call: MatmulCall, stored: torch.dtype, sms: int, sends: bool) -> Tile:
        return tiles.choose(_work(call, stored, sms, _USUAL_K), self._tiles_for(call, sends), 1)

    def choose_split(self, call: MatmulCall, stored: torch.dtype, sms: int, sends: bool) -> Tile:
        limit, usual = _split_limit(call, sms), _work(call, stored, sms, _USUAL_K)
        kernel = tiles.choose(usual, self._tiles_for(call, sends), limit)._replace(splits=1)
        return tiles.choose(usual._replace(k=call.k), [kernel], limit)

    def choose_local(self, call: MatmulCall, sms: int) -> Tile:
        work = _work(call, call.out_dtype, sms, call.k)
        return tiles.choose(work, self.local_tiles(call.dtype), _split_limit(call, sms))

    def least_cycles(self, call: MatmulCall, tile: Tile) -> int:
        steps = ceil_div(call.k * call.dtype.itemsize, tiles.STEP_BYTES)
        return steps // tile.splits * tiles.step_cycles(tile)


def _work(call: MatmulCall, stored: torch.dtype, sms: int, k: int) -> tiles.Work:
    return tiles.Work(*call.shape, k, call.dtype.itemsize, stored.itemsize, sms)


def _split_limit(call: MatmulCall, sms: int) -> int:
    if call.batch_invariant:
        return 1
    # A green context may not offer clusters of more than two.
    return tiles.LARGEST_CLUSTER if sms == driver.gpu(call.device.index).sm_count else 2


HOPPER = Hopper()
KERNELS = register_architecture(HOPPER)
