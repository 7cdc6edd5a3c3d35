"""The reduce-scatter writer and the portable scatter kernel, when every rank plays its part."""

import random

import pytest
import torch

from distmm.kernels.arch.sm90_tiles import Tile
from distmm.kernels.call import BATCH, COLS, ROWS

from .workloads import PAIRED, PORTABLE, SMALL, Product, Ranks, Scatter

pytestmark = pytest.mark.every_architecture
both_kernels = pytest.mark.parametrize("kernel", [SMALL, PORTABLE], ids=["fused", "portable"])


def random_scatter(rng, ranks, axis):
    """Shards that straddle cells and 16-byte units, are whole cells, or are empty."""
    shape = [rng.randint(1, 2), rng.randint(1, 100), rng.randint(1, 100)]
    sizes = (0, 1, 1, 2) if axis == BATCH else (0, 1, 5, 8, 23, 64, 70)[: 5 + 2 * (ranks < 8)]
    counts = [rng.choice(sizes) for _ in range(ranks)]
    counts[rng.randrange(ranks)] += 1 if axis == BATCH else rng.choice((3, 64))
    shape[axis] = sum(counts)
    product = Product(*shape, k=0, alpha=rng.choice((1, -3)), bias=rng.random() < 0.5)
    return Scatter(
        product,
        axis,
        tuple(counts) if rng.random() < 0.7 else (),
        average=ranks != 3 and rng.random() < 0.3,
        ks=tuple(rng.choice((0, 9, 64, 70)) for _ in range(ranks)),
    )


@both_kernels
@pytest.mark.parametrize("axis", [BATCH, ROWS, COLS], ids=["batch", "rows", "cols"])
@pytest.mark.parametrize(("ranks", "seeds"), [(1, 6), (2, 20), (3, 16), (8, 5)])
def test_random_calls_on_uneven_grids(compiler, kernel, axis, ranks, seeds):
    for seed in range(100 * axis, 100 * axis + seeds):
        rng = random.Random(f"{ranks} {seed}")
        sms = [rng.randint(1, 2 if ranks == 8 else 3) for _ in range(ranks)]
        with Ranks(compiler, seed, [kernel] * ranks, sms) as group:
            group.check(random_scatter(rng, ranks, axis))


@both_kernels
@pytest.mark.parametrize(("ranks", "seeds"), [(2, 8), (3, 6), (8, 2)])
def test_calls_in_a_row_with_one_rank_held_back(compiler, kernel, ranks, seeds):
    for seed in range(seeds):
        rng = random.Random(f"{ranks} {seed}")
        scatters = [random_scatter(rng, ranks, rng.randrange(3)) for _ in range(4)]
        with Ranks(compiler, seed, [kernel] * ranks, [1 + seed % 2] * ranks) as group:
            group.reserve(*scatters)
            outputs = []
            for scatter in scatters:
                rng.choice(group.gpus).delay_ns = 100_000
                outputs += group.queue(scatter)
                if rng.random() < 0.3:
                    for link in group.links:
                        link.barrier("an empty call")
            group.synchronize()
            for output in outputs:
                output.check()


@both_kernels
def test_a_rank_that_owns_nothing_cannot_run_ahead(compiler, kernel):
    """It waits for no flag, so only the barrier keeps it out of slots that are still in use."""
    scatter = Scatter(Product(1, 70, 70, 8), ROWS, counts=(0, 70))
    for seed in range(4):
        with Ranks(compiler, seed, [kernel] * 2, [1, 1]) as group:
            group.gpus[1].delay_ns = 10_000_000
            group.check(*[scatter] * 4)


@both_kernels
def test_the_workspace_grows_between_calls(compiler, kernel):
    with Ranks(compiler, 0, [kernel] * 2, [2, 1]) as group:
        outputs = []
        for m in (8, 100, 20, 200):
            outputs += group.queue(Scatter(Product(1, m, 70, 8), ROWS))
        group.synchronize()
        assert group.pool.workspaces[-1].generation == 3
        for output in outputs:
            output.check()


@pytest.mark.parametrize("axis", [BATCH, ROWS, COLS], ids=["batch", "rows", "cols"])
@pytest.mark.parametrize(
    "kernels",
    [
        (PAIRED, Tile(128, 128, 1), SMALL),
        (Tile(128, 256, 1), Tile(64, 128, 1), Tile(128, 64, 1)),
        (PORTABLE, PAIRED, SMALL),
    ],
    ids=["paired", "unpaired", "portable"],
)
def test_ranks_with_different_tiles(compiler, kernels, axis):
    scatter = Scatter(Product(2, 270, 300, 70, bias=True), axis)
    for seed in range(2):
        with Ranks(compiler, 10 * axis + seed, kernels, [2, 4, 3]) as group:
            group.check(*[scatter] * (1 + seed))


def test_8_bit_operands_with_their_scales(compiler):
    product = Product(2, 270, 140, 200, torch.float8_e4m3fn, bias=True)
    for axis in (BATCH, ROWS, COLS):
        with Ranks(compiler, axis, [Tile(128, 128, 2), SMALL], [2, 3]) as group:
            group.check(Scatter(product, axis))


def test_ranks_that_split_k_differently(compiler):
    if compiler.architecture.arch != "sm_90a":
        pytest.skip("only Hopper splits K")
    kernels = [SMALL._replace(splits=splits) for splits in (3, 1, 2)]
    scatter = Scatter(Product(1, 70, 200, 0, bias=True), ROWS, ks=(500, 8, 200))
    for seed in range(3):
        with Ranks(compiler, seed, kernels, [7, 2, 2]) as group:
            group.check(scatter, scatter)


def test_eight_ranks_with_the_largest_tile(compiler):
    with Ranks(compiler, 0, [PAIRED] * 8, [2] * 8) as group:
        group.check(Scatter(Product(1, 8 * 64, 256, 64), ROWS))
        group.check(Scatter(Product(1, 130, 300, 64, bias=True), COLS))


@pytest.mark.parametrize(
    ("kernel", "dtype", "wire", "out"),
    [
        (Tile(128, 128, 1), torch.float16, torch.float32, torch.float16),
        (SMALL, torch.float16, torch.float16, torch.float32),
        (PORTABLE, torch.float32, torch.float32, torch.bfloat16),
        (PORTABLE, torch.float64, torch.float64, torch.float64),
    ],
    ids=["wide wire", "wide result", "portable float32", "portable float64"],
)
def test_other_dtypes(compiler, kernel, dtype, wire, out):
    product = Product(2, 131, 139, 40, dtype, out, alpha=37, bias=True)
    for axis in (BATCH, ROWS, COLS):
        with Ranks(compiler, axis, [kernel] * 2, [2, 1]) as group:
            group.check(Scatter(product, axis, average=True, wire_dtype=wire))
