// What the warps of one block share during a collective launch.
#pragma once

#include "comm/call.cuh"

namespace distmm {

// In shared memory.
struct BlockState {
  static constexpr u32 kSharedItems = 8;

  u64 epoch;
  u32 taken[2];  // of the block's fixed share of the first and the second kind of work
  u32 finished[kSharedItems];  // pieces of the last items of the first kind
  u32 hurried;
  u32 failed;
  RollCall roll;

  DISTMM_DEVICE void reset() {
    taken[0] = taken[1] = hurried = failed = 0;
    for (u32& pieces : finished) pieces = 0;
  }

  // On every thread, first. Returns false if an earlier launch failed.
  DISTMM_DEVICE bool begin(const Call& call, ClusterPlace cluster = {}) {
    if (ptx::thread_index() == ptx::block_threads() - 1) {
      reset();
      epoch = call.begin();
    } else if (ptx::thread_index() == RollCall::calling_warp() * kWarpSize) {
      roll.init(call.own().queues, call.own().homes, cluster);
    }
    ptx::block_sync();
    return epoch != 0;
  }

  // On every warp, once, before it waits for another rank. The last warp waits for all of them to
  // start the same call, and returns false if they don't.
  DISTMM_DEVICE bool meet(const Call& call) {
    if (roll.settle()) call.advance(epoch);
    return !on_last_warp() || call.barrier(epoch, roll.leads());
  }

  // On every thread, last. Calls `spoil(block)` to fill a block's fixed share of the result with
  // NaN, wherever a fault may have left it wrong. If the work was drawn, that may be anywhere.
  template <class Spoil>
  DISTMM_DEVICE void end(const Call& call, Spoil&& spoil) {
    ptx::block_sync();  // the block's results precede the NaNs that replace them
    const bool fixed = roll.all_present();
    if (!fixed) [[unlikely]] {
      if (ptx::warp_index() == 0) {
        const bool last = roll.leave();
        if (last) call.advance(epoch);
        if (ptx::lane_index() == 0) failed = last && call.has_failed();
      }
      ptx::block_sync();
    }
    if (!failed) return;
    const int first = fixed ? ptx::block_index() : 0, end = fixed ? first + 1 : ptx::grid_blocks();
    DISTMM_NO_UNROLL
    for (int block = first; block < end; ++block) spoil(block);
  }

  // Whether this is the block's last warp, which takes the barrier with the other ranks.
  DISTMM_DEVICE static bool on_last_warp() {
    return ptx::warp_index() == ptx::block_threads() / kWarpSize - 1;
  }

  // In their fixed shares, blocks take a launch's items in turn. This is a block's `turn`th.
  DISTMM_DEVICE static u32 item(u32 turn, int block = ptx::block_index()) {
    return turn * ptx::grid_blocks() + block;
  }

  // On a whole warp: its next item of the first or the second kind of work.
  DISTMM_DEVICE u32 take(Work work) {
    return roll.all_present() ? item(turn(work)) : roll.draw(work);
  }

  struct Pieces {
    u32 item, first, end;
    u32 counter;  // in `finished`, if these are not all of the item
  };

  // The same for items that are cut into `count` pieces. Of the block's fixed share, a warp takes
  // all of one of the first `whole` items, or one piece of a later one. It takes all of a drawn
  // one.
  DISTMM_DEVICE Pieces take_pieces(Work work, u32 count, u32 whole) {
    if (!roll.all_present()) [[unlikely]]
      return {roll.draw(work), 0, count, 0};
    const u32 next = turn(work), later = (next - whole) / count, piece = (next - whole) % count;
    if (next < whole) return {item(next), 0, count, 0};
    return {item(whole + later), piece, piece + 1, later};
  }

  // The `whole` that leaves the block's last few of `items` to be shared, so that none holds it up.
  DISTMM_DEVICE static u32 all_but_last(u32 items) {
    return greater<u32>(ceil_div(items, ptx::grid_blocks()), kSharedItems) - kSharedItems;
  }

  // On a whole warp, with that `whole`. Returns whether the item is now complete, and then what was
  // done for all its pieces precedes every lane's next steps.
  DISTMM_DEVICE bool finish(const Pieces& pieces, u32 count) {
    ptx::warp_sync();  // each lane's work precedes the count
    if (pieces.end - pieces.first == count) return true;
    const bool last = ptx::lane_index() == 0 &&
                      ptx::atomic_add_acq_rel_shared(&finished[pieces.counter], 1) == count - 1;
    ptx::warp_sync();  // lane 0's acquire precedes every lane's next steps
    return ptx::warp_ballot(last);
  }

  // The opening work is what peers need first. Its first round of items, one for each warp of the
  // grid, is home work, which doesn't wait for the roll call.
  DISTMM_DEVICE static u32 round() { return ptx::block_threads() / kWarpSize * ptx::grid_blocks(); }

  // On every warp: calls `work(item)` for its fixed share of `count` items of that work. If some
  // blocks are missing, it leaves all but the home work to `finish_opening`.
  template <class Do>
  DISTMM_DEVICE void open(u32 count, Do&& work) {
    if (count > round()) roll.call();
    if (!roll.has_home()) return;
    DISTMM_NO_UNROLL
    for (u32 next = item(ptx::warp_index()); next < count; next += round()) {
      if (next >= round() && !roll.all_present()) break;
      work(next);
    }
  }

  // On any warps that include the roll's calling warp, before that waits for another rank.
  template <class Do>
  DISTMM_DEVICE void finish_opening(u32 count, Do&& work) {
    roll.call();
    if (roll.all_present()) [[likely]]
      return;
    const u32 warps = ptx::block_threads() / kWarpSize, width = roll.cluster_blocks();
    for (u32 next; (next = roll.draw_beside_homes(Work::opening, warps, width)) < count;)
      work(next);
  }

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

 private:
  DISTMM_DEVICE u32 turn(Work work) {
    u32* const counter = &taken[work == Work::second];
    return ptx::warp_broadcast(ptx::lane_index() == 0 ? ptx::atomic_add_shared(counter, 1) : 0, 0);
  }
};

}  // namespace distmm
