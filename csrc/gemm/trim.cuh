// Tiles whose width the launch sets, in steps of 8 columns, so that they cover the product exactly
// and their number suits the SMs.
#pragma once

#include "gemm/tile.cuh"

namespace distmm {

constexpr int kStepCols = 8;

// How the product's columns are shared out.
struct Trim {
  int tiles;  // across the product
  int cols;   // of the first `wide` of those. The others have a step fewer.
  int wide;

  DISTMM_DEVICE int start_of(int tile) const {
    return tile * cols - greater(0, tile - wide) * kStepCols;
  }
  DISTMM_DEVICE int end_of(int start) const {
    return start + cols - (start < wide * cols ? 0 : kStepCols);
  }
};

// A run of a tile's steps.
struct Steps {
  int begin, end;

  DISTMM_DEVICE bool has(int step) const { return begin <= step && step < end; }
  DISTMM_DEVICE Steps within(int first, int count) const {
    return {greater(begin, first), lesser(end, first + count)};
  }
  DISTMM_DEVICE int count() const { return greater(0, end - begin); }
};

// The steps of a trimmed tile. Blocks that split its K each write a run of them, which may be
// empty.
template <class Tile>
struct TileSteps {
  int all, each;

  // On a whole warp. A trimmed tile's `shape` ends where the tile does. The broadcasts tell the
  // compiler that branches on the steps don't diverge.
  DISTMM_DEVICE TileSteps(Coord tile, const Shape& shape)
      : all(ptx::warp_broadcast(ceil_div(shape.n - tile.col, kStepCols), 0)), each(all) {
    if (splits()) each = ptx::warp_broadcast(ceil_div(all, Tile::cluster_blocks()), 0);
  }

  DISTMM_DEVICE Steps own() const {
    return Steps{0, all}.within(splits() ? ptx::block_in_cluster() * each : 0, each);
  }

 private:
  DISTMM_DEVICE static bool splits() { return Tile::splits_k && Tile::cluster_blocks() > 1; }
};

}  // namespace distmm
