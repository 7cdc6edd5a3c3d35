// Sums the outputs that the experts have left in a rank's slots, one for each pick.
#pragma once

#include "comm/launch_barrier.cuh"
#include "experts/routes.cuh"
#include "ptx/launch.cuh"

namespace distmm {

// A contiguous tensor of 16-bit values.
struct Spoiled {
  u16* data;
  i64 count;
};

struct Combine {
  Picks picks;
  const u8* slots;  // in the first buffer
  i64 slot_bytes, buffer_bytes;
  u8* out;  // its rows are whole vectors
  i64 out_stride;
  float* of_weights;     // null, or takes the float that follows each slot's row
  int vectors;           // in a row
  int skips_unknown;     // an id past the last expert's is skipped, and doesn't make its token NaN
  Spoiled gradients[4];  // the experts', which become NaN after a fault
  Call call;
};

// In a group, the last of them only leaves the barrier.
constexpr int kCombineWarps = 8;

namespace detail {

// On a whole warp. Each lane reads one pick, and sums its own vector of the picks' slots.
template <class Element>
DISTMM_DEVICE Bytes16 weighted_sum(const Combine& job, const u8* slots, int token, bool failed) {
  constexpr int kInFlight = 8;
  const Picks& picks = job.picks;
  const int end = failed ? 0 : (token + 1) * picks.top_k;
  Vector<float, 8> total{};
  DISTMM_NO_UNROLL
  for (int first = token * picks.top_k; first < end; first += kWarpSize) {
    const int pick = first + ptx::lane_index(), expert = pick < end ? picks.expert(pick) : -1;
    const int weight = bit_cast<int>(picks.weight(lesser(pick, end - 1)));
    failed |= ptx::warp_ballot(expert == picks.experts) && !job.skips_unknown;
    const u8* from = slots + first * job.slot_bytes;
    u32 counted = ptx::warp_ballot(picks.exists(expert));
    DISTMM_NO_UNROLL
    for (int nth = 0; counted; nth += kInFlight, counted >>= kInFlight) {
      Bytes16 values[kInFlight];
      DISTMM_UNROLL
      for (int i = 0; i < kInFlight; ++i, from += job.slot_bytes) {
        values[i] = counted >> i & 1 ? ptx::load_once(from) : Bytes16{};
      }
      DISTMM_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int given = ptx::warp_broadcast(weight, nth + i);
        const float factor = counted >> i & 1 ? bit_cast<float>(given) : 0;
        const auto output = ptx::widen_vector<float, Element>(values[i]);
        DISTMM_UNROLL
        for (int j = 0; j < 8; ++j) total[j] += factor * output[j];
      }
    }
  }
  return failed ? Bytes16{~0u, ~0u, ~0u, ~0u}
                : bit_cast<Bytes16>(ptx::round_vector<Element>(total));
}

DISTMM_DEVICE void spoil_gradients(const Combine& job) {
  DISTMM_NO_UNROLL
  for (const Spoiled& tensor : job.gradients) {
    DISTMM_NO_UNROLL
    for (i64 i = i64{ptx::block_index()} * ptx::block_threads() + ptx::thread_index();
         i < tensor.count; i += ptx::grid_blocks() * ptx::block_threads()) {
      tensor.data[i] = 0xffff;
    }
  }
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
    if (failed) [[unlikely]]
      detail::spoil_gradients(job);
    if (warp == warps) return void(barrier.leave(job.call));
  }
  const int pieces = ceil_div(job.vectors, kWarpSize);
  DISTMM_NO_UNROLL
  for (i64 item = ptx::block_index() * warps + warp; item < i64{picks.tokens} * pieces;
       item += ptx::grid_blocks() * warps) {
    const int token = item / pieces, piece = item % pieces, at = piece * kWarpSize + lane;
    const i64 byte = i64{lesser(at, job.vectors - 1)} * 16;
    const Bytes16 sum = detail::weighted_sum<Element>(job, slots + byte, token, failed);
    if (at < job.vectors) ptx::store_weak(job.out + token * job.out_stride + byte, sum);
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
