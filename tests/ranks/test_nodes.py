"""Ranks that are told they are on several nodes."""

import random
import warnings
from functools import partial

import pytest
import torch
from support import data, docs, moe, operations
from support.machine import DEVICE
from support.nodes import captured, on_gpus, on_nodes

import distmm
from distmm.comm import lookout
from distmm.comm.group import communicator
from distmm.comm.host_link import HostLink
from distmm.comm.lifelines import Lifelines
from distmm.comm.memory import DeviceMemory, HostMemory, SharingError
from distmm.comm.network import Network
from distmm.comm.waiting import polls
from distmm.kernels.fallback.gather_in_steps import GatherInSteps

pytestmark = pytest.mark.nodes

BF16, FP32 = torch.bfloat16, torch.float32

BLOCKS = pytest.param("blocks", marks=pytest.mark.nodes_in_blocks)


# The layouts differ only in logic that the CPU shares, and NCCL takes seconds to start.
@pytest.fixture(
    scope="module", params=[BLOCKS] if DEVICE == "cuda" else [BLOCKS, "interleaved", "uneven"]
)
def names(request, world):
    with on_nodes(world, request.param) as names:
        yield names


@pytest.fixture(scope="module")
def nodes(names, new_world):
    with new_world(strict=True) as opened:
        yield opened


def explain(group):
    x = torch.ones(8, 8, dtype=BF16, device=group.device)
    return distmm.explain(distmm.matmul_reduce_scatter, x, x, group)


def test_explain_names_both_transports(nodes):
    near, far = ("CUDA IPC", "nccl") if DEVICE == "cuda" else ("shared memory", "gloo")
    transport = explain(nodes.groups[0]).transport
    assert near in transport and transport.endswith(f"within a node, {far} between nodes")


def test_the_example_in_the_docs(names, capsys):
    source = docs.example("nodes.md", "Several nodes")
    shown = source.splitlines()[-1].removeprefix("# ")
    if DEVICE == "cpu":
        source = source.replace("init()", 'init(device="cpu")')
        shown = shown.replace(DeviceMemory.name, HostMemory.name).replace("nccl", "gloo")
    x = torch.ones(8, 8, dtype=BF16, device=DEVICE)
    docs.run(source, distmm=distmm, a=x, b=x)["group"].close()
    assert shown in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_strides_and_splits(nodes, seed):
    nodes.check_random_call(seed)


@pytest.mark.parametrize("name", operations.NAMES[1:])
@pytest.mark.parametrize("m", [1, 700])
def test_the_other_operations(nodes, name, m):
    call = operations.case(nodes, name, m, 72, 41)
    call.check(nodes.run(call.call))


def test_every_token_picks_experts_on_one_node(names, new_world):
    with new_world() as world:
        (group,), rng = world.groups, random.Random(0)
        whole = moe.random_layer(rng, "relu", (2 * world.size, 72, 40), BF16, world.device)
        own = whole.share(2 * group.rank, 2).given | {"group": group}
        each = [moe.random_tokens(rng, 30, 3, 72, [0, 1], BF16, world.device) for _ in names]
        tokens = each[group.rank]
        moe.assert_right(distmm.moe(**tokens, **own), moe.promised(tokens, whole), whole)
        total = distmm.moe_all_reduce(**each[0], **own, first_expert=2 * group.rank)
        moe.assert_right(total, moe.promised(each[0], whole), whole)


def test_fp8_scales_follow_their_rows(nodes):
    operands = nodes.operands((700, 32), (32, 40))
    scales = [[2**x for x in pair] for pair in nodes.operands((700, 1), (1, 40), FP32, seed=1)]
    scaled = [(a * s, b * t) for (a, b), (s, t) in zip(operands, scales, strict=True)]
    rank = nodes.groups[0].rank
    narrow = [tuple(x.to(torch.float8_e4m3fn) for x in pair) for pair in operands]
    for dim in (0, 1):
        options = {"scale_a": scales[rank][0], "scale_b": scales[rank][1], "scatter_dim": dim}
        results = nodes.reduce_scatter(narrow, **options)
        nodes.expect(results, scaled, scatter_dim=dim, out_dtype=BF16)


def test_a_gathered_row_enters_a_node_once(nodes, names):
    group, (m, k) = nodes.groups[0], (1000, 40)
    far = [rank for rank, name in enumerate(names) if name != names[group.rank]]
    before = sum(communicator(group).network.bytes_sent[rank] for rank in far)
    nodes.run(operations.case(nodes, operations.ALL_GATHER, m, 8, k).call)
    own = sum(communicator(group).network.bytes_sent[rank] for rank in far) - before
    assert sum(nodes.from_every_rank(own)) == m * k * 2


def test_an_element_leaves_a_node_once_in_fp32_or_the_named_dtype(nodes, names):
    group, (m, n) = nodes.groups[0], (1001, 40)
    operands = nodes.operands((m, 8), (8, n))
    far = [rank for rank, name in enumerate(names) if name != names[group.rank]]
    for wire_dtype, itemsize in ((None, 4), (BF16, 2)):
        before = sum(communicator(group).network.bytes_sent[rank] for rank in far)
        nodes.check(operands, wire_dtype=wire_dtype)
        own = sum(communicator(group).network.bytes_sent[rank] for rank in far) - before
        # Two nodes: each element crosses once, from the one that doesn't own it.
        assert sum(communicator(group).channel.exchange(own, "the test")) == m * n * itemsize


def test_a_nodes_sum_is_not_rounded(nodes):
    ones = torch.ones(nodes.size, 1, dtype=BF16, device=nodes.device)
    nodes.check([(ones * (1 if rank else 256), ones[:1]) for rank in range(nodes.size)])


def test_bits_repeat_and_do_not_depend_on_the_owner(nodes):
    operands = nodes.operands((1, 64), (64, 40), make=data.normal)
    same_rows = [(a.expand(600, 64), b) for a, b in operands]
    (result,) = nodes.reduce_scatter(same_rows, out_dtype=FP32).values()
    rows = communicator(nodes.groups[0]).channel.exchange(result[0].tolist(), "the test")
    assert all(row == rows[0] for row in rows)


def test_one_failed_link_makes_every_node_fall_back(world, names, new_world, monkeypatch):
    def refuse(*arguments):
        raise OSError("no such handle")

    rank = world.groups[0].rank
    if names[rank] == max(names, key=names.count):
        monkeypatch.setattr(DeviceMemory if DEVICE == "cuda" else HostMemory, "open", refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with new_world() as fresh:
            choice = explain(fresh.groups[0])
            assert choice.fallback and "no such handle" in str(choice)
            if DEVICE == "cpu":  # the fallback tests start NCCL often enough
                fresh.check(fresh.operands((70, 8), (8, 8)))
    assert sum("falls back" in str(w.message) for w in caught) == (rank == 0)


@pytest.mark.filterwarnings("ignore:distmm falls back")
@pytest.mark.parametrize("name", operations.NAMES[: 1 if DEVICE == "cuda" else None])
def test_one_node_that_cannot_grow_falls_back_alone(names, new_world, monkeypatch, name):
    def refuse(*arguments):
        raise OSError("no room")

    with new_world() as fresh:
        if fresh.groups[0].rank == 0:
            monkeypatch.setattr(
                DeviceMemory if DEVICE == "cuda" else HostMemory, "allocate", refuse
            )
        call = operations.case(fresh, name, 70, 8, 8)
        call.check(fresh.run(call.call))
        near = names[fresh.groups[0].rank] == names[0]
        node = communicator(fresh.groups[0]).node
        assert node.network.connected == near and node.unlinked is None
        if name == operations.REDUCE_SCATTER:
            choice = distmm.explain(distmm.matmul_reduce_scatter, *call.operands[0], *fresh.groups)
            assert ("no room" in str(choice)) == near
        monkeypatch.undo()
        sent = sum(node.network.bytes_sent)
        call.check(fresh.run(call.call))
        assert sum(node.network.bytes_sent) == sent


@pytest.mark.skipif(DEVICE == "cuda", reason="the CPU shares this logic")
def test_a_repeated_gather_survives_its_nodes_failure_to_grow(names, new_world, monkeypatch):
    def refuse(*arguments):
        raise SharingError("no room")

    with new_world() as fresh:
        call = operations.case(fresh, operations.ALL_GATHER, 70, 8, 8)
        fresh.run(call.call)
        monkeypatch.setattr(HostLink, "reserve", refuse)
        for a, _ in call.operands:
            a += 1
        call.check(fresh.run(call.call))


def test_calls_that_need_no_more_room_send_no_host_message(names, new_world, monkeypatch):
    monkeypatch.setattr(lookout, "_LONG_SECONDS", 60)  # a busy machine must not look like a stall
    with new_world() as fresh, monkeypatch.context() as patch:
        calls = [operations.case(fresh, name, 300, 40, 24) for name in operations.NAMES]
        for call in calls * 2:
            fresh.run(call.call)
        channel, messages = type(communicator(fresh.groups[0]).channel), []
        for owner, method in ((channel, "_post"), (channel, "_fetch"), (Lifelines, "tell")):
            patch.setattr(owner, method, lambda *arguments: messages.append(arguments))
        for call in (*calls, operations.case(fresh, operations.ALL_REDUCE, 290, 40, 24)):
            call.check(fresh.run(call.call))
        assert not messages


def check_gathers(world):
    """With batches, uneven and empty shards, several weights and the gathered tensor."""
    (group,), k = world.groups, 24
    for batch, rows in (((), 200), ((3,), 70)):
        counts = [0 if rank == 2 else rows + 31 * rank + 99 for rank in range(world.size)]
        operands = world.operands(lambda r: (*batch, counts[r], k), (k, 40))  # noqa: B023
        a, b = operands[group.rank]
        whole, weights = torch.cat([a for a, _ in operands], -2), [b[:, : 8 * group.rank], b]
        weights = weights[: 2 - len(batch)]
        choice = distmm.explain(distmm.all_gather_matmul, a, weights, group, counts=counts)
        assert choice.kernel is GatherInSteps
        products, gathered = distmm.all_gather_matmul(
            a, weights, group, counts=counts, return_gathered=True, alpha=2
        )
        data.assert_same(gathered, whole)
        for product, weight in zip(products, weights, strict=True):
            data.assert_same(product, data.promised_product(whole, weight, alpha=2))


def test_a_gather_in_steps(nodes):
    check_gathers(nodes)


@pytest.mark.nodes_in_blocks
def test_nodes_of_one_rank(world, new_world):
    with on_nodes(world, "apart"), new_world() as apart:
        check_gathers(apart)
        for name in operations.NAMES:
            call = operations.case(apart, name, 70, 40, 24)
            call.check(apart.run(call.call))


def test_gathered_fp8_scales_follow_their_rows(nodes):
    (group,), operands = nodes.groups, nodes.operands((130, 32), (32, 40))
    scales = [[2**x for x in pair] for pair in nodes.operands((130, 1), (1, 40), FP32, seed=1)]
    whole = torch.cat([a * s for (a, _), (s, _) in zip(operands, scales, strict=True)])
    (a, b), (s, t) = operands[group.rank], scales[group.rank]
    narrow = (x.to(torch.float8_e4m3fn) for x in (a, b))
    result = distmm.all_gather_matmul(*narrow, group, scale_a=s, scale_b=t)
    data.assert_same(result, data.promised_product(whole, b * t, out_dtype=BF16))


def test_a_gather_multiplies_while_rows_travel(nodes, monkeypatch):
    events, start, multiply = [], Network.all_to_all, GatherInSteps._multiply

    def noted_start(*arguments):
        events.append("send")
        finish = start(*arguments)
        return lambda: (events.append("wait"), finish())

    monkeypatch.setattr(Network, "all_to_all", noted_start)
    monkeypatch.setattr(GatherInSteps, "_multiply", lambda *x: (events.append("mm"), multiply(*x)))
    call = operations.case(nodes, operations.ALL_GATHER, 700, 72, 41)
    call.check(nodes.run(call.call))
    assert events == ["send", "mm", "wait", "mm"]


@on_gpus
def test_a_gathers_matmul_runs_beside_nccls_kernel(world, nodes, names, monkeypatch):
    """The second node sends nothing until the first has seen the product of its own rows."""
    (group,), start = nodes.groups, Network.all_to_all
    call = operations.case(nodes, operations.ALL_GATHER, 512 * nodes.size, 2048, 64)
    (out,) = nodes.run(call.call).values()
    rows = 512 * names.count(names[0])
    expected, beside = out[:rows].cpu(), torch.cuda.Stream()
    out.fill_(torch.nan)
    nodes.settle()
    if names[group.rank] == names[0]:
        call.call(group, out)
        with torch.cuda.stream(beside):
            seen = any(out[:rows].cpu().equal(expected) for _ in polls(10))
            early = out[rows:].cpu().isnan().all()
        world.from_every_rank(None)
        assert seen and early
    else:
        monkeypatch.setattr(
            Network, "all_to_all", lambda *x: (world.from_every_rank(None), start(*x))[1]
        )
        call.call(group, out)
    group.synchronize()
    call.check({group.rank: out})


def test_a_gathered_rows_bits_do_not_depend_on_m_or_its_node(names, new_world):
    with new_world(batch_invariant=True) as fresh:
        (group,), ((row, b), *_) = (
            fresh.groups,
            fresh.operands((1, 2048), (2048, 40), make=data.normal),
        )
        few, many = (
            distmm.all_gather_matmul(row.expand(m, -1), b, group, out_dtype=FP32) for m in (1, 150)
        )
        data.assert_same(many, few[:1].expand_as(many))


def test_prepare_covers_smaller_calls_in_one_step_and_in_several(names, new_world):
    with new_world() as fresh:
        (group,) = fresh.groups
        for name in operations.NAMES[:3]:
            a, b = operations.case(fresh, name, 120 * fresh.size, 72, 64).operands[group.rank]
            group.prepare(getattr(distmm, name), a, b, group)
            before = group.workspace_bytes
            for m in (7, 255, 301):
                call = operations.case(fresh, name, m, 72, 64)
                if DEVICE == "cuda":
                    graph, out = captured(partial(call.call, group))
                    graph.replay()
                else:
                    out = call.call(group)
                call.check({group.rank: out})
            assert group.workspace_bytes == before


@on_gpus
def test_graphs_replay_on_new_data_and_outlive_their_group(names, new_world):
    with new_world() as fresh:
        (group,) = fresh.groups
        calls = [operations.case(fresh, n, m, 72, 64) for n in operations.NAMES for m in (5, 300)]
        with pytest.raises(ValueError, match="being captured"):
            captured(lambda: calls[0].call(group))
        for call in calls:
            fresh.run(call.call)
        graphs = [captured(partial(call.call, group)) for call in calls]
        for turn in range(100):
            call, (graph, out) = calls[turn % len(calls)], graphs[turn % len(calls)]
            for rank, (a, _) in enumerate(call.operands):
                a.copy_(data.integers(a.shape, BF16, turn * fresh.size + rank))
            graph.replay()
            call.check({group.rank: out})
            if turn % 7 == 0:
                call.check(fresh.run(call.call))
        for graph, _ in graphs:  # closing waits for these
            graph.replay()
    for call, (_, out) in zip(calls, graphs, strict=True):
        call.check({group.rank: out})
