// Barriers and exchanges within a warp, a block and a cluster. Every warp-level call here needs all
// 32 lanes.
#pragma once

#include "base.cuh"

namespace distmm::ptx {

constexpr u32 kAllLanes = 0xffffffff;

DISTMM_DEVICE void warp_sync() { __syncwarp(); }
DISTMM_DEVICE u32 warp_ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
DISTMM_DEVICE int warp_broadcast(int value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}
// The same within each run of `Lanes` lanes, from which `lane` counts.
template <int Lanes>
DISTMM_DEVICE int run_broadcast(int value, int lane) {
  return __shfl_sync(kAllLanes, value, lane, Lanes);
}
DISTMM_DEVICE int count_bits(u32 mask) { return __popc(mask); }
DISTMM_DEVICE int lowest_bit(u32 mask) { return __ffs(mask) - 1; }

// The broadcast tells the compiler that a branch on the result doesn't diverge.
DISTMM_DEVICE int warp_index() { return warp_broadcast(thread_index() / kWarpSize, 0); }

DISTMM_DEVICE void block_sync() { __syncthreads(); }

// True on one lane, the same each time. sm_90 and later.
DISTMM_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

DISTMM_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// A cluster barrier that orders no memory accesses, and so waits for no store to land.
DISTMM_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

}  // namespace distmm::ptx
