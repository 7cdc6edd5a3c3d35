"""`testing.mirror` on a simulated GPU, through the public functions."""

import pytest
import torch
from support import mirrors
from support.forcing import forcing

import distmm
from distmm.comm.group import communicator
from distmm.kernels import pacing
from distmm.kernels.chunks import GatherBinding

from .machine import Held
from .public import RANKS, mirror
from .workloads import PORTABLE, SMALL

kernels = pytest.mark.parametrize("kernel", [SMALL, PORTABLE], ids=["fused", "portable"])


def check(result, exact):
    known = ~exact.isnan()
    assert result.shape == exact.shape and torch.equal(result[known].double(), exact[known])


@kernels
def test_reduce_scatter(compiler, kernel):
    """Shards that are alike, empty, astride cells and short, along each axis."""
    cases = [(1, [4, 4, 4]), (1, [1, 0, 0]), (1, [67, 67, 66]), (1, [0, 2, 3]), (1, [2, 70, 1])]
    cases += [(0, [2, 2, 1]), (2, [72, 72, 56])]
    with mirror(compiler, kernel) as (gpu, group):
        for axis, counts in cases:
            shape = [1, 5, 72]
            shape[axis] = sum(counts)
            a, b, partial = gpu.operands(*shape)
            b = b.repeat(len(a), 1, 1)  # else the batches would count as rows
            shard = distmm.matmul_reduce_scatter(a, b, group, scatter_dim=axis, counts=counts)
            check(shard, mirrors.shard_sum(partial, counts, axis))


@kernels
@pytest.mark.parametrize("steps", [1, 2])
def test_all_reduce_and_its_norm(compiler, kernel, steps):
    with mirror(compiler, kernel, steps) as (gpu, group):
        for m in (12, 2, 80):
            a, b, partial = gpu.operands(1, m, 72)
            exact = mirrors.all_reduced(partial, group.counts(m), steps)
            total, y, h = outs = torch.zeros(3, 1, m, 72, dtype=a.dtype)
            if exact.isnan().any():  # the shards overlap there, but nowhere in the workspace
                gpu.allow_races(outs.data_ptr())
            distmm.matmul_all_reduce(a, b, group, out=total)
            distmm.matmul_all_reduce_norm(a, b, group, weight=gpu.draw(72), out=(y, h))
            check(total, exact)
            check(h, exact)


@kernels
def test_all_gather(compiler, kernel):
    with mirror(compiler, kernel) as (gpu, group):
        for batch, m in ((2, 12), (1, 1), (1, 200)):
            counts = group.counts(m)
            own, b, _ = gpu.operands(batch, counts[0], 8, 136)
            product, rows = distmm.all_gather_matmul(
                own, b, group, counts=counts, return_gathered=True
            )
            check(rows, mirrors.gathered(own, m).double())
            check(product, (rows.double() @ b.double()).bfloat16().double())

        with pytest.raises(ValueError, match="gives rank 2 more than rank 0"):
            distmm.all_gather_matmul(own[:, :2], b, group, counts=[2, 1, 3])
        # These shards overlap in the workspace, but the call stays within it, and ends.
        link, own = communicator(group).link, gpu.draw(2, 70, 136)
        reserve = link.reserve

        def racy(*arguments):
            workspace = reserve(*arguments)
            gpu.allow_races(workspace.views[0])
            return workspace

        link.reserve = racy
        distmm.all_gather_matmul(own, b, group, counts=[70, 0, 3])


def test_a_list_of_weights_takes_one_launch(compiler, monkeypatch):
    """One has no columns, one has batches and no bias, and one's result has to be copied."""
    with mirror(compiler, SMALL) as (gpu, group):
        own, b, _ = gpu.operands(2, 5, 88, 16)
        weights = [b[:, :8], b[:, :0], b[:, 8:80], torch.stack([b[:, 80:], -b[:, 80:]])]
        biases = [gpu.draw(8), None, gpu.draw(72), None]
        outs = [gpu.draw(2, 8, 5 * RANKS).mT, None, None, None]
        launches, queue = [], gpu._queue
        monkeypatch.setattr(gpu, "_queue", lambda *x, **named: launches.append(queue(*x, **named)))
        results = distmm.all_gather_matmul(own, weights, group, bias=biases, out=outs)
        assert len(launches) == 1 and results[0] is outs[0]
        rows = mirrors.gathered(own, 5 * RANKS).double()
        for result, weight, bias in zip(results, weights, biases, strict=True):
            check(result, rows @ weight.double() + (0 if bias is None else bias))


def test_gathered_rows_land_in_the_order_in_which_they_are_needed(compiler, monkeypatch):
    for name, cycles in (("MOVE", 100), ("STORE", 1), ("LANDING", 1)):
        monkeypatch.setattr(pacing, f"{name}_CYCLES", cycles)
    bindings, plan = [], GatherBinding.plan
    monkeypatch.setattr(GatherBinding, "plan", lambda *x: bindings.append(x[0]) or plan(*x))
    with mirror(compiler, SMALL) as (gpu, group), forcing(tile=SMALL, packets=False):
        own, b, partial = gpu.operands(1, 256, 8, 16)
        for held in (None, Held(1)):
            gpu.current.held = held
            check(distmm.all_gather_matmul(own, b, group), mirrors.gathered(partial, 256 * RANKS))
        gather = bindings[0].gather
        assert gather.all_passes > gather.urgent_passes
        by_step = [gather.landings[-step % RANKS] for step in range(RANKS)]
        assert by_step == sorted(by_step)


def test_a_released_subclass_of_the_fused_gather_takes_a_list(compiler, registry):
    with mirror(compiler, SMALL) as (gpu, group):

        @distmm.register("all_gather_matmul", type="gpu", arch=compiler.architecture.arch)
        class Gather(distmm.select("all_gather_matmul", communicator(group).target)):
            def __call__(self, a, b, bias, out, gathered):
                super().__call__(a, b, bias, out, gathered)
                gpu.synchronize()  # the CPU multiplies the other weight

        own, b, partial = gpu.operands(1, 4, 24)
        exact = mirrors.gathered(partial, 4 * RANKS)
        narrow, wide = distmm.all_gather_matmul(own, [b[:, :8], b], group)
        check(narrow, exact[..., :8])
        check(wide, exact)


def test_prepare_and_explain(compiler):
    with mirror(compiler, SMALL) as (gpu, group):
        own, b, _ = gpu.operands(1, 3, 8, 256)
        needed = group.workspace_needed(distmm.all_gather_matmul, own, b, group)
        group.prepare(distmm.all_gather_matmul, own, b, group)
        for m in range(1, 10):
            counts = group.counts(m)
            distmm.all_gather_matmul(own[:, : counts[0]], b, group, counts=counts)
        assert group.workspace_bytes == needed
        choice = distmm.explain(distmm.matmul_all_reduce, own, b, group)
        assert "mirror" in choice.transport and not choice.fallback
    assert group.workspace_bytes == 0
