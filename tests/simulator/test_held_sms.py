"""Launches with fewer places than blocks, because another kernel holds some SMs."""

import random

import pytest
import torch
from support.machine import FULL

from distmm.errors import PeerTimeoutError
from distmm.kernels.call import COLS, ROWS

from .collectives import AllGather, Collectives, Reduction
from .machine import Held
from .workloads import PAIRED, PORTABLE, SMALL, TRIMMED, Product, Scatter, check_matmul

SEEDS = range(40 if FULL else 4)
SPLIT = SMALL._replace(splits=2)
SCATTER = Scatter(Product(1, 200, 200, 130), ROWS)
CALLS = {
    "reduce-scatter": Reduction(SCATTER),
    "by columns": Reduction(Scatter(Product(3, 20, 130, 130), COLS)),
    "all-reduce": Reduction(SCATTER, steps=1),
    "in two steps": Reduction(SCATTER, steps=2),
    "a row a warp": Reduction(Scatter(Product(1, 70, 136, 130), ROWS), steps=2, norm="rms"),
    "a row a block": Reduction(Scatter(Product(1, 9, 2120, 8), ROWS), norm="rms", by_block=True),
    "all-gather": AllGather(Product(1, 330, 72, 200), (200, 130)),
    "keeping its rows": AllGather(Product(2, 130, 72, 400), (70, 60), keeps=True),
}


def held(rng, sms, cluster):
    """At least one cluster has room. Half the time the other kernel ends during the launch."""
    return Held(rng.randint(1, sms - cluster), rng.choice((0, 2 ** rng.randint(10, 20))))


def blocks_in_cluster(tile):
    return tile.cluster * tile.launch_cluster if tile else 1


def check_matmuls(compiler, tile, product):
    for seed in SEEDS:
        rng, cluster = random.Random(seed), blocks_in_cluster(tile)
        sms = cluster * rng.randint(2, 4)
        check_matmul(compiler, product, tile, seed, sms, held=held(rng, sms, cluster))


@pytest.mark.every_architecture
@pytest.mark.parametrize("tile", [SMALL, PAIRED], ids=lambda tile: tile.name)
def test_matmul(compiler, tile):
    check_matmuls(compiler, tile, Product(11, tile.rows * tile.cluster - 9, 40, 70, bias=True))


def test_blocks_that_share_a_tile(compiler):
    check_matmuls(compiler, SPLIT, Product(11, 30, 40, 200, bias=True))


def test_trimmed_tiles_that_share_an_operand(compiler):
    check_matmuls(compiler, TRIMMED._replace(sharing=(1, 2)), Product(11, 7, 100, 200, bias=True))


def test_scales_follow_their_tiles(compiler):
    check_matmuls(compiler, SMALL, Product(11, 60, 40, 130, torch.float8_e4m3fn))


def check_collective(compiler, kernel, call, seeds=SEEDS):
    """Each call finds the queues as the last one left them."""
    for seed in seeds:
        rng, cluster = random.Random(seed), blocks_in_cluster(kernel)
        sms = [cluster * rng.randint(2, 3) for _ in range(2)]
        with Collectives(compiler, seed, [kernel] * 2, sms) as group:
            for gpu in group.gpus:
                gpu.held = held(rng, gpu.sm_count, cluster)
            group.check(call, call)


@pytest.mark.every_architecture
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kernel", [SMALL, PORTABLE], ids=["fused", "portable"])
def test_every_collective(compiler, kernel, call):
    check_collective(compiler, kernel, CALLS[call], SEEDS[: len(SEEDS) // 2])


@pytest.mark.every_architecture
def test_a_collective_in_pairs(compiler):
    check_collective(compiler, PAIRED, Reduction(Scatter(Product(5, 140, 40, 8), ROWS)))


def test_an_all_gather_whose_trimmed_tiles_share_their_rows(compiler):
    check_collective(compiler, TRIMMED._replace(down=7, sharing=(1, 2)), CALLS["all-gather"])


@pytest.mark.parametrize("call", ["reduce-scatter", "all-gather"])
def test_a_collective_that_splits_k(compiler, call):
    check_collective(compiler, SPLIT, CALLS[call])


@pytest.mark.parametrize("call", ["in two steps", "a row a warp", "keeping its rows"])
@pytest.mark.parametrize("kernel", [SMALL, PORTABLE], ids=["fused", "portable"])
def test_a_fault_spoils_the_work_of_missing_blocks_too(compiler, kernel, call):
    with Collectives(compiler, 0, [kernel] * 2, [3, 3], timeout=0.01) as group:
        group.gpus[0].held = Held(2)
        group.reserve(CALLS[call])
        outputs = group.queue(CALLS[call], [0]) + group.queue(CALLS[call], [0])
        group.synchronize()
        with pytest.raises(PeerTimeoutError, match=r"^rank 1 didn't join"):
            group.links[0].synchronize()
        for output in outputs:
            output.check_is_nan()
