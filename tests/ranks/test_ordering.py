"""Calls that follow each other with no synchronisation stay apart."""

import time

import pytest
import torch
from support import data

import distmm
from distmm import matmul_reduce_scatter


def hold_up(group):
    if group.device.type == "cuda":
        torch.cuda._sleep(50_000_000)
    else:
        time.sleep(0.05)


@pytest.mark.sample
def test_a_late_rank_while_the_others_overwrite_their_inputs(world):
    operands = world.operands((256, 64), (64, 136))
    copies = [(a.clone(), b.clone()) for a, b in operands]
    world.run(hold_up)  # loads its kernel

    def step(group):
        if group.rank == world.size - 1:
            hold_up(group)
        a, b = copies[group.rank]
        result = matmul_reduce_scatter(a, b, group)
        a.fill_(torch.nan), b.fill_(torch.nan)
        return result

    world.expect(world.run(step), operands)


@pytest.mark.sample
def test_64_calls_with_changing_data(world):
    calls = [world.operands((200, 32), (32, 72), seed=seed) for seed in range(64)]
    results = world.run(lambda g: [matmul_reduce_scatter(*ops[g.rank], g) for ops in calls])
    for index, operands in enumerate(calls):
        world.expect({rank: queued[index] for rank, queued in results.items()}, operands)


def test_m_alternates(new_world):
    with new_world() as world:
        calls = [world.operands((m, 16), (16, 40), seed=m) for m in (1, 4096, 7)]
        # Processes that share a GPU take turns on it, for milliseconds a call.
        taking_turns = world.device.type == "cuda" and len(world.groups) < world.size
        world.settle()
        results = [
            world.each(lambda g, ops=ops: matmul_reduce_scatter(*ops[g.rank], g))
            for ops in calls * (10 if taking_turns else 700)
        ]
        world.settle()
        for index, operands in enumerate(calls):
            world.expect(results[index], operands)
            for rank, first in results[index].items():
                assert (torch.stack([later[rank] for later in results[index::3]]) == first).all()


def test_the_result_is_the_callers_own(world):
    first, second = (world.operands((64, 16), (16, 24), seed=seed) for seed in (1, 2))
    results = world.reduce_scatter(first)
    for _ in range(2):
        world.check(second)
    world.expect(results, first)


@pytest.mark.gpu
def test_two_streams_in_turn(world):
    if len(world.groups) > 2:
        pytest.skip("more streams than hardware queues would put one rank behind another")
    calls = [world.operands((200, 32), (32, 72), seed=seed) for seed in range(8)]
    world.run(hold_up)
    seconds = {group.rank: world.second_stream(group) for group in world.groups}

    def step(group):
        streams = [torch.cuda.current_stream(), seconds[group.rank]]
        hold_up(group)  # on the first only, so the second would overtake it
        results = []
        for index, operands in enumerate(calls):
            with torch.cuda.stream(streams[index % 2]):
                results.append(matmul_reduce_scatter(*operands[group.rank], group))
        return results

    results = world.run(step)
    for index, operands in enumerate(calls):
        world.expect({rank: queued[index] for rank, queued in results.items()}, operands)


def capture(world, operands):
    graphs, results = {}, {}
    for group in world.groups:
        graphs[group.rank] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[group.rank], stream=getattr(group, "stream", None)):
            results[group.rank] = matmul_reduce_scatter(*operands[group.rank], group)
    return graphs, results


@pytest.mark.gpu
@pytest.mark.sample
def test_a_graph_replays_on_new_data_and_outlives_growth(new_world):
    with new_world() as world:
        operands = world.operands((8, 32), (32, 264))
        world.check(operands)
        graphs, results = capture(world, operands)
        for replay in range(100):
            if replay == 50:
                world.check(world.operands((8192, 32), (32, 264)))
            for rank, (a, _) in enumerate(operands):
                a.copy_(data.integers(a.shape, a.dtype, replay * 8 + rank))
            world.run(lambda group: graphs[group.rank].replay())
            world.expect(results, operands)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_growth_inside_a_capture_is_refused(new_world):
    with new_world() as world:
        operands = world.operands((8, 32), (32, 264))
        with pytest.raises(ValueError, match="before the capture"):
            capture(world, operands)
        world.check(operands)


def test_a_users_kernel_takes_over_and_can_decline(world, registry):
    @distmm.register(
        "matmul_reduce_scatter",
        model=distmm.comm.devices.describe(world.device).model,
        type="cpu" if world.device.type == "cpu" else "gpu",
    )
    class Sevens:
        @staticmethod
        def declines(call):
            return None if call.n == 7 else "N is not 7"

        def __init__(self, call):
            pass

        def __call__(self, a, b, bias, out):
            out.fill_(7)

    results = world.reduce_scatter(world.operands((16, 8), (8, 7)))
    assert all((result == 7).all() for result in results.values())
    world.check(world.operands((16, 8), (8, 8)))
