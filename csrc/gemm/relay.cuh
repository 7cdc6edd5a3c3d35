// Shares out a last wave that leaves blocks idle. Those sum the first stages of K, the head, of
// each of that wave's tiles, and the tile's own block goes on from those sums. The additions keep
// their order, so no bit changes. No block waits: one whose head is late redoes it.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace distmm {

struct Relay {
  // For each tile of the last wave: its head's sums, and a word for each of the mainloop's warps.
  // Neither is initialised.
  u8* sums;
  u64* words;
  // Both blocks swap this into a word. The one that finds it there came second, and clears it.
  u64 ticket;
  int tails;   // tiles in the last wave; zero for no relay
  int stages;  // in a head
  int wave;    // the last wave's first unit
  int early;   // a block sums its heads once its own tiles have reached this unit
};

// A TileWalk with the block's heads among its tiles, if the kernel `Relays`.
template <class Walk, bool Relays>
class RelayWalk : public Walk {
 public:
  DISTMM_DEVICE RelayWalk(const Walk& walk, const Relay& relay) : Walk(walk), relay_(relay) {}

  DISTMM_DEVICE void advance() {
    if (on_head()) {
      passed_ += idle_blocks();
    } else {
      Walk::advance();
    }
  }

  DISTMM_DEVICE Coord tile() const {
    return Walk::tile_of(on_head() ? relay_.wave + slot() : Walk::index());
  }

  DISTMM_DEVICE int head_stages() const { return relay_.stages; }
  DISTMM_DEVICE bool on_head() const {
    return Relays && u32(slot()) < u32(relay_.tails) && Walk::index() >= relay_.early;
  }
  // Whether another block sums this tile's head: if so, the block's index is the tile's slot.
  DISTMM_DEVICE bool on_tail() const {
    return Relays && relay_.tails && Walk::index() >= relay_.wave;
  }

  // On a head, by each of the mainloop's warps. One fence serves all the block's heads.
  template <int Warps, int Count>
  DISTMM_DEVICE void hand_over(const float (&sums)[Count]) const {
    const u32 thread = late_thread_index();
    u8* const to = sums_of<Warps, Count>(slot(), thread);
    DISTMM_UNROLL
    for (int i = 0; i < Count; i += 4) {
      const Vector<float, 4> four{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      ptx::store_weak(to + i * kWarpSize * sizeof(float), bit_cast<Bytes16>(four));
    }
    if (slot() + idle_blocks() < relay_.tails) return;
    ptx::warp_sync();  // each lane's sums precede every lane's ticket
    DISTMM_NO_UNROLL
    for (int at = first_slot() + thread % kWarpSize * idle_blocks(); at < relay_.tails;
         at += kWarpSize * idle_blocks()) {
      u64* const word = relay_.words + at * Warps + thread / kWarpSize;
      came_second(word, ptx::atomic_swap_release_gpu(word, relay_.ticket));
    }
    ptx::warp_sync();
  }

  // On a tail, once, by a whole warp: whether its head is there to `take_over`.
  template <int Warps>
  DISTMM_DEVICE bool claim() const {
    bool late = false;
    if (ptx::lane_index() < Warps) {
      u64* const word = relay_.words + ptx::block_index() * Warps + ptx::lane_index();
      late = !came_second(word, ptx::atomic_swap_acquire_gpu(word, relay_.ticket));
    }
    ptx::warp_sync();  // each lane's acquire precedes what any lane tells the other warps
    return ptx::warp_ballot(late) == 0;
  }

  template <int Warps, int Count>
  DISTMM_DEVICE void take_over(float (&sums)[Count]) const {
    const u8* const from = sums_of<Warps, Count>(ptx::block_index(), late_thread_index());
    DISTMM_UNROLL
    for (int i = 0; i < Count; i += 4) {
      const auto four =
          bit_cast<Vector<float, 4>>(ptx::load_once(from + i * kWarpSize * sizeof(float)));
      DISTMM_UNROLL
      for (int j = 0; j < 4; ++j) sums[i + j] = four[j];
    }
  }

 private:
  DISTMM_DEVICE int idle_blocks() const { return ptx::grid_blocks() - relay_.tails; }
  DISTMM_DEVICE int first_slot() const { return ptx::block_index() - relay_.tails; }
  // The next head's place in the last wave; outside it if there is none.
  DISTMM_DEVICE int slot() const { return first_slot() + passed_; }

  // This thread's first four.
  template <int Warps, int Count>
  DISTMM_DEVICE u8* sums_of(int slot, u32 thread) const {
    const u32 warp = slot * Warps + thread / kWarpSize;
    return relay_.sums + (warp * Count * kWarpSize + thread % kWarpSize * 4) * sizeof(float);
  }

  DISTMM_DEVICE bool came_second(u64* word, u64 found) const {
    if (found == relay_.ticket) ptx::store_relaxed_gpu(word, 0);
    return found == relay_.ticket;
  }

  const Relay& relay_;
  int passed_ = 0;
};

}  // namespace distmm
