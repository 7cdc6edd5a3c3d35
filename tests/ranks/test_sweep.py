"""Every operation in every dtype, on both sides of every size at which its path changes.

support/thresholds.py has the sizes, and support/sweep.py draws the other options from
DISTMM_TEST_SEED. On a GPU each tile, dtype and number of ranks is a kernel to compile, so there the
sweep keeps to a few unless DISTMM_TEST_FULL is set.
"""

import zlib
from contextlib import ExitStack

import pytest
import torch
from support import sweep
from support.launching import LAUNCHED
from support.machine import DEVICE, FULL, SEED
from support.thresholds import (
    ACROSS_NODES,
    BF16,
    COLLECTIVES,
    FP64,
    FUSED,
    MATMUL,
    NORMS,
    THRESHOLDS,
    name_of,
)
from support.worlds import open_world

pytestmark = pytest.mark.sweep

THRIFTY = DEVICE == "cuda" and not FULL


def items(thresholds, operations):
    """About one in twelve is in the sample that most groups of CPU processes run."""
    for threshold in thresholds:
        for operation in (name for name in threshold.operations if name in operations):
            for dtype in threshold.dtypes:
                if operation in NORMS and dtype.is_complex:
                    continue
                if threshold.device not in (None, DEVICE) and not FULL:
                    continue
                if THRIFTY and threshold.large and dtype in FUSED and dtype != BF16:
                    continue
                name = f"{operation}-{name_of(dtype)}-{threshold.sides.__name__}"
                sampled = zlib.crc32(f"{SEED} {name}".encode()) % 12 == 0
                marks = [pytest.mark.sample] * sampled
                yield pytest.param(threshold, operation, dtype, id=name, marks=marks)


def over(thresholds, operations):
    return pytest.mark.parametrize(
        ("threshold", "operation", "dtype"), list(items(thresholds, operations))
    )


def worth_compiling(threshold, dtype, ranks):
    """Two ranks of `split_gpu` get everything, one the small shapes, and three two dtypes."""
    if LAUNCHED or ranks > 3:
        return False
    if ranks == 3:
        has_steps = threshold is THRESHOLDS["steps_of_an_all_reduce"]  # which differ for two
        return dtype in (BF16, FP64) and (has_steps or not threshold.large)
    return ranks == 2 or not threshold.large


@pytest.fixture(autouse=True)
def _one_thread():
    """The blocks of a CPU's sum grow with the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def check_sides(world, new_world, threshold, operation, dtype):
    cases = list(sweep.draw(threshold, operation, dtype, world.size, DEVICE == "cuda", THRIFTY))
    assert cases
    with ExitStack() as stack:
        # Where one thread drives the ranks, a call's kernels are loaded ahead only if its shapes
        # are new to the group. Another test may have had these shapes, with other strides.
        worlds = {(): world} if len(world.groups) == 1 else {}
        for case in cases:
            key = tuple(case.settings.items())
            if key not in worlds:
                worlds[key] = stack.enter_context(new_world(**case.settings))
            sweep.check(worlds[key], case)


@pytest.fixture(scope="module")
def alone():
    with open_world(None) as opened:
        yield opened


if not LAUNCHED:  # it has no ranks

    @over(THRESHOLDS.values(), [MATMUL])
    def test_matmul(alone, threshold, operation, dtype):
        check_sides(alone, None, threshold, operation, dtype)


@over(THRESHOLDS.values(), COLLECTIVES)
def test_collective(world, new_world, threshold, operation, dtype):
    if THRIFTY and not worth_compiling(threshold, dtype, world.size):
        pytest.skip("it has kernels of its own to compile; DISTMM_TEST_FULL=1 runs it")
    check_sides(world, new_world, threshold, operation, dtype)


if LAUNCHED and not THRIFTY:  # it needs processes

    @pytest.fixture(scope="module")
    def two_nodes(world, new_world):
        if world.size < 3:
            pytest.skip("needs a node of several ranks")
        with ExitStack() as stack:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("DISTMM_NODE", f"node{world.groups[0].rank * 2 // world.size}")
                nodes = stack.enter_context(new_world())
            yield nodes

    @pytest.mark.nodes
    @over([ACROSS_NODES], COLLECTIVES)
    def test_across_two_nodes(two_nodes, threshold, operation, dtype):
        check_sides(two_nodes, None, threshold, operation, dtype)
