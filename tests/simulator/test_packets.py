"""Reductions in packets, under the ISA's ordering rules."""

from dataclasses import replace

import pytest
import torch
from support.machine import FULL

from distmm.errors import MismatchError, PeerTimeoutError
from distmm.kernels.call import BATCH, COLS, ROWS
from distmm.kernels.tile import Tile

from .collectives import AllGather, Collectives, Reduction
from .machine import Held
from .workloads import PAIRED, SMALL, Product, Scatter, expect

RANKS = 3
RAGGED = Scatter(Product(1, 75, 136, 8, bias=True), ROWS, average=True)
BATCHES = Scatter(Product(4, 3, 72, 8), BATCH)
ONE_ROW = Scatter(Product(1, 1, 2120, 8), ROWS)


def in_packets(scatter, **options):
    return Reduction(scatter, packets=True, **options)


CALLS = {
    "reduce-scatter": in_packets(RAGGED),
    "all-reduce": in_packets(RAGGED, steps=2),
    "norm by warps": in_packets(RAGGED, norm="rms"),
    "norm by blocks": in_packets(BATCHES, steps=2, norm="layer", by_block=True),
}


def group_of(compiler, seed, ranks=RANKS, tile=SMALL, timeout=600):
    sms = [tile.cluster * tile.splits * (1 + (rank + seed) % 2) for rank in range(ranks)]
    return Collectives(compiler, seed, [tile] * ranks, sms, timeout)


@pytest.mark.parametrize("ranks", [1, 2, RANKS, 8] if FULL else [RANKS])
def test_every_reduction(compiler, ranks):
    """Shards that are empty, astride cells and narrower than one, along each axis."""
    steps, uneven = min(ranks, 2), (0,) * (ranks - 1)
    narrow = Product(2, 5, 13, 8, bias=True)
    for seed in range(2):
        with group_of(compiler, seed, ranks) as group:
            group.check(
                *(in_packets(x) for x in (RAGGED, BATCHES, ONE_ROW)),
                in_packets(Scatter(Product(1, 9, 200, 8, bias=True), COLS)),
                in_packets(Scatter(narrow, COLS)),
                in_packets(Scatter(narrow, ROWS, counts=(*uneven, 5))),
                *(in_packets(x, steps=n) for x in (RAGGED, BATCHES) for n in (1, steps)),
                in_packets(replace(RAGGED, product=Product(1, 2, 72, 8)), steps=steps),
                in_packets(RAGGED, norm="layer"),
                in_packets(ONE_ROW, steps=1, norm="rms", by_block=seed == 0),
                in_packets(ONE_ROW, steps=steps, norm="layer", by_block=seed == 1),
                in_packets(BATCHES, steps=steps, norm="rms", by_block=seed == 0),
            )


@pytest.mark.parametrize(
    "tile", [SMALL._replace(splits=2), *[Tile(128, 128, 1), PAIRED] * FULL], ids=str
)
def test_larger_tiles_and_clusters(compiler, tile):
    with group_of(compiler, 0, tile=tile) as group:
        group.check(in_packets(Scatter(Product(1, 140, 136, 264), ROWS)))


@pytest.mark.skipif(not FULL, reason="it takes a build of its own")
def test_a_float32_wire(compiler):
    with group_of(compiler, 0) as group:
        group.check(in_packets(replace(RAGGED, wire_dtype=torch.float32)))


def test_both_protocols_follow_each_other_while_one_rank_lags(compiler):
    flagged = [Reduction(RAGGED), Reduction(RAGGED, steps=2)]
    gather = AllGather(Product(1, 12, 72, 16), (4,) * RANKS)
    first, second, third, fourth = CALLS.values()
    for seed in range(RANKS):
        with group_of(compiler, seed) as group:
            group.gpus[seed].delay_ns = 10_000_000
            group.check(flagged[0], first, flagged[1], second, third, gather, fourth, first)


def test_a_rank_that_awaits_nothing_stays_within_one_call(compiler):
    with group_of(compiler, 0) as group:
        group.gpus[2].delay_ns = 10_000_000
        group.check(*[in_packets(Scatter(Product(1, 4, 64, 8), ROWS, counts=(0, 0, 4)))] * 5)


@pytest.mark.parametrize("held", [Held(2), Held(1, 20_000)], ids=["to the end", "for a time"])
def test_with_missing_blocks(compiler, held):
    with Collectives(compiler, held.sms, [SMALL] * RANKS, [3] * RANKS, timeout=0.05) as group:
        group.gpus[0].held = group.gpus[2].held = held
        group.check(*CALLS.values())


@pytest.mark.parametrize("name", CALLS)
def test_a_missing_rank_is_named_and_all_is_nan(compiler, name):
    with group_of(compiler, 0, timeout=0.1) as group:
        group.reserve(CALLS[name])
        outputs = group.queue(CALLS[name], [0, 2]) + group.queue(CALLS[name], [0, 2])
        expect(group, (0, 2), outputs, PeerTimeoutError, r"^rank 1 didn't join")


@pytest.mark.parametrize(
    "other",
    [in_packets(replace(RAGGED, product=Product(1, 75, 130, 8))), Reduction(RAGGED, steps=2)],
    ids=["whose packets fill the same places", "with flags"],
)
def test_another_call_is_a_mismatch(compiler, other):
    call = CALLS["reduce-scatter"]
    with group_of(compiler, 0) as group:
        group.reserve(call, other)
        outputs = group.queue(call, [0, 2]) + group.queue(other, [1])
        expect(group, range(3), outputs, MismatchError, r"rank 1: .*(130|steps=2)")
