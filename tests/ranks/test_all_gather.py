"""`all_gather_matmul` multiplies every rank's rows by this rank's weights."""

import random

import pytest
import torch
from support import data

import distmm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def check(world, operands, gather_dim=-2, counts=None, **options):
    """With and without the gathered tensor."""
    whole = torch.cat([a for a, _ in operands], gather_dim)
    for kept in (False, True):

        def step(group, kept=kept):
            a, b = operands[group.rank]
            return distmm.all_gather_matmul(
                a, b, group, gather_dim=gather_dim, counts=counts, return_gathered=kept, **options
            )

        for rank, result in world.run(step).items():
            if kept:
                result, gathered = result
                data.assert_same(gathered, whole)
            data.assert_same(result, data.promised_product(whole, operands[rank][1], **options))


@pytest.mark.parametrize("rows", [1, 256, 1000])
def test_many_tiles_a_block(world, rows):
    rows, n = (rows, 4360) if world.device.type == "cuda" else (rows // 16 + 1, 72)
    check(world, world.operands((rows, 328), (328, n)))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sample
def test_random_shapes_strides_and_counts(world, seed):
    rng = random.Random(seed)
    operands = world.random_operands(rng)
    whole = operands[0][0]
    dim = rng.choice([-2, rng.randrange(whole.ndim)])
    cuts = sorted(rng.randint(0, whole.shape[dim]) for _ in range(world.size - 1))
    shards = whole.tensor_split(cuts, dim)
    bias = data.integers(operands[0][1].shape[-1:], BF16, seed).to(world.device)
    operands = [(a, b) for a, (_, b) in zip(shards, operands, strict=True)]
    counts = [shard.shape[dim] for shard in shards]
    check(world, operands, dim, counts, alpha=rng.choice([1, -0.5]), bias=rng.choice([None, bias]))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_gathers_along_each_dimension(world, dim):
    k = 16 * (world.size if dim == 2 else 1)
    check(world, world.operands((2, 8, 16), (k, 24)), dim)


def test_n_is_each_ranks_own(world):
    ns = [136, 0, 1, 64, 77, 8, 3, 129]
    for n in ns[: len(world.groups)]:  # one thread can't load a kernel while its first rank waits
        check(world, world.operands((70, 40), (40, n)))
    check(world, world.operands((70, 40), lambda rank: (40, ns[rank % 8])))


@pytest.mark.parametrize("dtype", [FP16, FP32, torch.float64, torch.complex64], ids=str)
def test_dtypes(world, dtype):
    check(world, world.operands((70, 33), (33, 77), dtype), alpha=2)


def test_one_gather_serves_several_weights(world):
    widths = (24, 136, 0, 8)
    operands = world.operands((2, 70, 40), (40, sum(widths)))
    whole = torch.cat([a for a, _ in operands], 1)
    biases = [data.integers((n,), BF16, n).to(world.device) if n > 8 else None for n in widths]
    outs = [whole.new_full((*whole.shape[:-1], sum(widths)), torch.nan) for _ in operands]
    outs = [list(out.split(widths, -1)) for out in outs]

    def step(group):
        a, b = operands[group.rank]
        weights = list(b.split(widths, 1))
        return distmm.all_gather_matmul(a, weights, group, bias=biases, out=outs[group.rank])

    world.run(step)
    before = world.epoch()
    for rank, results in world.run(step).items():
        weights = operands[rank][1].split(widths, 1)
        for result, out, b, bias in zip(results, outs[rank], weights, biases, strict=True):
            assert result is out
            data.assert_same(result, data.promised_product(whole, b, bias=bias))
    assert world.epoch() == before + 1


def test_packets_and_flags_carry_any_bits_and_give_the_same(world, force):
    """Half of the rows are numbers. The others have NaNs with payloads, and zeros of both signs."""
    generator, rows = torch.Generator().manual_seed(0), 4 * world.size
    bits = torch.randint(-(2**15), 2**15, (rows, 2056), dtype=torch.int16, generator=generator)
    bits[:, :24] = torch.tensor([0, -(2**15), -1]).repeat_interleave(8)
    whole = bits.view(BF16)
    whole[::2] = torch.randn(rows // 2, 2056, generator=generator)
    b = torch.randn(2056, 72, generator=generator).to(world.device, BF16)
    shards, products = whole.to(world.device).split(4), []
    for packets in (True, False):
        force(packets=packets)
        found = world.run(
            lambda g: distmm.all_gather_matmul(shards[g.rank], b, g, return_gathered=True)
        )
        for product, gathered in found.values():
            assert torch.equal(gathered.view(torch.int16).cpu(), bits)
            products.append(product[::2])
    assert all(torch.equal(product, products[0]) for product in products)


def test_uneven_shards_without_counts_are_a_mismatch(new_world):
    with new_world() as world:
        if world.size == 1:
            pytest.skip("needs several ranks")
        operands = world.operands(lambda rank: (8 + (rank == 1), 8), (8, 8))
        check(world, world.operands((9, 8), (8, 8)))
        with pytest.raises(distmm.MismatchError, match="differ in gathered"):
            world.run(lambda g: distmm.all_gather_matmul(*operands[g.rank], g))
        for group in world.groups:
            with pytest.raises(distmm.MismatchError):
                group.check()
