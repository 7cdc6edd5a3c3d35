"""The result is what the operation promises."""

import pytest
import torch
from support import data
from support.machine import DEVICE, HOPPER

import distmm
from distmm.kernels import windows

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def test_takes_the_best_kernel(world):
    a, b = world.operands((64, 64), (64, 64))[0]
    choice = distmm.explain(distmm.matmul_reduce_scatter, a, b, world.groups[0])
    on_gpu = "HopperReduceScatter" if HOPPER else "PortableReduceScatter"
    assert choice.kernel.__name__ == (on_gpu if a.is_cuda else "CpuReduceScatter")


@pytest.mark.parametrize("steps", range(1, 10))
def test_many_tiles_a_block_with_any_number_of_steps(world, steps):
    m, n = (4096, 4352) if world.device.type == "cuda" else (130, 136)
    world.check(world.operands((m, 64 * steps), (64 * steps, n), seed=steps))


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2, -3])
@pytest.mark.parametrize("b_shape", [(16, 24), (2, 16, 24)], ids=["shared", "batched"])
@pytest.mark.sample
def test_scatters_along_each_dimension(world, dim, b_shape):
    world.check(world.operands((2, 8, 16), b_shape), scatter_dim=dim)


@pytest.mark.parametrize("m", [1, 7, 8193])
def test_uneven_and_empty_shards(world, m):
    world.check(world.operands((m, 40), (40, 72)))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (8, 8, 0), (0, 0, 0)])
def test_sizes_of_zero(world, m, n, k):
    bias = data.integers((n,), BF16, 0).to(world.device)
    world.check(world.operands((m, k), (k, n)), bias=bias)


@pytest.mark.parametrize(("m", "n"), [(5, 200), (70, 1000)])
def test_few_tiles_and_a_long_k(world, m, n):
    """On a GPU, blocks share each tile's K."""
    world.check(world.operands((m, 4000), (4000, n)))


def test_k_differs_between_ranks(world):
    ks = [0, 200, 1, 64, 77, 8, 3, 129]
    world.check(world.operands(lambda r: (300, ks[r % 8]), lambda r: (ks[r % 8], 136)))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sample
def test_random_shapes_strides_and_splits(world, seed):
    world.check_random_call(seed)


def test_expanded_inputs(world):
    operands = world.operands((1, 1, 48), (48, 1))
    world.check([(a.expand(3, 70, 48), b.expand(3, 48, 40)) for a, b in operands])


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "dtype", [FP16, FP32, torch.float64, torch.complex64, torch.complex128], ids=str
)
def test_dtypes(world, dtype, dim):
    bias = data.integers((77,), dtype, 0).to(world.device)
    alpha = 2 - 1j if dtype.is_complex else 2
    operands = world.operands((70, 33), (33, 77), dtype)
    world.check(operands, scatter_dim=dim, bias=bias, alpha=alpha, op="avg")


@pytest.mark.parametrize(("wire", "out"), [(FP32, BF16), (BF16, FP32), (None, FP32)], ids=str)
def test_wire_and_result_dtypes(world, wire, out):
    operands = world.operands((70, 4096), (4096, 77))  # partials that bfloat16 must round
    bias = data.integers((77,), BF16, 0).to(world.device)
    for dim in (0, 1):
        world.check(operands, scatter_dim=dim, wire_dtype=wire, out_dtype=out, bias=bias)


def test_bias_is_added_once(world):
    operands = [(a * 0, b) for a, b in world.operands((32, 16), (16, 8))]
    results = world.reduce_scatter(operands, bias=torch.ones(8, dtype=BF16, device=world.device))
    assert all((result == 1).all() for result in results.values())


@pytest.mark.sample
def test_sum_is_in_fp32_and_rounded_once(world):
    ones = torch.ones(world.size, 1, dtype=BF16, device=world.device)
    operands = [(ones * (1 if rank else 256), ones[:1]) for rank in range(world.size)]
    expected = {1: 256, 2: 256, 3: 258, 4: 260, 8: 264}[world.size]
    assert {result.item() for result in world.reduce_scatter(operands).values()} == {expected}


@pytest.mark.sample
def test_sum_is_in_rank_order(world):
    partials = [2.0**30, 1.0, -(2.0**30), 1.0, 1.0, 1.0, 1.0, 1.0][: world.size]
    ones = torch.ones(world.size, 1, dtype=BF16, device=world.device)
    results = world.reduce_scatter([(ones * partial, ones[:1]) for partial in partials])
    # Rank 1's is lost beside rank 0's, whichever rank owns the row.
    assert {r.item() for r in results.values()} == {2.0**30 if world.size < 3 else world.size - 3}


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.sample
def test_random_data_is_as_accurate_as_torch_and_repeats(world, dtype):
    operands = world.operands((120, 520), (520, 136), dtype, make=data.normal)
    truth = world.shards(sum(a.double() @ b.double() for a, b in operands))
    torchs = world.shards(torch.stack([a @ b for a, b in operands]).sum(0))
    first, second = world.reduce_scatter(operands), world.reduce_scatter(operands)
    for rank, result in first.items():
        data.assert_as_accurate(result, torchs[rank], truth[rank])
        data.assert_same(second[rank], result)


def test_nan_and_infinity_are_data(world):
    operands = world.operands((16, 8), (8, 8))
    operands[-1][0][3, 0], operands[0][0][9, 1] = torch.nan, torch.inf
    world.check(operands)
    world.check(world.operands((16, 8), (8, 8), seed=1))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("limited", [False, True])
def test_batch_invariance(new_world, dtype, limited):
    limit = (2 << 20 if DEVICE == "cuda" else 256 << 10) if limited else None
    with new_world(batch_invariant=True, max_workspace_bytes=limit) as world:
        operands = world.operands((2048, 200), (200, 136), dtype, make=data.normal)

        def rows(first, last, owner):
            counts = [(last - first) * (rank == owner) for rank in range(world.size)]
            return world.reduce_scatter([(a[first:last], b) for a, b in operands], counts=counts)

        wholes = {owner: rows(0, 2048, owner).get(owner) for owner in range(world.size)}
        for first, last in ((0, 1664), (37, 42), (2047, 2048)):
            results = world.reduce_scatter([(a[first:last], b) for a, b in operands])
            for rank, result in results.items():
                data.assert_same(result, world.shards(wholes[rank][first:last])[rank])


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_call_past_the_workspace_limit_runs_in_shards(new_world, world, dim):
    limit, m = (2 << 20, 1500) if world.device.type == "cuda" else (16 << 10, 150)
    with new_world(max_workspace_bytes=limit) as limited:
        bias = data.integers((333,), BF16, 0).to(world.device)
        operands = limited.operands((3, m, 24), (3, 24, 333))
        limited.check(operands, scatter_dim=dim, bias=bias)
        assert 0 < limited.groups[0].workspace_bytes <= limit


def test_workspace_is_twice_the_slots(new_world, force):
    force(packets=False)
    with new_world() as world:
        for m in (24, 2400, 4800):
            world.check(world.operands((m, 8), (8, 512)))
            assert 2 * m * 512 * 2 <= world.groups[0].workspace_bytes <= 2 * m * 512 * 2 + (4 << 20)


@pytest.mark.parametrize("limited", [False, True])
def test_rising_needs_grow_the_workspace_seldom(new_world, world, limited):
    n = 8192 if world.device.type == "cuda" else 64
    limit = 2400 * n * 4 * 3 // 2 if limited else None
    with new_world(max_workspace_bytes=limit) as fresh:
        operands, sizes = fresh.operands((3000, 8), (8, n)), set()
        for m in range(100, 3001, 100):
            fresh.reduce_scatter([(a[:m], b) for a, b in operands])
            sizes.add(fresh.groups[0].workspace_bytes)
        assert len(sizes) <= 10 and max(sizes) <= (limit or 1.6 * 3000 * n * 4)


@pytest.mark.gpu
def test_packets_take_at_most_16_mib_of_a_reduce_scatters_workspace(new_world):
    with new_world() as world:
        for m in (24, 2400, 4800):
            world.check(world.operands((m, 8), (8, 512)))
        assert world.groups[0].workspace_bytes <= (16 << 20) + (4 << 20)


@pytest.mark.gpu
def test_padded_rows_do_not_swell_the_workspace(new_world, force):
    force(packets=False)
    with new_world() as world:
        world.check(world.operands((96000, 8), (8, 65)))
        assert world.groups[0].workspace_bytes <= 2 * 96000 * 65 * 2 + (4 << 20)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(new_world, world, monkeypatch):
    if len(world.groups) != 2:
        pytest.skip("one pair of concurrent ranks is enough for 26 GB")
    monkeypatch.setattr(windows, "_SPARE_BYTES", 2**30)  # for its flags, so that it is one launch
    with new_world() as large:
        m, n = 2**16 + 256, 2**15
        operands = large.operands((m, 16), (16, n))
        results = large.reduce_scatter(operands, counts=[0, m])
        data.assert_same(results[1][-300:], data.promised_sum([(a[-300:], b) for a, b in operands]))
    del results
    torch.cuda.empty_cache()
