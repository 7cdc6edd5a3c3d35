"""Hopper's mainloop and tiles, and its registration."""

from functools import cache

import torch

from distmm.jit import driver
from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch.register import register_architecture
from distmm.kernels.architecture import Architecture
from distmm.kernels.call import AllGatherCall, AllReduceCall, MatmulCall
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

    def tiles(self, dtype: torch.dtype, sends: bool) -> tuple[Tile, ...]:
        return _tiles(dtype.itemsize, sends, False)

    def spares_registers(self, tile: Tile) -> bool:
        return tile in _tiles(2, True, True)

    def local_tiles(self, dtype: torch.dtype) -> tuple[Tile, ...]:
        plain = self.tiles(dtype, False)
        return (tiles.WIDEST_8_BIT, *plain) if dtype.itemsize == 1 else (*plain, *tiles.RELAYED)

    def choose(self, call: MatmulCall, stored: torch.dtype, sms: int, sends: bool) -> Tile:
        return tiles.choose(_work(call, stored, sms, _USUAL_K), _tiles_for(call, sends), 1)

    def choose_split(self, call: MatmulCall, stored: torch.dtype, sms: int, sends: bool) -> Tile:
        limit, usual = _split_limit(call, sms), _work(call, stored, sms, _USUAL_K)
        kernel = tiles.choose(usual, _tiles_for(call, sends), limit).compiled
        return tiles.choose(_work(call, stored, sms, call.k), (kernel,), limit)

    def choose_local(self, call: MatmulCall, sms: int) -> Tile:
        work = _work(call, call.out_dtype, sms, call.k)
        return tiles.choose(work, self.local_tiles(call.dtype), _split_limit(call, sms))

    def least_cycles(self, call: MatmulCall, tile: Tile) -> int:
        steps = ceil_div(call.k * call.dtype.itemsize, tiles.STEP_BYTES)
        return steps // tile.splits * tiles.step_cycles(tile)


@cache
def _tiles(itemsize: int, sends: bool, spare_registers: bool) -> tuple[Tile, ...]:
    """A cluster gains nothing unless it sends. A third warpgroup leaves a thread 128 registers."""
    built = tiles.TILES_8_BIT if itemsize == 1 else tiles.TILES
    built = tuple(tile for tile in built if sends or tile.cluster == 1)
    return tuple(tile for tile in built if not spare_registers or tile.rows <= 128)


def _tiles_for(call: MatmulCall, sends: bool) -> tuple[Tile, ...]:
    needed = isinstance(call, (AllGatherCall, AllReduceCall)) or getattr(call, "norm", None)
    return _tiles(call.dtype.itemsize, sends, bool(needed))


def _work(call: MatmulCall, stored: torch.dtype, sms: int, k: int) -> tiles.Work:
    # Neighbouring M have the same grids and share one choice, which takes long to make.
    m = call.m if call.m <= 64 else round_up(call.m, 16 if call.m <= 1024 else 64)
    return tiles.Work(call.batch, m, call.n, k, call.dtype.itemsize, stored.itemsize, sms)


def _split_limit(call: MatmulCall, sms: int) -> int:
    if call.batch_invariant:
        return 1
    # A green context may not offer clusters of more than two.
    return tiles.LARGEST_CLUSTER if sms == driver.gpu(call.device.index).sm_count else 2


HOPPER = Hopper()
KERNELS = register_architecture(HOPPER)
