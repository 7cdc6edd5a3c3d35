// The sending side of a reduction in packets. The store warp works out where a tile's rows go while
// the tile is computed, so the warps that computed it have only to store them.
#pragma once

#include "comm/packet_exchange.cuh"
#include "writers/destination.cuh"

namespace distmm {

// In shared memory, for one tile of `Cells` cells at a time.
template <class Wire, int Ranks, int Cells>
class PacketSender {
 public:
  // On a whole warp. `cell_at(cell)` gives a cell's first element. A tile that isn't `wanted` goes
  // nowhere.
  template <class CellAt>
  DISTMM_DEVICE void address(const Shard* shards, int buffer, bool wanted, CellAt&& cell_at) {
    const int lane = ptx::lane_index();
    int count = 0;
    DISTMM_NO_UNROLL
    for (int pair = lane; pair - lane < Cells * Ranks; pair += kWarpSize) {
      const Shard& shard = shards[pair % Ranks];
      const Coord cell = cell_at(pair / Ranks);
      const bool touches = pair < Cells * Ranks && shard.touches<Wire>(cell);
      const u32 lanes = ptx::warp_ballot(touches);
      if (touches) {
        const Coord at = shard.local(cell);
        const int bytes = lesser(kCellCols<Wire>, shard.extent.col - at.col) * sizeof(Wire);
        runs_[count + ptx::count_bits(lanes & ((1u << lane) - 1))] = {
            .row_zero = shard.slot + buffer * shard.buffer_bytes + shard.offset(at, sizeof(Wire)),
            .row_bytes = u32(shard.row_bytes),
            .cell = u8(pair / Ranks),
            .first = u8(greater(0, -at.row)),
            .end = u8(lesser(kCellRows, shard.extent.row - at.row)),
            .bytes = u8(bytes)};
      }
      count += ptx::count_bits(lanes);
    }
    if (lane == 0) count_ = wanted ? count : 0;
  }

  // On the block's first `warps` warps, after a barrier. `cell(i)` gives a SharedCell.
  template <class Cell>
  DISTMM_DEVICE void send(int warps, Cell&& cell) const {
    constexpr int kPasses = 4;  // reads in flight
    const int lane = ptx::lane_index(), byte = lane % kLanesPerRow * sizeof(Bytes16);
    // The votes tell the compiler that the lanes stay together, which keeps the mainloop in uniform
    // registers.
    DISTMM_NO_UNROLL
    for (int index = ptx::thread_index() / kWarpSize; ptx::warp_ballot(index < count_);
         index += warps) {
      const Run run = runs_[index];
      const SharedCell from = cell(run.cell);
      const int end = byte < run.bytes ? run.end : 0;
      DISTMM_NO_UNROLL
      for (int first = run.first + lane / kLanesPerRow; ptx::warp_ballot(first < end);
           first += kPasses * kRowsPerPass) {
        Bytes16 values[kPasses];
        DISTMM_UNROLL
        for (int i = 0; i < kPasses; ++i) {
          values[i] = from.read(lesser(first + i * kRowsPerPass, run.end - 1), byte);
        }
        DISTMM_UNROLL
        for (int i = 0; i < kPasses; ++i) {
          const int row = first + i * kRowsPerPass;
          if (row < end) send_values(run.row_zero + row * run.row_bytes + byte, values[i]);
        }
      }
    }
  }

 private:
  // The rows of one cell that go to one rank.
  struct alignas(16) Run {
    u8* row_zero;  // where the cell's first row would go, though it may belong to another
    u32 row_bytes;
    u8 cell, first, end;
    u8 bytes;  // of each row
  };

  Run runs_[Cells * Ranks];
  int count_;
};

}  // namespace distmm
