// Finds out whether all of a launch's blocks are running. Other kernels may hold some SMs for as
// long as they like, even until this launch has ended. docs/architecture.md tells the method.
//
// If all blocks answer within a few microseconds, each takes a fixed share of the work, which costs
// nothing. Else they all draw their work from queues, so that those which run can finish it.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/clock.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// The kinds of work, each with a queue. A protocol says what its three are.
enum class Work { tiles, opening, first, second };
constexpr int kKindsOfWork = 4;

// In global memory, for one launch at a time. Each launch finds zeros here, and leaves zeros.
// Only those that a group skips after a fault do neither, and they never read the queues.
struct Queues {
  u64 roll;  // counts the blocks that have come and those that have left
  u64 drawn[kKindsOfWork];
};

// A cluster starts on its *home* work, which its index names, without waiting for the roll call.
// Where blocks wait for other ranks, a late cluster may never get an SM, so the others must be able
// to take that work from it. Each cluster then has a word that says who has it. If the others do,
// its home is *vacant*. These words too are zero between launches.
constexpr int kMaxBlocks = 256;
using Homes = u64[kMaxBlocks];

// In shared memory.
class RollCall {
 public:
  // One thread calls `init` or either `open`, before the block's first barrier. With this one,
  // every cluster keeps its home work. With no queues, all blocks count as present.
  DISTMM_DEVICE void open(Queues* queues, ClusterPlace cluster) { reset(queues, nullptr, cluster); }
  // Follows it, on that thread or else on the one that calls the roll.
  DISTMM_DEVICE void answer() const {
    if (queues_) ptx::atomic_add_relaxed_gpu(&queues_->roll, kCame);
  }

  // With this one, which also answers, the others may take a late cluster's home work.
  DISTMM_DEVICE void init(Queues& queues, Homes& homes, ClusterPlace cluster) {
    open(queues, homes, cluster);
    has_home_ = answer(cluster);
  }

  // The same in two halves, of which only the first precedes the barrier. The cluster then starts
  // on its home work in any case, and must drop the results unless `answer` says that it has it.
  DISTMM_DEVICE void open(Queues& queues, Homes& homes, ClusterPlace cluster) {
    reset(&queues, homes, cluster);
    has_home_ = true;
  }
  DISTMM_DEVICE bool answer(ClusterPlace cluster) const {
    ptx::atomic_add_relaxed_gpu(&queues_->roll, kCame);
    return claim(cluster.index, kOwner);
  }

  // In place of `call`, in a launch whose results are all dropped.
  DISTMM_DEVICE void call_off() { ptx::store_relaxed_shared(&outcome_, kAllPresent); }

  // Before that barrier, after `answer()`: the blocks draw their work even if all are present.
  DISTMM_DEVICE void waive() { outcome_ = queues_ ? kSomeMissing : kAllPresent; }

  // The warp that calls the roll: the first of the two that are spare.
  DISTMM_DEVICE static int calling_warp() { return ptx::block_threads() / kWarpSize - 2; }

  // On any warps that include that one, before they wait for the outcome. It may be called again.
  DISTMM_DEVICE void call() {
    if (ptx::warp_index() != calling_warp()) return;
    const bool first = ptx::lane_index() == 0;
    bool missing = false;
    if (first && ptx::load_relaxed_shared(&outcome_) == kOpen) {
      missing = !count_blocks();
      if (!missing) ptx::store_relaxed_shared(&outcome_, kAllPresent);
    }
    if (!ptx::warp_ballot(missing)) [[likely]]
      return;
    if (homes_) find_vacant_homes();
    ptx::warp_sync();  // each lane's findings precede the outcome
    if (first) ptx::store_release_shared(&outcome_, kSomeMissing);
  }

  // Likewise, but just once. If all are present, the calling warp also does the block's `leave`,
  // and returns its answer.
  DISTMM_DEVICE bool settle() {
    call();
    return ptx::warp_index() == calling_warp() && all_present() && leave();
  }

  // On a whole warp: waits for the outcome, which is the same in all blocks. The votes tell the
  // compiler that the lanes stay together, which keeps the mainloop in uniform registers.
  DISTMM_DEVICE bool all_present() const {
    u32 outcome;
    DISTMM_NO_UNROLL
    while (ptx::warp_ballot((outcome = ptx::load_acquire_shared(&outcome_)) == kOpen)) {
      ptx::sleep(32);
    }
    return ptx::warp_ballot(outcome == kAllPresent);
  }

  // With `homes`: whether this block's cluster starts on its home work.
  DISTMM_DEVICE bool has_home() const { return has_home_; }

  // Likewise: true in the grid's first block, and in all if that is late. It may wait.
  DISTMM_DEVICE bool leads() const {
    return ptx::block_index() == 0 || (!all_present() && vacant_count_ > 0 && vacant_[0] == 0);
  }

  // The rest is for whole warps, in a launch that misses some blocks.

  // The number of the next item of that kind.
  DISTMM_DEVICE u32 draw(Work work) const {
    u64* const drawn = &queues_->drawn[int(work)];
    return ptx::warp_broadcast(ptx::lane_index() == 0 ? ptx::atomic_add_relaxed_gpu(drawn, 1) : 0,
                               0);
  }

  // The same for a kind whose first `rounds` rounds are home work. In a round each cluster has
  // `width` items in a row. Those of the vacant homes come first.
  DISTMM_DEVICE u32 draw_beside_homes(Work work, u32 rounds, u32 width) const {
    const u32 index = draw(work), vacant = vacant_count_ * width, all = clusters() * width;
    if (index >= vacant * rounds) return index + (all - vacant) * rounds;
    return index / vacant * all + vacant_[index % vacant / width] * width + index % width;
  }

  DISTMM_DEVICE int cluster_blocks() const { return cluster_; }

  // Once in each block, after the block's last draw. Returns whether the block is the last to
  // leave, and then all that the others did before leaving precedes it.
  DISTMM_DEVICE bool leave() const {
    if (!queues_) return false;
    const int lane = ptx::lane_index();
    const u64 roll = lane == 0 ? ptx::atomic_add_acq_rel_gpu(&queues_->roll, kLeft) : 0;
    if (!ptx::warp_ballot(lane == 0 && roll % kClosed / kLeft + 1 == ptx::grid_blocks())) {
      return false;
    }
    ptx::warp_sync();  // lane 0's acquire precedes every lane's stores
    if (lane == 0) ptx::store_relaxed_gpu(&queues_->roll, 0);
    if (lane < kKindsOfWork) ptx::store_relaxed_gpu(&queues_->drawn[lane], 0);
    DISTMM_NO_UNROLL
    for (int i = lane; homes_ && i < clusters(); i += kWarpSize) {
      ptx::store_relaxed_gpu(&homes_[i], 0);
    }
    return true;
  }

 private:
  enum : u32 { kOpen, kAllPresent, kSomeMissing };
  // In a home's word.
  static constexpr u64 kOwner = 1, kOthers = 2;
  // In the roll.
  static constexpr u64 kCame = 1, kLeft = 1 << 16, kClosed = u64{1} << 32;
  // Several times what the blocks take to start on an idle GPU.
  static constexpr u32 kPatienceCycles = 6000;

  DISTMM_DEVICE void reset(Queues* queues, u64* homes, ClusterPlace cluster) {
    queues_ = queues;
    homes_ = homes;
    cluster_ = cluster.blocks;
    vacant_count_ = 0;
    outcome_ = queues ? kOpen : kAllPresent;
  }

  DISTMM_DEVICE int clusters() const { return ptx::grid_blocks() / cluster_; }

  // Returns whether that side has the cluster's home work. The first side to ask gets it.
  DISTMM_DEVICE bool claim(int cluster, u64 side) const {
    const u64 before = ptx::atomic_cas_relaxed_gpu(&homes_[cluster], 0, side);
    return before == 0 || before == side;
  }

  // On a whole warp. Every block makes the same list.
  DISTMM_DEVICE void find_vacant_homes() {
    const int lane = ptx::lane_index();
    int count = 0;
    DISTMM_NO_UNROLL
    for (int cluster = lane; cluster - lane < clusters(); cluster += kWarpSize) {
      const bool vacant = cluster < clusters() && claim(cluster, kOthers);
      const u32 lanes = ptx::warp_ballot(vacant);
      if (vacant) vacant_[count + ptx::count_bits(lanes & ((1u << lane) - 1))] = cluster;
      count += ptx::count_bits(lanes);
    }
    if (lane == 0) vacant_count_ = count;
  }

  // Returns whether all have come. The first block to lose patience closes the roll, unless it has
  // just become full.
  DISTMM_DEVICE bool count_blocks() const {
    const u32 start = ptx::cycles();
    while (true) {
      const u64 roll = ptx::load_relaxed_gpu(&queues_->roll);
      if (roll & kClosed) return false;
      if (roll % kLeft == ptx::grid_blocks()) return true;
      if (ptx::cycles() - start > kPatienceCycles) {
        ptx::atomic_cas_relaxed_gpu(&queues_->roll, roll, roll | kClosed);
      }
    }
  }

  Queues* queues_;
  u64* homes_;
  int cluster_;
  u32 outcome_;
  bool has_home_;
  u32 vacant_count_;
  u8 vacant_[kMaxBlocks];  // the clusters whose home work is left to the others
};

}  // namespace distmm
