// The destination that is one tensor on this GPU. See writers/destination.cuh.
#pragma once

#include "writers/destination.cuh"

namespace distmm {

template <class Element>
struct LocalDestination {
  const ptx::TensorMap& map;
  Box tensor;

  // TMA clips a cell that overhangs the tensor.
  DISTMM_DEVICE void store(const SharedCell& cell) const {
    if (!tensor.touches<Element>(cell.at)) return;
    const Coord to = tensor.in_panel(tensor.local(cell.at));
    if (ptx::lane_index() == 0) cell.store_by_tma(map, to, 0);
  }
};

}  // namespace distmm
