// Tiles whose width the launch sets, in steps of 8 columns, so that they cover the product exactly
// and their number suits the SMs.
#pragma once

#include "gemm/tile.cuh"

namespace distmm {

constexpr int kStepCols = 8;

// How the product is shared out, and how a cluster's tiles lie.
struct Trim {
  // A tile may have up to 56 rows fewer than the kernel's. It stores only those, but multiplies
  // all.
  int rows, tiles_down;
  int tiles;  // across the product
  int cols;   // of the first `wide` of those. The others have a step fewer.
  int wide;
  // A cluster has 2^down_shift tiles down, and one or two across. Both divide the product's tiles.
  int down_shift, across_shift;

  DISTMM_DEVICE int start_of(int tile) const {
    return tile * cols - greater(0, tile - wide) * kStepCols;
  }
  DISTMM_DEVICE int end_of(int start) const {
    return start + cols - (start < wide * cols ? 0 : kStepCols);
  }

  // A block's place in its cluster.
  DISTMM_DEVICE int row(int block) const { return block & ((1 << down_shift) - 1); }
  DISTMM_DEVICE int col(int block) const { return block >> down_shift & across_shift; }
};

// On a whole warp. A trimmed tile's `shape` ends where the tile does. The broadcast tells the
// compiler that branches on the steps don't diverge.
DISTMM_DEVICE int steps_of(Coord tile, const Shape& shape) {
  return ptx::warp_broadcast(ceil_div(shape.n - tile.col, kStepCols), 0);
}

}  // namespace distmm
