// Stores that say by themselves that they have landed, so that no fence or flag has to follow.
//
// A *packet* is 16 bytes: two words of 64 bits, which may land apart. Each word has a low half that
// isn't zero. Packets have a double buffer of their own in the workspace, which is all zeros
// between calls. So every packet that is sent must be received, by one thread, which zeroes its
// place. The barrier of the next call orders those zeros before what peers send in the call after
// that.
#pragma once

#include "comm/block_state.cuh"
#include "ptx/collective.cuh"

namespace distmm {

DISTMM_DEVICE void send_packet(void* to, const Bytes16& packet) {
  ptx::store_pair_relaxed_sys(to, packet);
}

// Where a thread awaits a packet, if it does, and from which rank.
struct Awaited {
  bool wanted;
  const u8* place;
  int sender;
};

// On a whole warp. Each lane gets its `Count` packets, the ith from `awaited(i)`. The first look is
// at once, and `pause()` comes between looks. Returns false after a fault, which may take
// `patience` timeouts, or if the block had failed. It then has, and nothing made of the packets may
// leave the block's own share of the result.
template <int Count, class Where, class Pause>
[[nodiscard]] DISTMM_DEVICE bool receive_packets(const Call& call, BlockState& state,
                                                 Bytes16 (&packets)[Count], Where&& awaited,
                                                 int patience, Pause&& pause) {
  const auto low_half = [&](int i) { return lesser(packets[i][0], packets[i][2]); };
  DISTMM_UNROLL
  for (int i = 0; i < Count; ++i) {
    const u32 mark = !awaited(i).wanted;
    packets[i] = {mark, 0, mark, 0};
  }
  const auto missing = [&]() -> u32 {
    // With a predicate for each packet, some loads would go only once others had come back.
    u32 least = ~0u;
    DISTMM_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (awaited(i).wanted) packets[i] = ptx::load_pair_relaxed_sys(awaited(i).place);
    }
    DISTMM_UNROLL
    for (int i = 0; i < Count; ++i) least = lesser(least, low_half(i));
    if (!ptx::warp_ballot(least == 0)) return 0;
    u32 late = 0;
    DISTMM_UNROLL
    for (int i = 0; i < Count; ++i) late |= (1 - lesser(low_half(i), 1u)) << awaited(i).sender;
    if constexpr (ptx::kHasRedux) {
      return ptx::redux_or<kWarpSize>(late);
    } else {
      return joined_across<kWarpSize>(late, [](u32 a, u32 b) { return a | b; });
    }
  };
  if (ptx::warp_ballot(ptx::load_relaxed_shared(&state.failed)) ||
      !call.wait(missing, state.epoch, patience, pause)) [[unlikely]] {
    state.fail();
    return false;
  }
  DISTMM_UNROLL
  for (int i = 0; i < Count; ++i) {
    if (awaited(i).wanted) ptx::store_pair_relaxed_sys(const_cast<u8*>(awaited(i).place), {});
  }
  return true;
}

}  // namespace distmm
