"""A call that a rank gets wrong, skips or abandons."""

import ctypes
from dataclasses import replace

import pytest

from distmm.comm.control import Control
from distmm.errors import MismatchError, PeerTimeoutError
from distmm.kernels.call import COLS, ROWS

from .workloads import PAIRED, PORTABLE, SMALL, Product, Ranks, Scatter, expect

SCATTER = Scatter(Product(1, 100, 72, 8), ROWS)
SECOND = 10**9

pytestmark = [
    pytest.mark.every_architecture,
    pytest.mark.parametrize(
        "kernel", [SMALL, PAIRED, PORTABLE], ids=["fused", "clusters", "portable"]
    ),
]


@pytest.fixture(params=range(2))
def seed(request):
    return request.param


def three_ranks(compiler, seed, kernel, timeout=600):
    return Ranks(compiler, seed, [kernel] * 3, [2, 2, 2], timeout)


def test_a_mismatch_fails_every_rank_at_once(compiler, seed, kernel):
    other = replace(SCATTER, axis=COLS)
    with three_ranks(compiler, seed, kernel) as group:
        group.reserve(SCATTER, other)
        # Ranks that disagree about the slots overwrite each other's, and their sums are discarded.
        for view in group.pool.workspaces[-1].views:
            group.allow_races(view)
        outputs = group.queue(SCATTER, [0, 2]) + group.queue(other, [1])
        match = r"(?s)differ in axis.*rank 0, rank 2: .*axis=1.*rank 1: .*axis=2"
        expect(group, range(3), outputs, MismatchError, match)
        assert group.now_ns < SECOND


def test_a_missing_rank_is_named_after_the_timeout(compiler, seed, kernel):
    with three_ranks(compiler, seed, kernel, timeout=0.1) as group:
        group.check(SCATTER)
        outputs = group.queue(SCATTER, [0, 2])
        expect(group, [0, 2], outputs, PeerTimeoutError, "^rank 1 didn't join")
        assert 0.1 * SECOND < group.now_ns < 10 * SECOND

        # The late rank finds every partial that it needs, and must fail nonetheless.
        expect(group, [1], group.queue(SCATTER, [1]), PeerTimeoutError, "^rank 1 didn't join")


def test_a_slow_rank_within_the_timeout_is_no_fault(compiler, seed, kernel):
    with three_ranks(compiler, seed, kernel, timeout=0.1) as group:
        group.gpus[1].delay_ns = int(0.09 * SECOND)
        group.check(SCATTER)


def test_a_clock_that_is_set_back_is_no_timeout(compiler, kernel):
    with three_ranks(compiler, 0, kernel) as group:
        group.gpus[1].delay_ns = SECOND
        outputs = group.queue(SCATTER)
        group.run_for(SECOND // 2)
        group.set_clock_back(SECOND // 2)
        group.synchronize()
        for link, output in zip(group.links, outputs, strict=True):
            link.synchronize()
            output.check()


def test_a_rank_that_comes_as_the_others_give_up_leaves_no_wrong_number(compiler, kernel):
    """Bisects the delay, which closes in on the moment at which the waits end."""
    early, late = 10_000, 10_000_000
    for seed in range(16):
        with Ranks(compiler, seed // 8, [kernel] * 2, [4, 4], timeout=1e-6) as group:
            delay = group.gpus[1].delay_ns = round((early * late) ** 0.5)
            outputs = group.queue(SCATTER)
            group.synchronize()
            for link, output in zip(group.links, outputs, strict=True):
                if link.fault():
                    output.check_is_right_or_nan()
                else:
                    output.check()
            early, late = (early, delay) if group.links[0].fault() else (delay, late)
    assert 10_000 < early <= late < 10_000_000


@pytest.mark.parametrize("wait_ns", [0, 1_000_000], ids=["before", "during"])
def test_a_departure_ends_the_wait(compiler, seed, kernel, wait_ns):
    with three_ranks(compiler, seed, kernel) as group:
        group.reserve(SCATTER)
        served = group.queue(SCATTER)
        outputs = group.queue(SCATTER, [0, 1])
        group.run_for(wait_ns)
        assert group.links[2].depart(abandon=False) is None
        expect(group, [0, 1], outputs, PeerTimeoutError, "^rank 2 left the group")
        assert group.now_ns < SECOND
        for output in served:
            output.check()


def test_a_dead_rank_ends_only_the_waits_that_it_has_not_served(compiler, seed, kernel):
    with three_ranks(compiler, seed, kernel) as group:
        group.reserve(SCATTER)
        group.gpus[1].delay_ns = 30_000_000  # rank 0 waits long enough to look for the dead
        served = group.queue(SCATTER)
        outputs = group.queue(SCATTER, [0, 1])
        group.run_for(1_000_000)
        group.links[0].lose(2)
        expect(group, [0, 1], outputs, PeerTimeoutError, "^rank 2 left the group")
        assert group.now_ns < SECOND
        for output in served:
            output.check()


def test_the_host_can_abandon_a_waiting_launch(compiler, seed, kernel):
    with three_ranks(compiler, seed, kernel) as group:
        (output,) = group.queue(SCATTER, [0])
        group.run_for(1_000_000)
        group.links[0].depart(abandon=True)
        assert group.now_ns < SECOND
        output.check_is_nan()


def test_launches_behind_a_fault_send_nothing_and_do_not_wait(compiler, seed, kernel):
    with three_ranks(compiler, seed, kernel, timeout=0.01) as group:
        expect(group, [0], group.queue(SCATTER, [0]), PeerTimeoutError, "^rank 1, rank 2 didn't")
        workspace = group.pool.workspaces[-1]

        def peer_memory():
            control = ctypes.string_at(group.pool.controls[1], ctypes.sizeof(Control))
            return control, ctypes.string_at(workspace.views[1], workspace.nbytes)

        before, start = peer_memory(), group.now_ns
        outputs = group.queue(SCATTER, [0])
        group.links[0].barrier("an empty call")
        outputs += group.queue(SCATTER, [0])
        expect(group, [0], outputs, PeerTimeoutError, "^rank 1, rank 2 didn't")
        assert group.now_ns - start < 0.001 * SECOND
        group.run_for(SECOND)
        assert peer_memory() == before
