// The contract for a destination, which says where output goes. It knows nothing of how the values
// were made, nor of who is told that they have landed. local_destination.cuh is the example.
//
// A destination is a small object that the store warp makes for each tile. It has:
//
//   store(cell)   A whole warp calls it for each cell of the tile's output. It writes the part of
//                 the cell that belongs anywhere, which may be none. It may use plain stores, and
//                 TMA stores from lane 0, which the caller commits and waits for.
#pragma once

#include "gemm/cells.cuh"
#include "ptx/tma.cuh"

namespace distmm {

// One cell of output that is ready in shared memory.
struct SharedCell {
  using Line = u8[kCellBytes];

  const Line* lines;
  Coord at;  // its first element in the whole output

  // Where the 128-byte swizzle puts a byte of a line.
  DISTMM_DEVICE static int swizzled(int row, int byte) { return byte ^ (row & 7) * 16; }

  DISTMM_DEVICE Bytes16 read(int row, int byte) const {
    return *reinterpret_cast<const Bytes16*>(&lines[row][swizzled(row, byte)]);
  }

  // Only lane 0 calls this. `outer` is the map's fourth coordinate.
  DISTMM_DEVICE void store_by_tma(const ptx::TensorMap& map, Coord to, int outer) const {
    ptx::tma_store(map, lines, to.col, to.row, to.batch, outer);
  }
};

template <class T>
concept CellDestination =
    requires(const T destination, const SharedCell& cell) { destination.store(cell); };

}  // namespace distmm
