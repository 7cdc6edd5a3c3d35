"""The all-reduce, the norms and the all-gather, under the ISA's ordering rules."""

import pytest
import torch

from distmm.errors import MismatchError, PeerTimeoutError
from distmm.kernels import pacing
from distmm.kernels.call import BATCH, ROWS
from distmm.splits import chunk_counts

from .collectives import AllGather, Collectives, Reduction
from .workloads import PAIRED, PORTABLE, SMALL, Product, Scatter, expect

pytestmark = pytest.mark.every_architecture
kernels = pytest.mark.parametrize("kernel", [SMALL, PORTABLE], ids=["fused", "portable"])
sizes = pytest.mark.parametrize(("ranks", "seeds"), [(1, 2), (2, 5), (3, 3), (8, 1)])

RAGGED = Scatter(Product(1, 75, 136, 8, bias=True), ROWS, average=True)
BATCHES = Scatter(Product(4, 3, 72, 8), BATCH)


def group_of(compiler, seed, kernel, ranks, timeout=600):
    sms = [2 if kernel is PAIRED else 1 + (rank + seed) % 2 for rank in range(ranks)]
    return Collectives(compiler, seed, [kernel] * ranks, sms, timeout)


@kernels
@sizes
def test_all_reduce(compiler, kernel, ranks, seeds):
    calls = [Reduction(RAGGED, steps=2), Reduction(BATCHES, steps=1), Reduction(BATCHES, steps=2)]
    for seed in range(seeds):
        with group_of(compiler, seed, kernel, ranks) as group:
            group.check(*calls)


@kernels
@sizes
def test_norms(compiler, kernel, ranks, seeds):
    tall = Scatter(Product(1, 70 if ranks < 8 else 11, 72, 8, bias=True), ROWS)
    wide = Scatter(Product(2, 2, 2120 if ranks < 3 else 264, 8), ROWS, average=True)
    for seed in range(seeds):
        one, other = ("rms", "layer") if seed % 2 else ("layer", "rms")
        with group_of(compiler, seed, kernel, ranks) as group:
            group.check(
                Reduction(tall, norm=one),
                Reduction(wide, steps=seed % 3, norm=other, by_block=seed < 3),
                Reduction(tall, steps=2, norm=other),
                Reduction(BATCHES, steps=2, norm=one, by_block=True),
            )


@kernels
@sizes
def test_all_gather(compiler, kernel, ranks, seeds):
    ragged = Product(2, 75, 72, 136, bias=True)
    whole_tiles = Product(1, 128 * ranks, 8, 40)
    calls = [
        AllGather(ragged, chunk_counts(75, ranks)),
        AllGather(whole_tiles, (128,) * ranks),
        AllGather(ragged, (0,) * (ranks - 1) + (75,), keeps=True),
        AllGather(whole_tiles, (128,) * ranks, keeps=True),
    ]
    for seed in range(seeds):
        with group_of(compiler, seed, kernel, ranks) as group:
            group.check(*calls)


CALLS = {
    "all-reduce": Reduction(RAGGED, steps=2),
    "norm by warps": Reduction(RAGGED, norm="rms"),
    "norm by blocks": Reduction(BATCHES, steps=2, norm="layer", by_block=True),
    "all-gather": AllGather(Product(1, 384, 72, 16), (128,) * 3, keeps=True),
}


def test_operations_follow_each_other_while_one_rank_lags(compiler):
    for seed in range(3):
        with group_of(compiler, seed, SMALL, 3) as group:
            group.gpus[seed].delay_ns = 10_000_000
            group.check(*CALLS.values(), *reversed(CALLS.values()))


@pytest.mark.parametrize("move_cycles", [400, 1000])
def test_all_gather_in_paced_passes(compiler, monkeypatch, move_cycles):
    """Slower senders get wider passes, and more of the first one is urgent."""
    for name, cycles in (("MOVE", move_cycles), ("STORE", 1), ("LANDING", 1)):
        monkeypatch.setattr(pacing, f"{name}_CYCLES", cycles)
    with Collectives(compiler, move_cycles, [SMALL] * 4, [1] * 4) as group:
        group.check(AllGather(Product(1, 1024, 8, 200), (256,) * 4))


def test_all_gather_in_clusters(compiler):
    with group_of(compiler, 0, PAIRED, 2) as group:
        group.check(AllGather(Product(1, 300, 72, 16), (140, 160)))


@kernels
@pytest.mark.parametrize("name", CALLS)
def test_a_missing_rank_is_named_and_all_is_nan(compiler, kernel, name):
    with group_of(compiler, 0, kernel, 3, timeout=0.1) as group:
        group.check(CALLS[name])
        outputs = group.queue(CALLS[name], [0, 2]) + group.queue(CALLS[name], [0, 2])
        expect(group, (0, 2), outputs, PeerTimeoutError, r"^rank 1 didn't join")


def test_a_gather_beside_a_reduction_is_a_mismatch(compiler):
    gather, reduction = CALLS["all-gather"], CALLS["all-reduce"]
    with group_of(compiler, 0, SMALL, 3) as group:
        group.reserve(gather, reduction)
        for view in group.pool.workspaces[-1].views:
            group.allow_races(view)
        outputs = group.queue(gather, [0, 2]) + group.queue(reduction, [1])
        expect(group, range(3), outputs, MismatchError, None)


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_norms_in_float64(compiler, norm, by_block):
    """Its statistics are too large for the block reducer to shuffle them unasked."""
    product = Product(1, 5, 72, 8, torch.float64, torch.float64)
    scatter = Scatter(product, ROWS, wire_dtype=torch.float64)
    with group_of(compiler, 0, PORTABLE, 2) as group:
        group.check(Reduction(scatter, norm=norm, by_block=by_block))
