// The order in which tiles are computed: the policy, and its default.
#pragma once

#include "gemm/tile.cuh"

namespace distmm {

// An order numbers the units of a grid, each exactly once. A unit is the tiles that one cluster
// computes together. `extent` and the result count units.
template <class T>
concept TileOrder =
    requires(const T order, Coord extent, int index) { Coord{order.at(extent, index)}; };

// Sweeps bands of `band` rows from left to right, so that the units in flight form a near-square
// patch whose operands stay in L2.
struct BandOrder {
  int band;

  DISTMM_DEVICE Coord at(Coord extent, int index) const {
    // A product with few rows is short enough for these divisions to show in its time.
    if (extent.batch == 1 && extent.row <= lesser(band, 2)) {
      return {0, index & (extent.row - 1), index >> (extent.row - 1)};
    }
    if (extent.batch == 1 && extent.col == 1) return {0, index, 0};
    const u32 per_batch = extent.row * extent.col;
    const u32 batch = u32(index) < per_batch ? 0 : index / per_batch;
    const u32 in_batch = index - batch * per_batch, per_band = band * extent.col;
    const u32 top = in_batch < per_band ? 0 : in_batch / per_band * band;
    const u32 in_band = in_batch - top * extent.col;
    const u32 height = lesser<u32>(band, extent.row - top);
    return {int(batch), int(top + in_band % height), int(in_band / height)};
  }
};

}  // namespace distmm
