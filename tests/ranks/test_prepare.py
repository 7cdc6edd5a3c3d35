"""After `prepare`, no smaller call needs anything more."""

import random

import pytest
import torch
from support import data, operations
from support.machine import DEVICE

import distmm
from distmm.comm.group import communicator
from distmm.comm.memory import DeviceMemory, HostMemory
from distmm.jit import launch

BF16 = torch.bfloat16


def prepare(world, name, m, n, k, dtype=BF16):
    """Returns what `workspace_needed` said beforehand."""
    function, counts = getattr(distmm, name), world.groups[0].counts(m)
    options = {"counts": counts} if name == operations.ALL_GATHER else {}
    if name.endswith("norm"):
        options["weight"] = torch.ones(n, dtype=BF16, device=world.device)
    operands = world.operands(lambda r: (counts[r] if "gather" in name else m, k), (k, n), dtype)
    before = launch.load.cache_info().misses, world.groups[0].workspace_bytes
    needed = world.each(lambda g: g.workspace_needed(function, *operands[g.rank], g, **options))
    assert before == (launch.load.cache_info().misses, world.groups[0].workspace_bytes)
    world.run(lambda g: g.prepare(function, *operands[g.rank], g, **options))
    return needed


def state(world):
    group = world.groups[0]
    link = communicator(group).node_link
    return launch.load.cache_info().misses, link.fabric.workspace.generation


def check_smaller_calls(world, name, m, n, k, smaller):
    needed = prepare(world, name, m, n, k)
    assert all(0 < needed[g.rank] == g.workspace_bytes for g in world.groups)
    before = state(world)
    for rows in smaller:
        call = operations.case(world, name, rows, n, k)
        call.check(world.run(call.call))
    assert state(world) == before


@pytest.mark.parametrize("name", operations.NAMES)
def test_smaller_calls_load_and_grow_nothing(new_world, name):
    with new_world() as world:
        check_smaller_calls(world, name, 70, 136, 72, (1, 33, 69, 70))


@pytest.mark.parametrize("name", [operations.ALL_GATHER, "matmul_all_reduce_norm"])
@pytest.mark.nodes
def test_across_nodes(world, new_world, monkeypatch, name):
    if len(world.groups) > 1 or world.size not in (3, 4):
        pytest.skip("needs a few processes")
    monkeypatch.setenv("DISTMM_NODE", f"node{world.groups[0].rank // 2}")
    with new_world() as nodes:
        # Below 256 rows a node sums the whole product in one step, which takes more room.
        check_smaller_calls(nodes, name, 260, 136, 72, (3, 255, 260))


def test_under_a_limit(new_world):
    limit = 2 << 20 if DEVICE == "cuda" else 1 << 15
    with new_world(max_workspace_bytes=limit) as world:
        check_smaller_calls(world, operations.REDUCE_SCATTER, 40, 264, 8, (7, 29, 40))
        assert world.groups[0].workspace_bytes <= limit


def test_the_arguments_are_left_alone(world):
    operands = world.operands((5, 72), (72, 136))
    weight = torch.ones(136, dtype=BF16, device=world.device)
    y, h = (torch.full((5, 136), 3, dtype=BF16, device=world.device) for _ in range(2))
    norm, options = distmm.matmul_all_reduce_norm, {"weight": weight, "residual": h, "out": (y, h)}
    world.run(lambda g: g.prepare(norm, *operands[g.rank], g, **options))
    world.run(lambda g: g.prepare(distmm.matmul, *operands[g.rank], out=y))
    assert (y == 3).all() and (h == 3).all()


def test_ranks_that_prepare_different_calls(world, new_world):
    if len(world.groups) == world.size:
        pytest.skip("needs several processes")
    with pytest.raises(distmm.MismatchError, match="shape"), new_world() as fresh:
        prepare(fresh, operations.REDUCE_SCATTER, 8 + fresh.groups[0].rank, 136, 72)


@pytest.mark.filterwarnings("ignore:distmm falls back")
def test_with_no_memory_for_the_workspace(world, new_world, monkeypatch):
    if len(world.groups) == world.size or world.size > 2:
        pytest.skip("needs two processes")

    def refuse(*arguments):
        raise OSError("no room")

    with new_world() as fresh:
        for memory in (DeviceMemory, HostMemory):
            monkeypatch.setattr(memory, "allocate", refuse)
        prepare(fresh, operations.REDUCE_SCATTER, 8, 136, 72)
        assert fresh.groups[0].workspace_bytes == 0
        fresh.check(fresh.operands((5, 72), (72, 136)))


def capture(world, call):
    graphs, results = {}, {}
    for group in world.groups:
        graphs[group.rank] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[group.rank], stream=getattr(group, "stream", None)):
            results[group.rank] = call(group)
    return graphs, results


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (operations.REDUCE_SCATTER, BF16),
        (operations.ALL_GATHER, BF16),
        ("matmul_all_reduce_norm", BF16),
        (operations.ALL_REDUCE, torch.float32),
    ],
)
@pytest.mark.sample
def test_graphs_at_every_size_replay_in_any_order(world, new_world, name, dtype):
    if world.size not in (2, 4):
        pytest.skip("each number of ranks has kernels of its own to compile")
    rng, n, k = random.Random(0), 1160, 72  # an all-reduce of 512 such rows takes two steps
    with new_world() as world:
        prepare(world, name, 512, n, k, dtype)
        before = state(world)
        calls = [operations.case(world, name, 1 << power, n, k, dtype) for power in range(10)]
        captured = [(call, *capture(world, call.call)) for call in calls]
        for turn, (call, graphs, results) in enumerate(rng.sample(captured * 2, 20)):
            for rank, (a, _) in enumerate(call.operands):
                a.copy_(data.integers(a.shape, dtype, turn * 8 + rank))
            world.run(lambda group, graphs=graphs: graphs[group.rank].replay())
            call.check(results)
            if turn % 3 == 0:
                eager = operations.case(world, name, rng.randint(1, 512), n, k, dtype, turn)
                eager.check(world.run(eager.call))
        assert state(world) == before


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_first_use_inside_a_capture_is_refused(world, new_world):
    if world.size > 2:
        pytest.skip("two ranks show it")
    with new_world() as world:
        call = operations.case(world, operations.ALL_REDUCE, 8, 136, 72)
        a, b = call.operands[0]
        launch.load.cache_clear()
        with pytest.raises(ValueError, match=r"kernel compiled or loaded.*before the capture"):
            capture(world, call.call)
        with pytest.raises(ValueError, match="call prepare before the capture"):
            capture(world, lambda g: g.prepare(distmm.matmul_all_reduce, a, b, g))
        prepare(world, operations.ALL_REDUCE, 8, 136, 72)
        graphs, results = capture(world, call.call)
        world.run(lambda group: graphs[group.rank].replay())
        call.check(results)
