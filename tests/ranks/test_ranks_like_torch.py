"""What test_like_torch.py checks of one rank, where peers matter, and a rank's own mistakes."""

import os
import signal
from contextlib import suppress

import pytest
import torch
from support import calls, data, operations
from support.calls import K, M, N, arguments, call, mapped, tensors, tracked
from support.thresholds import BF16, COLLECTIVES, FP8, GATHER
from torch.utils.flop_counter import FlopCounterMode

import distmm

every_collective = pytest.mark.parametrize("operation", COLLECTIVES)


@pytest.fixture(autouse=True)
def _several_ranks(world):
    if world.size == 1:
        pytest.skip("test_like_torch.py has one rank; test_launchers.py runs this on several")


@pytest.fixture
def group(world):
    if len(world.groups) > 1:
        pytest.skip("it launches torch's kernels between the ranks' calls")
    return world.groups[0]


def wrong_k(operation, given):
    with pytest.raises(ValueError, match="differ in K"):
        call(operation, given | {"b": given["b"][1:]})


def wrong_out(operation, given):
    out = given["a"].new_empty(M + 1, N + 1)
    with pytest.raises(ValueError, match="has shape"):
        call(operation, given | {"out": (out, None) if "weight" in given else out})


def bias_elsewhere(operation, given):
    bias = torch.empty_like(given["bias"], device="meta")
    with pytest.raises(ValueError, match="bias"):
        call(operation, tracked(given | {"bias": bias}))


def under_vmap(operation, given):
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(lambda a: call(operation, given | {"a": a}))(given["a"][None])


@every_collective
@pytest.mark.parametrize(
    "mistake", [wrong_k, wrong_out, bias_elsewhere, under_vmap], ids=lambda f: f.__name__
)
def test_one_rank_catches_a_refusal_and_retries(new_world, operation, mistake):
    with new_world(timeout=20) as world:
        given = {group.rank: arguments(operation, group, BF16) for group in world.groups}

        def step(group, culprit=None):
            if group.rank == culprit:
                mistake(operation, given[group.rank])
            return call(operation, given[group.rank])

        # Before the first call of its shape, and before a repeat.
        first = world.run(lambda group: step(group, 0))
        second = world.run(lambda group: step(group, world.size - 1))
        expected = world.run(step)
        data.assert_same(first, expected)
        data.assert_same(second, expected)
        other = operations.case(world, operation, M, N, K)
        other.check(world.run(other.call))


@every_collective
@pytest.mark.parametrize(("dtype", "name"), [(BF16, "a"), (BF16, "b"), (FP8, "scale_a")], ids=str)
def test_one_ranks_lazy_sign_reaches_its_peers(world, group, operation, dtype, name):
    given = arguments(operation, group, dtype)
    expected = call(operation, given)
    if group.rank == 1:
        given[name] = torch._neg_view(-given[name])
    data.assert_same(call(operation, given), expected)


@every_collective
def test_out_gets_a_new_version(group, operation):
    given = arguments(operation, group, BF16)
    out = call(operation, given)
    before = [x._version for x in tensors(out)]
    call(operation, given | {"out": out})
    assert all(x._version > version for x, version in zip(tensors(out), before, strict=True))


@every_collective
@pytest.mark.parametrize("form", ["plain", "out", "gradients"])
def test_the_flop_counter_counts_this_ranks_product(group, operation, form):
    if operation == GATHER:  # all ranks' rows, of which each has another number, by each weight
        counts = [M + rank for rank in range(group.size)]
        given = calls.with_two_weights(arguments(operation, group, BF16, m=counts[group.rank]))
        given, flops = given | {"counts": counts}, 2 * sum(counts) * (N + N // 2) * K
    else:
        k = K * (1 + group.rank)
        given, flops = arguments(operation, group, BF16, k=k), 2 * M * N * k
    if form == "out":
        given["out"] = mapped(torch.zeros_like, call(operation, given))
    with FlopCounterMode(display=False) as counter:
        results = call(operation, tracked(given) if form == "gradients" else given)
        forward = counter.get_total_flops()
        if form == "gradients":
            calls.backward(results)
    assert forward == flops
    assert counter.get_total_flops() == flops * (3 if form == "gradients" else 1)


@every_collective
@pytest.mark.parametrize("form", ["plain", "checkpoint"])
def test_no_call_leaves_a_reference_cycle(group, operation, form):
    calls.check_freed_by_counting(operation, group, form)


def in_a_forked_child(action):
    """The kind and message of what `action` raised there, or "returned"."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            action()
            os.write(writing, b"returned")
        except BaseException as error:
            kind = "DistmmError" if isinstance(error, distmm.DistmmError) else type(error).__name__
            os.write(writing, f"{kind}: {error}".encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        outcome = pipe.read()
    os.waitpid(child, 0)
    return outcome


@pytest.fixture
def parents(world, new_world):
    if world.device.type != "cpu":
        pytest.skip("CUDA itself doesn't survive a fork")
    with new_world(timeout=20) as opened:
        yield opened


def check_later_calls(world, operation):
    for seed, m in enumerate((M, M, 2000)):  # the last grows the workspace
        later = operations.case(world, operation, m, N, K, seed=seed + 2)
        later.check(world.run(later.call))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@every_collective
def test_a_forked_child_cannot_call_its_parents_group(parents, operation):
    (group,) = parents.groups
    known, new = (operations.case(parents, operation, m, N, K, seed=1) for m in (M, M + 1))
    known.check(parents.run(known.call))
    for case in (known, new):
        outcome = in_a_forked_child(lambda case=case: case.call(group))
        assert outcome.startswith("DistmmError") and "fork" in outcome, outcome
    check_later_calls(parents, operation)


def closing(group):
    group.close()


def leaving_a_with_block(group):
    with group:
        pass


def raising_in_a_with_block(group):
    with suppress(KeyError), group:
        raise KeyError


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "action", [closing, leaving_a_with_block, raising_in_a_with_block], ids=lambda f: f.__name__
)
def test_a_forked_child_cannot_end_its_parents_group(parents, action):
    (group,) = parents.groups
    check_later_calls(parents, operations.ALL_REDUCE)
    if group.rank == 0:
        outcome = in_a_forked_child(lambda: action(group))
        refused = outcome.startswith("DistmmError") and "fork" in outcome
        assert outcome == "returned" or refused, outcome
    check_later_calls(parents, operations.ALL_GATHER)
