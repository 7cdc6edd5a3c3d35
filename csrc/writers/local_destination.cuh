// The destination that is one tensor on this GPU. See writers/destination.cuh.
#pragma once

#include "writers/destination.cuh"

namespace distmm {

// If `Ragged`, so is the map (gemm/cells.cuh), and it serves every batch.
template <class Element, bool Ragged = false>
struct LocalDestination {
  const ptx::TensorMap& map;
  Box tensor;

  // TMA clips a cell that overhangs the tensor.
  DISTMM_DEVICE void store(const SharedCell& cell) const {
    if (!tensor.touches<Element>(cell.at)) return;
    const Coord to = in_map(cell.at);
    if (ptx::lane_index() == 0) cell.store_by_tma(map, to, Ragged * kRaggedWindow);
  }

  DISTMM_DEVICE Coord in_map(Coord at) const {
    return Ragged ? in_ragged_map(at, tensor.extent.row) : tensor.in_panel(tensor.local(at));
  }
};

}  // namespace distmm
