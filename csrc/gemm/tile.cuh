// The vocabulary that the kernel shares with its policies.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// `batch` products, each m x k by k x n.
struct Shape {
  int batch, m, n, k;
};

// A place in the product. A tile is named by its first element.
struct Coord {
  int batch, row, col;
};

// A trimmed kernel computes the product's transpose. This turns a place in either into the other.
template <bool Swapped>
DISTMM_DEVICE Coord swapped_if(Coord at) {
  return Swapped ? Coord{at.batch, at.col, at.row} : at;
}

// The span of the 128-byte swizzle: the width of every box that TMA moves.
constexpr int kSwizzleBytes = 128;

constexpr int kGatherWarps = 4;

// This block's cluster. By default each block is one.
struct ClusterPlace {
  int blocks = 1, index = ptx::block_index();
};

// What the kernel fixes about an output tile. A cluster of blocks computes `Cluster` tiles, one
// above the other, which share their columns of b. Or, if `SplitsK`, the launch may make
// clusters of any size, whose blocks each take a share of one tile's K. If `Trimmed`, the
// launch may make tiles smaller, and clusters of several; see gemm/trim.cuh. If
// `Ragged`, a tile may start at any row, and the rows past its `shape` belong to another; see
// gemm/grouped_scheduler.cuh. If `Gathered`, the block has `kGatherWarps` more warps, which copy
// one operand; see gemm/loader.cuh.
template <int Rows, int Cols, int Cluster, bool SplitsK = false, bool Trimmed = false,
          bool Ragged = false, bool Gathered = false>
struct TileShape {
  static constexpr int rows = Rows;
  static constexpr int cols = Cols;
  static constexpr int cluster = Cluster;
  static constexpr bool splits_k = SplitsK;
  static constexpr bool trimmed = Trimmed;
  static constexpr bool ragged = Ragged;
  static constexpr bool gathered = Gathered;
  static constexpr bool open_cluster = SplitsK || Trimmed;  // the launch sets its size
  static constexpr bool clustered = Cluster > 1 || open_cluster;
  static_assert((Cluster > 1) + SplitsK + Trimmed <= 1);

  // Of this launch.
  DISTMM_DEVICE static int cluster_blocks() {
    if constexpr (open_cluster) return ptx::cluster_blocks();
    return Cluster;
  }

  // Needs no division at run time, which would hold up a small launch's first load.
  DISTMM_DEVICE static ClusterPlace cluster_place() {
    if constexpr (open_cluster) return {ptx::cluster_blocks(), ptx::cluster_index()};
    return {Cluster, ptx::block_index() / Cluster};
  }
};

// On a whole warp. Each lane takes its own index from the shuffle. The compiler can't see that, so
// it doesn't hold what is worked out from the result in registers through the mainloop.
DISTMM_DEVICE u32 late_thread_index() {
  return ptx::warp_broadcast(ptx::thread_index(), ptx::lane_index());
}

// On a whole warp: joins the values of each run of `Lanes` lanes, which all get the result.
template <int Lanes, class T, class Join>
DISTMM_DEVICE T joined_across(T value, Join&& join) {
  DISTMM_UNROLL
  for (int step = 1; step < Lanes; step *= 2) {
    const int other = ptx::warp_broadcast(bit_cast<int>(value), ptx::lane_index() ^ step);
    value = join(value, bit_cast<T>(other));
  }
  return value;
}

}  // namespace distmm
