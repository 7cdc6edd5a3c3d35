// The order in which tiles are computed: the policy, its default, and a block's walk through it.
#pragma once

#include "gemm/tile.cuh"
#include "ptx/cluster.cuh"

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
    // A product with few rows is short enough for these divisions to show in its time.
    if (extent.batch == 1 && extent.row <= lesser(band, 2)) {
      return {0, index & (extent.row - 1), index >> (extent.row - 1)};
    }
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
// lower tile of a cluster may lie wholly past the last row. Blocks that split K all walk the same
// tiles, and only the first of them `writes`.
template <class Tile, TileOrder Order>
class TileWalk {
 public:
  DISTMM_DEVICE TileWalk(const Order& order, const Shape& shape)
      : order_(order),
        extent_{shape.batch, ceil_div(shape.m, Tile::rows * Tile::cluster),
                ceil_div(shape.n, Tile::cols)},
        index_(first()),
        m_(shape.m) {}

  DISTMM_DEVICE bool done() const { return index_ >= units(); }
  DISTMM_DEVICE bool last() const { return index_ + stride() >= units(); }
  DISTMM_DEVICE void advance() { index_ += stride(); }

  DISTMM_DEVICE Coord tile() const { return tile_of(index_); }

  // From the tile's first row to the product's last.
  DISTMM_DEVICE int rows_left() const { return m_ - tile().row; }

  // How many blocks share each tile's K, and which of them this is.
  DISTMM_DEVICE static int splits() {
    if constexpr (Tile::splits_k) return ptx::cluster_blocks();
    return 1;
  }
  DISTMM_DEVICE static int split() {
    if constexpr (Tile::splits_k) return ptx::block_in_cluster();
    return 0;
  }
  DISTMM_DEVICE static bool writes() { return split() == 0; }

 protected:
  DISTMM_DEVICE int index() const { return index_; }

  DISTMM_DEVICE Coord tile_of(int index) const {
    const Coord unit = order_.at(extent_, index);
    const int row = unit.row * Tile::cluster + ptx::block_index() % Tile::cluster;
    return {unit.batch, row * Tile::rows, unit.col * Tile::cols};
  }

 private:
  DISTMM_DEVICE int units() const { return extent_.batch * extent_.row * extent_.col; }
  DISTMM_DEVICE static int first() {
    if constexpr (Tile::splits_k) return ptx::cluster_index();
    return ptx::block_index() / Tile::cluster;
  }
  DISTMM_DEVICE static int stride() {
    if constexpr (Tile::splits_k) return ptx::grid_clusters();
    return ptx::grid_blocks() / Tile::cluster;
  }

  const Order& order_;
  Coord extent_;
  int index_;
  int m_;
};

// A walk that works each tile out as it gets there, so that the first can be ready early.
template <class Walk>
class EagerWalk : public Walk {
 public:
  DISTMM_DEVICE explicit EagerWalk(const Walk& walk) : Walk(walk) {}

  DISTMM_DEVICE void start() {
    if (!Walk::done()) tile_ = Walk::tile();
  }
  DISTMM_DEVICE void advance() {
    Walk::advance();
    start();
  }
  DISTMM_DEVICE Coord tile() const { return tile_; }

 private:
  Coord tile_{};
};

}  // namespace distmm
