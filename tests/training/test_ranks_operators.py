"""`torch.ops.distmm` under `opcheck` and `torch.compile`."""

from functools import partial

import pytest
import torch
from support import data
from support.machine import DEVICE
from support.training import leaf, with_gradients
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import distmm

BF16, FP32 = torch.bfloat16, torch.float32

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


def arguments(name, group):
    own = group.counts(5)[group.rank]
    a, b, bias = leaf(2, 5, 3), leaf(3, 4), leaf(4)
    if name == "matmul":
        return (a, b), {"bias": bias, "alpha": 2.0}
    if name == "all_gather_matmul":
        named = {"counts": group.counts(5), "return_gathered": True, "bias": [bias, leaf(2)]}
        return (leaf(2, own, 3), [b, leaf(3, 2)], group.name), named
    named = {"bias": bias, "op": "avg", "alpha": 2.0}
    if name.endswith("norm"):
        residual = leaf(2, own if "scatter" in name else 5, 4)
        named |= {"weight": leaf(4), "norm": "layer", "norm_bias": leaf(4), "residual": residual}
    return (a, b, group.name), named


@pytest.mark.parametrize(
    "name",
    [
        "matmul",
        "matmul_reduce_scatter",
        "matmul_all_reduce",
        "all_gather_matmul",
        "matmul_reduce_scatter_norm",
        "matmul_all_reduce_norm",
    ],
)
def test_opcheck(group, name):
    torch.library.opcheck(getattr(torch.ops.distmm, name).default, *arguments(name, group))


def test_an_unknown_group_name():
    with pytest.raises(ValueError, match="group_name is 'world', but no group"):
        torch.ops.distmm.matmul_all_reduce(leaf(2, 2), leaf(2, 2), "world")


def everything(group, x, w, vector):
    """Each operation in turn. `x` is whole, with rows that the ranks may share unevenly."""
    counts = group.counts(x.shape[1])
    shard = distmm.matmul_reduce_scatter(x, w, group, counts=counts, bias=vector, op="avg")
    (p, q), whole = distmm.all_gather_matmul(
        shard.tanh(), [w, w.T], group, counts=counts, bias=[None, vector], return_gathered=True
    )
    y, _ = distmm.matmul_reduce_scatter_norm(p * q + whole, w, group, weight=vector, residual=shard)
    total = distmm.matmul_all_reduce(distmm.matmul(x, w, alpha=0.5), w, group)
    return y, *distmm.matmul_all_reduce_norm(total, w, group, weight=vector, norm="layer")


def inputs(group, rows=5, dtype=torch.float64):
    shapes = [(2, rows, 8), (8, 8), (8,)]
    return [leaf(*shape, dtype=dtype, seed=group.rank * (len(shape) > 1)) for shape in shapes]


def assert_agree(function, other, tensors):
    torch.testing.assert_close(with_gradients(function, tensors), with_gradients(other, tensors))


@pytest.mark.compiles
def test_dynamic_shapes_compile_once(group):
    eager = partial(everything, group)
    function = compiled(eager, dynamic=True)
    assert_agree(function, eager, inputs(group, 11))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (13, 19, 31):
            assert_agree(function, eager, inputs(group, rows))


@pytest.mark.compiles
def test_inductor_runs_each_collective_in_its_turn(group):
    """Though a rank ignores its result, or needs it only after a later one's."""

    def function(x, w, vector):
        ignored = distmm.matmul_all_reduce(x.detach(), w.detach(), group)
        late = distmm.matmul_reduce_scatter(x, w, group, scatter_dim=0)
        shard = checkpoint(
            distmm.matmul_reduce_scatter, x, w, group, bias=vector, use_reentrant=False
        )
        result = distmm.all_gather_matmul(shard, [w, w.T], group, counts=group.counts(5))[1]
        return (late * result, shard) if group.rank else (late + ignored + result, shard)

    assert_agree(compiled(function, backend="inductor"), function, inputs(group))


def test_no_rank_can_take_anothers_graph_from_the_cache(group):
    """Their shards may differ, so the name that a graph holds must differ too."""
    names = [None] * group.size
    torch.distributed.all_gather_object(
        names, group.name, torch.distributed.new_group(backend="gloo")
    )
    assert len(set(names)) == group.size


def test_checkpointing_and_autocast_within_a_graph(group):
    @torch.autocast(DEVICE, BF16)
    def function(x, w, vector):
        def layer(x):
            hidden = distmm.all_gather_matmul(x, w, group).relu()
            return distmm.matmul_reduce_scatter(hidden, w.T, group, bias=vector)

        return checkpoint(layer, x, use_reentrant=False)

    assert_agree(compiled(function), function, inputs(group, 8, FP32))


def test_out_within_a_graph(group):
    def function(x, w, vector, y, h, product):
        distmm.matmul_all_reduce_norm(x, w, group, weight=vector, residual=h, out=(y, h))
        return distmm.all_gather_matmul(h, [w, w.T], group, gather_dim=0, out=[None, product])

    x, w, vector = (tensor.detach() for tensor in inputs(group))
    ours, expected = ([x * 0, x + 1, x.repeat(group.size, 1, 1)] for _ in range(2))
    results = compiled(function)(x, w, vector, *ours)
    assert results[1] is ours[2]
    data.assert_same([results, ours], [function(x, w, vector, *expected), expected])


def test_fp8_and_complex_within_a_graph(group):
    def function(x, z):
        scaled = distmm.all_gather_matmul(x, [x.T, x.T], group, scale_a=2.0, scale_b=[None, 3.0])
        return scaled, distmm.matmul_all_reduce(z, z, group, alpha=1j)

    x = data.integers((16, 16), FP32, group.rank).to(DEVICE, torch.float8_e4m3fn)
    z = leaf(3, 3, dtype=torch.complex128).detach()
    data.assert_same(compiled(function)(x, z), function(x, z))


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_make_fx(group, mode):
    tensors = [tensor.detach() for tensor in inputs(group)]
    graph = make_fx(lambda *x: everything(group, *x), tracing_mode=mode)(*tensors)
    tensors = [tensor + 1 for tensor in tensors]
    data.assert_same(graph(*tensors), everything(group, *tensors))
