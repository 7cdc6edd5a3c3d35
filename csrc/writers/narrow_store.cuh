// The base of a user's writer whose result has one column for every `Factor` of the product.
#pragma once

#include "writers/across_lanes.cuh"
#include "writers/local_store.cuh"

namespace distmm {

namespace detail {

template <class Element, int Factor>
struct NarrowedLinear : LinearEpilogue<Element> {
  DISTMM_DEVICE static constexpr int output_cols(int cols) { return cols / Factor; }
};

}  // namespace detail

template <class Element, int Factor>
struct NarrowStore : BasicLocalStore<Element, detail::NarrowedLinear<Element, Factor>> {
  static_assert(Factor == 2 || Factor == 4, "writer: must give NarrowStore a factor of 2 or 4");
  using Store = BasicLocalStore<Element, detail::NarrowedLinear<Element, Factor>>;

  // Those of the local store keep every column.
  static void write_batched() = delete;
  static void write_mapped() = delete;

  // Stores the float `map(row, col, group)` for each group of `Factor` neighbours in
  // alpha * tile + bias, which starts at that place in the tile. Releases the accumulator.
  template <class Stage, class Map>
  DISTMM_DEVICE static void write_narrowed(typename Store::template CTiles<Stage>& c_tiles,
                                           Stage& stage, float alpha,
                                           const typename Store::Params& params, Map&& map) {
    auto& store = c_tiles.store;
    Store::Epilogue::apply(
        c_tiles.epilogue, stage, alpha, params, [&] { return store.tiles_put(); },
        [&](Stage& sums, auto finish) {
          const detail::Groups<Factor, Stage, decltype(finish), Map> groups{sums, finish, map};
          store.put(stage, groups, [](int, int, auto fragment) { return fragment; });
        });
  }
};

}  // namespace distmm
