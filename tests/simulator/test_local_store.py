"""The Hopper kernel with the local-store writer."""

import itertools
import operator
import random

import pytest
import torch
from support.machine import FULL

from distmm.kernels.arch import sm90_tiles as tiles
from distmm.kernels.arch import sm90_trimmed as trimmed
from distmm.kernels.arch.sm90 import HOPPER

from .workloads import PAIRED, SMALL, TRIMMED, Product, check_matmul

LAYOUTS = list(itertools.product((False, True), repeat=2))
name = operator.attrgetter("name")
every_tile = pytest.mark.parametrize("tile", tiles.TILES, ids=name)


@every_tile
def test_each_operand_layout_with_ragged_edges(compiler, tile):
    product = Product(1, tile.rows * tile.cluster + 9, tile.cols + 24, 77, alpha=-2)
    for seed, layout in enumerate(LAYOUTS):
        check_matmul(compiler, product, tile, seed, by_columns=layout)


@every_tile
@pytest.mark.parametrize("steps", [7, 17])
def test_the_rings_wrap_within_and_between_tiles(compiler, tile, steps):
    """One cluster takes three tiles. Short and long K get different depths; 17 passes any."""
    product = Product(3, tile.rows * tile.cluster, tile.cols, steps * 64 - 5, bias=True)
    check_matmul(compiler, product, tile, seed=1, sms=tile.cluster)


@every_tile
def test_random_shapes(compiler, tile):
    for seed in range(8):
        rng = random.Random(f"{tile} {seed}")
        sizes = (rng.randint(1, most) for most in (2, 2 * tile.rows + 20, 2 * tile.cols + 20, 140))
        product = Product(*sizes, alpha=rng.choice((1, 0.5)), bias=rng.random() < 0.5)
        sms, layout = rng.randint(tile.cluster, 5), rng.choice(LAYOUTS)
        check_matmul(compiler, product, tile, seed, sms, layout, aligned=rng.random() < 0.7)


@pytest.mark.parametrize("tile", [SMALL, PAIRED, TRIMMED])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 1, 264, 3), (1, 70, 1, 64), (2, 5, 8, 0)])
def test_degenerate_shapes(compiler, tile, sizes):
    for seed, layout in enumerate(LAYOUTS):
        check_matmul(compiler, Product(*sizes, bias=True), tile, seed, by_columns=layout)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)]
)
def test_other_dtypes(compiler, dtype, out_dtype):
    tile = tiles.Tile(128, 512 // out_dtype.itemsize, 1)
    product = Product(2, 140, 280, 100, dtype, out_dtype, alpha=37, bias=True)
    for seed, layout in enumerate(LAYOUTS):
        check_matmul(compiler, product, tile, seed, by_columns=layout)


@pytest.mark.parametrize("tile", [t for t in tiles.TILES if tiles.most_splits(t) > 1], ids=name)
def test_blocks_that_split_k(compiler, tile):
    """One cluster takes all the tiles, then two do. The blocks' shares of K are uneven."""
    for splits, clusters, m in ((2, 1, tile.rows + 19), (tiles.most_splits(tile), 2, 3)):
        product = Product(2, m, tile.cols + 8, (splits + 1) * 128 - 70, bias=True)
        split = tile._replace(splits=splits)
        check_matmul(compiler, product, split, splits, splits * clusters + 1, LAYOUTS[splits % 4])


@pytest.mark.parametrize("tile", HOPPER.tiles(torch.float8_e4m3fn, "matmul"), ids=name)
def test_8_bit_operands_with_their_scales(compiler, tile):
    """A cluster takes enough tiles to go round the rings of operands and of scales."""
    for seed, (k, layout) in enumerate(zip((700, 77, 300, 0), LAYOUTS, strict=True)):
        sizes = (2, tile.rows * tile.cluster - 9, tile.cols + 24, k)
        product = Product(*sizes, torch.float8_e4m3fn, alpha=-2, bias=seed % 2)
        split = tile._replace(splits=min(tiles.most_splits(tile), 2 if k == 300 else 1))
        check_matmul(compiler, product, split, seed, tile.cluster * split.splits, layout)


@pytest.mark.parametrize("tile", trimmed.TILES[1 :: 1 if FULL else 3], ids=name)
def test_trimmed_tiles(compiler, tile):
    """Each layout, at random heights. Blocks take several tiles."""
    rng = random.Random(tile.name)
    for seed, layout in enumerate(LAYOUTS * 2):
        down = rng.randint(1, 3)
        m = rng.randint(max(1, down * (tile.rows - 70)), down * tile.rows)
        sizes = rng.randint(1, 2), m, rng.randint(1, 2 * tile.cols), rng.randint(260, 400)
        product = Product(*sizes, alpha=-2, bias=rng.random() < 0.5)
        check_matmul(compiler, product, tile._replace(down=down), seed, 2, layout, aligned=seed > 0)


@pytest.mark.parametrize("sharing", trimmed.SHARINGS[1:], ids=str)
def test_trimmed_tiles_that_share_their_operands(compiler, sharing):
    """A cluster goes round its ring, and its last tiles overhang both edges."""
    high, wide = sharing
    for seed, layout in enumerate(LAYOUTS):
        down, across = high * (1 + seed % 2), wide * (2 - seed % 2)
        product = Product(1, 24 * down - 13, 64 * across - 24, 900, bias=True)
        tile = TRIMMED._replace(down=down, sharing=sharing)
        check_matmul(compiler, product, tile, seed, high * wide, layout)


@pytest.mark.parametrize("tile", [TRIMMED, trimmed.TILES[1]], ids=name)
def test_tiles_that_are_cut_narrow(compiler, tile):
    """The product ends anywhere in its last tile. A tile that stored too much would race."""
    rng = random.Random(tile.name)
    for seed, cut in enumerate(range(8, 64, 8)):
        narrow = tile._replace(down=2, sharing=trimmed.SHARINGS[seed % 4], cut=cut)
        n = 3 * narrow.width + rng.choice([rng.randint(1, narrow.width), narrow.width])
        product = Product(1 + seed % 2, 2 * tile.rows - 37, n, 200, bias=True)
        check_matmul(compiler, product, narrow, seed, 4, LAYOUTS[-seed % 4])


@pytest.mark.parametrize(("m", "n"), [(7, 256), (40, 100), (150, 130)])
def test_a_cluster_shrinks_until_it_divides_the_tiles(compiler, m, n):
    tile = TRIMMED._replace(down=2, sharing=(2, 4))
    check_matmul(compiler, Product(2, m, n, 200, bias=True), tile, m, 8)
