"""`record` in one process. tests/training has its cases for layers and for several ranks."""

import threading

import numpy as np
import pytest
import torch
from support import docs
from support.machine import DEVICE, HOPPER

import distmm
from distmm.comm.host_link import HostLink
from distmm.comm.memory import SharingError
from distmm.registry import OPERATIONS


@pytest.fixture
def group():
    with distmm.init(device=DEVICE) as opened:
        yield opened


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def runs(calls):
    return [(entry.name, entry.shapes, entry.runs) for entry in calls]


def test_the_example_prints_what_the_docs_show(capsys):
    docs.run(docs.example("adoption.md", "Seeing what ran"))
    assert capsys.readouterr().out == docs.example("adoption.md", "Seeing what ran", "")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_operation_shows_the_kernel_that_explain_names(group, dtype):
    values = {"a": ones(4, 8, dtype=dtype), "b": ones(8, 16, dtype=dtype), "group": group}
    values |= {"weight": ones(16, dtype=dtype), "x": values["a"], "w_in": values["b"][None]}
    values |= {"expert_ids": ones(4, 1, dtype=torch.int32) - 1, "expert_weights": ones(4, 1)}
    values["w_out"] = ones(1, 8, 8, dtype=dtype)
    for function, operation in OPERATIONS.items():
        given = {name: x for name, x in values.items() if name in operation.arguments}
        if "offsets" in operation.arguments:
            given |= {"b": ones(1, 8, 16, dtype=dtype), "offsets": ones(1, dtype=torch.int32)}
        with distmm.record() as calls:
            function(**given), function(**given)
        (entry,), choice = calls, distmm.explain(function, **given)
        assert (entry.name, entry.dtype, entry.runs) == (function.__name__, dtype, 2)
        second = given["b" if "b" in given else "expert_ids"]
        assert entry.shapes[:2] == ((4, 8), second.shape) and entry.kernel is choice.kernel
        assert bool(entry.fallback) == choice.fallback
        if HOPPER and dtype == torch.float32:
            assert "not float32" in entry.fallback


def test_every_route_is_counted_once(group):
    a, b = ones(4, 8), ones(8, 16)

    def call(a, **options):
        return distmm.matmul_all_reduce(a, b, group, **options)

    compiled = torch.compile(call, fullgraph=True, backend="eager")
    with distmm.record() as calls:
        call(a), call(a, out=ones(4, 16)), compiled(a), compiled(a)
        torch.ops.distmm.matmul_all_reduce(a, b, group.name)
        with torch.autocast(DEVICE, torch.bfloat16):
            call(a.float())
        thread = threading.Thread(target=call, args=(a,))
        thread.start(), thread.join()
        call(a.clone().requires_grad_()).sum().backward()
        distmm.matmul(np.ones((2, 3)), np.ones((3, 5)))
        distmm.all_gather_matmul(a, [b, b[:, :8]], group)
    assert runs(calls) == [
        ("matmul_all_reduce", ((4, 8), (8, 16)), 8),
        ("matmul", ((4, 16), (16, 8)), 1),
        ("matmul", ((2, 3), (3, 5)), 1),
        ("all_gather_matmul", ((4, 8), (8, 16), (8, 8)), 1),
    ]


def test_only_the_calls_that_ran_within_the_block_count(group):
    x = ones(8, 8)
    with distmm.record() as outer:
        distmm.matmul(x, x)
        with pytest.raises(ValueError, match="differ in K"), distmm.record() as inner:
            distmm.matmul(x, x)
            group.prepare(distmm.matmul_all_reduce, x, x, group)
            distmm.explain(distmm.matmul, x, x)
            distmm.matmul(x, x[:3])
        distmm.matmul(x, x)
    distmm.matmul(x, x)
    assert [entry.runs for entry in (*outer, *inner)] == [3, 1]
    with distmm.record() as nothing:
        pass
    assert not nothing and "No call" in str(nothing)


@pytest.mark.filterwarnings("ignore:distmm falls back")
def test_a_call_that_falls_back_says_why_and_has_a_line_of_its_own(monkeypatch):
    def refuse(*arguments):
        raise SharingError("no room")

    x = torch.ones(8, 8)
    with distmm.init(device="cpu") as group, distmm.record() as calls:
        with monkeypatch.context() as patch:
            patch.setattr(HostLink, "reserve", refuse)
            distmm.matmul_reduce_scatter(x, x, group)
        distmm.matmul_reduce_scatter(x, x, group)
    assert [(entry.fallback, entry.runs) for entry in calls] == [("no room", 1), (None, 1)]
    assert "no room" in str(calls)


@pytest.mark.gpu
def test_a_graph_counts_at_its_capture_alone(group):
    x, graph = ones(8, 8), torch.cuda.CUDAGraph()
    distmm.matmul_all_reduce(x, x, group)
    with distmm.record() as calls:
        with torch.cuda.graph(graph):
            y = distmm.matmul_all_reduce(x, x, group)
        graph.replay(), graph.replay()
    group.synchronize()
    assert runs(calls) == [("matmul_all_reduce", ((8, 8), (8, 8)), 1)] and (y == 8).all()
