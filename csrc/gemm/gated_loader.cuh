// Loads the two weights of a gated activation, from wherever each lies. The first half of a tile
// has some of the gate's columns, and the second half has the same columns of the other weight.
// So the scheduler sees a product twice as wide as the result. See gemm/loader.cuh.
#pragma once

#include "gemm/loader.cuh"

namespace distmm {

// Where N is contiguous, a half that isn't whole panels comes in narrower ones.
DISTMM_DEVICE constexpr int gated_panel_cols(int half) {
  return half % kPanelSide ? kPanelSide / 2 : kPanelSide;
}

// Stands for an OperandSource. Each half has `Half` lines, and both have one layout.
template <int Half>
struct GatedSource {
  OperandSource gate, up;
  const OperandLayout& layout;

  DISTMM_DEVICE static GatedSource of(const OperandSource& gate, const ptx::TensorMap& up_map,
                                      const Scale& up_scale) {
    return {gate, {up_map, gate.layout, gate.batch, gate.first, up_scale}, gate.layout};
  }

  DISTMM_DEVICE GatedSource with(const OperandLayout& other) const {
    return {gate.with(other), up.with(other), other};
  }

  template <int Panels>
  DISTMM_DEVICE int lines() const {
    return layout.lines * (Panels * kPanelSide / Half);
  }

  template <class T, int Lines = 1>
  DISTMM_DEVICE ScaleRun<T> scales(int line) const {
    return line < Half ? gate.scales<T, Lines>(line) : up.scales<T, Lines>(line - Half);
  }

  template <int Panels = 1>
  DISTMM_DEVICE void prefetch(int k) const {
    gate.prefetch<ceil_div(Panels, 2)>(k);
    up.prefetch<ceil_div(Panels, 2)>(k);
  }

  // A block loads both halves, or else one of them.
  template <int Panels, class Copy>
  DISTMM_DEVICE void for_each_box(u8 (*panels)[kPanelBytes], int skip, int k, Copy&& copy) const {
    constexpr int panel_cols = gated_panel_cols(Half);
    u8* const to = reinterpret_cast<u8*>(panels);
    if constexpr (Panels * kPanelSide == Half) {
      (skip ? up : gate).template for_each_box_of<Half, panel_cols>(to, k, copy);
    } else {
      static_assert(Panels * kPanelSide == 2 * Half);
      gate.for_each_box_of<Half, panel_cols>(to, k, copy);
      up.for_each_box_of<Half, panel_cols>(to + Half * kSwizzleBytes, k, copy);
    }
  }
};

// With `Swapped` operands, as in gemm/trimmed_sm90.cuh, the weights are `a`.
template <int Half, bool Swapped>
struct GatedLoader {
  static constexpr int b_panel_cols = gated_panel_cols(Half);

  TensorLoader gate;  // as for the product with the gate alone
  ptx::TensorMap up_map, up_edge_map;
  Scale up_scale;

  DISTMM_DEVICE bool a_transposed() const { return gate.a_transposed(); }
  DISTMM_DEVICE bool b_transposed() const { return gate.b_transposed(); }

  DISTMM_DEVICE void prefetch() const {
    gate.prefetch();
    ptx::tma_prefetch_map(up_map);
  }

  DISTMM_DEVICE auto source(Coord tile) const {
    using Pair = GatedSource<Half>;
    int& first = Swapped ? tile.row : tile.col;
    first /= 2;
    const auto& map = first == (Swapped ? gate.edge_row : gate.edge_col) ? up_edge_map : up_map;
    const TileSource<> from = gate.source(tile);
    if constexpr (Swapped) {
      return TileSource<Pair, OperandSource>{Pair::of(from.a, map, up_scale), from.b};
    } else {
      return TileSource<OperandSource, Pair>{from.a, Pair::of(from.b, map, up_scale)};
    }
  }
  DISTMM_DEVICE auto scale_source(Coord tile) const { return source(tile); }

  template <class CTiles, class Params>
  DISTMM_DEVICE auto begin_tile(Coord tile, CTiles&, const Params&) const {
    return source(tile);
  }
};

}  // namespace distmm
