// Sums the outputs that the experts have left in a rank's slots, one for each pick.
#pragma once

#include "comm/launch_barrier.cuh"
#include "experts/routes.cuh"
#include "ptx/launch.cuh"

namespace distmm {

struct Combine {
  Picks picks;
  const u8* slots;  // in the first buffer
  i64 slot_bytes, buffer_bytes;
  u8* out;  // its rows are whole vectors
  i64 out_stride;
  float* of_weights;  // null, or takes the float that follows each slot's row
  int vectors;        // in a row
  int skips_unknown;  // an id past the last expert's is skipped, and doesn't make its token NaN
  Call call;
};

// In a group, the last of them only leaves the barrier.
constexpr int kCombineWarps = 8;

namespace detail {

template <class Element>
DISTMM_DEVICE Bytes16 weighted_sum(const Combine& job, const u8* slots, int token, bool failed) {
  constexpr int kInFlight = 8;
  const Picks& picks = job.picks;
  const int end = failed ? 0 : (token + 1) * picks.top_k;
  Vector<float, 8> total{};
  DISTMM_NO_UNROLL
  for (int first = token * picks.top_k; first < end; first += kInFlight) {
    int experts[kInFlight];
    float weights[kInFlight];
    Bytes16 values[kInFlight];
    DISTMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      experts[i] = picks.expert(lesser(first + i, end - 1));
      weights[i] = picks.weight(lesser(first + i, end - 1));
    }
    DISTMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      failed |= experts[i] == picks.experts && !job.skips_unknown;
      const bool counts = first + i < end && picks.exists(experts[i]);
      values[i] = counts ? ptx::load_once(slots + (first + i) * job.slot_bytes) : Bytes16{};
      if (!counts) weights[i] = 0;
    }
    DISTMM_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const auto output = ptx::widen_vector<float, Element>(values[i]);
      DISTMM_UNROLL
      for (int j = 0; j < 8; ++j) total[j] += weights[i] * output[j];
    }
  }
  return failed ? Bytes16{~0u, ~0u, ~0u, ~0u}
                : bit_cast<Bytes16>(ptx::round_vector<Element>(total));
}

}  // namespace detail

template <class Element, bool Alone>
DISTMM_DEVICE void combine_kernel(const Combine& job) {
  ptx::wait_for_last_launch();
  ptx::allow_next_launch();
  const Picks& picks = job.picks;
  const int warp = ptx::warp_index(), lane = ptx::lane_index();
  constexpr int warps = kCombineWarps - !Alone;
  const u8* slots = job.slots;
  bool failed = false;
  if constexpr (!Alone) {
    LaunchBarrier& barrier = ptx::dynamic_shared<LaunchBarrier>();
    failed = !barrier.pass(job.call);
    slots += barrier.epoch() % 2 * job.buffer_bytes;
    if (warp == warps) return void(barrier.leave(job.call));
  }
  const int pieces = ceil_div(job.vectors, kWarpSize);
  DISTMM_NO_UNROLL
  for (i64 item = ptx::block_index() * warps + warp; item < i64{picks.tokens} * pieces;
       item += ptx::grid_blocks() * warps) {
    const int token = item / pieces, piece = item % pieces, at = piece * kWarpSize + lane;
    if (at < job.vectors) {
      ptx::store_weak(job.out + token * job.out_stride + i64{at} * 16,
                      detail::weighted_sum<Element>(job, slots + i64{at} * 16, token, failed));
    }
    DISTMM_NO_UNROLL
    for (int nth = lane; job.of_weights && piece == 0 && nth < picks.top_k; nth += kWarpSize) {
      const int pick = token * picks.top_k + nth;
      const u8* const sent = slots + pick * job.slot_bytes + i64{job.vectors} * 16;
      job.of_weights[pick] = failed ? ptx::quiet_nan()
                             : picks.exists(picks.expert(pick))
                                 ? *reinterpret_cast<const float*>(sent)
                                 : 0;
    }
  }
}

}  // namespace distmm
