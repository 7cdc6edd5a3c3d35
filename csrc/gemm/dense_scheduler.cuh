// The scheduler for a product whose shape the host knows. Clusters take the units of a tile order
// in turn, so every warp can work out the block's tiles by itself. See gemm/scheduler.cuh.
#pragma once

#include "gemm/scheduler.cuh"
#include "gemm/tile_order.cuh"
#include "ptx/cluster.cuh"

namespace distmm {

// Goes over this block's tiles. The lower tile of a cluster may lie wholly past the last row.
// Blocks that split K all go over the same tiles, and only the first of them writes.
template <class Tile, TileOrder Order>
class TileWalk {
 public:
  DISTMM_DEVICE TileWalk(const Order& order, const Shape& shape)
      : order_(order),
        extent_{shape.batch, ceil_div(shape.m, Tile::rows * Tile::cluster),
                ceil_div(shape.n, Tile::cols)},
        index_(first()),
        m_(shape.m),
        shape_(shape) {}

  DISTMM_DEVICE bool done() const { return index_ >= units(); }
  DISTMM_DEVICE bool last() const { return index_ + stride() >= units(); }
  DISTMM_DEVICE void advance() { index_ += stride(); }
  DISTMM_DEVICE TileWalk scout() const { return *this; }

  DISTMM_DEVICE Coord tile() const { return tile_of(index_); }
  DISTMM_DEVICE const Shape& shape() const { return shape_; }
  DISTMM_DEVICE int rows_left() const { return m_ - tile().row; }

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
  const Shape& shape_;
};

// Gives each tile all of K, and sums it from zero. Blocks that split K take its stages in turn, and
// the launch leaves none of them without one.
template <class Mainloop, class Tiles>
class DenseWalk : public Tiles {
 public:
  DISTMM_DEVICE explicit DenseWalk(const Tiles& tiles) : Tiles(tiles) {}

  DISTMM_DEVICE void start() {
    k_ = Tiles::shape().k;
    stages_ = ceil_div(ceil_div(k_, Mainloop::stage_k) - Tiles::split(), Tiles::splits());
  }

  DISTMM_DEVICE KRange k_range() const { return {Tiles::split() * Mainloop::stage_k, k_, stages_}; }

  template <class Wait>
  DISTMM_DEVICE int count_stages(Wait&&) const {
    return stages_;
  }

  template <int Count>
  DISTMM_DEVICE bool resume(float (&)[Count]) const {
    return false;
  }
  template <int Count>
  DISTMM_DEVICE bool hand_over(const float (&)[Count]) const {
    return false;
  }

 private:
  int k_ = 0, stages_ = 0;
};

// A load walk that works each tile out as it gets there, so that the first can be ready early.
template <class Walk>
class EagerWalk : public Walk {
 public:
  DISTMM_DEVICE explicit EagerWalk(const Walk& walk) : Walk(walk) {}

  DISTMM_DEVICE void find_tile() {
    if (!Walk::done()) tile_ = Walk::tile();
  }
  DISTMM_DEVICE void advance() {
    Walk::advance();
    find_tile();
  }
  DISTMM_DEVICE Coord tile() const { return tile_; }

 private:
  Coord tile_{};
};

template <class Walk>
struct DenseSchedule {
  Walk walk;

  DISTMM_DEVICE auto loads() const { return EagerWalk(walk); }
  DISTMM_DEVICE Walk sums() const { return walk; }
  DISTMM_DEVICE Walk stores() const { return walk; }
};

template <class Mainloop>
struct DenseScheduler {
  DISTMM_DEVICE void init() {}

  template <TileOrder Order>
  DISTMM_DEVICE auto schedule(const Order& order, const Problem& problem) {
    using Walk = DenseWalk<Mainloop, TileWalk<typename Mainloop::Tile, Order>>;
    return DenseSchedule<Walk>{Walk({order, problem.shape})};
  }
};

}  // namespace distmm
