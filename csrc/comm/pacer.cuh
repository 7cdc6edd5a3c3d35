// Spreads a tile's stores over the next tile's arithmetic. Stores offered faster than the link
// drains them hold up every SM's loads.
#pragma once

#include "ptx/clock.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// In SM cycles.
struct Pace {
  u32 span;       // a little under the least time that a tile can take; at most 2^26
  u32 slack;      // a store and its flag that take longer than this have met a queue
  int finishers;  // in their fixed shares, the first so many blocks have a tile in the last wave
};

// Lives in shared memory. A tile has `Stores` stores, all from one warp.
template <int Stores>
class Pacer {
 public:
  // The times of one tile's stores.
  class Schedule {
   public:
    DISTMM_DEVICE void wait_turn(int store) const {
      const u32 due = first_ + store * gap_;
      // The counter wraps, so a time further off than any schedule reaches has passed.
      while (due - ptx::cycles() - 1 < 3 * Stores * gap_) ptx::sleep(32);
      ptx::warp_sync();
    }

   private:
    friend class Pacer;
    u32 first_, gap_;
  };

  DISTMM_DEVICE void init() {
    extra_ = 0;
    next_ = ptx::cycles();
  }

  // On one of the mainloop's threads, as it hands a tile over. A busy store warp sees it later.
  DISTMM_DEVICE void note_tile() { ptx::store_relaxed_shared(&came_, ptx::cycles()); }

  // The last wave has no arithmetic to hold up, and goes at once. A block's last tile before that
  // wave lands early enough to be summed beside it.
  DISTMM_DEVICE Schedule schedule(Pace pace, bool last, bool fixed_shares) const {
    Schedule times;
    times.first_ = ptx::load_relaxed_shared(&came_);
    times.gap_ = 0;
    if (last && (!fixed_shares || ptx::block_index() < pace.finishers)) return times;
    const u32 span = pace.span + extra_;
    times.gap_ = (last ? span - lesser(span, kSumCycles) : span) / Stores;
    // Blocks finish their tiles together, so each starts at its own point in the first gap.
    times.first_ += times.gap_ / ptx::grid_blocks() * ptx::block_index();
    if (next_ - times.first_ <= 2 * times.gap_ * Stores) times.first_ = next_;
    return times;
  }

  // On one lane, once the tile is flagged: the flags' fence is what feels a queue. Where the link
  // is slower than the arithmetic, stretches the span towards the link's own pace.
  DISTMM_DEVICE void note_landing(Pace pace, Schedule times) {
    next_ = times.first_ + Stores * times.gap_;
    const int late = int(ptx::cycles() - (next_ - times.gap_) - pace.slack);
    extra_ = lesser<u32>(greater(0, int(extra_) + late / 2), kMostExtraSpans * pace.span);
  }

 private:
  static constexpr u32 kMostExtraSpans = 3;
  static constexpr u32 kSumCycles = 20'000;

  u32 came_, next_, extra_;
};

}  // namespace distmm
