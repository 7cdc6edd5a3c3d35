// Adds up a tile whose K the blocks of a cluster have shared. The others store their sums over the
// first block's operand stages, and it adds them in the blocks' order, so timing changes no bits.
#pragma once

#include "gemm/pipeline.cuh"
#include "ptx/cluster.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

namespace distmm {

// In each block's shared memory. Each of `Warps` warps holds 16 rows, as wgmma leaves them.
template <int Warps>
class SplitSum {
 public:
  DISTMM_DEVICE void init() {
    ptx::mbarrier_init(room_, Warps);
    ptx::mbarrier_init(landed_, Warps);
    ptx::mbarrier_init(added_, Warps);
  }

  // On those warps of every block, once they have read the tile's operands. `turn` counts the
  // cluster's tiles. Leaves the total of the tile's first `rows` rows in the first block.
  template <int Count, class Stages>
  DISTMM_DEVICE void add_up(float (&sums)[Count], Stages& stages, int rows, u32 turn) {
    using Partial = Vector<float, 4>[Count / 4][Warps * kWarpSize];
    Partial* const partials = reinterpret_cast<Partial*>(&stages);
    const int others = ptx::cluster_blocks() - 1;
    if (others > sizeof(Stages) / sizeof(Partial)) ptx::trap();
    const int thread = ptx::thread_index(), lane = ptx::lane_index();
    // Four lanes share a row. Every warp sends some, so that none can fall a phase behind.
    const int lanes = 4 * lesser(8, greater(1, rows - thread / kWarpSize * 16));

    if (const int block = ptx::block_in_cluster()) {
      wait_or_trap(room_, turn % 2);
      if (lane < lanes) send(sums, partials[block - 1], thread);
      ptx::warp_sync();
      return;
    }
    if (lane == 0) ptx::mbarrier_arrive_expect(landed_, others * lanes * sizeof(sums));
    if (lane < others) ptx::mbarrier_arrive_cluster(room_, lane + 1);
    wait_or_trap<ptx::mbarrier_try_wait_cluster>(landed_, turn % 2);
    if (lane < lanes) {
      DISTMM_NO_UNROLL
      for (int other = 0; other < others; ++other) add(sums, partials[other], thread);
    }
    ptx::fence_proxy_async_shared();  // the partials precede the operands that TMA puts over them
    ptx::warp_sync();
    if (lane == 0) ptx::mbarrier_arrive(added_);
  }

  // On the first block's load warp, before it loads the next tile.
  DISTMM_DEVICE void wait_added(u32 turn) { wait_or_trap(added_, turn % 2); }

 private:
  template <int Count, class Partial>
  DISTMM_DEVICE void send(const float (&sums)[Count], Partial& partial, int thread) {
    DISTMM_UNROLL
    for (int i = 0; i < Count; i += 4) {
      const Vector<float, 4> four{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      ptx::store_async_cluster(&partial[i / 4][thread], four, landed_, 0);
    }
  }

  template <int Count, class Partial>
  DISTMM_DEVICE static void add(float (&sums)[Count], const Partial& partial, int thread) {
    DISTMM_UNROLL
    for (int i = 0; i < Count; i += 4) {
      const Vector<float, 4> four = partial[i / 4][thread];
      DISTMM_UNROLL
      for (int j = 0; j < 4; ++j) sums[i + j] += four[j];
    }
  }

  ptx::Mbarrier room_;    // in the other blocks: the first has read all its operands
  ptx::Mbarrier landed_;  // in the first block
  ptx::Mbarrier added_;   // in the first block
};

}  // namespace distmm
