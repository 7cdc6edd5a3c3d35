// How output is cut up to be stored.
#pragma once

#include "gemm/tile.cuh"

namespace distmm {

// Output is stored in cells of 64 rows by 128 bytes. That cut depends on no tile size, so ranks
// that exchange cells may run different tiles.
constexpr int kCellRows = 64;
constexpr int kCellBytes = kSwizzleBytes;

template <class Element>
constexpr int kCellCols = kCellBytes / sizeof(Element);

// A *ragged* map lets each copy say where a matrix's rows end. Its second dimension is a window of
// this many rows, and its third slides that window down the matrix, to end at that row. So TMA
// clips the rest of a box that starts low in the window. The map's address must be the matrix's,
// since a load that is clipped faults if nothing is mapped there. So the window is moved up by its
// own height through the fourth coordinate, which is always this too, and whose stride wraps.
constexpr int kRaggedWindow = 1 << 30;

// The place in such a map of the box that starts `at`.
DISTMM_DEVICE Coord in_ragged_map(Coord at, int end) {
  const int rows = greater(0, lesser(end - at.row, kCellRows));
  return {at.row + rows, kRaggedWindow - rows, at.col};
}

// A part of the output that starts at a cell's first column. In memory it is a series of row-major
// panels, each 2^panel_shift columns wide. An ordinary tensor is a single panel.
struct Box {
  Coord origin;
  Coord extent;  // all zero for an empty box
  int panel_shift = 30;
  int panels = 1;  // in each batch

  DISTMM_DEVICE Coord local(Coord at) const {
    return {at.batch - origin.batch, at.row - origin.row, at.col - origin.col};
  }

  // The panel, counted through all batches, and the place in it.
  DISTMM_DEVICE Coord in_panel(Coord local) const {
    return {local.batch * panels + (local.col >> panel_shift), local.row,
            local.col & ((1 << panel_shift) - 1)};
  }

  template <class Element>
  DISTMM_DEVICE bool touches(Coord cell) const {
    const Coord at = local(cell);
    return at.batch >= 0 && at.batch < extent.batch && at.row > -kCellRows && at.row < extent.row &&
           at.col >= 0 && at.col < extent.col;
  }
};

}  // namespace distmm
