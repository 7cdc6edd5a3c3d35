// The order in which tiles are computed: the policy, its default, and a block's walk through it.
#pragma once

#include "gemm/tile.cuh"

namespace distmm {

// An order numbers the units of a grid, each exactly once. `extent` and the result count units.
template <class T>
concept TileOrder =
    requires(const T order, Coord extent, int index) { Coord{order.at(extent, index)}; };

// Sweeps bands of `band` rows from left to right, so that the units in flight form a near-square
// patch whose operands stay in L2.
struct BandOrder {
  int band;

  DISTMM_DEVICE Coord at(Coord extent, int index) const {
    const u32 per_batch = extent.row * extent.col;
    const u32 batch = index / per_batch;
    const u32 in_batch = index - batch * per_batch;
    const u32 top = in_batch / (band * extent.col) * band;
    const u32 in_band = in_batch - top * extent.col;
    const u32 height = lesser<u32>(band, extent.row - top);
    return {int(batch), int(top + in_band % height), int(in_band / height)};
  }
};

// This block's tiles. Clusters take the order's units in turn; a unit is one tile a block. The
// lower tile of a cluster may lie wholly past the last row.
template <class Tile, TileOrder Order>
class TileWalk {
 public:
  DISTMM_DEVICE TileWalk(const Order& order, const Shape& shape)
      : order_(order),
        extent_{shape.batch, ceil_div(shape.m, Tile::rows * Tile::cluster),
                ceil_div(shape.n, Tile::cols)},
        index_(ptx::block_index() / Tile::cluster) {}

  DISTMM_DEVICE bool done() const { return index_ >= units(); }
  DISTMM_DEVICE bool last() const { return index_ + stride() >= units(); }
  DISTMM_DEVICE void advance() { index_ += stride(); }

  DISTMM_DEVICE Coord tile() const {
    const Coord unit = order_.at(extent_, index_);
    const int row = unit.row * Tile::cluster + ptx::block_index() % Tile::cluster;
    return {unit.batch, row * Tile::rows, unit.col * Tile::cols};
  }

 private:
  DISTMM_DEVICE int units() const { return extent_.batch * extent_.row * extent_.col; }
  DISTMM_DEVICE static int stride() { return ptx::grid_blocks() / Tile::cluster; }

  const Order& order_;
  Coord extent_;
  int index_;
};

}  // namespace distmm
