"""`matmul_all_reduce` gives every rank the whole sum."""

import random

import pytest
import torch
from support import data

import distmm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=["one step", "two steps"])
def world(request, world, force):
    if request.param == "two steps" and world.device.type == "cpu":
        pytest.skip("the CPU has one form")
    force(steps=1 if request.param == "one step" else 2)
    return world


def all_reduce(world, operands, **options):
    return world.run(lambda g: distmm.matmul_all_reduce(*operands[g.rank], g, **options))


def check(world, operands, **options):
    expected = data.promised_sum(operands, **options)
    for result in all_reduce(world, operands, **options).values():
        data.assert_same(result, expected)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample
def test_random_shapes_and_strides(world, seed):
    rng = random.Random(seed)
    operands = world.random_operands(rng)
    n = operands[0][1].shape[-1]
    options = {
        "op": rng.choice(["sum", "avg"]),
        "alpha": rng.choice([1, -0.5]),
        "bias": rng.choice([None, data.integers((n,), BF16, seed).to(world.device)]),
    }
    expected, layout = data.promised_sum(operands, **options), rng.choice(data.LAYOUTS)
    outs = [data.laid_out(expected * torch.nan, layout, world.device, 999) for _ in operands]
    results = world.run(
        lambda g: distmm.matmul_all_reduce(*operands[g.rank], g, out=outs[g.rank], **options)
    )
    for rank, result in results.items():
        assert result is outs[rank] and data.surroundings_intact(result, 999)
        data.assert_same(result, expected)


def test_many_tiles_a_block_and_k_that_differs(world):
    m, n = (2049, 4360) if world.device.type == "cuda" else (130, 136)
    ks = [200, 0, 1, 64, 77, 8, 3, 129]
    check(world, world.operands(lambda r: (m, ks[r % 8]), lambda r: (ks[r % 8], n)))


def test_more_batches_than_rows(world):
    check(world, world.operands((11, 2, 24), (11, 24, 72)))


@pytest.mark.parametrize("dtype", [FP16, FP32, torch.float64, torch.complex64], ids=str)
def test_dtypes(world, dtype):
    bias = data.integers((77,), dtype, 0).to(world.device)
    check(world, world.operands((70, 33), (33, 77), dtype), bias=bias, alpha=2, op="avg")


@pytest.mark.parametrize(("wire", "out"), [(FP32, BF16), (BF16, FP32), (None, FP32)], ids=str)
def test_wire_and_result_dtypes(world, wire, out):
    check(world, world.operands((70, 4096), (4096, 77)), wire_dtype=wire, out_dtype=out)


@pytest.mark.sample
def test_every_rank_has_the_reduce_scatters_bits(world):
    operands = world.operands((120, 520), (520, 136), make=data.normal)
    shards = world.reduce_scatter(operands)
    for result in all_reduce(world, operands).values():
        for rank, shard in shards.items():
            data.assert_same(world.shards(result)[rank], shard)
        assert len(set(world.from_every_rank(hash(tuple(result.flatten().tolist()))))) == 1
