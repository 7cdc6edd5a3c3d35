"""As test_planted_faults.py, for Blackwell's mainloop."""

import pytest

from distmm.kernels.arch.sm100 import BLACKWELL

from .machine import ModelError
from .test_planted_faults import SEEDS, WRONG_RESULT, check_fault, fault, race, without
from .workloads import SMALL, Product, Tile, check_matmul

pytestmark = pytest.mark.parametrize("compiler", [BLACKWELL], ids=["sm_100a"], indirect=True)


def lone(compiler, seed):
    """Three tiles on one block, which go round the stages and the accumulators."""
    check_matmul(compiler, Product(3, 64, 64, 400), SMALL, seed, sms=1)


def pair(compiler, seed):
    check_matmul(compiler, Product(3, 256, 128, 64), Tile(128, 128, 2), seed)


def edit(pattern, replacement=""):
    return MAINLOOP, pattern, replacement


MAINLOOP, DESCRIPTORS = "gemm/mainloop_sm100.cuh", "gemm/mainloop_sm100_descriptors.cuh"
SUMS_RACE = race("write by a tcgen05.mma", "read by a tcgen05.ld")

FAULTS = {
    "no wait for tensor memory to be read": fault(
        lone, SUMS_RACE, edit(r"ptx::tcgen05_wait_loads\(\);")
    ),
    "no wait for tensor memory to be written": fault(
        lone, SUMS_RACE, edit(r"shared\.sums\.wait_filled\(sums\);")
    ),
    "no wait for an accumulator to be free": fault(
        lone, f"{SUMS_RACE}|arrival before", edit(r"shared\.sums\.wait_freed\(sums\);")
    ),
    "no fence before an accumulator's release": fault(
        lone, SUMS_RACE, without(MAINLOOP, "tcgen05_fence_before_sync", "if constexpr")
    ),
    "no fence before the loads": fault(
        lone, SUMS_RACE, without(MAINLOOP, "tcgen05_fence_after_sync", "Accumulator ")
    ),
    "no fence before the MMAs": fault(
        lone, SUMS_RACE, without(MAINLOOP, "tcgen05_fence_after_sync", "DISTMM_UNROLL")
    ),
    "a stage freed at its MMAs' issue": fault(
        lone,
        race("write by a TMA load", "read by a tcgen05.mma"),
        edit(r"tcgen05_commit<Tile::cluster>\(shared\.ring", "mbarrier_arrive(shared.ring"),
    ),
    "an exit before the last commits arrive": fault(
        pair, "exits under", edit(r"i < Shared::depth", "false")
    ),
    "Hopper's descriptor": fault(lone, "fixed bits", (DESCRIPTORS, "version = 1", "version = 0")),
    "a wrong swizzle": fault(
        lone, WRONG_RESULT, (DESCRIPTORS, "swizzle_128 = 2", "swizzle_128 = 4")
    ),
    "tensor memory that is never freed": fault(
        lone, "exits with tensor memory", edit(r"ptx::tcgen05_dealloc.*")
    ),
    "a pair that allocates before both have started": fault(
        pair, "may not have started", edit(r"ptx::cluster_sync_relaxed\(\)", "{}")
    ),
    "a pair that frees tensor memory under the other's loads": fault(
        pair,
        race("write by thread", "read by a tcgen05.ld"),
        edit(r"ptx::cluster_sync\(\)", "(ptx::block_sync(), ptx::cluster_sync_relaxed())"),
    ),
}


@pytest.mark.parametrize("scenario", [lone, pair])
def test_the_scenarios_pass_with_nothing_planted(compiler, scenario):
    for seed in SEEDS:
        scenario(compiler, seed)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(compiler, name):
    check_fault(compiler, FAULTS[name], (ModelError, AssertionError))
