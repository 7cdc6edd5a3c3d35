// The collector that sums a source cell by cell, as each arrives.
#pragma once

#include "comm/exchange.cuh"

namespace distmm {

// Where the sums go: the result, an all-reduce's second step, or both.
enum class SumsTo { sink, peers, both };

template <class Source, class Sum, class Out, SumsTo To = SumsTo::sink>
struct CellSum {
  struct Scratch {};

  // The block's warps share its cells out in strips of rows, or whole. If there is an `add`, then
  // `add(buffer, cell, at, slots)` replaces the sum of the slots' vectors at that place in the
  // shard.
  template <class... Add>
  DISTMM_DEVICE static bool collect(const Exchange& exchange, BlockState& state,
                                    const Add&... add) {
    const u32 count = strips(exchange.shards[Source::finished ? 0 : exchange.call.rank]);
    const u32 whole =
        kWholeCells ? BlockState::all_but_last(exchange.most_cells * Source::parts) : 0;
    const auto pause = [&] { state.pause(exchange.poll_cycles); };
    Cell cell{};
    BlockState::Pieces pieces{~0u};
    // With a loop of its own over the strips, the compiler would keep too much in registers.
    for (u32 strip = 0;;) {
      if (strip == pieces.end) {
        const u32 landed = pieces.item;
        pieces = state.take_pieces(Source::work, count, whole);
        if (pieces.item != landed) {
          if (!nth_cell(exchange, pieces.item, cell)) return true;
          if (cell.index >= 0 &&
              !Source::wait(exchange, state.epoch, cell.owner, cell.index, pause)) {
            return false;
          }
        }
        strip = cell.index < 0 ? pieces.end : pieces.first;
        if (cell.index < 0) continue;
      }
      sum_strip(exchange, state, state.epoch % 2, cell, strip, add...);
      if (++strip < pieces.end) continue;
      if constexpr (To != SumsTo::sink && !Source::in_packets) {
        if (state.finish(pieces, count)) publish(exchange, cell, state.epoch);
      }
      if constexpr (!Source::in_packets) discard(exchange, state.epoch % 2, cell, pieces);
    }
  }

  DISTMM_DEVICE static void finish(const Exchange&, BlockState&, Scratch&) {}

  DISTMM_DEVICE static void spoil(const Exchange& exchange, int block) {
    Cell cell;
    for (int turn = 0;
         To != SumsTo::peers && nth_cell(exchange, BlockState::item(turn, block), cell); ++turn) {
      if (cell.index < 0) continue;
      const u32 rows = exchange.shards[cell.owner].extent.row;
      DISTMM_NO_UNROLL
      for (int i = ptx::thread_index(); i < kCellRows * kCols; i += ptx::block_threads()) {
        const Coord at{cell.at.batch, cell.at.row + i / kCols, cell.at.col + i % kCols};
        if (u32(at.row) < rows) exchange.sink.spoil<Out>(in_sink(exchange, cell, at));
      }
    }
  }

 private:
  using Element = typename Source::Element;
  using Second = Sums<Out, Source::ranks, To == SumsTo::peers>;
  static_assert(To == SumsTo::sink || sizeof(Element) == sizeof(Out), "both steps share cells");

  static constexpr bool kWholeCells =
      !Source::in_packets && (Source::finished || To != SumsTo::sink);
  static constexpr int kPasses = Source::loads_in_flight / (Source::finished     ? 1
                                                            : Source::slots <= 2 ? 2
                                                            : Source::slots <= 4 ? 4
                                                                                 : 8);
  static constexpr int kCols = kCellCols<Element>;
  static constexpr int kLaneCols = sizeof(Bytes16) / sizeof(Element);
  static constexpr int kStripRows = kPasses * kRowsPerPass;

  struct Cell {
    int owner;
    int index;  // among its shard's flags; negative if that shard has too few cells for this item
    Coord at;   // in its shard; the row may be negative
  };

  DISTMM_DEVICE static u32 strips(const Shard& shard) {
    return greater(1, ceil_div(lesser(shard.extent.row, kCellRows), kStripRows));
  }

  // Returns false past the last.
  DISTMM_DEVICE static bool nth_cell(const Exchange& exchange, u32 item, Cell& cell) {
    const int index = item / Source::parts;
    cell.owner = Source::owner(exchange, item % Source::parts);
    const Shard& shard = exchange.shards[cell.owner];
    const Coord cells = shard.cells<Element>();
    cell.index = -1;
    if (index >= cells.batch * cells.row * cells.col) {
      return Source::finished && index < exchange.most_cells;
    }
    const Coord unit = exchange.sum_order.at(cells, index);
    cell.index = (unit.batch * cells.row + unit.row) * cells.col + unit.col;
    cell.at = {unit.batch, unit.row * kCellRows - shard.origin.row % kCellRows, unit.col * kCols};
    return true;
  }

  DISTMM_DEVICE static Coord in_sink(const Exchange& exchange, const Cell& cell, Coord at) {
    const Coord corner = Source::corner(exchange, cell.owner);
    return {corner.batch + at.batch, corner.row + at.row, corner.col + at.col};
  }

  template <class... Add>
  DISTMM_DEVICE static void sum_strip(const Exchange& exchange, BlockState& state, int buffer,
                                      const Cell& cell, int strip, const Add&... add) {
    const Shard& shard = exchange.shards[cell.owner];
    const TensorSink& sink = exchange.sink;
    const int lane = ptx::lane_index();
    const Coord at{cell.at.batch,
                   greater(cell.at.row, 0) + strip * kStripRows + lane / kLanesPerRow,
                   cell.at.col + lane % kLanesPerRow * kLaneCols};
    const int rows_left = lesser(cell.at.row + kCellRows, shard.extent.row) - at.row;
    const int count = at.col < shard.extent.col ? ceil_div(greater(0, rows_left), kRowsPerPass) : 0;
    if (!Source::in_packets && count == 0) return;
    const Coord to = in_sink(exchange, cell, at);
    const i64 offset = buffer * shard.buffer_bytes + shard.offset(at, sizeof(Element));
    const i64 stride = kRowsPerPass * shard.row_bytes;
    const Finish<Element, Sum, Out, Source::slots, Source::finished> finish(sink, to.col);
    Out* const first = sink.address<Out>(to);
    const Vectors from{Source::data(exchange, cell.owner) + offset, exchange.slot_bytes, stride,
                       count};
    const bool whole = sink.takes_whole<kLaneCols>(to.col);
    Bytes16 values[kPasses * Source::slots];
    // A peer would take whatever is sent to it for a sum.
    if (!Source::read(exchange, state, cell.owner, from, values)) return;
    const auto sum_into = [&](auto&& store) {
      DISTMM_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass >= count) break;
        const Bytes16* const slots = values + pass * Source::slots;
        const auto words =
            finish(slots, add(buffer, cell.index,
                              Coord{at.batch, at.row + pass * kRowsPerPass, at.col}, slots)...);
        if constexpr (To != SumsTo::sink) broadcast(exchange, offset + pass * stride, words);
        store(first + pass * kRowsPerPass * sink.row_stride, words);
      }
    };
    // The usual case gets its own copy, with no branch and little code. After a short matmul, the
    // sum's instructions are still to be fetched.
    if constexpr (To == SumsTo::peers) {
      sum_into([](Out*, const auto&) {});
    } else if (whole) {
      sum_into([](Out* place, const auto& words) { store_words(place, words); });
    } else {
      sum_into([&](Out* place, const auto& words) { sink.store_inside(place, to.col, words); });
    }
  }

  // Nothing reads those strips again, so they needn't take L2's room or memory's time.
  DISTMM_DEVICE static void discard(const Exchange& exchange, int buffer, const Cell& cell,
                                    const BlockState::Pieces& strips) {
    const Shard& shard = exchange.shards[cell.owner];
    if (shard.row_bytes != kCellBytes) return;
    const int top = greater(cell.at.row, 0), first = top + strips.first * kStripRows;
    const int end = lesser<int>(top + strips.end * kStripRows,
                                lesser(cell.at.row + kCellRows, shard.extent.row));
    const u8* const lines = Source::data(exchange, cell.owner) + buffer * shard.buffer_bytes +
                            shard.offset({cell.at.batch, first, cell.at.col}, sizeof(Element));
    ptx::warp_sync();  // each lane's reads precede every lane's discards
    DISTMM_NO_UNROLL
    for (int i = ptx::lane_index(); i < (end - first) * Source::slots; i += kWarpSize) {
      ptx::discard_line(lines + i / Source::slots * kCellBytes +
                        i % Source::slots * exchange.slot_bytes);
    }
  }

  DISTMM_DEVICE static void broadcast(const Exchange& exchange, i64 offset, const Bytes16& words) {
    DISTMM_UNROLL
    for (int part = 0; part < Second::parts; ++part) {
      Source::send(Second::slot_on(exchange, Second::owner(exchange, part)) + offset, words);
    }
  }

  DISTMM_DEVICE static void publish(const Exchange& exchange, const Cell& cell, u64 epoch) {
    if (ptx::lane_index() >= Second::parts) return;
    const int peer = Second::owner(exchange, ptx::lane_index());
    ptx::store_release_sys(Second::flags_on(exchange, peer, cell.index) + cell.owner, epoch);
  }
};

}  // namespace distmm
