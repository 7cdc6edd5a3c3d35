"""`matmul_reduce_scatter(..., writer=)`."""

from contextlib import suppress

import pytest
import torch
from support import data, writers

import distmm
from distmm import matmul_reduce_scatter

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
EXAMPLE = writers.fp8_partials()


def varied(world, a_shape, b_shape, seed=0):
    return [writers.with_varied_scales(*x) for x in world.operands(a_shape, b_shape, seed=seed)]


def expect_fp8(world, results, operands, dim=-2, counts=None, alpha=1, bias=0):
    total = sum(EXAMPLE.as_sent(alpha * (a.double() @ b.double())) for a, b in operands) + bias
    for rank, result in results.items():
        data.assert_same(result, world.shards(total.to(result.dtype), dim, counts)[rank])


def test_ranks_that_pass_different_writers_are_a_mismatch(world, new_world, registry, tmp_path):
    if world.size == 1:
        pytest.skip("one rank has no peer to differ from; test_launchers.py runs this on several")

    @distmm.register("matmul_reduce_scatter")
    class StandIn:
        takes_writer = True

        def __init__(self, call):
            pass

        def __call__(self, a, b, bias, out, params):
            out.zero_()

    operands, copy = world.operands((64, 8), (8, 128)), writers.built_in_copy(tmp_path)
    with new_world() as fresh:
        for writer in (copy, EXAMPLE.WRITER):
            fresh.reduce_scatter(operands, writer=writer)
        with suppress(distmm.MismatchError):  # a GPU finds it later
            results = fresh.each(
                lambda g: matmul_reduce_scatter(
                    *operands[g.rank], g, writer=copy if g.rank == 1 else EXAMPLE.WRITER
                )
            )
            fresh.settle()
            assert all(result.isnan().all() for result in results.values())
        for group in fresh.groups:
            with pytest.raises(distmm.MismatchError, match=r"differ in writer(?s:.*)Fp8Partials"):
                group.synchronize()


@pytest.mark.gpu
def test_the_example_between_other_calls(world):
    for a_shape, b_shape, dim in [
        ((2, 2900, 72), (72, 2100), -2),
        ((3, 70, 40), (3, 40, 333), -1),
        ((5, 9, 2000), (5, 2000, 130), 0),
    ]:
        operands, plain = varied(world, a_shape, b_shape), world.operands(a_shape, b_shape)
        bias = data.integers(b_shape[-1:], BF16, 1).to(world.device)
        options = {"scatter_dim": dim, "alpha": -3, "bias": bias}
        for _ in range(2):
            results = world.reduce_scatter(operands, writer=EXAMPLE.WRITER, **options)
            expect_fp8(world, results, operands, dim, alpha=-3, bias=bias)
            world.check(plain, **options)


@pytest.mark.gpu
def test_the_example_with_fp8_operands_and_values_that_are_not_finite(world):
    operands = world.operands((200, 64), (64, 256), FP8)
    scale = torch.ones(200, 1, device=world.device)
    scale[7], scale[8], scale[9] = torch.nan, torch.inf, 0
    results = world.reduce_scatter(operands, writer=EXAMPLE.WRITER, scale_a=scale)
    for rank, result in results.items():
        rows = world.shards(scale)[rank][:, 0]
        assert not result[~rows.isfinite()].isfinite().any() and not result[rows == 0].any()
        total = sum(EXAMPLE.as_sent(a.double() @ b.double()) for a, b in operands)
        data.assert_same(result[rows == 1], world.shards(total.to(BF16))[rank][rows == 1])


@pytest.mark.gpu
def test_the_example_is_prepared_captured_and_replayed(new_world):
    with new_world() as world:
        operands, graphs = varied(world, (300, 32), (32, 264)), {}

        def both(group):
            a, b = operands[group.rank]
            with torch.cuda.graph(
                graphs.setdefault(group.rank, torch.cuda.CUDAGraph()),
                stream=getattr(group, "stream", None),
            ):
                return [
                    matmul_reduce_scatter(a, b, group, writer=x) for x in (EXAMPLE.WRITER, None)
                ]

        for writer in (EXAMPLE.WRITER, None):
            world.run(
                lambda g, x=writer: g.prepare(matmul_reduce_scatter, *operands[g.rank], g, writer=x)
            )
        results = world.run(both)
        for replay in range(5):
            for (a, _), (new, _) in zip(
                operands, varied(world, (300, 32), (32, 264), replay), strict=True
            ):
                a.copy_(new)
            world.run(lambda group: graphs[group.rank].replay())
            expect_fp8(world, {rank: x[0] for rank, x in results.items()}, operands)
            world.expect({rank: x[1] for rank, x in results.items()}, operands)


@pytest.mark.gpu
def test_a_copy_of_the_built_in_writer(world, tmp_path):
    operands, writer = world.operands((64, 8), (8, 128)), writers.built_in_copy(tmp_path)
    world.expect(world.reduce_scatter(operands, writer=writer, op="avg"), operands, op="avg")


@pytest.mark.gpu
def test_a_writer_with_params_and_its_own_way_to_combine(world, tmp_path):
    operands = world.operands((150, 24), (24, 50))
    tags = torch.zeros(150, 50, dtype=torch.int32, device=world.device)
    writer = writers.largest_writer(tmp_path, tags=tags, n=50)
    results = world.run(
        lambda g: matmul_reduce_scatter(
            *operands[g.rank], g, out_dtype=torch.float32, writer=writer.with_params(tag=2**g.rank)
        )
    )
    shards = world.shards(writers.largest_of([a.float() @ b.float() for a, b in operands]))
    for rank, result in results.items():
        data.assert_same(result, shards[rank])
        assert (world.shards(tags)[rank] == 2**world.size - 1).all()


@pytest.mark.gpu
def test_a_writer_that_needs_more_than_the_limit_is_declined(new_world):
    with new_world(max_workspace_bytes=4 << 20) as world:
        operands = world.operands((4096, 8), (8, 4096))
        with pytest.raises(distmm.DistmmError, match="max_workspace_bytes is 4194304, but with a"):
            world.reduce_scatter(operands, writer=EXAMPLE.WRITER)
