"""One test body for every way of having ranks."""

import random
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import torch
from cuda.bindings import driver as cu

import distmm
from distmm.comm.control import Control
from distmm.comm.group import communicator
from distmm.jit.driver import check
from support import data
from support.machine import DEVICE


class World:
    """The ranks of one group that live in this process: one, or all of `split_gpu`'s."""

    def __init__(self, groups):
        self.groups = groups
        self.size = groups[0].size
        self.device = groups[0].device

    def each(self, step):
        """Queues `step(group)` for each local rank, and returns the results by rank."""
        results = {}
        for group in self.groups:
            with self.stream_of(group):
                results[group.rank] = step(group)
        return results

    def run(self, step):
        """The same, after all earlier work on any stream, and waits for it."""
        self.settle()
        results = self.each(step)
        self.settle()
        for group in self.groups:
            group.check()
        return results

    def stream_of(self, group):
        return torch.cuda.stream(group.stream) if hasattr(group, "stream") else nullcontext()

    def second_stream(self, group):
        """On the rank's own SMs: blocks on another rank's could keep that rank's from starting."""
        if not hasattr(group, "stream"):
            return torch.cuda.Stream()
        context = check(cu.cuStreamGetGreenCtx(group.stream.cuda_stream))
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return torch.cuda.ExternalStream(int(check(cu.cuGreenCtxStreamCreate(context, flags, 0))))

    def settle(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def operands(self, a_shape, b_shape, dtype=torch.bfloat16, seed=0, make=data.integers):
        """Every rank's `(a, b)`. A shape may be a function of the rank."""

        def one(shape, rank, salt):
            shape = shape(rank) if callable(shape) else shape
            return make(shape, dtype, (seed * 64 + rank) * 2 + salt).to(self.device)

        return [(one(a_shape, rank, 0), one(b_shape, rank, 1)) for rank in range(self.size)]

    def shards(self, whole, scatter_dim=-2, counts=None):
        if counts is None:
            chunks = whole.chunk(self.size, scatter_dim)
            counts = [chunk.shape[scatter_dim] for chunk in chunks]
            counts += [0] * (self.size - len(counts))
        return whole.split(list(counts), scatter_dim)

    def reduce_scatter(self, operands, **options):
        return self.run(lambda g: distmm.matmul_reduce_scatter(*operands[g.rank], g, **options))

    def expect(self, results, operands, scatter_dim=-2, counts=None, **options):
        shards = self.shards(data.promised_sum(operands, **options), scatter_dim, counts)
        for rank, result in results.items():
            data.assert_same(result, shards[rank])

    def check(self, operands, **options):
        """The call gives exactly what it promises."""
        self.expect(self.reduce_scatter(operands, **options), operands, **options)

    def random_operands(self, rng, seed=0):
        batch = [rng.randint(1, 4) for _ in range(rng.choice([0, 0, 1, 2]))]
        m, n, k = (rng.choice([rng.randint(1, 20), rng.randint(1, 400), 256]) for _ in range(3))
        a_batch, b_batch = ([rng.choice([size, size, 1]) for size in batch] for _ in range(2))
        operands = self.operands((*a_batch, m, k), (*rng.choice([b_batch, []]), k, n), seed=seed)
        operands = [
            tuple(data.laid_out(x, rng.choice(data.LAYOUTS), self.device) for x in pair)
            for pair in operands
        ]
        return operands

    def from_every_rank(self, value):
        """One from each process."""
        return communicator(self.groups[0]).channel.exchange(value, "the test")

    def epoch(self):
        """How many times the ranks have met."""
        link = communicator(self.groups[0]).link
        if self.device.type == "cpu":
            return link._epoch
        word = link.fabric.memory.read(link.fabric.controls[link.rank], Control.epoch.offset, 8)
        return int.from_bytes(word, "little")

    def check_random_call(self, seed):
        rng = random.Random(seed)
        operands = self.random_operands(rng, seed)
        n = operands[0][1].shape[-1]
        whole = torch.matmul(*(x.float() for x in operands[0]))
        dim = rng.randrange(whole.ndim)
        cuts = sorted(rng.randint(0, whole.shape[dim]) for _ in range(self.size - 1))
        counts = rng.choice([None, np.diff([0, *cuts, whole.shape[dim]]).tolist()])
        bias = data.laid_out(
            data.integers((n,), torch.bfloat16, seed), rng.choice(data.LAYOUTS), self.device
        )
        options = {
            "scatter_dim": dim,
            "counts": counts,
            "op": rng.choice(["sum", "avg"]),
            "alpha": rng.choice([1, 1, -0.5]),
            "bias": rng.choice([None, bias]),
        }
        outs = [
            data.laid_out(
                shard.to(torch.bfloat16) * torch.nan, rng.choice(data.LAYOUTS), self.device, 999
            )
            for shard in self.shards(whole, dim, counts)
        ]
        results = self.run(
            lambda g: distmm.matmul_reduce_scatter(
                *operands[g.rank], g, out=outs[g.rank], **options
            )
        )
        self.expect(results, operands, **options)
        for rank, result in results.items():
            assert result is outs[rank]
            assert data.surroundings_intact(result, 999)


@contextmanager
def open_world(split, **settings):
    """`split` ranks of this GPU, or with None the ranks that the launcher started."""
    settings.setdefault("timeout", 20 if split else 120)
    if split:
        groups = distmm.testing.split_gpu(split, **settings)
    else:
        groups = [distmm.init(device=DEVICE, **settings)]
    with ExitStack() as stack:
        yield World([stack.enter_context(group) for group in groups])
