#pragma once

#include "ptx/base.cuh"

namespace distmm::ptx {

constexpr u32 kAllLanes = 0xffffffff;

DISTMM_DEVICE void warp_sync() { model::warp_barrier(kAllLanes); }
DISTMM_DEVICE u32 warp_ballot(bool vote) { return model::ballot(kAllLanes, vote); }
DISTMM_DEVICE int warp_broadcast(int value, int lane) {
  return model::shuffle(kAllLanes, value, lane);
}
template <int Lanes>
DISTMM_DEVICE int run_broadcast(int value, int lane) {
  return warp_broadcast(value, lane_index() / Lanes * Lanes + lane);
}
DISTMM_DEVICE int count_bits(u32 mask) { return __builtin_popcount(mask); }
DISTMM_DEVICE int lowest_bit(u32 mask) { return __builtin_ffs(mask) - 1; }
DISTMM_DEVICE int warp_index() { return warp_broadcast(thread_index() / kWarpSize, 0); }
DISTMM_DEVICE bool elect_one() { return model::elect(kAllLanes); }

DISTMM_DEVICE void block_sync() { model::block_barrier(0, model::kWholeBlock); }

DISTMM_DEVICE void cluster_sync() { model::cluster_barrier(model::Order::release); }
DISTMM_DEVICE void cluster_sync_relaxed() { model::cluster_barrier(model::Order::relaxed); }

}  // namespace distmm::ptx
