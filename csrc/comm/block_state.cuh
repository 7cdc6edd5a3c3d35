// What the warps of one block share during a collective launch.
#pragma once

#include "comm/call.cuh"

namespace distmm {

// In shared memory.
struct BlockState {
  u64 epoch;
  u32 taken[2];  // of the block's work, for each of two kinds
  u32 hurried;
  u32 failed;

  // On every thread, first. Returns false if an earlier launch failed.
  DISTMM_DEVICE bool begin(const Call& call) {
    if (ptx::thread_index() == ptx::block_threads() - 1) *this = {call.begin()};
    ptx::block_sync();
    return epoch != 0;
  }

  // Whether this is the block's last warp, which takes the barrier with the other ranks.
  DISTMM_DEVICE static bool on_last_warp() {
    return ptx::warp_index() == ptx::block_threads() / kWarpSize - 1;
  }

  // On a whole warp: the number of the block's next item of that kind.
  DISTMM_DEVICE u32 take(int kind) {
    const bool first = ptx::lane_index() == 0;
    return ptx::warp_broadcast(first ? ptx::atomic_add_shared(&taken[kind], 1) : 0, 0);
  }

  // Blocks take a launch's items in turn. This is the block's `turn`th.
  DISTMM_DEVICE static u32 item(u32 turn) { return turn * ptx::grid_blocks() + ptx::block_index(); }

  // Says that the block's arithmetic is done, so that waits have nothing to stay out of the way of.
  DISTMM_DEVICE void hurry() { ptx::store_relaxed_shared(&hurried, 1); }
  // In the matmul kernel, where that warp collects only after the block's last tile, if it has any.
  DISTMM_DEVICE void hurry_if_store_warp() {
    if (ptx::warp_index() == ptx::block_threads() / kWarpSize - 3) hurry();
  }
  DISTMM_DEVICE bool in_a_hurry() const { return ptx::load_relaxed_shared(&hurried); }

  DISTMM_DEVICE void fail() { ptx::store_relaxed_shared(&failed, 1); }

  // Between two looks at a flag.
  DISTMM_DEVICE void pause(u32 cycles) const {
    const u32 start = ptx::cycles();
    do {
      ptx::sleep(in_a_hurry() ? 32 : 256);
    } while (ptx::cycles() - start < cycles && !in_a_hurry());
  }
};

}  // namespace distmm
