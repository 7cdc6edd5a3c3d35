// The collector that sums a source with flags row by row, and normalises each.
#pragma once

#include "comm/exchange.cuh"
#include "comm/normed_row.cuh"

namespace distmm {

template <class Source, class Sum, class Out, class Normed = Out>
struct RowNorm {
  using Scratch = TeamScratch;
  static_assert(!Source::in_packets, "comm/norm_kernel.cuh follows those");

  // A team's warps wait for each other, so the work is left to `finish`, where none can have
  // dropped out.
  DISTMM_DEVICE static bool collect(const Exchange&, BlockState&) { return true; }

  DISTMM_DEVICE static void finish(const Exchange& exchange, BlockState& state, Scratch& scratch) {
    using Greatest = reduction::Extreme<u32, true>;
    Team team(scratch, exchange.norm.team);
    if (!team.is_whole()) return;
    const auto take = [&] {
      return team.join_warps(Greatest{team.leads() ? state.take(Source::work) : 0}).value;
    };
    for (Row row; nth_row(exchange, take(), row);) {
      if (row.at.row < 0) continue;
      const Normalising normed{exchange.norm, exchange.sink, in_sink(exchange, row), team};
      normed.prefetch();
      // Each warp's acquires precede every warp's reads.
      if (team.join_warps(Greatest{!wait(exchange, state, row, team)}).value) return state.fail();
      normalise(exchange, state, row, normed);
    }
  }

  DISTMM_DEVICE static void spoil(const Exchange& exchange, int block) {
    const Norm& norm = exchange.norm;
    Row row;
    for (u32 turn = 0; nth_row(exchange, BlockState::item(turn, block), row); ++turn) {
      const Coord at = in_sink(exchange, row);
      DISTMM_NO_UNROLL
      for (int col = ptx::thread_index(); row.at.row >= 0 && col < exchange.sink.extent.col;
           col += ptx::block_threads()) {
        exchange.sink.spoil<Out>({at.batch, at.row, col});
        Normed& normed = row_of(static_cast<Normed*>(norm.normed), norm.normed_strides, at)[col];
        if constexpr (kQuantizes) {
          normed = {0x7f};
          if (col % kScaleBlock) continue;
          row_of(norm.scales, norm.scale_strides, at)[col / kScaleBlock] = ptx::quiet_nan();
        } else {
          normed = ptx::round_to<Out>(ptx::quiet_nan());
        }
      }
    }
  }

 private:
  using Element = typename Source::Element;
  static constexpr bool kQuantizes = is_same<Normed, e4m3>;
  static constexpr int N = sizeof(Bytes16) / sizeof(Element);
  using Normalising = NormedRow<Sum, Out, Normed, N>;
  using Words = typename Normalising::Words;

  // How many of a lane's vectors are in flight in each pass, as registers allow.
  static constexpr int kSummed = (Source::slots == 1   ? 8
                                  : Source::slots <= 2 ? 6
                                  : Source::slots <= 4 ? 3
                                                       : 2) /
                                 (sizeof(Words) > 16 ? 2 : 1);
  static constexpr int kScaled = sizeof(Words) > 16 ? 4 : 8;

  // A look at a row's flags is many loads, which hold up the sums that the row waits for.
  static constexpr u32 kPauseNs = 500;

  struct Row {
    int owner;
    Coord at;  // in its shard; the row is negative if that shard has too few for this item
  };

  // Returns false past the last. Rank 0's shard is the largest.
  DISTMM_DEVICE static bool nth_row(const Exchange& exchange, u32 item, Row& row) {
    const u32 index = item / Source::parts;
    row.owner = Source::owner(exchange, item % Source::parts);
    const Coord extent = exchange.shards[row.owner].extent;
    row.at = {0, -1, 0};
    if (index >= u32(extent.batch * extent.row)) {
      const Coord largest = exchange.shards[0].extent;
      return Source::finished && index < u32(largest.batch * largest.row);
    }
    row.at = {int(index / extent.row), int(index % extent.row), 0};
    return true;
  }

  DISTMM_DEVICE static Coord in_sink(const Exchange& exchange, const Row& row) {
    const Coord corner = Source::corner(exchange, row.owner);
    return {corner.batch + row.at.batch, corner.row + row.at.row, 0};
  }

  // Waits for this warp's share of the row's cells.
  DISTMM_DEVICE static bool wait(const Exchange& exchange, BlockState& state, const Row& row,
                                 const Team& team) {
    const Shard& shard = exchange.shards[row.owner];
    const Coord at{shard.origin.batch + row.at.batch, shard.origin.row + row.at.row, 0};
    const int each = ceil_div(shard.panels, team.threads() / kWarpSize);
    const int first = team.thread() / kWarpSize * each;
    return Source::wait(exchange, state.epoch, row.owner, shard.cell_index<Element>(at) + first,
                        lesser(each, shard.panels - first), [&] {
                          state.pause(exchange.poll_cycles);
                          ptx::sleep(kPauseNs);
                        });
  }

  DISTMM_DEVICE static void normalise(const Exchange& exchange, BlockState& state, const Row& row,
                                      const Normalising& normed) {
    const Shard& shard = exchange.shards[row.owner];
    const u8* const slots =
        Source::data(exchange, row.owner) + state.epoch % 2 * shard.buffer_bytes;
    const i64 stride_bytes =
        i64{normed.team.threads() / kLanesPerRow} * shard.extent.row * shard.row_bytes;
    struct Loaded {
      Bytes16 values[kSummed * Source::slots];
    };
    const auto load = [&](int col, int count) {
      const u8* const first =
          slots + shard.offset({row.at.batch, row.at.row, col}, sizeof(Element));
      Loaded loaded;
      load_slots<Source::slots>({first, exchange.slot_bytes, stride_bytes, count}, loaded.values);
      return loaded;
    };
    normed.template write<kSummed, kScaled>(load, [&](const Loaded& loaded, int i, int col) {
      const Finish<Element, Sum, Out, Source::slots, Source::finished> finish(exchange.sink, col);
      return finish(loaded.values + i * Source::slots);
    });
  }
};

}  // namespace distmm
