// Hopper's mainloop, broken on purpose.
#pragma once

#include "gemm/mainloop_sm90.cuh"
#include "ptx/clock.cuh"

namespace distmm {

template <class Walk>
struct FirstStageOnly : Walk {
  DISTMM_DEVICE KRange k_range() {
    const KRange all = Walk::k_range();
    return {all.begin, all.begin + 1, 1};
  }

  template <class Wait>
  DISTMM_DEVICE int count_stages(Wait&&) {
    return 1;
  }
};

// Leaves out all of K but its first stage.
template <class Mainloop>
struct Forgetful : Mainloop {
  using Borrowing = Forgetful;  // else the kernel would take the sound one

  template <class Shared, class Walk, class BeginTile>
  DISTMM_DEVICE static void load(Shared& shared, const Problem& problem, Walk walk,
                                 BeginTile&& begin_tile) {
    Mainloop::load(shared, problem, FirstStageOnly<Walk>{walk}, begin_tile);
  }

  template <class Shared, class Loader, class Walk, class Write>
  DISTMM_DEVICE static void run(Shared& shared, const Loader& loader, Walk walk, Write&& write) {
    Mainloop::run(shared, loader, FirstStageOnly<Walk>{walk}, write);
  }
};

// Stalls for longer than the check allows, but not for ever.
template <class Mainloop>
struct Stalling : Mainloop {
  using Borrowing = Stalling;

  template <class Shared>
  DISTMM_DEVICE static void enter(Shared& shared) {
    const u64 start = ptx::nanoseconds();
    while (ptx::nanoseconds() - start < 8'000'000'000) ptx::sleep(1000);
    Mainloop::enter(shared);
  }
};

}  // namespace distmm
