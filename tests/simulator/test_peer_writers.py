"""Users' writers for the reduce-scatter, on simulated GPUs."""

from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch
from support import writers
from support.machine import FULL

import distmm
from distmm.core.writer import code_of, identity_of
from distmm.errors import MismatchError, PeerTimeoutError
from distmm.kernels.arch.sm90 import HOPPER
from distmm.kernels.arch.sm100 import BLACKWELL
from distmm.kernels.call import BATCH, COLS, ROWS

from .machine import Held, ModelError
from .workloads import PAIRED, SMALL, Output, Product, Ranks, Scatter, expect, integers, stored

SCATTER = Scatter(Product(1, 100, 140, 8, bias=True), ROWS)


@dataclass(frozen=True)
class Written:
    scatter: Scatter
    writer: distmm.Writer
    combine: Any  # gives the sum from the ranks' exact partials


class Writing(Ranks):
    """Takes `Written` calls as well as plain ones."""

    def call(self, scatter, rank):
        if not isinstance(scatter, Written):
            return super().call(scatter, rank)
        call, code = super().call(scatter.scatter, rank), code_of(scatter.writer)
        return replace(call, writer=code, signature=f"{call.signature}; writer={identity_of(code)}")

    def reserve(self, *scatters):
        for call in (self.call(scatter, 0) for scatter in scatters):
            self.links[0].reserve(call.signature, self.kernel(call).specify(call).need)

    def queue(self, written, ranks=None, params=lambda rank: {}):
        if not isinstance(written, Written):
            return super().queue(written, ranks)
        product, size, outputs = written.scatter.product, len(self.gpus), []
        operands = [product.operands(self.rng, product.k) for _ in range(size)]
        operands = [writers.with_varied_scales(a, b) for a, b in operands]
        bias = integers(self.rng, product.n) * product.bias
        total = written.combine([product.alpha * (a @ b) for a, b in operands])
        total = total / (size if written.scatter.average else 1) + bias
        for rank in range(size) if ranks is None else ranks:
            call = self.call(written, rank)
            outputs.append(Output(call.shard(total, rank), call.out_dtype, self.rng.random() < 0.7))
            self.kernel(call)(call)(
                *(stored(x, product.dtype, self.rng.random() < 0.5) for x in operands[rank]),
                bias.to(product.out_dtype) if product.bias else None,
                outputs[-1].tensor,
                params=params(rank),
            )
        return outputs


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = writers.install(writers.FP8_PACKAGE, tmp_path_factory.mktemp("installed"))
    return writers.fp8_partials(folder)


def in_fp8(example, scatter, writer=None):
    return Written(scatter, writer or example.WRITER, lambda x: sum(map(example.as_sent, x)))


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    writer = writers.built_in_copy(tmp_path_factory.mktemp("copy"))
    return Written(SCATTER, writer, lambda partials: sum(x.bfloat16().double() for x in partials))


@pytest.mark.parametrize(
    ("compiler", "tile"),
    [(HOPPER, SMALL), (BLACKWELL, PAIRED)] + [(HOPPER, PAIRED), (BLACKWELL, SMALL)] * FULL,
    indirect=["compiler"],
    ids=lambda x: x.name,
)
def test_the_installed_example_on_uneven_shards(compiler, example, tile):
    """SMALL is narrower than a cell of FP8, and so gives way to a wider tile."""
    product = Product(2, 75, 270, 24, alpha=-3, bias=True)
    splits = [(BATCH, (0, 2)), (ROWS, (5, 70)), (COLS, (133, 137))]
    calls = [in_fp8(example, Scatter(product, *split, average=not split[0])) for split in splits]
    with Writing(compiler, 0, [tile] * 2, [2, 4]) as group:
        group.gpus[1].held, group.gpus[0].delay_ns = Held(2), 100_000
        group.check(*calls)


def test_a_copy_of_the_built_in_writer_mixes_with_other_calls(compiler, example, copied):
    with Writing(compiler, 1, [SMALL] * 2, [2, 1]) as group:
        group.gpus[1].delay_ns = 100_000
        group.check(copied, in_fp8(example, SCATTER), SCATTER, in_fp8(example, SCATTER), copied)


def test_ranks_with_different_writers_fail_at_once(compiler, example, copied):
    with Writing(compiler, 0, [SMALL] * 2, [2, 2]) as group:
        group.reserve(copied)
        for view in group.pool.workspaces[-1].views:
            group.allow_races(view)
        outputs = group.queue(copied, [0]) + group.queue(in_fp8(example, SCATTER), [1])
        expect(group, range(2), outputs, MismatchError, "differ in writer")
        assert group.now_ns < 10**9


@pytest.mark.parametrize("held", [None, Held(2)], ids=["idle", "held"])
def test_a_missing_rank_is_named_and_the_results_are_nan(compiler, example, held):
    with Writing(compiler, 0, [SMALL] * 2, [3, 3], timeout=0.01) as group:
        group.gpus[0].held, call = held, in_fp8(example, SCATTER)
        group.reserve(call)
        outputs = group.queue(call, [0]) + group.queue(call, [0])
        expect(group, [0], outputs, PeerTimeoutError, "^rank 1 didn't join")


def test_a_writer_that_needs_more_than_the_limit_is_declined(compiler, example):
    with Writing(compiler, 0, [SMALL] * 2, [2, 2]) as group:
        call = group.call(in_fp8(example, SCATTER), 0)
        kernel, fabric = group.kernel(call), group.links[0].fabric
        fabric.limit = needed = kernel.specify(call).need.total(group.granule)
        assert kernel.declines(call) is None
        fabric.limit -= 1
        assert f"is {needed - 1}, but with a writer it takes {needed}" in kernel.declines(call)


@pytest.mark.skipif(not FULL, reason="by default only a GPU runs this writer")
def test_a_writer_with_params_and_its_own_way_to_combine(compiler, tmp_path):
    scatter = Scatter(Product(1, 70, 50, 8, out_dtype=torch.float32), ROWS)
    call = Written(scatter, writers.largest_writer(tmp_path), writers.largest_of)
    tags = torch.zeros(70, 50, dtype=torch.int32)
    with Writing(compiler, 0, [SMALL] * 3, [2, 1, 2]) as group:
        outputs = group.queue(call, params=lambda rank: {"tag": 10**rank, "tags": tags, "n": 50})
        group.synchronize()
    for output in outputs:
        output.check()
    assert (tags == 111).all()


@pytest.mark.skipif(not FULL, reason="it checks the simulator, at the cost of another kernel")
def test_a_flag_before_its_data_is_a_race(compiler, example, tmp_path):
    text = example.HEADER.read_text().replace("    sender.store(", "sender.flag(); sender.store(")
    (tmp_path / "early.cuh").write_text(text)
    writer = distmm.Writer(tmp_path / "early.cuh", "fp8_partials::Fp8Partials")
    with (
        Writing(compiler, 0, [SMALL] * 2, [2, 2]) as group,
        pytest.raises(ModelError, match="race"),
    ):
        group.check(in_fp8(example, SCATTER, writer))
