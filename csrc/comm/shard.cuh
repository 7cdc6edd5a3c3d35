// One rank's shard of the product, and the cells in which it travels. Each cell has its own flags.
#pragma once

#include "gemm/cells.cuh"
#include "ptx/memory.cuh"
#include "ptx/sync.cuh"

namespace distmm {

// A warp moves a cell in passes of a few rows, 16 bytes on each lane.
constexpr int kLanesPerRow = kCellBytes / sizeof(Bytes16);
constexpr int kRowsPerPass = kWarpSize / kLanesPerRow;

// A rank's box of the product, and where this rank's partial of it goes. The first column is
// rounded down to a cell's, so the box may begin with columns of the shard before. A slot's panels
// are one cell wide, which makes each cell one contiguous write: a link carries scattered rows far
// more slowly.
struct Shard : Box {
  u8* slot;          // this rank's slot on the owner, in the first buffer of the workspace
  u64* flags;        // on the owner: one for each cell and source rank
  i64 buffer_bytes;  // from there to the second buffer
  i64 row_bytes;     // within a panel

  DISTMM_DEVICE i64 offset(Coord local, int element_bytes) const {
    const Coord at = in_panel(local);
    return (i64{at.batch} * extent.row + at.row) * row_bytes + i64{at.col} * element_bytes;
  }

  // How many cells the shard touches along each axis.
  template <class Element>
  DISTMM_DEVICE Coord cells() const {
    return {extent.batch, ceil_div(origin.row % kCellRows + extent.row, kCellRows),
            ceil_div(extent.col, kCellCols<Element>)};
  }

  // The index, among those, of the cell that starts at `cell`.
  template <class Element>
  DISTMM_DEVICE i64 cell_index(Coord cell) const {
    const Coord count = cells<Element>();
    const int row = cell.row / kCellRows - origin.row / kCellRows;
    const int col = (cell.col - origin.col) / kCellCols<Element>;
    return (i64{cell.batch - origin.batch} * count.row + row) * count.col + col;
  }
};

// On a whole warp: calls `visit(peer)` for each shard that the cell touches.
template <class Element, int Peers, class Visit>
DISTMM_DEVICE void for_each_owner(const Shard* shards, Coord cell, Visit&& visit) {
  if constexpr (Peers == 1) {
    if (shards[0].touches<Element>(cell)) visit(0);
  } else {
    const int lane = ptx::lane_index();
    u32 owners = ptx::warp_ballot(lane < Peers && shards[lane].touches<Element>(cell));
    for (; owners != 0; owners &= owners - 1) visit(ptx::lowest_bit(owners));
  }
}

// On a whole warp: copies the part of a cell that lies in the shard to its slot, by `Store`.
// `read(row, byte)` gives 16 bytes of the cell.
template <class Element, auto Store = ptx::store_weak, class Read>
DISTMM_DEVICE void copy_cell(const Shard& shard, int buffer, Coord cell, Read&& read) {
  constexpr int kPasses = 4;  // reads in flight
  const int byte = ptx::lane_index() % kLanesPerRow * sizeof(Bytes16);
  Coord at = shard.local(cell);
  at.col += byte / int{sizeof(Element)};
  if (at.col >= shard.extent.col) return;
  u8* const to = shard.slot + buffer * shard.buffer_bytes + shard.offset(at, sizeof(Element));
  const int end = lesser(kCellRows, shard.extent.row - at.row);
  DISTMM_NO_UNROLL
  for (int first = greater(0, -at.row) + ptx::lane_index() / kLanesPerRow; first < end;
       first += kPasses * kRowsPerPass) {
    Bytes16 data[kPasses];
    DISTMM_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      const int row = first + i * kRowsPerPass;
      if (row < end) data[i] = read(row, byte);
    }
    DISTMM_UNROLL
    for (int i = 0; i < kPasses; ++i) {
      const int row = first + i * kRowsPerPass;
      if (row < end) Store(to + row * shard.row_bytes, data[i]);
    }
  }
}

}  // namespace distmm
