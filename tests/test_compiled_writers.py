"""Calls with writers under `torch.compile`."""

import pytest
import torch
from support import data, writers
from support.machine import FULL
from torch.utils.flop_counter import FlopCounterMode

import distmm

BF16 = torch.bfloat16
BACKENDS = ["aot_eager"] + ["inductor"] * FULL


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def seen(registry):
    """Registers stand-ins, which add `step` to `total`. It lists each call's `total`."""
    totals = []

    class StandIn:
        takes_writer = True

        def __init__(self, call):
            self.factor = call.writer.narrowing

        def __call__(self, a, b, bias, out, params):
            assert list(params) == ["step", "nothing", "total"] and params["nothing"] is None
            out.copy_((a @ b)[..., :: self.factor] + params["total"].sum())
            totals.append(params["total"].add_(params["step"]).data_ptr())

    for operation in ("matmul", "matmul_reduce_scatter"):
        distmm.register(operation)(StandIn)
    return totals


def counting(narrowing=1):
    params = {"step": 1, "nothing": None, "total": None}
    return distmm.Writer(writers.AMAX_HEADER, "Counting", params, narrowing=narrowing)


@pytest.mark.parametrize("gather_dim", [0, 1])
def test_prepare_never_runs_a_writer(seen, gather_dim):
    a, writer = torch.ones(4, 4), counting().with_params(total=torch.zeros(3))
    with distmm.init(device="cpu") as group:
        group.prepare(distmm.all_gather_matmul, a, a, group, gather_dim=gather_dim, writer=writer)
        assert not seen
        distmm.all_gather_matmul(a, a, group, gather_dim=gather_dim, writer=writer)
    assert len(seen) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_graph_sees_what_writers_do_to_their_arrays(seen, backend):
    halving, whole = counting(2), counting()

    def function(x, totals, step, group):
        before = totals * 2
        y = distmm.matmul(x, x.T, writer=halving.with_params(total=totals[1], step=step))
        own = torch.ones(3)
        distmm.matmul_reduce_scatter(y[:0], y.T, group, writer=whole.with_params(total=totals[0]))
        z = distmm.matmul_reduce_scatter(y, y.T, group, writer=whole.with_params(total=own))
        distmm.matmul_reduce_scatter(y, y.T, group, writer=whole.with_params(total=totals[0]))
        return y, z, before, own + totals

    compiled = torch.compile(function, fullgraph=True, backend=backend, dynamic=True)
    ours, expected = torch.zeros(2, 3), torch.zeros(2, 3)
    with distmm.init(device="cpu") as group:
        for turn, (rows, step) in enumerate([(8, 5), (12, 7)]):
            x = data.integers((rows, 5), torch.float32, rows)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                results = compiled(x, ours, step, group)
            if backend == "inductor":  # which copies no array
                assert {ours[0].data_ptr(), ours[1].data_ptr()} <= set(seen)
            data.assert_same([results, ours], [function(x, expected, step, group), expected])
    assert ours.tolist() == [[2] * 3, [12] * 3]


def test_a_collective_whose_result_is_unused_stays_in_its_turn(seen):
    graphs, writer = [], counting().with_params(total=torch.zeros(1))

    def function(x, group):
        distmm.matmul_all_reduce(x, x, group)
        distmm.matmul_reduce_scatter(x, x, group, writer=writer.with_params(total=torch.ones(1)))
        return distmm.matmul_all_reduce(x, x, group)

    def keep(graph, _):
        graphs.append(graph.graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    with distmm.init(device="cpu") as group:
        torch.compile(function, fullgraph=True, backend=backend)(torch.ones(4, 4), group)
    called = [x for node in graphs[0].nodes for x in node.args if hasattr(x, "namespace")]
    order = "matmul_all_reduce in_turn matmul_reduce_scatter_into in_turn matmul_all_reduce"
    assert [x.name().removeprefix("distmm::") for x in called] == order.split() and len(seen) == 1


def test_its_flops_are_counted(seen):
    writer = counting(2).with_params(total=torch.zeros(1))
    with FlopCounterMode(display=False) as counter:
        out = distmm.matmul(torch.ones(3, 5), torch.ones(5, 8), writer=writer)
    assert out.tolist() == [[5] * 4] * 3 and writer.params["total"] == 1
    assert counter.get_total_flops() == 2 * 3 * 5 * 8


@pytest.mark.gpu
def test_real_writers_under_inductor(device, tmp_path):
    a, b = (data.integers(s, BF16, 3).to(device) for s in ((70, 24), (24, 136)))
    recording, narrow = writers.amax_writer(None), writers.narrow_writer(tmp_path, 2)
    sending = writers.fp8_partials().WRITER

    def function(a, b, group):
        amax = torch.empty(2, 3, device=a.device)
        y = distmm.matmul(a, b, writer=recording.with_params(amax=amax))
        shard = distmm.matmul_reduce_scatter(a, b, group, writer=sending)
        return y + 1, amax * 2, distmm.matmul(a, b, writer=narrow), shard - 1

    with distmm.init(device=device) as group:
        results = torch.compile(function, fullgraph=True)(a, b, group)
        data.assert_same(results, function(a, b, group))
    data.assert_same(results[1], 2 * writers.block_amax(a.double() @ b.double()))
