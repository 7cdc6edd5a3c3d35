// The scheduler for a product whose shape the host knows. Clusters take the units of a tile order
// in turn, so every warp can work out the block's tiles by itself. If some blocks miss the roll
// call, clusters draw the units from a queue instead. See gemm/scheduler.cuh.
#pragma once

#include "gemm/scheduler.cuh"
#include "gemm/tile_order.cuh"
#include "gemm/tile_queue.cuh"
#include "ptx/cluster.cuh"

namespace distmm {

// Goes over a block's fixed share of the tiles. The lower tile of a cluster may lie wholly past the
// last row. Blocks that split K all go over the same tiles. Only the first of them writes.
template <class Tile, TileOrder Order>
class TileWalk {
 public:
  DISTMM_DEVICE TileWalk(const Order& order, const Shape& shape, int block = ptx::block_index())
      : order_(order),
        extent_{shape.batch, ceil_div(shape.m, Tile::rows * Tile::cluster),
                ceil_div(shape.n, Tile::cols)},
        block_(block),
        index_(first()),
        m_(shape.m),
        shape_(shape) {}

  DISTMM_DEVICE TileWalk(const Order& order, const Problem& problem, int block = ptx::block_index())
      : TileWalk(order, problem.shape, block) {
    if constexpr (Tile::trimmed) {
      trim_ = &problem.trim;
      extent_.row = trim_->tiles_down >> trim_->down_shift;
      extent_.col = trim_->tiles >> trim_->across_shift;
    }
  }

  DISTMM_DEVICE bool done() const { return index_ >= units(); }
  DISTMM_DEVICE void advance() { index_ += stride(); }

  DISTMM_DEVICE Coord tile() const {
    // An order is of the product, not of its transpose.
    const Coord unit =
        swapped_if<Tile::trimmed>(order_.at(swapped_if<Tile::trimmed>(extent_), index_));
    if constexpr (Tile::trimmed) {
      return {unit.batch, ((unit.row << trim_->down_shift) + trim_->row(block_)) * trim_->rows,
              trim_->start_of((unit.col << trim_->across_shift) + trim_->col(block_))};
    }
    const int row = unit.row * Tile::cluster + block_ % Tile::cluster;
    return {unit.batch, row * Tile::rows, unit.col * Tile::cols};
  }
  DISTMM_DEVICE decltype(auto) shape() const {
    if constexpr (Tile::trimmed) {
      return shape(tile());
    } else {
      return shape_;
    }
  }
  DISTMM_DEVICE Shape shape(Coord tile) const {
    return {shape_.batch, shape_.m, lesser(shape_.n, trim_->end_of(tile.col)), shape_.k};
  }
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

  DISTMM_DEVICE const Trim& trim() const { return *trim_; }

 protected:
  DISTMM_DEVICE void go_to(int index) { index_ = index; }

 private:
  DISTMM_DEVICE int units() const { return extent_.batch * extent_.row * extent_.col; }
  DISTMM_DEVICE int first() const {
    // This block's own is known without a division.
    if constexpr (Tile::open_cluster) {
      return block_ == ptx::block_index() ? ptx::cluster_index() : block_ / ptx::cluster_blocks();
    }
    return block_ / Tile::cluster;
  }
  DISTMM_DEVICE static int stride() {
    if constexpr (Tile::open_cluster) return ptx::grid_clusters();
    return ptx::grid_blocks() / Tile::cluster;
  }

  const Order& order_;
  Coord extent_;
  int block_, index_;
  int m_;
  const Shape& shape_;
  const Trim* trim_ = nullptr;
};

// Starts on the cluster's home unit, unless that `MayBeLeft` to others and has been. It then keeps
// to the fixed share only if all blocks are present. The load warp's walk `Draws` for the others.
template <class Tile, class Tiles, bool MayBeLeft, bool Draws>
class QueueWalk : public Tiles {
 public:
  using Queue = TileQueue<Tile>;

  DISTMM_DEVICE QueueWalk(const Tiles& tiles, const RollCall& roll, Queue& queue)
      : Tiles(tiles), roll_(roll), queue_(queue) {}

  // Returns whether the walk has moved.
  DISTMM_DEVICE bool start() {
    if constexpr (MayBeLeft) {
      // The draw needs the list of vacant homes, which comes with the roll call's outcome.
      if (!uniform(roll_.has_home()) && !roll_.all_present()) [[unlikely]] {
        take();
        return true;
      }
    }
    return false;
  }

  DISTMM_DEVICE void advance() {
    if (roll_.all_present()) [[likely]] {
      Tiles::advance();
    } else {
      take();
    }
  }

 private:
  // Tells the compiler that all lanes agree, which keeps the mainloop in uniform registers.
  DISTMM_DEVICE static int uniform(int value) { return ptx::warp_broadcast(value, 0); }

  DISTMM_DEVICE void take() {
    if constexpr (Draws) {
      Tiles::go_to(queue_.draw(roll_));
    } else {
      Tiles::go_to(uniform(queue_.read()));
    }
  }

  const RollCall& roll_;
  Queue& queue_;
};

// Gives each tile all of K, and sums it from zero. Blocks that split K take its stages in turn, and
// the launch leaves none of them without one.
template <class Mainloop, class Tiles>
class DenseWalk : public Tiles {
 public:
  DISTMM_DEVICE explicit DenseWalk(const Tiles& tiles) : Tiles(tiles) {}

  DISTMM_DEVICE bool start() {
    k_ = Tiles::shape().k;
    stages_ = ceil_div(k_, Mainloop::stage_k);
    if (Tiles::splits() > 1) stages_ = ceil_div(stages_ - Tiles::split(), Tiles::splits());
    return Tiles::start();
  }

  DISTMM_DEVICE KRange k_range() const { return {Tiles::split() * Mainloop::stage_k, k_, stages_}; }

  template <class Wait>
  DISTMM_DEVICE int count_stages(Wait&&) const {
    return stages_;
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
  DISTMM_DEVICE void start() {
    if (Walk::start()) find_tile();
  }
  DISTMM_DEVICE void advance() {
    Walk::advance();
    find_tile();
  }
  DISTMM_DEVICE Coord tile() const { return tile_; }

 private:
  Coord tile_{};
};

template <class Drawing, class Reading>
struct DenseSchedule {
  Drawing drawing;
  Reading reading;

  DISTMM_DEVICE auto loads() const { return EagerWalk(drawing); }
  DISTMM_DEVICE Reading sums() const { return reading; }
  DISTMM_DEVICE Reading stores() const { return reading; }
};

template <class Mainloop>
class DenseScheduler {
  using Tile = typename Mainloop::Tile;

 public:
  // The mainloop's warps read the queue, and so does the store warp of a block that writes.
  DISTMM_DEVICE void init() {
    queue_.init((Mainloop::warps + TileWalk<Tile, BandOrder>::writes()) * kWarpSize);
  }

  template <bool MayBeLeft, TileOrder Order>
  DISTMM_DEVICE auto schedule(const Order& order, const Problem& problem, const RollCall& roll) {
    const TileWalk<Tile, Order> tiles(order, problem);
    using Drawing = DenseWalk<Mainloop, QueueWalk<Tile, TileWalk<Tile, Order>, MayBeLeft, true>>;
    using Reading = DenseWalk<Mainloop, QueueWalk<Tile, TileWalk<Tile, Order>, MayBeLeft, false>>;
    return DenseSchedule<Drawing, Reading>{Drawing({tiles, roll, queue_}),
                                           Reading({tiles, roll, queue_})};
  }

 private:
  TileQueue<Tile> queue_;
};

}  // namespace distmm
