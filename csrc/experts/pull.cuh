// Brings tokens from their ranks while the first matmul runs, in the order in which it needs them.
// Their ranks made them ready before the dispatch's barrier, so nothing here waits for a peer.
#pragma once

#include "experts/routes.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// A word that follows a token's row. Its rank sets it to absent, or to landed if it pushed the row.
enum TokenState : u64 { kAbsent, kClaimed, kLanded };

struct Pull {
  u64* drawn;  // counts the runs of routes that warps have taken; null if every token was pushed
  int bytes;   // of a token's row: whole vectors
  // Transfers offered faster than the link carries them hold up every SM's loads. So after the
  // first `lead` routes, each is due `pace` cycles after the one before.
  int lead, pace;

  // On any whole warps, of which every running block must give one. A warp that has claimed a row
  // waits for nothing, so the loader can wait for it whichever blocks are running.
  template <int InFlight>
  DISTMM_DEVICE void run(const Routes& routes) const {
    if (!drawn) return;
    const int lane = ptx::lane_index(), count = routes.count();
    const u32 start = ptx::cycles();
    int undue = -1;  // where its schedule starts, which is further on for a late block
    DISTMM_NO_UNROLL
    while (true) {
      const int first =
          ptx::warp_broadcast(lane == 0 ? ptx::atomic_add_relaxed_gpu(drawn, kRun) : 0, 0);
      if (first >= count) return;
      if (undue < 0) undue = greater(lead, first);
      const u32 due = lesser<i64>(i64{greater(0, first - undue)} * pace, kLatestCycles);
      while (ptx::warp_ballot(ptx::cycles() - start < due)) ptx::sleep(256);
      const Route* const run = routes.rows + first;
      const bool claimed =
          lane < lesser(kRun, count - first) && run[lane].remote &&
          ptx::atomic_cas_relaxed_gpu(state(run[lane]), kAbsent, kClaimed) == kAbsent;
      DISTMM_NO_UNROLL
      for (u32 left = ptx::warp_ballot(claimed); left; left &= left - 1) {
        copy<InFlight>(run[ptx::lowest_bit(left)]);
      }
      ptx::warp_sync();  // each lane's stores precede every row's release
      if (claimed) ptx::store_release_gpu(state(run[lane]), kLanded);
    }
  }

  // On a whole warp: returns once it may read the tokens of all its lanes' routes.
  DISTMM_DEVICE void wait(const Route& route) const {
    const u64* const word = route.remote ? state(route) : nullptr;
    DISTMM_NO_UNROLL
    for (u32 tries = 0; ptx::warp_ballot(word && ptx::load_acquire_gpu(word) != kLanded); ++tries) {
      if (tries == kStallTries) ptx::trap();
      ptx::sleep(64);
    }
    ptx::warp_sync();  // each lane's acquire precedes every lane's reads
  }

 private:
  static constexpr int kRun = 4, kLatestCycles = 1 << 26;

  DISTMM_DEVICE u64* state(const Route& route) const {
    return reinterpret_cast<u64*>(route.token + bytes);
  }

  template <int InFlight>
  DISTMM_DEVICE void copy(const Route& route) const {
    constexpr int step = kWarpSize * 16;
    const u8* from = route.remote + ptx::lane_index() * 16;
    u8* to = route.token + ptx::lane_index() * 16;
    DISTMM_NO_UNROLL
    for (int left = bytes - ptx::lane_index() * 16; left > 0; left -= InFlight * step) {
      Bytes16 values[InFlight];
      DISTMM_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        if (i * step < left) values[i] = ptx::load_once(from + i * step);
      }
      DISTMM_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        if (i * step < left) ptx::store_weak(to + i * step, values[i]);
      }
      from += InFlight * step;
      to += InFlight * step;
    }
  }
};

}  // namespace distmm
