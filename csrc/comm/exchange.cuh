// A reduce-scatter through peers' slots, apart from how the partials get there.
#pragma once

#include "comm/call.cuh"
#include "comm/piece.cuh"
#include "comm/slot_sum.cuh"
#include "gemm/tile_order.cuh"

namespace distmm {

struct Exchange {
  Call call;
  Piece pieces[kMaxRanks];
  const u8* slots;  // rank 0's slot in this rank's workspace
  i64 slot_bytes;
  TensorSink sink;
  int spare_cols;       // columns of this rank's box that belong to the piece before
  BandOrder sum_order;  // of this rank's cells: about the order in which they arrive
  u32 poll_cycles;      // between looks at a flag, while the block has other work
};

// In shared memory.
struct BlockState {
  u64 epoch;
  u32 strips_taken;
  u32 hurried;
  u32 failed;
};

template <class Wire, class Sum, class Out, int Ranks>
struct ExchangeProtocol {
  // On every thread, first. Returns false if an earlier launch failed.
  DISTMM_DEVICE static bool enter(const Exchange& exchange, BlockState& state) {
    if (ptx::thread_index() == ptx::block_threads() - 1) state = {exchange.call.begin()};
    ptx::block_sync();
    if (state.epoch == 0) fill_with_nan(exchange);
    return state.epoch != 0;
  }

  // Says that the block has sent all it owes, so that only the sum is left.
  DISTMM_DEVICE static void hurry(BlockState& state) {
    ptx::store_relaxed_shared(&state.hurried, 1);
  }

  // Tells `owner`, if the cell touches its piece, that this rank's partial has landed. The release
  // covers the writes that precede it in this thread or through a barrier.
  DISTMM_DEVICE static void publish(const Exchange& exchange, int owner, Coord cell, u64 epoch) {
    const Piece& piece = exchange.pieces[owner];
    if (!piece.touches<Wire>(cell)) return;
    ptx::store_release_sys(piece.flags + piece.cell_index<Wire>(cell) * Ranks + exchange.call.rank,
                           epoch);
  }

  // On any warps of the block, at any time; the block's last warp must be among them.
  DISTMM_DEVICE static void collect(const Exchange& exchange, BlockState& state) {
    const bool meets = ptx::warp_index() == ptx::block_threads() / kWarpSize - 1;
    if ((meets && !exchange.call.meet(state.epoch)) || !sum_cells(exchange, state)) {
      ptx::store_relaxed_shared(&state.failed, 1);
    }
  }

  // On every thread, last.
  DISTMM_DEVICE static void leave(const Exchange& exchange, const BlockState& state) {
    ptx::block_sync();  // the block's sums precede the NaNs that replace them
    if (state.failed) fill_with_nan(exchange);
  }

 private:
  // Up to 16 loads in flight on each lane.
  static constexpr int kPasses = Ranks <= 2 ? 8 : Ranks <= 4 ? 4 : 2;
  static constexpr int kLaneCols = sizeof(Bytes16) / sizeof(Wire);
  static constexpr int kStripRows = kPasses * kRowsPerPass;

  // Blocks take this rank's cells in turn. Gives the block's `turn`th, if there is one.
  DISTMM_DEVICE static bool own_cell(const Exchange& exchange, int turn, Coord& cell) {
    const Piece& piece = exchange.pieces[exchange.call.rank];
    const Coord cells = piece.cells<Wire>();
    const int index = turn * ptx::grid_blocks() + ptx::block_index();
    if (index >= cells.batch * cells.row * cells.col) return false;
    const Coord unit = exchange.sum_order.at(cells, index);
    cell = {piece.origin.batch + unit.batch, (piece.origin.row / kCellRows + unit.row) * kCellRows,
            piece.origin.col + unit.col * kCellCols<Wire>};
    return true;
  }

  // The block's warps share its cells out in strips of rows. Returns false after a fault.
  DISTMM_DEVICE static bool sum_cells(const Exchange& exchange, BlockState& state) {
    const Piece& piece = exchange.pieces[exchange.call.rank];
    const u64 epoch = state.epoch;
    const int lane = ptx::lane_index();
    const u32 strips = greater(1, ceil_div(lesser(piece.extent.row, kCellRows), kStripRows));
    const auto pause = [&] {
      const u32 start = ptx::cycles();
      do {
        ptx::sleep(ptx::load_relaxed_shared(&state.hurried) ? 32 : 256);
      } while (ptx::cycles() - start < exchange.poll_cycles &&
               !ptx::load_relaxed_shared(&state.hurried));
    };
    int landed = -1;
    Coord cell{};
    while (true) {
      const u32 taken =
          ptx::warp_broadcast(lane == 0 ? ptx::atomic_add_shared(&state.strips_taken, 1) : 0, 0);
      const int turn = taken / strips;
      if (turn != landed) {
        if (!own_cell(exchange, turn, cell)) return true;
        const u64* flags = piece.flags + piece.cell_index<Wire>(cell) * Ranks;
        if (!exchange.call.wait_for_ranks(flags + lane % Ranks, epoch, pause)) return false;
        landed = turn;
      }
      sum_strip(exchange, piece, epoch % 2, piece.local(cell), taken % strips);
    }
  }

  // On every thread: spoils the block's cells of the result.
  DISTMM_DEVICE static void fill_with_nan(const Exchange& exchange) {
    Coord cell;
    for (int turn = 0; own_cell(exchange, turn, cell); ++turn) {
      const Coord first = exchange.pieces[exchange.call.rank].local(cell);
      DISTMM_NO_UNROLL
      for (int i = ptx::thread_index(); i < kCellRows * kCellCols<Wire>;
           i += ptx::block_threads()) {
        exchange.sink.spoil<Out>({first.batch, first.row + i / kCellCols<Wire>,
                                  first.col + i % kCellCols<Wire> - exchange.spare_cols});
      }
    }
  }

  DISTMM_DEVICE static void sum_strip(const Exchange& exchange, const Piece& piece, int half,
                                      Coord cell, int strip) {
    const int lane = ptx::lane_index();
    const Coord at{cell.batch, greater(cell.row, 0) + strip * kStripRows + lane / kLanesPerRow,
                   cell.col + lane % kLanesPerRow * kLaneCols};
    const int rows_left = lesser(cell.row + kCellRows, piece.extent.row) - at.row;
    if (rows_left <= 0 || at.col >= piece.extent.col) return;
    const auto sum_into = [&](auto&& sink) {
      sum_slots<Wire, Sum, Ranks, kPasses>(
          exchange.slots + half * piece.half_bytes + piece.offset(at, sizeof(Wire)),
          exchange.slot_bytes, kRowsPerPass * piece.row_bytes, ceil_div(rows_left, kRowsPerPass),
          sink);
    };
    const Coord to{at.batch, at.row, at.col - exchange.spare_cols};
    if (exchange.sink.has_columns<kLaneCols>(to.col)) {
      const auto columns = exchange.sink.columns<Out, Sum, kLaneCols>(to);
      sum_into([&](int pass, const auto& sum) { columns.write(pass * kRowsPerPass, sum); });
    } else {
      sum_into([&](int pass, const auto& sum) {
        exchange.sink.write<Out>({to.batch, to.row + pass * kRowsPerPass, to.col}, sum);
      });
    }
  }
};

}  // namespace distmm
