import inspect

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as theirs
from support import data
from support.machine import DEVICE
from support.training import leaf, with_gradients

import distmm
from distmm.symm_mem import fused_all_gather_matmul, fused_matmul_reduce_scatter


@pytest.fixture
def name(group):
    return dist.group.WORLD.group_name


def integers(*shape):
    return data.integers(shape, torch.float32, dist.get_rank()).to(DEVICE)


@pytest.mark.parametrize("ours", [fused_all_gather_matmul, fused_matmul_reduce_scatter])
def test_the_signatures_are_torchs(ours):
    schema = getattr(torch.ops.symm_mem, ours.__name__).default._schema
    assert [
        (x.name, x.kind == x.KEYWORD_ONLY, None if x.default is x.empty else x.default)
        for x in inspect.signature(ours).parameters.values()
    ] == [(x.name, x.kwarg_only, x.default_value) for x in schema.arguments]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_results_are_torchs(name, dim):
    a, bs = integers(4, 6, 8), [integers(8, 4), integers(8, 10)]
    for op in ("sum", "avg"):
        expected = theirs._fused_matmul_reduce_scatter_fallback(a, bs[0], op, dim, name)
        data.assert_same(fused_matmul_reduce_scatter(a, bs[0], op, dim, name), expected)
    bs = [b.repeat(dist.get_world_size(), 1) for b in bs] if dim == 2 else bs
    for keep in (True, False):
        expected = theirs._fused_all_gather_matmul_fallback(a, bs, dim, name, return_A=keep)
        data.assert_same(fused_all_gather_matmul(a, bs, dim, name, return_A=keep), expected)


@pytest.mark.parametrize("shape", [(8, 32), (8, 32, 32), (2, 4, 6, 8)], ids=str)
def test_the_strides_are_torchs(group, name, shape):
    """A compiled graph takes them from torch's operators on the meta device."""

    def strides(functions, a, dim):
        b = a.new_ones(6, a.shape[-1]).T
        tall = b.repeat(group.size, 1) if dim == a.ndim - 1 else b
        whole, products = functions.fused_all_gather_matmul(a, [tall, tall], dim, name)
        _, alone = functions.fused_all_gather_matmul(a, [tall], dim, name, return_A=False)
        shard = functions.fused_matmul_reduce_scatter(a, b, "sum", dim, name)
        return [(y.shape, y.stride()) for y in (whole, *products, *alone, shard)]

    for a in (integers(*shape), integers(*shape).transpose(0, -2)):
        for dim in range(a.ndim):
            expected = strides(torch.ops.symm_mem, a.to("meta"), dim)
            assert strides(distmm.symm_mem, a, dim) == expected, dim


def test_compiled_with_gradients(group, name):
    def function(a, b):
        shard = fused_matmul_reduce_scatter(a, b, "sum", 1, name)
        return fused_all_gather_matmul(shard, [b], 1, name)[1]

    def by_group(a, b):
        return distmm.all_gather_matmul(distmm.matmul_reduce_scatter(a, b, group), b, group)

    inputs = [leaf(2, 4, 3, seed=group.rank), leaf(3, 3, seed=group.rank)]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(by_group, inputs))


def test_the_newest_open_group_is_used_or_one_is_made(job):
    """Ranks that disagree on a shape break the group that they use, and no other."""
    ranks = dist.new_group(backend="gloo")

    def call(rows=4):
        a, b = integers(rows, 3), integers(3, 4)
        return fused_matmul_reduce_scatter(a, b, "sum", 0, ranks.group_name)

    with distmm.init(ranks, device=DEVICE) as older:
        expected = call()
        for_newer = pytest.raises(distmm.MismatchError)
        with for_newer, distmm.init(ranks, device=DEVICE) as newer:
            call(4 + 2 * dist.get_rank())
            newer.synchronize()
        data.assert_same(call(), expected)
        older.synchronize()
    data.assert_same([call(), call()], [expected] * 2)


def test_bad_arguments(name):
    a = integers(4, 4)
    with pytest.raises(ValueError, match="reduce_op must be"):
        fused_matmul_reduce_scatter(a, a, "max", 0, name)
    with pytest.raises(ValueError, match="group_name is 'nobody'"):
        fused_matmul_reduce_scatter(a, a, "sum", 0, "nobody")
    with pytest.raises(TypeError, match="group_name must be"):
        fused_all_gather_matmul(a, [a], 0, dist.group.WORLD)
    with pytest.raises(TypeError, match="Bs must be a list"):
        fused_all_gather_matmul(a, a, 0, name)
    with pytest.raises(TypeError, match="must be a plain torch tensor"):
        fused_matmul_reduce_scatter(None, a, "sum", 0, name)
