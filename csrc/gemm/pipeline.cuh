// A ring of shared-memory buffers between a producer and its consumers.
#pragma once

#include "ptx/clock.cuh"
#include "ptx/mbarrier.cuh"

namespace distmm {

// Waits within a cluster depend on no other rank, so only a bug can use up this many tries, which
// take seconds at least. Counting, unlike reading a clock, keeps the mainloop in uniform registers.
constexpr u32 kStallTries = 1 << 28;

template <auto TryWait = ptx::mbarrier_try_wait>
DISTMM_DEVICE void wait_or_trap(ptx::Mbarrier& barrier, u32 parity) {
  if (TryWait(barrier, parity)) return;
  DISTMM_NO_UNROLL
  for (u32 tries = 0; !TryWait(barrier, parity); ++tries) {
#ifdef DISTMM_LOADER_WAITS
    // The loader may be waiting for another rank, within the group's timeout. This lasts weeks.
    if (tries >= kStallTries) ptx::sleep(1'000'000);
    if (tries == ~0u) ptx::trap();
#else
    if (tries == kStallTries) ptx::trap();
#endif
  }
}

template <int Depth>
struct Ring {
  // One side's place in the ring.
  struct Cursor {
    int index = 0;
    u32 lap = 0;  // parity only

    DISTMM_DEVICE void advance() {
      if (++index == Depth) {
        index = 0;
        lap ^= 1;
      }
    }

    DISTMM_DEVICE void advance(u32 count) {
      lap ^= (index + count) / Depth % 2;
      index = (index + count) % Depth;
    }
  };

  ptx::Mbarrier filled[Depth];
  ptx::Mbarrier freed[Depth];

  DISTMM_DEVICE void init(u32 producers, u32 consumers) {
    for (int i = 0; i < Depth; ++i) {
      ptx::mbarrier_init(filled[i], producers);
      ptx::mbarrier_init(freed[i], consumers);
    }
  }

  DISTMM_DEVICE void wait_filled(Cursor at) { wait_or_trap(filled[at.index], at.lap); }

  // Passes at once on the first lap: a new barrier counts the phase before its first as complete.
  DISTMM_DEVICE void wait_freed(Cursor at) { wait_or_trap(freed[at.index], at.lap ^ 1); }
};

}  // namespace distmm
