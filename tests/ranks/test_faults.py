"""An error where there might have been a hang."""

import time
from contextlib import suppress

import pytest
import torch

import distmm
from distmm import matmul_reduce_scatter
from distmm.comm.group import communicator

DIFFERENCES = {
    "shape": {"m": 72},
    "dtype": {"dtype": torch.float16},
    "op": {"op": "avg"},
    "scatter_dim": {"scatter_dim": 1},
    "shape, outgrowing the workspace": {"m": 40000},
    "shape, being empty": {"m": 0},
}


@pytest.fixture(autouse=True)
def _several_ranks(world):
    if world.size == 1:
        pytest.skip("one rank has no peer to fail; test_launchers.py runs this on several")


def call(world, group, m=64, dtype=torch.bfloat16, **options):
    a, b = (torch.ones(shape, dtype=dtype, device=world.device) for shape in ((m, 8), (8, 64)))
    return matmul_reduce_scatter(a, b, group, **options)


def warm_up(world, **options):
    """Loads the kernels, so that no rank is late for that reason."""
    world.run(lambda group: call(world, group, **options))


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_rank_that_differs_is_a_mismatch_everywhere(world, new_world, difference):
    odd = DIFFERENCES[difference]
    warm_up(world), warm_up(world, **odd)
    with new_world() as fresh:
        warm_up(fresh)
        start = time.monotonic()
        with suppress(distmm.MismatchError):  # a GPU finds it later
            results = fresh.each(lambda g: call(fresh, g, **(odd if g.rank == 1 else {})))
            fresh.settle()
            assert all(result.isnan().all() for result in results.values())
        for group in fresh.groups:
            with pytest.raises(distmm.MismatchError) as caught:
                group.synchronize()
            summary, *calls = str(caught.value).splitlines()
            assert difference.split(",")[0] in summary
            assert calls[0].startswith("  rank 0") and calls[1].startswith("  rank 1:")
            with pytest.raises(distmm.MismatchError):
                call(fresh, group)
        assert time.monotonic() - start < communicator(fresh.groups[0]).channel.timeout


@pytest.mark.sample
def test_a_stalled_rank_costs_one_timeout(world, new_world):
    warm_up(world)
    timeout, culprit = 3, world.size - 1
    with new_world(timeout=timeout) as fresh:
        warm_up(fresh)
        outs = torch.zeros(world.size, 64, 64, 64, dtype=torch.bfloat16, device=world.device)
        queued = dict.fromkeys(range(world.size), 0)

        def step(group):
            if group.rank == culprit:
                return
            counts = group.counts(64)
            with suppress(distmm.PeerTimeoutError):
                for out in outs[group.rank, :, : counts[group.rank]]:
                    call(fresh, group, out=out)
                    queued[group.rank] += 1

        fresh.settle()
        start = time.monotonic()
        fresh.each(step)
        for group in fresh.groups:
            if group.rank == culprit:
                continue
            with pytest.raises(distmm.PeerTimeoutError, match=f"^rank {culprit} didn't") as caught:
                group.synchronize()
            assert caught.value.ranks == (culprit,)
            fresh.settle()
            assert time.monotonic() - start < 16 * timeout
            rows = group.counts(64)[group.rank]
            assert outs[group.rank, : max(1, queued[group.rank]), :rows].isnan().all()
            with pytest.raises(distmm.PeerTimeoutError):
                call(fresh, group)

        warm_up(world)  # the stalled rank waits here for the others' timeout
        if fresh.groups[-1].rank == culprit:
            late = fresh.groups[-1]
            with pytest.raises(distmm.PeerTimeoutError), fresh.stream_of(late):
                call(fresh, late)
                late.synchronize()


def test_a_rank_that_raises_is_missed_at_once(world, new_world):
    warm_up(world)
    with new_world() as fresh:
        warm_up(fresh)
        for group in fresh.groups:
            if group.rank == 0:
                with pytest.raises(KeyError), group:
                    raise KeyError

        def step(group):
            if group.rank != 0:
                with suppress(distmm.PeerTimeoutError):
                    call(fresh, group)

        fresh.each(step)
        for group in fresh.groups:
            if group.rank != 0:
                with pytest.raises(distmm.PeerTimeoutError, match=r"^rank 0 left the group"):
                    group.synchronize()
    warm_up(world)


@pytest.mark.gpu
def test_close_raises_a_fault_that_nobody_saw(world, new_world):
    warm_up(world)
    with new_world() as fresh:
        warm_up(fresh)
        fresh.each(lambda group: call(fresh, group, op="avg" if group.rank else "sum"))
        for group in fresh.groups:
            with pytest.raises(distmm.MismatchError):
                group.close()
