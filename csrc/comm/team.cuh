// Cuts a block into teams, each of some warps in a row, whose size the host chooses.
#pragma once

#include "reduce/block_reducer.cuh"

namespace distmm {

// In shared memory. A team's joins take the two sides in turn, so each needs just one barrier.
struct TeamScratch {
  static constexpr int kMostWarps = 16;
  u64 sides[2][kMostWarps][3];
};

class Team {
 public:
  // `threads` is a power of two, of at least a warp.
  DISTMM_DEVICE Team(TeamScratch& scratch, int threads)
      : scratch_(scratch),
        warps_(threads / kWarpSize),
        first_warp_(ptx::warp_index() & ~(warps_ - 1)) {}

  // False on the warps that are left over, which must make no other call.
  DISTMM_DEVICE bool is_whole() const {
    return (first_warp_ + warps_) * kWarpSize <= ptx::block_threads();
  }

  DISTMM_DEVICE int threads() const { return warps_ * kWarpSize; }
  DISTMM_DEVICE int thread() const { return ptx::thread_index() & (threads() - 1); }
  DISTMM_DEVICE bool leads() const { return ptx::warp_index() == first_warp_; }

  // Joins the states of all its threads, in an order that only its size decides.
  template <class State>
  DISTMM_DEVICE State join(State state) {
    ReducerScratch<kWarpSize, State> untouched;  // a lone warp only shuffles
    BlockReducer(untouched, 0, ptx::warp_index()).template generic<ReducePath::shuffle>(state);
    return join_warps(state);
  }

  // The same for a state that all lanes of a warp share. What each warp did before precedes what
  // all do after.
  template <class State>
  DISTMM_DEVICE State join_warps(State state) {
    if (warps_ == 1) return state;
    static_assert(sizeof(State) <= sizeof(TeamScratch::sides[0][0]));
    auto* const side = scratch_.sides[side_ ^= 1];
    const auto of = [&](int warp) -> State& { return *reinterpret_cast<State*>(side + warp); };
    if (ptx::lane_index() == 0) of(ptx::thread_index() / kWarpSize) = state;
    ptx::warp_sync();
    ptx::named_barrier_sync(kFirstBarrier + first_warp_ / 2, warps_);
    state = of(first_warp_);
    DISTMM_NO_UNROLL
    for (int warp = 1; warp < warps_; ++warp) state.join(of(first_warp_ + warp));
    return state;
  }

 private:
  static constexpr int kFirstBarrier = 16 - TeamScratch::kMostWarps / 2;

  TeamScratch& scratch_;
  int warps_, first_warp_;
  int side_ = 0;
};

}  // namespace distmm
