"""TileWalk over each order visits every tile once, and every cell goes to its owners."""

import random
from ctypes import c_uint64

import pytest
import torch

from distmm.jit.build import Build, Struct
from distmm.kernels.arch.sm90_tiles import Tile
from distmm.kernels.exchange import BandOrder, Coord, Exchange, ExchangeBinding
from distmm.kernels.gemm import Shape
from distmm.kernels.scatter import OwnerOrder
from distmm.kernels.slots import CELL_BYTES, CELL_ROWS
from distmm.splits import ceil_div

from .workloads import PAIRED, SMALL, Product, Ranks, Scatter

CELL = (1, CELL_ROWS, CELL_BYTES // 2)


class WalkLog(Struct):
    cpp = "WalkLog"
    _fields_ = (
        ("tiles", c_uint64),
        ("cells", c_uint64),
        ("indices", c_uint64),
        ("tile_grid", Coord),
        ("cell_grid", Coord),
    )


def owned_cells(call, cell_grid):
    """[owner, batch, down, across]: whether the cell holds an element of the owner's shard."""
    owned = torch.zeros(len(call.counts), *cell_grid, dtype=torch.int64)
    for owner, (start, count) in enumerate(zip(call.starts, call.counts, strict=True)):
        touched = (torch.arange(start, start + count) // CELL[call.axis]).unique()
        owned[owner].index_fill_(call.axis, touched, 1)
    return owned


@pytest.mark.parametrize("order_type", [BandOrder, OwnerOrder])
@pytest.mark.parametrize(("tile", "ranks"), [(SMALL, 8), (Tile(64, 128, 1), 1), (PAIRED, 3)])
def test_each_tile_once_and_each_cell_to_its_owners(compiler, order_type, tile, ranks):
    build = Build(
        name="walk",
        includes=("kernels/walk.cuh",),
        entry=f"walk_kernel<TileShape<{tile.rows}, {tile.cols}, {tile.cluster}>, {ranks}>",
        parameters=(order_type, Shape, Exchange, WalkLog),
        threads="kWarpSize",
    )
    for seed in range(40):
        rng = random.Random(f"{tile} {order_type.cpp} {seed}")
        most = (4, 6 * tile.rows * tile.cluster, 4 * tile.cols)
        shape, axis = [rng.randint(1, side) for side in most], rng.randrange(3)
        cuts = sorted(rng.randint(0, shape[axis]) for _ in range(ranks - 1))
        counts = tuple(b - a for a, b in zip([0, *cuts], [*cuts, shape[axis]], strict=True))
        blocks = rng.randint(1, 40) * tile.cluster
        order = BandOrder(rng.randint(1, 8))
        if order_type is OwnerOrder:
            order = OwnerOrder(order, axis, ranks, rng.randint(0, shape[0]))

        down, across = tile.grid(*shape[1:])
        tile_grid = (shape[0], down * tile.cluster, across)
        cell_grid = tuple(map(ceil_div, shape, CELL))
        tiles = torch.zeros(tile_grid, dtype=torch.int64)
        cells, indices = torch.zeros(2, ranks, *cell_grid, dtype=torch.int64)
        with Ranks(compiler, seed, [tile] * ranks, [blocks] * ranks) as group:
            call = group.call(Scatter(Product(*shape, k=1), axis, counts), rank=0)
            binding = ExchangeBinding(group.kernel(call).specify(call), Exchange())
            binding.reserve()
            addresses = (tensor.data_ptr() for tensor in (tiles, cells, indices))
            log = WalkLog(*addresses, Coord(*tile_grid), Coord(*cell_grid))
            group.run(build, blocks, order, Shape(*shape, 1), binding.exchange, log)

            assert tiles.eq(1).all()
            assert torch.equal(cells, owned_cells(call, cell_grid))
            for owner, box in enumerate(binding.layout.boxes):
                assert sorted(indices[owner][cells[owner] == 1].tolist()) == list(range(box.cells))
