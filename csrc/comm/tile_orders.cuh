// The tile orders that suit the protocols. See gemm/tile_order.cuh.
#pragma once

#include "gemm/tile_order.cuh"

namespace distmm {

// A reduction's order. It deals the units along the scattered axis to the owners in turn. Each wave
// of tiles then loads all links evenly, and brings every owner whole sums to finish while the next
// wave is computed.
struct OwnerOrder {
  BandOrder bands;
  int axis;  // 0, 1, 2: batch, rows, columns
  int owners;
  // A wave may not span several batches, so along that axis each rank starts at another owner.
  int first_batch;

  DISTMM_DEVICE Coord at(Coord extent, int index) const {
    Coord unit = bands.at(extent, index);
    if (axis == 0) unit.batch = (deal(unit.batch, extent.batch) + first_batch) % extent.batch;
    if (axis == 1) unit.row = deal(unit.row, extent.row);
    if (axis == 2) unit.col = deal(unit.col, extent.col);
    return unit;
  }

 private:
  DISTMM_DEVICE int deal(u32 turn, u32 units) const {
    if (units <= owners) return turn;  // a small launch would feel the divisions
    const u32 owner = turn % owners;
    return owner * (units / owners) + lesser(owner, units % owners) + turn / owners;
  }
};

// An all-gather's order, which is that in which the rows arrive. It goes down the rows of units
// from `first_row` on, through all batches at once.
struct ArrivalOrder {
  BandOrder bands;
  int first_row;

  DISTMM_DEVICE Coord at(Coord extent, int index) const {
    const Coord unit = bands.at({1, extent.batch * extent.row, extent.col}, index);
    const int row = extent.batch == 1 ? unit.row : u32(unit.row) / extent.batch;
    const int wrapped = row + first_row >= extent.row ? extent.row : 0;
    return {unit.row - row * extent.batch, row + first_row - wrapped, unit.col};
  }
};

}  // namespace distmm
