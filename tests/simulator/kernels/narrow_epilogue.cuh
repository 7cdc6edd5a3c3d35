// An epilogue whose output is half as wide as its tile: the left half less twice the right.
#pragma once

#include "writers/local_store.cuh"

namespace distmm {

template <class Accumulator>
struct Differences {
  using Tile = typename Accumulator::Tile;
  Accumulator& sums;

  template <int First, int Cols, class Visit>
  DISTMM_DEVICE void for_each_fragment(Visit&& visit) const {
    Vector<float, 2> right[Tile::rows * Cols / (Accumulator::warps * 2 * kWarpSize)];
    int kept = 0, used = 0;
    sums.template for_each_fragment<First + Tile::cols / 2, Cols>(
        [&](int, int, auto fragment) { right[kept++] = fragment; });
    sums.template for_each_fragment<First, Cols>([&](int row, int col, auto fragment) {
      for (int i = 0; i < 2; ++i) fragment[i] -= 2 * right[used][i];
      ++used;
      visit(row, col, fragment);
    });
  }
};

struct NarrowEpilogue {
  using Params = LinearEpilogueParams;

  template <class Tile>
  struct Shared {
    DISTMM_DEVICE void init() {}
  };

  DISTMM_DEVICE static constexpr int output_cols(int cols) { return cols / 2; }
  DISTMM_DEVICE static void fetch(auto&, Coord, const Shape&, const Params&) {}

  template <class Accumulator>
  DISTMM_DEVICE static void apply(auto&, Accumulator& sums, float alpha, const Params&, auto&&,
                                  auto&& store) {
    store(Differences<Accumulator>{sums}, TimesAlpha{alpha});
  }
};

struct NarrowStore : BasicLocalStore<bf16, NarrowEpilogue> {};

}  // namespace distmm
