// The epilogue that gives alpha * tile + bias. See epilogue/epilogue.cuh.
#pragma once

#include "epilogue/epilogue.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

namespace distmm {

// Finishes a fragment that has no bias. This is all that happens to a partial product, since a
// reduction adds its bias to the sum.
struct TimesAlpha {
  float alpha;

  template <int N>
  DISTMM_DEVICE Vector<float, N> operator()(int, int, Vector<float, N> fragment) const {
    DISTMM_UNROLL
    for (int i = 0; i < N; ++i) fragment[i] *= alpha;
    return fragment;
  }
};

struct LinearEpilogueParams {
  const void* bias;  // null, or n elements; with ragged tiles, that many for each batch
};

// `Element` is the type of the bias.
template <class Element>
struct LinearEpilogue {
  using Params = LinearEpilogueParams;

  DISTMM_DEVICE static constexpr int output_cols(int cols) { return cols; }

  template <class Tile>
  struct alignas(16) Shared {
    Element bias[Tile::cols];
    ptx::Mbarrier filled;

    DISTMM_DEVICE void init() { ptx::mbarrier_init(filled, kWarpSize); }
  };

  template <class Tile>
  DISTMM_DEVICE static void fetch(Shared<Tile>& shared, Coord tile_coord, const Shape& shape,
                                  const Params& params) {
    if (params.bias != nullptr) {
      copy<Tile, Tile::cols>(shared.bias, params.bias, tile_coord.batch, tile_coord.col, shape.n);
      ptx::mbarrier_arrive(shared.filled);
    }
  }

  // On a whole warp: copies `Cols` of a bias that has `end` elements, from `first` on.
  template <class Tile, int Cols>
  DISTMM_DEVICE static void copy(Element* to, const void* bias, int batch, int first, int end) {
    const Element* const from =
        static_cast<const Element*>(bias) + i64{Tile::ragged ? batch : 0} * end;
    DISTMM_UNROLL
    for (int i = 0; i < Cols / kWarpSize; ++i) {
      const int col = i * kWarpSize + ptx::lane_index();
      to[col] = ptx::load_constant(from + lesser(first + col, end - 1));
    }
  }

  // The store's code is compiled twice, so that no fragment needs a branch on the bias.
  template <class Tile, class Accumulator, class Turn, class Store>
  DISTMM_DEVICE static void apply(Shared<Tile>& shared, Accumulator& accumulator, float alpha,
                                  const Params& params, Turn&& turn, Store&& store) {
    if (params.bias == nullptr) {
      store(accumulator, TimesAlpha{alpha});
      return;
    }
    wait_or_trap(shared.filled, turn() % 2);
    store(accumulator, [&](int, int col, auto fragment) {
      const auto bias =
          *reinterpret_cast<Vector<Element, decltype(fragment)::size>*>(shared.bias + col);
      DISTMM_UNROLL
      for (int i = 0; i < fragment.size; ++i) {
        fragment[i] = fragment[i] * alpha + ptx::widen(bias[i]);
      }
      return fragment;
    });
  }
};

}  // namespace distmm
