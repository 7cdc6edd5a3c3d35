// Loads a^T and b for a product that sums over some of their rows, such as one expert's. The rows
// past those become zeros, whatever they hold. See gemm/loader.cuh.
#pragma once

#include "gemm/cells.cuh"
#include "gemm/loader.cuh"

namespace distmm {

// Its map is ragged (gemm/cells.cuh), and its `batch` is where the rows end.
struct RaggedSource : OperandSource {
  DISTMM_DEVICE RaggedSource with(const OperandLayout&) const { return *this; }

  template <int Panels, class Copy>
  DISTMM_DEVICE void for_each_box(u8 (*panels)[kPanelBytes], int skip, int k, Copy&& copy) const {
    const Coord at = in_ragged_map({0, k, first + skip * kPanelSide}, batch);
    DISTMM_UNROLL
    for (int i = 0; i < Panels; ++i)
      copy(panels[i], map, at.col + i * kPanelSide, at.row, at.batch, kRaggedWindow);
  }
};

struct RaggedLoader {
  TensorLoader tensors;

  DISTMM_DEVICE bool a_transposed() const { return true; }
  DISTMM_DEVICE bool b_transposed() const { return true; }
  DISTMM_DEVICE void prefetch() const { tensors.prefetch(); }

  template <class CTiles, class Params>
  DISTMM_DEVICE auto begin_tile(Coord tile, CTiles&, const Params&) const {
    const TileSource<> from = tensors.source(tile);
    return TileSource<RaggedSource, RaggedSource>{{from.a}, {from.b}};
  }
};

}  // namespace distmm
