// Adds up a trimmed tile whose K the blocks of a cluster have shared. Each block adds up a run of
// its columns, so all of them receive at once. The partial sums land over the block's operand
// stages, and it adds them in the blocks' order, so timing changes no bits.
#pragma once

#include "gemm/pipeline.cuh"
#include "gemm/trim.cuh"
#include "ptx/cluster.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

namespace distmm {

// In each block's shared memory. Each of `Warps` warps holds `Bands` times 16 rows.
template <int Warps, int Bands>
class SpreadSum {
 public:
  DISTMM_DEVICE void init() {
    ptx::mbarrier_init(room_, Warps * ptx::cluster_blocks());
    ptx::mbarrier_init(landed_, Warps * ptx::cluster_blocks());
    ptx::mbarrier_init(added_, Warps);
  }

  // On those warps of every block, once they have read the tile's operands. `turn` counts the
  // cluster's tiles. Leaves the totals in the block's own steps.
  template <int Count, class Stages, class Tile>
  DISTMM_DEVICE void add_up(float (&sums)[Bands][Count], Stages& stages, TileSteps<Tile> steps,
                            u32 turn) {
    Step* const partials = reinterpret_cast<Step*>(&stages);
    const int blocks = ptx::cluster_blocks(), block = ptx::block_in_cluster();
    if (blocks * steps.each > sizeof(Stages) / sizeof(Step)) ptx::trap();
    const int thread = late_thread_index(), lane = thread % kWarpSize;
    const Steps own = steps.own();

    if (lane < blocks) ptx::mbarrier_arrive_cluster(room_, lane);
    wait_or_trap(room_, turn % 2);
    ptx::warp_sync();  // every lane has seen this phase before the next can end
    // Even a block with no steps waits for every warp, so none can exit or go on too soon.
    if (lane == block) {
      const int bytes = (blocks - 1) * own.count() * sizeof(Step) / Warps;
      ptx::mbarrier_arrive_expect(landed_, bytes);
    } else if (lane < blocks) {
      ptx::mbarrier_arrive_cluster(landed_, lane);
    }
    send(sums, partials + block * steps.each, steps.all, steps.each, thread);
    wait_or_trap<ptx::mbarrier_try_wait_cluster>(landed_, turn % 2);
    DISTMM_NO_UNROLL
    for (int from = 0; from < blocks; ++from) {
      add(sums, partials + from * steps.each - own.begin, own, thread, from > 0);
    }
    ptx::fence_proxy_async_shared();  // the partials precede the operands that TMA puts over them
    ptx::warp_sync();
    if (lane == 0) ptx::mbarrier_arrive(added_);
  }

  // On the load warp, before it loads the next tile.
  DISTMM_DEVICE void wait_added(u32 turn) { wait_or_trap(added_, turn % 2); }

 private:
  using Four = Vector<float, 4>;
  using Step = Four[Bands][Warps * kWarpSize];

  template <int Count>
  DISTMM_DEVICE void send(const float (&sums)[Bands][Count], Step* to, int all, int each,
                          int thread) {
    int owner = 0, place = 0;
    DISTMM_UNROLL
    for (int step = 0; step < Count / 4; ++step) {
      if (step >= all) break;
      DISTMM_UNROLL
      for (int band = 0; band < Bands; ++band) {
        const float* const from = sums[band] + 4 * step;
        const Four four{from[0], from[1], from[2], from[3]};
        if (owner == ptx::block_in_cluster()) {
          to[place][band][thread] = four;
        } else {
          ptx::store_async_cluster(&to[place][band][thread], four, landed_, owner);
        }
      }
      if (++place == each) place = 0, ++owner;
    }
  }

  template <int Count>
  DISTMM_DEVICE static void add(float (&sums)[Bands][Count], const Step* partial, Steps own,
                                int thread, bool onto) {
    DISTMM_UNROLL
    for (int step = 0; step < Count / 4; ++step) {
      if (!own.has(step)) continue;
      DISTMM_UNROLL
      for (int band = 0; band < Bands; ++band) {
        const Four four = partial[step][band][thread];
        float* const to = sums[band] + 4 * step;
        DISTMM_UNROLL
        for (int i = 0; i < 4; ++i) to[i] = onto ? to[i] + four[i] : four[i];
      }
    }
  }

  ptx::Mbarrier room_;  // every block has read all its operands
  ptx::Mbarrier landed_;
  ptx::Mbarrier added_;
};

}  // namespace distmm
