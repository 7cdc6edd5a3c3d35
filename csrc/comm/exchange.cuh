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
};

// In shared memory.
struct BlockState {
  u64 epoch;
  u32 strips_taken;
};

template <class Wire, class Sum, class Out, int Ranks>
struct ExchangeProtocol {
  // A block barrier must follow. Returns false if an earlier launch failed.
  DISTMM_DEVICE static bool enter(const Exchange& exchange, BlockState& state) {
    const Control& control = exchange.call.own();
    const u64 epoch = control.epoch + 1;
    if (control.stopped) {
      exchange.sink.fill_with_nan<Out>(ptx::block_index(), ptx::grid_blocks());
      return false;
    }
    if (ptx::thread_index() == 0) state = {epoch, 0};
    return true;
  }

  // Tells `owner`, if the cell touches its piece, that this rank's partial has landed. The release
  // covers the writes that precede it in this thread or through a barrier.
  DISTMM_DEVICE static void publish(const Exchange& exchange, int owner, Coord cell, u64 epoch) {
    const Piece& piece = exchange.pieces[owner];
    if (!piece.touches<Wire>(cell)) return;
    ptx::store_release_sys(piece.flags + piece.cell_index<Wire>(cell) * Ranks + exchange.call.rank,
                           epoch);
  }

  // On any warps of the block, at any time; the block's last warp must be among them. Blocks take
  // this rank's cells in turn, and a block's warps share them out in strips of rows.
  DISTMM_DEVICE static void collect(const Exchange& exchange, BlockState& state) {
    const Call& call = exchange.call;
    const u64 epoch = state.epoch;
    const int lane = ptx::lane_index();
    if (ptx::block_index() == 0 && ptx::warp_index() == ptx::block_threads() / kWarpSize - 1) {
      call.meet(epoch);
    }

    const Piece& piece = exchange.pieces[call.rank];
    const Coord cells = piece.cells<Wire>();
    const u32 strips = greater(1, ceil_div(lesser(piece.extent.row, kCellRows), kStripRows));
    int landed = -1;
    Coord cell{};
    while (true) {
      const u32 taken =
          ptx::warp_broadcast(lane == 0 ? ptx::atomic_add_shared(&state.strips_taken, 1) : 0, 0);
      const int index = taken / strips * ptx::grid_blocks() + ptx::block_index();
      if (index >= cells.batch * cells.row * cells.col) return;
      if (index != landed) {
        const Coord unit = exchange.sum_order.at(cells, index);
        cell = {piece.origin.batch + unit.batch,
                (piece.origin.row / kCellRows + unit.row) * kCellRows,
                (piece.origin.col / kCellCols<Wire> + unit.col) * kCellCols<Wire>};
        const u64* flags = piece.flags + piece.cell_index<Wire>(cell) * Ranks;
        if (!call.wait_for_ranks(flags + lane % Ranks, epoch)) return;
        landed = index;
      }
      sum_strip(exchange, piece, epoch % 2, piece.local(cell), taken % strips);
    }
  }

  // On every thread, last.
  DISTMM_DEVICE static void leave(const Exchange& exchange, const BlockState& state) {
    if (exchange.call.finish(state.epoch)) exchange.sink.fill_with_nan<Out>(0, 1);
  }

 private:
  // Up to 16 loads in flight on each lane.
  static constexpr int kPasses = Ranks <= 2 ? 8 : Ranks <= 4 ? 4 : 2;
  static constexpr int kStripRows = kPasses * kRowsPerPass;

  DISTMM_DEVICE static void sum_strip(const Exchange& exchange, const Piece& piece, int half,
                                      Coord cell, int strip) {
    const int lane = ptx::lane_index();
    const Coord at{cell.batch, greater(cell.row, 0) + strip * kStripRows + lane / kLanesPerRow,
                   cell.col + lane % kLanesPerRow * int{sizeof(Bytes16) / sizeof(Wire)}};
    const int rows_left = lesser(cell.row + kCellRows, piece.extent.row) - at.row;
    if (rows_left <= 0 || at.col < 0 || at.col >= piece.extent.col) return;
    sum_slots<Wire, Sum, Ranks, kPasses>(
        exchange.slots + half * piece.half_bytes + piece.offset(at, sizeof(Wire)),
        exchange.slot_bytes, kRowsPerPass * piece.row_bytes, ceil_div(rows_left, kRowsPerPass),
        [&](int pass, const auto& sum) {
          exchange.sink.write<Out>(
              {at.batch, at.row + pass * kRowsPerPass, at.col - exchange.spare_cols}, sum);
        });
  }
};

}  // namespace distmm
