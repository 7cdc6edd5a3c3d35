"""`moe`, its exchange of tokens and its gradients, under the ISA's ordering rules."""

import random

import pytest
import torch
from support import data, moe
from support.machine import FULL
from support.moe import BF16, FP64

import distmm
from distmm.comm.communicator import Settings
from distmm.comm.device_link import DryLink
from distmm.comm.group import communicator
from distmm.core.operation import Operation
from distmm.errors import MismatchError, PeerTimeoutError
from distmm.kernels.tile import Tile
from distmm.ops.moe import Exchanging

from . import public
from .machine import Held
from .test_planted_faults import NO_BARRIER, WRONG_RESULT, check_fault, fault, race, without
from .workloads import SMALL, Ranks

CPU = torch.device("cpu")
SIZES = 2, 72, 16  # a rank's experts, H and I
BACKWARD = {"scale_in": None, "scale_out": None, "max_tokens": 20}
BACKWARD |= {"wanted": [True] * 4, "transposed": [False] * 2}


def alone(compiler, seed=0):
    with public.local(compiler, SMALL, seed, clusters=2):
        choices = [-1, 1, 1, 1, 2, 4]
        moe.check_moe(random.Random(seed), "relu", (5, 140, 72), 50, 3, BF16, CPU, None, choices)


def test_one_device(compiler, monkeypatch):
    alone(compiler)
    monkeypatch.setattr("distmm.kernels.grouped._DRAWN_BYTES", 0)  # as with a long K
    alone(compiler)
    with public.local(compiler, SMALL):
        moe.check_moe(random.Random(0), "relu", (35, 8, 8), 30, 37, BF16, CPU, choices=[0, 20, 34])


@pytest.mark.parametrize(("fp8", "cols"), [("strips", 128), (None, 256)])
def test_a_tile_of_two_warpgroups(compiler, fp8, cols):
    """With gather warps, the widest tile is multiplied in two halves."""
    with public.local(compiler, Tile(128, cols, 1)):
        moe.check_moe(random.Random(0), "swiglu", (2, 264, 139), 60, 2, BF16, CPU, fp8, [0, 0, 1])


@pytest.mark.parametrize("name", ["swiglu", "relu", "gelu", "geglu_tanh"][: 4 if FULL else 1])
def test_gradients(compiler, name):
    with public.local(compiler, SMALL, clusters=2):
        for layout, inner in (("dense", 24), ("transposed", 11)):
            options = {"choices": [-1, 0, 0, 0, 2], "biased": True, "layout": layout}
            moe.check_gradients(random.Random(0), name, (3, 76, inner), 45, 3, BF16, CPU, **options)


def test_blackwell_says_why_it_declines(monkeypatch):
    target = distmm.Device("gpu", "cuda", "sm_100a")
    monkeypatch.setattr("distmm.kernels.select.describe", lambda device: target)
    rng = random.Random(0)
    given = moe.random_tokens(rng, 4, 2, 72, [0], BF16, CPU)
    choice = distmm.explain(
        distmm.moe, **given, **moe.random_layer(rng, "relu", SIZES, BF16, CPU).given
    )
    assert choice.fallback and "can't gather tokens" in str(choice)


class Exchange(Ranks):
    """The operations' own launches, on tensors that need no copy, since nothing runs at once."""

    def launch(self, operation: type[Operation], rank, given, pushed):
        group, given = self.groups[rank], operation.defaults | given
        communicator(group).settings = Settings()
        checked = operation(given, rank, group.size)
        call = checked.call(group)
        call = type(call)(**vars(call) | {"device": torch.device("cuda", rank)})
        spec = self.kernel(call, packets=pushed).specify(call)
        results = [torch.ones(x.shape, dtype=x.dtype) for x in checked.results]
        return spec.need, lambda: checked.bind(call, spec.bind())(given, results) or results

    def run(self, operation, *calls, pushed=False, racy=False):
        """A call has the arguments of each rank, or None. Returns the results likewise."""
        launches = [
            [
                given and self.launch(operation, rank, given, pushed)
                for rank, given in enumerate(each)
            ]
            for each in calls
        ]
        for need, _ in (x for each in launches for x in each if x):
            self.links[0].reserve("", need)
        for view in self.pool.workspaces[-1].views * racy:
            self.allow_races(view)
        results = [[x and x[1]() for x in each] for each in launches]
        self.synchronize()
        return results

    def layer(self, name="relu", biased=False):
        sizes = len(self.gpus) * SIZES[0], *SIZES[1:]
        whole = moe.random_layer(self.rng, name, sizes, BF16, CPU, biased=biased, layout="dense")
        for name in ("bias_in", "bias_out") * biased:
            whole.given[name] = whole.given[name].contiguous()
        return whole, [whole.share(r * SIZES[0], SIZES[0]).given for r in range(len(self.gpus))]

    def tokens(self, counts, choices=None):
        choices = choices or range(-1, len(self.gpus) * SIZES[0])
        each = [
            moe.random_tokens(self.rng, n, 3, SIZES[1], choices, BF16, CPU, "dense") for n in counts
        ]
        return [x | {"expert_weights": x["expert_weights"].float()} for x in each]

    def check(self, *counts, pushed=False, choices=None):
        """One call for each list of the ranks' numbers of tokens."""
        (whole, shares), most = self.layer(), {"max_tokens": max(map(max, counts))}
        tokens = [self.tokens(each, choices) for each in counts]
        calls = [[x | y | most for x, y in zip(each, shares, strict=True)] for each in tokens]
        results = self.run(Exchanging, *calls, pushed=pushed)
        for link in self.links:
            link.synchronize()
        for each, found in zip(tokens, results, strict=True):
            for own, (result,) in zip(each, found, strict=True):
                moe.assert_right(result, moe.promised(own, whole), whole)


def exchange(compiler, seed, pushed=False):
    """The second call takes the first one's places."""
    with Exchange(compiler, seed, [SMALL] * 2, [2, 1]) as group:
        group.check([12, 20], [20, 9], pushed=pushed)


@pytest.mark.parametrize("pushed", [True, False])
def test_ranks_exchange_tokens(compiler, pushed):
    for seed in range(2):
        exchange(compiler, seed, pushed)
    with Exchange(compiler, 0, [SMALL] * 3, [1, 2, 1]) as group:
        group.gpus[1].delay_ns = 10_000_000
        group.check([30, 0, 9], pushed=pushed, choices=[4, 5, 5, 0])


def test_one_block_of_each_launch_is_enough(compiler):
    """So many picks that two blocks make the routes, though few of them name an expert."""
    with Exchange(compiler, 0, [SMALL] * 2, [2, 2]) as group:
        group.gpus[0].held = Held(1)
        group.check([3, 350], choices=[-1] * 30 + [0, 1, 3])


def test_the_backward_pass_of_an_exchange(compiler):
    with Exchange(compiler, 0, [SMALL] * 2, [1, 2]) as group:
        (whole, shares), tokens = group.layer("swiglu", True), group.tokens([20, 7])
        arriving = [data.integers(x["x"].shape, BF16, 1) for x in tokens]
        each = zip(tokens, shares, arriving, strict=True)
        calls = [x | y | BACKWARD | {"arriving": z} for x, y, z in each]
        (results,) = group.run(Exchanging.gradient.backward, calls)
    truth = moe.gradients(moe.by_loop, moe.joined(tokens) | whole.given, torch.cat(arriving), FP64)
    for rank, found in enumerate(results):
        own = {n: x.split(2 if n in moe.EXPERTS else [20, 7])[rank] for n, x in truth.items()}
        moe.assert_gradients(dict(zip(moe.LEAVES, found, strict=True)), own, BF16)


@pytest.mark.parametrize("error", [PeerTimeoutError, MismatchError])
def test_a_fault_gives_nan_in_this_call_and_the_next(compiler, error):
    with Exchange(compiler, 0, [SMALL] * 2, [2, 1], timeout=0.01) as group:
        pairs = zip(group.tokens([6, 5]), group.layer()[1], strict=True)
        first, second = (x | y for x, y in pairs)
        call = [first, second if error is MismatchError else None]
        # Ranks that disagree about the inboxes overwrite each other's, which nothing then reads.
        for found in group.run(Exchanging, call, call, racy=error is MismatchError):
            assert all(own[0].isnan().all() for own in found if own)
        with pytest.raises(error, match="rank 1"):
            group.links[0].synchronize()


def test_a_fault_makes_every_gradient_nan(compiler):
    with Exchange(compiler, 0, [SMALL] * 2, [2, 1], timeout=0.01) as group:
        tokens, share = group.tokens([6, 5])[0], group.layer("swiglu", True)[1][0]
        call = tokens | share | BACKWARD | {"arriving": tokens["x"]}
        ((found, _),) = group.run(Exchanging.gradient.backward, [call, None])
        assert len(found) == len(moe.LEAVES) and all(x.isnan().all() for x in found)
        with pytest.raises(PeerTimeoutError):
            group.links[0].synchronize()


def test_a_mirror_gives_what_ranks_with_equal_experts_would(compiler):
    rng, (experts, hidden, _) = random.Random(0), SIZES
    layer = moe.random_layer(rng, "relu", SIZES, BF16, CPU)
    tokens = moe.random_tokens(rng, 20, 3, hidden, range(public.RANKS * experts), BF16, CPU)
    expected = moe.promised(tokens | {"expert_ids": tokens["expert_ids"] % experts}, layer)
    with public.mirror(compiler, SMALL, packets=False) as (_, group):
        moe.assert_right(distmm.moe(**tokens, **layer.given, group=group), expected, layer)


@pytest.mark.parametrize("packets", [True, False])
def test_an_all_reduce_on_the_fused_experts_is_no_fallback(compiler, packets):
    rng, (experts, hidden, _) = random.Random(0), SIZES
    layer = moe.random_layer(rng, "relu", SIZES, BF16, CPU)
    tokens = moe.random_tokens(rng, 5, 3, hidden, range(2 * experts), BF16, CPU)
    expected = (public.RANKS * moe.promised(tokens, layer).to(BF16).float()).to(BF16)
    with public.mirror(compiler, SMALL, packets=packets, strict=True) as (machine, group):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("distmm.kernels.select.describe", lambda _: communicator(group).target)
            data.assert_same(distmm.moe_all_reduce(**tokens, **layer.given, group=group), expected)
        assert machine.now_ns > 0


def test_a_dry_run_reads_no_routes_from_recycled_memory(compiler, monkeypatch):
    """`split_gpu` makes one before each new call."""
    rng, new_empty = random.Random(0), torch.Tensor.new_empty
    layer = moe.random_layer(rng, "relu", SIZES, BF16, CPU)
    tokens = moe.random_tokens(rng, 20, 3, SIZES[1], [0, 3], BF16, CPU)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *args, **named: new_empty(*args, **named).fill_(-(2**20))
    )
    with public.mirror(compiler, SMALL, packets=False) as (machine, group):
        communicator(group).link = DryLink(communicator(group).link)
        distmm.moe(**tokens, **layer.given, group=group)
        assert machine.now_ns > 0


def test_a_workspace_beyond_the_loaders_reach_is_refused_every_time(compiler, monkeypatch):
    rng = random.Random(0)
    given = moe.random_tokens(rng, 20, 3, SIZES[1], [0, 3], BF16, CPU)
    given |= moe.random_layer(rng, "relu", SIZES, BF16, CPU).given
    monkeypatch.setattr("distmm.kernels.experts.routing.FURTHEST_BYTES", 1024)
    with public.mirror(compiler, SMALL) as (_, group):
        for _ in range(2):
            with pytest.raises(ValueError, match="workspace of at most 1024 bytes"):
                distmm.moe(**given, group=group)


def pushed(compiler, seed):
    exchange(compiler, seed, True)


FAULTS = {
    "wgmma reads gathered rows with no proxy fence": fault(
        alone,
        "no proxy fence.*token_loader.*read by a wgmma",
        ("gemm/operands_sm90.cuh", r"ptx::fence_proxy_async_shared\(\);", "{}"),
    ),
    "a token read before it is pulled": fault(
        exchange,
        f"{race('pull.cuh', 'token_loader')}|{WRONG_RESULT}",
        ("experts/token_loader.cuh", r"pull.wait\(.*\);", "{}"),
    ),
    "a pulled token released by one lane alone": fault(
        exchange,
        race("write by thread [^\n]*pull.cuh", "token_loader"),
        without("experts/pull.cuh", "warp_sync", "if"),
    ),
    "outputs in the buffer that holds the tokens": fault(
        pushed,
        f"data race|{WRONG_RESULT}",
        ("experts/dispatch.cuh", r"buffer\(epoch \+ 1\)", "buffer(epoch)"),
    ),
    "no barrier before the routes are made": fault(
        pushed, f"data race|out of bounds|{WRONG_RESULT}", NO_BARRIER
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(compiler, name):
    check_fault(compiler, FAULTS[name])
