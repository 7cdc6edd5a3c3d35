// The barrier for a launch that sends nothing itself, and reads what the ranks' earlier launches
// sent. Its blocks need nothing from each other, so it takes no roll call: the first block to start
// speaks for the rank, and a late one does its own share when it gets an SM.
#pragma once

#include "comm/call.cuh"

namespace distmm {

// In shared memory.
class LaunchBarrier {
 public:
  // On every thread, first. Returns false after a fault, in this launch or before it.
  DISTMM_DEVICE bool pass(const Call& call) {
    if (ptx::warp_index() == 0) {
      const bool first =
          ptx::lane_index() == 0 && ptx::atomic_add_relaxed_gpu(roll(call), kCame) == 0;
      const u64 epoch = call.begin();
      const bool passed = epoch != 0 && call.barrier(epoch, ptx::warp_ballot(first));
      if (ptx::lane_index() == 0) epoch_ = epoch, passed_ = passed;
    }
    ptx::block_sync();  // the barrier's acquires precede every thread's reads
    return passed_;
  }

  DISTMM_DEVICE u64 epoch() const { return epoch_; }

  // On one warp, once. Returns whether the block is the last to leave, and then all that the others
  // did before leaving precedes it. After an earlier launch's fault, the first block counts as
  // that.
  DISTMM_DEVICE bool leave(const Call& call) const {
    if (epoch_ == 0) return ptx::block_index() == 0;
    const bool last =
        ptx::lane_index() == 0 &&
        (ptx::grid_blocks() == 1 ||
         ptx::atomic_add_acq_rel_gpu(roll(call), kLeft) / kLeft + 1 == ptx::grid_blocks());
    if (!ptx::warp_ballot(last)) return false;
    ptx::warp_sync();  // lane 0's acquire precedes every lane's next steps
    if (last) ptx::store_relaxed_gpu(roll(call), 0);
    call.advance(epoch_);
    return true;
  }

 private:
  static constexpr u64 kCame = 1, kLeft = u64{1} << 32;

  DISTMM_DEVICE static u64* roll(const Call& call) { return &call.own().queues.roll; }

  u64 epoch_;
  bool passed_;
};

}  // namespace distmm
