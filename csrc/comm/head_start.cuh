// Lets a block start on its home tile while a spare warp fetches the launch's epoch and answers the
// roll call, which take a round trip to L2. Tiles that then turn out not to be wanted are dropped.
#pragma once

#include "comm/block_state.cuh"

namespace distmm {

// In shared memory. Together its calls stand for BlockState::begin.
class HeadStart {
 public:
  // On every thread, before the block's first barrier.
  DISTMM_DEVICE void begin(const Call& call, BlockState& block, ClusterPlace cluster) {
    if (ptx::thread_index() != ptx::block_threads() - 1) return;
    block.reset();
    block.roll.open(call.own().queues, call.own().homes, cluster);
    known_ = 0;
  }

  // On any warps that include the roll's calling warp, at once after that barrier.
  DISTMM_DEVICE void catch_up(const Call& call, BlockState& block, ClusterPlace cluster) {
    if (ptx::thread_index() != RollCall::calling_warp() * kWarpSize) return;
    const u64 epoch = call.begin();
    wanted_ = block.roll.answer(cluster);
    block.epoch = epoch;
    if (epoch == 0) block.roll.call_off();
    ptx::store_release_shared(&known_, 1);
  }

  // On a whole warp, before it uses the block's epoch. Returns false if an earlier launch failed.
  DISTMM_DEVICE bool wait(const BlockState& block) const {
    DISTMM_NO_UNROLL
    while (ptx::warp_ballot(ptx::load_acquire_shared(&known_) == 0)) ptx::sleep(32);
    return block.epoch != 0;
  }

  // Likewise, on one warp for each of the block's tiles in turn: whether to send it.
  DISTMM_DEVICE bool wants_tile(const BlockState& block) {
    const bool wanted = wait(block) && wanted_;
    ptx::warp_sync();
    if (ptx::lane_index() == 0) wanted_ = true;
    ptx::warp_sync();
    return wanted;
  }

 private:
  u32 known_;
  bool wanted_;
};

}  // namespace distmm
