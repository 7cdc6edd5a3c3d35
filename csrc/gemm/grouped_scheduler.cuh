// The scheduler for one product for each expert, whose rows only the GPU knows. The load warp finds
// each tile, and tells the block's other warps. A tile's batch is its expert. See
// gemm/scheduler.cuh.
//
// With ragged tiles (gemm/tile.cuh) the experts share out M, and each has its own b. Otherwise they
// share out K, and each has its own result, as in a weight's gradient.
#pragma once

#include "gemm/config.cuh"
#include "gemm/experts.cuh"
#include "gemm/ragged_loader.cuh"

namespace distmm {

// A result in which the rows past the last expert's become zeros. Each is whole vectors.
struct ZeroedTail {
  u8* data;  // or null
  i64 pitch_bytes;
  int row_bytes;  // zero if there is none
};

struct GroupedOrder {
  Offsets offsets;
  BandOrder bands;  // within each expert
  int draws;        // even if all blocks are present, whose fixed shares would drift apart
  ZeroedTail tails[3];
};

template <class Mainloop, int StoreWarps>
class GroupedScheduler {
  using Tile = typename Mainloop::Tile;
  static_assert(Tile::cluster == 1 && !Tile::trimmed);

 public:
  DISTMM_DEVICE void init() {
    ring_.init(1, (Mainloop::warps + Tile::gathered * kGatherWarps + StoreWarps) * kWarpSize);
  }

  template <bool MayBeLeft>
  DISTMM_DEVICE auto schedule(const GroupedOrder& order, const Problem& problem,
                              const RollCall& roll) {
    static_assert(!MayBeLeft);
    return Schedule{{*this, order, problem.shape, roll}};
  }

 private:
  static constexpr int kDepth = 4;
  using Cursor = typename Ring<kDepth>::Cursor;

  struct Unit {
    Coord tile;  // its batch is negative if the work has run out
    int start, end;

    DISTMM_DEVICE Shape shape(const Shape& whole) const {
      return {whole.batch, Tile::ragged ? end : whole.m, whole.n, whole.k};
    }
    // An expert with no rows sums one stage of zeros.
    DISTMM_DEVICE KRange k_range(const Shape& whole) const {
      const int begin = Tile::ragged ? 0 : start;
      const int length = Tile::ragged ? whole.k : greater(1, end - start);
      return {begin, begin + length, ceil_div(length, Mainloop::stage_k)};
    }
  };

  struct Unsplit {
    DISTMM_DEVICE static constexpr int splits() { return 1; }
    DISTMM_DEVICE static constexpr int split() { return 0; }
    DISTMM_DEVICE static constexpr bool writes() { return true; }
  };

  struct Context {
    GroupedScheduler& scheduler;
    const GroupedOrder& order;
    const Shape& shape;
    const RollCall& roll;
  };

  class Finding : public Unsplit {
   public:
    DISTMM_DEVICE explicit Finding(const Context& context) : of_(context) {}

    DISTMM_DEVICE void start() { go_to(ptx::block_index()); }
    DISTMM_DEVICE void advance() {
      go_to(of_.roll.all_present() ? index_ + ptx::grid_blocks()
                                   : of_.roll.draw_beside_homes(Work::tiles, 1, 1));
    }
    DISTMM_DEVICE bool done() const { return unit_.tile.batch < 0; }
    // For a RaggedLoader, the batch says where the expert's rows end.
    DISTMM_DEVICE Coord tile() const {
      return {Tile::ragged ? unit_.tile.batch : unit_.end, unit_.tile.row, unit_.tile.col};
    }
    DISTMM_DEVICE Shape shape() const { return unit_.shape(of_.shape); }
    DISTMM_DEVICE KRange k_range() const { return unit_.k_range(of_.shape); }

   private:
    DISTMM_DEVICE void go_to(int index) {
      const int across = ceil_div(of_.shape.n, Tile::cols);
      const auto down = [&](int rows) {
        return ceil_div(Tile::ragged ? rows : of_.shape.m, Tile::rows);
      };
      const auto [expert, start, end, nth] = cursor_.seek(
          of_.order.offsets, index_ = index, [&](int rows) { return down(rows) * across; });
      const Coord at =
          expert < 0 ? Coord{} : of_.order.bands.at({1, down(end - start), across}, nth);
      const int row = (Tile::ragged ? start : 0) + at.row * Tile::rows;
      unit_ = {{expert, row, at.col * Tile::cols}, start, end};
      of_.scheduler.ring_.wait_freed(at_);
      ptx::warp_sync();  // every lane has seen that before the readers can free the place again
      if (ptx::elect_one()) {
        of_.scheduler.units_[at_.index] = unit_;
        ptx::mbarrier_arrive(of_.scheduler.ring_.filled[at_.index]);
      }
      at_.advance();
    }

    Context of_;
    ExpertCursor cursor_;
    Unit unit_{};
    Cursor at_;
    int index_ = 0;
  };

  // It leaves the unit in shared memory, since the largest tile has no registers to spare. The
  // votes and broadcasts tell the compiler that all lanes agree.
  class Reading : public Unsplit {
   public:
    DISTMM_DEVICE explicit Reading(const Context& context) : of_(context) {}

    DISTMM_DEVICE void start() {
      of_.scheduler.ring_.wait_filled(at_);
      stages_ = ptx::warp_broadcast(unit().k_range(of_.shape).stages, 0);
    }
    DISTMM_DEVICE void advance() {
      ptx::mbarrier_arrive(of_.scheduler.ring_.freed[at_.index]);
      at_.advance();
      start();
    }
    DISTMM_DEVICE bool done() const { return ptx::warp_ballot(unit().tile.batch < 0); }
    DISTMM_DEVICE Coord tile() const { return unit().tile; }
    DISTMM_DEVICE Shape shape() const { return unit().shape(of_.shape); }
    DISTMM_DEVICE KRange k_range() const { return unit().k_range(of_.shape); }
    DISTMM_DEVICE int rows_left() const { return shape().m - tile().row; }
    DISTMM_DEVICE int count_stages(auto&&) const { return stages_; }

   private:
    DISTMM_DEVICE const Unit& unit() const { return of_.scheduler.units_[at_.index]; }

    Context of_;
    Cursor at_;
    int stages_ = 0;
  };

  struct Schedule : Context {
    DISTMM_DEVICE Finding loads() const { return Finding(*this); }
    DISTMM_DEVICE Reading sums() const { return Reading(*this); }
    DISTMM_DEVICE Reading gathers() const { return Reading(*this); }
    DISTMM_DEVICE Reading stores() const { return Reading(*this); }

    DISTMM_DEVICE void spare(int warp) const {
      const GroupedOrder& order = Context::order;
      if (!order.tails[0].data) return;
      DISTMM_NO_UNROLL
      for (int row = order.offsets.end() + 2 * ptx::block_index() + warp; row < order.offsets.rows;
           row += 2 * ptx::grid_blocks()) {
        for (const ZeroedTail& tail : order.tails) {
          DISTMM_NO_UNROLL
          for (int at = ptx::lane_index() * 16; at < tail.row_bytes; at += kWarpSize * 16) {
            ptx::store_weak(tail.data + row * tail.pitch_bytes + at, {});
          }
        }
      }
    }
  };

  Ring<kDepth> ring_;
  Unit units_[kDepth];
};

template <class Writer>
struct GroupedFor {
  template <class Mainloop>
  using Scheduler = GroupedScheduler<Mainloop, kStoreWarps<Writer>>;
};

template <class Mainloop, class Writer>
struct GroupedConfig : BasicConfig<Mainloop, Writer, GroupedFor<Writer>::template Scheduler> {};

}  // namespace distmm
