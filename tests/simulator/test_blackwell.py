"""The Blackwell kernel with the local-store writer, and the check that it must pass on a GPU."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch

from distmm.kernels import self_check
from distmm.kernels.arch import sm100_tiles as tiles
from distmm.kernels.arch.sm100 import BLACKWELL

from .machine import Machine
from .workloads import PAIRED, SMALL, Product, check_matmul

LAYOUTS = list(itertools.product((False, True), repeat=2))

pytestmark = pytest.mark.parametrize("compiler", [BLACKWELL], ids=["sm_100a"], indirect=True)
every_tile = pytest.mark.parametrize("tile", tiles.TILES, ids=lambda t: t.name)


@every_tile
def test_each_operand_layout_with_ragged_edges(compiler, tile):
    product = Product(1, tile.rows * tile.cluster + 9, tile.cols + 24, 77, alpha=-2)
    for seed, layout in enumerate(LAYOUTS):
        check_matmul(compiler, product, tile, seed, by_columns=layout)


@every_tile
def test_the_accumulators_and_the_stages_are_used_again(compiler, tile):
    """One cluster takes five tiles, so each accumulator's barriers go through both phases."""
    product = Product(5, tile.rows * tile.cluster, tile.cols, 7 * 64 - 5, bias=True)
    check_matmul(compiler, product, tile, seed=1, sms=tile.cluster)


@every_tile
def test_random_shapes(compiler, tile):
    for seed in range(6):
        rng = random.Random(f"{tile} {seed}")
        sizes = (rng.randint(1, most) for most in (2, 3 * tile.rows, 2 * tile.cols + 20, 140))
        product = Product(*sizes, alpha=rng.choice((1, 0.5)), bias=rng.random() < 0.5)
        sms, layout = rng.randint(tile.cluster, 5), rng.choice(LAYOUTS)
        check_matmul(compiler, product, tile, seed, sms, layout, aligned=rng.random() < 0.7)


@pytest.mark.parametrize("tile", [SMALL, PAIRED])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 1, 264, 3), (1, 70, 1, 64), (2, 5, 8, 0)])
def test_degenerate_shapes(compiler, tile, sizes):
    for seed, layout in enumerate(LAYOUTS):
        check_matmul(compiler, Product(*sizes, bias=True), tile, seed, by_columns=layout)


@pytest.mark.parametrize(
    ("tile", "dtype", "out_dtype"),
    [
        (PAIRED, torch.float16, torch.bfloat16),
        (PAIRED, torch.float8_e4m3fn, torch.bfloat16),
        (SMALL, torch.float8_e4m3fn, torch.float32),
    ],
    ids=["fp16", "e4m3 on a pair", "e4m3 to float32"],
)
def test_other_dtypes(compiler, tile, dtype, out_dtype):
    """8-bit operands come with their scales."""
    for seed, (k, layout) in enumerate(zip((700, 77, 300, 0), LAYOUTS, strict=True)):
        sizes = (2, tile.rows * tile.cluster - 9, tile.cols + 24, k)
        product = Product(*sizes, dtype, out_dtype, alpha=-2, bias=seed % 2)
        check_matmul(compiler, product, tile, seed, tile.cluster, layout)


def check_itself(compiler, *cases):
    with Machine(compiler, 0, [2], eager=True) as machine:
        guard = lambda label: nullcontext()  # noqa: E731
        checker = self_check.Checker(BLACKWELL, machine.gpus[0], torch.device("cpu"), guard)
        for case in cases:
            checker.check(case)


def test_the_self_check_passes(compiler):
    """Each dtype on a pair, and bfloat16 on a lone block too."""
    cases = self_check.cases(BLACKWELL)
    assert {case.tile for case in cases} == set(tiles.TILES)
    check_itself(compiler, *(case for case in cases if case.tile in (PAIRED, SMALL)))


def test_the_self_check_finds_a_wrong_sum(compiler):
    compiler = compiler.patched("gemm/mainloop_sm100.cuh", r"stage > 0 \|\| ", "")
    with pytest.raises(self_check.KernelError, match=r"a by rows, b by rows: \d+ of \d+ differ"):
        check_itself(compiler, self_check.Case(torch.bfloat16, SMALL))


def test_the_self_check_finds_a_tile_that_sums_in_another_order(compiler):
    pattern = r"a\.at\(bytes, i % kKBlockSlices\),\s+b\.at\(bytes, i % kKBlockSlices\)"
    turned = "at(bytes, (i + Tile::rows / 64) % kKBlockSlices)"
    compiler = compiler.patched("gemm/mainloop_sm100.cuh", pattern, f"a.{turned}, b.{turned}")
    cases = (self_check.Case(torch.bfloat16, tile) for tile in (SMALL, SMALL._replace(rows=128)))
    with pytest.raises(self_check.KernelError, match="differ from another tile's"):
        check_itself(compiler, *cases)
